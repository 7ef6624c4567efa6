# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
# distutils: extra_compile_args = -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-wrapv
"""Ranks a drafter's candidates as the request's sampler will: with its filters, and its noise for their position."""

cimport cython
from libc.float cimport FLT_MAX
from libc.math cimport NAN, expf, isfinite, log, logf
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t

from draftmesh.cython_ext.draft.guesses cimport BEST, Guess, Ranker, Row


cdef extern from "ranking.h" nogil:
    ctypedef struct dm_row:
        const float *logits
        int32_t size
        float largest

    ctypedef struct dm_best:
        float scores[8]
        int32_t columns[8]

    uint64_t dm_noise_key(int64_t seed, uint32_t sample_index, uint32_t position)
    double dm_noise(uint64_t key, uint32_t token)
    double dm_finite_deviation(dm_row row)
    void dm_largest(dm_row row, dm_best *best)
    float dm_sum_from(dm_row row, float cutoff, float inverse, int32_t *count)
    void dm_largest_with_noise(
        dm_row row, const int32_t *ids, float cutoff, float temperature, uint64_t key, float least, dm_best *best
    )
    int32_t dm_column_of(const int32_t *ids, int32_t size, int32_t wanted)

cdef enum:
    BISECTIONS = 7

cdef float TAIL = 6  # The edge of top-k or top-p is sought this far below the listed logits.


@cython.final
cdef class SamplerRanker(Ranker):
    """A token's score is its logit plus temperature times its noise, which the sampler maximizes too.

    A model errs in its logits, so scores stay in that unit as the temperature falls, and greedy is their limit.
    """

    cdef int64_t _seed, _top_k
    cdef uint32_t _sample_index
    cdef float _temperature, _top_p, _min_p, _top_n_sigma

    def __cinit__(
        self, *, double temperature=0, int64_t seed=0, uint32_t sample_index=0, top_k=0, double top_p=1,
        double min_p=0, double top_n_sigma=0,
    ):
        self._seed, self._sample_index, self._temperature = seed, sample_index, min(temperature, 1e6)
        self._top_k, self._top_p, self._min_p, self._top_n_sigma = min(top_k, 2**62), top_p, min_p, top_n_sigma
        self.noise_scale = min(temperature, 1)

    cdef void add_noise(self, int position, const int32_t* tokens, int count, float* noise) noexcept nogil:
        cdef uint64_t key = dm_noise_key(self._seed, self._sample_index, position)
        cdef int i
        for i in range(count):
            noise[i] += self.noise_scale * dm_noise(key, tokens[i])

    cdef void rank(self, Row row, int position, const int32_t* wanted, int count, Guess* guess) noexcept nogil:
        cdef uint64_t key = dm_noise_key(self._seed, self._sample_index, position)
        cdef dm_row logits = dm_row(row.logits, row.size, 0)
        cdef float inverse = 1 / max(self._temperature, 1), cutoff = -FLT_MAX, least = FLT_MAX, total, listed = 0
        cdef int32_t column, kept
        cdef dm_best best
        cdef int i
        guess.listed = guess.size = 0
        dm_largest(logits, &best)
        logits.largest = best.scores[0]
        if not isfinite(logits.largest):
            return
        if self._temperature:
            cutoff = self._cutoff(logits, &best)
            for i in range(BEST):
                if best.scores[i] < cutoff:
                    least = -FLT_MAX
                    break
                least = min(least, self._score(row, best.columns[i], key, cutoff))
            dm_largest_with_noise(logits, row.ids, cutoff, self._temperature, key, least, &best)

        # The unlisted tokens count without their noise, which was too small to list them.
        total = dm_sum_from(logits, cutoff, inverse, &kept)
        for i in range(BEST):
            column = best.columns[i]
            if column >= 0:
                guess.tokens[i], guess.listed = row.ids[column] if row.ids else column, i + 1
                total -= expf((row.logits[column] - logits.largest) * inverse)
                listed += expf((best.scores[i] - logits.largest) * inverse)
        total = logf(max(total, 0) + listed)
        for i in range(guess.listed):
            guess.logprobs[i] = min(0, (best.scores[i] - logits.largest) * inverse - total)
        guess.size = guess.listed
        for i in range(count):
            if dm_column_of(guess.tokens, guess.size, wanted[i]) >= 0:
                continue
            column = dm_column_of(row.ids, row.size, wanted[i])
            guess.tokens[guess.size] = wanted[i]
            guess.logprobs[guess.size] = NAN if column < 0 else min(
                0, (self._score(row, column, key, cutoff) - logits.largest) * inverse - total
            )
            guess.size += 1

    cdef float _score(self, Row row, int32_t column, uint64_t key, float cutoff) noexcept nogil:
        """Noise cannot help a token that the filters remove."""
        cdef float noise = dm_noise(key, row.ids[column] if row.ids else column) if self._temperature else 0
        return row.logits[column] + self._temperature * (noise if row.logits[column] >= cutoff else min(noise, 0) - 2)

    cdef float _cutoff(self, dm_row row, const dm_best* best) noexcept nogil:
        """Returns about the least logit that passes the sampler's filters."""
        cdef float cutoff = -FLT_MAX, inverse = 1 / self._temperature, enough, mass = 0
        cdef int32_t kept
        cdef int i
        if self._top_n_sigma > 0:
            cutoff = max(cutoff, row.largest - self._top_n_sigma * <float>dm_finite_deviation(row))
        if 0 < self._top_k <= BEST:
            cutoff = max(cutoff, best.scores[self._top_k - 1])
        elif BEST < self._top_k < row.size:
            cutoff = max(cutoff, self._edge(row, best, self._top_k, FLT_MAX))
        if self._top_p < 1:
            enough = self._top_p * dm_sum_from(row, cutoff, inverse, &kept)
            for i in range(BEST):
                mass += expf((best.scores[i] - row.largest) * inverse)
                if mass >= enough:
                    cutoff = max(cutoff, best.scores[i])
                    break
            else:
                cutoff = max(cutoff, self._edge(row, best, row.size, enough))
        return max(cutoff, row.largest + self._temperature * <float>log(self._min_p))

    cdef float _edge(self, dm_row row, const dm_best* best, int64_t tokens, float mass) noexcept nogil:
        """Returns about the logit, below the listed ones, down to which there are `tokens` tokens or this `mass`."""
        cdef float above = max(best.scores[BEST - 1], -FLT_MAX), below = above - TAIL, middle
        cdef int32_t kept
        for _ in range(BISECTIONS):
            middle = above / 2 + below / 2
            if dm_sum_from(row, middle, 1 / self._temperature, &kept) >= mass or kept >= tokens:
                below = middle
            else:
                above = middle
        return below
