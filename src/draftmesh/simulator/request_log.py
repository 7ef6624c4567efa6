"""Logs of requests, for `bench`, `replay` and `train`, in any format that a corpus's records can have."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest import logs
from draftmesh.services.ingest.finding import Findings, find_sources
from draftmesh.services.ingest.logs import Content
from draftmesh.services.ingest.records import listed, read_records
from draftmesh.services.ingest.sources import InputSettings, Source
from draftmesh.shared.chats import RecordedMessage
from draftmesh.shared.settings import Positive

_UNANSWERED = 'Chats left out, since they end in a question and have no "output"'
FAILED = "Rows left out, since they record a failure or no text"
_UNPAIRED = "Rows of a batch left out, since no other row has their custom_id"
_OTHER_MODELS = "Rows left out, since another model answered them"
_LOOKAHEAD_ROWS = 256
OWN_COLUMNS = ("time", "model", "tenant")
"""The columns that a table of --request-log's rows has beside the prompt and the output."""
_UnixTime = Annotated[float, msgspec.Meta(ge=0, le=1e11)]


class Served(msgspec.Struct, frozen=True):
    """How an answer was served, which a row of --request-log says from version 2 on."""

    started: _UnixTime
    time: _UnixTime
    worker: str
    steps: Positive
    output_tokens: Positive


class Exchange(NamedTuple):
    prompt: Content
    output: Content
    served: Served | None = None


class LogRow(NamedTuple):
    source: Source
    line: int
    fields: logs.Row

    @contextmanager
    def checked(self, shape: str) -> Iterator[None]:
        try:
            yield
        except msgspec.ValidationError as error:
            raise self.source.error(self.line, f"expected a row like {shape} ({error})") from None
        except UnicodeEncodeError as error:  # Half a surrogate pair is legal in JSON, but no tokenizer takes it.
            half = ord(error.object[error.start])
            raise self.source.error(self.line, f"the text has \\u{half:x}, which is half of a character") from None


class _Prompt(msgspec.Struct):
    prompt: Annotated[str, msgspec.Meta(min_length=1)]


class RecordedRequest(msgspec.Struct):
    prompt: Content | None = None
    messages: list[RecordedMessage] | None = None


def read_prompts(path: Path, encoding: str = "utf-8") -> list[str]:
    prompts = []
    for row in _rows([path], encoding, ["prompt"]):
        with row.checked('{"prompt": "..."}'):
            prompts.append(msgspec.convert(row.fields, _Prompt).prompt)
            prompts[-1].encode()
    if not prompts:
        raise DraftmeshError(f"{path} holds no prompts.")
    return prompts


def read_exchanges(
    paths: Sequence[Path],
    vocab_size: int,
    encoding: str = "utf-8",
    *,
    prompt_field: str | None = None,
    output_field: str | None = None,
    model: str = "",
    served_model_name: str | None = None,
) -> Iterator[Exchange]:
    """Yields the requests that have an output, in order. Each assistant turn of a chat counts as one request."""
    left_out: Counter[str] = Counter()
    named = [each for field in (prompt_field, output_field) if field for each in (field, field.partition(".")[0])]
    rows = _rows(paths, encoding, [*logs.COLUMNS, *OWN_COLUMNS, *Served.__struct_fields__, *named])
    for row in joined(of_one_model(rows, model, served_model_name, left_out), left_out):
        if logs.has_failed(row.fields):
            left_out[FAILED] += 1
            continue
        with row.checked('{"prompt": ..., "output": ...} or a chat'):
            exchanges = _exchanges(row, prompt_field, output_field)
            msgspec.json.encode(exchanges)
        left_out[_UNANSWERED] += not exchanges
        for exchange in exchanges:
            if (largest := max(_largest_id(exchange.prompt), _largest_id(exchange.output))) >= vocab_size:
                raise row.source.error(row.line, f"token id {largest} is outside the {vocab_size:,} tokens of --model")
            if exchange.output:
                yield exchange._replace(served=_served(row.fields))
    for why, count in (+left_out).items():
        print(f"{why}: {count:,}.", file=sys.stderr)


def _exchanges(row: LogRow, prompt_field: str | None, output_field: str | None) -> list[Exchange]:
    def at(path: str) -> object:
        if (value := logs.at_path(row.fields, path)) is logs.MISSING:
            raise row.source.error(row.line, f"the row has no {path!r}; its keys are {listed(row.fields)}")
        return value

    fields = row.fields
    if prompt_field:
        is_chat = isinstance(given := at(prompt_field), list) and any(isinstance(each, dict) for each in given)
        fields = {"messages" if is_chat else "prompt": given}
    request = msgspec.convert(logs.request_of(fields), RecordedRequest)
    prompt, messages = request.prompt, request.messages
    answer = at(output_field) if output_field else logs.answer_of(row.fields, messages)
    if answer is None and output_field:
        return []
    if answer is not None and (prompt is not None or messages is not None):
        # Only this answer is replayed, since in such a log the chat's earlier answers have rows of their own.
        text = "\n".join(message.text for message in messages or ())
        return [Exchange(text if prompt is None else prompt, logs.content_of(answer))]
    if messages and any(message.is_answer for message in messages):
        if not messages[-1].is_answer:
            return []  # The assistant turns of an unanswered chat may be examples that the model never wrote.
        texts = [message.text for message in messages]
        return [Exchange("\n".join(texts[:i]), texts[i]) for i, message in enumerate(messages) if message.is_answer]
    if messages is not None:
        missing = '"output" and no message with the role "assistant"'
    else:
        missing = '"prompt" or "messages"' if prompt is None else '"output"'
    raise row.source.error(row.line, f"the row has no {missing}; replay needs each request and its answer")


def _served(fields: logs.Row) -> Served | None:
    """A row whose times are missing, or were mangled by a spreadsheet, still has a text that can be replayed."""
    try:
        return msgspec.convert(fields, Served, strict=False) if is_own_log(fields) else None
    except msgspec.ValidationError:
        return None


def is_own_log(fields: logs.Row) -> bool:
    """A row of --request-log has its prompt as the model saw it, with the template applied."""
    return {"time", "tenant", "prompt", "output"} <= fields.keys()


def of_one_model(
    rows: Iterator[LogRow], model: str, served_model_name: str | None, left_out: Counter[str]
) -> Iterator[LogRow]:
    """Leaves out the rows of a --request-log that belong to other models. Rows that name none are kept.

    A model's rows go by its `served_model_name`, or else by its --model. If that is not in the log, it may be another
    path to the same model, so the log is taken whole as long as it has only one.
    """
    chosen = served_model_name
    while not chosen and (row := next(rows, None)):
        if not (first := _model_of(row)):
            yield row
            continue
        ahead = [row, *islice(rows, _LOOKAHEAD_ROWS * (first != model))]
        chosen, rows = model if model in map(_model_of, ahead) else first, chain(ahead, rows)
    for row in rows:
        if (found := _model_of(row)) in ("", chosen):
            yield row
        elif chosen in (served_model_name, model):
            left_out[_OTHER_MODELS] += 1
        else:
            problem = f"the log has the models {chosen!r:.200} and {found!r:.200}; choose one with --served-model-name"
            raise row.source.error(row.line, problem)


def _model_of(row: LogRow) -> str:
    return str(row.fields.get("model") or "") if is_own_log(row.fields) else ""


def joined(rows: Iterator[LogRow], left_out: Counter[str], *, needs_outputs: bool = True) -> Iterator[LogRow]:
    """Merges each input row of a batch with the output row of its `custom_id`. Other rows are yielded first.

    Without `needs_outputs`, an input row that has no output is yielded as it is.
    """
    inputs: dict[str, LogRow] = {}
    outputs: dict[str, LogRow] = {}
    for row in rows:
        if "custom_id" not in row.fields or ("body" in row.fields) == _is_output(row.fields):
            yield row
        elif row.fields["custom_id"] is None:
            left_out[FAILED] += 1
        else:
            side, name = inputs if "body" in row.fields else outputs, str(row.fields["custom_id"])
            if name in side and (logs.has_failed(row.fields) or logs.has_failed(side[name].fields)):
                left_out[FAILED] += 1
                side[name] = side[name] if logs.has_failed(row.fields) else row
            elif (first := side.setdefault(name, row)) is not row:
                place = f"{first.source.label}, line {first.line}"
                raise row.source.error(row.line, f"the custom_id {name!r:.80} is also that of {place}")
    if bool(inputs) != bool(outputs) and (needs_outputs or outputs):
        has, lacks = ("input", "output") if inputs else ("output", "input")
        raise DraftmeshError(f"This is a batch's {has}; name its {lacks} file too.")
    left_out[_UNPAIRED] += len(inputs.keys() ^ outputs.keys() if needs_outputs else outputs.keys() - inputs.keys())
    for name, row in inputs.items():
        if name in outputs:
            yield row._replace(fields=row.fields | outputs[name].fields)
        elif not needs_outputs:
            yield row


def _is_output(fields: logs.Row) -> bool:
    return "response" in fields and ("body" in fields or fields.keys().isdisjoint({"prompt", "messages"}))


def _largest_id(content: Content) -> int:
    return 0 if isinstance(content, str) else max(content, default=0)


def _rows(paths: Sequence[Path], encoding: str, columns: Sequence[str]) -> Iterator[LogRow]:
    findings = Findings()
    sources = find_sources(paths, InputSettings(field="prompt", encoding=encoding), findings, private=None)
    for skipped in findings.skipped_lines():
        print(f"{skipped}.", file=sys.stderr)
    for source in sources:
        for line, value in read_records(source, columns):
            if not isinstance(value, dict):
                raise source.error(line, 'expected a row like {"prompt": "...", "output": "..."}')
            yield LogRow(source, line, value)
