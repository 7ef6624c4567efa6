# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""A frozen suffix automaton, read in place from a snapshot. docs/reference/storage.md defines the layout."""

cimport cython
from cpython cimport array
from libc.stdint cimport INT32_MAX, int64_t, uintptr_t

from draftmesh.cython_ext.draft.automaton cimport NOWHERE, ROOT, SEPARATOR
from draftmesh.cython_ext.draft.sources.base cimport (
    CORPUS, LISTED, MAX_MATCH, Cursor, Follower, Followers, Level, offer
)

import mmap
import os

from xxhash import xxh3_64_intdigest

from draftmesh.cython_ext.draft.snapshot_header import HEADER_BYTES, Header, damaged
from draftmesh.errors import DraftmeshError


cdef const unsigned char* address(const unsigned char[::1] view) noexcept:
    return &view[0]


@cython.no_gc_clear
cdef class Corpus(Source):
    """A validated snapshot. It never changes, so any number of sessions and threads can share it."""

    def __cinit__(self, buffer, tokenizer_fingerprint=None):
        self.kind = CORPUS
        snapshot = memoryview(buffer).cast("B")
        header = Header.unpack(snapshot)
        if not snapshot.readonly or <uintptr_t>address(snapshot) % sizeof(int32_t):
            # Copy the bytes, since they must be aligned and must not change after they are validated.
            snapshot = memoryview(snapshot.tobytes())
        self._snapshot, self._header = snapshot, header

        if tokenizer_fingerprint is not None and tokenizer_fingerprint.lower() != self.tokenizer_fingerprint:
            raise DraftmeshError(
                f"The corpus snapshot was built with another tokenizer (fingerprint {self.tokenizer_fingerprint[:12]}, "
                f"not {tokenizer_fingerprint[:12]}); ingest the corpus again with this model."
            )
        if (
            header.positions > MAX_POSITIONS
            or not 0 < header.clones <= header.positions
            or max(header.edges, header.vocab_size) > INT32_MAX
        ):
            raise damaged("its header holds impossible sizes")
        clones_at = HEADER_BYTES + header.positions * sizeof(Position)
        edges_at = clones_at + header.clones * sizeof(FrozenClone)
        size = edges_at + header.edges * sizeof(Edge)
        if len(snapshot) != size:
            raise damaged(f"it has {len(snapshot):,} bytes instead of {size:,}")
        if xxh3_64_intdigest(snapshot[HEADER_BYTES:]) != header.body_checksum:
            raise damaged("its body fails the checksum")

        cdef const unsigned char* start = address(snapshot)
        self._positions = <const Position*>(start + <size_t>HEADER_BYTES)
        self._clones = <const FrozenClone*>(start + <size_t>clones_at)
        self._edges = <const Edge*>(start + <size_t>edges_at)
        self._position_count, self._clone_count, self._edge_count = header.positions, header.clones, header.edges

        cdef int32_t vocab_size = header.vocab_size, documents = header.documents
        cdef bint sound
        with nogil:
            sound = (
                self._text_is_sound(vocab_size, documents)
                and self._clones_are_sound()
                and self._edges_are_sound(vocab_size)
            )
        if not sound:
            raise damaged("its automaton is inconsistent")

    @staticmethod
    def open(path, tokenizer_fingerprint=None):
        """Maps a snapshot file. The file may be deleted or replaced afterwards, but not written to."""
        try:
            with open(path, "rb") as file:
                empty = os.fstat(file.fileno()).st_size == 0  # mmap refuses an empty file.
                buffer = b"" if empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        except OSError as error:
            raise DraftmeshError(f"Cannot read the corpus snapshot {path}: {error.strerror}.") from error
        return Corpus(buffer, tokenizer_fingerprint)

    @property
    def tokens(self):
        return self._header.tokens

    @property
    def documents(self):
        return self._header.documents

    @property
    def vocab_size(self):
        return self._header.vocab_size

    @property
    def tokenizer_fingerprint(self):
        return self._header.fingerprint.hex()

    @property
    def nbytes(self):
        return len(self._snapshot)

    def iter_documents(self):
        """Yields each document's token ids, in the order in which they were added."""
        cdef array.array document, template = array.array("i")
        cdef int32_t start = 1, end, i
        for end in range(1, self._position_count):
            if self._positions[end].token == SEPARATOR:
                document = array.clone(template, end - start, zero=False)
                for i in range(start, end):
                    document.data.as_ints[i - start] = self._positions[i].token
                start = end + 1
                yield document

    cdef bint _text_is_sound(self, int32_t vocab_size, int32_t documents) noexcept nogil:
        cdef Position position
        cdef int32_t separators = 0, i
        for i in range(self._position_count):
            position = self._positions[i]
            if not (SEPARATOR <= position.token < vocab_size and 0 <= ~position.link < self._clone_count):
                return False
            separators += position.token == SEPARATOR
        return (
            separators == documents + 1
            and self._positions[0].token == SEPARATOR
            and self._positions[self._position_count - 1].token == SEPARATOR
        )

    cdef bint _clones_are_sound(self) noexcept nogil:
        cdef FrozenClone clone = self._clones[0]
        cdef int32_t i
        if clone.length != 0 or clone.link != ROOT or clone.first_edge != 0:
            return False
        for i in range(self._clone_count):
            clone = self._clones[i]
            if not (
                0 <= ~clone.link < self._clone_count
                and 0 < clone.count <= self._position_count
                and 0 <= clone.last < self._position_count
                and clone.first_edge <= self._edges_end(i)
            ):
                return False
            # A link must lead to a shorter state, so that every chain of links ends at the root.
            if i and not 0 <= self._clones[~clone.link].length < clone.length:
                return False
        return True

    cdef bint _edges_are_sound(self, int32_t vocab_size) noexcept nogil:
        cdef Edge edge
        cdef int32_t i
        for i in range(self._edge_count):
            edge = self._edges[i]
            # No edge leads to the last position, so a cursor can always read the token after its own.
            if not (0 <= edge.token < vocab_size and -self._clone_count <= edge.target < self._position_count - 1):
                return False
        return True

    cdef int32_t _edges_end(self, int32_t index) noexcept nogil:
        return self._clones[index + 1].first_edge if index + 1 < self._clone_count else self._edge_count

    cdef int32_t _target(self, int32_t state, int32_t token) noexcept nogil:
        if state >= 0:
            return state + 1 if self._positions[state + 1].token == token else NOWHERE
        cdef int32_t first = self._clones[~state].first_edge, high = self._edges_end(~state)
        cdef int32_t low = first + min(high - first, <int32_t>LISTED), i
        for i in range(first, low):
            if self._edges[i].token == token:
                return self._edges[i].target
        while low < high:
            i = low + (high - low) // 2
            if self._edges[i].token == token:
                return self._edges[i].target
            if self._edges[i].token < token:
                low = i + 1
            else:
                high = i
        return NOWHERE

    cdef int32_t _link(self, int32_t state) noexcept nogil:
        return self._clones[~state].link if state < 0 else self._positions[state].link

    cdef Cursor root(self) noexcept nogil:
        return Cursor(ROOT, 0)

    cdef bint step(self, Cursor* cursor, int32_t token) noexcept nogil:
        cdef int32_t target = self._target(cursor.state, token)
        if target == NOWHERE:
            return False
        if cursor.length < MAX_MATCH:
            cursor.length += 1
        elif self._clones[~self._link(target)].length >= MAX_MATCH:
            target = self._link(target)
        cursor.state = target
        return True

    cdef void shorten(self, Cursor* cursor) noexcept nogil:
        cursor.state = self._link(cursor.state)
        # In a valid snapshot the link is always shorter than the match. The `min` makes the length fall in a forged
        # snapshot too, so that walks along links stay bounded.
        cursor.length = min(self._clones[~cursor.state].length, cursor.length - 1)

    cdef bint describe(self, Cursor cursor, Level* level) noexcept nogil:
        if cursor.state >= 0:
            level.tokens[0] = self._positions[cursor.state + 1].token
            level.counts[0] = level.total = level.distinct = level.listed = 1
            return level.tokens[0] != SEPARATOR
        cdef const FrozenClone* clone = &self._clones[~cursor.state]
        cdef const Edge* edges = self._edges + clone.first_edge
        cdef int64_t listed_total = 0
        cdef int i
        level.distinct = self._edges_end(~cursor.state) - clone.first_edge
        level.listed = min(level.distinct, <int32_t>LISTED)
        for i in range(level.listed):
            level.tokens[i] = edges[i].token
            level.counts[i] = self._clones[~edges[i].target].count if edges[i].target < 0 else 1
            listed_total += level.counts[i]
        level.total = max(clone.count, listed_total)  # Forged counts must not make a probability above 1.
        return level.listed > 0

    cdef void list_followers(self, Cursor cursor, Followers* followers) noexcept nogil:
        if cursor.state >= 0:
            Source.list_followers(self, cursor, followers)
            return
        cdef const FrozenClone* target
        cdef Edge edge
        cdef int32_t i
        for i in range(self._clones[~cursor.state].first_edge, self._edges_end(~cursor.state)):
            edge = self._edges[i]
            if edge.target < 0:
                target = &self._clones[~edge.target]
                offer(followers, Follower(edge.token, target.last, target.count))
            else:
                offer(followers, Follower(edge.token, edge.target, 1))
