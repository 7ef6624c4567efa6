# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Block keys equal to llm-d's: FNV-1a 64 over the canonical CBOR of [parent, tokens, extra], which is never built."""

from cpython cimport array
from libc.stdint cimport uint8_t, uint32_t, uint64_t

import array

from draftmesh.errors import DraftmeshError

cdef uint64_t BASIS = 0xcbf29ce484222325ULL

cdef enum:  # CBOR's first bytes
    UNSIGNED = 0x00
    TEXT = 0x60
    ARRAY = 0x80
    NIL = 0xf6


cdef inline uint64_t feed(uint64_t state, uint8_t byte) noexcept:
    return (state ^ byte) * 0x100000001b3ULL


cdef inline uint64_t feed_all(uint64_t state, bytes data) noexcept:
    cdef uint8_t byte
    for byte in data:
        state = feed(state, byte)
    return state


cdef inline uint64_t feed_16(uint64_t state, uint64_t value) noexcept:
    return feed(feed(state, <uint8_t>(value >> 8)), <uint8_t>value)


cdef inline uint64_t feed_32(uint64_t state, uint64_t value) noexcept:
    return feed_16(feed_16(state, value >> 16), value)


cdef inline uint64_t feed_head(uint64_t state, uint8_t kind, uint64_t value) noexcept:
    """Hashes a CBOR head in its shortest form: an unsigned integer, or the length of a text or an array."""
    if value < 24:
        return feed(state, kind | <uint8_t>value)
    if value >> 8 == 0:
        return feed(feed(state, kind | 24), <uint8_t>value)
    if value >> 16 == 0:
        return feed_16(feed(state, kind | 25), value)
    if value >> 32 == 0:
        return feed_32(feed(state, kind | 26), value)
    return feed_32(feed_32(feed(state, kind | 27), value >> 32), value)


cdef inline uint64_t feed_text(uint64_t state, bytes text) noexcept:
    return feed_all(feed_head(state, TEXT, len(text)), text)


cdef inline uint64_t feed_parent(uint64_t parent) noexcept:
    return feed_head(feed(BASIS, ARRAY | 3), UNSIGNED, parent)


cdef bytes utf8(str text):
    return text.encode("utf-8", "surrogatepass")


cdef void advance(
    Chain* chain, const uint32_t* tokens, size_t count, uint32_t block_size, bytes salt, uint64_t* keys
) noexcept:
    """Hashes more tokens into `chain`, and writes the keys of completed blocks unless `keys` is NULL.

    `salt` is hashed into the first block that is completed.
    """
    cdef uint64_t state = chain.state
    cdef uint32_t filled = chain.filled
    cdef bint salted = bool(salt)
    cdef size_t i
    for i in range(count):
        if filled == 0:
            state = feed_head(feed_parent(state), ARRAY, block_size)
        state = feed_head(state, UNSIGNED, tokens[i])
        filled += 1
        if filled == block_size:
            # These bytes are the CBOR of [{"Hash": …}], up to the salt.
            state = feed_text(feed_all(state, b"\x81\xa1\x64Hash"), salt) if salted else feed(state, NIL)
            filled, salted = 0, False
            if keys != NULL:
                keys[0] = state
                keys += 1
    chain.state, chain.filled = state, filled


cpdef uint64_t root_key(str name, str seed="") except? 0:
    return feed_text(feed(feed_parent(feed_all(BASIS, utf8(seed))), NIL), utf8(name))


cdef array.array token_array(token_ids):
    """A faster `array.array("I", token_ids)`. For a list of integers, that takes longer than hashing them."""
    cdef array.array tokens
    cdef Py_ssize_t i
    if type(token_ids) is list:
        tokens = array.clone(array.array("I"), len(token_ids), False)
        for i, token in enumerate(<list>token_ids):
            if type(token) is not int:
                break
            tokens.data.as_uints[i] = token
        else:
            return tokens
    return array.array("I", token_ids)


cpdef array.array block_keys(token_ids, uint64_t root, uint32_t block_size, str cache_salt=None):
    cdef array.array tokens, keys
    cdef Chain chain = Chain(root, 0)
    if block_size == 0:
        raise DraftmeshError("The block size must be at least 1.")
    try:
        tokens = token_array(token_ids)
    except (OverflowError, TypeError):
        raise DraftmeshError("Token ids must be integers from 0 to 4294967295.", param="token_ids") from None
    keys = array.clone(array.array("Q"), len(tokens) // block_size, False)
    salt = utf8(cache_salt or "")
    advance(&chain, tokens.data.as_uints, len(tokens), block_size, salt, <uint64_t*>keys.data.as_voidptr)
    return keys
