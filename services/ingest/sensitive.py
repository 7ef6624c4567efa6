"""Recognising files that hold keys or people's requests. Their content decides, since rotation changes their names."""

import re
from contextlib import suppress
from pathlib import Path

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sources import UNKNOWN_SIZE, Source, open_bytes

_HEAD_BYTES = 1 << 17
_CONFIG_BYTES = 1 << 20
_KEY_LINE = re.compile(r"[\w.@-]{1,64}\s+(?P<key>[\w.~+/=-]{16,512})(\s+#.*)?", re.ASCII)
_SECRET_SETTING = re.compile(
    r"""^[ \t]*["']?((admin|api)[-_]key|mesh[-_]secret|redis[-_]url)["']?[ \t]*=""", re.MULTILINE
)
_LOG_KEYS = ("time", "tenant", "prompt")
# A row may start on any line, since `tail -c` cuts a log anywhere. `jq` may have spread it out or sorted its keys.
_LOG_ROW = re.compile(r'^[ \t\[]*{\s*"(time|model|tenant|prompt|output)":', re.MULTILINE)
_BATCH_OUTPUT = re.compile(r'^{"id":"batch_req_\w+","custom_id":', re.MULTILINE)


def text_head(path: Path, size_bytes: int = _HEAD_BYTES) -> str:
    """Returns the start of a file, unpacked. It is empty for anything but a regular file."""
    if not path.is_file():
        return ""
    head = bytearray()
    source = Source(str(path), "text", str(path), UNKNOWN_SIZE, gzip=True)
    # A cut gzip file is judged by the part that unpacks. The error is reported when the file is read.
    with suppress(DraftmeshError), open_bytes(source, lambda _: None) as file:
        while len(head) < size_bytes and (block := file.read1()):
            head += block
    if len(head) >= size_bytes and (end := head.rfind(b"\n")) > 0:
        del head[end:]  # Half a line would not look like a key.
    # Dropping the NUL bytes and undecodable bytes leaves the ASCII of UTF-16 and UTF-32 too, in any byte order.
    return head.replace(b"\0", b"").replace(b"\r", b"\n").decode("utf-8-sig", "ignore")


def holds_keys(path: Path, head: str) -> bool:
    """Whether a file looks like an API key file, or like a --config file (or its backup) that sets a secret.

    `ingest` is not told where the key file is, so it goes by the format: every line has a name and a key, and at least
    one key has a digit.
    """
    if ".toml" in path.name.lower():
        return bool(_SECRET_SETTING.search(text_head(path, _CONFIG_BYTES)))
    has_digit = False
    for line in (found[0].strip() for found in re.finditer(r".+", head)):
        if line and not line.startswith("#"):
            if not (entry := _KEY_LINE.fullmatch(line)):
                return False
            has_digit = has_digit or bool(re.search(r"\d", entry["key"]))
    return has_digit


def is_request_log(head: str) -> bool:
    return all(f'"{key}":' in head for key in _LOG_KEYS) and bool(_LOG_ROW.search(head))


def is_batch_output(head: str) -> bool:
    return '"batch_req_' in head and bool(_BATCH_OUTPUT.search(head))
