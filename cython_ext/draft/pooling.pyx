# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Pools the text sources' probabilities with those of models and with the sampler's noise, in a log-linear model.

A mixture can only average its sources. A product also makes a token on which they agree likelier than any of them says,
and lets a model veto a match in the text. See docs/internals/drafting.md.
"""

from libc.math cimport INFINITY, expf, isnan, logf, sqrtf
from libc.string cimport memset

from draftmesh.cython_ext.draft.guesses cimport Guess
from draftmesh.cython_ext.draft.sources.base cimport PREDICTED

cdef enum:  # The features from the text. REST marks the one choice that stands for all unlisted tokens.
    TEXT_LOG
    TEXT_SURE
    IN_TEXT
    NOISE
    NOISE_IN_TEXT
    REST
    REST_TEXT_LOG

cdef enum:  # The features from each model.
    MODEL_LOG
    MODEL_SURE
    MODEL_FIRST
    MODEL_UNKNOWN
    AGREEMENT
    REST_MODEL_LOG

cdef float SMALL = 0.002         # It is added to a probability before its logarithm is taken.
cdef float LEAST_LOGPROB = -10
cdef float UNKNOWN_LOGPROB = -6  # For a token outside a model's vocabulary.
cdef float[TEXT_FEATURES] TEXT_RATES = [0.001, 0.003, 0.005, 0.001, 0.005, 0.005, 0.001]
cdef float[MODEL_FEATURES] MODEL_RATES = [0.001, 0.003, 0.01, 0.02, 0.02, 0.001]

cdef float ROW_PRICE = 0.15  # A model's usefulness is measured as if a verified node cost this many tokens.
cdef float WORST_LOSS = 0.2  # No miss counts for more, or two unlucky ones would silence a good model.
cdef float PRIOR_DOUBT = 5
cdef float[MODELS][2] PRIOR_USEFULNESS = [[0.5, 0.35], [0.25, 0.03]]
cdef float DECAY = 0.995     # At each step. So a model that was given up is tried again now and then.

# The weights that a scope starts with, by (sampled, a bit for each model that has run). They are maximum-likelihood
# fits to SmolLM2-1.7B's answers at temperatures 0 and 1, with SmolLM2-135M as the draft model and a trained head.
UNUSED = [0] * MODEL_FEATURES
INITIAL_WEIGHTS = {
    (False, 1): ([0.18, 0.41, -0.24, 0, 0, -1.06, 0.22], [1.02, -0.04, 0.09, 2.83, -1.32, 0.91], UNUSED),
    (False, 2): ([0.73, 1.42, -1.45, 0, 0, -2.99, 0.56], UNUSED, [0.5, 0.68, 0.35, 0.81, -3.63, 0.63]),
    (False, 3): (
        [0.2, 0.99, -0.66, 0, 0, -1.72, 0.56], [0.84, 0.13, 0.14, 2.31, -1.29, 0.93],
        [0.28, 0.26, 0.12, 1.13, -1.33, 0.64],
    ),
    (True, 0): ([0.76, 0.11, -0.58, 0.35, -0.29, 0.58, 0.36], UNUSED, UNUSED),
    (True, 1): ([0.18, 0.61, -0.41, -0.15, -0.2, -0.59, 0.06], [1.05, -0.21, 0.06, 2.77, -0.89, 1.1], UNUSED),
    (True, 2): ([0.72, 1.53, -1.77, -0.19, 0.35, -2.42, 0.6], UNUSED, [0.47, 0.3, 0.48, 0.27, -2.69, 0.58]),
    (True, 3): (
        [0.18, 1.28, -0.6, -0.2, -0.37, -0.86, 0.42], [0.94, -0.12, 0.08, 2.38, -0.74, 0.93],
        [0.19, -0.05, 0.49, 0.56, -1.08, 0.37],
    ),
}


cdef void reset_pool(Pool* pool, bint sampled) noexcept:
    memset(pool, 0, sizeof(Pool))
    for (is_sampled, models), (text, first, second) in INITIAL_WEIGHTS.items():
        if is_sampled == sampled:
            pool.weights[<int>models] = [*text, *first, *second]


cdef inline int index_of(const int32_t* tokens, int size, int32_t token) noexcept nogil:
    """Returns `size` if the token is missing."""
    cdef int i = 0
    while i < size and tokens[i] != token:
        i += 1
    return i


cdef int list_guesses(Choices* choices, const Place* place) noexcept nogil:
    """Appends the models' likeliest tokens to those of the text. Returns a bit for each model that lists any."""
    cdef int models = 0, model, i
    cdef const Guess* guess
    for model in range(MODELS):
        guess = &place.guesses[model]
        if not (place.asked >> model & 1 and guess.listed):
            continue
        models |= 1 << model
        for i in range(guess.listed):
            if index_of(choices.tokens, choices.size, guess.tokens[i]) == choices.size:
                choices.tokens[choices.size] = guess.tokens[i]
                choices.text[choices.size] = choices.kinds[choices.size] = 0
                choices.size += 1
    return models


cdef void describe(Choices* choices, const Place* place, int models, const int32_t* kinds) noexcept nogil:
    """Computes the features, and credits each token to a model if that gives it more probability than the text."""
    cdef float most[CHOICES]
    cdef float rest = 1, text, logprob, chance
    cdef float* features
    cdef const Guess* guess
    cdef int model, i, found
    memset(choices.features, 0, (choices.size + 1) * sizeof(choices.features[0]))
    for i in range(choices.size):
        features = choices.features[i]
        text = most[i] = choices.text[i]
        features[<int>TEXT_LOG] = logf(text + SMALL)
        features[<int>TEXT_SURE] = -logf(1 - text + SMALL)
        features[<int>IN_TEXT] = text > 0
        features[<int>NOISE] = choices.noise[i]
        features[<int>NOISE_IN_TEXT] = choices.noise[i] * text
        rest -= text
    choices.features[choices.size][<int>REST] = 1
    choices.features[choices.size][<int>REST_TEXT_LOG] = logf(max(rest, 0) + SMALL)

    for model in range(MODELS):
        if not models >> model & 1:
            continue
        guess = &place.guesses[model]
        rest = 1
        for i in range(choices.size):
            features = choices.features[i] + <int>TEXT_FEATURES + model * MODEL_FEATURES
            found = index_of(guess.tokens, guess.size, choices.tokens[i])
            # A token that the model was not asked about is less likely than the last one that it lists.
            logprob = guess.logprobs[found] if found < guess.size else guess.logprobs[guess.listed - 1] - 1
            if isnan(logprob):
                logprob, features[<int>MODEL_UNKNOWN] = UNKNOWN_LOGPROB, 1
            chance = expf(logprob)
            features[<int>MODEL_LOG] = max(logprob, LEAST_LOGPROB)
            features[<int>MODEL_SURE] = -logf(1 - chance + SMALL)
            features[<int>MODEL_FIRST] = found == 0
            features[<int>AGREEMENT] = sqrtf(chance * choices.text[i])
            if found < guess.listed:
                rest -= chance
            if chance > most[i] and found < guess.size and not features[<int>MODEL_UNKNOWN]:
                most[i], choices.kinds[i] = chance, kinds[model] | choices.kinds[i] & PREDICTED
        features = choices.features[choices.size] + <int>TEXT_FEATURES + model * MODEL_FEATURES
        features[<int>REST_MODEL_LOG] = logf(max(rest, 0) + SMALL)


cdef void combine(const Pool* pool, Choices* choices, int models) noexcept nogil:
    """Fills in `chances`. The weights for a subset of the models are 0 for the features of the others."""
    cdef float largest = -INFINITY, total = 0, score
    cdef int i, k
    for i in range(choices.size + 1):
        score = 0
        for k in range(POOL_FEATURES):
            score += pool.weights[models][k] * choices.features[i][k]
        choices.chances[i], largest = score, max(largest, score)
    for i in range(choices.size + 1):
        choices.chances[i] = expf(choices.chances[i] - largest)
        total += choices.chances[i]
    for i in range(choices.size + 1):
        choices.chances[i] /= total


cdef void step_toward(float* weights, const Choices* choices, int models, int right) noexcept nogil:
    """Takes one step of gradient ascent on the log-probability of choice number `right`."""
    cdef float gradient
    cdef int i, k
    for k in range(POOL_FEATURES):
        if k >= TEXT_FEATURES and not models >> (k - TEXT_FEATURES) // MODEL_FEATURES & 1:
            continue
        gradient = choices.features[right][k]
        for i in range(choices.size + 1):
            gradient -= choices.chances[i] * choices.features[i][k]
        weights[k] += gradient * (
            TEXT_RATES[k] if k < TEXT_FEATURES else MODEL_RATES[(k - TEXT_FEATURES) % MODEL_FEATURES]
        )


cdef void train_pool(Pool* pool, Choices* choices, int models, bint sampled, int32_t token) noexcept nogil:
    """Learns from the `token` that came next: the weights for `models`, and what each of them added to the others."""
    cdef float earned[COMBINATIONS]
    cdef float best[COMBINATIONS]
    cdef int right = index_of(choices.tokens, choices.size, token), subset, model, others, i
    cdef const float* chances
    cdef Usefulness* sums
    for subset in range(models + 1):
        if subset & ~models:
            continue
        chances = choices.text
        if subset or sampled:
            combine(pool, choices, subset)
            chances = choices.chances
        earned[subset] = best[subset] = 0
        for i in range(choices.size if subset else choices.from_text):
            best[subset] = max(best[subset], chances[i])
            if chances[i] > ROW_PRICE:
                earned[subset] += (i == right) - ROW_PRICE
    step_toward(pool.weights[models], choices, models, right)
    for model in range(MODELS):
        for others in range(COMBINATIONS):
            if models >> model & 1 and not others & ~models and not others >> model & 1:
                sums = &pool.usefulness[model][others != 0]
                sums.gained += max(earned[others | 1 << model] - earned[others], -WORST_LOSS) / (1 - ROW_PRICE) ** 2
                sums.doubt += 1 - best[others]


cdef float usefulness(const Pool* pool, int model, int asked) noexcept nogil:
    """The tokens that `model` adds at a node where the best guess so far is sure to be wrong, and rows are free."""
    cdef Usefulness sums = pool.usefulness[model][asked != 0]
    return max(0, sums.gained + PRIOR_DOUBT * PRIOR_USEFULNESS[model][asked != 0]) / (sums.doubt + PRIOR_DOUBT)


cdef void forget_usefulness(Pool* pool) noexcept nogil:
    cdef int model, others
    for model in range(MODELS):
        for others in range(2):
            pool.usefulness[model][others].gained *= DECAY
            pool.usefulness[model][others].doubt *= DECAY
