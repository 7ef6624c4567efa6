# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# distutils: extra_compile_args = -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-wrapv
"""Choosing one token from a row of logits without sorting it, and the row's logprobs."""

from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.float cimport FLT_MAX
from libc.math cimport INFINITY, log, nextafterf
from libc.stdint cimport INT32_MAX, int32_t, int64_t, uint32_t, uint64_t

from array import array


cdef extern from "loops.h" nogil:
    ctypedef struct dm_row:
        const float *logits
        int32_t size
        float largest

    ctypedef struct dm_head:
        float logit
        int32_t id

    double dm_finite_deviation(dm_row row)
    double dm_weigh(dm_row row, dm_head head, float inverse, float *weights)
    double dm_mass(dm_row row, dm_head head, const float *weights)
    uint64_t dm_noise_key(int64_t seed, uint32_t sample_index, uint32_t position)
    double dm_noise(uint64_t key, uint32_t token)
    int32_t dm_sample(dm_row row, dm_head head, int32_t likeliest, double inverse, uint64_t key)
    void dm_likeliest(dm_row row, int32_t *ids, int32_t count)


cdef inline dm_row _row(const float[::1] logits, float largest) noexcept:
    return dm_row(&logits[0], <int32_t>logits.shape[0], largest)


cdef inline dm_head _from(double cutoff) noexcept nogil:
    """Returns the head that holds the finite logits of at least `cutoff`."""
    cdef float least = <float>max(cutoff, -FLT_MAX)
    return dm_head(least if least >= cutoff else nextafterf(least, INFINITY), INT32_MAX)


cdef float *_scratch(int32_t size) except NULL:
    cdef float *floats = <float *>PyMem_Malloc(size * sizeof(float))
    if not floats:
        raise MemoryError
    return floats


def noise_key(int64_t seed, uint32_t sample_index, uint32_t position):
    return dm_noise_key(seed, sample_index, position)


def noise(uint64_t key, uint32_t token):
    return dm_noise(key, token)


def finite_deviation(const float[::1] logits not None, float largest):
    return dm_finite_deviation(_row(logits, largest))


def sample_token(
    const float[::1] logits not None, int32_t likeliest, double cutoff, double temperature, double top_p, double min_p,
    uint64_t key
):
    cdef dm_row row = _row(logits, logits[likeliest])
    cdef dm_head head = _from(max(cutoff, row.largest + temperature * log(min_p)))
    cdef double inverse = 1 / temperature, enough
    cdef int32_t winner = dm_sample(row, head, likeliest, inverse, key)
    if top_p >= 1 or winner == likeliest:
        return winner
    # The winner of a set also wins every subset that holds it, so the edge of top-p never has to be found. The winner
    # is kept if the likelier tokens have less than top_p of the mass. Otherwise only those tokens are sampled again.
    # That takes about 1 - ln(top_p) rounds on average.
    cdef float *weights = _scratch(row.size)
    enough = top_p * dm_weigh(row, _from(cutoff), <float>inverse, weights)
    while winner != likeliest:
        head = dm_head(logits[winner], winner)
        if dm_mass(row, head, weights) < enough:
            break
        winner = dm_sample(row, head, likeliest, inverse, key)
    PyMem_Free(weights)
    return winner


def log_normaliser(const float[::1] logits not None, float largest):
    cdef dm_row row = _row(logits, largest)
    cdef float *weights = _scratch(row.size)
    cdef double total = dm_weigh(row, _from(-INFINITY), 1, weights)
    PyMem_Free(weights)
    return largest + log(total)


def likeliest_tokens(const float[::1] logits not None, Py_ssize_t count):
    ids = array("i", [0]) * min(count, logits.shape[0])
    cdef int32_t[::1] view = ids
    if ids:
        dm_likeliest(_row(logits, 0), &view[0], <int32_t>view.shape[0])
    return ids.tolist()
