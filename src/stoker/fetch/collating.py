"""Runs a substitute for the collate function under the strategy runner. Any process."""

from collections.abc import Callable, Sequence
from typing import Any

from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import unwatched
from stoker.fetch.runner import BatchStrategy, Runner
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.metrics import Meter


class _OnlyCollating(MapPipeline):
    """A pipeline whose tasks hold samples in place of indices."""

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        return Batch(self.collate_fn(task.indices))

    def collate(self, task: Task, parts: Sequence[Samples], allocator: Allocator | None) -> Batch:
        return Batch(parts[0].values.finish())


class CollateRunner:
    """A collate function that tries a strategy, and falls back on the loader's own function.

    The strategy finds the samples in a task's `indices`, and returns them `Filled`.
    """

    def __init__(
        self, spec: FetchSpec, strategy: BatchStrategy, report: Callable[[ProbeReport], None]
    ) -> None:
        # The pipeline that calls this function keeps the real progress and times.
        eager = _OnlyCollating(spec, None, unwatched(), Meter(float, whole_process=False))
        self._runner = Runner(eager, strategy, None, report)

    def __call__(self, samples: Any) -> Any:
        return self._runner.run(Task(0, samples), None).value
