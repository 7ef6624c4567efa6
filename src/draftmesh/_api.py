"""The public Python API: a thin wrapper that checks the native drafter's input and guards it with a lock."""

from __future__ import annotations

import threading
from array import array
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Self, SupportsIndex

from draftmesh.cython_ext.draft import drafter as native
from draftmesh.cython_ext.draft.corpus_builder import CorpusBuilder
from draftmesh.cython_ext.draft.fingerprint import Vocabulary, tokenizer_fingerprint
from draftmesh.cython_ext.draft.source_names import PREDICTED, SOURCES
from draftmesh.cython_ext.draft.sources import corpus as native_corpus
from draftmesh.errors import DraftmeshError

if TYPE_CHECKING:
    from typing_extensions import Buffer

__all__ = ["Corpus", "Draft", "Drafter", "DraftmeshError", "Session"]

TokenIds = Iterable[SupportsIndex]

_ANY_VOCABULARY = 2**31 - 1
_NO_FINGERPRINT = "0" * 64


class Corpus:
    """Documents to draft from, mapped from a snapshot file. Any number of drafters and processes can share one."""

    def __init__(self, path: str | PathLike[str], *, tokenizer: Vocabulary | None = None) -> None:
        """Opens a snapshot. Given a `tokenizer`, it refuses one that was not built with the same vocabulary."""
        self._native = native_corpus.Corpus.open(path, None if tokenizer is None else tokenizer_fingerprint(tokenizer))

    @classmethod
    def build(
        cls, documents: Iterable[TokenIds], path: str | PathLike[str], *, tokenizer: Vocabulary | None = None
    ) -> Self:
        """Indexes the documents, saves the snapshot at `path` and opens it. If that fails, `path` stays as it was."""
        if tokenizer is None:
            builder = CorpusBuilder(_NO_FINGERPRINT, _ANY_VOCABULARY)
        else:
            builder = CorpusBuilder(tokenizer_fingerprint(tokenizer), max(tokenizer.get_vocab().values()) + 1)
        for number, document in enumerate(documents):
            builder.extend(_token_array(document, f"documents[{number}]"))
            builder.end_document()
        builder.write(path)
        return cls(path)

    def __len__(self) -> int:
        """The number of tokens."""
        return self._native.tokens


@dataclass(frozen=True, slots=True, kw_only=True)
class Draft:
    """A tree of guesses, as one entry per node in each list. Every prefix of the lists is a tree too."""

    tokens: list[int]
    parents: list[int]
    """The index of each node's parent, which is an earlier node, or -1 for a token that follows the text itself."""
    scores: list[float]
    """The estimated probability that each node is accepted. Scores never rise along the list."""
    sources: list[str]

    def best(self, count: int) -> Draft:
        """Returns the tree of the `count` likeliest nodes, which are the first in the lists."""
        return Draft(
            tokens=self.tokens[:count],
            parents=self.parents[:count],
            scores=self.scores[:count],
            sources=self.sources[:count],
        )


class Drafter:
    """The state that a server's requests share: the history of their outputs, and the weights learnt from them."""

    def __init__(self) -> None:
        self._native = native.Drafter()
        self._lock = threading.Lock()  # Native sessions share the drafter's state, and release the GIL.

    def open(
        self, prompt: TokenIds, *, corpora: Iterable[Corpus] = (), prediction: TokenIds = (), scope: str = ""
    ) -> Session:
        """Starts drafting for one request. Its history holds only closed sessions with the same `scope`."""
        prompt_ids, predicted_ids = _token_array(prompt, "prompt"), _token_array(prediction, "prediction")
        indexes = _indexes(corpora)
        with self._lock:
            session = self._native.open(prompt_ids, scope=scope, corpora=indexes, prediction=predicted_ids or None)
        return Session(session, self._lock)

    def propose(
        self,
        sessions: Iterable[Session],
        max_nodes: int,
        *,
        total_nodes: int | None = None,
        max_children: int | None = None,
    ) -> list[Draft]:
        """Returns a draft for each session. `total_nodes` limits their combined size, keeping the likeliest nodes."""
        drafts = [session.propose(max_nodes, max_children=max_children) for session in sessions]
        if total_nodes is None:
            return drafts
        nodes = sorted((-score, number) for number, draft in enumerate(drafts) for score in draft.scores)
        counts = Counter(number for _, number in nodes[: max(0, total_nodes)])
        return [draft.best(counts[number]) for number, draft in enumerate(drafts)]


class Session:
    """One request's drafting state. `Drafter.open` makes it, and leaving a `with` block closes it."""

    def __init__(self, session: native.DraftSession, lock: threading.Lock) -> None:
        self._native = session
        self._lock = lock

    def propose(self, max_nodes: int, *, max_children: int | None = None) -> Draft:
        """Returns the best tree of at most `max_nodes` guesses at the next tokens, without changing the session."""
        if max_children is not None and max_children < 1:
            raise DraftmeshError(f"`max_children` must be at least 1, not {max_children}.")
        with self._lock:
            draft = self._native.propose(max_nodes, max_children=max_children or native.MAX_NODES)
        sources = [SOURCES[source & ~PREDICTED] for source in draft.sources]
        return Draft(tokens=draft.tokens, parents=draft.parents, scores=draft.scores, sources=sources)

    def chain(self, max_tokens: int, *, min_score: float = 0.0) -> list[int]:
        """Returns a linear draft, for a server that cannot verify trees. Every token scores at least `min_score`."""
        with self._lock:
            return self._native.propose(max_tokens, max_children=1, min_score=min_score).tokens

    def recycle(self, draft: Draft, logits: Buffer) -> None:
        """Remembers the model's likely tokens for later drafts. Call it before `extend`.

        `logits` are float32, with a row for the text's last token and then one for each node of `draft`.
        """
        with self._lock:
            self._native.recycle(draft.tokens, draft.parents, logits)

    def set_corpora(self, corpora: Iterable[Corpus]) -> None:
        indexes = _indexes(corpora)
        with self._lock:
            self._native.set_corpora(indexes)

    def extend(self, tokens: TokenIds) -> None:
        """Appends the tokens that the model emitted, drafted or not. If one is refused, none is added."""
        ids = _token_array(tokens, "tokens")
        with self._lock:
            self._native.extend(ids)

    def close(self) -> None:
        """Adds the output to the scope's history. Closing twice does nothing."""
        with self._lock:
            self._native.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _indexes(corpora: Iterable[Corpus]) -> list[native_corpus.Corpus]:
    chosen = list(corpora)
    if not all(isinstance(corpus, Corpus) for corpus in chosen):
        raise TypeError("corpora must hold Corpus objects.")
    return [corpus._native for corpus in chosen]


def _token_array(ids: TokenIds, name: str) -> array[int]:
    """Converts ids to an int32 array. The native code refuses negative ids, so they are not checked here."""
    try:
        return array("i", iter(ids))  # type: ignore[arg-type]  # Without iter(), bytes would be taken for raw memory.
    except (TypeError, OverflowError) as error:
        raise DraftmeshError(f"`{name}` must be a flat sequence of 32-bit integer token ids ({error}).") from None
