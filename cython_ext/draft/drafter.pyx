# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Draft trees for running requests, from their own text, their scope's history and corpora."""

cimport cython
from cpython cimport array
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport int32_t, uint64_t

from draftmesh.cython_ext.draft.blend cimport TREE_NODES, Blend, Mixture, Sources, Tree
from draftmesh.cython_ext.draft.guesses cimport NO_PLACE, PLACES, Guesses, Ranker, Row, model_of
from draftmesh.cython_ext.draft.pooling cimport forget_usefulness
from draftmesh.cython_ext.draft.questions cimport Question, best_paths
from draftmesh.cython_ext.draft.sources.corpus cimport Corpus
from draftmesh.cython_ext.draft.sources.history cimport History, HistoryTrie
from draftmesh.cython_ext.draft.sources.prediction cimport Prediction
from draftmesh.cython_ext.draft.sources.prompt_index cimport PromptIndex
from draftmesh.cython_ext.draft.sources.recycled cimport Recycled, RecycledTable
from draftmesh.cython_ext.draft.sources.sibling cimport Sibling
from draftmesh.cython_ext.draft.sources.base cimport Cursor, Source, checked_tokens
from draftmesh.cython_ext.draft.fixed_budget cimport FixedBudget

from draftmesh.errors import DraftmeshError

MAX_NODES = TREE_NODES

cdef enum:
    MIXTURES = 4096  # The most scopes whose learned coefficients are kept.
    LEAD_IN = 4      # The prompt's last tokens that enter history with an output, so that its start can be drafted.

# Indexes into a session's list of sources. The optional sources start at OWN_PREDICTION, and siblings come last.
cdef enum:
    OWN_TEXT
    OWN_SCOPE
    OWN_PREDICTION


@cython.final
cdef class Draft:
    """A tree of guesses, best first, so that every prefix of it is a tree too.

    `parents[i]` is an earlier index, or -1 for a child of the root. `scores[i]` estimates the chance that node i is
    accepted. `sources[i]` indexes `source_names.SOURCES`, plus `PREDICTED` if the prediction proposed it.
    """

    cdef readonly list tokens, parents, sources, scores


@cython.final
cdef class Drafter:
    """The drafting state that all requests of a worker share. Use it and its sessions from one thread."""

    cdef Blend _blend
    cdef FixedBudget _fixed_budget
    cdef HistoryTrie _trie
    cdef RecycledTable _table
    cdef dict _mixtures  # The mixture of each scope, least recently opened first.
    cdef bint _learn

    def __cinit__(
        self, *, policy="blend", bint learn=True, corpus_nodes=None, min_breadth=1, max_breadth=10,
        history_nodes=2_000_000, history_depth=12,
    ):
        if policy not in ("blend", "recency", "frequency"):
            raise DraftmeshError(f"The policy must be blend, recency or frequency, not {policy!r}.")
        self._blend = Blend()
        self._trie = HistoryTrie(history_nodes, history_depth)
        self._table = RecycledTable()
        if policy != "blend":
            self._fixed_budget = FixedBudget(policy == "recency", corpus_nodes, min_breadth, max_breadth, history_depth)
        self._mixtures = {}
        self._learn = learn

    def open(self, prompt_ids, *, scope="", corpora=(), prediction=None, ranker=None):
        """Starts drafting for a request. Only requests of the same `scope` influence its drafts.

        `ranker` knows the request's sampler. Without it, drafts follow no noise and `guess` has no effect.
        """
        return DraftSession(self, prompt_ids, scope, corpora, prediction, ranker or Ranker())

    def flush(self):
        """Clears the history, the recycled logits and the learned weights of all scopes. Open sessions stay usable."""
        self._trie.clear()
        self._table.clear()
        for mixture in self._mixtures.values():
            mixture.reset()

    cpdef Mixture mixture(self, str scope):
        """Returns what a scope has learned about its sources."""
        mixture = self._mixtures[scope] = self._mixtures.pop(scope, None) or Mixture()
        if len(self._mixtures) > MIXTURES:
            del self._mixtures[next(iter(self._mixtures))]
        return mixture


@cython.final
cdef class DraftSession:
    """One request's drafting state. `Drafter.open` makes it."""

    cdef Drafter _drafter
    cdef PromptIndex _prompt
    cdef History _history
    cdef Prediction _prediction
    cdef Recycled _recycled
    cdef Ranker _ranker
    cdef Guesses _guesses
    cdef int _place       # Where the end of the text is among `_guesses`.
    cdef Sibling _output  # This request's output as its siblings read it, once it has had one.
    cdef tuple _corpora, _siblings
    cdef Py_ssize_t _siblings_length  # The siblings' total length when their cursors were found.
    cdef Mixture _mixture
    cdef array.array _text
    cdef Py_ssize_t _prompt_length
    cdef uint64_t _history_version
    cdef Sources _sources
    cdef tuple _indexes      # `_indexes` and `_cursors` own the memory that `_sources` points to.
    cdef bytearray _cursors

    def __cinit__(
        self, Drafter drafter not None, const int32_t[::1] prompt_ids not None, scope, corpora, prediction,
        Ranker ranker not None,
    ):
        self._drafter = drafter
        self._ranker = ranker if drafter._fixed_budget is None else Ranker()
        self._siblings = ()
        self._history = History(drafter._trie, scope)
        self._mixture = drafter.mixture(scope)
        if prediction is not None:
            self._prediction = Prediction(prediction)
        if drafter._fixed_budget is None:
            self._recycled = Recycled(drafter._table, scope)
        self._prompt = PromptIndex()
        self._prompt.extend(prompt_ids)
        self._prompt_length = prompt_ids.shape[0]
        self._text = array.array("i")
        self._remember(prompt_ids)
        self.set_corpora(corpora)

    def set_corpora(self, corpora):
        """Drafts from these corpora from now on."""
        self._require_open()
        corpora = tuple(corpora)
        if not all([isinstance(corpus, Corpus) for corpus in corpora]):
            raise TypeError("corpora must hold Corpus objects.")
        self._corpora = corpora
        self._list_sources()
        cdef int i
        for i in range(self._sources.count):
            self._seek(i)
        self._history_version = self._history.trie.version

    def set_siblings(self, sessions):
        """Drafts from the outputs of these running requests from now on. They must be of this request's scope."""
        self._require_open()
        siblings = tuple([(<DraftSession?>session)._shared_output() for session in sessions])
        if siblings != self._siblings and self._drafter._fixed_budget is None:
            self._siblings = siblings
            self._list_sources()

    def extend(self, const int32_t[::1] tokens not None, *, bint ends_step=True):
        """Appends the tokens that the request has emitted, and trains the mixture on them if learning is on.

        If a step's tokens come in several calls, only the last one `ends_step`.
        """
        self._prepare()
        cdef const int32_t* ids = checked_tokens(tokens)
        cdef Sources sources = self._sources
        cdef Py_ssize_t position
        cdef int place = self._place if sources.guesses else NO_PLACE, i
        self._remember(tokens)
        if self._output is not None:
            self._output.extend(tokens)
        with nogil:
            for position in range(tokens.shape[0]):
                if self._drafter._learn:
                    self._drafter._blend.learn(sources, place, ids[position])
                if place != NO_PLACE:
                    place = self._guesses.child(place, ids[position])
                sources.position += 1
                self._prompt.append(ids[position])
                sources.cursors[<int>OWN_TEXT] = self._prompt.end
                for i in range(OWN_TEXT + 1, sources.count):
                    sources.cursors[i] = (<Source>sources.indexes[i]).follow(sources.cursors[i], ids[position])
                if self._prediction is not None:
                    self._prediction.append(ids[position])
                    sources.cursors[<int>OWN_PREDICTION] = self._prediction.end
        self._sources.position, self._place = sources.position, 0 if ends_step else place
        if ends_step:
            self._add_recycled()
            forget_usefulness(sources.pool)
            if self._guesses is not None:
                self._guesses.clear()

    def corpus_matches(self):
        """Returns, for each corpus, the length of the longest suffix of the request's text that occurs in it."""
        self._require_open()
        cdef int i
        return [
            self._sources.cursors[i].length for i in range(self._sources.count) if isinstance(self._indexes[i], Corpus)
        ]

    def guess(self, int source, tuple path not None, const float[::1] logits not None, const int32_t[::1] ids=None):
        """Records the logits of the model that `source` names, after the text and `path`, until the next `extend`.

        `ids` has the token of each logit, unless that is its index.
        """
        self._prepare()
        cdef int model = model_of(source), depth = len(path), i
        cdef int32_t tokens[TREE_NODES]
        if depth > TREE_NODES or (ids is not None and ids.shape[0] != logits.shape[0]):
            raise ValueError("A guess needs a path within a draft, and one id for each logit.")
        for i in range(depth):
            tokens[i] = path[i]
        if self._guesses is None:
            self._guesses = Guesses()
            self._sources.guesses = <PyObject*>self._guesses
        self._guesses.kinds[model] = source
        cdef Row row = Row(&logits[0], NULL, logits.shape[0])
        if ids is not None:
            row.ids = &ids[0]
        self._drafter._blend.guess(self._sources, tokens, depth, model, row)

    def worth_asking(
        self, int source, int shape, int max_nodes, int max_depth, int most, double price, double pass_price,
        double row_price,
    ):
        """Returns the tokens that a pass of a model is expected to gain, and the paths of the `most` nodes to run.

        They are among the best `max_nodes`. The prices are in tokens: of verifying a node, of a pass of the model, and
        of one more row in it. `shape` is a `questions.Shape`.
        """
        self._prepare()
        cdef Tree tree
        cdef int places = 1 if self._guesses is None else self._guesses.size
        if self._drafter._fixed_budget is not None or max_depth <= 0 or max_nodes <= 0 or places + most > PLACES:
            return 0.0, []
        tree.max_nodes = tree.max_children = min(max_nodes, <int>TREE_NODES)
        tree.max_depth, tree.min_score = min(max_depth, tree.max_nodes), price
        self._drafter._blend.grow(self._sources, &tree)
        return best_paths(
            self._drafter._blend, self._sources, &tree, Question(model_of(source), shape, most, pass_price, row_price)
        )

    def recycle(
        self, list tokens not None, list parents not None, const float[:, :] logits not None,
        const int32_t[:, :] ids=None
    ):
        """Records the model's logits for a verified tree: the root's row, then one for each node.

        Call it before `extend`.

        With `ids`, each row holds only the logits of the tokens in the same row of `ids`.
        """
        self._require_open()
        cdef Py_ssize_t size = len(tokens), i
        if size > TREE_NODES or len(parents) != size or logits.shape[0] != size + 1:
            raise ValueError("logits must have a row for the root and one for each node of a draft.")
        if logits.strides[1] != sizeof(float):
            raise ValueError("Each row of logits must be contiguous.")
        cdef bint listed = ids is not None
        if listed and (ids.shape[0], ids.shape[1], ids.strides[1]) != (size + 1, logits.shape[1], sizeof(int32_t)):
            raise ValueError("ids must have the shape of logits, in contiguous rows.")
        if self._recycled is None:
            return
        cdef Cursor contexts[TREE_NODES + 1]
        cdef int parent
        contexts[0] = self._recycled.seek(<const int32_t*>self._text.data.as_ints, len(self._text))
        for i in range(size):
            parent = parents[i]
            if not -1 <= parent < i:
                raise ValueError(f"Node {i} cannot have the parent {parent}.")
            contexts[i + 1] = self._recycled.follow(contexts[parent + 1], tokens[i])
        self._recycled.reserve(size + 1)
        with nogil:
            # The likeliest nodes are added last, so that they weigh most in the running averages.
            for i in range(size, -1, -1):
                self._recycled.note(contexts[i], &logits[i, 0], &ids[i, 0] if listed else NULL, logits.shape[1])

    def propose(
        self, Py_ssize_t max_nodes, *, Py_ssize_t max_depth=TREE_NODES, double min_score=0.0,
        Py_ssize_t max_children=TREE_NODES
    ):
        """Returns the best draft tree of at most `max_nodes` nodes. Children of the root have depth 1."""
        if not 0 <= max_nodes <= TREE_NODES:
            raise DraftmeshError(f"A draft has from 0 to {MAX_NODES} nodes, not {max_nodes}.")
        self._prepare()
        self._add_recycled()
        cdef Tree tree
        tree.max_nodes = max_nodes
        tree.max_depth = max(0, min(max_depth, max_nodes))
        tree.max_children = max(0, min(max_children, <Py_ssize_t>TREE_NODES))
        tree.min_score = min_score
        with nogil:
            if self._drafter._fixed_budget is None:
                self._drafter._blend.grow(self._sources, &tree)
            else:
                self._drafter._fixed_budget.grow(self._sources, self._drafter._blend._cursors, &tree)
                self._drafter._blend.score(self._sources, &tree)
        cdef Draft draft = Draft.__new__(Draft)
        cdef int i
        draft.tokens = [tree.nodes[i].token for i in range(tree.size)]
        draft.parents = [tree.nodes[i].parent for i in range(tree.size)]
        draft.sources = [tree.nodes[i].kind for i in range(tree.size)]
        draft.scores = [tree.nodes[i].score for i in range(tree.size)]
        return draft

    def close(self):
        """Adds the output to the scope's history and releases the corpora. Closing twice does nothing."""
        if self._prompt is not None:
            self._add_recycled()
            history, text = self._history, self._text
            self._prompt = self._history = self._prediction = self._text = self._indexes = self._cursors = None
            self._corpora = self._siblings = self._output = None
            if len(text) > self._prompt_length:
                history.add(text[max(0, self._prompt_length - <int>LEAD_IN):])

    cdef int _require_open(self) except -1:
        if self._prompt is None:
            raise RuntimeError("This draft session is closed.")
        return 0

    cdef int _prepare(self) except -1:
        """Checks that the session is open, and finds its history cursor again if the trie has changed.

        Other sessions may have added to the history, or evicted the cursor's node. The same goes for its siblings.
        """
        self._require_open()
        if self._history_version != self._history.trie.version:
            self._seek(OWN_SCOPE)
            self._history_version = self._history.trie.version
        cdef Py_ssize_t length = 0
        cdef int i
        for sibling in self._siblings:
            length += (<Sibling>sibling)._automaton.position_count
        if length != self._siblings_length:
            for i in range(self._sources.count - len(self._siblings), self._sources.count):
                self._seek(i)
            self._siblings_length = length
        return 0

    cdef void _add_recycled(self) noexcept:
        if self._recycled is not None:
            self._recycled.add_noted()

    cdef int _list_sources(self) except -1:
        """Keeps the cursors in their places, so those before the siblings stay valid if only the siblings changed."""
        optional = filter(None, (self._prediction, self._recycled))
        cdef tuple indexes = (self._prompt, self._history, *optional, *self._corpora, *self._siblings)
        cdef PyObject* guesses = self._sources.guesses
        cdef size_t size = len(indexes) * sizeof(Cursor)
        self._drafter._blend.reserve(len(indexes))
        self._cursors = (self._cursors or bytearray())[:size].ljust(size, b"\0")
        self._indexes = indexes
        self._sources = Sources(
            len(indexes), PySequence_Fast_ITEMS(indexes), <Cursor*><char*>self._cursors, &self._mixture.coefficients,
            &self._mixture.pools[self._ranker.noise_scale > 0], <PyObject*>self._ranker, guesses,
            len(self._text) - self._prompt_length,
        )
        self._siblings_length = -1
        return 0

    cdef Sibling _shared_output(self):
        self._require_open()
        if self._output is None:
            self._output = Sibling()
            self._output.extend(self._text[max(0, self._prompt_length - <int>LEAD_IN):])
        return self._output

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
