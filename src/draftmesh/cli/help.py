"""The groups of `--help`."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from cyclopts.help import HelpPanel
    from rich.console import Console, ConsoleOptions

_EVERYDAY = "Everyday"
_GROUPS = {
    _EVERYDAY: "model corpus watch draft-model host port served-model-name max-model-len learn request-log config",
    "Model and hardware": "device implementation quantize threads instruction-set kv-cache-gb workers",
    "Reading corpora": "field encoding input-format exclude skip-unreadable max-corpus-tokens max-total-corpus-tokens",
    "Drafting": "draft-tokens fixed-draft mtp policy corpus-nodes min-breadth max-breadth history-depth history-nodes "
    "learn-tokens learn-interval-s",
    "Access": "api-keys-file admin-key shared cors-origin allowed-host allow-unauthenticated allow-processor",
    "Store": "data-dir redis-url mesh-secret",
    "Limits": "max-batch-tokens max-running max-waiting max-requests max-upload-bytes drain-s stall-s "
    "request-timeout-s step-timeout-s",
    "Mesh": "engine routing metrics-prefix log-format ingest-url kv-index-url worker-url weights-id kv-events-port "
    "kv-replay-port private-kv-events",
    "KV index": "block-size tier-weight max-index-bytes max-frame-bytes",
}
"""A flag that is in none is particular to its command, and so comes first."""
_GROUP_OF = {f"--{flag}": title for title, flags in _GROUPS.items() for flag in flags.split()}
_SHORT_PANEL = 12


def in_groups(console: "Console", options: "ConsoleOptions", panel: "HelpPanel") -> None:
    """One table here, since the flags come from settings that many commands share."""
    from cyclopts.help import DefaultFormatter

    if panel.format == "command" or len(panel.entries) <= _SHORT_PANEL:
        DefaultFormatter()(console, options, panel)
        return
    for title in _GROUPS:
        if own := [each for each in panel.entries if _GROUP_OF.get((*each.names, "")[0], _EVERYDAY) == title]:
            DefaultFormatter()(console, options, panel.copy(title=title, entries=own))
