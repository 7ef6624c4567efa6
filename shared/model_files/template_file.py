"""Reading the file of --chat-template."""

import re
from contextlib import suppress
from pathlib import Path

import msgspec

from draftmesh.errors import DraftmeshError

_MAX_BYTES = 1 << 20
_GO_ACTION = re.compile(r"[\s{$]\.(?:Messages|Prompt|System)\b")


def read_chat_template(file: str) -> str:
    """Returns the Jinja source in `file`, after checking that it can be a chat template at all."""
    # Jinja is imported only here, because most processes that open a model render no chats.
    import jinja2

    if "{{" in file or "{%" in file:
        raise DraftmeshError("--chat-template takes the name of a file, and not the template itself.")
    flag = f"--chat-template {file}"
    try:
        with Path(file).expanduser().open("rb") as stream:
            data = stream.read(_MAX_BYTES + 1)
        if len(data) > _MAX_BYTES:
            raise DraftmeshError(f"{flag} is larger than 1 MiB, so it is not a chat template.")
        source = data.decode("utf-8-sig")
    except OSError as error:
        raise DraftmeshError(f"Cannot read {flag}: {str(error.strerror).lower()}.") from None
    except UnicodeDecodeError as error:
        raise DraftmeshError(f"{flag} is not in UTF-8: {error}.") from None
    if "\0" in source:
        raise DraftmeshError(f"{flag} is not text in UTF-8; save it in that encoding.")
    with suppress(msgspec.DecodeError, RecursionError):  # It is a tokenizer_config.json, or a value copied from one.
        msgspec.json.decode(source)
        raise DraftmeshError(f"{flag} is JSON; save the template itself, as `jq -j .chat_template FILE` prints it.")
    try:
        tokens = list(jinja2.Environment().lex(source))
    except jinja2.TemplateSyntaxError as error:
        if not _GO_ACTION.search(source):
            raise DraftmeshError(f"{flag} is not a Jinja template: line {error.lineno}: {error.message}.") from None
        tokens = []
    if not any(token[1:] == ("name", "messages") for token in tokens):
        kind = "is a Go template, as Ollama has them" if _GO_ACTION.search(source) else "never uses `messages`"
        raise DraftmeshError(f"{flag} {kind}; give a Jinja template, such as the model's chat_template.jinja.")
    return re.sub(r"\r\n?", "\n", source)
