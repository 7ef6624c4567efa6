"""Which files of a folder or a glob stay out of a corpus. Whoever drafts from a corpus can probe what it holds."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pathspec import GitIgnoreSpec

from draftmesh.errors import DraftmeshError
from draftmesh.services.ingest.sensitive import holds_keys, is_batch_output, is_request_log, text_head

EMPTY = "empty"
"""The reason given for an empty file.

Empty files are skipped because one may be a request log that has just been rotated, and that holds prompts by the time
it is read.
"""
_KEYS = "keys or draftmesh's own data"


class Exclusions:
    """Decides which paths under `root` to skip. `root` is absolute, and is never skipped, since the user named it."""

    def __init__(self, root: Path, patterns: Iterable[str], private: Collection[Path]) -> None:
        self._root = root
        self._private = private
        try:
            self._excluded = GitIgnoreSpec.from_lines(patterns)
        except ValueError as error:
            raise DraftmeshError(f"Invalid value for --exclude: {error}.") from None
        self._rules: dict[Path, list[tuple[Path, GitIgnoreSpec]]] = {root: []}
        repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
        inherited = _read_rules(repository, ".git/info/exclude")
        for folder in reversed(root.parents):
            if folder.is_relative_to(repository):
                inherited += _read_rules(folder, ".gitignore")
        # If the user names a folder that git ignores, the rules of its parents are dropped and only its own apply.
        named_anyway = any(_is_ignored(folder, inherited) for folder in (root, *root.parents))
        self._rules[root] = ([] if named_anyway else inherited) + _read_rules(root, ".gitignore")

    def reason(self, path: Path) -> str | None:
        """Returns why to skip `path`, or None to read it. The caller has already accepted its parent folder."""
        return self._own_reason(path) or (self._reason_of_target(path.resolve()) if path.is_symlink() else None)

    def reason_if_named(self, path: Path) -> str | None:
        """Returns why to skip a file that the user named, perhaps only through the shell's `*`, or None to read it."""
        if self._excluded.match_file(path):
            return "--exclude"
        return _KEYS if holds_keys(path, text_head(path)) else None

    def _reason_of_target(self, target: Path) -> str | None:
        steps = [each for each in (target, *target.parents) if not self._root.is_relative_to(each)]
        if target.is_relative_to(self._root):
            return next(filter(None, map(self._own_reason, reversed(steps))), None)
        if any(each in self._private for each in steps):
            return _KEYS
        return "hidden" if any(each.name.startswith(".") for each in steps) else None

    def _own_reason(self, path: Path) -> str | None:
        if path.name.startswith("."):
            return "hidden"
        if self._excluded.match_file(_relative(path, self._root)):
            return "--exclude"
        if _is_ignored(path, self._rules_in(path.parent)):
            return "ignored by git"
        if path.resolve() in self._private:
            return _KEYS
        if path.is_file() and not path.stat().st_size:
            return EMPTY
        if holds_keys(path, head := text_head(path)):
            return _KEYS
        if is_request_log(head):
            return "a request log"
        if is_batch_output(head):
            return "an output of `batch`"
        return "a virtual environment" if (path / "pyvenv.cfg").is_file() else None

    def _rules_in(self, folder: Path) -> list[tuple[Path, GitIgnoreSpec]]:
        if folder not in self._rules:
            self._rules[folder] = self._rules_in(folder.parent) + _read_rules(folder, ".gitignore")
        return self._rules[folder]


def _read_rules(folder: Path, name: str) -> list[tuple[Path, GitIgnoreSpec]]:
    if not (path := folder / name).is_file():
        return []
    valid = []
    for line in path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines():
        with suppress(ValueError):  # git passes over a malformed pattern too.
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return [(folder, GitIgnoreSpec.from_lines(valid))]


def _is_ignored(path: Path, rules: list[tuple[Path, GitIgnoreSpec]]) -> bool:
    """Applies gitignore rules. As in git, the deepest ignore file that has a matching pattern decides."""
    verdicts = (
        spec.check_file(_relative(path, folder)).include for folder, spec in reversed(rules) if folder in path.parents
    )
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _relative(path: Path, folder: Path) -> str:
    return path.relative_to(folder).as_posix() + "/" * path.is_dir()
