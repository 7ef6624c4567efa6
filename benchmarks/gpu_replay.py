"""Recorded outputs in place of a random model's samples, which no drafter could guess.

The benchmark runs the whole real step, sampling included, and only then replaces the samples. The `recycled` source
still sees the random logits, so it costs its time and guesses nothing.
"""

import copy
import functools
import tempfile
from array import array
from pathlib import Path

import msgspec

from benchmarks.drafter import column, encode
from benchmarks.mesh import SMOLLM
from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.fingerprint import tokenizer_fingerprint
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.services.worker.runners.base import Runner, sample_on_host
from draftmesh.shared.model_files import open_model


class Recording(msgspec.Struct, kw_only=True):
    tokenizer_fingerprint: str
    vocab_size: int
    documents: list[list[int]]
    prompts: list[list[int]]
    outputs: list[list[int]]

    def folded(self, vocab_size: int) -> "Recording":
        """Returns the recording with its ids folded into a toy model's smaller vocabulary."""
        names = "documents", "prompts", "outputs"
        texts = {name: [[token % vocab_size for token in text] for text in getattr(self, name)] for name in names}
        return msgspec.structs.replace(self, vocab_size=vocab_size, **texts)

    def corpus(self) -> Corpus:
        builder = CorpusBuilder(self.tokenizer_fingerprint, self.vocab_size)
        for document in self.documents:
            builder.extend(array("i", document))
            builder.end_document()
        with tempfile.TemporaryDirectory() as folder:
            builder.write(Path(folder, "snapshot"))
            return Corpus.open(Path(folder, "snapshot"))


def tokenize(workloads: Path, recordings: Path, *, model: str = SMOLLM) -> None:
    """Writes RECORDINGS from WORKLOADS, which holds a folder for each set, with corpus.jsonl and requests.jsonl."""
    tokenizer = open_model(model).tokenizer(control_tokens=False)
    sets = {
        requests.parent.name: Recording(
            tokenizer_fingerprint=tokenizer_fingerprint(tokenizer),
            vocab_size=tokenizer.get_vocab_size(),
            documents=encode(tokenizer, column(requests.with_name("corpus.jsonl"), "text")),
            prompts=encode(tokenizer, column(requests, "prompt")),
            outputs=encode(tokenizer, column(requests, "output")),
        )
        for requests in sorted(workloads.glob("*/requests.jsonl"))
    }
    if not sets:
        raise SystemExit(f"No folder in {workloads} holds a requests.jsonl.")
    recordings.write_bytes(msgspec.msgpack.encode(sets))


def read_recordings(path: Path) -> dict[str, Recording]:
    return msgspec.msgpack.decode(path.read_bytes(), type=dict[str, Recording])


def replaying(model: Runner, outputs: list[list[int]]) -> Runner:
    """Runs the whole real step, and then overwrites its samples. A request's seed is the index of its output."""

    def run(batch, sampling_of=sample_on_host):
        sampling_of = functools.cache(sampling_of)
        result = model.run(batch, sampling_of)
        if not batch.output_rows:
            return result
        for index, (sampled, end) in enumerate(zip(result.sequences, batch.starts[1:], strict=True)):
            request = sampling_of(index).request
            output, last = outputs[request.seed], len(request.prompt_ids) - 1
            sampled.tokens[:] = [
                output[position - last] for position in batch.positions[end - len(sampled.tokens) : end]
            ]
        return result

    replayed = copy.copy(model)
    replayed.run = run
    return replayed
