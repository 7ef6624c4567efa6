# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, auto_pickle=False
"""Builds a corpus automaton from a stream of tokens and freezes it into a snapshot file."""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.stdint cimport INT32_MAX, int32_t, int64_t
from libc.stdlib cimport calloc, free, qsort

from draftmesh.cython_ext.draft.automaton cimport NOWHERE, SEPARATOR, Automaton, Clone, Edge, Position
from draftmesh.cython_ext.draft.sources.corpus cimport MAX_POSITIONS, FrozenClone
from draftmesh.cython_ext.draft.sources.base cimport LISTED, checked_tokens

import re
from pathlib import Path
from uuid import uuid4

from xxhash import xxh3_64

from draftmesh.cython_ext.draft.snapshot_header import HEADER_BYTES, Header
from draftmesh.errors import DraftmeshError

MAX_TOKENS = MAX_POSITIONS - 1
"""The most tokens that one corpus holds, counting one separator for each document."""

cdef enum:
    BATCH = 65536  # The number of records in one write to the file.


cdef class CorpusBuilder:
    """Builds one snapshot. Use it from one thread at a time; `extend` and `write` release the GIL."""

    cdef Automaton _automaton
    cdef bytes _fingerprint
    cdef int32_t _vocab_size
    cdef readonly Py_ssize_t tokens, documents

    def __cinit__(self, str tokenizer_fingerprint not None, vocab_size):
        if not re.fullmatch("[0-9a-fA-F]{64}", tokenizer_fingerprint):
            raise DraftmeshError(f"A tokenizer fingerprint is 64 hex digits, not {tokenizer_fingerprint!r}.")
        if not 0 < vocab_size <= INT32_MAX:
            raise DraftmeshError(f"A vocabulary has 1 to {INT32_MAX:,} tokens, not {vocab_size}.")
        self._fingerprint = bytes.fromhex(tokenizer_fingerprint)
        self._vocab_size = vocab_size
        self._automaton = Automaton()

    def extend(self, const int32_t[::1] tokens not None):
        """Appends to the current document. If the tokens are refused, none of them is added."""
        cdef Py_ssize_t size = tokens.shape[0], i
        if self.tokens + self.documents + size >= MAX_TOKENS:
            raise DraftmeshError(f"A corpus holds at most {MAX_TOKENS:,} tokens; split this one into several.")
        cdef const int32_t* ids = checked_tokens(tokens, self._vocab_size)
        cdef Automaton automaton = self._take()
        with nogil:
            for i in range(size):
                automaton.append(ids[i])
        self.tokens += size
        self._automaton = automaton

    def end_document(self):
        """Ends the current document, unless it is empty. No match and no draft crosses the end."""
        cdef Automaton automaton = self._take()
        if automaton.positions[automaton.position_count - 1].token != SEPARATOR:
            automaton.separate()
            self.documents += 1
        self._automaton = automaton

    def write(self, path):
        """Ends the current document, writes the snapshot and returns its size. This uses up the builder.

        The file is replaced atomically, and a process that has mapped an older file at `path` keeps the old content.
        """
        self.end_document()
        partial = Path(path).with_name(f".{uuid4().hex}.partial")
        try:
            with partial.open("wb") as file:
                size = self._freeze(file)
            partial.replace(path)
        except OSError as error:
            raise DraftmeshError(f"Cannot write the corpus snapshot {path}: {error.strerror}.", status=500) from error
        finally:
            if partial.exists():
                partial.unlink()
        return size

    cdef Automaton _take(self):
        """Takes the automaton out of the builder while it is changed; the caller puts it back.

        After a failure, or from a second thread, the builder then raises instead of using a half-changed automaton.
        """
        cdef Automaton automaton = self._automaton
        if automaton is None:
            raise RuntimeError("This builder was written, ran out of memory, or is in use by another thread.")
        self._automaton = None
        return automaton

    cdef _freeze(self, file):
        cdef Automaton automaton = self._take()
        cdef _Body body = _Body(file)
        file.seek(HEADER_BYTES)
        body.write(automaton.positions, automaton.position_count * sizeof(Position))
        with nogil:
            count_positions(automaton)
            automaton.drop_positions()
            sum_along_links(automaton)
        edges = write_clones(automaton, body)
        write_edges(automaton, body)
        size = file.tell()
        header = Header(
            vocab_size=self._vocab_size,
            fingerprint=self._fingerprint,
            tokens=self.tokens,
            documents=self.documents,
            clones=automaton.clone_count,
            edges=edges,
            body_checksum=body.checksum.intdigest(),
        )
        file.seek(0)
        file.write(header.pack())
        return size


cdef class _Body:
    """Writes native memory to a file and keeps its checksum."""

    cdef object file, checksum

    def __cinit__(self, file):
        self.file = file
        self.checksum = xxh3_64()

    cdef int write(self, void* start, Py_ssize_t size) except -1:
        view = PyMemoryView_FromMemory(<char*>start, size, PyBUF_READ)
        self.checksum.update(view)
        self.file.write(view)
        return 0


cdef void count_positions(Automaton automaton) noexcept nogil:
    """Sets each clone's `count` and `last` from the positions whose suffix link points directly to it."""
    cdef Clone* clone
    cdef Py_ssize_t i
    for i in range(automaton.clone_count):
        automaton.clones[i].count = 0
    for i in range(automaton.position_count):
        clone = &automaton.clones[~automaton.positions[i].link]
        clone.count += 1
        clone.last = i


cdef int sum_along_links(Automaton automaton) except -1 nogil:
    """Adds each clone's `count` and `last` into its suffix link's, working from the leaves to the root."""
    cdef Clone* clones = automaton.clones
    cdef int32_t* waiting = <int32_t*>calloc(automaton.clone_count, sizeof(int32_t))
    cdef Py_ssize_t i, child, parent
    if waiting == NULL:
        with gil:
            raise MemoryError()
    for i in range(1, automaton.clone_count):
        waiting[~clones[i].link] += 1
    for i in range(1, automaton.clone_count):
        child = i
        while 0 < child <= i and waiting[child] == 0:
            parent = ~clones[child].link
            clones[parent].count += clones[child].count
            clones[parent].last = max(clones[parent].last, clones[child].last)
            waiting[parent] -= 1
            child = parent
    free(waiting)
    return 0


cdef int32_t write_clones(Automaton automaton, _Body body) except -1:
    """Writes the clones, and returns the total number of their edges."""
    cdef bytearray room = bytearray(BATCH * sizeof(FrozenClone))
    cdef FrozenClone* batch = <FrozenClone*><char*>room
    cdef Py_ssize_t index = 0, size
    cdef int32_t edges = 0
    cdef Clone* clone
    while index < automaton.clone_count:
        size = 0
        with nogil:
            while size < BATCH and index < automaton.clone_count:
                clone = &automaton.clones[index]
                batch[size] = FrozenClone(clone.length, clone.link, clone.count, clone.last, edges)
                edges += clone.degree
                size += 1
                index += 1
        body.write(batch, size * sizeof(FrozenClone))
    return edges


cdef int write_edges(Automaton automaton, _Body body) except -1:
    # No clone has more edges than the root, which has one for every token in the text.
    cdef bytearray room = bytearray((BATCH + automaton.clones[0].degree) * sizeof(Edge))
    cdef Edge* batch = <Edge*><char*>room
    cdef Py_ssize_t index = 0, size
    while index < automaton.clone_count:
        size = 0
        with nogil:
            while size < BATCH and index < automaton.clone_count:
                order_edges(automaton, &automaton.clones[index], batch + size)
                size += automaton.clones[index].degree
                index += 1
        body.write(batch, size * sizeof(Edge))
    return 0


cdef void order_edges(Automaton automaton, Clone* clone, Edge* ordered) noexcept nogil:
    """Orders a clone's edges: the LISTED most frequent first, for drafting, and the rest by token, for binary search.
    """
    cdef int32_t done = automaton.best_edges(clone, ordered), size, i
    if done == clone.degree:
        return
    cdef int64_t lowest_listed = automaton.rank(ordered[done - 1].target)
    cdef Edge* edges = automaton.slots(clone, &size)
    for i in range(size):
        if edges[i].target != NOWHERE and automaton.rank(edges[i].target) < lowest_listed:
            ordered[done] = edges[i]
            done += 1
    qsort(ordered + <int>LISTED, done - LISTED, sizeof(Edge), by_token)


cdef int by_token(const void* left, const void* right) noexcept nogil:
    return (<const Edge*>left).token - (<const Edge*>right).token
