"""The names of the corpora that --corpus flags give."""

import glob
import hashlib
import re
from pathlib import Path

from draftmesh.shared.store.base import normal_name


def corpus_name(path: Path) -> str:
    """The same for one path at every start, so that a restart replaces the corpus, and different for two paths."""
    path = path.resolve()
    stem = re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:64] or "corpus"
    return f"{stem}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def named_paths(flags: tuple[Path, ...]) -> dict[str, list[Path]]:
    """By corpus. `NAME=PATH` is a plain path if there is such a file, as in a table's `year=2025/`."""
    corpora: dict[str, list[Path]] = {}
    for flag in flags:
        name, _, path = str(flag).partition("=")
        if name and path and "/" not in name and not (flag.exists() or glob.glob(str(flag))):  # noqa: PTH207
            corpora.setdefault(normal_name(name), []).append(Path(path))
        else:
            corpora[corpus_name(flag)] = [flag]
    return corpora
