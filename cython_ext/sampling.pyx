# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
# distutils: extra_compile_args = -O3 -ffp-contract=off
"""Choosing one token from a row of logits: the filters' cut-off, and a seeded Gumbel draw."""

from libc.math cimport INFINITY, log, log1p, sqrt
from libc.stdint cimport int64_t, uint32_t, uint64_t

cdef enum:
    LANES = 16  # Independent partial sums, which the compiler turns into vector instructions.
    BOUND_BITS = 10


cdef inline uint64_t _mix64(uint64_t x) noexcept nogil:
    x += 0x9E3779B97F4A7C15ULL
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9ULL
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBULL
    return x ^ (x >> 31)


cdef inline uint32_t _mix32(uint32_t x) noexcept nogil:
    x = (x ^ (x >> 16)) * 0x7FEB352DU
    x = (x ^ (x >> 15)) * 0x846CA68BU
    return x ^ (x >> 16)


cdef inline uint32_t _random_bits(uint64_t key, uint32_t token) noexcept nogil:
    return _mix32(_mix32(token ^ <uint32_t>key) + <uint32_t>(key >> 32))


cdef inline double _gumbel(uint32_t bits) noexcept nogil:
    """Falls as `bits` rises, so that the large values, which decide draws, are the finely spaced ones."""
    return -log(-log1p(-(bits + 0.5) / 4294967296.0))


# The most noise that a token can get, by its leading random bits. It rules out most tokens without a logarithm.
cdef double _MOST_NOISE[1 << BOUND_BITS]
for _leading in range(1 << BOUND_BITS):
    _MOST_NOISE[_leading] = _gumbel(<uint32_t>_leading << (32 - BOUND_BITS))


def noise_key(int64_t seed, uint32_t sample_index, uint32_t position):
    return _mix64(_mix64(<uint64_t>seed) ^ (<uint64_t>sample_index << 32 | position))


def noise(uint64_t key, uint32_t token):
    return _gumbel(_random_bits(key, token))


def finite_deviation(const float[::1] logits not None, float largest):
    cdef double sums[LANES]
    cdef double squares[LANES]
    cdef double value, total = 0, total_squares = 0
    cdef Py_ssize_t size = logits.shape[0], masked = 0, block, lane, token
    cdef bint finite
    with nogil:
        for lane in range(LANES):
            sums[lane] = squares[lane] = 0
        for block in range((size + LANES - 1) // LANES):
            for lane in range(min(<Py_ssize_t>LANES, size - block * LANES)):
                token = block * LANES + lane
                finite = logits[token] > -INFINITY
                value = <double>logits[token] - largest if finite else 0
                masked += not finite
                sums[lane] += value
                squares[lane] += value * value
        for lane in range(LANES):
            total += sums[lane]
            total_squares += squares[lane]
        total /= size - masked
    return sqrt(max(0.0, total_squares / (size - masked) - total * total))


def draw(const float[::1] logits not None, uint32_t likeliest, double cutoff, double temperature, uint64_t key):
    cdef double largest = logits[likeliest], inverse = 1 / temperature, score
    cdef double best = _gumbel(_random_bits(key, likeliest))
    cdef uint32_t token, bits, winner = likeliest
    with nogil:
        for token in range(logits.shape[0]):
            bits = _random_bits(key, token)
            score = (logits[token] - largest) * inverse
            if score + _MOST_NOISE[bits >> (32 - BOUND_BITS)] > best and logits[token] >= cutoff:
                score += _gumbel(bits)
                if score > best:
                    best = score
                    winner = token
    return winner
