"""The `draftmesh` command."""

import sys
from importlib.metadata import version

from cyclopts import App, Parameter
from cyclopts.config import Env

from draftmesh.cli.lifeline import follow_parent
from draftmesh.errors import DraftmeshError

# Commands are named by path, so that each imports only what it needs.
_COMMANDS = {
    "up": ("up:up", "Run the whole mesh on this machine."),
    "ingest": ("ingest:ingest", "Build a corpus from files and publish it."),
    "replay": ("replay:replay", "Predict the gain from a log, without the model."),
    "corpora": ("corpora:corpora", "List, share, delete or export corpora."),
    "bench": ("bench:bench", "Measure an OpenAI-compatible server."),
    "gateway": ("serve:gateway", "Serve the OpenAI API in front of the workers."),
    "worker": ("serve:worker", "Draft, verify and sample on one device."),
    "ingest-server": ("ingest:ingest_server", "Build corpora from uploads."),
    "kv-index": ("serve:kv_index", "Follow KV events, and say which pod holds a prompt."),
    "kv-decode": ("kv_decode:kv_decode", "Print KV-event payloads as JSON."),
    "secret": ("secret:secret", "Print the secret that the services ask of each other."),
    "health": ("health:health", "Check that a service is ready."),
}

app = App(
    name="draftmesh",
    help="Serve a language model faster with drafts from your own text.",
    version=lambda: version("draftmesh"),
    config=Env("DRAFTMESH_", command=False),
    default_parameter=Parameter(negative=()),
    suppress_keyboard_interrupt=True,
)
for position, (name, (target, summary)) in enumerate(_COMMANDS.items()):
    app.command(f"draftmesh.cli.{target}", name=name, help=summary, sort_key=position)


def main() -> None:
    follow_parent()
    try:
        app()
    except DraftmeshError as error:
        sys.exit(f"Error: {error}")
