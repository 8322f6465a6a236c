"""A run of the rewritten code, for a whole batch. Any process.

A run changes nothing that it has not made itself, so it can be abandoned at any point. Where its
samples diverge at a condition, the enclosing call is repeated for each branch.
"""

import bisect
import functools
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from stoker.compiler.batch import containers, objects
from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ATOMS,
    INTEGER,
    Array,
    Column,
    Writer,
    is_constant,
    merge,
    name_of,
    require_plain,
)
from stoker.compiler.batch.draws import GENERATORS, Draws
from stoker.compiler.batch.objects import (
    TYPE_HANDLERS,
    VIEWS,
    BatchProxy,
    BoundMethod,
    LocalFunction,
    LocalIterator,
    is_data,
)
from stoker.compiler.batch.rewrite import RUN, rewritten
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
        """Return whether the container's items are known to be of one immutable type."""
        return False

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
    require_whole(sum(map(len, branches)), size)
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
        raise Unsupported(
            "some samples draw more random numbers than others",
            "draw them all before the condition",
        )
    if len(results) == 1:
        return results[0]
    joined = _joined(run, results, branches, sources, set())
    if type(joined) is Column and all(type(x) is Column and x.memory for x in results):
        joined.memory = object()
    return joined


def halves(mask: Array) -> list[Array]:
    """Return the positions of the samples that take each side of a condition."""
    return [mask.nonzero()[0], (~mask).nonzero()[0]]


_CONCATENATION = Op(
    "ConcatDataset",
    torch.utils.data.ConcatDataset.__getitem__,
    None,
    guard=Guard([(bisect, "bisect_right"), (torch.utils.data.ConcatDataset, "__getitem__")]),
)


def _concatenated_item(run: "Run", dataset: Any, index: Any) -> Any:
    """Index a `ConcatDataset`, with one branch for each part. Its own code would need several."""
    if run.dry_run is None and type(index) is Column and index.spec is INTEGER:
        require_unpatched(run, _CONCATENATION)
        ends, parts = run.attribute(dataset, "cumulative_sizes"), run.attribute(dataset, "datasets")
        if type(ends) is type(parts) is list and set(map(type, ends)) == {int}:
            starts, indices = [0, *ends], index.array()
            numbers = np.array(starts).searchsorted(indices, "right")
            used = sorted(set(numbers.tolist()))
            if used[0] > 0 and used[-1] < len(starts) and starts == sorted(starts):
                branches = [(numbers == number).nonzero()[0] for number in used]

                def read(branch: int) -> Any:
                    part = used[branch] - 1
                    own = Column.over(indices[branches[branch]] - starts[part], INTEGER)
                    return run.getitem(parts[part], own)

                return each_branch(run, branches, read)
    return run.call(_CONCATENATION.function, dataset, index)


def require_whole(count: int, size: int) -> None:
    if count != size:
        raise Mismatch(f"a step was for {count} samples instead of {size}")


def _may_hold_columns(run: "Run", value: Any) -> bool:
    if type(value) is types.MethodType:
        return _may_hold_columns(run, value.__self__)
    return id(value) in run.made or isinstance(value, (BatchProxy, slice, *VIEWS))


def _joined(
    run: "Run", results: list[Any], branches: list[Array], sources: Sequence[Column], seen: set[int]
) -> Any:
    """Join the results of the branches. Only its result holds a container that a branch made."""
    first, kinds = results[0], set(map(type, results))
    if kinds != {Column}:
        kind, ids = type(first), set(map(id, results))
        if len(ids) == 1:
            return first
        if ids <= run.made.keys() and isinstance(first, (tuple, list, dict)):
            keys = _keys(first)
            if (
                len(kinds) > 1
                or ids & seen
                or any(repr(_keys(x)) != repr(keys) for x in results[1:])
            ):
                raise Unsupported("the samples differ in their structure")
            seen |= ids
            items = [
                _joined(run, [x[key] for x in results], branches, sources, seen) for key in keys
            ]
            if kind is dict:
                return run.new(dict(zip(first, items, strict=True)))
            return run.new(kind(items) if kind in (tuple, list) else tuple.__new__(kind, items))
        if kind in ATOMS and len(kinds) == len(set(map(repr, results))) == 1:
            return first
    columns = [_as_column(run, x, len(at)) for x, at in zip(results, branches, strict=True)]
    merged = merge(columns, branches)
    # A branch may have passed on an argument, and two results may be views of each other.
    run.aliases.append([merged, *sources, *columns])
    return merged


def _keys(container: Any) -> list[Any]:
    return list(container if type(container) is dict else range(len(container)))


def _as_column(run: "Run", value: Any, size: int) -> Column:
    if type(value) is Column:
        require_whole(value.size, size)
        return value
    if _may_hold_columns(run, value):
        raise Unsupported("the samples differ in their structure")
    column = Column.of([value] * size)
    column.is_original = type(value) in ATOMS
    return column


_BY_EFFECT: dict[Any, Callable[..., Any]] = {PURE: step, writes_to(0): write_to}
_MAX_DECISIONS = 12
_TORCH_FILES = torch.__path__[0]  # a prefix of torchvision's paths too


class SourceLine(NamedTuple):
    file: str
    line: int


def place_in(frames: Iterable[tuple[types.FrameType, int]]) -> SourceLine | None:
    """Return the first line of rewritten code in a traceback, preferring the user's own."""
    ours = (x for x in frames if x[0].f_code.co_varnames[:1] == (RUN,))
    return _first_of([(frame.f_code.co_filename, line) for frame, line in ours])


def _first_of(lines: list[tuple[str, int]]) -> SourceLine | None:
    own = [line for line in lines if not line[0].startswith(_TORCH_FILES)]
    return next((SourceLine(*line) for line in own + lines), None)


class DryRun:
    """A record of what a run meets, for a run that is made only to find that out."""

    def __init__(self) -> None:
        self.steps: dict[str, None] = {}
        self.loops: dict[tuple[str, SourceLine | None], None] = {}
        self.is_closed = True
        """Whether other samples could only take the branches that `decisions` can force."""
        self.decisions: list[bool] | None = None
        """The answers to give to conditions that differ between samples."""
        self.decided = 0
        self.has_conditions = False
        self.draws_owned = False


class _Target(BatchProxy):
    """The proxy that an assignment to an item or an attribute writes to."""

    __slots__ = ("_owner", "_run")
    _owner: Any
    _run: "Run"

    def __init__(self, run: "Run", owner: Any) -> None:
        object.__setattr__(self, "_run", run)
        object.__setattr__(self, "_owner", owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        objects.setitem(self._run, self._owner, key, value)

    def __setattr__(self, name: str, _value: Any) -> None:
        raise Unsupported(f"it sets the attribute {name}", "use a local variable")


class Run:
    """Carries out each operation of the rewritten code, on columns or on ordinary values.

    If `is_scalar` is set, there is one sample and no column, and each function is simply called.
    """

    slice = slice
    local = LocalFunction
    lazy = LocalIterator
    attribute = objects.attribute
    getitem = objects.getitem
    mapping = objects.mapping
    augment = augment

    def __init__(
        self,
        size: int,
        lookup: Lookup,
        draws: Draws,
        numpy_errors: dict[str, Any],
        dry_run: DryRun | None = None,
        *,
        is_scalar: bool = False,
    ) -> None:
        self.size, self.lookup, self.draws, self.dry_run = size, lookup, draws, dry_run
        self.is_scalar, self.numpy_errors = is_scalar, numpy_errors
        self.default_dtype = torch.get_default_dtype()
        self.positions: Any = None
        """The positions in the batch of this branch's samples, or None for all."""
        self.made: dict[int, Any] = {}
        """The containers that this run has made, and so may change."""
        self.deferred: dict[Writer, Column] = {}
        self.writes = self.splits = 0
        self.has_learnt = self.has_memory_map = False
        self.checked = lookup.checked()
        self.aliases: list[list[Column]] = []
        """Sets of columns whose samples may share memory, until `aliases_of` joins them."""
        self._groups: dict[int, dict[int, Column]] = {}
        self.lines: list[tuple[str, int]] = []
        """The source lines that the unfinished calls have reached. Rewritten code appends them."""

    def note(self, op: Op, *, looped: bool = False) -> None:
        if self.dry_run is not None:
            if looped:
                self.dry_run.loops[op.name, _first_of(self.lines[::-1])] = None
            else:
                self.dry_run.steps[op.name] = None

    def doubt(self) -> None:
        """Note that another batch might take a branch that a dry run does not see."""
        if self.dry_run is not None:
            self.dry_run.is_closed = False

    def rely_on_spec(self, column: Column) -> None:
        if column.is_varied:
            self.doubt()

    def refuse(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def raised(self, error: Any) -> Any:
        """Return the error to raise. One that the user keeps must not get a traceback."""
        error = self.call(error) if isinstance(error, type) else error
        return error if id(error) in self.made else self.refuse("it raises an error that it keeps")

    def errors(self) -> Any:
        return () if self.is_scalar else Exception

    def new(self, container: Any) -> Any:
        self.made[id(container)] = container
        return container

    def picked(self, values: list[Any], source: Column) -> Column:
        """Return a column of values that are parts of another column's samples."""
        part = Column.of(values)
        part.is_original, part.is_varied = source.is_original, True
        self.aliases.append([part, source])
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

    def expire_aliases(self, changed: Column) -> None:
        for column in self.aliases_of(changed).values():
            if column is not changed and not (column.spec and column.spec.is_scalar):
                column.expire()

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        kind, op = type(function), OPS.get(id(function))
        if op is not None or kind in DIRECT:
            pass
        elif kind is BoundMethod:
            return self.call(function.function, function.owner, *arguments, **keywords)
        elif kind is LocalFunction:
            try:
                return function.function(*arguments, **keywords)
            except TypeError as error:
                if is_from_binding(error) and type(function.function) is functools.partial:
                    raise Unsupported("a method is not supported with those arguments") from None
                raise
        elif kind is types.BuiltinMethodType and type(owner := function.__self__) in GENERATORS:
            return self.call(getattr(type(owner), function.__name__), owner, *arguments, **keywords)
        else:
            call = resolve(function, arguments, keywords, self.lookup.member, self.lookup.builtin)
            if call[0] is not function:
                return self.call(call[0], *call[1], **call[2])
        if op is not None and (handler := op.batched or _BY_EFFECT.get(op.effect)):
            try:
                return handler(self, op, *arguments, **keywords)
            except TypeError as error:
                if is_from_binding(error):
                    raise Unsupported(f"{op.name} is not supported with those arguments") from None
                raise
        if kind is types.FunctionType and is_followed(function.__globals__.get("__name__", "")):
            return self.follow(function, arguments, keywords)
        if kind is Column:
            return self.call(self.agreed(function), *arguments, **keywords)
        if isinstance(function, type):
            return containers.construct(self, function, *arguments, **keywords)
        if self.is_scalar:
            return function(*arguments, **keywords)
        name = name_of(function)
        if op is not None and op.effect and op.effect.reads_file is not None:
            raise Unsupported(f"{name} reads a file, so it runs once a sample", _READ_ONCE)
        raise Unsupported(f"the compiler does not support {name}", _DO_IT_ONCE)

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
        if method is _CONCATENATION.function:
            return _concatenated_item(self, owner, *arguments)
        return self.call(method, owner, *arguments)

    def target(self, owner: Any) -> _Target:
        return _Target(self, owner)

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
        objects.setitem(self, owner, key, result)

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
        if kind is bool:
            return value  # type: ignore[no-any-return]
        if kind is Column:
            return self._truth_of_column(value)
        if is_data(kind):
            require_plain([value] if kind in ARRAY_TYPES else ())
            return bool(value)
        if isinstance(value, BatchProxy):
            return kind not in TYPE_HANDLERS or self.refuse(
                "the compiler does not support the truth of a row"
            )
        for name in "__bool__", "__len__":
            if self.lookup.member(kind, name) is not MISSING:
                return self.truth(self.special(value, name))
        return True

    def _truth_of_column(self, column: Column) -> bool:
        mask = objects.truth_mask(self, column)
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
            raise Unsupported("a value that differs between samples has to be the same here")
        is_atom = type(first) in ATOMS
        mask = [x is first or (is_atom and type(x) is type(first) and x == first) for x in samples]
        if not all(mask):
            raise Diverged(np.array(mask))
        if not is_atom and not value.is_original:
            raise Unsupported("a value that differs between samples has to be the same here")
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
        if not is_constant(value):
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


_DO_IT_ONCE = "do that step once, in __init__, or on the whole batch"
_READ_ONCE = "read small data in __init__. For a file a sample, the cache of files is what helps"
