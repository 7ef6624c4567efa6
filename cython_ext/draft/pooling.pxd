from libc.stdint cimport int32_t

from draftmesh.cython_ext.draft.guesses cimport BEST, MODELS, Place

cdef enum:
    TEXT_CHOICES = 16  # The most tokens from the text sources that are pooled at one node.
    CHOICES = TEXT_CHOICES + MODELS * BEST
    COMBINATIONS = 4   # The subsets of the models.
    TEXT_FEATURES = 7
    MODEL_FEATURES = 6
    POOL_FEATURES = TEXT_FEATURES + MODELS * MODEL_FEATURES

cdef struct Choices:  # The tokens that may follow one node.
    int size
    int from_text      # How many of the first tokens the text sources list.
    int32_t tokens[CHOICES]
    int32_t kinds[CHOICES]
    float text[CHOICES]     # The text sources' probability.
    float noise[CHOICES]
    float chances[CHOICES + 1]  # The pooled probability. The entry after the last token is for all other tokens.
    float features[CHOICES + 1][POOL_FEATURES]

cdef struct Usefulness:  # Decayed sums over the accepted nodes at which a model ran.
    float gained  # The tokens that its guesses added.
    float doubt   # The chance that the best guess without them was wrong.

cdef struct Pool:  # What a scope has learned about its greedy requests, or about its sampled ones.
    float weights[COMBINATIONS][POOL_FEATURES]
    Usefulness usefulness[MODELS][2]  # By whether the other model has run at the node.


cdef void reset_pool(Pool* pool, bint sampled) noexcept
cdef int list_guesses(Choices* choices, const Place* place) noexcept nogil
cdef void describe(Choices* choices, const Place* place, int models, const int32_t* kinds) noexcept nogil
cdef void combine(const Pool* pool, Choices* choices, int models) noexcept nogil
cdef void train_pool(Pool* pool, Choices* choices, int models, bint sampled, int32_t token) noexcept nogil
cdef float usefulness(const Pool* pool, int model, int asked) noexcept nogil
cdef void forget_usefulness(Pool* pool) noexcept nogil
