"""Which running requests draft from each other's output."""

from collections import defaultdict
from itertools import chain, islice

from draftmesh.cython_ext.draft.drafter import DraftSession
from draftmesh.services.worker.sequence import Sequence

_MOST = 7  # Each sibling is one more source to read at every node.


class Siblings:
    """A request drafts from others of its scope: first from those with the same prompt, and then from the oldest."""

    def __init__(self) -> None:
        self._scopes: dict[str, dict[Sequence, tuple[int, DraftSession]]] = {}
        """Each running request's hash of its prompt and its session, oldest first."""
        self._changed: set[str] = set()

    def add(self, sequence: Sequence, session: DraftSession) -> None:
        request = sequence.request
        self._scopes.setdefault(request.scope, {})[sequence] = hash(tuple(request.prompt_ids)), session
        self._changed.add(request.scope)

    def remove(self, sequence: Sequence) -> None:
        scope = sequence.request.scope
        del self._scopes[scope][sequence]
        if self._scopes[scope]:
            self._changed.add(scope)
        else:
            del self._scopes[scope]
            self._changed.discard(scope)

    def introduce(self) -> None:
        """Gives the sessions their siblings, in every scope that has gained or lost a request."""
        while self._changed:
            running = self._scopes[self._changed.pop()].values()
            by_prompt: defaultdict[int, list[DraftSession]] = defaultdict(list)
            for prompt, session in running:
                by_prompt[prompt].append(session)
            oldest = [session for _, session in islice(running, _MOST + 1)]
            for prompt, session in running:
                others = dict.fromkeys(chain(by_prompt[prompt][: _MOST + 1], oldest))
                session.set_siblings([other for other in others if other is not session][:_MOST])
