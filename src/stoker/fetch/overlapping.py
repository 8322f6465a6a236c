"""The pipeline for samples that wait, and are proved to draw and change nothing. Any process.

It reads one batch at a time, since nothing is proved of the collate that comes between two.
"""

import contextlib
import functools
import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline, summary
from stoker.fetch.progress import POSITION, STOP, WHOLE_BATCH, Stopped
from stoker.fetch.stacking import Allocator
from stoker.metrics import clock

THREADS = 16
"""For each worker. The tuner adds workers, not threads."""


@functools.cache
def _helpers(_pid: int) -> ThreadPoolExecutor:
    """They outlast an epoch, since starting them costs as much as a batch."""
    return ThreadPoolExecutor(THREADS - 1, "stoker-read")


class OverlappingPipeline(MapPipeline):
    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        if task.singly or task.avoid:
            return self.run_as_written(task, allocator)
        return self.collate(task, [self._read_together(task.indices)], allocator)

    def _read_together(self, indices: list[int]) -> Samples:
        progress, may_skip, on_errors = self._progress, self._spec.skips, np.geterr()
        samples, unread = {}, deque(enumerate(indices))
        errors: dict[int, Exception] = {}

        def read() -> None:
            # Each thread has an error state of its own.
            with np.errstate(**on_errors), contextlib.suppress(IndexError):
                while not progress[STOP] and (may_skip or not errors):
                    position, index = unread.popleft()
                    try:
                        samples[position] = self._getitem(index)
                    except Exception as error:
                        errors[position] = error

        started, helping = clock(), []
        progress[POSITION] = WHOLE_BATCH  # a crash may be any read's
        with contextlib.suppress(RuntimeError):  # the system has no more threads, and fewer will do
            for _ in range(min(THREADS, len(indices)) - 1):
                helping.append(_helpers(os.getpid()).submit(read))
        read()
        for helper in helping:
            helper.result()
        if progress[STOP]:
            raise Stopped
        if errors and not may_skip:
            progress[POSITION] = min(errors)
            raise errors[progress[POSITION]]
        self._meter.count(clock() - started, len(indices))
        skips = [(position, summary(errors[position])) for position in sorted(errors)]
        return Samples([samples[position] for position in sorted(samples)], skips)
