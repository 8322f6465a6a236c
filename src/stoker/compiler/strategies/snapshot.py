"""A compiled dataset as it was at `iter()`, for loading in the trainer. Runs in the trainer.

Every branch of the code is run once, and all that it reads is kept: data as copies, and the rest
by name. Later runs read only what was kept, so they neither see a change nor run the user's code.
"""

import collections
import dataclasses
import functools
import gc
import operator
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import ARRAY_TYPES, ATOMS, Column, array_of, build, spec_of
from stoker.compiler.batch.dry_run import INDICES, try_every_branch, try_once
from stoker.compiler.batch.objects import TYPE_HANDLERS, BatchProxy, TypeHandlers
from stoker.compiler.batch.program import Program
from stoker.compiler.batch.run import DryRun, Lookup, Run
from stoker.compiler.errors import Mismatch, Unsupported
from stoker.compiler.strategies.vectorised import VectorisedStrategy, compare
from stoker.fetch.interface import Task
from stoker.fetch.map_style import MapPipeline
from stoker.fetch.progress import Progress
from stoker.fetch.seeding import PieceSeeder, may_borrow_generators
from stoker.fetch.spec import FetchSpec
from stoker.introspect import generators, walk
from stoker.introspect.code import names_in
from stoker.introspect.libraries import is_library
from stoker.introspect.ownership import Ownership
from stoker.metrics import Meter

_MAX_BYTES = 256 << 20  # copying more would delay an epoch by longer than starting workers does
_MANY_ROWS = 64
_CONTAINER_BYTES, _ARRAY_BYTES = 5_000, 50_000
"""How many bytes could be copied in the time that such an object takes, however small it is."""

COPIERS: dict[type, Callable[[Any], tuple[int, Callable[[], Any]] | None]] = {}
"""Functions, by a library's type, that return a value's size and its copier, or None."""


class _Table(BatchProxy):
    """A long list of equally long lists of numbers. As an array it is far quicker to copy."""

    __slots__ = ("rows",)

    def __init__(self, rows: Column) -> None:
        self.rows = rows

    def attribute(self, run: Run, name: str) -> Any:
        known = {"__len__": self.rows.size, "__class__": list}
        return known[name] if name in known else run.refuse("a table is used as a whole")

    def getitem(self, run: Run, key: Any) -> Any:
        spec, data = self.rows.spec, self.rows.array()
        if type(key) is Column and key.pack() is not None and key.kinds() <= {int, np.int64}:
            return Column(key.size, spec, data.take(key.array(), 0))
        if spec is None or not (run.is_scalar or type(key) is int):
            raise Unsupported("a table is indexed by something other than a number")
        if not -len(data) <= (at := operator.index(key)) < len(data):
            raise IndexError("list index out of range")
        return spec.kind(data[at].tolist())


TYPE_HANDLERS[_Table] = TypeHandlers(
    lambda run, table, name: table.attribute(run, name),
    lambda run, table, key: table.getitem(run, key),
)


class FrozenLookup(Lookup):
    """Reads each attribute, global and function once, and copies the data among them."""

    def __init__(self, room: int, ownership: Ownership) -> None:
        super().__init__()
        self._ownership = ownership
        self._room, self._checked = min(room, _MAX_BYTES), set[Any]()
        self._read: dict[tuple[Any, ...], tuple[Any, Any]] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._uniform: set[int] = set()
        self._unfrozen: set[int] = set()

    def _once(self, read: Callable[..., Any], owner: Any, name: Any) -> Any:
        key = read, id(owner), name
        if (kept := self._read.get(key)) is None:
            self._require_inherited(owner)
            kept = self._read[key] = self._copy(read(self, owner, name)), owner
        return kept[0]

    def _require_inherited(self, owner: Any) -> None:
        """Refuse the user's code under spawn, where workers import it anew and unpickle objects."""
        if not (self._ownership.forked or is_library(owner)):
            raise Unsupported("a spawned worker may see other values")

    def member(self, kind: type, name: str) -> Any:
        return self._once(Lookup.member, kind, name)

    def field(self, owner: Any, name: str) -> Any:
        return self._once(Lookup.field, owner, name)

    def has_any(self, owner: Any, names: tuple[str, ...]) -> bool:
        return bool(self._once(Lookup.has_any, owner, names))

    def builtin(self, owner: Any, name: str) -> Any:
        return self._once(Lookup.builtin, owner, name)

    def checked(self) -> set[Any]:
        return self._checked

    def root(self, dataset: Any) -> Any:
        return self._copy(dataset)

    def column(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return a table's tensor as workers would have it, with no gaps between its rows."""
        if not tensor.is_cpu:
            return tensor
        if not self._is_shared(tensor):
            self._take(tensor.nbytes)
            return tensor.clone(memory_format=torch.contiguous_format)
        if not tensor.is_contiguous():
            raise Unsupported("its rows would stack with other strides than a worker gives them")
        return tensor

    def is_frozen(self, container: Any) -> bool:
        return id(container) not in self._unfrozen

    def is_uniform(self, container: Any) -> bool:
        return id(container) in self._uniform

    def function(self, function: types.FunctionType) -> types.FunctionType:
        key = (id(function),)
        if (kept := self._read.get(key)) is None:
            kept = self._read[key] = self._frozen(super().function(function)), function
        return kept[0]

    def _frozen(self, rewritten: Any) -> types.FunctionType:
        live = rewritten.__globals__
        names = names_in(rewritten.__code__) | {"__name__"}
        self._require_inherited(rewritten)
        space = {name: self._copy(live[name]) for name in names if name in live}
        space["__builtins__"] = dict(rewritten.__builtins__)
        cells = tuple(
            types.CellType(self._copy(x.cell_contents)) for x in rewritten.__closure__ or ()
        )
        frozen = types.FunctionType(
            rewritten.__code__, space, None, self._copy(rewritten.__defaults__), cells
        )
        frozen.__kwdefaults__ = self._copy(rewritten.__kwdefaults__)
        return frozen

    def _take(self, size: int) -> None:
        self._room -= size
        if self._room < 0:
            raise Unsupported("it is too big to copy")

    def _copy(self, value: Any) -> Any:
        """Copy data. Other objects are returned as they are, since only this lookup reads them."""
        kind = type(value)
        if kind in ATOMS or not _is_copied(value):
            return value
        if (kept := self._copies.get(id(value))) is None:
            self._take(_ARRAY_BYTES if kind in ARRAY_TYPES else _CONTAINER_BYTES)
            kept = self._copies[id(value)] = self._copied(value, kind), value
            self._copies[id(kept[0])] = kept
        return kept[0]

    def _copied(self, value: Any, kind: Any) -> Any:
        if kind is list and len(value) > _MANY_ROWS and type(value[0]) in (list, tuple):
            self._take(8 * len(value) * len(value[0]))
            if (rows := Column.of(value.copy())).pack(lists=True) is not None:
                return _Table(Column(rows.size, rows.spec, rows.array()))
        if kind in _COPIED or issubclass(kind, tuple):
            self._take(8 * len(value))
            make: Any = kind if kind in _COPIED else functools.partial(tuple.__new__, kind)
            copied = make(value)
            items = copied.values() if isinstance(copied, dict) else copied
            if len(kinds := set(map(type, items))) == 1 and kinds <= ATOMS:
                self._uniform.add(id(copied))
            if kinds <= ATOMS or kind is set:
                return copied
            copies = list(map(self._copy, items))
            copied = make(zip(copied, copies, strict=True) if isinstance(copied, dict) else copies)
            if not all(
                type(x) in ATOMS or (id(x) in self._copies and self.is_frozen(x)) for x in copies
            ):
                self._unfrozen.add(id(copied))
            return copied
        spec = spec_of(value) if kind in (np.ndarray, torch.Tensor) else None
        if isinstance(value, np.ndarray):
            if self._is_shared(value):
                return value.view()
            if spec is None and (value.dtype.hasobject or not value.flags.c_contiguous):
                raise Unsupported("an array cannot be copied as it is")
            self._take(value.nbytes)
            if spec is not None and not spec.is_dense:
                return build(spec, value[None])[0]  # with its gaps, which `view` and others notice
            copied = value.copy("K")
            copied.flags.writeable = value.flags.writeable
            return copied
        if kind is torch.Tensor and spec is not None:
            if self._is_shared(value):
                return value.detach()
            self._take(value.nbytes)
            return value.clone() if spec.is_dense else build(spec, array_of(value)[None])[0]
        if kind not in COPIERS or (found := COPIERS[kind](value)) is None:
            raise Unsupported("it cannot be copied")
        if any(map(self._is_shared, _arrays_in(value))):
            raise Unsupported("a copy would not see what is written to its memory")
        self._take(found[0])
        return found[1]()

    def _is_shared(self, value: Any) -> bool:
        """Whether workers would share its memory, so that the trainer reads it in place too."""
        if (sharing := self._ownership.sharing(value)) is None:
            raise Unsupported("its memory may be shared with other processes")
        return sharing == "shared"


def _arrays_in(value: Any) -> Iterator[Any]:
    """Yield the arrays inside a library's object, such as the blocks of a frame."""

    def parts(one: Any) -> list[tuple[walk.Step, Any]]:
        inside = gc.get_referents(one) if walk.is_open(type(one)) else ()
        return [(walk.Step(""), part) for part in inside]

    return (x for _, x in walk.walk({"": value}, parts) if isinstance(x, np.ndarray))


_COPIED = {list, tuple, dict, set, collections.OrderedDict}


def _is_copied(value: Any) -> bool:
    kind = type(value)
    is_named_tuple = (
        issubclass(kind, tuple) and hasattr(kind, "_fields") and not getattr(value, "__dict__", 0)
    )
    return kind in _COPIED or kind in ARRAY_TYPES or kind in COPIERS or is_named_tuple


@dataclasses.dataclass(frozen=True)
class DatasetSnapshot:
    """Takes the dataset's place in a spec. It cannot be given to a worker."""

    spec: FetchSpec
    lookup: FrozenLookup


def take_snapshot(spec: FetchSpec, room: int, ownership: Ownership) -> DatasetSnapshot | None:
    """Return a snapshot, or None unless every sample is proved to need only batch kernels."""
    live, dry_run = Program(spec, None, Lookup()), DryRun()
    if (
        not (live.collates and spec.has_integer_indices)
        or try_once(live, dry_run) is not None
        or dry_run.loops
    ):
        return None
    sources = [draw.generator for draw in live.draws.asked]
    if any(map(generators.is_owned, sources)) or (sources and not may_borrow_generators()):
        return None
    program, dry_run = Program(spec, None, FrozenLookup(room, ownership)), DryRun()
    for error, _ in try_every_branch(program, dry_run):
        if not (isinstance(error, AssertionError) or getattr(error, "is_the_codes_own", False)):
            return None
    if dry_run.loops or not dry_run.is_closed or dry_run.draws_owned:
        return None
    try:
        if live.has_learnt or not spec.decision.trials[VectorisedStrategy.name].is_verified:
            compare(live, INDICES)
    except (Unsupported, Mismatch, Exception):
        return None
    assert isinstance(program.lookup, FrozenLookup)
    return DatasetSnapshot(spec, program.lookup)


class _Samples:
    """A dataset that reads a snapshot one sample at a time."""

    def __init__(self, program: Program) -> None:
        self._program = program

    def __getitem__(self, index: Any) -> Any:
        return self._program.one(index)


class _PrivateSeeder(PieceSeeder):
    """Seeds the private generators that replace the global ones."""

    program: Program

    def seed(self, batch: int, piece: int, first_index: Any) -> None:
        self.program.draws.seed(generators.GLOBALS.values(), batch, piece, first_index)


class _SnapshotStrategy(VectorisedStrategy):
    """Runs a snapshot's program, which `take_snapshot` has verified."""

    is_timed = False

    def __init__(self, program: Program, seeder: PieceSeeder) -> None:
        super().__init__(program.spec, seeder)
        self._program = program

    def accepts(self, indices: Any) -> bool:
        return True

    def _collates(self, program: Program) -> bool:
        return True  # as was checked at `iter()`, whatever has been patched since

    def verify(self, task: Task) -> float:
        return 0.0


def snapshot_loaders(
    snapshot: DatasetSnapshot, base_seed: int, progress: Progress, meter: Meter
) -> tuple[MapPipeline, VectorisedStrategy]:
    """Return an eager pipeline and a strategy, both of which read only the snapshot."""
    bare = dataclasses.replace(snapshot.spec, dataset=None)
    program = Program(snapshot.spec, PieceSeeder(bare, base_seed), snapshot.lookup)
    seeder = _PrivateSeeder(bare, base_seed)
    seeder.program = program
    spec = dataclasses.replace(bare, dataset=_Samples(program), collate_fn=program.collate)
    return MapPipeline(spec, seeder, progress, meter), _SnapshotStrategy(program, seeder)
