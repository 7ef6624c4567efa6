"""Which text of a file makes its documents."""

import codecs
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import logs
from draftmesh.services.ingest.json_stream import json_records
from draftmesh.services.ingest.prose import prose_of
from draftmesh.services.ingest.records import csv_records, listed, read_records
from draftmesh.services.ingest.sources import BLOCK_CHARS, Progress, Record, Source, Warn, text_blocks
from draftmesh.shared.chats import RecordedMessage

Document = Iterable[str]
"""A document's text in blocks of any size, so that a long one is never held whole."""

_DEFAULT_COLUMNS = ("text", "output", "response", "messages", "conversations")


class _DocumentList(msgspec.Struct):
    documents: list[str]


def read_documents(
    sources: Iterable[Source], progress: Progress = lambda _: None, warn: Warn = lambda _: None
) -> Iterator[Document]:
    for source in sources:
        if source.format == "text":
            yield text_blocks(source, progress)
        elif source.format in ("html", "pdf", "docx", "rtf"):
            yield _drained(_split(prose_of(source, progress, warn)))
        elif source.format == "stream":
            yield from _read_stream(source, progress)
        elif source.format == "document_list":
            yield from _read_document_list(source, progress)
        else:
            yield from _documents(source, read_records(source, _fields(source), progress))


def _read_stream(source: Source, progress: Progress) -> Iterator[Document]:
    blocks = text_blocks(source, progress)
    first = next(blocks, "")
    blocks = chain([first], blocks)
    if first.lstrip().startswith(("{", "[", '"')):
        try:
            yield from _documents(source, json_records(source, blocks))
        except DraftmeshError as error:
            raise DraftmeshError(f"{str(error).removesuffix('.')}; if it is not JSON, give --input-format.") from None
    elif source.field:
        yield from _documents(source, csv_records(source, blocks, _fields(source)))
    else:
        yield blocks


def _read_document_list(source: Source, progress: Progress) -> Iterator[Document]:
    try:
        body = Path(source.path).read_bytes().removeprefix(codecs.BOM_UTF8)
        texts = deque(msgspec.json.decode(body, type=_DocumentList).documents)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise DraftmeshError(f'{source.label}: expected {{"documents": [string]}} ({error}).') from None
    del body
    progress(source.size_bytes)
    while texts:
        yield _drained(_split(texts.popleft()))


def _fields(source: Source) -> tuple[str, ...]:
    """Returns the names of the columns to read if the source is a table."""
    return (source.field, source.field.partition(".")[0]) if source.field else _DEFAULT_COLUMNS


def _documents(source: Source, records: Iterable[Record]) -> Iterator[Document]:
    # Unlike a loop, `map` keeps no reference to a record while its documents are being built.
    return chain.from_iterable(map(partial(documents_of, source), records))


def documents_of(source: Source, record: Record) -> list[Document]:
    documents = [_split(text) for text in _texts(source, record)]
    try:
        for block in chain.from_iterable(documents):
            block.encode()
    except UnicodeEncodeError as error:
        half = ord(error.object[error.start])
        raise source.error(record.line, f"the text has \\u{half:x}, which is half of a character") from None
    return [_drained(blocks) for blocks in documents]


def _texts(source: Source, record: Record) -> list[str]:
    value, subject = record.value, "a record"
    if isinstance(row := value, dict):
        if source.field:
            value, subject = logs.at_path(row, source.field), repr(source.field)
        elif "text" in row:
            value, subject = row["text"], "'text'"
        else:
            value = logs.MISSING
        if (value is logs.MISSING or value is None) and logs.has_failed(row):
            return []
        try:
            if value is logs.MISSING and not source.field and (answers := _answers(source, row)) is not None:
                return answers
            if isinstance(value, dict):
                with suppress(msgspec.ValidationError):
                    value = logs.content_of(value)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            raise source.error(record.line, f"the record is not one of chat messages or of a log ({error})") from None
        if value is logs.MISSING:
            problem = f"the record has no {source.field or 'text'!r}; name a key with {source.field_option}"
            raise source.error(record.line, f"{problem}: {listed(row) or 'it has none'}")
    if isinstance(value, str):
        return [value]
    if not isinstance(value, list):
        kind = "an object" if isinstance(value, dict) else repr(value)[:40].replace("None", "null")
        raise source.error(record.line, f"{subject} must be a string or a list of chat messages, not {kind}")
    try:
        messages = msgspec.convert(value, list[RecordedMessage])
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise source.error(record.line, f"{subject} is a list, but not of chat messages ({error})") from None
    return [message.text for message in messages if message.is_answer and message.text]


def _answers(source: Source, row: logs.Row) -> list[str] | None:
    """Returns the texts in a row of a log, a chat or a list of documents, or None if the row is none of these."""
    request = logs.request_of(row)
    messages = msgspec.convert(request.get("messages"), list[RecordedMessage] | None)
    is_log = request or source.format in ("csv", "tsv", "parquet") or not row.keys().isdisjoint({"custom_id", "object"})
    if is_log and (answer := logs.answer_of(row, messages)) is not None:
        return [msgspec.convert(logs.content_of(answer), str)]
    if "custom_id" in row and "body" in row:  # A row of a batch's input file has no answer; that is in the output file.
        return []
    if messages is not None:
        return [message.text for message in messages if message.is_answer and message.text]
    for key in "messages", "conversations":
        if isinstance(chat := row.get(key), str | list):
            return [chat] if isinstance(chat, str) else []
    documents: list[str] | None = msgspec.convert(row.get("documents"), list[str] | None)
    return documents


def _split(text: str) -> deque[str]:
    """Splits `text` into blocks to save memory.

    One emoji makes Python store four bytes for every character of a string. After the split, it widens only its own
    block.
    """
    return deque(text[start : start + BLOCK_CHARS] for start in range(0, len(text), BLOCK_CHARS))


def _drained(blocks: deque[str]) -> Iterator[str]:
    """Yields the blocks and drops each one, so that the text is freed while the automaton grows."""
    while blocks:
        yield blocks.popleft()
