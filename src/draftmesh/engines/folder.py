"""The snapshots in the folder that DRAFTMESH_CORPORA names, followed as they change."""

import logging
import os
import threading
import time
import weakref
from pathlib import Path

from draftmesh._api import Corpus
from draftmesh.cython_ext.draft.fingerprint import Vocabulary
from draftmesh.errors import DraftmeshError

_POLL_S = 1.0

log = logging.getLogger(__name__)


class CorpusFolder:
    """The corpora in the folder. `current` is replaced whole, and only when a file has changed.

    With `live`, a background thread polls the folder, so that opening a new file never delays a decoding step.
    """

    def __init__(self, tokenizer: Vocabulary | None, *, live: bool = True) -> None:
        self.current: tuple[Corpus, ...] = ()
        self._tokenizer = tokenizer
        self._opened: dict[tuple[Path, int, int], Corpus | None] = {}
        if not (name := os.environ.get("DRAFTMESH_CORPORA")):
            return
        self._folder = Path(name).expanduser()
        if not self._folder.is_dir():
            raise DraftmeshError(f"DRAFTMESH_CORPORA must name a folder of .sam files, and {name} is not a folder.")
        self.refresh()
        if live:
            threading.Thread(target=_follow, args=[weakref.ref(self)], daemon=True).start()

    def refresh(self) -> None:
        opened = {}
        for path in sorted(self._folder.glob("*.sam")):
            try:
                key = path, (status := path.stat()).st_ino, status.st_mtime_ns
            except OSError:  # The file has just been removed.
                continue
            opened[key] = self._opened[key] if key in self._opened else self._open(path)
        if opened != self._opened:
            self._opened, self.current = opened, tuple(corpus for corpus in opened.values() if corpus is not None)

    def _open(self, path: Path) -> Corpus | None:
        try:
            return Corpus(path, tokenizer=self._tokenizer)
        except DraftmeshError as error:
            log.warning("draftmesh does not draft from %s: %s", path, error)
            return None


def _follow(reference: weakref.ref[CorpusFolder]) -> None:
    while folder := reference():
        folder.refresh()
        del folder
        time.sleep(_POLL_S)
