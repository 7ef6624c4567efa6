# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Which sources hold which blocks: what each KV event means for a source's pages, and how a prompt is scored."""

cimport cython
from cpython cimport array
from libc.stdint cimport UINT32_MAX, uint32_t, uint64_t

from draftmesh.cython_ext.kv.block_keys cimport block_keys, root_key, utf8
from draftmesh.cython_ext.kv.events cimport Batch, Cleared, Malformed, Removed, Stored
from draftmesh.cython_ext.kv.page_tree cimport LEVELS, PLACES, MemoryBudget, PageTree

import sys
from collections import Counter

from draftmesh.errors import DraftmeshError

cdef enum:
    MAX_BLOCK_SIZE = 4096

cdef enum:  # Indexes into EVENT_LABELS.
    FLAT, BIGRAM, REMOVED, CLEARED, UNKNOWN

cdef tuple EVENT_LABELS = (
    ("stored", "flat"), ("stored", "bigram"), ("removed", "none"), ("cleared", "none"), ("unknown", "none")
)
cdef frozenset FULL_ATTENTION = frozenset({None, "full_attention", "mla_attention", "sink_full_attention"})


cdef str tier_of(str medium):
    tier = (medium or "gpu").lower()
    return "cpu" if tier == "cpu_pinned" else tier


cdef dict checked_weights(given):
    """Validates the given weights, and returns all weights by tier. The key None has the weight of unnamed tiers."""
    weights = {"gpu": 1.0, "cpu": 0.8}
    for medium, weight in given.items():
        weights[tier_of(medium)] = weight
    for tier, weight in weights.items():
        if not 0 < weight <= 1:
            raise DraftmeshError(f"The weight of tier {tier} must be above 0 and at most 1, not {weight}.")
        if tier != "gpu" and tier != "cpu" and weight >= weights["cpu"]:
            raise DraftmeshError(f"The weight of tier {tier} must be below cpu's {weights['cpu']}, not {weight}.")
    if len(weights) > LEVELS - 2:
        raise DraftmeshError(f"At most {LEVELS - 2} tiers can have a weight, not {len(weights)}.")
    weights[None] = weights["cpu"] * 0.625
    return weights


cdef tuple read_extra_keys(Stored event):
    """Returns the prompt's salt, and the number of leading pages that can be indexed.

    They end at the first page with an extra key other than the LoRA name or the salt, such as an image's hash, which a
    scored prompt cannot match.
    """
    cdef Py_ssize_t i, used, pages = len(event.hashes)
    cdef list keys
    salt = event.cache_salt
    for i in range(min(pages, len(event.extra_keys))):
        keys = event.extra_keys[i]
        if not keys:
            continue
        used = 1 if event.lora_name and keys[0] == event.lora_name else 0
        if i == 0 and event.parent is None and used < len(keys) and isinstance(keys[used], str):
            salt = salt or keys[used]
            used += 1 if keys[used] == salt else 0
        if used < len(keys):
            return salt, i
    return salt, pages


@cython.final
cdef class Source:
    cdef readonly str pod, model
    cdef readonly object rank
    cdef uint64_t root
    cdef PageTree tree
    cdef dict places  # (tier, group) → place

    def __init__(self):
        raise TypeError("BlockIndex.add_source makes sources.")

    @property
    def blocks(self):
        return self.tree.held.count


@cython.final
cdef class BlockIndex:
    cdef readonly uint32_t block_size
    cdef readonly object errors, skips
    cdef readonly uint64_t admissions, evictions, lookups, lookup_blocks, lookup_hits
    cdef uint64_t event_counts[5]
    cdef str seed
    cdef dict levels  # tier → level
    cdef double weights[LEVELS]
    cdef MemoryBudget memory
    cdef dict sources  # An ordered set.

    def __cinit__(self, block_size=16, *, str seed not None="", tier_weights=None, max_bytes=1 << 30):
        if not 1 <= block_size <= MAX_BLOCK_SIZE:
            raise DraftmeshError(f"The block size must be from 1 to {MAX_BLOCK_SIZE}, not {block_size}.")
        if max_bytes < 1:
            raise DraftmeshError(f"The index's memory cap must be positive, not {max_bytes}.")
        self.block_size, self.seed = block_size, seed
        self.memory = MemoryBudget(min(max_bytes, sys.maxsize))
        self.errors, self.skips = Counter(), Counter()
        self.sources, self.levels = {}, {}
        weights = checked_weights(tier_weights or {})
        for level, tier in enumerate(sorted(weights, key=weights.get), 1):
            self.levels[tier] = level
            self.weights[level] = weights[tier]

    def add_source(self, str pod not None, rank, str model not None, *, bint count_duplicates=False):
        cdef Source source = Source.__new__(Source)
        source.pod, source.rank, source.model = pod, rank, model
        source.root = root_key(model, self.seed)
        source.tree = PageTree(self.memory, self.block_size, count_duplicates)
        source.tree.place_levels[0] = self.levels["gpu"]
        self.sources[source] = None
        self.clear(source)
        return source

    def apply(self, Source source not None, Batch batch not None):
        cdef PageTree tree = self._tree(source)
        cdef uint64_t refusals
        for event in batch.events:
            refusals, skip = tree.budget.refusals, None
            if isinstance(event, Stored):
                self.event_counts[BIGRAM if (<Stored>event).bigram else FLAT] += 1
                skip = self._store(source, <Stored>event)
            elif isinstance(event, Removed):
                self.event_counts[<int>REMOVED] += 1
                skip = self._remove(source, <Removed>event)
            elif isinstance(event, Cleared):
                self.event_counts[<int>CLEARED] += 1
                self.clear(source)
            elif isinstance(event, Malformed):
                self.errors[(<Malformed>event).kind] += 1
            else:
                self.event_counts[<int>UNKNOWN] += 1
            if tree.budget.refusals != refusals:
                skip = "memory_cap"
            if skip is not None:
                self.skips[skip] += 1
        self.admissions += tree.admissions
        tree.admissions = 0

    def clear(self, Source source not None):
        self._tree(source).clear()
        source.places = {("gpu", 0): 0}

    def drop(self, Source source not None):
        self.clear(source)
        del self.sources[source]

    def score(self, str model not None, token_ids, *, str cache_salt=None, str lora_name=None):
        cdef uint64_t root = root_key(lora_name or model, self.seed)
        cdef array.array keys = block_keys(token_ids, root, self.block_size, cache_salt)
        cdef size_t hits, most_hits = 0, count = len(keys)
        cdef double score
        cdef Source source
        cdef dict scores = {}
        for source in self.sources:
            hits = source.tree.match(<uint64_t*>keys.data.as_voidptr, count, self.weights, &score)
            if hits and score > <double>scores.get(source.pod, 0.0):
                scores[source.pod] = score
            most_hits = max(most_hits, hits)
        self.lookups += 1
        self.lookup_blocks += count
        self.lookup_hits += most_hits
        return scores

    def keys(self, Source source not None):
        return self._tree(source).keys()

    @property
    def events(self):
        return Counter({label: self.event_counts[i] for i, label in enumerate(EVENT_LABELS)})

    @property
    def blocks(self):
        return sum([(<Source>source).tree.held.count for source in self.sources])

    @property
    def pages(self):
        return sum([(<Source>source).tree.held_pages for source in self.sources])

    @property
    def used_bytes(self):
        return self.memory.budget.used_bytes

    cdef PageTree _tree(self, Source source):
        if source not in self.sources:
            raise ValueError(f"Rank {source.rank} of {source.pod} was dropped, or belongs to another index.")
        return source.tree

    cdef int _place(self, Source source, str medium, group, bint create) except -2:
        """Returns the source's place number for a medium and group, or -1 if it has none and none is created."""
        if not group and (medium is None or medium == "GPU"):
            return 0
        tier = tier_of(medium)
        name = (tier, group or 0)
        if create and name not in source.places and len(source.places) < PLACES:
            source.tree.place_levels[len(source.places)] = self.levels.get(tier, self.levels[None])
            source.places[name] = len(source.places)
        return source.places.get(name, -1)

    cdef str _store(self, Source source, Stored event):
        """Applies a store event. Returns the reason for skipping all or part of it, or None."""
        cdef PageTree tree = source.tree
        cdef const uint64_t* hashes = <uint64_t*>event.hashes.data.as_voidptr
        cdef size_t i, pages = len(event.hashes), positions = len(event.tokens) - event.bigram
        cdef size_t plain_pages = pages
        cdef uint32_t number, same_group = 0, parent = 0
        cdef uint64_t root = source.root
        if event.ownership is not None:
            return "ownership"
        if event.locality == "REMOTE":
            return "remote"
        if event.spec_kind not in FULL_ATTENTION:
            return "spec_kind"
        cdef int place = self._place(source, event.medium, event.group_idx, True)
        if place < 0:
            return "too_many_tiers"
        # A store without tokens names pages that are already held. Only its own group is searched, because other groups
        # use the same hashes for the pages of other layers.
        if positions == 0:
            for (_, group), other in source.places.items():
                if group == (event.group_idx or 0):
                    same_group |= 1U << <int>other
            for i in range(pages):
                number = tree.find(hashes[i], same_group)
                if number:
                    tree.hold(number, place)
            return None
        if pages == 0 or positions % pages or positions // pages != event.block_size:
            return "length_mismatch"
        if event.parent is not None:
            parent = tree.find(event.parent, UINT32_MAX)
            if not parent:
                return "unknown_parent"
        elif event.lora_name:
            root = root_key(event.lora_name, self.seed)
        elif event.lora_id:
            return "unnamed_lora"
        salt = event.cache_salt
        if event.extra_keys:
            salt, plain_pages = read_extra_keys(event)
        if not tree.store(
            hashes, plain_pages, event.tokens.data.as_uints, event.block_size, place,
            parent, root, utf8(salt) if salt and not parent else None,
        ):
            return "hash_conflict"
        return "extra_keys" if plain_pages < pages else None

    cdef str _remove(self, Source source, Removed event):
        if event.ownership is not None:
            return "ownership"
        if event.locality == "REMOTE":
            return "remote"
        self.evictions += len(event.hashes)
        cdef int place = self._place(source, event.medium, event.group_idx, False)
        if place >= 0:
            source.tree.remove(<uint64_t*>event.hashes.data.as_voidptr, len(event.hashes), place)
        return None
