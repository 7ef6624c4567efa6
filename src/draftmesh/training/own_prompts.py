"""Prompts that the model writes itself, for `draftmesh train` without files.

A chat model goes on with a user's turn that is left open, and so writes the kind of question that it was tuned on.
A base model goes on with the opening of a document.
"""

import random
import re
from collections.abc import Callable, Iterator

from draftmesh.services.gateway.generation.messages import Message
from draftmesh.shared.wire import GenerateRequest, Sampling
from draftmesh.training.passages import Passage, PassageEncoder, distinct

Generate = Callable[[list[GenerateRequest]], list[list[int]]]
"""Runs requests to their end, and returns their outputs."""

_AT_ONCE = 32
_MAX_TOKENS = 80
_DOCUMENT_TOKENS = 16
_LEAST_CHARS = 20
_SAMPLING = Sampling(temperature=1.0, top_p=0.95)
_UP_TO_LAST_SENTENCE = re.compile(r".*[.?!:](?=\s|\Z)", re.DOTALL)

# fmt: off
_QUESTIONS = (
    "What", "What is the difference between", "Why", "How", "How can I", "Who", "Which", "Can you", "Explain",
    "Describe", "Compare", "List", "Give me", "Suggest", "Tell me about", "I", "I'm", "My", "We",
    "Write a", "Write a short story about", "Write a poem", "Write an email to", "Draft a", "Create a plan for",
    "Imagine you are", "Act as a", "Rewrite this sentence", "Summarize this:", "Edit the following",
    "Translate into English:", "Translate into German:", "Extract the", "Classify the", "Return a JSON object",
    "Write a Python function", "Write a program that", "Write a SQL query", "Implement a", "In JavaScript, how",
    "Fix the bug in", "Solve", "Find the", "Calculate", "A store sells", "There are", "If", "Prove that",
)
_DOCUMENTS = (
    "The", "A", "In", "When", "How to", "What is", "Why", "This article", "Introduction\n", "Chapter 1\n", "Abstract\n",
    "Once upon a time", "Dear", "I", "We", "Question:", "Problem:", "Step 1", "Researchers", "The history of", "# ",
    "def", "import", "class", "function", "#include", "SELECT", "{\n",
)
# fmt: on


def own_prompts(encoder: PassageEncoder, generate: Generate, seed: int) -> Iterator[Passage]:
    """Yields distinct prompts without end. `generate` must raise when no more are wanted."""
    return distinct(_written(encoder, generate, random.Random(seed)))


def _written(encoder: PassageEncoder, generate: Generate, rng: random.Random) -> Iterator[Passage]:
    write = _questions if encoder.has_template else _documents
    while True:
        yield from sorted(map(Passage.of, write(encoder, generate, rng)), key=lambda passage: not passage.held_out)


def _questions(encoder: PassageEncoder, generate: Generate, rng: random.Random) -> Iterator[list[int]]:
    openings, stops = rng.sample(_QUESTIONS, _AT_ONCE), list(encoder.control_tokens.values())
    prompts = [encoder.chat([Message("user", opening)], leave_open=True) for opening in openings]
    outputs = generate([_request(prompt, _MAX_TOKENS, stops, rng) for prompt in prompts])
    for opening, prompt, output in zip(openings, prompts, outputs, strict=True):
        # The output is decoded after the prompt, since some tokenizers drop the space at the start of a text.
        text = opening + encoder.tokenizer.decode(prompt + output).removeprefix(encoder.tokenizer.decode(prompt))
        if output[-1] not in stops and (whole := _UP_TO_LAST_SENTENCE.match(text)):
            text = whole[0]
        if len(text := text.strip()) >= _LEAST_CHARS:
            yield encoder.chat([Message("user", text)])


def _documents(encoder: PassageEncoder, generate: Generate, rng: random.Random) -> Iterator[list[int]]:
    prompts = [encoder.completion(opening) for opening in rng.choices(_DOCUMENTS, k=_AT_ONCE)]
    outputs = generate([_request(prompt, _DOCUMENT_TOKENS, [], rng) for prompt in prompts])
    return (prompt + output for prompt, output in zip(prompts, outputs, strict=True) if len(output) == _DOCUMENT_TOKENS)


def _request(prompt_ids: list[int], max_tokens: int, stops: list[int], rng: random.Random) -> GenerateRequest:
    return GenerateRequest(
        prompt_ids=prompt_ids,
        max_tokens=max_tokens,
        stop_token_ids=stops,
        seed=rng.getrandbits(63),
        sampling=_SAMPLING,
        speculation=False,
    )
