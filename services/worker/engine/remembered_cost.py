"""Keeping a model's step cost on disk, because measuring it is a large part of a worker's start."""

import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal

import msgspec
import xxhash

from draftmesh.services.worker.draft.step_cost import StepCost, made_up_batch
from draftmesh.services.worker.runners.base import Runner
from draftmesh.shared.store.files import replace_file

COSTS_FOLDER = "step-costs"
_LIFETIME_S = 7 * 86400
_CHECKED_ROWS, _MOST_CHECKS = 16, 6
_TOLERANCE = 1.3  # Every step corrects the cost, so a small error is gone within the first answer.

_Seconds = Annotated[float, msgspec.Meta(gt=0, le=1e6)]


class _Note(msgspec.Struct, kw_only=True):
    version: Literal[1]
    curve: Annotated[list[tuple[Annotated[int, msgspec.Meta(ge=1)], _Seconds]], msgspec.Meta(min_length=1)]
    pair_s: _Seconds


def remembered_cost(runner: Runner, measure: Callable[[], StepCost], folder: Path, key: object) -> StepCost:
    """Returns the cost that was last measured for `key`, if a few passes confirm it, and otherwise measures it.

    So `key` need not name everything that decides the speed, such as the processor or the release.
    """
    path = folder / xxhash.xxh3_128_hexdigest(ascii(key).encode())
    with suppress(OSError, msgspec.DecodeError):
        if time.time() - path.stat().st_mtime < _LIFETIME_S:
            note = msgspec.json.decode(path.read_bytes(), type=_Note)
            if _holds(curve := dict(sorted(note.curve)), runner):
                return StepCost(curve, note.pair_s)
    cost = measure()
    note = _Note(version=1, curve=list(cost.curve.items()), pair_s=cost.pair_s)
    with suppress(OSError):
        replace_file(path, msgspec.json.encode(note), durable=False)
    return cost


def _holds(curve: dict[int, float], runner: Runner) -> bool:
    """Times one size that is bound by reading weights, and one that is bound by arithmetic."""
    if 1 not in curve:
        return False
    tokens = itertools.count(step=101)

    def confirms(rows: int) -> bool:
        ratio = runner.time_pass(made_up_batch(runner, itertools.islice(tokens, rows))) / curve[rows]
        return 1 / _TOLERANCE < ratio < _TOLERANCE

    # One pass may be slow by chance, and the very first is, since it touches the buffers.
    sizes = 1, max(rows for rows in curve if rows <= _CHECKED_ROWS)
    return all(any(confirms(rows) for _ in range(_MOST_CHECKS)) for rows in sizes)
