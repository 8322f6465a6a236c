"""The pipeline that runs a dataset's code once a batch, or else as written. Any process."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.forms import same
from stoker.compiler.lookup import Lookup
from stoker.compiler.program import Program
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.progress import POSITION, WHOLE_BATCH, Progress
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.introspect import generators
from stoker.metrics import Meter, clock
from stoker.plan import keys

COMPARED = 3
"""Samples that are also read as written: at an epoch's start, and after anything new."""
_SMALL_BATCH = 16
_TIMED_RUN = 2  # the first is slow, as it reads the source
_SEQUENCES = list, tuple, np.ndarray, torch.Tensor


def compare(program: Program, indices: Sequence[Any]) -> None:
    """Raises `Mismatch`. The code as written runs only after it has proved pure for these."""
    collates, draws, dataset = program.collates, program.draws, program.spec.dataset
    got = program.run(0, indices, None, collates)
    try:
        sources = {id(draw.generator): draw.generator for draw in draws.plan}.values()
        after = [generators.state_of(draws.in_use(source)) for source in sources]
    finally:
        draws.undo()
    with generators.Preserved(sources):
        expected: Any = []
        for piece, (start, stop) in enumerate(keys.cut(len(indices))):
            draws.seed(sources, 0, piece, indices[start], real=True)
            expected += [dataset[index] for index in indices[start:stop]]
        is_same = same(after, [generators.state_of(source) for source in sources])
    if not is_same or not same(got, program.collate(expected) if collates else expected):
        raise Mismatch("its first samples differ from those of the code as written")


class CompiledPipeline(MapPipeline):
    def __init__(
        self,
        spec: FetchSpec,
        seeder: PieceSeeder | None,
        progress: Progress,
        meter: Meter,
        warn: Callable[[str], None],
    ) -> None:
        super().__init__(spec, seeder, progress, meter)
        self._program, self._warn = Program(spec, seeder, Lookup()), warn
        self._is_compared = False
        self._pause: float = 0
        """The batches to run as written before the next try."""
        self._refusals = self._runs = 0
        self._to_beat: float | None = None

    def run(self, task: Task, allocator: Allocator | None) -> Batch:
        indices = task.indices
        if self._pause > 0 or task.singly or task.avoid or not _is_sequence(indices):
            self._pause -= 1
            return super().run(task, allocator)
        if self._to_beat is not None:
            return self._race(task, allocator)
        started, fault, program = clock(), None, self._program
        self._progress[POSITION], collates = WHOLE_BATCH, program.collates
        try:
            result = self._compiled(task, allocator, collates)
        except Unsupported:
            self._refusals += 1
            self._pause = 8**self._refusals - 1
        except FloatingPointError:
            self._refusals += 1
            self._pause = 2**self._refusals - 2
        except Mismatch as mismatch:
            self._give_up(str(mismatch))
        except Exception as error:
            fault = traceback.format_exception_only(error)[0].strip()
        else:
            self._meter.count(clock() - started, len(indices), batches=collates)
            batch = Batch(result) if collates else self.collate(task, [Samples(result, ())], None)
            self._runs, self._refusals = self._runs + 1, 0
            if self._runs == _TIMED_RUN and (program.is_laborious or len(indices) < _SMALL_BATCH):
                self._to_beat = (clock() - started) / len(indices)
            return batch
        # If the error is the dataset's own, this raises it too.
        batch = super().run(task, allocator)
        if fault is not None and not batch.skips:
            self._give_up(f"it raised an error that the code as written does not ({fault})")
        return batch

    def _compiled(self, task: Task, allocator: Allocator | None, collates: bool) -> Any:
        program, indices = self._program, task.indices
        empty = allocator.empty if allocator is not None else None
        result = program.run(task.number, indices, empty, collates)
        if self._is_compared and not program.has_learnt:
            return result
        program.draws.undo()
        has_drawn = bool(program.draws.plan)
        try:
            compare(program, indices[:COMPARED])
        except Exception:
            raise Unsupported("its first samples do not make a batch by themselves") from None
        self._is_compared = True
        return program.run(task.number, indices, empty, collates) if has_drawn else result

    def _race(self, task: Task, allocator: Allocator | None) -> Batch:
        """Both ways give the same data, so the quicker one may be chosen by the clock."""
        started, to_beat, self._to_beat = clock(), self._to_beat or 0.0, None
        batch = super().run(task, allocator)
        if (clock() - started) / len(task.indices) < to_beat:
            self._pause = float("inf")
        return batch

    def _give_up(self, reason: str) -> None:
        self._pause = float("inf")
        self._warn(
            f"The dataset runs as written, because in its compiled form {reason}. The data is "
            "right. This is a fault in stoker: please report it. compile=False silences this."
        )


def _is_sequence(indices: Any) -> bool:
    return type(indices) in _SEQUENCES and getattr(indices, "ndim", 1) > 0 and len(indices) > 1
