"""A run of the rewritten code, for a whole batch. Any process.

A run changes nothing that it has not made itself, so it can be abandoned at any point. Where its
samples diverge at a condition, the enclosing call is repeated for each branch.
"""

import bisect
import types
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
import torch

from stoker.compiler.batch import columns as col
from stoker.compiler.batch import containers, objects
from stoker.compiler.batch.columns import ARRAY_TYPES, ATOMS, INTEGER, Array, Column, name_of
from stoker.compiler.batch.draws import GENERATORS, Draws
from stoker.compiler.batch.keeping import EpochCache
from stoker.compiler.batch.objects import BatchProxy, LocalFunction
from stoker.compiler.batch.rewrite import rewritten
from stoker.compiler.batch.steps import OPERATORS, augment, require_unpatched, step, write_to
from stoker.compiler.errors import Diverged, Mismatch, Unsupported, is_from_binding
from stoker.compiler.frontend.calls import DIRECT, MISSING, class_member, resolve
from stoker.compiler.registry import OPS, PURE, Guard, Op, writes_to
from stoker.introspect.libraries import is_followed


class Lookup:
    """Reads the user's objects afresh each time, so a change is seen when torch would see it."""

    def __init__(self) -> None:
        self._rewritten: dict[Any, tuple[types.CodeType, types.FunctionType]] = {}
        self._checked: set[Any] = set()
        self._watched: dict[tuple[Any, str], Any] = {}

    def member(self, kind: type, name: str) -> Any:
        return class_member(kind, name)

    def field(self, owner: Any, name: str) -> Any:
        """Return an item of the dictionary of an instance or a module, or `MISSING`."""
        try:
            return object.__getattribute__(owner, "__dict__").get(name, MISSING)
        except AttributeError:
            return MISSING

    def has_any(self, owner: Any, names: tuple[str, ...]) -> bool:
        """Return whether one of those fields, each a built-in container or None, is not empty."""
        return any(map(vars(owner).get, names))

    def builtin(self, owner: Any, name: str) -> Any:
        """Return an attribute that a built-in type keeps outside a dictionary."""
        return getattr(owner, name)

    def watch(self, guard: Guard) -> bool:
        """Return whether the guard holds, and have `checked` notice when it no longer may."""
        if holds := guard.holds():
            for owner, name in zip(guard.owners, guard.names, strict=True):
                self._watched[owner, name] = getattr(owner, name, None)
        return holds

    def checked(self) -> set[Any]:
        """Return the entries that have been checked since a watched function last changed."""
        for (owner, name), function in self._watched.items():
            if getattr(owner, name, None) != function:
                self._checked, self._watched = set(), {}
                break
        return self._checked

    def root(self, dataset: Any) -> Any:
        return dataset

    def is_frozen(self, container: Any) -> bool:
        """Return False if a snapshot has not been able to copy all of the container's items."""
        return True

    def is_uniform(self, container: Any) -> bool:
        """Return whether a container's items are of one immutable type. Only a snapshot checks."""
        return True

    def function(self, function: types.FunctionType) -> types.FunctionType:
        """Return the rewritten function, which takes the run as its first argument."""
        original, copy = self._rewritten.get(function, (None, function))
        if original is not function.__code__:
            original, cells = function.__code__, function.__closure__
            code = rewritten(original)
            if cells is not None:
                cells = tuple([cells[original.co_freevars.index(x)] for x in code.co_freevars])
            copy = types.FunctionType(code, function.__globals__, None, None, cells)
            self._rewritten[function] = original, copy
        copy.__defaults__, copy.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return copy


_MAX_SPLITS = 24


def each_branch(
    run: "Run", branches: list[Array], call: Callable[[int], Any], sources: Sequence[Column] = ()
) -> Any:
    """Run `call(n)` for the samples at the positions `branches[n]`, and join the results.

    `sources` are the columns that the calls are given parts of.
    """
    size, outer, cursor = run.size, run.positions, run.draws.cursor
    results, cursors, writes = [], set(), run.writes
    run.splits += len(branches) - 1
    if run.splits > _MAX_SPLITS:
        raise Unsupported("the samples of a batch take too many different branches")
    try:
        for number, branch in enumerate(branches):
            run.size, run.positions = len(branch), branch if outer is None else outer[branch]
            run.draws.cursor = cursor
            results.append(call(number))
            cursors.add(run.draws.cursor)
    except Diverged as inner:
        # That mask is for the samples of one branch, and the caller has them all.
        raise Diverged(np.isin(np.arange(size), branch[inner.args[0]])) from None
    finally:
        run.size, run.positions = size, outer
    run.writes = writes  # only to what the calls made themselves
    if len(cursors) > 1:
        reason = "some samples draw more random numbers than others"
        raise Unsupported(reason, "draw them all before the condition")
    return _joined(run, results, branches, sources, set()) if results[1:] else results[0]


def halves(mask: Array) -> list[Array]:
    """Return the positions of the samples that take each side of a condition."""
    return [mask.nonzero()[0], (~mask).nonzero()[0]]


_CONCAT_ITEM = torch.utils.data.ConcatDataset.__getitem__
_CONCAT = Op("ConcatDataset", _CONCAT_ITEM, None)
_CONCAT.guard = Guard([(bisect, "bisect_right"), (torch.utils.data.ConcatDataset, "__getitem__")])


def _concatenated_item(run: "Run", dataset: Any, index: Column) -> Any:
    """Index a `ConcatDataset`, with one branch for each part. Its own code would need several."""
    require_unpatched(run, _CONCAT)
    run.doubt()  # a dry run sees only some of the parts
    ends, parts = run.attribute(dataset, "cumulative_sizes"), run.attribute(dataset, "datasets")
    if type(ends) is type(parts) is list and set(map(type, ends)) == {int}:
        starts, indices = [0, *ends], index.array()
        numbers = np.array(starts).searchsorted(indices, "right")
        used = sorted(set(numbers.tolist()))
        if used[0] > 0 and used[-1] < len(starts) and starts == sorted(starts):
            branches = [(numbers == number).nonzero()[0] for number in used]

            def read(branch: int) -> Any:
                part = used[branch] - 1
                own = Column(run.size, INTEGER, indices[branches[branch]] - starts[part])
                return run.getitem(parts[part], own)

            return each_branch(run, branches, read)
    return run.call(_CONCAT_ITEM, dataset, index)


def whole(column: Column, size: int) -> Column:
    """Return the column, after checking that it was not made for another branch's samples."""
    if column.size != size:
        raise Mismatch(f"a step was for {column.size} samples instead of {size}")
    return column


def _may_hold_columns(run: "Run", value: Any) -> bool:
    if type(value) is types.MethodType:
        return _may_hold_columns(run, value.__self__)
    return id(value) in run.made or isinstance(value, (BatchProxy, slice, *objects.VIEWS))


def _joined(
    run: "Run", results: list[Any], branches: list[Array], sources: Sequence[Column], seen: set[int]
) -> Any:
    """Join the results of the branches. Only its result holds a container that a branch made."""
    first, kinds, ids = results[0], set(map(type, results)), set(map(id, results))
    if kinds != {Column}:
        kind = type(first)
        if len(ids) == 1 or (kinds == {kind} <= ATOMS and len(set(map(repr, results))) == 1):
            return first
        if ids <= run.made.keys() and isinstance(first, (tuple, list, dict)):
            shapes = {repr(list(x)) if type(x) is dict else len(x) for x in results}
            if len(kinds) > 1 or ids & seen or len(shapes) > 1:
                raise Unsupported("the samples differ in their structure")
            seen |= ids
            fields = zip(*(x.values() if kind is dict else x for x in results), strict=True)
            items = [_joined(run, list(x), branches, sources, seen) for x in fields]
            return run.new(rebuilt(first, items))
    columns = [_as_column(run, x, len(at)) for x, at in zip(results, branches, strict=True)]
    merged = col.merge(columns, branches)
    merged.is_owned = not seen and all(x.is_owned for x in columns)
    # A branch may have passed on an argument, and two results may be views of each other.
    run.aliases.append([merged, *sources, *columns])
    return merged


def rebuilt(container: Any, items: Any) -> Any:
    """Return a dict, list or tuple of the same type and keys, with other items."""
    if (kind := type(container)) is dict:
        return dict(zip(container, items, strict=True))
    return list(items) if kind is list else tuple.__new__(kind, items)


def _as_column(run: "Run", value: Any, size: int) -> Column:
    if type(value) is Column:
        return whole(value, size)
    if _may_hold_columns(run, value):
        raise Unsupported("the samples differ in their structure")
    return Column(size, values=[value] * size, is_original=type(value) in ATOMS)


_BY_EFFECT: dict[Any, Callable[..., Any]] = {PURE: step, writes_to(0): write_to}
_MAX_DECISIONS = 12
_NOT_AGREED = "a value that differs between samples has to be the same here"
SourceLine = tuple[str, int]


@dataclass
class DryRun:
    """A record of what a run meets, for a run that is made only to find that out."""

    steps: dict[str, None] = field(default_factory=dict)
    loops: dict[tuple[str, tuple[SourceLine, ...]], None] = field(default_factory=dict)
    """Each function that is called once a sample, and the lines that led to it."""
    is_closed: bool = True
    """Whether other samples could only take the branches that `decisions` can force."""
    decisions: list[bool] | None = None
    """The answers to give to conditions that differ between samples."""
    decided: int = 0
    has_conditions: bool = False
    draws_owned: bool = False


class Run:
    """Carries out each operation of the rewritten code, on columns or on ordinary values.

    If `is_scalar` is set, there is one sample and no column, and each function is simply called.
    """

    slice = slice
    local = LocalFunction
    lazy = objects.LocalIterator
    attribute = objects.attribute
    getitem = objects.getitem
    mapping = objects.mapping
    augment = augment

    def __init__(self, size: int, lookup: Lookup, draws: Draws, dry_run: DryRun | None) -> None:
        self.size, self.lookup, self.draws, self.dry_run = size, lookup, draws, dry_run
        self.default_dtype, self.numpy_errors = torch.get_default_dtype(), np.geterr()
        self.positions: Any = None
        """The positions in the batch of this branch's samples, or None for all."""
        self.made: dict[int, Any] = {}
        """The containers that this run has made, and so may change."""
        self.writes = self.splits = 0
        self.is_scalar = self.has_learnt = self.has_memory_map = False
        self.is_varied = False
        """Whether a column so far may have another type or shape in other batches."""
        self.checked = lookup.checked()
        self.aliases: list[list[Column]] = []
        """Sets of columns whose samples may share memory, until `aliases_of` joins them."""
        self._groups: dict[int, dict[int, Column]] = {}
        self.cache: EpochCache | None = None
        self.lines: list[SourceLine] = []
        """The source lines that the unfinished calls have reached. Rewritten code appends them."""

    def note(self, op: Op, *, looped: bool = False) -> None:
        if self.dry_run is not None and looped:
            self.dry_run.loops[op.name, tuple(self.lines)] = None
        elif self.dry_run is not None:
            self.dry_run.steps[op.name] = None

    def doubt(self) -> None:
        """Note that another batch might take a branch that a dry run does not see."""
        if self.dry_run is not None:
            self.dry_run.is_closed = False

    def rely_on_specs(self) -> None:
        """Note that the code looks at a column's type or shape."""
        if self.is_varied:
            self.doubt()

    def handled(self) -> Any:
        """Return the errors that end a run inside a `try`. With one sample, they pass through."""
        return () if self.is_scalar else Exception

    def refuse(self, reason: str, cure: str = "") -> NoReturn:
        raise Unsupported(reason, cure)

    def raised(self, error: Any) -> Any:
        """Return the error to raise. One that the user keeps must not get a traceback."""
        error = self.call(error) if isinstance(error, type) else error
        return error if id(error) in self.made else self.refuse("it raises an error that it keeps")

    def new(self, container: Any) -> Any:
        self.made[id(container)] = container
        return container

    def picked(self, values: list[Any], source: Column) -> Column:
        """Return a column of values that are parts of another column's samples."""
        part = Column(len(values), values=values, is_original=source.is_original)
        self.aliases.append([part, source])
        self.is_varied = True
        return part

    def aliases_of(self, column: Column) -> dict[int, Column]:
        """Return the columns that may share memory with this one, itself included, by their ids."""
        groups = self._groups
        while self.aliases:
            found = [groups.setdefault(id(x), {id(x): x}) for x in self.aliases.pop()]
            largest = max(found, key=len)
            for group in found:
                if group is not largest:
                    largest |= group
                    groups |= dict.fromkeys(group, largest)
        return groups.get(id(column)) or {id(column): column}

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        kind, op = type(function), OPS.get(id(function))
        handler = None if op is None else op.batched or _BY_EFFECT.get(op.effect)
        try:
            if handler is not None:
                return handler(self, op, *arguments, **keywords)
            if kind is LocalFunction:
                return function.function(*arguments, **keywords)
        except TypeError as error:
            if is_from_binding(error):
                name = "a function" if op is None else op.name
                raise Unsupported(f"{name} is not supported with those arguments") from None
            raise
        if op is None and kind not in DIRECT:
            if kind is types.BuiltinMethodType and type(owner := function.__self__) in GENERATORS:
                function = types.MethodType(getattr(type(owner), function.__name__), owner)
            call = resolve(function, arguments, keywords, self.lookup.member, self.lookup.builtin)
            if call[0] is not function:
                return self.call(call[0], *call[1], **call[2])
        if kind is types.FunctionType and is_followed(function.__globals__.get("__name__", "")):
            return self.follow(function, arguments, keywords)
        if kind is Column:
            return self.call(self.agreed(function), *arguments, **keywords)
        if isinstance(function, type):
            return containers.construct(self, function, *arguments, **keywords)
        if self.is_scalar:
            return function(*arguments, **keywords)
        if op is not None and op.effect and op.effect.reads_file is not None:
            cure = "if the data is small, read it in __init__"
            raise Unsupported(f"{name_of(function)} reads a file, so it runs once a sample", cure)
        cure = "do that step once, in __init__, or on the whole batch"
        raise col.unsupported(name_of(function), cure)

    def follow(self, function: types.FunctionType, arguments: Any, keywords: Any) -> Any:
        """Run the rewritten function. If its samples diverge, run it again for each branch."""
        cursor, writes, depth = self.draws.cursor, self.writes, len(self.lines)
        try:
            return self.lookup.function(function)(self, *arguments, **keywords)
        except Diverged as split:
            given = [*arguments, *keywords.values()]
            if self.writes != writes or any(_may_hold_columns(self, x) for x in given):
                raise  # an outer call has to be run again instead
            branches = halves(split.args[0])
        finally:
            del self.lines[depth:]
        self.draws.cursor = cursor

        def again(branch: int) -> Any:
            part = [x.take(branches[branch]) if type(x) is Column else x for x in given]
            named = dict(zip(keywords, part[len(arguments) :], strict=True))
            return self.follow(function, part[: len(arguments)], named)

        return each_branch(self, branches, again, [x for x in given if type(x) is Column])

    def special(self, owner: Any, name: str, *arguments: Any) -> Any:
        """Call a method that Python looks for on the class."""
        if (method := self.lookup.member(type(owner), name)) is MISSING:
            raise Unsupported(f"{name_of(type(owner))} has no {name}")
        is_concatenation = method is _CONCAT_ITEM and type(index := arguments[0]) is Column
        if is_concatenation and index.pack() is INTEGER:
            return _concatenated_item(self, owner, index)
        return self.call(method, owner, *arguments)

    def target(self, owner: Any) -> objects.ItemTarget:
        return objects.ItemTarget(self, owner)

    def operate(self, name: str, *operands: Any) -> Any:
        return OPERATORS[name](self, *operands)

    def augment_item(self, name: str, owner: Any, key: Any, value: Callable[[], Any]) -> None:
        item = self.getitem(owner, key)
        if type(item) is Column and type(owner) is Column:
            # The same values as in place, without a view that the write would outdate.
            other = value()
            result = self.operate(name, item, other)
            before, after = item.pack(), result.pack()
            if not (before and after) or (before.dtype, before.shape) != (after.dtype, after.shape):
                raise Unsupported("an item is changed in place to another dtype or shape")
            if type(other) is Column and id(other) in self.aliases_of(owner):
                raise Unsupported("an array is written to from a view of itself")
        else:
            result = self.augment(name, item, value())
        self.target(owner)[key] = result

    def chain(self, names: Sequence[str], left: Any, right: Any, *later: Callable[[], Any]) -> Any:
        result = self.operate(names[0], left, right)
        for name, operand in zip(names[1:], later, strict=True):
            if not self.truth(result):
                break
            result = self.operate(name, right, right := operand())
        return result

    def short_circuit(self, stop: bool, value: Any, *later: Callable[[], Any]) -> Any:
        for operand in later:
            if self.truth(value) is stop:
                break
            value = operand()
        return value

    def truth(self, value: Any) -> bool:
        kind = type(value)
        if kind is Column:
            return self._truth_of_column(value)
        if objects.is_data(kind):
            if kind in ARRAY_TYPES:
                col.require_plain([value])
            return bool(value)
        if kind in objects.TYPE_HANDLERS:
            raise col.unsupported("the truth of a frame, a file or a part of one")
        for name in "__bool__", "__len__":
            if self.lookup.member(kind, name) is not MISSING:
                return self.truth(self.special(value, name))
        return True

    def _truth_of_column(self, column: Column) -> bool:
        mask = objects.truth_mask(column)
        if (dry_run := self.dry_run) is not None:
            dry_run.has_conditions = True
        if dry_run is not None and dry_run.decisions is not None:
            if dry_run.decided == _MAX_DECISIONS:
                raise Unsupported("too many conditions depend on the sample")
            dry_run.decided += 1
            dry_run.decisions += [False] * (dry_run.decided - len(dry_run.decisions))
            return dry_run.decisions[dry_run.decided - 1]
        if 0 < (count := np.count_nonzero(mask)) < len(mask):
            raise Diverged(mask)
        return bool(count)

    def agreed(self, value: Any) -> Any:
        """Return the value that all samples have, or raise `Diverged` to run them apart."""
        if type(value) is not Column:
            return value
        self.doubt()
        first, *_ = samples = value.samples()
        if type(first) in ARRAY_TYPES or isinstance(first, (float, np.floating)):
            raise Unsupported(_NOT_AGREED)
        is_atom = type(first) in ATOMS
        mask = [x is first or (is_atom and type(x) is type(first) and x == first) for x in samples]
        if not all(mask):
            raise Diverged(np.array(mask))
        if not is_atom and not value.is_original:
            raise Unsupported(_NOT_AGREED)
        return first

    def iterate(self, value: Any, pattern: Any = None) -> Iterator[Any]:
        items: Iterator[Any] = objects.iterate(self, value)
        return items if pattern is None else (self.unpack(item, pattern) for item in items)

    def unpack(self, value: Any, pattern: tuple[Any, ...]) -> list[Any]:
        if type(value) is Column and "*" not in pattern:
            items = objects.split(self, value)  # with another length, this is an error
        else:
            items = list(self.iterate(value))
        if any(type(part) is tuple for part in pattern):
            if "*" in pattern:
                raise Unsupported("it unpacks with a star and in depth at once")
            for at, (item, part) in enumerate(zip(items, pattern, strict=False)):
                items[at] = item if part is None else self.unpack(item, part)
        return items

    def key(self, value: Any) -> Any:
        value = self.agreed(value)
        if type(value) is tuple:
            return tuple(map(self.key, value))
        if not col.is_constant(value):
            raise Unsupported(f"a {name_of(type(value))} is used as a key")
        return value

    def set(self, items: list[Any]) -> Any:
        return set(map(self.key, items))

    def format(self, value: Any, conversion: int, spec: Any) -> Any:
        if conversion > 0:
            value = self.call({"s": str, "r": repr, "a": ascii}[chr(conversion)], value)
        return self.call(format, value, spec)

    def join(self, *parts: Any) -> Any:
        return self.call(str.join, "", list(parts))
