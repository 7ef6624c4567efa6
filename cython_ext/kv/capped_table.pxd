# A hash table from 64 bits to 64 bits that takes its memory from a budget. All zeros is an empty table.

from libc.stdint cimport uint64_t
from libc.stdlib cimport calloc, free


cdef extern from *:
    void __builtin_prefetch(const void* address) noexcept nogil


cdef struct Budget:
    size_t limit_bytes, used_bytes
    uint64_t refusals

cdef struct Slot:
    uint64_t key
    uint64_t value  # 0 in an empty slot

cdef struct Table:
    Slot* slots
    size_t size, count
    uint64_t scatter  # A random seed against hash flooding: clients choose the prompts, and thereby the keys.


cdef inline bint take(Budget* budget, size_t size_bytes) noexcept:
    if size_bytes > budget.limit_bytes - budget.used_bytes:
        budget.refusals += 1
        return False
    budget.used_bytes += size_bytes
    return True


cdef inline void* allocate(Budget* budget, size_t size_bytes) noexcept:
    """Returns zeroed memory, or NULL if the budget or the system has none left."""
    if not take(budget, size_bytes):
        return NULL
    cdef void* memory = calloc(size_bytes, 1)
    if memory == NULL:
        budget.used_bytes -= size_bytes
        budget.refusals += 1
    return memory


cdef inline void release(Budget* budget, void* memory, size_t size_bytes) noexcept:
    free(memory)
    budget.used_bytes -= size_bytes


cdef inline size_t home(const Table* table, uint64_t key) noexcept:
    key = (key ^ table.scatter) * 0x9e3779b97f4a7c15ULL
    return ((key ^ key >> 32) * 0x9e3779b97f4a7c15ULL >> 32) & (table.size - 1)


cdef inline Slot* probe(const Table* table, uint64_t key) noexcept:
    """Returns the slot that holds `key`, or else the empty slot where it belongs."""
    cdef size_t i = home(table, key)
    while table.slots[i].value and table.slots[i].key != key:
        i = (i + 1) & (table.size - 1)
    return &table.slots[i]


cdef inline void prefetch(const Table* table, uint64_t key) noexcept:
    if table.count:
        __builtin_prefetch(&table.slots[home(table, key)])


cdef inline uint64_t get(const Table* table, uint64_t key) noexcept:
    return probe(table, key).value if table.count else 0


cdef inline bint grow(Table* table, Budget* budget) noexcept:
    cdef Table old = table[0]
    cdef size_t i, size = 2 * old.size if old.size else 16
    cdef Slot* slots = <Slot*>allocate(budget, size * sizeof(Slot))
    if slots == NULL:
        return False
    table.slots, table.size = slots, size
    for i in range(old.size):
        if old.slots[i].value:
            probe(table, old.slots[i].key)[0] = old.slots[i]
    release(budget, old.slots, old.size * sizeof(Slot))
    return True


cdef inline bint put(Table* table, Budget* budget, uint64_t key, uint64_t value) noexcept:
    """Sets a key's value, which must not be 0. Returns False if a new key does not fit the budget."""
    if 4 * table.count >= 3 * table.size and not get(table, key) and not grow(table, budget):
        return False
    cdef Slot* slot = probe(table, key)
    table.count += slot.value == 0
    slot.key, slot.value = key, value
    return True


cdef inline void discard(Table* table, uint64_t key) noexcept:
    """Removes a key, which must be present. Later entries shift back into the gap, so there are no tombstones."""
    cdef size_t mask = table.size - 1, gap = probe(table, key) - table.slots
    cdef size_t i = (gap + 1) & mask
    while table.slots[i].value:
        if (i - home(table, table.slots[i].key)) & mask >= (i - gap) & mask:
            table.slots[gap] = table.slots[i]
            gap = i
        i = (i + 1) & mask
    table.slots[gap].value = 0
    table.count -= 1


cdef inline bint subtract(Table* table, uint64_t key, uint64_t amount) noexcept:
    """Lowers a key's value by `amount`, and removes the key at 0. Returns False if the key is missing."""
    if not table.count:
        return False
    cdef Slot* slot = probe(table, key)
    if slot.value == 0:
        return False
    if slot.value == amount:
        discard(table, key)
    else:
        slot.value -= amount
    return True


cdef inline void empty(Table* table, Budget* budget) noexcept:
    release(budget, table.slots, table.size * sizeof(Slot))
    table.slots = NULL
    table.size = table.count = 0
