# cython: language_level=3, boundscheck=False, wraparound=False, auto_pickle=False
"""Decodes the KV-cache events of SGLang, vLLM and our workers. docs/reference/kv-events.md defines what is accepted.

An event is read twice. The first pass notes where its fields lie and proves that all its bytes are there; the second
converts those fields. So no declared length is trusted, and a fault in one event cannot hide where the next begins.
"""

cimport cython
from cpython cimport array
from cpython.unicode cimport PyUnicode_DecodeUTF8
from libc.stdint cimport UINT32_MAX, int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy, memset, strlen

from draftmesh.cython_ext.kv.msgpack_reader cimport (
    ARRAY, BINARY, BOOLEAN, BROKEN, FLOAT32, FLOAT64, MAP, NATURAL, NEGATIVE, NIL, STRING,
    Item, Reader, big_endian, read, skip,
)

from draftmesh.errors import DraftmeshError

# Limits on `extra_keys`, the only field that becomes nested Python objects. Those take up to 90 times the size of their
# msgpack.
cdef enum:
    MAX_EXTRA_DEPTH = 8
    MAX_EXTRA_VALUES = 1048576  # In one batch.

# Up to SPEC_KIND, the fields are in the order of a BlockStored event that is encoded as an array.
cdef enum Field:
    TAG
    HASHES
    PARENT
    TOKENS
    BLOCK_SIZE
    LORA_ID
    MEDIUM
    LORA_NAME
    EXTRA_KEYS
    GROUP_IDX
    SPEC_KIND
    CACHE_SALT
    OWNERSHIP
    LOCALITY
    FIELDS

cdef const char* KEYS[<int>FIELDS]
KEYS[:] = [
    b"type", b"block_hashes", b"parent_block_hash", b"token_ids", b"block_size", b"lora_id", b"medium", b"lora_name",
    b"extra_keys", b"group_idx", b"kv_cache_spec_kind", b"cache_salt", b"ownership", b"locality",
]

cdef array.array HASH_ARRAY = array.array("Q"), TOKEN_ARRAY = array.array("I")


class BatchError(DraftmeshError):
    """A payload whose envelope is faulty, so that none of its events can be read."""

    def __init__(self, kind, message):
        super().__init__(message)
        self.kind = kind


@cython.no_gc
cdef class Stored:
    """Pages that entered a cache."""


@cython.no_gc
cdef class Removed:
    """Pages that left one tier of a cache."""


cdef class Cleared:
    """The whole cache was emptied."""


@cython.no_gc
cdef class Unknown:
    """An event of a type that this release does not know."""


cdef class Malformed:
    """Takes the place of a faulty event in its batch."""


cdef class Batch:
    """The events of one message, in order."""


cdef Malformed malformed(str kind):
    cdef Malformed event = Malformed.__new__(Malformed)
    event.kind = kind
    return event


# These instances are shared, so that a flood of one-byte events costs only a pointer each.
cdef Cleared CLEARED = Cleared()
cdef Malformed BAD_EVENT = malformed("bad_event"), MISSING_FIELD = malformed("missing_field")
cdef Malformed BAD_PAIR = malformed("bad_pair"), BAD_TOKEN = malformed("bad_token")
cdef Malformed BAD_HASH = malformed("bad_hash"), BAD_FIELD = malformed("bad_field")


class _Fault(Exception):
    """Abandons one event. Its argument is the `Malformed` to report."""


cpdef Batch decode_batch(const unsigned char[::1] payload):
    """Raises `BatchError` for a fault in the envelope. A faulty event becomes a `Malformed` among the others."""
    if payload is None:
        raise TypeError("The payload must be bytes, not None.")
    cdef Reader whole = Reader(&payload[0], &payload[0] + payload.shape[0]), reader = whole
    cdef Item envelope = read(&reader)
    if envelope.kind != ARRAY or envelope.value < 2:
        raise refusal(whole, "it is not an array of a time and a list of events")

    cdef Batch batch = Batch.__new__(Batch)
    cdef Item item = read(&reader)
    if item.kind not in (NATURAL, NEGATIVE, FLOAT32, FLOAT64):
        raise refusal(whole, "its time is not a number")
    batch.ts = number(item)

    item = read(&reader)
    if item.kind != ARRAY:
        raise refusal(whole, "its events are not an array")
    cdef EventReader events = EventReader.__new__(EventReader)
    batch.events = []
    for _ in range(item.value):
        if not events.locate(&reader):
            raise not_msgpack()
        batch.events.append(events.decode())

    if envelope.value > 2:
        item = read(&reader)
        if item.kind == NATURAL or item.kind == NEGATIVE:
            batch.dp_rank = number(item)
        elif item.kind != NIL:
            raise refusal(whole, "its rank is not an integer")
    if not skip(&reader, envelope.value - min(envelope.value, 3U)) or reader.at != reader.end:
        raise not_msgpack()
    return batch


cdef not_msgpack():
    return BatchError("bad_msgpack", "The KV-event payload is not exactly one msgpack value.")


cdef refusal(Reader whole, str cause):
    if not skip(&whole, 1) or whole.at != whole.end:
        return not_msgpack()
    return BatchError("bad_batch", f"The KV-event payload is not a batch: {cause}.")


cdef number(Item item):
    cdef uint32_t low = <uint32_t>item.value
    cdef float single
    cdef double wide
    if item.kind == NATURAL:
        return item.value
    if item.kind == NEGATIVE:
        return <int64_t>item.value
    if item.kind == FLOAT32:
        memcpy(&single, &low, sizeof(single))
        return single
    memcpy(&wide, &item.value, sizeof(wide))
    return wide


# The next three functions take an item and the reader that has just read it, since the item's bytes end at `reader.at`.

cdef inline bint spells(const Reader* reader, Item item, const char* word) noexcept:
    if item.kind != STRING or item.value == 0:
        return False
    cdef const char* start = <const char*>reader.at - item.value
    return start[0] == word[0] and item.value == strlen(word) and memcmp(start, word, item.value) == 0


cdef str text(const Reader* reader, Item item, Malformed otherwise):
    if item.kind == STRING:
        try:
            return PyUnicode_DecodeUTF8(<const char*>reader.at - item.value, item.value, NULL)
        except UnicodeDecodeError:
            pass
    raise _Fault(otherwise)


cdef inline uint64_t reduced_hash(const Reader* reader, Item item) except? 0:
    if item.kind == NATURAL or item.kind == NEGATIVE:
        return item.value
    if item.kind != BINARY or item.value == 0:
        raise _Fault(BAD_HASH)
    cdef size_t size = min(item.value, sizeof(uint64_t))
    return big_endian(reader.at - size, size)


cdef inline bint read_token(Reader* reader, unsigned int* token) noexcept:
    cdef Item item = read(reader)
    token[0] = <uint32_t>item.value
    return item.kind == NATURAL and item.value <= UINT32_MAX


cdef Malformed read_flat(Reader reader, uint64_t count, unsigned int* tokens):
    cdef uint64_t i
    for i in range(count):
        if not read_token(&reader, tokens + i):
            return BAD_TOKEN
    return None


cdef Malformed read_bigrams(Reader reader, uint64_t count, unsigned int* tokens):
    cdef Item pair
    cdef uint64_t i
    for i in range(count):
        pair = read(&reader)
        if pair.kind != ARRAY or pair.value < 2:
            return BAD_PAIR
        if i:
            skip(&reader, 1)  # A pair's first token repeats the previous pair's second.
        elif not read_token(&reader, tokens):
            return BAD_TOKEN
        if not read_token(&reader, tokens + i + 1):
            return BAD_TOKEN
        skip(&reader, pair.value - 2)
    return None


@cython.final
@cython.internal
cdef class EventReader:
    """Reads the events of one batch: `locate`, then `decode`, for each."""

    cdef const uint8_t* starts[<int>FIELDS]  # NULL for a field that the event lacks.
    cdef const uint8_t* end
    cdef bint positional
    cdef uint64_t extra_values

    cdef bint locate(self, Reader* reader) noexcept:
        """Moves past one event and records where its fields start. Returns False if the event is cut short."""
        cdef Item event = read(reader)
        cdef uint64_t slots, slot
        memset(self.starts, 0, sizeof(self.starts))
        self.end, self.positional = reader.end, event.kind == ARRAY
        if event.kind == MAP:
            return self.locate_entries(reader, event.value)
        if event.kind != ARRAY:
            return event.kind != BROKEN
        slots = min(event.value, <uint64_t>SPEC_KIND + 1)
        for slot in range(slots):
            self.starts[slot] = reader.at
            if not skip(reader, 1):
                return False
        return skip(reader, event.value - slots)

    cdef bint locate_entries(self, Reader* reader, uint64_t entries) noexcept:
        cdef Reader key_reader
        cdef Item key
        cdef int field
        for _ in range(entries):
            key_reader = reader[0]
            key = read(&key_reader)
            if not skip(reader, 1):
                return False
            for field in range(<int>FIELDS):
                if spells(&key_reader, key, KEYS[field]):
                    self.starts[field] = reader.at
                    break
            if not skip(reader, 1):
                return False
        return True

    cdef Item open(self, Field field, Reader* reader) noexcept:
        """Reads the field's first item. An absent field reads as nil."""
        reader[0] = Reader(self.starts[<int>field], self.end)
        return read(reader) if reader.at else Item(NIL, 0)

    cdef bint has(self, Field field) noexcept:
        return self.starts[<int>field] != NULL

    cdef void move(self, Field source, Field target) noexcept:
        self.starts[<int>target], self.starts[<int>source] = self.starts[<int>source], NULL

    cdef decode(self):
        cdef Reader reader
        cdef Item tag = self.open(TAG, &reader)
        cdef Unknown unknown
        if tag.kind != STRING:
            return BAD_EVENT
        try:
            if spells(&reader, tag, b"BlockStored"):
                return self.stored()
            if spells(&reader, tag, b"BlockRemoved"):
                return self.removed()
            if spells(&reader, tag, b"AllBlocksCleared"):
                return CLEARED
            unknown = Unknown.__new__(Unknown)
            unknown.tag = text(&reader, tag, BAD_EVENT)
            return unknown
        except _Fault as fault:
            return fault.args[0]

    cdef stored(self):
        if not (self.has(HASHES) and self.has(TOKENS) and self.has(BLOCK_SIZE)):
            return MISSING_FIELD
        if self.positional:
            self.locate_salt()
        cdef Stored event = Stored.__new__(Stored)
        cdef Reader reader
        event.hashes = self.hashes()
        cdef Item item = self.open(PARENT, &reader)
        if item.kind != NIL:
            event.parent = reduced_hash(&reader, item)
        fault = self.read_tokens(event)
        if fault is not None:
            return fault
        item = self.open(BLOCK_SIZE, &reader)
        if item.kind != NATURAL:
            return BAD_FIELD
        event.block_size = item.value
        event.lora_id, event.lora_name = self.natural(LORA_ID), self.string(LORA_NAME)
        event.cache_salt, event.extra_keys = self.string(CACHE_SALT), self.extra_keys()
        event.medium, event.group_idx = self.string(MEDIUM), self.natural(GROUP_IDX)
        event.ownership, event.locality = self.string(OWNERSHIP), self.string(LOCALITY)
        event.spec_kind = self.string(SPEC_KIND)
        return event

    cdef removed(self):
        if not self.has(HASHES):
            return MISSING_FIELD
        if self.positional:  # A BlockRemoved array has the medium in slot 2 and the group in slot 3.
            self.move(PARENT, MEDIUM)
            self.move(TOKENS, GROUP_IDX)
        cdef Removed event = Removed.__new__(Removed)
        event.hashes = self.hashes()
        event.medium, event.group_idx = self.string(MEDIUM), self.natural(GROUP_IDX)
        event.ownership, event.locality = self.string(OWNERSHIP), self.string(LOCALITY)
        return event

    cdef void locate_salt(self) noexcept:
        """SGLang 0.5.18 and 0.5.19 put `{"cache_salt": …}` in the slot where others have the LoRA name."""
        cdef Reader reader, key_reader
        cdef Item metadata = self.open(LORA_NAME, &reader), key
        if metadata.kind != MAP:
            return
        self.starts[<int>LORA_NAME] = NULL
        for _ in range(metadata.value):
            key_reader = reader
            key = read(&key_reader)
            if spells(&key_reader, key, KEYS[<int>CACHE_SALT]):
                self.starts[<int>CACHE_SALT] = key_reader.at
            skip(&reader, 2)

    cdef array.array hashes(self):
        cdef Reader reader
        cdef Item listing = self.open(HASHES, &reader), item
        if listing.kind != ARRAY:
            raise _Fault(BAD_FIELD)
        cdef array.array hashes = array.clone(HASH_ARRAY, listing.value, zero=False)
        cdef uint64_t i
        for i in range(listing.value):
            item = read(&reader)
            hashes.data.as_ulonglongs[i] = reduced_hash(&reader, item)
        return hashes

    cdef Malformed read_tokens(self, Stored event):
        cdef Reader reader
        cdef Item listing = self.open(TOKENS, &reader)
        if listing.kind != ARRAY:
            return BAD_FIELD
        cdef Reader first = reader
        event.bigram = listing.value > 0 and read(&first).kind == ARRAY
        event.tokens = array.clone(TOKEN_ARRAY, listing.value + event.bigram, zero=False)
        if event.bigram:
            return read_bigrams(reader, listing.value, event.tokens.data.as_uints)
        return read_flat(reader, listing.value, event.tokens.data.as_uints)

    cdef natural(self, Field field):
        cdef Reader reader
        cdef Item item = self.open(field, &reader)
        if item.kind == NIL:
            return None
        if item.kind != NATURAL:
            raise _Fault(BAD_FIELD)
        return item.value

    cdef str string(self, Field field):
        cdef Reader reader
        cdef Item item = self.open(field, &reader)
        return None if item.kind == NIL else text(&reader, item, BAD_FIELD)

    cdef list extra_keys(self):
        cdef Reader reader
        cdef Item item = self.open(EXTRA_KEYS, &reader)
        return self.extra_value(&reader, item, 0)

    cdef extra_value(self, Reader* reader, Item item, int depth):
        cdef list values
        if item.kind == NIL:
            return None
        if item.kind == ARRAY:
            if depth == MAX_EXTRA_DEPTH or self.extra_values + item.value > MAX_EXTRA_VALUES:
                raise _Fault(BAD_FIELD)
            self.extra_values += item.value
            values = []
            for _ in range(item.value):
                values.append(self.extra_value(reader, read(reader), depth + 1))
            return values
        if depth < 2:  # A scalar may appear only inside a page's array, which is inside the outer array.
            raise _Fault(BAD_FIELD)
        if item.kind == BOOLEAN:
            return item.value != 0
        if item.kind in (NATURAL, NEGATIVE, FLOAT32, FLOAT64):
            return number(item)
        if item.kind == BINARY:
            return (reader.at - item.value)[:item.value]
        return text(reader, item, BAD_FIELD)
