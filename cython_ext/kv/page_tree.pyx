# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""One source's pages, and the block keys that they hold.

A page that starts inside a block is linked to its parent, so that a change to either updates the block. A page that no
tier holds stays as a "ghost" while such children need it: if the backend stores it again, their blocks come back.

A backend loads a page whole or not at all, so a block that is not its page's last counts only if the rest of the page
matches too.

Whatever does not fit the memory budget is left uncounted. A count can therefore be too low, which loses a block early,
but never too high, which would report a block that is gone.
"""

cimport cython
from libc.stdint cimport UINT32_MAX, uint8_t, uint32_t, uint64_t
from libc.stdlib cimport realloc
from libc.string cimport memset

from draftmesh.cython_ext.kv.block_keys cimport Chain, advance
from draftmesh.cython_ext.kv.capped_table cimport allocate, discard, empty, get, prefetch, put, release, subtract, take

from random import SystemRandom


cdef extern from *:
    int __builtin_clzll(unsigned long long bits) noexcept nogil
    int __builtin_ctz(unsigned int bits) noexcept nogil


cdef enum:
    AHEAD = 12  # How many lookups ahead the hash table is prefetched.
    SALT_BYTES = 160  # The memory that Python needs for an entry of `salts`, besides its text.

# vLLM names a chunk on the CPU by the hash of its last GPU page, so one hash can name pages of two sizes. The one that
# is stored second is filed under hash ^ SECOND_SIZE.
cdef uint64_t SECOND_SIZE = 0x9E3779B97F4A7C15


cdef inline bint ends_at(const Page* page, const Chain* end) noexcept:
    return page.state == end.state and page.filled == end.filled


cdef inline uint64_t* keys_of(Page* page) noexcept:
    return page.keys.many if page.key_count > 1 else &page.keys.one


cdef inline uint8_t tail_level(const Page* page) noexcept:
    """Returns the lowest level among the pages of the block that is unfinished at the end of `page`."""
    return page.level if page.key_count else page.head_level


@cython.final
cdef class MemoryBudget:
    """The memory that the trees of one index share."""

    def __cinit__(self, size_t limit_bytes):
        self.budget.limit_bytes = limit_bytes


@cython.final
@cython.no_gc
cdef class PageTree:
    def __cinit__(self, MemoryBudget memory not None, uint32_t block_size, bint count_duplicates):
        cdef int level
        self.memory, self.budget = memory, &memory.budget
        self.block_size, self.count_duplicates = block_size, count_duplicates
        self.salts = {}
        self.numbers.scatter = self.copies.scatter = self.held.scatter = SystemRandom().getrandbits(64)
        for level in range(2 * LEVELS):
            self.twins[level].scatter = self.held.scatter

    def __dealloc__(self):
        if self.budget != NULL:
            self._free()

    def keys(self):
        return sorted([self.held.slots[i].key for i in range(self.held.size) if self.held.slots[i].value])

    cdef uint32_t find(self, uint64_t hash, uint32_t places) noexcept:
        """Returns the number of the page with this hash if one of `places` (a bit mask) holds it, or else 0."""
        cdef uint32_t number = get(&self.numbers, hash)
        if self.has_second_sizes and not (number and self.pages[number].places & places):
            number = get(&self.numbers, hash ^ SECOND_SIZE)
        return number if number and self.pages[number].places & places else 0

    cdef int store(
        self, const uint64_t* hashes, size_t count, const uint32_t* tokens, size_t page_size, int place,
        uint32_t parent, uint64_t root, bytes salt
    ) except -1:
        """Stores a run of pages after `parent`, or, if that is 0, at the start of a prompt with `root` and `salt`.

        Returns 0 if it stopped at a hash that is held with other contents. It also stops when the budget runs out.
        """
        cdef Chain end, chain = Chain(root, 0)
        cdef uint32_t number, second, key_count
        cdef uint64_t hash
        cdef Page* page
        cdef size_t i
        if parent:
            chain = Chain(self.pages[parent].state, self.pages[parent].filled)
            salt = self.salts.get(parent) if self.salts else None
        for i in range(count):
            if i + 1 < count:
                prefetch(&self.numbers, hashes[i + 1])
            if chain.filled == 0:
                parent = 0
            hash, key_count = hashes[i], (chain.filled + page_size) // self.block_size
            number = get(&self.numbers, hash)
            second = get(&self.numbers, hash ^ SECOND_SIZE) if self.has_second_sizes else 0
            if number or second:
                end = chain
                advance(&end, tokens, page_size, self.block_size, salt, NULL)
                if (second and self.pages[second].key_count == key_count) or (
                    number and self.pages[number].key_count != key_count and ends_at(&self.pages[number], &end)
                ):
                    hash, number, self.has_second_sizes = hash ^ SECOND_SIZE, second, True
            if number:
                page = &self.pages[number]
                if (
                    ends_at(page, &end) and page.parent == parent and page.key_count == key_count
                    and (page.key_count or self.salts.get(number) == salt)
                ):
                    chain = end
                elif page.places:
                    return 0
                else:  # The old page is a ghost with other contents, so the new page takes over its hash.
                    discard(&self.numbers, hash)
                    number = 0
            if not number:
                number = self._create(hash, parent, &chain, tokens, page_size, salt)
                if not number:
                    break
            self.hold(number, place)
            if self.pages[number].key_count:
                salt = None
            parent = number
            tokens += page_size
        return 1

    cdef void hold(self, uint32_t number, int place) noexcept:
        cdef Page* page = &self.pages[number]
        cdef uint64_t copy = <uint64_t>number * PLACES + place
        if not page.places & (1U << place):
            self.held_pages += page.places == 0
            page.places |= 1U << place
            self._refresh(number)
        elif self.count_duplicates:
            put(&self.copies, self.budget, copy, get(&self.copies, copy) + 1)

    cdef int remove(self, const uint64_t* hashes, size_t count, int place) except -1:
        cdef size_t i
        for i in range(count):
            if i + AHEAD < count:
                prefetch(&self.numbers, hashes[i + AHEAD])
            self._remove(get(&self.numbers, hashes[i]), place)
            if self.has_second_sizes:
                self._remove(get(&self.numbers, hashes[i] ^ SECOND_SIZE), place)
        if self.held_pages == 0:
            self.clear()
        return 0

    cdef int _remove(self, uint32_t number, int place) except -1:
        if not number or not self.pages[number].places & (1U << place):
            return 0
        if not subtract(&self.copies, <uint64_t>number * PLACES + place, 1):
            self.pages[number].places ^= 1U << place
            self.held_pages -= self.pages[number].places == 0
            self._refresh(number)
            self._prune(number)
        return 0

    cdef size_t match(self, const uint64_t* keys, size_t count, const double* weights, double* score) noexcept:
        """Returns how many leading keys lie in pages that match whole, and writes their total weight to `score`."""
        cdef size_t hits = 0, fetched = 1, open_from
        cdef uint64_t levels, usable = 0, any_inner = 0
        cdef double total = 0
        while hits < count:
            levels = get(&self.held, keys[hits])
            if not levels:
                break
            any_inner |= levels >> LEVELS
            total += weights[(63 - __builtin_clzll(levels)) % LEVELS]
            hits += 1
            while fetched < min(count, hits + AHEAD):
                prefetch(&self.held, keys[fetched])
                fetched += 1
        # Go over the hits again, backwards: a key inside a page counts at a level only if the next key does.
        if any_inner:
            total, open_from = 0, hits
            while open_from:
                open_from -= 1
                levels = get(&self.held, keys[open_from])
                usable = (levels | (levels >> LEVELS & usable)) & ((1ULL << LEVELS) - 1)
                if usable:
                    total += weights[63 - __builtin_clzll(usable)]
                else:
                    total, hits = 0, open_from
        score[0] = total
        return hits

    cdef int clear(self) except -1:
        self._free()
        for salt in self.salts.values():
            self.budget.used_bytes -= SALT_BYTES + len(salt)
        self.salts.clear()
        return 0

    cdef uint32_t _create(
        self, uint64_t hash, uint32_t parent, Chain* chain, const uint32_t* tokens, size_t size, bytes salt
    ) except? 0:
        """Adds a page that no place holds yet, and advances `chain` to its end.

        Returns the page's number, or 0 if there is no memory for it.
        """
        cdef uint32_t number = self.free_page
        cdef Page* page
        if number:
            self.free_page = self.pages[number].next
        elif self.top + 1 < self.room or self._grow():
            self.top += 1
            number = self.top
        else:
            return 0
        page = &self.pages[number]
        memset(page, 0, sizeof(Page))
        page.hash, page.key_count = hash, (chain.filled + size) // self.block_size
        cdef bint fits = put(&self.numbers, self.budget, hash, number)
        if fits and page.key_count > 1:
            page.keys.many = <uint64_t*>allocate(self.budget, page.key_count * sizeof(uint64_t))
            fits = page.keys.many != NULL
        elif fits and page.key_count == 0 and salt is not None:
            fits = take(self.budget, SALT_BYTES + len(salt))
            if fits:
                self.salts[number] = salt
        if not fits:
            page.key_count = 0
            self._prune(number)
            return 0
        advance(chain, tokens, size, self.block_size, salt, keys_of(page))
        page.state, page.filled = chain.state, chain.filled
        if parent:
            page.parent, page.next = parent, self.pages[parent].child
            self.pages[page.next].previous = self.pages[parent].child = number
        return number

    cdef bint _grow(self) noexcept:
        cdef size_t added = self.room // 4 + 16
        cdef Page* pages = NULL
        if not take(self.budget, added * sizeof(Page)):
            return False
        if self.room + added <= UINT32_MAX:
            pages = <Page*>realloc(self.pages, (self.room + added) * sizeof(Page))
        if pages == NULL:
            self.budget.used_bytes -= added * sizeof(Page)
            self.budget.refusals += 1
            return False
        self.pages = pages  # Page 0 is never read. It absorbs the writes through null links.
        self.room += added
        return True

    cdef int _prune(self, uint32_t number) except -1:
        """Frees a page unless it is held or has children, and then any ancestors that were ghosts only for it."""
        cdef Page* page = &self.pages[number]
        while number and not page.places and not page.child:
            if get(&self.numbers, page.hash) == number:
                discard(&self.numbers, page.hash)
            if page.key_count > 1:
                release(self.budget, page.keys.many, page.key_count * sizeof(uint64_t))
            elif page.key_count == 0 and self.salts and number in self.salts:
                self.budget.used_bytes -= SALT_BYTES + len(self.salts.pop(number))
            self.pages[page.next].previous = page.previous
            if page.previous:
                self.pages[page.previous].next = page.next
            else:
                self.pages[page.parent].child = page.next
            page.key_count, page.next = 0, self.free_page
            self.free_page, number = number, page.parent
            page = &self.pages[number]
        return 0

    cdef void _refresh(self, uint32_t number) noexcept:
        """Updates the levels of the blocks that overlap a page. The recursion is no deeper than a block has pages."""
        cdef Page* page = &self.pages[number]
        cdef uint64_t* keys = keys_of(page)
        cdef uint32_t i, child = page.child, places = page.places
        cdef uint8_t level = 0, old_tail = tail_level(page)
        while places:
            level = max(level, self.place_levels[__builtin_ctz(places)])
            places &= places - 1
        cdef uint8_t head_level = min(level, tail_level(&self.pages[page.parent])) if page.parent else level
        if page.key_count and head_level != page.head_level:
            # A block that starts in the parent completes that page, so it counts by itself.
            self._move(keys[0], page.head_level, head_level, page.key_count > 1 and not page.parent)
        if level != page.level:
            for i in range(1, page.key_count):
                self._move(keys[i], page.level, level, i + 1 < page.key_count)
        page.level, page.head_level = level, head_level
        if tail_level(page) != old_tail:
            while child:
                self._refresh(child)
                child = self.pages[child].next

    cdef void _move(self, uint64_t key, int old, int new, bint inner) noexcept:
        """Records that one chain of pages now holds `key` at level `new` instead of `old`."""
        cdef uint64_t levels = get(&self.held, key)
        if inner:
            old, new = old and old + LEVELS, new and new + LEVELS
        if new and levels >> new & 1:
            put(&self.twins[new], self.budget, key, get(&self.twins[new], key) + 1)
        elif new and put(&self.held, self.budget, key, levels | 1ULL << new):
            self.admissions += levels == 0
        if old and levels >> old & 1 and not subtract(&self.twins[old], key, 1):
            subtract(&self.held, key, 1ULL << old)

    cdef void _free(self) noexcept:
        cdef size_t i
        for i in range(1, <size_t>self.top + 1):
            if self.pages[i].key_count > 1:
                release(self.budget, self.pages[i].keys.many, self.pages[i].key_count * sizeof(uint64_t))
        release(self.budget, self.pages, self.room * sizeof(Page))
        self.pages = NULL
        self.room = self.top = self.free_page = self.held_pages = 0
        self.has_second_sizes = False
        empty(&self.numbers, self.budget)
        empty(&self.copies, self.budget)
        empty(&self.held, self.budget)
        for i in range(<size_t>(2 * LEVELS)):
            empty(&self.twins[i], self.budget)
