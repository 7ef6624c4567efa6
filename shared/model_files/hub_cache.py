"""A model's place in the Hugging Face cache, and the commit that it is pinned to.

Nothing here uses the network, or imports the hub's client, which is slow to import and large.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from huggingface_hub import constants

from draftmesh.errors import DraftmeshError
from draftmesh.shared.model_files.folder import FolderFiles, has_weights
from draftmesh.shared.model_files.gguf_names import choose_model, model_names, shard_names
from draftmesh.shared.model_files.hub_record import RecordFile, Usage, write_whole
from draftmesh.shared.model_files.json_files import read_json

_COMMIT = re.compile(r"[0-9a-f]{40}")
_PIN_PREFIX = "draftmesh@"


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()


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

    @property
    def name(self) -> str:
        revision = "" if self.revision == constants.DEFAULT_REVISION else f"@{self.revision}"
        return self.repo + revision + (f":{self.tag}" if self.tag else "")

    @property
    def key(self) -> str:
        """What tells the names of one repository apart. Each has its own pin, so that pulling one moves no other."""
        return f"{self.revision}@{self.tag.lower()}".rstrip("@")

    @property
    def folder(self) -> Path:
        return cache_folder() / f"models--{self.repo.replace('/', '--')}"

    @property
    def record(self) -> RecordFile:
        return RecordFile(self.folder)

    @property
    def pin_path(self) -> Path:
        return self.folder / "refs" / quote(_PIN_PREFIX + self.key, safe="@")

    def pinned_commit(self) -> str | None:
        return self.revision if _COMMIT.fullmatch(self.revision) else read_ref(self.pin_path)

    def pin(self, commit: str) -> None:
        if self.pinned_commit() != commit:
            self.pin_path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.pin_path, commit.encode(), self.folder)

    def cached_commit(self) -> str | None:
        """Returns the commit that the revision had when any program last downloaded from it."""
        return read_ref(self.folder / "refs" / self.revision)

    def snapshot(self, commit: str) -> Path:
        return self.folder / "snapshots" / commit

    def cached_names(self, commit: str) -> list[str]:
        snapshot = self.snapshot(commit)
        return [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def has_cached_weights(self, commit: str) -> bool:
        names = self.cached_names(commit)
        return bool(choose_model(model_names(names, self.tag), self.tag)) or (not self.tag and has_weights(names))

    def usage(self) -> Usage | None:
        with suppress(DraftmeshError):
            return self.record.read().usages.get(self.key)
        return None

    def needed_names(self, commit: str) -> set[str]:
        """The commit's files that this name uses. Without a record, they are chosen among the cached ones."""
        if (usage := self.usage()) and commit in usage.files:
            return usage.files[commit]
        names = self.cached_names(commit)
        ggufs = model_names(names, self.tag)
        if not self.tag and (has_weights(names) or not ggufs):
            # The first release did not fetch modules.json, and without it an embedding model would pool wrongly.
            return {name for name in names if not _is_gguf(name)} | ({"modules.json"} & self._listed_names(commit))
        return set(shard_names(first)) if (first := choose_model(ggufs, self.tag)) else set()

    def cached_path(self, commit: str, *, weights: bool) -> Path | None:
        """The folder or GGUF file, if the cache has what is needed to open it."""
        snapshot, names = self.snapshot(commit), self.needed_names(commit)
        if first := min(filter(_is_gguf, names), default=None):
            path, needed = snapshot / first, [snapshot / name for name in (shard_names(first) if weights else [first])]
        elif weights:
            path, needed = snapshot, [*FolderFiles(snapshot).weight_paths, *(snapshot / name for name in names)]
        else:
            path, needed = snapshot, [snapshot / name for name in names if not name.endswith(".safetensors")]
        return path if needed and all(map(Path.is_file, needed)) else None

    def _listed_names(self, commit: str) -> set[str]:
        """The commit's files, if the hub's client has cached their list."""
        with suppress(DraftmeshError):
            return set(read_json(self.folder / "trees" / f"{commit}.json", dict[str, Any]).get("files") or ())
        return set()


def used_models(folder: Path) -> Iterator[HubModel]:
    """Yields the names under which we have used a repository's folder: those with a record, or with only a pin."""
    repo, usages = folder.name.removeprefix("models--").replace("--", "/"), {}
    with suppress(DraftmeshError):
        usages = RecordFile(folder).read().usages
    yield from (HubModel.parse(usage.name) for usage in usages.values())
    for pin in sorted(folder.glob(f"refs/{_PIN_PREFIX}*")):
        if (key := unquote(pin.name).removeprefix(_PIN_PREFIX)) not in usages and (commit := read_ref(pin)):
            revision, _, tag = key.partition("@")
            # A pin has its tag in lower case, and the file's name has it as people write it.
            names = " ".join(sorted(HubModel(repo, revision, tag).needed_names(commit)))
            spellings = re.findall(re.escape(tag), names, re.IGNORECASE)
            yield HubModel(repo, revision, spellings[0] if spellings else tag)


def find_offline(name: str, *, weights: bool) -> Path:
    """Returns the cached folder or GGUF file of a model, and neither downloads nor writes anything."""
    model = HubModel.parse(name)
    commit = model.pinned_commit()
    if path := commit and model.cached_path(commit, weights=weights):
        return path
    raise DraftmeshError(f"The model {name!r} has not been pulled, or only in part; run `draftmesh pull {name}`.")


def read_ref(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        if _COMMIT.fullmatch(commit := path.read_text(encoding="ascii").strip()):
            return commit
    return None


def _is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")
