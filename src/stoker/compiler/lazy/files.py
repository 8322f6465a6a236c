"""How a lazy run gets at its files: the cache, and reading ahead. Any process."""

import collections
import contextlib
import numbers
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import IO, Any, Protocol

from stoker.compiler.analysis import analyse, predict_paths
from stoker.compiler.graph.keeping import Keeper
from stoker.compiler.graph.sources import (
    Origin,
    RecordCache,
    Source,
    changed_ns,
    link_key,
    status_of,
)
from stoker.fetch.interface import Task
from stoker.metrics import clock
from stoker.system.processes import context_switches

SLOW_SECONDS = 0.001
_TIMED_READS = 3
_EXACT_TIMINGS = 8
"""The number of quick steps after which only the clock is read, which spares system calls."""
_READS_AHEAD = 2048
"""How many samples are read ahead before the storage is timed again."""
_open: Any = open


class FileFetcher(Protocol):
    """The storage's `ReadAhead`, which the compiler does not import."""

    max_files: int

    def begin(self, path: Any) -> Any: ...

    def take(self, fetch: Any, path: Any) -> int | None: ...

    def drop(self, fetch: Any) -> None: ...

    def close(self) -> None: ...


Readers = Callable[[Callable[[IO[bytes]], bool], bool], FileFetcher]
Position = tuple[int, int]
"""A batch's number, and a position in it."""


class Files:
    """Opens and reads a run's files, times the storage, and reads ahead if that is slow."""

    def __init__(self, dataset: Any, cache: RecordCache | None, readers: Readers | None) -> None:
        self.cache, self.is_slow = cache, False
        self.keeper = None if cache is None else Keeper(dataset, cache)
        self._dataset, self._readers = dataset, readers
        self._ahead: FileFetcher | None = None
        self._waits: collections.deque[float] = collections.deque(maxlen=_TIMED_READS)
        self._waited: float | None = None
        self._samples_left, self._exact_timings_left = 0, _EXACT_TIMINGS
        self._tasks: dict[int, Any] = {}
        self._next: Position = 0, 0
        self._begun: dict[Position, dict[Any, Any]] = {}
        self._own: dict[Any, Any] = {}
        self._kinds: set[str] = set()
        self._sample: tuple[Any, int, int] = None, 0, 0
        self._new_sources = self.fetches_taken = 0
        self._scratch = contextlib.ExitStack()

    @property
    def matters(self) -> bool:
        """Whether readers other than Pillow's have anything to gain."""
        return self.cache is not None or self.is_slow

    @property
    def sample_name(self) -> str:
        """A name for the current sample, which it also has in other epochs."""
        index, *place = self._sample
        # Another kind of index may hold an epoch or a seed, so its place in the epoch is used.
        is_plain = isinstance(index, (numbers.Integral, str))
        return str(index) if is_plain else f"{self.cache and self.cache.rank} {place}"

    def expect(self, tasks: Iterable[Task]) -> None:
        self._tasks.update((task.number, task.indices) for task in tasks if not task.singly)

    def begin_sample(self, task: Task, position: int, index: Any) -> None:
        self._sample, self._new_sources = (index, task.number, position), 0
        if self._waited is not None:
            self._waits.append(self._waited)
            self._waited = None
            if len(self._waits) == _TIMED_READS:
                self.is_slow = sorted(self._waits)[_TIMED_READS // 2] > SLOW_SECONDS
                self._samples_left = _READS_AHEAD if self.is_slow else 0
                if self.keeper is not None:
                    self.keeper.is_slow = self.is_slow
        if self._samples_left or self._begun or self._own:
            self._read_ahead(task, position)
        elif self._tasks:
            self._tasks.clear()

    def _read_ahead(self, task: Task, position: int) -> None:
        if self._readers is None:
            return
        if (ahead := self._ahead) is None:
            ahead = self._ahead = self._readers(self._is_held, analyse(self._dataset).only_reads)
        here, passed = (task.number, position), [self._own]
        passed += [self._begun.pop(x) for x in [x for x in self._begun if x < here]]
        for fetch in (fetch for fetches in passed for fetch in fetches.values()):
            ahead.drop(fetch)
        self._tasks = {x: y for x, y in self._tasks.items() if x > task.number}
        self._tasks[task.number] = task.indices
        if here not in self._begun:
            self._next = here
        room = ahead.max_files - sum(max(1, len(x)) for x in self._begun.values())
        for number in sorted(x for x in self._tasks if x >= self._next[0]):
            indices, start = self._tasks[number], self._next[1] if number == self._next[0] else 0
            for at in range(start, len(indices) if hasattr(indices, "__getitem__") else 0):
                if room <= 0 or not self._samples_left:
                    break
                if (number, at) not in self._begun:
                    found = predict_paths(self._dataset, indices[at])[:room]
                    self._begun[number, at] = {path: ahead.begin(path) for path in found}
                    room, self._samples_left = room - max(1, len(found)), self._samples_left - 1
                self._next = number, at + 1
        self._own = self._begun.pop(here, {})
        if self._own:
            self._waits.clear()

    def _is_held(self, file: IO[bytes]) -> bool:
        """Return whether the file has a link. The readers' threads call this."""
        if (cache := self.cache) is None or (status := status_of(file)) is None:
            return False
        keys = (
            link_key(file.name, file.fileno(), status, reader, cache)
            for reader in tuple(self._kinds)
        )
        return any(key and cache.get(key) for key in keys)

    def timed(self, step: Callable[[], Any]) -> Any:
        """Run a step, and count its time off the processor as waiting for the storage.

        A thread that was preempted and never blocked has waited only for a core.
        """
        if self._samples_left and self._begun:
            return step()
        if not self._exact_timings_left:
            started, result = clock(), step()
            if clock() - started > SLOW_SECONDS / 4:
                self._exact_timings_left = _EXACT_TIMINGS
            return result
        (blocked, preempted), started = context_switches(), clock() - time.thread_time()
        try:
            return step()
        finally:
            waited, now = clock() - time.thread_time() - started, context_switches()
            waited = 0.0 if now[0] == blocked and now[1] > preempted else waited
            self._waited = (self._waited or 0.0) + waited
            is_quick = not self.is_slow and waited < SLOW_SECONDS / 4
            self._exact_timings_left = self._exact_timings_left - 1 if is_quick else _EXACT_TIMINGS

    def has_fetched(self, path: Any) -> bool:
        return bool(self._own) and os.fspath(path) in self._own

    def open(self, path: Any, *arguments: Any, **keywords: Any) -> Any:
        """Call Python's `open` for reading, on the descriptor that was fetched if there is one."""
        if self._ahead is not None and self.has_fetched(path):
            self.fetches_taken += 1
            descriptor = self._ahead.take(self._own.pop(os.fspath(path)), path)
            if descriptor is not None:
                spare = [descriptor]
                try:
                    return _open(path, *arguments, **keywords, opener=lambda *_: spare.pop())
                finally:
                    for unused in spare:
                        os.close(unused)
        return self.timed(lambda: _open(path, *arguments, **keywords))

    def recall(self, file: IO[bytes], reader: str) -> Source | None:
        self._kinds.add(reader)
        if self.cache is None or (status := status_of(file)) is None:
            return None
        source = Source.recall(file.name, file.fileno(), status, reader, self.cache)
        return source and self._with_origin(source, status, reader)

    def recall_by_name(self, name: str, status: os.stat_result, reader: str) -> Source | None:
        self._kinds.add(reader)
        source = None if self.cache is None else Source.recall_by_name(name, reader, self.cache)
        return source and self._with_origin(source, status, reader)

    def read(self, file: IO[bytes], reader: str) -> Source:
        status = None if self.cache is None else status_of(file)
        source = self.timed(lambda: Source.read(file, status, reader, self.cache))
        return self._with_origin(source, status, reader)

    def _with_origin(self, source: Source, status: os.stat_result | None, reader: str) -> Source:
        """Mark contents that may never recur: any but those of a file older than the cache."""
        cache = self.cache
        if cache is not None and (status is None or changed_ns(status) >= cache.opened_ns):
            self._new_sources += 1
            source.origin = Origin(f"{reader} {self._new_sources}", self.sample_name)
        return source

    def scratch_folder(self) -> str:
        """Return a new empty folder, which lasts until `close`."""
        return self._scratch.enter_context(tempfile.TemporaryDirectory(prefix="stoker-"))

    def close(self) -> None:
        self._scratch.close()
        if (ahead := self._ahead) is not None:
            for fetches in self._own, *self._begun.values():
                for fetch in fetches.values():
                    ahead.drop(fetch)
            ahead.close()
        self._ahead, self._own, self._begun = None, {}, {}
