cimport cython
from libc.stdint cimport int32_t

cdef enum:
    MODELS = 2       # A draft model or an MTP head, and a trained head.
    BEST = 8         # How many of its likeliest tokens a model lists.
    LOOKED_UP = 12   # The most tokens of other sources that a model scores as well.
    PLACES = 128     # The most nodes at which models run for one request in one step.
    NO_PLACE = -1

cdef struct Row:  # A model's logits at one node. `ids` has each logit's token, or is NULL if that is its index.
    const float* logits
    const int32_t* ids
    int32_t size

cdef struct Guess:  # What one model expects at one node, given the sampler's noise.
    int32_t listed  # How many of the first `tokens` are the model's likeliest, best first.
    int32_t size
    int32_t tokens[BEST + LOOKED_UP]
    float logprobs[BEST + LOOKED_UP]  # NaN for a token outside the model's vocabulary.

cdef struct Place:
    int32_t parent
    int32_t token
    int32_t asked  # A bit for each model that has run here.
    Guess guesses[MODELS]


cdef class Ranker:
    cdef float noise_scale  # 0 for a greedy request.

    cdef void add_noise(self, int position, const int32_t* tokens, int count, float* noise) noexcept nogil
    cdef void rank(self, Row row, int position, const int32_t* wanted, int count, Guess* guess) noexcept nogil


@cython.final
cdef class Guesses:
    cdef Place places[PLACES]
    cdef int size
    cdef int32_t kinds[MODELS]  # The source that gets the credit for each model's guesses.

    cdef void clear(self) noexcept nogil
    cdef int child(self, int place, int32_t token) noexcept nogil
    cdef int add_child(self, int place, int32_t token) noexcept nogil


cdef int model_of(int kind) except -1
