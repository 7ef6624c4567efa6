"""Documents in, a snapshot file and its manifest out."""

import hashlib
import struct
import tempfile
import time
import uuid
from array import array
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path

import msgspec
from tokenizers import Tokenizer

from draftmesh.cython_ext.draft.corpus_builder import MAX_TOKENS, CorpusBuilder
from draftmesh.cython_ext.draft.sources.corpus import Corpus
from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.documents import Document, read_documents
from draftmesh.services.ingest.sources import Progress, Source, Warn
from draftmesh.services.ingest.tokenizing import Run, tokenize
from draftmesh.shared.model_files import open_model
from draftmesh.shared.store.base import CorpusKey, Manifest
from draftmesh.shared.store.files import file_checksum, os_errors

_INT32 = struct.Struct("<i")
_END_OF_DOCUMENT = _INT32.pack(-1)


class BuildJob(msgspec.Struct, frozen=True, kw_only=True):
    key: CorpusKey
    sources: list[Source]
    model_path: str
    max_tokens: int
    snapshot: str
    """The file to write."""
    base: str | None = None
    """A snapshot whose documents come first."""
    overtaken: tuple[str, int] | None = None
    """Set on a retry, and read in place of `sources`, which may be pipes that cannot be read again.

    It holds the path of the previous attempt's snapshot, and the number of documents at its start to skip.
    """
    limit_flag: str = "--max-corpus-tokens"
    """The flag that set `max_tokens`, for the error message."""


def build_snapshot(job: BuildJob, progress: Progress = lambda _: None, warn: Warn = lambda _: None) -> Manifest:
    files = open_model(job.model_path)
    tokenizer = files.tokenizer(control_tokens=False)
    fingerprint = files.tokenizer_fingerprint
    snapshot, max_tokens = Path(job.snapshot), min(job.max_tokens, MAX_TOKENS)

    if job.overtaken:
        path, skipped = job.overtaken
        earlier = Corpus.open(path, fingerprint)
        runs, most_tokens = document_runs(islice(earlier.iter_documents(), skipped, None)), earlier.tokens
    else:
        runs = tokenize(_not_blank(read_documents(job.sources, progress, warn), job.sources), tokenizer)
        most_tokens = sum(source.size_bytes for source in job.sources)  # A token is at least one byte.
    if job.base:
        base = Corpus.open(job.base, fingerprint)
        runs, most_tokens = chain(document_runs(base.iter_documents()), runs), most_tokens + base.tokens
    runs = _capped(runs, max_tokens, job.limit_flag)
    if most_tokens > max_tokens:
        runs = _spooled_to_disk(runs, snapshot.parent)
    return write_snapshot(runs, job.key, fingerprint, vocabulary_size(tokenizer), snapshot)


def vocabulary_size(tokenizer: Tokenizer) -> int:
    return int(max(tokenizer.get_vocab().values())) + 1


def document_runs(documents: Iterable[Run]) -> Iterator[Run]:
    for document in documents:
        yield document
        yield array("i")


def write_snapshot(runs: Iterable[Run], key: CorpusKey, fingerprint: str, vocab_size: int, snapshot: Path) -> Manifest:
    builder = CorpusBuilder(fingerprint, vocab_size)
    digest = hashlib.sha256()
    document_start = 0
    with os_errors(f"write to {snapshot.parent}"):
        try:
            for run in runs:
                if run:
                    builder.extend(run)
                    digest.update(run)
                elif builder.tokens > document_start:
                    builder.end_document()
                    digest.update(_END_OF_DOCUMENT)
                    document_start = builder.tokens
            documents, tokens = builder.documents, builder.tokens
            snapshot_bytes = builder.write(snapshot)
        except MemoryError:
            raise DraftmeshError("Memory ran out while the corpus was built; split it.", status=413) from None
    return Manifest(
        key=key,
        version=uuid.uuid4().hex,
        created=int(time.time()),
        documents=documents,
        tokens=tokens,
        tokens_sha256=digest.hexdigest(),
        tokenizer_fingerprint=fingerprint,
        snapshot_bytes=snapshot_bytes,
        snapshot_checksum=file_checksum(snapshot),
    )


def _not_blank(documents: Iterable[Document], sources: list[Source]) -> Iterator[Document]:
    """Passes the documents through, and raises after the last one if they held nothing but white space."""
    blank = True

    def watched(document: Document) -> Iterator[str]:
        nonlocal blank
        for block in document:
            blank = blank and (not block or block.isspace())
            yield block

    yield from map(watched, documents)
    if blank:
        subject = sources[0].label if len(sources) == 1 else f"Each of the {len(sources)} files"
        raise DraftmeshError(f"{subject} holds no text, and a corpus cannot be empty.")


def _capped(runs: Iterable[Run], max_tokens: int, flag: str) -> Iterator[Run]:
    tokens = 0
    for run in runs:
        tokens += len(run)
        if tokens > max_tokens:
            raise DraftmeshError(
                f"The corpus has more than {max_tokens:,} tokens, the most that {flag} allows it.", status=413
            )
        yield run


def _spooled_to_disk(runs: Iterable[Run], folder: Path) -> Iterator[Run]:
    """Spools the tokens to disk, so that a corpus over the cap is refused before its automaton takes any memory."""
    with tempfile.TemporaryFile(dir=folder) as spool:
        for run in runs:
            spool.write(_INT32.pack(len(run)))
            spool.write(run)
        spool.seek(0)
        while header := spool.read(_INT32.size):
            yield array("i", spool.read(_INT32.size * _INT32.unpack(header)[0]))
