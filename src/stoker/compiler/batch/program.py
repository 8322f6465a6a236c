"""Runs a dataset's code for a whole batch, and collates the result. Any process."""

import ctypes
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler import registry
from stoker.compiler.batch.columns import (
    ATOMS,
    FROM_TORCH,
    INTEGER,
    MAX_SAMPLE_BYTES,
    TO_TORCH,
    ArraySpec,
    Column,
    build,
    is_ordinary,
    name_of,
    packed_integers,
    require_plain,
    view_of,
)
from stoker.compiler.batch.containers import construct
from stoker.compiler.batch.draws import Draws
from stoker.compiler.batch.objects import is_named_tuple
from stoker.compiler.batch.run import DryRun, Lookup, Run, each_branch, halves, require_whole
from stoker.compiler.errors import Diverged, Unsupported
from stoker.compiler.registry import Guard
from stoker.fetch.seeding import PieceSeeder
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Empty, Stacker, stacks_by_default

Collate = Callable[[Any], Any]

_MAX_SMALL_BYTES = 32 << 10  # copying so few twice is quicker than making an array over the batch
_dtypes: dict[Any, torch.dtype | None] = {}


def collated(
    run: Run, value: Any, collate: Collate, empty: Empty | None, outer: type = list
) -> Any:
    """Return what `default_collate` would. `outer` is the type of sequence that it is handed."""
    kind = type(value)
    if kind is Column:
        require_whole(value.size, run.size)
        return _stacked(run, value, collate, empty, outer)
    if kind is dict and set(map(type, value)) <= ATOMS:
        return {key: collated(run, item, collate, empty) for key, item in value.items()}
    if (kind is tuple or kind is list) and id(value) in run.made:
        return [collated(run, item, collate, empty, tuple) for item in value]
    if id(value) in run.made and hasattr(kind, "_fields"):
        return kind(*[collated(run, item, collate, empty, tuple) for item in value])
    require_plain([value])
    return collate(outer([value] * run.size))


def _stacked(run: Run, column: Column, collate: Collate, empty: Empty | None, outer: type) -> Any:
    if column.spec is None:
        return _collated_objects(run, column.samples(), collate, empty, outer)
    if (dtype := _dtype_for(spec := column.spec, column, collate)) is None:
        require_plain(column.samples())
        return collate(outer(column.samples()))
    shape = column.size, *spec.shape
    out = empty(shape, dtype) if empty is not None and spec.shape else None
    if out is None:
        out = torch.empty(*shape, dtype=dtype)
    data = column.data
    if (
        data is not None
        and data.dtype == spec.dtype
        and data.nbytes == out.nbytes <= _MAX_SMALL_BYTES
    ):
        ctypes.memmove(out.data_ptr(), data.tobytes(), data.nbytes)
    else:
        column.write(view_of(out))
        run.deferred.pop(column.writer, None)  # type: ignore[arg-type]
    return out


def _collated_objects(
    run: Run, values: Sequence[Any], collate: Collate, empty: Empty | None, outer: type
) -> Any:
    """Collate samples that exist as objects, such as the items of a list, one field at a time."""
    first, kinds = values[0], set(map(type, values))
    kind = kinds.pop() if len(kinds) == 1 else None
    if kind is torch.Tensor and is_ordinary(first):  # stacking runs none of the user's code
        if empty is not None and collate is _collate_as_in_a_worker:
            return Stacker(empty, promotes=True)(values)
        return collate(outer(values))
    is_named = isinstance(first, tuple) and hasattr(kind, "_fields") and is_named_tuple(type(first))
    if (kind is tuple or kind is list or is_named) and len(set(map(len, values))) == 1:
        fields = [
            _collated_objects(run, x, collate, empty, tuple) for x in zip(*values, strict=True)
        ]
        return construct(run, type(first), *fields) if is_named else fields
    if kind is dict and ATOMS.issuperset(map(type, first)):
        named = {key: list(map(operator.itemgetter(key), values)) for key in first}
        return {key: _collated_objects(run, x, collate, empty, list) for key, x in named.items()}
    is_small = kind in ATOMS or (kind is np.ndarray and first.nbytes <= MAX_SAMPLE_BYTES)
    if is_small and (column := Column.of(list(values))).pack() is not None:
        return _stacked(run, column, collate, empty, outer)
    require_plain(values)
    return collate(outer(values))


def _dtype_for(spec: ArraySpec, column: Column, collate: Collate) -> torch.dtype | None:
    """Return the batch's dtype, if collating only copies such samples into a contiguous tensor."""
    key = (
        spec,
        collate,
        type(torch_internals.collate_registry.get(torch.Tensor)),
        torch.get_default_dtype(),
    )
    # How a subclass of `Tensor` is stacked can change while a program runs.
    if key not in _dtypes or torch.Tensor in spec.kind.__mro__[1:]:
        dtype = None
        if spec.dtype in TO_TORCH and spec.kind not in (list, tuple):
            batch = collate(build(spec, column.array()[[0, 0]]))
            is_copy = type(batch) is torch.Tensor and FROM_TORCH.get(batch.dtype) == spec.dtype
            if is_copy and batch.stride() == torch.empty(2, *spec.shape, device="meta").stride():
                dtype = batch.dtype
        _dtypes[key] = dtype
    return _dtypes[key]


def samples(run: Run, value: Any) -> list[Any]:
    """Return the samples as eager execution gives them, down to the memory that they share."""
    return _each(run, value, set())


def _each(run: Run, value: Any, seen: set[Any]) -> list[Any]:
    kind = type(value)
    if kind is Column:
        require_whole(value.size, run.size)
        return _own_samples(run, value, seen)
    if id(value) not in run.made:
        if kind not in ATOMS:
            raise _not_its_own(f"all samples hold one {name_of(kind)}")
        return [value] * run.size
    if id(value) in seen:
        raise _not_its_own("a sample holds one container twice")
    seen.add(id(value))
    fields = value if isinstance(value, (tuple, list, dict)) else vars(value)
    parts = [_each(run, x, seen) for x in (fields.values() if type(fields) is dict else fields)]
    rows = zip(*parts, strict=True) if parts else [()] * run.size
    if kind is dict:
        return [dict(zip(value, row, strict=True)) for row in rows]
    if kind is list:
        return list(map(list, rows))
    if isinstance(value, tuple):
        return [tuple.__new__(kind, row) for row in rows]
    records = [object.__new__(kind) for _ in range(run.size)]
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
    if column.memory is None or not is_apart or run.has_memory_map:
        raise _not_its_own("a sample may be a view of the dataset, or of another of its parts")
    if spec is not None and not spec.is_dense:
        raise _not_its_own("a sample is a view with gaps")
    if spec is not None and spec.kind is torch.Tensor:
        # Unlike tensors over arrays, these can be resized.
        rows = torch.from_numpy(column.array().copy()).unbind()
        empty = functools.partial(
            torch.empty_strided, spec.shape, spec.strides, dtype=rows[0].dtype
        )
        return [empty().copy_(row) for row in rows]
    return column.samples()


def _not_its_own(reason: str) -> Unsupported:
    return Unsupported(
        f"{reason}, which collate_fn could tell", "use the default collate, or copy it"
    )


_COLLATE_CALLS = Guard((torch, name) for name in ("stack", "tensor", "as_tensor"))
_promoting = Stacker(lambda *_: None, promotes=True)


def has_unpatched_collate() -> bool:
    """Return whether `default_collate`, and what it calls, are torch's own."""
    return torch_internals.has_unpatched_entries() and _COLLATE_CALLS.holds()


def _collate_as_in_a_worker(samples: Any) -> Any:
    registry = torch_internals.collate_registry | {torch.Tensor: _promoting}
    return torch_internals.collate_by(samples, collate_fn_map=registry)


def _index_column(indices: Sequence[Any]) -> Column:
    column, kinds = Column.of(list(indices)), set(map(type, indices))
    if kinds == {int} and (data := packed_integers(indices)) is not None:
        column.spec, column.data, column.is_original = INTEGER, data, False
    column.is_varied = not kinds <= ATOMS
    return column


class Program:
    def __init__(self, spec: FetchSpec, seeder: PieceSeeder | None, lookup: Lookup) -> None:
        registry.load()
        self.spec, self.lookup, self.draws = spec, lookup, Draws(seeder)
        self._collate_state: Any = None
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
        """Return the batch, or else its samples. After an error, the generators are as before."""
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
        """Record in `dry_run` what a run meets. No generator moves."""
        self.draws.reset()
        self._run(indices, None, self.collates, dry_run)

    def _run(
        self, indices: Sequence[Any], empty: Empty | None, collates: bool, dry_run: DryRun | None
    ) -> Any:
        if [read() for read in torch_internals.MODE_READERS] != torch_internals.NO_MODES:
            raise Unsupported("a mode of torch is on, such as a default device")
        run = Run(len(indices), self.lookup, self.draws, np.geterr(), dry_run)  # type: ignore[arg-type]
        # Whether such a case warns, raises or passes depends on the library, so it runs eagerly.
        with np.errstate(all="raise"):
            value = self._samples(run, indices)
            if self.draws.asked and self.spec.reads_whole:
                raise Unsupported("a StackDataset draws for one of its parts after another")
            result = collated(run, value, self.collate, empty) if collates else samples(run, value)
            for column in list(run.deferred.values()):
                if column.writer is not None:
                    column.array()  # for its errors
        self.has_learnt = run.has_learnt
        return result

    def _samples(self, run: Run, batch: Sequence[Any]) -> Any:
        """Index the dataset. Each try gets a new index column, since the code may change it."""
        indices = batch if run.positions is None else [batch[at] for at in run.positions.tolist()]
        try:
            dataset = self.lookup.root(self.spec.dataset)
            return run.getitem(dataset, _index_column(indices))
        except Diverged as split:
            branches = halves(split.args[0])
        run.draws.cursor = 0
        return each_branch(run, branches, lambda _: self._samples(run, batch))

    def one(self, index: Any) -> Any:
        """Return one sample, computed by the libraries' own functions on what `lookup` holds."""
        run = Run(1, self.lookup, self.draws, {}, is_scalar=True)
        try:
            return run.getitem(self.lookup.root(self.spec.dataset), index)
        except Unsupported as refusal:
            raise RuntimeError(
                f"The compiled dataset cannot go on, because {refusal.reason}. This is a fault in "
                "stoker: please report it, and pass compile=False meanwhile."
            ) from None
