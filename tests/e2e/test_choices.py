"""Several choices, logprobs and echo, from the official client to the real model."""

import pytest

from tests.harness.mesh import MODEL_NAME

# The client warns about every use of /v1/completions.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

STORY = "The lighthouse keeper climbed the stairs every evening, trimmed the wick, and wrote the weather in his log. "


async def test_a_batch_gives_each_prompt_the_samples_that_it_gets_alone(openai_client):
    fields = {"model": MODEL_NAME, "n": 2, "seed": 3, "temperature": 1.5, "max_tokens": 6, "logprobs": 1}
    prompts = [STORY * 2 + "Then", "Once upon a"]
    batch = await openai_client.completions.create(prompt=prompts, **fields)
    alone = [await openai_client.completions.create(prompt=prompt, **fields) for prompt in prompts]
    assert [(c.text, c.logprobs) for c in batch.choices] == [(c.text, c.logprobs) for r in alone for c in r.choices]
    assert len({choice.text for choice in batch.choices}) == 4
    assert batch.usage.prompt_tokens == sum(reply.usage.prompt_tokens for reply in alone)


async def test_an_echo_scores_text_as_generating_it_did(openai_client):
    fields = {"model": MODEL_NAME, "temperature": 0, "echo": True, "logprobs": 1}
    [made] = (await openai_client.completions.create(prompt=STORY + "The", max_tokens=4, **fields)).choices
    [scored] = (await openai_client.completions.create(prompt=made.text, max_tokens=0, **fields)).choices
    assert (scored.text, scored.logprobs) == (made.text, made.logprobs)
    logprobs = scored.logprobs
    assert logprobs.token_logprobs[-4:] == [max(top.values()) for top in logprobs.top_logprobs[-4:]]
    assert all(map(scored.text.startswith, logprobs.tokens, logprobs.text_offset))


async def test_min_tokens_outlasts_a_stop_token(openai_client):
    request = {"model": MODEL_NAME, "messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "logprobs": True}
    dot = 30
    extra = {"stop_token_ids": [dot], "min_tokens": 3}
    reply = await openai_client.chat.completions.create(**request, logit_bias={str(dot): 100}, extra_body=extra)
    [choice] = reply.choices
    *said, last = [entry.token for entry in choice.logprobs.content]
    assert (len(said), "".join(said), last, choice.finish_reason) == (3, choice.message.content, ".", "stop")
