"""The help pages: `--help` shows a long command's common flags, and `--help-all` shows all of them in groups.

The tables are here, and not beside the flags, because the flags come from settings that many commands share.
"""

from functools import partial
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts import App
    from cyclopts.help import HelpPanel
    from rich.console import Console, ConsoleOptions

HELP_ALL = "--help-all"

_SERVICE = "model served-model-name host port data-dir redis-url config"
_UP = "corpus draft-model quantize memory-gb host port served-model-name max-model-len api-keys-file learn train config"
COMMON_FLAGS = {
    "up": _UP,
    "serve": _UP,
    "gateway": f"{_SERVICE} api-keys-file ingest-url kv-index-url engine learn",
    "worker": f"{_SERVICE} device quantize threads max-model-len draft-model train",
    "ingest-server": f"{_SERVICE} max-upload-bytes max-corpus-tokens",
    "kv-index": f"{_SERVICE} connect bind block-size",
    "ingest": "name model url api-key output field exclude append watch dry-run config",
    "train": "minutes tokens prompts field tenant served-model-name url api-key output config",
    "replay": "requests model corpus plot limit prompt-field output-field concurrency speed json config",
}
"""The flags that `--help` shows, in this order. A command that is not listed has few enough to show them all."""

_EVERYDAY = "Everyday"
_GROUPS = {
    _EVERYDAY: "model corpus watch draft-model host port served-model-name max-model-len learn train "
    "idle-unload-s cache-dir request-log config",
    "Model and hardware": "device implementation quantize threads instruction-set memory-gb kv-cache-gb workers "
    "chat-template",
    "Reading corpora": "field encoding input-format exclude skip-unreadable max-corpus-tokens max-total-corpus-tokens",
    "Drafting": "draft-tokens fixed-draft mtp policy corpus-nodes min-breadth max-breadth history-depth history-nodes "
    "learn-tokens learn-interval-s train-after-tokens examples-gb",
    "Access": "api-keys-file admin-key shared cors-origin allowed-host allow-unauthenticated allow-processor",
    "Store": "data-dir disk-cache-gb redis-url mesh-secret",
    "Limits": "max-batch-tokens max-running max-waiting max-requests max-upload-bytes drain-s stall-s "
    "request-timeout-s step-timeout-s",
    "Mesh": "launcher-url only-model engine routing metrics-prefix log-format ingest-url kv-index-url "
    "worker-url weights-id kv-events-port kv-replay-port private-kv-events",
    "KV index": "block-size tier-weight max-index-bytes max-frame-bytes",
}
"""A flag that is in no group is particular to its command, and is shown with the everyday flags."""
_GROUP_OF = {f"--{flag}": title for title, flags in _GROUPS.items() for flag in flags.split()}
_SHORT_PANEL = 12


def in_groups(console: "Console", options: "ConsoleOptions", panel: "HelpPanel") -> None:
    """Prints a long panel of flags as one panel for each group."""
    from cyclopts.help import DefaultFormatter

    if panel.format == "command" or len(panel.entries) <= _SHORT_PANEL:
        DefaultFormatter()(console, options, panel)
        return
    for title in _GROUPS:
        if own := [each for each in panel.entries if _GROUP_OF.get((*each.names, "")[0], _EVERYDAY) == title]:
            DefaultFormatter()(console, options, panel.copy(title=title, entries=own))


def shorten_help(app: "App", command: str) -> None:
    """Limits the help page to the command's common flags, if it has a list of them."""
    if names := COMMON_FLAGS.get(command):
        app.help_formatter = partial(_only, [f"--{name}" for name in names.split()])
        app.help_epilogue = f"`draftmesh {command} {HELP_ALL}` shows every flag, with its variable."
        if "max-model-len" in names:
            app.help_epilogue += " llama.cpp's `-m` and `-c` work too."


def _only(flags: list[str], console: "Console", options: "ConsoleOptions", panel: "HelpPanel") -> None:
    from cyclopts.help import DefaultFormatter

    shown = [each for each in panel.entries if not each.names]  # These are the positional arguments.
    shown += [each for flag in flags for each in panel.entries if flag in each.names]
    if entries := [each.copy(env_var=()) for each in shown]:
        DefaultFormatter()(console, options, panel.copy(entries=entries))
