"""From a row of logits to a token: penalties, processors, grammars and logprobs."""
