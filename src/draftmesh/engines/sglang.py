"""SGLang's plug-in, which takes the place of its NGRAM drafter."""

import tempfile
from collections.abc import Iterable, Sequence
from importlib import import_module
from importlib.metadata import version
from itertools import chain, groupby
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftmesh._api import Corpus, Drafter, Session
from draftmesh.engines.folder import CorpusFolder
from draftmesh.engines.versions import require_tested
from draftmesh.errors import DraftmeshError

TESTED = "1.0.1"
_WORKER = "sglang.srt.speculative.ngram_worker.NGRAMWorker"
_MOST_TOKENS = 256


def register() -> None:
    """Registers the hooks. SGLang calls this through the package's entry point."""
    require_tested("sglang", version("sglang"), TESTED)
    # Import SGLang's worker first: the hooks depend on each other, so none may be registered if the import fails.
    import_module(_WORKER.rpartition(".")[0])
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    HookRegistry.register("sglang.srt.speculative.cpp_ngram.ngram_corpus.NgramCorpus", TreeDrafter, HookType.REPLACE)
    HookRegistry.register(f"{_WORKER}.__init__", _around_worker_init, HookType.AROUND)
    HookRegistry.register(f"{_WORKER}.forward_batch_generation", _before_step, HookType.BEFORE)


def _around_worker_init(start: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
    from sglang.srt.runtime_context import get_parallel

    start(worker, *args, **kwargs)
    drafter = worker.ngram_corpus
    drafter.vocab_size = worker.model_runner.model_config.vocab_size
    # Each tensor-parallel rank drafts for itself, and all must draft the same tokens. With several ranks the folder is
    # therefore read only once, since they would notice a new file at different times.
    drafter.folder = CorpusFolder(worker.target_worker.tokenizer, live=get_parallel().tp_size == 1)


def _before_step(worker: Any, batch: Any, *_: Any, **__: Any) -> None:
    worker.ngram_corpus.requests = {request.rid: request for request in batch.reqs}


class TreeDrafter:
    """Replaces SGLang's `NgramCorpus`, and has the same methods.

    SGLang passes those methods only a request's last tokens, so `_before_step` puts the whole requests in `requests`.
    """

    def __init__(
        self, *, draft_token_num: int, max_bfs_breadth: int, external_corpus_max_tokens: int, **_: object
    ) -> None:
        if not 1 <= draft_token_num <= _MOST_TOKENS:
            raise DraftmeshError(f"draftmesh drafts at most {_MOST_TOKENS} --speculative-num-draft-tokens.")
        self.requests: dict[str, Any] = {}
        self.folder: CorpusFolder | None = None
        self.vocab_size = 2**31
        self._size, self._max_children = draft_token_num, max_bfs_breadth
        self._max_corpus_tokens = external_corpus_max_tokens
        self._built: dict[str, Corpus] = {}
        self._added: dict[str, Corpus] = {}
        self._corpora: tuple[Corpus, ...] = ()
        self.reset()

    def reset(self) -> None:
        self._drafter = Drafter()
        self._sessions: dict[str, tuple[Session, Any, int]] = {}
        """Maps a request id to its session, SGLang's request object, and the number of tokens that the session has."""

    def batch_get(
        self, req_ids: list[str], batch_tokens: list[list[int]], total_lens: list[int]
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the draft tokens [requests, size] and their attention masks [requests, size, size], both flattened.

        Each request's row is its last token and then its draft tree, padded to the fixed size.
        """
        if (corpora := (*(self.folder.current if self.folder else ()), *self._added.values())) != self._corpora:
            self._corpora = corpora
            for session, _, _ in self._sessions.values():
                session.set_corpora(corpora)
        sessions = list(map(self._synced_session, req_ids, batch_tokens, total_lens))
        tokens = np.zeros((len(sessions), self._size), np.int64)
        masks = np.tile(np.eye(self._size, dtype=np.int64), (len(sessions), 1, 1))
        for number, draft in enumerate(
            self._drafter.propose(sessions, self._size - 1, max_children=self._max_children)
        ):
            count = next(
                (node for node, token in enumerate(draft.tokens) if token >= self.vocab_size), len(draft.tokens)
            )
            tokens[number, : count + 1] = [batch_tokens[number][-1], *draft.tokens[:count]]
            # The padding is a chain under the last node. That node has no children, so padding never duplicates one.
            for row, parent in enumerate([*draft.parents[:count], *range(count - 1, self._size - 2)], 1):
                masks[number, row] |= masks[number, parent + 1]
        return tokens.ravel(), masks.ravel()

    def erase_match_state(self, req_ids: list[str]) -> None:
        for name in sorted(req_ids):  # The ids come from a set, whose order differs between ranks.
            if known := self._sessions.pop(name, None):
                known[0].close()

    def batch_put(self, batch_tokens: list[list[int]]) -> None:
        """Does nothing, because each session adds its own tokens to the history."""

    def synchronize(self) -> None:
        """Does nothing, because no work is queued in the background."""

    @property
    def remaining_token_budget(self) -> int:
        return self._max_corpus_tokens - sum(map(len, list(self._added.values())))

    def load_external_corpus_named(self, corpus_id: str, chunks: Iterable[Sequence[int]]) -> int:
        """Builds a corpus, and returns its size in tokens.

        SGLang calls this on a background thread. A negative token ends a document.
        """
        if corpus_id in self._added:
            raise ValueError(f"There is a corpus {corpus_id!r} already; remove it first.")
        runs = groupby(chain.from_iterable(chunks), lambda token: token >= 0)
        with tempfile.TemporaryDirectory() as folder:
            corpus = Corpus.build((run for is_text, run in runs if is_text), Path(folder, "corpus.sam"))
        if len(corpus) > self.remaining_token_budget:
            raise ValueError(f"The corpus has {len(corpus)} tokens, and {self.remaining_token_budget} are left for it.")
        self._built[corpus_id] = corpus
        return len(corpus)

    def commit_external_corpus_load(self, corpus_id: str, loaded_token_count: int) -> None:
        self._added[corpus_id] = self._built.pop(corpus_id)

    def remove_external_corpus(self, corpus_id: str) -> None:
        self._added.pop(corpus_id, None)

    def list_external_corpora(self) -> dict[str, int]:
        return {name: len(corpus) for name, corpus in self._added.items()}

    def _synced_session(self, name: str, tail: list[int], length: int) -> Session:
        """Returns the request's session, extended to the request's `length` tokens.

        `tail` is the end of those tokens, and may hold some that SGLang has not yet appended to `output_ids`.
        """
        request = self.requests[name]
        prompt, output = request.origin_input_ids_unpadded, request.output_ids
        session, owner, known = self._sessions.get(name, (None, None, 0))
        if session is None or owner is not request or known > length:  # A client may use an id again.
            scope = repr((request.extra_key, request.cache_salt))
            session, known = self._drafter.open(prompt, corpora=self._corpora, scope=scope), len(prompt)
        late = length - len(prompt) - len(output)
        new = [*output[known - len(prompt) :], *(tail[-late:] if late > 0 else ())]
        session.extend(new[max(0, len(new) - (length - known)) :])
        self._sessions[name] = session, request, length
        return session
