from cpython cimport array
from libc.stdint cimport uint64_t


cdef class Stored:
    cdef readonly array.array hashes  # Typecode "Q": read them at `hashes.data.as_ulonglongs`.
    # Typecode "I", at `tokens.data.as_uints`. With `bigram`, the last token is lookahead.
    cdef readonly array.array tokens
    cdef readonly bint bigram
    cdef readonly uint64_t block_size
    cdef readonly object parent, lora_id, group_idx  # Each an int in the range of uint64_t, or None.
    cdef readonly str medium, lora_name, cache_salt, spec_kind, ownership, locality
    cdef readonly list extra_keys


cdef class Removed:
    cdef readonly array.array hashes
    cdef readonly object group_idx
    cdef readonly str medium, ownership, locality


cdef class Cleared:
    pass


cdef class Unknown:
    cdef readonly str tag


cdef class Malformed:
    cdef readonly str kind


cdef class Batch:
    cdef readonly double ts
    cdef readonly object dp_rank
    cdef readonly list events


cpdef Batch decode_batch(const unsigned char[::1] payload)
