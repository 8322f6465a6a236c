"""The strategy that runs a dataset's code once a batch. Any process."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker.compiler import registry
from stoker.compiler.batch.columns import same
from stoker.compiler.batch.keeping import EpochCache
from stoker.compiler.batch.program import BatchCollator, Program
from stoker.compiler.batch.run import Lookup
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.strategies.collates import through_subsets
from stoker.fetch.interface import Batch, Samples, Task
from stoker.fetch.runner import BatchStrategy, Declined
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.introspect import generators
from stoker.metrics import clock
from stoker.plan import keys
from stoker.torch_internals import has_modes

_COMPARED_SAMPLES = 3
_MAX_EPOCHS = 32  # for one program, which holds every function that it has met
_SEQUENCES = list, tuple, np.ndarray, torch.Tensor


def compare(program: Program, indices: Sequence[Any]) -> float:
    """Compare with eager execution, and return the fastest eager sample's time.

    The vectorised run comes first, and proves that reading the samples has no side effect.
    """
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
    if type(got) is Batch:  # and so the collate function has no side effect either
        got, expected = (
            got.value,
            (program.collate if collates else program.spec.collate_fn)(expected),
        )
    if not is_same or not same(got, expected):
        raise Mismatch("its first samples differ from those of eager loading")
    return seconds


class VectorisedStrategy(BatchStrategy):
    """Reads the dataset afresh for each batch, so a change is seen when torch would see it."""

    name = "vectorised"
    refusals = Unsupported, FloatingPointError
    mismatches = (Mismatch,)
    is_timed = True

    def __init__(self, spec: FetchSpec, seeder: PieceSeeder | None) -> None:
        self._spec, self._seeder = spec, seeder
        self._program: Program | None = None
        self._epochs = 0

    def _make_program(self) -> Program:
        """Take over the last epoch's program, so that no other iterator can, or make a new one."""
        spec, trial = self._spec, self._spec.decision.trials[self.name]
        kept: Any = trial.reusable or (None, None, 0)
        program: Program
        (program, collate_fn, epochs), trial.reusable = kept, None
        if self._seeder is None and collate_fn is spec.collate_fn and epochs < _MAX_EPOCHS:
            registry.load()
            program.spec, self._epochs = spec, epochs
        else:
            program = Program(spec, self._seeder, Lookup())
        self._program = program
        program.cache = None if spec.cache is None else EpochCache(spec.cache)
        return program

    def _collates(self, program: Program) -> bool:
        return program.collates

    def accepts(self, indices: Any) -> bool:
        return type(indices) in _SEQUENCES and getattr(indices, "ndim", 1) > 0 and len(indices) > 1

    def load(self, task: Task, allocator: Allocator | None) -> Batch | Samples:
        program = self._program or self._make_program()
        collates, empty = self._collates(program), None if allocator is None else allocator.empty
        result = program.run(task.number, task.indices, empty, collates)
        self.has_learnt = program.has_learnt
        if self.is_timed and program.cache is not None and program.cache.kept:
            # A cache pays only in later epochs.
            self.is_timed, self.kept = False, (*program.cache.kept.values(),)
        return result if type(result) is Batch else Samples(result, ())

    def undo(self) -> None:
        if self._program is not None:
            self._program.draws.undo()

    def verify(self, task: Task) -> float:
        try:
            return compare(self._program or self._make_program(), task.indices[:_COMPARED_SAMPLES])
        except Exception:
            self.load(task, None)  # which raises the batch's own error, if it has one
            self.undo()
            raise Unsupported("its first samples do not make a batch by themselves") from None

    def close(self) -> None:
        program, self._program = self._program, None
        if program is not None and self._seeder is None:
            del program.spec  # which holds the decision, and so would make a cycle
            program.cache = None
            kept = program, self._spec.collate_fn, self._epochs + 1
            self._spec.decision.trials[self.name].reusable = kept


class ListStrategy(VectorisedStrategy):
    """Collates the items of a plain list, or of subsets of one, without the cost of a run."""

    is_timed = False  # it is about level with eager loading, and a rejection would cost workers

    def load(self, task: Task, allocator: Allocator | None) -> Batch | Samples:
        program = self._program or self._make_program()
        try:
            items, rows = through_subsets(self._spec.dataset, task.indices)
        except Declined:
            items = None
        if type(items) is not list or not program.collates or has_modes():
            return super().load(task, allocator)
        self.has_learnt = False
        collator = BatchCollator(program.collate, None if allocator is None else allocator.empty)
        return Batch(collator.objects(operator.itemgetter(*rows)(items)))
