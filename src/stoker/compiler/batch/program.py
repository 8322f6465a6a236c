"""A dataset's code, run for a whole batch at once. Any process."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler import registry
from stoker.compiler.batch import collate
from stoker.compiler.batch.arguments import ATOMS
from stoker.compiler.batch.branches import each_branch
from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.draws import Draws
from stoker.compiler.batch.lookup import Lookup
from stoker.compiler.batch.run import DryRun, Run
from stoker.compiler.batch.specs import NUMBERS, make_spec
from stoker.compiler.errors import Diverged, Unsupported
from stoker.compiler.registry import Guard
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Empty, Stacker, stacks_by_default

_INTEGER = make_spec(int, NUMBERS[int])
_COLLATE_CALLS = Guard((torch, name) for name in ("stack", "tensor", "as_tensor"))
_promoting = Stacker(lambda *_: None, promotes=True)


def has_unpatched_collate() -> bool:
    """Whether `default_collate`, and what it calls, are torch's own."""
    return torch_internals.has_unpatched_entries() and _COLLATE_CALLS.holds()


def _collate_as_in_a_worker(samples: Any) -> Any:
    registry = torch_internals.collate_registry | {torch.Tensor: _promoting}
    return torch_internals.collate_by(samples, collate_fn_map=registry)


def _index_column(indices: Sequence[Any]) -> Column:
    kinds = set(map(type, indices))
    if kinds == {int} and -(1 << 63) < indices[0] < 1 << 63:
        try:
            packed = struct.pack(f"{len(indices)}q", *indices)
        except struct.error:
            return Column.of(list(indices))
        column = Column.over(np.frombuffer(packed, np.int64), _INTEGER)
        column.values = indices if type(indices) is list else list(indices)
        return column
    column = Column.of(list(indices))
    column.is_varied = not kinds <= ATOMS
    return column


class Program:
    def __init__(self, spec: FetchSpec, seeder: PieceSeeder | None, lookup: Lookup) -> None:
        registry.load()
        self.spec, self.lookup, self.draws = spec, lookup, Draws(seeder)
        self.has_learnt = False
        """Whether it met a rule's arguments of a kind that this process had not."""
        self.collate = _collate_as_in_a_worker if spec.dynamic else torch.utils.data.default_collate

    @property
    def collates(self) -> bool:
        return has_unpatched_collate() and stacks_by_default(self.spec)

    def run(self, number: int, indices: Sequence[Any], empty: Empty | None, collates: bool) -> Any:
        """The batch, or else its samples. On an error, the generators are as before."""
        draws = self.draws
        for _ in range(3):
            try:
                draws.begin(number, indices)
                result = self._run(indices, empty, collates, None)
            except BaseException as error:
                draws.undo()
                if draws.is_off_plan and isinstance(error, Exception):
                    raise Unsupported("it fails for some draws") from None
                raise
            if draws.settle():
                return result
        raise Unsupported("what it draws depends on what it has drawn", "draw in a fixed order")

    def try_out(self, indices: Sequence[Any], dry_run: DryRun) -> None:
        """Run it for what it meets. No generator moves."""
        self.draws.reset()
        self._run(indices, None, self.collates, dry_run)

    def _run(
        self, indices: Sequence[Any], empty: Empty | None, collates: bool, dry_run: DryRun | None
    ) -> Any:
        if torch_internals.has_modes():
            raise Unsupported("a mode of torch is on, such as a default device")
        run = Run(len(indices), self.lookup, self.draws, np.geterr(), dry_run)  # type: ignore[arg-type]
        # Whether such a case warns, raises or passes depends on the library, so it runs as written.
        with np.errstate(all="raise"):
            value = self._samples(run, (indices,), {})
            if self.draws.asked and self.spec.reads_whole:
                raise Unsupported("a StackDataset draws for one of its parts after another")
            if collates:
                result = collate.collated(run, value, self.collate, empty)
            else:
                result = collate.samples(run, value)
            for column in list(run.deferred.values()):
                if column.writer is not None:
                    column.array()  # for its errors
        self.has_learnt = run.has_learnt
        return result

    def _samples(self, run: Run, arguments: Any, _keywords: Any) -> Any:
        """The indices are made a column anew each time, since the code may have changed it."""
        (indices,) = arguments
        if run.positions is not None:
            indices = [indices[at] for at in run.positions.tolist()]
        try:
            dataset = self.lookup.root(self.spec.dataset)
            return run.getitem(dataset, _index_column(indices))
        except Diverged as split:
            mask = split.mask
        run.draws.cursor = 0
        return each_branch(run, mask, lambda *_: self._samples(run, arguments, {}), (), {})

    def one(self, index: Any) -> Any:
        """A sample by the libraries' own functions, which `lookup` leads to."""
        run = Run(1, self.lookup, self.draws, {}, is_scalar=True)
        try:
            return run.getitem(self.lookup.root(self.spec.dataset), index)
        except Unsupported as refusal:
            raise RuntimeError(
                f"The compiled dataset cannot go on, because {refusal.reason}. This is a fault in "
                "stoker: please report it, and pass compile=False meanwhile."
            ) from None
