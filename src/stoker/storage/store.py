"""Records by key in one block, which many processes read and write at once. Any process.

The block is a sparse file of exactly the cache's size, so nothing can exceed it:

    header | counters | roots | nodes, growing up ->     <- records, growing down

The index is a forest of tries. Each node holds a key, its record's place, and four children, chosen
by the next two bits of the key. Readers take no lock. Space is reused only after the *generation*
has changed, which a reader checks when it has finished.

A writer takes a POSIX lock, which the kernel releases if it dies. It writes the record and the
node, and last the one aligned word that points to the node. Killed before that, it has changed
nothing that a reader can reach.
"""

import array
import errno
import os
import threading
import uuid
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from stoker.storage.budget import Budget
from stoker.system import limits
from stoker.system.block import Block
from stoker.system.locks import FileLock, light_fence
from stoker.transport.codec import aligned_bytes
from stoker.transport.tensors import lease

SMALLEST = 1000
"""The smallest size of a block, in bytes."""

_WORD = 8
_NODE_WORDS = 8
_KEY_LOW, _KEY_HIGH, _PLACE, _SIZE, _CHILDREN = range(5)
_HALF = (1 << 64) - 1
_MAX_DEPTH = 64

_HEADER_WORDS = 9
_GENERATION, _CLEARS, _NEXT_NODE, _RECORDS, _MIN_SIZE = range(5)
_KEEP_FREE, _NUMBER, _WARNED, _PAUSED = range(5, _HEADER_WORDS)

_WRITER_BYTE = 0
_CHECK_MEMORY_EVERY = 16 << 20


def _table_sizes(size: int) -> tuple[int, int]:
    """Return how many counters and roots a block of this size has."""
    return min(max(size >> 12, 16), 1024), min(max(size >> 12, 16), 16384)


def prepare(block: Block, size: int, *, keep_free: int) -> None:
    """Lay out an empty store. It grows only while `keep_free` bytes of memory stay free."""
    counters, roots = _table_sizes(size)
    words = array.array("Q", bytes(_WORD * (_HEADER_WORDS + 2 * counters + roots)))
    words[_NEXT_NODE], words[_RECORDS] = len(words), size
    words[_KEEP_FREE], words[_NUMBER] = keep_free, uuid.uuid4().int & _HALF
    block.resize(size)
    block.write(words, 0)


class Store:
    """A process's view of a block. Keys are 128-bit integers.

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
        self.budget: Budget | None = None
        """The budget that it shares with the other stores of default size."""

    def join(self, budget: Budget) -> None:
        self.budget = budget
        budget.join(self._words[_NUMBER], self._held(), self)

    def _held(self) -> int:
        return self.used - self._nodes * _WORD

    def _report(self) -> None:
        if self.budget is not None:
            self.budget.report(self._words[_NUMBER], self._held())

    @property
    def clears(self) -> int:
        return self._words[_CLEARS]

    @property
    def used(self) -> int:
        return self.size - self._gap()

    @property
    def full(self) -> bool:
        """Whether even the smallest record so far would not fit."""
        return self.room < _NODE_WORDS * _WORD + self._words[_MIN_SIZE]

    @property
    def paused(self) -> bool:
        """A flag that all the users of the store share."""
        return bool(self._words[_PAUSED])

    @paused.setter
    def paused(self, value: bool) -> None:
        self._words[_PAUSED] = value

    def has_room(self, size: int) -> bool:
        return self.room >= _NODE_WORDS * _WORD + size

    @property
    def room(self) -> int:
        return self._gap() if self.budget is None else min(self._gap(), self.budget.room)

    def _gap(self) -> int:
        return self._words[_RECORDS] - self._words[_NEXT_NODE] * _WORD

    def __len__(self) -> int:
        return (self._words[_NEXT_NODE] - self._nodes) // _NODE_WORDS

    def __contains__(self, key: int) -> bool:
        return self._find(key)[1] != 0

    def _find(self, key: int) -> tuple[int, int]:
        """Return the word that points to the key's node, or would, and that node or 0."""
        words, low, high = self._words, key & _HALF, key >> 64
        link = self._roots + high % self._root_count
        # After a `clear`, a reader that is under way may be following any bytes at all.
        try:
            for _ in range(_MAX_DEPTH):
                node = words[link]
                if not node or (words[node + _KEY_LOW] == low and words[node + _KEY_HIGH] == high):
                    return link, node
                link, key = node + _CHILDREN + (key & 3), key >> 2
        except IndexError:
            pass
        return link, 0

    def _locate(self, key: int) -> tuple[int, int, int] | None:
        """Return a record's place and size, and the generation in which those hold."""
        words = self._words
        generation = words[_GENERATION]
        if not (node := self._find(key)[1]):
            return None
        place, size = words[node + _PLACE], words[node + _SIZE]
        # The generation changes before any space is reused. So whatever was read before it is
        # seen unchanged is intact: first the size, then the record.
        light_fence()
        return (place, size, generation) if words[_GENERATION] == generation else None

    def _read(self, target: memoryview, place: int, generation: int) -> bool:
        self.block.read_into(target, place)
        light_fence()
        return self._words[_GENERATION] == generation

    def get(
        self, key: int, start: int = 0, stop: int | None = None, *, is_aligned: bool = True
    ) -> memoryview | None:
        """Return a private copy of that part of the record."""
        if (found := self._locate(key)) is None:
            return None
        place, size, generation = found
        size = len(range(size)[start:stop])
        record = aligned_bytes(size).data if is_aligned else np.empty(size, np.uint8).data
        return record if self._read(record, place + start, generation) else None

    def read_into(self, key: int, start: int, target: memoryview) -> bool:
        """Fill the target with a part of the record, and return whether that was possible."""
        if (found := self._locate(key)) is None:
            return False
        place, size, generation = found
        return start + len(target) <= size and self._read(target, place + start, generation)

    def words_of(self, key: int) -> memoryview | None:
        """Return the record itself, for a store of whole words from which nothing is removed."""
        if not (node := self._find(key)[1]):
            return None
        light_fence()
        place, size = self._words[node + _PLACE : node + _CHILDREN]
        return self._words[place // _WORD : (place + size) // _WORD]

    def keys(self) -> Iterator[int]:
        words = self._words
        nodes = range(self._nodes, words[_NEXT_NODE], _NODE_WORDS)
        return (words[x + _KEY_HIGH] << 64 | words[x + _KEY_LOW] for x in nodes)

    def put(self, key: int, parts: Sequence[Any], clears: int) -> bool:
        """Keep the record, unless `self.clears` has changed. Return False if there is no room."""
        size = sum(map(len, parts))
        with self._lock.holding(_WRITER_BYTE):
            if key in self or self.clears != clears:
                return True
            if not self.has_room(size) or self._memory_is_short(size):
                return False
            is_kept = self._append(key, parts, size)
            self._report()
        return is_kept

    def _append(self, key: int, parts: Sequence[Any], size: int) -> bool:
        words = self._words
        node, place = words[_NEXT_NODE], words[_RECORDS] - size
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
        words[_MIN_SIZE] = min(words[_MIN_SIZE] or size, size)
        words[_RECORDS], words[_NEXT_NODE] = place, node + _NODE_WORDS
        light_fence()
        words[self._find(key)[0]] = node
        return True

    def _memory_is_short(self, size: int) -> bool:
        """Return whether memory is short, measuring it at first and after each step of growth."""
        keep_free, step = self._words[_KEEP_FREE], _CHECK_MEMORY_EVERY
        is_due = not len(self) or self.used % step + size + _NODE_WORDS * _WORD >= step
        return bool(keep_free) and is_due and limits.free_memory() - size < keep_free

    def _node_table(self) -> np.ndarray[Any, Any]:
        nodes = self._words[self._nodes : self._words[_NEXT_NODE]]
        return np.frombuffer(nodes, np.uint64).reshape(-1, _NODE_WORDS)

    def _truncate(self, count: int) -> None:
        """Keep only the oldest records. A node's children are all newer than it is."""
        # Each step leaves a valid store, in case the process dies before the next.
        words, kept = self._words, self._node_table()[:count]
        end = self._nodes + count * _NODE_WORDS
        roots = np.frombuffer(words[self._roots : self._nodes], np.uint64)
        for links in roots, kept[:, _CHILDREN:]:
            links[links >= end] = 0
        light_fence()
        words[_GENERATION] += 1
        light_fence()
        words[_NEXT_NODE] = end
        words[_RECORDS] = int(kept[-1, _PLACE]) if count else self.size

    def _release_gap(self) -> None:
        self._mapping.discard_pages(self._words[_NEXT_NODE] * _WORD, self._words[_RECORDS])
        self._report()

    def clear(self) -> None:
        with self._lock.holding(_WRITER_BYTE):
            self._words[_CLEARS] += 1
            self._truncate(0)
            self._words[_MIN_SIZE] = 0
            self._release_gap()

    def drop(self, keys: Container[int]) -> None:
        """Remove those records, and move the newer ones up into their space."""
        with self._lock.holding(_WRITER_BYTE):
            first = next((at for at, key in enumerate(self.keys()) if key in keys), len(self))
            rest = self._node_table()[first:, :_CHILDREN].tolist()
            # A writer that was killed may have left a node that nothing points to, which is whole.
            self._truncate(first)
            for low, high, place, size in rest:
                if (key := high << 64 | low) not in keys and key not in self:
                    self.block.read_into(record := memoryview(bytearray(size)), place)
                    self._append(key, [record], size)
            self._release_gap()

    def is_above(self, free: int) -> bool:
        """Return whether it should give memory back when the machine has that much free."""
        return free < self._words[_KEEP_FREE] // 2 and len(self) > 0

    def give_back(self) -> None:
        """Remove the newest records until `keep_free` bytes are free again, or none are left."""
        with self._lock.holding(_WRITER_BYTE):
            if self.is_above(free := limits.free_memory()):
                limit = self._words[_RECORDS] + self._words[_KEEP_FREE] - free
                self._truncate(int(np.count_nonzero(self._node_table()[:, _PLACE] >= limit)))
                self._release_gap()

    def first_to_warn(self) -> bool:
        """Return True to the first process that asks, and only once."""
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
