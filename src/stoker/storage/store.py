"""Records by key in one block, which many processes read and write at once. Any process.

The block is a sparse file of exactly the cache's size, so nothing can exceed it:

    header | counters | roots | nodes, growing up ->     <- records, growing down

The index is a forest of tries. Each node holds a key, its record's place, and four children, chosen
by the next two bits of the key. Nothing in it ever moves, so readers take no lock.

A writer takes a POSIX lock, which the kernel releases if it dies. It writes the record and the
node, and last the one aligned word that points to the node. Killed before that, it has changed
nothing that a reader can reach.
"""

import array
import contextlib
import errno
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from stoker.system import limits
from stoker.system.block import Block
from stoker.system.locks import FileLock, fence
from stoker.transport.codec import aligned_bytes
from stoker.transport.tensors import lease

SMALLEST = 1000
"""The least size of a block, in bytes."""

_WORD = 8
_NODE_WORDS = 8
_KEY_LOW, _KEY_HIGH, _PLACE, _SIZE, _CHILDREN = range(5)
_HALF = (1 << 64) - 1
_MAX_DEPTH = 64

_HEADER_WORDS = 8
_GENERATION, _NEXT_NODE, _RECORDS, _LEAST_SIZE, _KEEP_FREE, _LABEL, _WARNED, _PAUSED = range(8)

_WRITER_BYTE = 0
_CHECK_MEMORY_EVERY = 16 << 20


def _table_sizes(size: int) -> tuple[int, int]:
    """How many counters and roots a block of this size has."""
    return min(max(size >> 12, 16), 1024), min(max(size >> 12, 16), 16384)


def prepare(block: Block, size: int, *, keep_free: int, label: int) -> None:
    """Lay out an empty store, which stops growing when free memory falls to `keep_free`."""
    counters, roots = _table_sizes(size)
    words = array.array("Q", bytes(_WORD * (_HEADER_WORDS + 2 * counters + roots)))
    words[_NEXT_NODE], words[_RECORDS] = len(words), size
    words[_KEEP_FREE], words[_LABEL] = keep_free, label
    block.resize(size)
    block.write(words, 0)


class Store:
    """One process's view of a block. Keys are 128-bit integers.

    A process must have one store for a block, since closing any descriptor of a file drops all of
    the process's locks on it.
    """

    def __init__(self, block: Block) -> None:
        self.block, self._lock = block, FileLock(block)
        self._mapping = block.map()
        self.size = self._mapping.size
        self._words = lease(self._mapping).data[: self.size - self.size % _WORD].cast("Q")
        self._counter_count, self._root_count = _table_sizes(self.size)
        self._roots = _HEADER_WORDS + 2 * self._counter_count
        self._nodes = self._roots + self._root_count
        self._counter_pid, self._counter, self._counting = 0, 0, threading.Lock()

    @property
    def label(self) -> int:
        return self._words[_LABEL]

    @property
    def generation(self) -> int:
        """Changes at each `clear`."""
        return self._words[_GENERATION]

    @property
    def used(self) -> int:
        return self.size - self._room()

    @property
    def full(self) -> bool:
        """Whether even the smallest record so far would not fit."""
        return self._room() < _NODE_WORDS * _WORD + self._words[_LEAST_SIZE]

    @property
    def paused(self) -> bool:
        """A flag for its users to share."""
        return bool(self._words[_PAUSED])

    @paused.setter
    def paused(self, value: bool) -> None:
        self._words[_PAUSED] = value

    def has_room(self, size: int) -> bool:
        return self._room() >= _NODE_WORDS * _WORD + size

    def _room(self) -> int:
        return self._words[_RECORDS] - self._words[_NEXT_NODE] * _WORD

    def __len__(self) -> int:
        return (self._words[_NEXT_NODE] - self._nodes) // _NODE_WORDS

    def __contains__(self, key: int) -> bool:
        return self._find(key)[1] != 0

    def _find(self, key: int) -> tuple[int, int]:
        """The word that points to the key's node, or would, and that node or 0."""
        words, low, high = self._words, key & _HALF, key >> 64
        link = self._roots + high % self._root_count
        # After a `clear`, a reader that is under way may be following any bytes at all.
        with contextlib.suppress(IndexError):
            for _ in range(_MAX_DEPTH):
                node = words[link]
                if not node or (words[node + _KEY_LOW] == low and words[node + _KEY_HIGH] == high):
                    return link, node
                link, key = node + _CHILDREN + (key & 3), key >> 2
        return link, 0

    def get(
        self, key: int, start: int = 0, stop: int | None = None, *, is_aligned: bool = True
    ) -> memoryview | None:
        """A private copy of that part of the record."""
        words = self._words
        generation = words[_GENERATION]
        if not (node := self._find(key)[1]):
            return None
        place, size = words[node + _PLACE : node + _CHILDREN]
        # `clear` changes the generation before any space is reused. So whatever was read before
        # the generation is seen unchanged is intact: first the size, then the record.
        fence()
        if words[_GENERATION] != generation:
            return None
        size = len(range(size)[start:stop])
        record = aligned_bytes(size).data if is_aligned else np.empty(size, np.uint8).data
        self.block.read_into(record, place + start)
        fence()
        return record if words[_GENERATION] == generation else None

    def put(self, key: int, parts: Sequence[Any], generation: int) -> bool:
        """Keep the record, unless a `clear` came after `generation`. False if there is no room."""
        words, size = self._words, sum(map(len, parts))
        with self._lock.holding(_WRITER_BYTE):
            link, node = self._find(key)
            if node or words[_GENERATION] != generation:
                return True
            node, place = words[_NEXT_NODE], words[_RECORDS] - size
            if place < (node + _NODE_WORDS) * _WORD or self._memory_is_short(size):
                return False
            try:
                offset = place
                for part in parts:
                    self.block.write(part, offset)
                    offset += len(part)
                fields = array.array("Q", [key & _HALF, key >> 64, place, size, 0, 0, 0, 0])
                self.block.write(fields, node * _WORD)
            except OSError as error:
                if error.errno in (errno.ENOSPC, errno.ENOMEM, errno.EDQUOT, errno.EFBIG):
                    return False
                raise
            words[_LEAST_SIZE] = min(words[_LEAST_SIZE] or size, size)
            words[_RECORDS], words[_NEXT_NODE] = place, node + _NODE_WORDS
            fence()
            words[link] = node
        return True

    def _memory_is_short(self, size: int) -> bool:
        keep_free, step = self._words[_KEEP_FREE], _CHECK_MEMORY_EVERY
        if not keep_free or self.used % step + size + _NODE_WORDS * _WORD < step:
            return False
        return limits.free_memory() - size < keep_free

    def clear(self) -> None:
        # Each step leaves a valid store, in case the process dies before the next.
        words = self._words
        with self._lock.holding(_WRITER_BYTE):
            for root in range(self._roots, self._nodes):
                words[root] = 0
            words[_GENERATION] += 1
            fence()
            words[_NEXT_NODE], words[_RECORDS], words[_LEAST_SIZE] = self._nodes, self.size, 0
            self._mapping.discard_pages(self._nodes * _WORD)

    def first_to_warn(self) -> bool:
        """True once, for one process."""
        with self._lock.holding(_WRITER_BYTE):
            first, self._words[_WARNED] = not self._words[_WARNED], 1
        return first

    def count(self, hits: int, misses: int) -> None:
        if self._counter_pid != os.getpid():
            self._claim_counter()
        with self._counting:
            self._words[self._counter] += hits
            self._words[self._counter + 1] += misses

    def _claim_counter(self) -> None:
        """Lock a pair of words that no living process has, and add to what the dead left there."""
        with FileLock.turn:
            if self._counter_pid == (pid := os.getpid()):
                return
            for step in range(self._counter_count):
                self._counter = _HEADER_WORDS + 2 * ((pid + step) % self._counter_count)
                if self._lock.claim(self._counter):
                    break
            self._counting = threading.Lock()
            self._counter_pid = pid

    def counts(self) -> tuple[int, int]:
        counters = self._words[_HEADER_WORDS : self._roots]
        return sum(counters[::2]), sum(counters[1::2])

    def close_duplicate(self, descriptor: int) -> None:
        """Close another descriptor of the block at a moment when no thread is writing."""
        with FileLock.turn:
            self._lock.close_duplicate(descriptor)
            self._counter_pid = 0
