"""Reading the JSON files of a model's folder."""

from pathlib import Path
from typing import TypeVar

import msgspec

from draftmesh.errors import DraftmeshError

Shape = TypeVar("Shape")


def read_json(path: Path, shape: type[Shape]) -> Shape:
    try:
        return msgspec.convert(msgspec.json.decode(path.read_text(encoding="utf-8-sig")), shape)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise DraftmeshError(f"Cannot read {path}: {error}.") from None
