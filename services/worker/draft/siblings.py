"""Which running requests draft from each other's output."""

from dataclasses import dataclass, field
from itertools import chain, islice

from draftmesh.cython_ext.draft.drafter import DraftSession
from draftmesh.services.worker.sequence import Sequence

_MOST = 7  # Each sibling is one more source to read at every node.
_CROWD = 16  # With more requests than this, a scope's history fills so fast that other prompts' outputs add little.


@dataclass
class _Scope:
    running: dict[DraftSession, int] = field(default_factory=dict)
    """The hash of each session's prompt, oldest first."""
    changed: set[int] = field(default_factory=set)
    """The prompts that have gained or lost a session."""
    was_crowded: bool = False

    def introduce(self) -> None:
        is_crowded = len(self.running) > _CROWD
        groups: dict[int, list[DraftSession]] = {}
        for session, prompt in self.running.items():
            if prompt in self.changed or not (is_crowded and self.was_crowded):
                groups.setdefault(prompt, []).append(session)
        oldest = [] if is_crowded else list(islice(self.running, _MOST + 1))
        for group in groups.values():
            others = dict.fromkeys(chain(group[: _MOST + 1], oldest))
            for session in group:
                session.set_siblings([other for other in others if other is not session][:_MOST])
        self.changed, self.was_crowded = set(), is_crowded


class Siblings:
    """A request drafts from others of its scope: first from those with the same prompt, and then from the oldest."""

    def __init__(self) -> None:
        self._scopes: dict[str, _Scope] = {}
        self._changed: dict[str, _Scope] = {}

    def add(self, sequence: Sequence, session: DraftSession) -> None:
        name = sequence.request.scope
        scope = self._changed[name] = self._scopes.setdefault(name, _Scope())
        scope.running[session] = hash(tuple(sequence.request.prompt_ids))
        scope.changed.add(scope.running[session])

    def remove(self, sequence: Sequence, session: DraftSession) -> None:
        name = sequence.request.scope
        scope = self._changed[name] = self._scopes[name]
        scope.changed.add(scope.running.pop(session))
        if not scope.running:
            del self._scopes[name], self._changed[name]

    def introduce(self) -> None:
        """Gives the sessions their siblings, in every scope that has gained or lost a request."""
        while self._changed:
            self._changed.popitem()[1].introduce()
