"""The tables `[models.NAME]` of --config, each of which gives one model its name, its flags and its corpora."""

from collections.abc import Collection
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, get_args, get_origin, get_type_hints

import msgspec

from draftmesh.errors import DraftmeshError
from draftmesh.mesh.lineup import PER_MODEL
from draftmesh.mesh.settings import MeshSettings
from draftmesh.mesh.survey import from_text


def checked_table(path: Path, name: str, table: dict[str, Any], overridden: Collection[str]) -> dict[str, Any]:
    """Returns the table as fields of `MeshSettings`, but for those that a flag or a variable has `overridden`."""
    types, values = get_type_hints(MeshSettings, include_extras=True), {}
    for key, value in table.items():
        where, setting = f"{path} has the key {key!r} for the model {name!r}", key.replace("-", "_")
        if setting == "served_model_name":
            raise DraftmeshError(f"{where}, but a model has the name of its table.")
        if setting not in PER_MODEL:
            if setting in types:
                raise DraftmeshError(f"{where}, but that applies to the whole mesh. Move it to [up].")
            matches = get_close_matches(setting, PER_MODEL, 1, 0.8)
            advice = "".join(f" Did you mean {match.replace('_', '-')}?" for match in matches)
            raise DraftmeshError(f"{where}, which is not a flag of a model.{advice}")
        is_list = get_origin(get_type_hints(MeshSettings)[setting]) is tuple
        try:
            listed = [value] if is_list and not isinstance(value, list) else value
            converted = msgspec.convert(listed, types[setting], strict=False, dec_hook=from_text)
        except msgspec.ValidationError as error:
            problem = f"Expected one of {', '.join(choices)}" if (choices := _choices(types[setting])) else error
            raise DraftmeshError(f"{where}, with the invalid value {value!r}: {problem}.") from None
        if key not in overridden or setting in ("model", "corpus"):
            values[setting] = converted
    return values


def _choices(hint: object) -> list[str]:
    """The values of a `Literal`, which may be optional or annotated."""
    if get_origin(hint) is Literal:
        return list(map(repr, get_args(hint)))
    return [choice for part in get_args(hint) for choice in _choices(part)]
