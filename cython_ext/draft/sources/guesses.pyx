# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The next tokens that a draft model or an MTP head predicts, at the nodes where it ran in the current step.

They are kept in a trie of paths from the end of the request's text. A cursor's state is a trie node, or OFF_TRIE.
"""

from libc.math cimport expf, isfinite
from libc.stdint cimport int64_t

from draftmesh.cython_ext.draft.sources.base cimport DRAFT_MODEL, LEVELS, MTP, Cursor, Level

cdef enum:
    OFF_TRIE = -1
    UNIT = 1024  # A level holds integer counts, so probabilities are scaled to this total.

# The levels are one softmax at three temperatures, so that the mixture learns how far to trust the model's best guess.
cdef float[LEVELS] SHARPNESS = [4, 2, 1]


cdef class Guesses(Source):
    def __cinit__(self, int kind):
        if kind not in (DRAFT_MODEL, MTP):
            raise ValueError(f"Source {kind} is not a model.")
        self.kind = kind
        self.clear()

    cdef void clear(self) noexcept nogil:
        self._size, self._nodes[0].listed = 1, 0

    cdef int add(self, list path, list tokens, list logits) except -1:
        """Records the `logits` of `tokens` after `path`, highest first. It does nothing if the trie is full."""
        if len(tokens) != len(logits) or not all([isfinite(logit) and logit <= logits[0] for logit in logits]):
            raise ValueError("Each token needs a finite logit, and the highest comes first.")
        cdef Cursor cursor = self.root(), child
        cdef int i
        for token in path:
            child = self.follow(cursor, token)
            if child.state == OFF_TRIE:
                if self._size == GUESS_NODES:
                    return 0
                child.state = self._size
                self._nodes[child.state].parent, self._nodes[child.state].token = cursor.state, token
                self._nodes[child.state].listed = 0
                self._size += 1
            cursor = child
        cdef GuessNode* node = &self._nodes[cursor.state]
        node.listed = 0
        for i in range(min(len(tokens), <int>LISTED)):
            node.tokens[i], node.logits[i] = tokens[i], logits[i] - logits[0]
            node.listed += 1
        return 0

    cdef Cursor seek(self, const int32_t* context, Py_ssize_t size) noexcept nogil:
        return self.root()

    cdef Cursor follow(self, Cursor cursor, int32_t token) noexcept nogil:
        cdef int node
        for node in range(1, self._size):
            if self._nodes[node].parent == cursor.state and self._nodes[node].token == token:
                return Cursor(node, 0)
        return Cursor(OFF_TRIE, 0)

    cdef int levels(self, Cursor cursor, Level* found) noexcept nogil:
        if cursor.state == OFF_TRIE or not self._nodes[cursor.state].listed:
            return 0
        cdef const GuessNode* node = &self._nodes[cursor.state]
        cdef float weights[LISTED]
        cdef float total
        cdef Level* level
        cdef int number, i
        for number in range(LEVELS):
            level, total = &found[number], 0
            for i in range(node.listed):
                weights[i] = expf(SHARPNESS[number] * node.logits[i])
                total += weights[i]
            level.length, level.total, level.listed = LEVELS - 1 - number, UNIT, 0
            level.distinct = <int32_t>(0.5 + total)
            for i in range(node.listed):
                level.tokens[i], level.counts[i] = node.tokens[i], <int64_t>(UNIT * weights[i] / total)
                level.listed += level.counts[i] > 0
        return LEVELS
