"""`If-Match` and `If-None-Match`. The entity tag of a corpus or a head is its version."""

from collections.abc import Mapping
from dataclasses import dataclass

from draftmesh.errors import DraftmeshError
from draftmesh.shared.store.base import Artifact, CorpusKey


@dataclass(frozen=True)
class Preconditions:
    match: frozenset[str]
    none_match: frozenset[str]

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Preconditions | None":
        def tags(name: str) -> frozenset[str]:
            given = headers[name].split(",") if name in headers else []
            return frozenset(tag.strip().removeprefix("W/").strip('"') for tag in given)

        match, none_match = tags("If-Match"), tags("If-None-Match")
        return cls(match, none_match) if match or none_match else None

    def check(self, key: CorpusKey, current: Artifact | None, subject: str | None = None) -> None:
        own = {"*", current.version} if current else set()
        if own & self.none_match:
            raise precondition_failed(key, "already exists", subject)
        if self.match and not own & self.match:
            raise precondition_failed(key, "has changed" if current else "does not exist", subject)


def precondition_failed(key: CorpusKey, why: str = "has changed", subject: str | None = None) -> DraftmeshError:
    subject = subject or f"The corpus {key.name!r}"
    message = f"{subject} {why}, so this request changed nothing."
    return DraftmeshError(message, status=412, code="precondition_failed")
