"""Documents as tokens: the ids that encoding each one whole would give, on all cores, in bounded memory.

Encoding takes about 150 times a text's size in memory and uses one core for it, so long documents are cut in pieces.

Each cut is tested with the tokenizer. Where no tested place passes, as in one endless word, the cut is forced and a few
tokens beside it may differ.
"""

import os
import re
from array import array
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeAlias

from tokenizers import Encoding, Tokenizer

from draftmesh.services.ingest.documents import Document

Run: TypeAlias = "array[int]"
"""Consecutive token ids of one document. An empty run ends the document."""

PIECE_CHARS = 8192
_SEARCH_CHARS = 2048
_CONTEXT_CHARS = 64
_TRIES = 4
_BATCH_CHARS = 8 * PIECE_CHARS * min(os.cpu_count() or 1, 32)
_ENCODING_OVERHEAD_CHARS = 32

# Patterns for places to cut, best first. The text that a pattern matches is dropped: dropping the space suits
# tokenizers that put one before every text. Text without spaces is cut before punctuation, and failing that anywhere.
_CUTS = [re.compile(cut) for cut in (r"(?<=\w)(?= \w)", r"(?<=\w) (?=\w)", r"(?<=\w)(?=\W)", r"(?=\S)")]


def tokenize(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Run]:
    """Yields the documents' token runs. The next batch is encoded in a thread while the caller handles this one."""
    with ThreadPoolExecutor(1, thread_name_prefix="tokenize") as encoder:
        pending = None
        for batch in _batches(documents, tokenizer):
            texts = [text for text in batch if text]
            submitted = batch, encoder.submit(tokenizer.encode_batch_fast, texts, add_special_tokens=False)
            if pending:
                yield from _runs(*pending)
            pending = submitted
        if pending:
            yield from _runs(*pending)


def _runs(batch: list[str], encoded: Future[list[Encoding]]) -> Iterator[Run]:
    encodings = iter(encoded.result())
    for text in batch:
        if not text:
            yield array("i")
        elif ids := next(encodings).ids:
            yield array("i", ids)


def _batches(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[list[str]]:
    """Yields batches of text pieces. An empty string marks the end of each document."""
    batch: list[str] = []
    chars = 0
    for document in documents:
        for text in chain(_pieces(document, tokenizer), [""]):
            batch.append(text)
            chars += len(text) + _ENCODING_OVERHEAD_CHARS
            if chars >= _BATCH_CHARS:
                yield batch
                batch, chars = [], 0
    if batch:
        yield batch


def _pieces(document: Document, tokenizer: Tokenizer) -> Iterator[str]:
    """Cuts a document into pieces. The cuts depend only on the text, not on the blocks that it arrives in."""
    rest = ""
    for block in document:
        text, start = rest + block, 0
        while len(text) - start >= PIECE_CHARS + _CONTEXT_CHARS:
            end, following = _find_cut(text, start + PIECE_CHARS, tokenizer)
            yield text[start:end]
            start = following
        rest = text[start:]
    if rest:
        yield rest


def _find_cut(text: str, limit: int, tokenizer: Tokenizer) -> tuple[int, int]:
    """Returns where a piece ends and the next begins. A cut is accepted if the tokens around it stay the same."""

    def ids(start: int, end: int) -> list[int]:
        encoded: list[int] = tokenizer.encode(text[start:end], add_special_tokens=False).ids
        return encoded

    for pattern in _CUTS:
        for match in islice(pattern.finditer(text, limit - _SEARCH_CHARS, limit), _TRIES):
            end, following = match.span()
            before, after = end - _CONTEXT_CHARS, following + _CONTEXT_CHARS
            if ids(before, end) + ids(following, after) == ids(before, after):
                return end, following
    return limit, limit
