"""Reading the files of `draftmesh train`.

A record that has a prompt or messages is a request: its answer is read if it has one, and is written by the model if
not. Every other record or file is the text of a corpus, as `ingest` reads it.
"""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, groupby
from pathlib import Path
from typing import Any, Literal

import msgspec
import xxhash

from draftmesh.corpus_files.building import private_paths
from draftmesh.errors import DraftmeshError
from draftmesh.services.gateway.generation.messages import Message
from draftmesh.services.ingest import logs
from draftmesh.services.ingest.documents import Document, documents_of, read_documents
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.json_stream import json_records
from draftmesh.services.ingest.records import csv_records, listed, read_records
from draftmesh.services.ingest.sensitive import is_request_log, text_head
from draftmesh.services.ingest.sources import Record, Source, text_blocks
from draftmesh.shared.chats import RecordedMessage
from draftmesh.simulator.request_log import (
    FAILED,
    OWN_COLUMNS,
    LogRow,
    RecordedRequest,
    is_own_log,
    joined,
    of_one_model,
)
from draftmesh.training.passages import Passage, PassageEncoder, distinct, held_out_first
from draftmesh.training.settings import TrainSettings

_COLUMNS = ("prompt", "text", *logs.COLUMNS, *OWN_COLUMNS, "salted", "cache_salt")
_SALT_PATHS = tuple(
    f"{wrapper}{extra}cache_salt"
    for wrapper in ("", "body.", "request.", "proxy_server_request.", "proxy_server_request.body.")
    for extra in ("", "extra_body.")
)
_FALSE = ("", "false", "0", "no", "none", "null")  # A table has its flags as text.
_ROLES: dict[str, Literal["system", "user"]] = {"system": "system", "developer": "system"}

_OTHER_TENANTS = "Rows left out, since they are not of --tenant"
_SALTED = "Rows left out, since their requests were salted"
_UNMARKED = "Rows left out, since an earlier release logged them and may have been given a salt (see --assume-unsalted)"


class Reader:
    """Finds the files at once, and reads them only as far as their passages are asked for."""

    def __init__(self, paths: Sequence[str], settings: TrainSettings, model: str = "") -> None:
        self.left_out: Counter[str] = Counter()
        """How many rows have been left out, for each reason."""
        self._settings, self._model = settings, model
        findings, private = Findings(), private_paths([settings.data_path])
        self._sources = find_sources(paths, settings, findings, private=private, check=False)
        for line in findings.skipped_lines():
            print(f"{line}.", file=sys.stderr)
        for problem in findings.unreadable:
            self._skip_or_raise(DraftmeshError(problem))
        # Time may run out before the files do. In this order, those that were read come from all over a folder.
        self._sources.sort(key=lambda source: xxhash.xxh3_64_intdigest(ascii(Path(source.path).name).encode()))

    def passages(self, encoder: PassageEncoder) -> Iterator[Passage]:
        return held_out_first(distinct(self._passages(encoder)))

    def _passages(self, encoder: PassageEncoder) -> Iterator[Passage]:
        whole_files = [source for source in self._sources if not self._has_rows(source)]
        rows = chain.from_iterable(self._rows(source) for source in self._sources if self._has_rows(source))
        own = of_one_model(rows, self._model, self._settings.served_model_name, self.left_out)
        allowed = filter(self._may_learn, joined(own, self.left_out, needs_outputs=False))
        for is_request, group in groupby(allowed, self._is_request):
            if is_request:
                yield from chain.from_iterable(self._requests(row, encoder) for row in group)
            else:
                texts = (documents_of(row.source, Record(row.line, row.fields)) for row in group)
                yield from encoder.pieces(chain.from_iterable(texts))
        yield from encoder.pieces(chain.from_iterable(map(self._documents, whole_files)))

    def _has_rows(self, source: Source) -> bool:
        if source.format == "text":
            return self._settings.prompts or is_request_log(text_head(Path(source.path)))
        if source.format in ("html", "pdf", "docx", "rtf") and self._settings.prompts:
            raise DraftmeshError(f"--prompts takes text, JSON, CSV or Parquet, and {source.label} is none of them.")
        return source.format in ("json_lines", "csv", "tsv", "parquet", "stream")

    def _rows(self, source: Source) -> Iterator[LogRow]:
        try:
            for line, value in self._records(source):
                if not isinstance(value, dict):
                    is_chat = isinstance(value, list) and not source.field
                    value = {"messages" if is_chat else source.field or "text": value}
                yield LogRow(source, line, value)
        except DraftmeshError as error:
            self._skip_or_raise(error)

    def _records(self, source: Source) -> Iterator[Record]:
        columns = (source.field, source.field.partition(".")[0], *_COLUMNS) if source.field else _COLUMNS
        if source.format not in ("text", "stream"):
            return read_records(source, columns)
        blocks = text_blocks(source, lambda _: None)
        first = next(blocks, "")
        blocks, is_stream = chain([first], blocks), source.format == "stream"
        if is_request_log(first) or (is_stream and first.lstrip().startswith(("{", "[", '"'))):
            return json_records(source, blocks)
        if is_stream and source.field:
            return csv_records(source, blocks, columns)
        if self._settings.prompts:
            return (Record(number, line.strip()) for number, line in enumerate(_lines(blocks), 1))
        return (Record(1, block) for block in blocks)

    def _documents(self, source: Source) -> Iterator[Document]:
        for document in self._guarded(read_documents([source], warn=_warn)):
            yield self._guarded(iter(document))

    def _guarded(self, parts: Iterator[Any]) -> Iterator[Any]:
        try:
            yield from parts
        except DraftmeshError as error:
            self._skip_or_raise(error)

    def _skip_or_raise(self, error: DraftmeshError) -> None:
        if not self._settings.skip_unreadable:
            raise error
        print(f"Skipped (unreadable): {error}", file=sys.stderr)

    def _may_learn(self, row: LogRow) -> bool:
        fields, why = row.fields, None
        salts = (logs.at_path(fields, path) for path in _SALT_PATHS)
        if "tenant" in fields and str(fields["tenant"] or "").strip() != self._settings.tenant:
            why = _OTHER_TENANTS
        elif str(fields.get("salted")).strip().lower() not in _FALSE or any(s and s is not logs.MISSING for s in salts):
            why = _SALTED
        elif is_own_log(fields) and "salted" not in fields and not self._settings.assume_unsalted:
            why = _UNMARKED
        elif logs.has_failed(fields):
            why = FAILED
        if why:
            self.left_out[why] += 1
        return not why

    def _is_request(self, row: LogRow) -> bool:
        if self._settings.prompts or self._settings.field:
            return self._settings.prompts
        with row.checked("a request or a text"):
            request = logs.request_of(row.fields)
        # In a table with both kinds of column, a row of text has an empty prompt.
        return bool(request) and bool(any(request.values()) or not row.fields.get("text"))

    def _requests(self, row: LogRow, encoder: PassageEncoder) -> list[Passage]:
        passages = []
        with row.checked('{"prompt": "..."} or a chat'):
            request = msgspec.convert(self._request_of(row), RecordedRequest)
            answer = None if self._settings.prompts else logs.answer_of(row.fields, request.messages)
            content = None if answer is None else logs.content_of(answer)
            msgspec.json.encode([request, content])  # This refuses half of a surrogate pair.
            try:
                for prompt_ids, text in self._exchanges(row, request, content, encoder):
                    passages.append(Passage.of(prompt_ids, encoder.verbatim(text) if text else None))
            except DraftmeshError as error:
                self.left_out[f"Rows left out ({str(error).rstrip('.')})"] += 1
        ids = (token for each in passages for token in chain(each.prompt_ids, each.answer_ids or ()))
        if (largest := max(ids, default=0)) >= encoder.vocab_size:
            raise row.source.error(row.line, f"token id {largest} is outside the model's {encoder.vocab_size:,} tokens")
        return [passage for passage in passages if passage.prompt_ids]

    def _request_of(self, row: LogRow) -> logs.Row:
        if not (key := self._settings.field) and (request := logs.request_of(row.fields)):
            return request
        if (value := logs.at_path(row.fields, key or "text")) is logs.MISSING:
            problem = f"the record has no {key or 'prompt'!r}; name a key with --field: {listed(row.fields)}"
            raise row.source.error(row.line, problem)
        is_chat = isinstance(value, list) and any(isinstance(each, dict) for each in value)
        return {"messages" if is_chat else "prompt": value}

    def _exchanges(
        self, row: LogRow, request: RecordedRequest, answer: logs.Content | None, encoder: PassageEncoder
    ) -> Iterator[tuple[list[int], logs.Content | None]]:
        """Yields each prompt of the row with its answer. Every assistant turn of a finished chat is an answer."""
        prompt, messages = request.prompt, request.messages
        if isinstance(prompt, list) or (prompt and is_own_log(row.fields)):
            yield encoder.verbatim(prompt), answer
        elif prompt and (row.fields.get("url") == "/v1/completions" or "text_completion" in _call_type(row.fields)):
            yield encoder.completion(prompt), answer
        elif prompt and prompt.strip():
            yield encoder.question(prompt), answer
        elif messages and (answer is not None or not messages[-1].is_answer):
            yield encoder.chat(_for_template(messages)), answer
        elif messages:
            for turn, message in enumerate(messages):
                if turn and message.is_answer:
                    yield encoder.chat(_for_template(messages[:turn])), None if self._settings.prompts else message.text


def _lines(blocks: Iterator[str]) -> Iterator[str]:
    rest = ""
    for block in blocks:
        *lines, rest = (rest + block).split("\n")
        yield from lines
    yield rest


def _call_type(fields: logs.Row) -> str:
    return str(fields.get("call_type"))


def _for_template(messages: list[RecordedMessage]) -> list[Message]:
    """Tool calls and their results become plain text, which every template takes."""
    return [
        Message("assistant" if each.is_answer else _ROLES.get(each.role or each.speaker or "", "user"), each.text)
        for each in messages
    ]


def _warn(sentence: str) -> None:
    print(f"Warning: {sentence}", file=sys.stderr)
