# cython: language_level=3, boundscheck=False, wraparound=False
# distutils: extra_compile_args = -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno -fno-wrapv
"""Rounding a proposer's weights to Q4_0."""

from libc.stdint cimport uint8_t


cdef extern from "rounding.h" nogil:
    enum:
        DM_BLOCK

    void dm_round_blocks(const float *values, size_t count, float *scales, uint8_t *codes)


def round_blocks(const float[:, ::1] values not None, float[::1] scales not None, uint8_t[:, ::1] codes not None):
    cdef Py_ssize_t count = values.shape[0]
    if (values.shape[1], scales.shape[0], codes.shape[0], codes.shape[1]) != (DM_BLOCK, count, count, DM_BLOCK // 2):
        raise ValueError("Each block of 32 values needs a scale and 16 bytes.")
    with nogil:
        dm_round_blocks(&values[0, 0], count, &scales[0], &codes[0, 0])
