"""Block keys and a paged prefix cache, written the slow and obvious way."""

import hashlib

import cbor2


def fnv(data):
    state = 0xCBF29CE484222325
    for byte in data:
        state = (state ^ byte) * 0x100000001B3 & 0xFFFFFFFFFFFFFFFF
    return state


def reference_keys(tokens, name, block_size, seed="", salt=None):
    key = fnv(cbor2.dumps([fnv(seed.encode()), None, name], canonical=True))
    keys = []
    for start in range(0, len(tokens) - block_size + 1, block_size):
        extra = [{"Hash": salt}] if salt and start == 0 else None
        key = fnv(cbor2.dumps([key, list(tokens[start : start + block_size]), extra], canonical=True))
        keys.append(key)
    return keys


class RadixCache:
    """An engine's cache. A page is (salt, all tokens up to its end, with any lookahead). Changes return events."""

    def __init__(self, page_size, bigram, block_size):
        self.page_size, self.lookahead, self.block_size = page_size, int(bigram), block_size
        self.tiers = {}  # page → mediums
        self.blocks = {}  # page → for each block that ends in it, the key and the pages that it overlaps

    def path(self, salt, tokens):
        ends = range(self.page_size + self.lookahead, len(tokens) + 1, self.page_size)
        return [(salt, tuple(tokens[:end])) for end in ends]

    def parent(self, page):
        salt, tokens = page
        return (salt, tokens[: -self.page_size]) if len(tokens) > self.page_size + self.lookahead else None

    def hash(self, page):
        return int.from_bytes(hashlib.blake2b(repr(page).encode(), digest_size=8).digest(), signed=True)

    def insert(self, salt, tokens, medium, most_pages):
        """Stores what `medium` lacks of a prompt, in events of up to `most_pages` pages."""
        path, runs = self.path(salt, tokens), []
        for page in path:
            self.blocks[page] = []
            if medium not in self.tiers.setdefault(page, set()):
                self.tiers[page].add(medium)
                if runs and runs[-1][-1] == self.parent(page) and len(runs[-1]) < most_pages:
                    runs[-1].append(page)
                else:
                    runs.append([page])
        cached = tokens[: len(path) * self.page_size]
        for i, key in enumerate(reference_keys(cached, "m", self.block_size, salt=salt)):
            first, last = i * self.block_size // self.page_size, ((i + 1) * self.block_size - 1) // self.page_size
            self.blocks[path[last]].append((key, path[first : last + 1]))
        return [self.stored(run, medium) for run in runs]

    def stored(self, run, medium):
        salt, tokens = run[-1]
        tokens = tokens[-(len(run) * self.page_size + self.lookahead) :]
        parent = self.parent(run[0])
        return {
            "type": "BlockStored",
            "block_hashes": [self.hash(page) for page in run],
            "parent_block_hash": parent and self.hash(parent),
            "token_ids": [tokens[i : i + 2] for i in range(len(tokens) - 1)] if self.lookahead else tokens,
            "block_size": self.page_size,
            "medium": medium,
            "cache_salt": salt,
        }

    def leaves(self):
        parents = {self.parent(page) for page in self.tiers}
        return [page for page in self.tiers if page not in parents]

    def evict(self, pages, medium):
        for page in filter(self.tiers.__contains__, pages):
            self.tiers[page].discard(medium)
            if not self.tiers[page]:
                del self.tiers[page]
        return [{"type": "BlockRemoved", "block_hashes": [self.hash(page) for page in pages], "medium": medium}]

    def true_blocks(self, weights):
        """The weight of each held key: that of its best chain, which is that of the chain's worst page."""
        page_weights = {page: max(weights[medium] for medium in mediums) for page, mediums in self.tiers.items()}
        held = {}
        for page in self.tiers:
            for key, overlapped in self.blocks[page]:
                if weight := min(page_weights.get(other, 0) for other in overlapped):
                    held[key] = max(weight, held.get(key, 0))
        return held
