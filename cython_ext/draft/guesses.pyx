# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""The next tokens that models expect, at the nodes where they ran in the current step."""

cimport cython

from draftmesh.cython_ext.draft.sources.base cimport DRAFT_MODEL, HEAD, MTP


cdef int model_of(int kind) except -1:
    """A worker never has both a draft model and an MTP head, so those two share a number."""
    if kind not in (DRAFT_MODEL, MTP, HEAD):
        raise ValueError(f"Source {kind} is not a model.")
    return kind == HEAD


cdef class Ranker:
    """What the drafter knows of a request's sampler. This base class knows nothing, and reads no logits."""

    cdef void add_noise(self, int position, const int32_t* tokens, int count, float* noise) noexcept nogil:
        """Adds the sampler's noise for each of `tokens` at this position of the output, times `noise_scale`."""

    cdef void rank(self, Row row, int position, const int32_t* wanted, int count, Guess* guess) noexcept nogil:
        """Lists the tokens that the sampler would most likely take from `row`, and then scores those `wanted`."""
        guess.listed = guess.size = 0


@cython.final
cdef class Guesses:
    """A trie of paths from the end of the request's text, which is place 0."""

    def __cinit__(self):
        self.clear()

    cdef void clear(self) noexcept nogil:
        self.size, self.places[0].asked = 1, 0

    cdef int child(self, int place, int32_t token) noexcept nogil:
        cdef int child
        if place != NO_PLACE:
            for child in range(place + 1, self.size):
                if self.places[child].parent == place and self.places[child].token == token:
                    return child
        return NO_PLACE

    cdef int add_child(self, int place, int32_t token) noexcept nogil:
        """Finds or makes a child. Returns NO_PLACE if the trie is full."""
        cdef int child = self.child(place, token)
        if child == NO_PLACE and place != NO_PLACE and self.size < PLACES:
            child = self.size
            self.places[child].parent, self.places[child].token, self.places[child].asked = place, token, 0
            self.size += 1
        return child
