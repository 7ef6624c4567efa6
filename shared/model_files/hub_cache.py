"""A model's place in the Hugging Face cache, and the commit that it is pinned to."""

import re
import secrets
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import constants
from huggingface_hub.file_download import repo_folder_name

from draftmesh.shared.model_files.folder import has_weights
from draftmesh.shared.model_files.gguf_names import choose_model, model_names

_COMMIT = re.compile(r"[0-9a-f]{40}")


@dataclass(frozen=True)
class HubModel:
    """What `owner/repo[@REVISION][:TAG]` names.

    Its pin is a ref of our own in the cache. The branch's ref would not do, because any program that shares the cache
    moves it. As a ref, the pin also keeps `hf cache prune` from deleting the snapshot.
    """

    repo: str
    revision: str
    tag: str

    @classmethod
    def parse(cls, name: str) -> "HubModel":
        repo_at_revision, _, tag = name.partition(":")
        repo, _, revision = repo_at_revision.partition("@")
        return cls(repo, revision or constants.DEFAULT_REVISION, tag)

    def pinned_commit(self) -> str | None:
        return self.revision if _COMMIT.fullmatch(self.revision) else _read_ref(self._pin)

    def pin(self, commit: str) -> None:
        if self.pinned_commit() != commit:
            self._pin.parent.mkdir(parents=True, exist_ok=True)
            # The new pin replaces the old in one step, so that a full disk cannot leave the model without one.
            staged = self._folder / f".pin-{secrets.token_hex(8)}"
            try:
                staged.write_text(commit, encoding="ascii")
                staged.replace(self._pin)
            finally:
                staged.unlink(missing_ok=True)

    def cached_commit(self) -> str | None:
        """Returns the commit that the revision had when any program last downloaded from it."""
        return _read_ref(self._folder / "refs" / self.revision)

    def snapshot(self, commit: str) -> Path:
        return self._folder / "snapshots" / commit

    def cached_names(self, commit: str) -> list[str]:
        snapshot = self.snapshot(commit)
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def has_cached_weights(self, commit: str) -> bool:
        names = self.cached_names(commit)
        return bool(choose_model(model_names(names, self.tag), self.tag)) or (not self.tag and has_weights(names))

    @property
    def _folder(self) -> Path:
        return Path(constants.HF_HUB_CACHE).expanduser().resolve() / repo_folder_name(
            repo_id=self.repo, repo_type="model"
        )

    @property
    def _pin(self) -> Path:
        """The path of the pin. Each tag has its own, so that updating one quantization does not change another."""
        return self._folder / "refs" / quote(f"draftmesh@{self.revision}@{self.tag.lower()}".rstrip("@"), safe="@")


def _read_ref(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        if _COMMIT.fullmatch(commit := path.read_text(encoding="ascii").strip()):
            return commit
    return None
