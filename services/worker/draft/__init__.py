"""Drafting for a batch, within what a step can afford.

docs/internals/drafting.md has the outline, and these are the details.

Siblings. While requests of one scope run together, each also reads the outputs of up to seven others: first those with
the same prompt, such as the samples of `n`, and then, unless more than 16 are running, the oldest.

The pool. A model's logits are ranked with the sampler's noise, under the request's filters, and the eight best are kept
with their share of the whole row. The pool's choices are the text's likeliest tokens, each model's, and "none of
these". A choice's score is a weighted sum of the log of the text's probability, each model's log-probability, the
noise, and a few terms for certainty, agreement, and tokens outside a model's vocabulary. Each scope learns the weights,
apart for each set of models and for greedy and sampled requests. A step's logits are recycled only after the weights
and `blend`'s coefficients have learned from its tokens, or they would seem to have foreseen those.

Proposers. A worker may have two: the trained head, and a draft model or another head. In each step:

1. The draft is grown from what is known so far.
2. Each node gets an expected gain, from its score, the doubt about its best child, and the tokens that this proposer
   has lately added for the scope.
3. If the best nodes' gains outweigh the measured time of a pass, it runs for up to six nodes of every request, and the
   loop starts again.

A draft model can run a node and its descendants in one pass, so the deeper the text has drafted, the fewer passes it
needs. It starts from a text's first 4 and last 252 tokens, and again after about 1,000. It follows up to 32 requests.
On a CPU its matrices are rounded to 4 bits as it loads, except small ones that suffer most. It scores the token ids up
to the one that covers 98% of the request's recent text, or a third of all if that is more, and leaves rarer tokens to
the text sources.

The trained head is asked last, where it still adds enough. It has no attention. `training/network.py` describes it,
and `runners/cpu/head.py` runs it.

`replay.py` runs a recorded answer through this same loop without the served model.
"""
