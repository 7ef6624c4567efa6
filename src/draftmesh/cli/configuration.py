"""Settings from outside the command line: DRAFTMESH_* variables and the file of --config."""

import os
import sys
import tomllib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_origin

import msgspec
from cyclopts import App, ArgumentCollection, env_var_split
from cyclopts.config import Dict, Env

from draftmesh.errors import DraftmeshError

_PREFIX = "DRAFTMESH_"
_OTHER_SETTINGS = {"config", "models", "corpora", "share-history", "untested-engine"}
"""Variables without a flag: `up` reads its arguments from the second, and the plug-ins read the last three."""
_MODELS = "models"

ENVIRONMENT = Env(_PREFIX, command=False)


def split_variable(hint: Any, value: str) -> list[str]:
    """A list's variable holds words, or else a JSON array of strings, whose values may contain spaces."""
    if get_origin(hint) is tuple:
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(value, type=list[str])
    return env_var_split(hint, value)


def warn_of_unknown_variables(root: App, command: App) -> None:
    given = {name: _setting(name.removeprefix(_PREFIX)) for name in os.environ if name.startswith(_PREFIX)}
    # Listing all settings imports every command, so do that only if this command does not know a variable.
    if given and not set(given.values()) <= _settings_of(command) | _OTHER_SETTINGS:
        known = _settings_of(root) | _OTHER_SETTINGS
        for name, setting in sorted(given.items()):
            if setting not in known:
                advice = _advice(name, (_PREFIX + each.upper().replace("-", "_") for each in known))
                print(f"Warning: {name} is not a setting, and is ignored.{advice}", file=sys.stderr)


@dataclass
class ConfigFile:
    """What --config holds for one command. cyclopts calls it once the flags and the variables have been read."""

    path: Path
    values: dict[str, Any]
    models: dict[str, dict[str, Any]]
    """The tables [models.NAME], by name."""
    flags: set[str]
    """The command's flags, without their leading hyphens."""
    overridden: set[str] = field(default_factory=set)
    """Those that the command line or a variable gave. They win over the file, and so over a model's table."""

    def __call__(self, app: App, _: tuple[str, ...], arguments: ArgumentCollection) -> None:
        self.overridden = {name[2:] for each in arguments if each.tokens for name in each.names}
        # As a flat table, cyclopts would drop a key that also names a command, such as `train`.
        Dict(self.values | self._table_of_model(arguments), source=str(self.path))(app, (), arguments)

    def _table_of_model(self, arguments: ArgumentCollection) -> dict[str, Any]:
        """Lets `--model NAME` stand for a table, in a command that works on one model's files and store.

        `up` reads the tables itself, and a server at --url is asked for the name as it is.
        """
        given = self.overridden | self.values.keys()
        if not self.models or "served-model-name" not in self.flags or "workers" in self.flags or "url" in given:
            return {}
        model = arguments["--model"]
        name = model.tokens[0].value if model.tokens else self.values.get("model")
        if not isinstance(name, str) or name not in self.models:
            return {}
        model.tokens.clear()
        table = {"model": name} | self.models[name] | {"served-model-name": name}
        return {key: value for key, value in table.items() if key in self.flags}


def read_config(path: Path, root: App, name: str, command: App) -> ConfigFile:
    """One file serves all commands: each takes the keys that it knows, and then those of the table with its name."""
    try:
        keys = tomllib.loads(path.expanduser().read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise DraftmeshError(f"Cannot read --config {path}: {str(error.strerror).lower()}.") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise DraftmeshError(f"{path} is not TOML in UTF-8: {error}.") from None
    models = _model_tables(path, keys.pop(_MODELS, {}))
    tables = {key: keys.pop(key) for key in list(keys) if isinstance(keys[key], dict)}
    for table in tables.keys() - set(root):
        raise DraftmeshError(f"{path} has a table [{table}], which is not a command.{_advice(table, [*root, _MODELS])}")
    names = ("up", "serve") if name in ("up", "serve") else (name,)
    specific = {_setting(key): value for each in names for key, value in tables.get(each, {}).items()}
    common, own = {_setting(key): value for key, value in keys.items()}, _settings_of(command)
    for key in specific.keys() - own:
        raise DraftmeshError(f"{path} has the key {key!r}, which is not a flag of `{name}`.{_advice(key, own)}")
    if not common.keys() <= own:
        known = _settings_of(root)
        for key in common.keys() - known:
            raise DraftmeshError(f"{path} has the key {key!r}, which is not a flag.{_advice(key, known)}")
    values = {key: value for key, value in (common | specific).items() if key in own}
    return ConfigFile(path, values, models, own)


def _model_tables(path: Path, tables: object) -> dict[str, dict[str, Any]]:
    if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
        raise DraftmeshError(
            f'{path} must give each of its models a table, as in [models.chat] or [models."owner/repo"].'
        )
    for name, table in tables.items():
        for key in (key for key, value in table.items() if isinstance(value, dict)):
            raise DraftmeshError(f'{path} has a table inside [models.{name}]. Quote a name with dots: "{name}.{key}".')
        if len(set(map(_setting, table))) < len(table):
            raise DraftmeshError(f"{path} spells one key in two ways for the model {name!r}.")
    return {name: {_setting(key): value for key, value in table.items()} for name, table in tables.items()}


def _setting(spelling: str) -> str:
    return spelling.lower().replace("_", "-")


def _settings_of(command: App) -> set[str]:
    """Returns the names of the flags of a command and its subcommands, without their leading hyphens."""
    arguments = command.assemble_argument_collection() if command.default_command else ()
    own = {name[2:] for argument in arguments for name in argument.names if name.startswith("--")}
    return own.union(*(_settings_of(command[name]) for name in command if not name.startswith("-")))


def _advice(name: str, known: Iterable[str]) -> str:
    return "".join(f" Did you mean {match}?" for match in get_close_matches(name, list(known), 1, 0.8))
