"""Tokens per step and time per draft, without a model: python -m benchmarks.drafter WORKLOADS [--source FOLDER]

WORKLOADS holds a folder for each set, with corpus.jsonl ({"text"}) and requests.jsonl ({"prompt", "output"}).

Tokens per step at 16 nodes, with SmolLM2's tokenizer. `recency` and `frequency` give 8 nodes to the corpus.

    Policy     Chat  Math  SQL
    blend      2.25  2.87  4.01
    recency    1.99  2.45  3.70
    frequency  2.03  2.52  3.77

With a corpus of 10M tokens of Python, `blend` makes 16.0 tokens per step on 256-token excerpts of the corpus, and 2.78
on files held out of it. A draft and its update take 43 to 50 µs on a shared Zen 4 core.
"""

import json
import random
import tempfile
import time
from array import array
from collections.abc import Iterable, Iterator
from pathlib import Path

import cyclopts
from tokenizers import Tokenizer

from benchmarks.mesh import SMOLLM
from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.drafter import Drafter
from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.shared.model_files import open_model
from draftmesh.simulator.replay import Request, replay

NODES = 16
PROMPT_TOKENS = OUTPUT_TOKENS = 256
TIMED_TOKENS = 25


def encode(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    return [encoding.ids for encoding in tokenizer.encode_batch_fast(texts, add_special_tokens=False)]


def column(path: Path, field: str) -> list[str]:
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line)[field] for line in lines]


def build(tokenizer: Tokenizer, documents: Iterable[list[int]]) -> Corpus:
    builder = CorpusBuilder(tokenizer_fingerprint(tokenizer), tokenizer.get_vocab_size())
    for document in documents:
        builder.extend(array("i", document))
        builder.end_document()
    with tempfile.TemporaryDirectory() as folder:
        builder.write(Path(folder, "snapshot"))
        return Corpus.open(Path(folder, "snapshot"))


def load(tokenizer: Tokenizer, folder: Path) -> tuple[list[Request], Corpus]:
    prompts, outputs = (encode(tokenizer, column(folder / "requests.jsonl", field)) for field in ("prompt", "output"))
    corpus = build(tokenizer, encode(tokenizer, column(folder / "corpus.jsonl", "text")))
    return list(map(Request, prompts, outputs)), corpus


def excerpts(documents: Iterable[list[int]], count: int) -> list[Request]:
    """Requests that continue a document from a random place in it."""
    rng, size = random.Random(0), PROMPT_TOKENS + OUTPUT_TOKENS
    long_enough = [document for document in documents if len(document) >= size]
    requests = []
    for document in rng.sample(long_enough, min(count, len(long_enough))):
        start = rng.randint(0, len(document) - size) + PROMPT_TOKENS
        requests.append(Request(document[start - PROMPT_TOKENS : start], document[start : start + OUTPUT_TOKENS]))
    return requests


def drafters() -> Iterator[tuple[str, Drafter]]:
    yield "blend", Drafter()
    yield "recency", Drafter(policy="recency", corpus_nodes=NODES // 2, history_depth=18)
    yield "frequency", Drafter(policy="frequency", corpus_nodes=NODES // 2, history_depth=18)


def tokenizing_us(tokenizer: Tokenizer, requests: list[Request]) -> float:
    texts = [tokenizer.decode(request.output_ids[:TIMED_TOKENS]) for request in requests] * 20
    started = time.perf_counter()
    for text in texts:
        tokenizer.encode(text, add_special_tokens=False)
    return (time.perf_counter() - started) / len(texts) * 1e6


def report_source(tokenizer: Tokenizer, folder: Path, tokens: int) -> None:
    """Prints the drafter's results on source code. Every tenth file is held out of the corpus."""
    kept: list[list[int]] = []
    held_out: list[list[int]] = []
    for index, path in enumerate(sorted(folder.rglob("*.py"))):
        text = path.read_text(encoding="utf-8", errors="replace")
        (kept if index % 10 else held_out).extend(encode(tokenizer, [text]))
        if index % 10 and (tokens := tokens - len(kept[-1])) <= 0:
            break
    corpus, unseen, seen = build(tokenizer, kept), excerpts(held_out, 200), excerpts(kept, 200)
    print(f"\nPython source, {corpus.tokens:,} tokens in the corpus")
    print(f"| Policy | In the corpus | Held out | Draft and update, µs | Tokenizing {TIMED_TOKENS} tokens, µs |")
    print("|---" * 5 + "|")
    for name, drafter in drafters():
        known = replay(seen, drafter, NODES, [corpus])
        drafter.flush()
        new = replay(unseen, drafter, NODES, [corpus])
        print(
            f"| {name} | {known.tokens_per_step:.2f} | {new.tokens_per_step:.3f} | {new.draft_us:.1f} "
            f"| {tokenizing_us(tokenizer, unseen):.1f} |"
        )


def main(workloads: Path, *, source: Path | None = None, tokens: int = 10_000_000, model: str = SMOLLM) -> None:
    """`source` is searched for *.py files, to make a corpus of `tokens` tokens."""
    tokenizer = open_model(model).tokenizer(control_tokens=False)
    sets = {path.parent.name: load(tokenizer, path.parent) for path in sorted(workloads.glob("*/requests.jsonl"))}
    print("| Policy |", " | ".join(sets), "|\n" + "|---" * (len(sets) + 1) + "|")
    for name, drafter in drafters():
        figures = []
        for requests, corpus in sets.values():
            drafter.flush()
            figures.append(f"{replay(requests, drafter, NODES, [corpus]).tokens_per_step:.3f}")
        print(f"| {name} |", " | ".join(figures), "|", flush=True)
    if source:
        report_source(tokenizer, source, tokens)


if __name__ == "__main__":
    cyclopts.run(main)
