"""The fast path that runs a dataset's code once a batch, or else as written. Any process."""

import functools
import math
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import same
from stoker.compiler.batch.program import Program
from stoker.compiler.batch.run import Lookup
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.probe import ProbeReport
from stoker.fetch.progress import POSITION, WHOLE_BATCH, Progress
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.introspect import generators
from stoker.metrics import Meter, clock
from stoker.plan import keys

COMPARED = 3
"""Samples that are also read as written: at an epoch's start, and after anything new."""
_TIMED_RUN = 2  # the first is slow, as it reads the source
_CLEAR_GAIN = 3  # over a sample as written, whose time from `compare` is only rough
_COLD_SECONDS = 0.01  # about what a new worker's first try costs, so a short epoch does without
_PAUSES = 1, 7, 63, 511  # batches, after so many refusals in a row
_SEQUENCES = list, tuple, np.ndarray, torch.Tensor


def compare(program: Program, indices: Sequence[Any]) -> float:
    """The least that a sample took as written, or `Mismatch`. They have proved pure by then."""
    collates, draws, dataset = program.collates, program.draws, program.spec.dataset
    got = program.run(0, indices, None, collates)
    try:
        sources = {id(draw.generator): draw.generator for draw in draws.plan}.values()
        after = [generators.state_of(draws.in_use(source)) for source in sources]
    finally:
        draws.undo()
    with generators.Preserved(sources):
        expected, seconds = [], math.inf
        for piece, (start, stop) in enumerate(keys.cut(len(indices))):
            draws.seed(sources, 0, piece, indices[start], real=True)
            started = clock()
            expected += [dataset[index] for index in indices[start:stop]]
            seconds = min(seconds, (clock() - started) / (stop - start))
        is_same = same(after, [generators.state_of(source) for source in sources])
    if not is_same or not same(got, program.collate(expected) if collates else expected):
        raise Mismatch("its first samples differ from those of the code as written")
    return seconds


class Compiled:
    """One epoch's. It reports when it has given up."""

    def __init__(
        self,
        spec: FetchSpec,
        seeder: PieceSeeder | None,
        progress: Progress,
        meter: Meter,
        report: Callable[[ProbeReport], None],
        is_cold: bool,
    ) -> None:
        self._spec, self._seeder = spec, seeder
        self._patience = _COLD_SECONDS if is_cold else 0.0
        self._progress, self._meter, self._report = progress, meter, report
        self._as_written: float | None = None
        self._pause = self._refusals = self._runs = 0
        self._to_beat: float | None = None

    @functools.cached_property
    def _program(self) -> Program:
        return Program(self._spec, self._seeder, Lookup())

    def __call__(self, reference: MapPipeline, task: Task, allocator: Allocator | None) -> Batch:
        indices = task.indices
        if self._pause > 0 or task.singly or task.avoid or not _is_sequence(indices):
            self._pause -= 1
            return reference.run_as_written(task, allocator)
        if self._patience > 0:
            started, batch = clock(), reference.run_as_written(task, allocator)
            self._patience -= clock() - started
            return batch
        if self._to_beat is not None:
            return self._race(reference, task, allocator)
        started, fault, collates = clock(), None, self._program.collates
        self._progress[POSITION] = WHOLE_BATCH
        try:
            result = self._compiled(task, allocator, collates)
        except (Unsupported, FloatingPointError):
            self._pause = _PAUSES[min(self._refusals, len(_PAUSES) - 1)]
            self._refusals += 1
            # The first try may have met a file that is opened on first use.
            if self._refusals == 2 and not self._runs:
                self._give_up(reference, "it has a step without a rule")
        except Mismatch as mismatch:
            self._give_up(reference, str(mismatch), is_fault=True)
        except Exception as error:
            fault = traceback.format_exception_only(error)[0].strip()
        else:
            self._meter.count(clock() - started, len(indices), batches=collates)
            if not collates:
                result = reference.collate(task, [Samples(result, ())], None).value
            self._runs, self._refusals = self._runs + 1, 0
            if self._runs == _TIMED_RUN:
                seconds = (clock() - started) / len(indices)
                is_clear = _CLEAR_GAIN * seconds < (self._as_written or 0.0)
                self._to_beat = None if is_clear else seconds
            return Batch(result)
        batch = reference.run_as_written(task, allocator)  # which raises the dataset's own error
        if fault is not None and not batch.skips:
            reason = f"it raised an error that the code as written does not ({fault})"
            self._give_up(reference, reason, is_fault=True)
        return batch

    def _compiled(self, task: Task, allocator: Allocator | None, collates: bool) -> Any:
        program, empty = self._program, allocator.empty if allocator is not None else None
        if self._as_written is not None:
            result = program.run(task.number, task.indices, empty, collates)
            if not program.has_learnt:
                return result
            program.draws.undo()
        try:
            self._as_written = compare(program, task.indices[:COMPARED])
        except Exception:
            program.run(task.number, task.indices, empty, collates)  # for the batch's own error
            program.draws.undo()
            raise Unsupported("its first samples do not make a batch by themselves") from None
        return program.run(task.number, task.indices, empty, collates)

    def _race(self, reference: MapPipeline, task: Task, allocator: Allocator | None) -> Batch:
        """Both ways give the same data, so the quicker one may be chosen by the clock."""
        started, to_beat, self._to_beat = clock(), self._to_beat or 0.0, None
        batch = reference.run_as_written(task, allocator)
        if (clock() - started) / len(task.indices) < to_beat:
            self._give_up(reference, "it measured quicker as written")
        return batch

    def _give_up(self, reference: MapPipeline, reason: str, *, is_fault: bool = False) -> None:
        reference.fast_path = None
        self._report(ProbeReport(uncompiled=reason, is_fault=is_fault))


def _is_sequence(indices: Any) -> bool:
    return type(indices) in _SEQUENCES and getattr(indices, "ndim", 1) > 0 and len(indices) > 1
