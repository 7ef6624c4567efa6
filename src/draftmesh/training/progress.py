"""The progress of `draftmesh train`: a bar on a terminal, and otherwise a line now and then."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress
from rich.console import Console

_LINE_INTERVAL_S = 15.0


@contextmanager
def showing(activity: str) -> Iterator[Callable[[float, str], None]]:
    """Yields a function that takes the share that is done, and some words on it."""
    with progress.Progress(
        progress.TextColumn(activity),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=Console(stderr=True),
        refresh_per_second=1,  # The bar's thread competes with the model's.
        transient=True,
        disable=not sys.stderr.isatty(),
    ) as bar:
        task, printed_s = bar.add_task("", total=1), time.monotonic()

        def show(done: float, details: str) -> None:
            nonlocal printed_s
            bar.update(task, completed=min(done, 1), description=details)
            if bar.disable and time.monotonic() - printed_s >= _LINE_INTERVAL_S:
                printed_s = time.monotonic()
                print(f"{activity}: {min(done, 1):.0%}, {details}.", file=sys.stderr)

        yield show


def duration(seconds: float) -> str:
    return f"{max(0, seconds):.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"
