"""The pipeline for samples that wait, and are proved to draw and change nothing. Runs in a worker.

Threads read the samples at hand, as many at once as the trainer says. They never go on to the next
batch, since nothing is proved of the collate that comes between.
"""

import contextlib
import functools
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import as_completed
from typing import Any

import numpy as np

from stoker.fetch.interface import Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.progress import POSITION, STOP, THREADS, WHOLE_BATCH
from stoker.fetch.stacking import Allocator
from stoker.metrics import clock
from stoker.threads import ThreadPool

MAX_THREADS = 16


@functools.cache
def _readers(_pid: int) -> ThreadPool:
    """Return the process's threads. They outlast an epoch, since starting them is slow."""
    return ThreadPool(MAX_THREADS, "stoker-read")


class OverlappingPipeline(MapPipeline):
    """Reads samples on threads. A failed one is read again in order, and only that error counts."""

    def __init__(self, *arguments: Any, prove: Callable[[], bool]) -> None:
        super().__init__(*arguments)
        self._is_proved = functools.cache(prove)
        self._seconds: dict[int, float] = {}

    def read(self, task: Task, part: range, allocator: Allocator | None) -> Samples:
        progress, threads = self.progress, min(self.progress[THREADS], len(part))
        if threads < 2 or task.singly or task.avoid or not self._is_proved():
            return super().read(task, part, allocator)
        progress[POSITION] = WHOLE_BATCH  # a crash may be any read's
        ready, self._seconds = self._read_together(task.indices, part, threads)

        def fetch(index: int) -> Any:
            at = progress[POSITION]
            return ready.pop(at) if at in ready else self._getitem(index)

        indices = task.indices[part.start : part.stop]
        return self._read_each(fetch, task, indices, part.start, None, self.spec.skips)

    def _read_together(
        self, indices: list[int], part: range, threads: int
    ) -> tuple[dict[int, Any], dict[int, float]]:
        """Return the samples and their seconds by position, up to the first fatal error."""
        unread, on_errors = deque(part), np.geterr()
        samples, seconds = {}, {}
        fatal: list[int] = []

        def read() -> None:
            # Each thread has an error state of its own.
            with np.errstate(**on_errors), contextlib.suppress(IndexError):
                while not (fatal or self.progress[STOP]):
                    at, started = unread.popleft(), clock()
                    try:
                        samples[at] = self._getitem(indices[at])
                    except Exception:
                        if not self.spec.skips:
                            fatal.append(at)
                    seconds[at] = clock() - started

        readers = []
        with contextlib.suppress(RuntimeError):  # the system has no more threads, and fewer will do
            for _ in range(threads):
                readers.append(_readers(os.getpid()).submit(read))
        for _ in as_completed(readers):
            if fatal and all(at in seconds for at in range(part.start, min(fatal))):
                break
        unread.clear()
        return samples, seconds

    def _finish_reading(self, stamps: list[float], start: int) -> list[float]:
        """Count each read's time in full, as it would be in a worker of its own."""
        seconds, self._seconds, extra = self._seconds, {}, 0.0
        for done in range(1, len(stamps) if seconds else 0):
            extra += seconds.get(start + done - 1, 0.0)
            stamps[done] += extra
        return stamps
