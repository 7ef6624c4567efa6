# Reads msgpack in place, one header at a time. Nothing here allocates, recurses or looks past `Reader.end`.

from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t

cdef enum Kind:
    BROKEN  # The input is cut short, or has 0xc1, which msgpack never uses.
    NIL
    BOOLEAN
    NATURAL  # An integer from 0 up, whichever way it was written.
    NEGATIVE
    FLOAT32
    FLOAT64
    STRING
    BINARY
    EXTENSION
    ARRAY
    MAP

cdef struct Reader:
    const uint8_t* at
    const uint8_t* end

cdef struct Item:
    Kind kind
    uint64_t value  # A number's bits, or a length: in elements, in entries, or in bytes that end at `Reader.at`.


cdef inline uint64_t big_endian(const uint8_t* start, size_t size) noexcept nogil:
    cdef uint64_t value = 0
    cdef size_t i
    for i in range(size):
        value = value << 8 | start[i]
    return value


cdef inline Item _number(Reader* reader, Kind kind, int size) noexcept nogil:
    if reader.end - reader.at < size:
        return Item(BROKEN, 0)
    reader.at += size
    return Item(kind, big_endian(reader.at - size, size))


cdef inline Item _signed(Reader* reader, int size) noexcept nogil:
    cdef Item item = _number(reader, NATURAL, size)
    if item.value >> (8 * size - 1):
        return Item(NEGATIVE, item.value | (<uint64_t>-1) << (8 * size - 1))
    return item


cdef inline Item _body(Reader* reader, Item item) noexcept nogil:
    cdef uint64_t size = item.value + (item.kind == EXTENSION)  # An extension's length leaves out its type byte.
    if size > <uint64_t>(reader.end - reader.at):
        return Item(BROKEN, 0)
    reader.at += size
    return item


cdef inline Item _read_uncommon(Reader* reader, uint8_t lead) noexcept nogil:
    if lead >= 0xe0:
        return Item(NEGATIVE, <uint64_t>(<int64_t>lead - 256))
    if lead <= 0x8f:
        return Item(MAP, lead & 0x0f)
    if lead <= 0xbf:
        return _body(reader, Item(STRING, lead & 0x1f))
    if lead == 0xc0:
        return Item(NIL, 0)
    if lead == 0xc1:
        return Item(BROKEN, 0)
    if lead <= 0xc3:
        return Item(BOOLEAN, lead & 1)
    if lead <= 0xc6:
        return _body(reader, _number(reader, BINARY, 1 << (lead - 0xc4)))
    if lead <= 0xc9:
        return _body(reader, _number(reader, EXTENSION, 1 << (lead - 0xc7)))
    if lead == 0xca:
        return _number(reader, FLOAT32, 4)
    if lead == 0xcb:
        return _number(reader, FLOAT64, 8)
    if lead <= 0xcf:
        return _number(reader, NATURAL, 1 << (lead - 0xcc))
    if lead <= 0xd3:
        return _signed(reader, 1 << (lead - 0xd0))
    if lead <= 0xd8:
        return _body(reader, Item(EXTENSION, 1 << (lead - 0xd4)))
    if lead <= 0xdb:
        return _body(reader, _number(reader, STRING, 1 << (lead - 0xd9)))
    if lead <= 0xdd:
        return _number(reader, ARRAY, 2 << (lead - 0xdc))
    return _number(reader, MAP, 2 << (lead - 0xde))


cdef inline Item read(Reader* reader) noexcept nogil:
    """Moves past a scalar, or past the header of an array or a map."""
    if reader.at == reader.end:
        return Item(BROKEN, 0)
    cdef uint8_t lead = reader.at[0]
    reader.at += 1
    cdef const uint8_t* at = reader.at
    cdef uint32_t size, word
    # Nearly all of a payload is tokens and pairs of them. A token's width is unpredictable, so all three widths are
    # decoded without a branch.
    if <uint8_t>(lead - 0xcc) <= 2 and reader.end - at >= 4:
        size = 1 << (lead - 0xcc)
        reader.at += size
        word = <uint32_t>at[0] << 24 | <uint32_t>at[1] << 16 | <uint32_t>at[2] << 8 | at[3]
        return Item(NATURAL, word >> (32 - 8 * size))
    if lead & 0xf0 == 0x90:
        return Item(ARRAY, lead & 0x0f)
    if lead <= 0x7f:
        return Item(NATURAL, lead)
    return _read_uncommon(reader, lead)


cdef inline bint skip(Reader* reader, uint64_t values) noexcept nogil:
    """Moves past `values` whole values, however deeply nested. Returns False if they are cut short or broken."""
    cdef Item item
    while values:
        # Each value takes at least one byte. This check also keeps `values` from overflowing.
        if values > <uint64_t>(reader.end - reader.at):
            return False
        item = read(reader)
        values -= 1
        if item.kind == ARRAY:
            values += item.value
        elif item.kind == MAP:
            values += 2 * item.value
        elif item.kind == BROKEN:
            return False
    return True
