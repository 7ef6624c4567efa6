# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Draft trees for running requests, from their own text, their scope's history and corpora."""

cimport cython
from cpython cimport array
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int32_t, uint64_t

from draftmesh.cython_ext.blend cimport TREE_NODES, Blend, Sources, Tree
from draftmesh.cython_ext.corpus cimport Corpus
from draftmesh.cython_ext.history cimport History, HistoryTrie
from draftmesh.cython_ext.prompt_index cimport PromptIndex
from draftmesh.cython_ext.source cimport Cursor, Source, checked_tokens

from draftmesh.shared.errors import DraftmeshError

MAX_NODES = TREE_NODES

cdef enum:  # Places in a session's list of sources. Corpora come last.
    OWN_TEXT
    OWN_SCOPE


@cython.final
cdef class Draft:
    """A tree of guesses, best first, so that every prefix of it is a tree too.

    `parents[i]` is an earlier index, or -1 for a child of the root. `scores[i]` estimates the chance that node i is
    accepted. `sources[i]` indexes `draftmesh.shared.wire.SOURCES`.
    """

    cdef readonly list tokens, parents, sources, scores


@cython.final
cdef class Drafter:
    """What all requests of a worker share. Use it and its sessions from one thread."""

    cdef Blend _policy
    cdef HistoryTrie _trie
    cdef bint _learn

    def __cinit__(self, *, bint learn=True, history_nodes=2_000_000, history_depth=12):
        self._policy = Blend()
        self._trie = HistoryTrie(history_nodes, history_depth)
        self._learn = learn

    def open(self, prompt_ids, *, scope="", corpora=()):
        """Starts drafting for a request. It sees the history of its own `scope` alone."""
        return DraftSession(self, prompt_ids, scope, corpora)

    def flush(self):
        """Forgets the history of all scopes. Open sessions go on without it."""
        self._trie.clear()


@cython.final
cdef class DraftSession:
    """One request's drafting state. `Drafter.open` makes it."""

    cdef Drafter _drafter
    cdef PromptIndex _prompt
    cdef History _history
    cdef array.array _text
    cdef Py_ssize_t _prompt_length
    cdef uint64_t _history_version
    cdef Sources _sources
    cdef tuple _indexes      # These two own the memory that `_sources` points to.
    cdef bytearray _cursors

    def __cinit__(self, Drafter drafter not None, const int32_t[::1] prompt_ids not None, scope, corpora):
        self._drafter = drafter
        self._history = History(drafter._trie, scope)
        self._prompt = PromptIndex()
        self._prompt.extend(prompt_ids)
        self._prompt_length = prompt_ids.shape[0]
        self._text = array.array("i")
        self._remember(prompt_ids)
        self.set_corpora(corpora)

    def set_corpora(self, corpora):
        """Drafts from these corpora from now on."""
        self._require_open()
        cdef tuple indexes = (self._prompt, self._history, *corpora)
        cdef int i
        if not all([isinstance(index, Corpus) for index in indexes[OWN_SCOPE + 1:]]):
            raise TypeError("corpora must hold Corpus objects.")
        self._drafter._policy.reserve(len(indexes))
        self._cursors = bytearray(len(indexes) * sizeof(Cursor))
        self._indexes = indexes
        self._sources = Sources(len(indexes), PySequence_Fast_ITEMS(indexes), <Cursor*><char*>self._cursors)
        for i in range(self._sources.count):
            self._seek(i)
        self._history_version = self._history.trie.version

    def extend(self, const int32_t[::1] tokens not None):
        """Takes the tokens that the request has emitted."""
        self._prepare()
        cdef const int32_t* ids = checked_tokens(tokens)
        cdef Sources sources = self._sources
        cdef Py_ssize_t position
        cdef int i
        self._remember(tokens)
        with nogil:
            for position in range(tokens.shape[0]):
                if self._drafter._learn:
                    self._drafter._policy.learn(sources, ids[position])
                self._prompt.append(ids[position])
                sources.cursors[<int>OWN_TEXT] = self._prompt.end
                for i in range(OWN_TEXT + 1, sources.count):
                    sources.cursors[i] = (<Source>sources.indexes[i]).follow(sources.cursors[i], ids[position])

    def propose(self, Py_ssize_t max_nodes, *, Py_ssize_t max_depth=TREE_NODES, double min_score=0.0):
        """The best tree of at most `max_nodes` nodes. Children of the root have depth 1."""
        if not 0 <= max_nodes <= TREE_NODES:
            raise DraftmeshError(f"A draft has from 0 to {MAX_NODES} nodes, not {max_nodes}.")
        self._prepare()
        cdef Tree tree
        tree.max_nodes = max_nodes
        tree.max_depth = max(0, min(max_depth, max_nodes))
        tree.min_score = min_score
        with nogil:
            self._drafter._policy.grow(self._sources, &tree)
        cdef Draft draft = Draft.__new__(Draft)
        cdef int i
        draft.tokens = [tree.nodes[i].token for i in range(tree.size)]
        draft.parents = [tree.nodes[i].parent for i in range(tree.size)]
        draft.sources = [tree.nodes[i].kind for i in range(tree.size)]
        draft.scores = [tree.nodes[i].score for i in range(tree.size)]
        return draft

    def close(self):
        """Adds the output to the scope's history and lets go of the corpora. Closing twice does nothing."""
        if self._prompt is not None:
            history, output = self._history, self._text[self._prompt_length:]
            self._prompt = self._history = self._text = self._indexes = self._cursors = None
            history.add(output)

    cdef int _require_open(self) except -1:
        if self._prompt is None:
            raise RuntimeError("This draft session is closed.")
        return 0

    cdef int _prepare(self) except -1:
        """Since the last call, other sessions may have added to the history or evicted the cursor's node."""
        self._require_open()
        if self._history_version != self._history.trie.version:
            self._seek(OWN_SCOPE)
            self._history_version = self._history.trie.version
        return 0

    cdef int _remember(self, const int32_t[::1] tokens) except -1:
        if tokens.shape[0]:
            array.extend_buffer(self._text, <char*>&tokens[0], tokens.shape[0])
        return 0

    cdef void _seek(self, int place) noexcept:
        cdef PyObject* index = self._sources.indexes[place]
        cdef const int32_t* text = <const int32_t*>self._text.data.as_ints
        cdef Py_ssize_t size = len(self._text)
        with nogil:
            self._sources.cursors[place] = (<Source>index).seek(text, size)
