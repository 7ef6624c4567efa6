"""llama.cpp's spellings of two flags, for every command that has ours.

They are rewritten before parsing and are not aliases, because `-c 0` needs another value too, and because a dozen
commands declare --model each in its own way.
"""

from collections.abc import Sequence

from cyclopts import App

_MAX_MODEL_LEN = "--max-model-len"
_OURS = {"-m": "--model", "-c": _MAX_MODEL_LEN, "--ctx-size": _MAX_MODEL_LEN}


def in_our_spelling(tokens: Sequence[str], command: App) -> list[str]:
    """A flag that the command has no use for is left as it is, so that the error shows what was typed."""
    result = list(tokens)
    for place, token in enumerate(tokens):
        flag, equals, value = token.partition("=")
        if token == "--":
            break
        if flag not in _OURS or not _takes(command, _OURS[flag]):
            continue
        if _OURS[flag] == _MAX_MODEL_LEN:  # 0 asks for the default, also against a variable or --config.
            if value == "0":
                value = "none"
            elif not equals and result[place + 1 : place + 2] == ["0"]:
                result[place + 1] = "none"
        result[place] = _OURS[flag] + equals + value
    return result


def _takes(command: App, flag: str) -> bool:
    return bool(command.default_command) and any(flag in each.names for each in command.assemble_argument_collection())
