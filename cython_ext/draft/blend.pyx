# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The `blend` policy: one best-first tree, scored by one mixture of all sources. See docs/internals/drafting.md."""

cimport cython
from libc.math cimport exp, log
from libc.stdint cimport int64_t, uint32_t, uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memset

from draftmesh.cython_ext.draft.guesses cimport LOOKED_UP, MODELS, NO_PLACE, Guess, Guesses, Place, Ranker
from draftmesh.cython_ext.draft.pooling cimport (
    COMBINATIONS, TEXT_CHOICES, combine, describe, list_guesses, reset_pool, train_pool
)
from draftmesh.cython_ext.draft.sources.base cimport (
    CORPUS, HISTORY, LEVELS, LISTED, PREDICTED, PREDICTION, PROMPT, RECYCLED, SIBLING, Source
)

cdef enum:
    TABULATED = 1024

cdef double[FEATURES] RATES = [0.01, 0.01, 0.001, 0.001, 0.01, 0.01]
cdef double UNLISTED_CHANCE = 0.001  # The probability of a node that another policy chose and no level lists.
cdef double LEAST_POOLED = 0.003  # A token to which the text gives less is left to the models.
cdef double MAX_LOG_WEIGHT = 60  # Keeps the weights finite, however far the learned coefficients drift.
cdef double[TABULATED] LOGS = [0] + [log(n) for n in range(1, TABULATED)]


cdef inline double log_of(int64_t n) noexcept nogil:
    return LOGS[n] if n < TABULATED else log(<double>n)


cdef void* resized(void* items, size_t size) except NULL:
    items = realloc(items, size)
    if items == NULL:
        raise MemoryError()
    return items


cdef double share_of(const Level* level, int32_t token) noexcept nogil:
    cdef int64_t count = 0
    cdef int i
    for i in range(level.listed):
        if level.tokens[i] == token:
            count += level.counts[i]
    return <double>count / level.total


cdef double unlisted_share(const Level* level) noexcept nogil:
    cdef int64_t rest = level.total
    cdef int i
    for i in range(level.listed):
        rest -= level.counts[i]
    return <double>rest / level.total


cdef inline bint has_room(const Tree* tree, double score) noexcept nogil:
    return score >= tree.min_score and (tree.size < tree.max_nodes or score > tree.nodes[tree.size - 1].score)


cdef inline void enqueue(Tree* tree, TreeNode node) noexcept nogil:
    """Inserts a node in order of score. If the tree is full, its worst node drops off the end.

    The sorted tree serves as its own priority queue. A child scores no more than its parent, so it lands behind every
    node that has been expanded.
    """
    tree.size = min(tree.size + 1, tree.max_nodes)
    cdef int place = tree.size - 1
    while place > node.parent + 1 and tree.nodes[place - 1].score < node.score:
        tree.nodes[place] = tree.nodes[place - 1]
        place -= 1
    tree.nodes[place] = node


cdef void move_best_first(Candidate* candidates, int count, int best) noexcept nogil:
    cdef int place, i
    for place in range(best):
        for i in range(place + 1, count):
            if candidates[i].total > candidates[place].total:
                candidates[place], candidates[i] = candidates[i], candidates[place]


cdef int credited(const Candidate* candidate) noexcept nogil:
    """Returns the source that gives a candidate most of its probability."""
    cdef int best = 0, kind
    for kind in range(1, KINDS):
        if candidate.mass[kind] > candidate.mass[best]:
            best = kind
    return (<int>HISTORY if best == SIBLING else best) | (<int>PREDICTED if candidate.mass[<int>PREDICTION] else 0)


cdef inline bint is_pooled(Sources sources, int place) noexcept nogil:
    """Whether more than the text is known at a node: the sampler's noise, or a model's guess."""
    if (<Ranker>sources.ranker).noise_scale:
        return True
    return place != NO_PLACE and (<Guesses>sources.guesses).places[place].asked


cdef void sort_by_score(Tree* tree) noexcept nogil:
    """Sorts the nodes best first, and drops those below `min_score`.

    The sort is stable, so that a parent stays ahead of a child with the same score.
    """
    cdef Tree unsorted = tree[0]
    cdef int places[TREE_NODES]
    cdef int i, j
    cdef TreeNode node
    tree.size = 0
    for i in range(unsorted.size):
        node, places[i] = unsorted.nodes[i], 0
        for j in range(unsorted.size):
            places[i] += unsorted.nodes[j].score > node.score or (unsorted.nodes[j].score == node.score and j < i)
        if node.parent >= 0:
            node.parent = places[node.parent]
        tree.nodes[places[i]] = node
        tree.size += node.score >= tree.min_score


@cython.final
cdef class Mixture:
    """One scope's learned weights for the sources."""

    def __cinit__(self):
        self.reset()

    def reset(self):
        self.coefficients.of[<int>PROMPT] = [1.01, 1.75, 1.36, -1.47, 0, 0]
        self.coefficients.of[<int>HISTORY] = [-1.35, 2.50, 0.42, -0.26, 0, 0]
        self.coefficients.of[<int>CORPUS] = [-0.14, 1.86, 0.23, -0.11, 0, 0]
        self.coefficients.of[<int>PREDICTION] = [2.50, 2.00, -1.00, 2.50, 0, 0]
        self.coefficients.of[<int>RECYCLED] = [-2.00, 2.00, 0.50, -0.50, 0, 0]
        self.coefficients.of[<int>SIBLING] = [-1.35, 2.50, 0.42, -0.26, 0, 0]
        reset_pool(&self.pools[0], False)
        reset_pool(&self.pools[1], True)

    @property
    def weights(self):
        """The coefficients of the text sources, as [source][feature]."""
        return self.coefficients.of

    @property
    def pool_weights(self):
        """The weights of the log-linear pool, as [sampled][the models that have run][feature]."""
        return [self.pools[0].weights, self.pools[1].weights]

    @pool_weights.setter
    def pool_weights(self, weights):
        cdef int sampled, models
        for sampled in range(2):
            for models in range(COMBINATIONS):
                self.pools[sampled].weights[models][:] = weights[sampled][models]


@cython.final
cdef class Blend:
    """Grows and scores draft trees, and trains the mixture. Its buffers serve one request at a time."""

    def __dealloc__(self):
        free(self._levels)
        free(self._terms)
        free(self._candidates)
        free(self._slots)
        free(self._cursors)

    cdef int reserve(self, int sources) except -1:
        """Makes room for requests with this many sources."""
        if sources <= self._room:
            return 0
        cdef size_t terms = <size_t>sources * LEVELS, candidates = terms * LISTED, slots = 4 * candidates
        self._levels = <Level*>resized(self._levels, terms * sizeof(Level))
        self._terms = <Term*>resized(self._terms, terms * sizeof(Term))
        self._candidates = <Candidate*>resized(self._candidates, candidates * sizeof(Candidate))
        self._cursors = <Cursor*>resized(self._cursors, <size_t>sources * TREE_NODES * sizeof(Cursor))
        self._slots = <int32_t*>resized(self._slots, slots * sizeof(int32_t))
        memset(self._slots, 0, slots * sizeof(int32_t))
        self._room, self._slot_count = sources, slots
        return 0

    cdef void grow(self, Sources sources, Tree* tree) noexcept nogil:
        """Fills `tree` with the most probable nodes within its limits."""
        cdef int index = 0, place
        tree.size = 0
        self.visits[0] = Visit(0 if sources.guesses else NO_PLACE, 1)
        if tree.max_nodes and tree.max_depth:
            self._expand(sources, sources.cursors, tree, -1)
        while index < tree.size and has_room(tree, tree.nodes[index].score):
            place = self.visits[tree.nodes[index].parent + 1].place
            if place != NO_PLACE:
                place = (<Guesses>sources.guesses).child(place, tree.nodes[index].token)
            self.visits[index + 1] = Visit(place, 1)
            if tree.nodes[index].depth < tree.max_depth:
                self._expand(sources, self._descend(sources, tree, index), tree, index)
            index += 1
        self.visited = index

    cdef void score(self, Sources sources, Tree* tree) noexcept nogil:
        """Scores the nodes that another policy chose, and puts them best first."""
        cdef double total, reach, mass, share
        cdef int parent, child, i
        cdef TreeNode* node
        for parent in range(-1, tree.size):
            total, reach = 0, 1 if parent < 0 else tree.nodes[parent].score
            for child in range(parent + 1, tree.size):
                node, mass = &tree.nodes[child], 0
                if node.parent != parent:
                    continue
                if not total:
                    total = self._weigh(sources, self._descend(sources, tree, parent))
                for i in range(self._term_count):
                    share = share_of(&self._levels[i], node.token)
                    mass += self._terms[i].weight * share
                    if share and self._terms[i].kind == PREDICTION:
                        node.kind |= PREDICTED
                node.score = reach * min(1.0, mass / total if mass else UNLISTED_CHANCE)
        sort_by_score(tree)

    cdef void learn(self, Sources sources, int place, int32_t token) noexcept nogil:
        """Takes one step of gradient ascent on the log-probability of `token`, which the request emits next."""
        cdef double total = self._weigh(sources, sources.cursors), mass = 0, share, gradient
        cdef Term* term
        cdef int i, k, models
        cdef bint sampled = (<Ranker>sources.ranker).noise_scale > 0
        if is_pooled(sources, place):
            self._list_text(total)
            models = self._describe(sources, place, 0)
            if models or sampled:
                train_pool(sources.pool, &self._choices, models, sampled, token)
        for i in range(self._term_count):
            mass += self._terms[i].weight * share_of(&self._levels[i], token)
        cdef bint missed = mass == 0
        if missed:  # No level lists the token, so the outcome to make more likely is "none of the listed tokens".
            mass = 1
            for i in range(self._term_count):
                mass += self._terms[i].weight * unlisted_share(&self._levels[i])
        for i in range(self._term_count):
            term = &self._terms[i]
            share = unlisted_share(&self._levels[i]) if missed else share_of(&self._levels[i], token)
            gradient = term.weight * (share / mass - 1 / total)
            for k in range(FEATURES):
                sources.coefficients.of[term.kind][k] += RATES[k] * gradient * term.features[k]

    cdef void guess(self, Sources sources, const int32_t* path, int depth, int model, Row row) noexcept nogil:
        """Keeps what a model's logits after `path` say of its own best tokens, and of those of the other sources."""
        cdef int place = 0, count, i, step
        cdef int32_t wanted[LOOKED_UP]
        for step in range(depth):
            place = (<Guesses>sources.guesses).add_child(place, path[step])
        if place == NO_PLACE:
            return
        for i in range(sources.count):
            self._cursors[i] = sources.cursors[i]
            for step in range(depth):
                self._cursors[i] = (<Source>sources.indexes[i]).follow(self._cursors[i], path[step])
        self._list_text(self._weigh(sources, self._cursors))
        count = min(self._choices.size, LOOKED_UP // 2)
        for i in range(count):
            wanted[i] = self._choices.tokens[i]
        cdef Place* at = &(<Guesses>sources.guesses).places[place]
        cdef const Guess* other = &at.guesses[MODELS - 1 - model]
        if at.asked & ~(1 << model):
            for i in range(min(other.listed, LOOKED_UP - count)):
                wanted[count] = other.tokens[i]
                count += 1
        (<Ranker>sources.ranker).rank(row, sources.position + depth, wanted, count, &at.guesses[model])
        at.asked |= 1 << model

    cdef const Cursor* _descend(self, Sources sources, const Tree* tree, int index) noexcept nogil:
        """Returns every source's cursor at node `index`, found by advancing its parent's cursors by its token."""
        if index < 0:
            return sources.cursors
        cdef int parent = tree.nodes[index].parent, i
        cdef const Cursor* inherited = sources.cursors if parent < 0 else self._cursors + parent * sources.count
        cdef Cursor* cursors = self._cursors + index * sources.count
        for i in range(sources.count):
            cursors[i] = (<Source>sources.indexes[i]).follow(inherited[i], tree.nodes[index].token)
        return cursors

    cdef double _weigh(self, Sources sources, const Cursor* cursors) noexcept nogil:
        """Collects every source's levels and computes their weights.

        Returns the sum of the weights, plus 1 for the outcome that no level predicts.
        """
        cdef double total = 1, exponent
        cdef int count = 0, found, i, j, k
        cdef Level* level
        cdef Term* term
        for i in range(sources.count):
            found = (<Source>sources.indexes[i]).levels(cursors[i], self._levels + count)
            for j in range(count, count + found):
                level, term = &self._levels[j], &self._terms[j]
                term.kind = (<Source>sources.indexes[i]).kind
                term.features[0] = 1
                term.features[1] = log_of(1 + level.length)
                term.features[2] = log_of(level.total)
                term.features[3] = log_of(level.distinct)
                term.features[4] = level.length == 0
                term.features[5] = level.distinct == 1 and level.total > 1
                exponent = 0
                for k in range(FEATURES):
                    exponent += sources.coefficients.of[term.kind][k] * term.features[k]
                term.weight = exp(max(-MAX_LOG_WEIGHT, min(exponent, MAX_LOG_WEIGHT)))
                total += term.weight
            count += found
        self._term_count = count
        return total

    cdef int _merge(self) noexcept nogil:
        """Sums the levels' listed tokens into one candidate for each token, and returns how many there are."""
        cdef int count = 0, i, j
        cdef uint32_t mixed
        cdef int32_t token, slot
        cdef double unit
        cdef Level* level
        cdef Candidate* candidates = self._candidates
        # A hash table from a token to its candidate's index plus 1. 0 marks an empty slot.
        cdef int32_t* slots = self._slots
        for i in range(self._term_count):
            level = &self._levels[i]
            unit = self._terms[i].weight / level.total
            for j in range(level.listed):
                token = level.tokens[j]
                mixed = <uint32_t>token * <uint32_t>2654435769U
                slot = (<uint64_t>mixed * self._slot_count) >> 32
                while slots[slot] and candidates[slots[slot] - 1].token != token:
                    slot = (slot + 1) % self._slot_count
                if not slots[slot]:
                    memset(&candidates[count], 0, sizeof(Candidate))
                    candidates[count].token, candidates[count].slot = token, slot
                    count += 1
                    slots[slot] = count
                candidates[slots[slot] - 1].mass[self._terms[i].kind] += unit * level.counts[j]
                candidates[slots[slot] - 1].total += unit * level.counts[j]
        for i in range(count):
            slots[candidates[i].slot] = 0
        return count

    cdef void _list_text(self, double total) noexcept nogil:
        """Makes the likeliest tokens of the weighed levels the choices, best first."""
        cdef int found = self._merge(), count = 0, i
        cdef Choices* choices = &self._choices
        for i in range(found):
            if self._candidates[i].total >= LEAST_POOLED * total:
                self._candidates[count] = self._candidates[i]
                count += 1
        choices.size = choices.from_text = min(count, <int>TEXT_CHOICES)
        move_best_first(self._candidates, count, choices.size)
        for i in range(choices.size):
            choices.tokens[i], choices.kinds[i] = self._candidates[i].token, credited(&self._candidates[i])
            choices.text[i] = min(1.0, self._candidates[i].total / total)

    cdef int _describe(self, Sources sources, int place, int depth) noexcept nogil:
        """Adds the models' tokens to the choices, and computes their features. Returns a bit for each such model."""
        cdef Choices* choices = &self._choices
        cdef const Place* at = NULL if place == NO_PLACE else &(<Guesses>sources.guesses).places[place]
        cdef int models = list_guesses(choices, at) if at else 0
        memset(choices.noise, 0, sizeof(choices.noise))
        if (<Ranker>sources.ranker).noise_scale:
            (<Ranker>sources.ranker).add_noise(sources.position + depth, choices.tokens, choices.size, choices.noise)
        describe(choices, at, models, &(<Guesses>sources.guesses).kinds[0] if at else NULL)
        return models

    cdef void _expand(self, Sources sources, const Cursor* cursors, Tree* tree, int parent) noexcept nogil:
        cdef double reach = 1 if parent < 0 else tree.nodes[parent].score
        cdef int depth = 1 if parent < 0 else tree.nodes[parent].depth + 1
        cdef double total = self._weigh(sources, cursors), chance
        cdef Visit* visit = &self.visits[parent + 1]
        cdef Choices* choices = &self._choices
        cdef const float* chances = choices.text
        cdef Candidate* candidate
        cdef int count, models, i
        visit.best = 0
        if is_pooled(sources, visit.place):
            self._list_text(total)
            models = self._describe(sources, visit.place, depth - 1)
            if models or (<Ranker>sources.ranker).noise_scale:
                combine(sources.pool, choices, models)
                chances = choices.chances
            for i in range(choices.size):
                visit.best = max(visit.best, chances[i])
                if has_room(tree, reach * chances[i]):
                    enqueue(tree, TreeNode(reach * chances[i], choices.tokens[i], parent, depth, choices.kinds[i]))
            return
        count = self._merge()
        if count > tree.max_children:
            move_best_first(self._candidates, count, tree.max_children)
        for i in range(min(count, tree.max_children)):
            candidate = &self._candidates[i]
            chance = min(candidate.total / total, 1.0)  # Rounding must not lift a child above its parent.
            visit.best = max(visit.best, <float>chance)
            if has_room(tree, reach * chance):
                enqueue(tree, TreeNode(reach * chance, candidate.token, parent, depth, credited(candidate)))
