"""The `draftmesh` command."""

import os
import sys
from importlib.metadata import version
from itertools import takewhile
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import App, Parameter

from draftmesh.cli.configuration import ENVIRONMENT, read_config, split_variable, warn_of_unknown_variables
from draftmesh.cli.help import HELP_ALL, in_groups, shorten_help
from draftmesh.cli.spellings import in_our_spelling
from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lifeline import follow_parent

# Each command is registered by its import path, so that running one does not import the others.
_COMMANDS = {
    "up": ("up:up", "Run the whole mesh on this machine."),
    "serve": ("up:up", "The same as `up`."),
    "chat": ("chat:chat", "Talk to a model in the terminal, and see its drafts."),
    "batch": ("batch:batch", "Answer a file of requests, in OpenAI's batch format."),
    "pull": ("pull:pull", "Fetch the newest revision of Hugging Face models."),
    "list": ("models:list_models", "List the models on this machine."),
    "rm": ("models:rm", "Remove models that were pulled."),
    "ps": ("ps:ps", "Show the models that a running server has loaded."),
    "stats": ("stats:stats", "Show a running server's totals, and the time that drafts saved."),
    "ingest": ("ingest:ingest", "Build a corpus from files and publish it."),
    "train": ("train:train", "Train a head that drafts for a model."),
    "replay": ("replay:replay", "Predict the gain of speculation from a log of requests."),
    "corpora": ("corpora:corpora", "List, share, delete or export corpora."),
    "heads": ("heads:heads", "List, share, delete, export or import trained heads."),
    "cache": ("cache:cache", "Show or erase the prefix cache on disk."),
    "bench": ("bench:bench", "Measure an OpenAI-compatible server."),
    "gateway": ("serve:gateway", "Serve the OpenAI API in front of the workers."),
    "worker": ("serve:worker", "Draft, verify and sample on one device."),
    "ingest-server": ("ingest:ingest_server", "Build corpora from uploads."),
    "kv-index": ("serve:kv_index", "Follow KV events, and say which pod holds a prompt."),
    "kv-decode": ("kv_decode:kv_decode", "Print KV-event payloads as JSON."),
    "secret": ("secret:secret", "Print the secret with which the services authenticate each other."),
    "health": ("health:health", "Check that a service is ready."),
    "completion": ("main:completion", "Print the script that completes commands in a shell."),
}

app = App(
    name="draftmesh",
    help="Serve a language model faster with drafts from your own text.",
    version=lambda: version("draftmesh"),
    config=ENVIRONMENT,
    help_flags=("--help", "-h", HELP_ALL),
    help_formatter=in_groups,
    default_parameter=Parameter(negative=(), env_var_split=split_variable),
    suppress_keyboard_interrupt=True,
)
for position, (name, (target, summary)) in enumerate(_COMMANDS.items()):
    app.command(f"draftmesh.cli.{target}", name=name, help=summary, sort_key=position)


def completion(shell: Literal["bash", "zsh", "fish"], /) -> None:
    """Print the script that completes commands and flags, as in `source <(draftmesh completion bash)`."""
    print(app.generate_completion(shell=shell))


@app.meta.default
def _launch(
    *tokens: Annotated[str, Parameter(show=False, allow_leading_hyphen=True)], config: Path | None = None
) -> object:
    """Serve a language model faster with drafts from your own text.

    Parameters
    ----------
    config
        A TOML file with flags as its keys. Flags and variables win over it.
    """
    commands, apps, _ = app.parse_commands(tokens)
    # `health` skips the check: it runs with a service's variables, and checking those would import every command.
    if commands and commands[0] != "health":
        warn_of_unknown_variables(app, apps[-1])
    if commands and config:
        app.config = ENVIRONMENT, read_config(config, app, commands[0], apps[-1])
    return app(in_our_spelling(tokens, apps[-1]))


def _config_first(tokens: list[str]) -> list[str]:
    """Moves --config before the command, since a command that accepts paths like `-` would take it for a path."""
    for place, token in enumerate(takewhile("--".__ne__, tokens)):
        if token.partition("=")[0] == "--config":
            end = place + (1 if "=" in token else 2)
            return [*tokens[place:end], *tokens[:place], *tokens[end:]] if end <= len(tokens) else tokens
    return tokens


def main() -> None:
    follow_parent()
    tokens = _config_first(sys.argv[1:])
    if HELP_ALL not in tokens:
        shorten_help(app, next((token for token in tokens if token in _COMMANDS), ""))
    try:
        app.meta(tokens)
    except BrokenPipeError:
        # The reader has gone, as with `| head`. Redirect stdout, or Python's final flush would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except DraftmeshError as error:
        sys.exit(f"Error: {error}")
