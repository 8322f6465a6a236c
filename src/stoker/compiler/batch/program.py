"""Runs a dataset's code for a whole batch, and collates the result. Any process."""

import itertools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler import registry
from stoker.compiler.batch import columns as col
from stoker.compiler.batch.collating import CollateRun, rows_of
from stoker.compiler.batch.columns import ATOMS, Column, name_of, require_plain
from stoker.compiler.batch.containers import is_bare_named_tuple
from stoker.compiler.batch.draws import Draws
from stoker.compiler.batch.keeping import EpochCache
from stoker.compiler.batch.run import DryRun, Lookup, Run, each_branch, halves, rebuilt, whole
from stoker.compiler.errors import Diverged, Unsupported
from stoker.compiler.registry import Guard
from stoker.fetch.interface import Batch
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Empty, Stacker, stacks_by_default

Collate = Callable[[Any], Any]

_dtypes: dict[Any, torch.dtype | None] = {}


@dataclass(slots=True)
class BatchCollator:
    """Returns what `default_collate` would. `outer` is the type of sequence that it is handed."""

    collate: Collate
    empty: Empty | None

    def result(self, run: Run, value: Any, outer: type = list) -> Any:
        """Collate the result of a run."""
        kind = type(value)
        if kind is Column:
            if whole(value, run.size).spec is None:
                return self.objects(value.samples(), outer)
            return self._stacked(value, outer)
        if kind is dict and ATOMS.issuperset(map(type, value)):
            return {key: self.result(run, item) for key, item in value.items()}
        if id(value) in run.made and isinstance(value, (tuple, list)):
            fields = [self.result(run, item, tuple) for item in value]
            return kind(*fields) if hasattr(kind, "_fields") else fields
        require_plain([value])
        return self.collate(outer([value] * run.size))

    def objects(self, values: Sequence[Any], outer: type = list) -> Any:
        """Collate samples that exist as objects, such as a list's items, one field at a time."""
        first, kinds = values[0], set(map(type, values))
        kind = type(first) if len(kinds) == 1 else object
        if kind is torch.Tensor and col.is_ordinary(first):  # stacking runs none of the user's code
            if self.empty is not None and self.collate is _collate_as_in_a_worker:
                return Stacker(self.empty, promotes=True)(values)
            return self.collate(outer(values))
        if kind in col.SCALARS and (spec := col.spec_of(first)) is not None:
            return self._stacked(Column(len(values), spec, None, list(values)), outer)
        if kind is np.ndarray and first.nbytes <= col.MAX_SAMPLE_BYTES:
            if (column := Column.of(list(values))).pack() is not None:
                return self._stacked(column, outer)
        elif kind is dict and ATOMS.issuperset(map(type, first)):
            return {key: self.objects(list(map(operator.itemgetter(key), values))) for key in first}
        elif kind in (tuple, list) or is_bare_named_tuple(kind):
            fields = [self.objects(field, tuple) for field in zip(*values, strict=True)]
            return fields if kind in (tuple, list) else kind(*fields)
        require_plain(values)
        return self.collate(outer(values))

    def _stacked(self, column: Column, outer: type) -> Any:
        spec: Any = column.spec
        if (dtype := _dtype_for(spec, column, self.collate)) is None:
            require_plain(column.samples())
            return self.collate(outer(column.samples()))
        shape = column.size, *spec.shape
        out = self.empty(shape, dtype) if self.empty is not None and spec.shape else None
        if out is None:
            out = torch.empty(*shape, dtype=dtype)
        column.write(col.view_of(out))
        return out


def _dtype_for(spec: col.ArraySpec, column: Column, collate: Collate) -> torch.dtype | None:
    """Return the batch's dtype, if collating only copies such samples into a contiguous tensor."""
    stack = torch_internals.collate_registry.get(torch.Tensor)
    key = spec, collate, type(stack), torch.get_default_dtype()
    # How a subclass of `Tensor` is stacked can change while a program runs.
    if key not in _dtypes or torch.Tensor in spec.kind.__mro__[1:]:
        dtype = None
        if spec.dtype in col.TO_TORCH and spec.kind not in (list, tuple):
            batch = collate(col.build(spec, column.array()[[0, 0]]))
            is_copy = type(batch) is torch.Tensor and batch.dtype is col.TO_TORCH[spec.dtype]
            if is_copy and batch.stride() == torch.empty(2, *spec.shape, device="meta").stride():
                dtype = batch.dtype
        _dtypes[key] = dtype
    return _dtypes[key]


class _Splitter:
    """Makes the samples as eager execution gives them, down to the memory that they share.

    For a run of the collate function, arrays become rows, and the containers are that run's own.
    """

    def __init__(self, run: Run, collating: CollateRun | None = None) -> None:
        self._run, self._collating, self._seen = run, collating, set[Any]()
        self.has_rows = False

    def samples(self, value: Any) -> list[Any]:
        run, kind = self._run, type(value)
        if kind is Column:
            if self._collating is not None and (rows := rows_of(whole(value, run.size))):
                self.has_rows = True
                return rows
            return _own_samples(run, whole(value, run.size), self._seen)
        if id(value) not in run.made:
            if kind not in ATOMS:
                raise _not_its_own(f"all samples hold one {name_of(kind)}")
            return [value] * run.size
        if id(value) in self._seen:
            raise _not_its_own("a sample holds one container twice")
        self._seen.add(id(value))
        containers = self._containers(value)
        if self._collating is not None:
            self._collating.made.update(zip(map(id, containers), containers, strict=True))
        return containers

    def _containers(self, value: Any) -> list[Any]:
        size = self._run.size
        fields = value if isinstance(value, (tuple, list, dict)) else vars(value)
        parts = [*map(self.samples, fields.values() if type(fields) is dict else fields)]
        rows = zip(*parts, strict=True) if parts else [()] * size
        if type(value) is dict:
            return list(map(dict, map(zip, itertools.repeat(value), rows)))
        if fields is value:
            return [rebuilt(value, row) for row in rows]
        records = [object.__new__(type(value)) for _ in range(size)]
        for record, row in zip(records, rows, strict=True):
            vars(record).update(zip(fields, row, strict=True))
        return records


def _own_samples(run: Run, column: Column, seen: set[Any]) -> list[Any]:
    spec = column.spec
    if spec.is_scalar if spec else column.kinds() <= ATOMS:
        return column.samples()
    aliases = run.aliases_of(column).keys()
    is_apart = seen.isdisjoint(aliases)
    seen.add(id(column))
    if column.is_original and is_apart:
        return column.samples()
    if not column.is_owned or not is_apart or run.has_memory_map:
        raise _not_its_own("a sample may be a view of the dataset, or of another of its parts")
    if spec is not None and not spec.is_dense:
        raise _not_its_own("a sample is a view with gaps")
    if spec is not None and spec.kind is torch.Tensor:
        # Unlike tensors over arrays, these can be resized.
        rows = torch.from_numpy(column.array().copy())
        return [rows.new_empty_strided(spec.shape, spec.strides).copy_(row) for row in rows]
    return column.samples()


def _not_its_own(reason: str) -> Unsupported:
    cure = "use the default collate, or copy it"
    return Unsupported(f"{reason}, which collate_fn could tell", cure)


_COLLATE_CALLS = Guard((torch, name) for name in ("stack", "tensor", "as_tensor"))
_promoting = Stacker(lambda *_: None, promotes=True)


def has_unpatched_collate() -> bool:
    """Return whether `default_collate`, and what it calls, are torch's own."""
    return torch_internals.has_unpatched_entries() and _COLLATE_CALLS.holds()


def _collate_as_in_a_worker(samples: Any) -> Any:
    registry = torch_internals.collate_registry | {torch.Tensor: _promoting}
    return torch_internals.collate_by(samples, collate_fn_map=registry)


class Program:
    def __init__(self, spec: FetchSpec, seeder: PieceSeeder | None, lookup: Lookup) -> None:
        registry.load()
        self.spec, self.lookup, self.draws = spec, lookup, Draws(seeder)
        self.cache: EpochCache | None = None
        self._collate_state: Any = None
        self._follows_collate: bool | None = None
        """Whether the user's collate function can be run on rows, once that has been tried."""
        self._collates = self.has_learnt = False
        """Whether the last run used a kernel on arguments of a kind new to this process."""
        self.collate = _collate_as_in_a_worker if spec.dynamic else torch.utils.data.default_collate

    @property
    def collates(self) -> bool:
        """Whether a run can return the batch, and not samples that are still to be collated."""
        entries = torch_internals.collate_registry
        callees = torch_internals.collate_module.collate, torch.stack, torch.tensor, torch.as_tensor
        if (entries, callees) != self._collate_state:
            self._collate_state = entries.copy(), callees
            self._collates = has_unpatched_collate() and stacks_by_default(self.spec)
        return self._collates

    def run(self, number: int, indices: Sequence[Any], empty: Empty | None, collates: bool) -> Any:
        """Return a `Batch`, or else its samples. After an error, the generators are as before."""
        draws = self.draws
        for _ in range(3):
            try:
                draws.begin(number, indices)
                result = self._run(indices, empty, collates, None)
            except BaseException as error:
                draws.undo()
                if self.cache is not None:
                    self.cache.undo()
                if draws.is_off_plan and isinstance(error, Exception):
                    raise Unsupported("it fails for some draws") from None
                raise
            if draws.settle():
                return result
        raise Unsupported("what it draws depends on what it has drawn", "draw in a fixed order")

    def try_out(self, indices: Sequence[Any], dry_run: DryRun) -> None:
        """Record in `dry_run` what a run meets. No generator moves."""
        self.draws.reset()
        self._run(indices, None, self.collates, dry_run)

    def _run(
        self, indices: Sequence[Any], empty: Empty | None, collates: bool, dry_run: DryRun | None
    ) -> Any:
        if [read() for read in torch_internals.MODE_READERS] != torch_internals.NO_MODES:
            raise Unsupported("a mode of torch is on, such as a default device")
        run = Run(len(indices), self.lookup, self.draws, dry_run)
        if self.cache is not None:
            run.cache = self.cache
            self.cache.begin_run()
        # Whether such a case warns, raises or passes depends on the library, so it runs eagerly.
        with np.errstate(all="raise"):
            value = self._samples(run, indices)
            if self.draws.asked and self.spec.reads_whole:
                raise Unsupported("a StackDataset draws for one of its parts after another")
            if collates:
                result: Any = Batch(BatchCollator(self.collate, empty).result(run, value))
            else:
                result = self._through_collate_fn(run, value) or _Splitter(run).samples(value)
        self.has_learnt = run.has_learnt
        return result

    def _through_collate_fn(self, run: Run, value: Any) -> Batch | None:
        """Return what the user's collate function makes of rows, or None if it needs samples."""
        if self._follows_collate is False:
            return None
        self._follows_collate = bool(self._follows_collate)
        splitter = _Splitter(run, collating := CollateRun(run))
        try:
            samples = splitter.samples(value)
            if not splitter.has_rows:
                return None
            batch = collating.collated(self.spec.collate_fn, samples)
        except (Unsupported, Diverged, Exception):  # the real function raises any real error
            return None
        self._follows_collate = True
        if run.dry_run is not None and collating.dry_run is not None:
            run.dry_run.steps |= collating.dry_run.steps
        return Batch(batch)

    def _samples(self, run: Run, batch: Sequence[Any]) -> Any:
        """Index the dataset. Each try gets a new index column, since the code may change it."""
        indices = batch if run.positions is None else [batch[at] for at in run.positions.tolist()]
        index = Column.of(list(indices))
        if set(map(type, indices)) == {int}:
            index.spec, index.is_original = col.INTEGER, False
        try:
            return run.getitem(self.lookup.root(self.spec.dataset), index)
        except Diverged as split:
            branches = halves(split.args[0])
        run.draws.cursor = 0
        return each_branch(run, branches, lambda _: self._samples(run, batch))

    def one(self, index: Any) -> Any:
        """Return one sample, computed by the libraries' own functions on what `lookup` holds."""
        run = Run(1, self.lookup, self.draws, None)
        run.is_scalar = True
        try:
            return run.getitem(self.lookup.root(self.spec.dataset), index)
        except Unsupported as refusal:
            raise RuntimeError(
                f"The compiled dataset cannot go on, because {refusal.reason}. This is a fault in "
                "stoker: please report it, and pass compile=False meanwhile."
            ) from None
