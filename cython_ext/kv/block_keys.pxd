from cpython cimport array
from libc.stdint cimport uint32_t, uint64_t


# The state of hashing a prompt. FNV-1a reads its input once, from left to right, so a block can be left half hashed and
# its tokens need not be kept.
cdef struct Chain:
    uint64_t state  # The last key if `filled` is 0, otherwise the hash of the open block so far.
    uint32_t filled  # Tokens in the open block.


cdef bytes utf8(str text)
cdef void advance(
    Chain* chain, const uint32_t* tokens, size_t count, uint32_t block_size, bytes salt, uint64_t* keys
) noexcept
cpdef uint64_t root_key(str name, str seed=*) except? 0
cpdef array.array block_keys(token_ids, uint64_t root, uint32_t block_size, str cache_salt=*)
