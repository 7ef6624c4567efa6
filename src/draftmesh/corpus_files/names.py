"""The names of the corpora that --corpus flags give."""

import glob
import hashlib
import re
from pathlib import Path

from draftmesh.shared.store.base import normal_name


def corpus_name(path: Path) -> str:
    """Derives a unique name from a path. It is the same at every start, so a restart replaces the corpus."""
    path = path.resolve()
    stem = re.sub(r"[^A-Za-z0-9]+", "-", path.stem).strip("-")[:64] or "corpus"
    return f"{stem}-{hashlib.sha256(bytes(path)).hexdigest()[:8]}"


def named_paths(flags: tuple[Path, ...]) -> dict[str, list[Path]]:
    """Groups the paths of --corpus flags by corpus name.

    `NAME=PATH` is read as a plain path if such a file exists, as with a partitioned table's folder `year=2025/`.
    """
    corpora: dict[str, list[Path]] = {}
    for flag in flags:
        name, _, path = str(flag).partition("=")
        if name and path and "/" not in name and not (flag.exists() or glob.glob(str(flag))):  # noqa: PTH207
            corpora.setdefault(normal_name(name), []).append(Path(path))
        else:
            corpora[corpus_name(flag)] = [flag]
    return corpora
