"""The pipeline of a dataset that reads a whole batch in `__getitems__`. Any process."""

import operator
from typing import Any

from stoker.fetch.interface import Samples, Task
from stoker.fetch.map_style import MapPipeline, summary
from stoker.fetch.progress import POSITION, WHOLE_BATCH
from stoker.fetch.stacking import Allocator
from stoker.metrics import clock


class GetitemsPipeline(MapPipeline):
    """Calls `__getitems__`. A read that has skips holds the good indices in place of samples."""

    def _read_all(self, task: Task, indices: Any, allocator: Allocator | None) -> Samples:
        # After a crash this shows which index caused it. If none does, the batch comes as usual.
        if task.singly and (tried := self._try_each(task)).skips and self.spec.skips:
            return tried
        self.progress[POSITION], started = WHOLE_BATCH, clock()
        try:
            samples = self._getitems(indices)
        except Exception:
            if not self.spec.skips:
                raise
            tried = self._try_each(task)
            return tried if tried.skips else Samples(self._read_again(tried.values), [])
        self.meter.count(clock() - started, operator.length_hint(indices))
        return Samples(samples, [])

    def _getitems(self, indices: Any) -> Any:
        return self.spec.dataset.__getitems__(indices)

    def _try_each(self, task: Task) -> Samples:
        def try_index(index: Any) -> Any:
            self.spec.dataset.__getitems__([index])
            return index

        task = task._replace(indices=list(task.indices))
        return self._read_each(try_index, task, task.indices, 0, None, may_skip=True)

    def _complete(self, task: Task, read: Samples) -> Any:
        """Return the samples without counting them, since `__getitems__` may give any number."""
        if not read.skips:
            return read.values
        return self._read_again(super()._complete(task, read))

    def _read_again(self, indices: list[Any]) -> Any:
        """Read a batch's good indices in one call, since only the dataset can join them."""
        self.progress[POSITION] = WHOLE_BATCH
        try:
            return self.spec.dataset.__getitems__(indices)
        except Exception as error:
            raise RuntimeError(
                "__getitems__ fails for these indices together, though it reads each by itself, so "
                f"on_error='skip' has no sample to leave out: {summary(error)}. Catch the error "
                "inside __getitems__, or remove that method so that samples are read one by one."
            ) from error
