"""The lazy strategy for a dataset that reads a whole batch in `__getitems__`. Any process."""

import functools
from collections.abc import Callable, Sized
from typing import Any

import torch

from stoker.compiler.lazy.batches import lazy_batch
from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.values import materialise
from stoker.compiler.strategies.records import NAME, RecordRun
from stoker.fetch.decision import KEPT
from stoker.fetch.getitems import GetitemsPipeline
from stoker.fetch.interface import Batch, Task
from stoker.fetch.probe import ProbeReport
from stoker.fetch.runner import SLOWER
from stoker.fetch.stacking import Allocator, stacks_by_default
from stoker.metrics import clock


class TableStrategy(GetitemsPipeline):
    """Runs `__getitems__` and the collate function with their image steps deferred."""

    def __init__(self, *arguments: Any, report: Callable[[ProbeReport], None]) -> None:
        super().__init__(*arguments)
        self._records = RecordRun(self.spec, report)
        self._is_deferring = False

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        records, decision = self._records, self.spec.decision
        size = len(task.indices) if isinstance(task.indices, Sized) else 0
        if task.singly or not size or not records.may_defer:
            return super().run(task, allocator)
        is_timed = self.spec.cache is None and NAME not in decision.verdicts
        is_eager = is_timed and decision.trials[NAME].is_eager_turn
        started, one_offs = clock(), records.run.one_offs
        batch = super().run(task, allocator) if is_eager else self._run_lazily(task, allocator)
        if is_timed and records.run.one_offs == one_offs:
            pays = decision.trials[NAME].record((clock() - started) / size, is_eager=is_eager)
            if pays is not None:
                records.conclude(KEPT if pays else SLOWER)
        return batch

    def _run_lazily(self, task: Task, allocator: Allocator | None) -> Batch:
        records = self._records
        self._is_deferring, records.run.render_threads = True, torch.get_num_threads()
        try:
            with records.batch(len(task.indices)):
                load = functools.partial(super().run, task, allocator)
                batch: Batch = records.read(load, len(task.indices))
        finally:
            self._is_deferring = False
        records.judge()
        return batch

    def _getitems(self, indices: Any) -> Any:
        if not self._is_deferring:
            return super()._getitems(indices)
        return self._records.run.enter(self.spec.dataset.__getitems__, indices)

    def _collate(self, samples: Any, allocator: Allocator | None) -> Any:
        has_quicker_collate = self.collate_fn is not self.spec.collate_fn
        if not self._is_deferring or (has_quicker_collate and not is_open(samples)):
            return super()._collate(materialise(samples), allocator)
        if not stacks_by_default(self.spec) or not is_open(samples, list):
            return self._records.collate(samples)
        with lazy_batch(len(samples.items), allocator, self._records.run.render_threads) as batch:
            if batch is None:
                return self.spec.collate_fn(materialise(samples))
            return batch.collate(self.spec.collate_fn, [*map(batch.add, samples.items)])

    def close(self) -> None:
        self._records.files.close()
