"""One run of the rewritten code, for a whole batch. Any process."""

import functools
import traceback
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch

from stoker.compiler.batch import objects
from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ATOMS,
    Array,
    Column,
    Writer,
    is_constant,
    merge,
    name_of,
    require_plain,
)
from stoker.compiler.batch.draws import Draws, generator_behind
from stoker.compiler.batch.objects import (
    TYPE_HANDLERS,
    VIEWS,
    BatchProxy,
    BoundMethod,
    LocalFunction,
    LocalIterator,
    is_data,
)
from stoker.compiler.batch.rewrite import rewritten
from stoker.compiler.batch.steps import OPERATORS, step, write_to
from stoker.compiler.errors import Diverged, Mismatch, Unsupported, is_from_binding
from stoker.compiler.frontend.calls import DIRECT, MISSING, class_member, resolve
from stoker.compiler.registry import OPS, PURE, Op, writes_to
from stoker.introspect.libraries import is_followed


class Lookup:
    """It reads afresh each time, so that a change is seen when torch would see it."""

    def __init__(self) -> None:
        self._twins: dict[types.FunctionType, tuple[types.CodeType, types.FunctionType]] = {}

    def member(self, kind: type, name: str) -> Any:
        return class_member(kind, name)

    def field(self, owner: Any, name: str) -> Any:
        """From the dictionary of an instance or a module."""
        return _dictionary(owner).get(name, MISSING)

    def has_any(self, owner: Any, names: tuple[str, ...]) -> bool:
        """Whether one of those fields, each a container of Python's or None, holds anything."""
        return any(map(_dictionary(owner).get, names))

    def builtin(self, owner: Any, name: str) -> Any:
        """An attribute that one of Python's own types keeps outside a dictionary."""
        return getattr(owner, name)

    def checked(self) -> set[Any]:
        """Where a run notes the watches that hold."""
        return set()

    def root(self, dataset: Any) -> Any:
        return dataset

    def is_frozen(self, container: Any) -> bool:
        """False if a snapshot has had to leave some of its items as they are."""
        return True

    def is_uniform(self, container: Any) -> bool:
        """Whether its items are known to be of one immutable type."""
        return False

    def function(self, function: types.FunctionType) -> types.FunctionType:
        """Its rewritten twin."""
        original, twin = self._twins.get(function, (None, function))
        if original is not function.__code__:
            original, cells = function.__code__, function.__closure__
            code = rewritten(original)
            if cells is not None:
                cells = tuple([cells[original.co_freevars.index(x)] for x in code.co_freevars])
            twin = types.FunctionType(code, function.__globals__, None, None, cells)
            self._twins[function] = original, twin
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return twin


def _dictionary(owner: Any) -> dict[str, Any]:
    try:
        return object.__getattribute__(owner, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


_MAX_SPLITS = 24


def each_branch(
    run: "Run", mask: Array, call: Callable[[Any, Any], Any], arguments: Any, keywords: Any
) -> Any:
    """The call must not have changed anything before its samples parted."""
    size, outer, cursor = run.size, run.positions, run.draws.cursor
    require_whole(len(mask), size)
    ways = [np.flatnonzero(mask), np.flatnonzero(~mask)]
    given = [*arguments, *keywords.values()]
    if any(_may_hold_columns(run, value) for value in given):
        raise Diverged(mask)  # so that the call which made it is run again instead
    results, cursors, writes = [], set(), run.writes
    run.splits += 1
    if run.splits > _MAX_SPLITS:
        raise Unsupported("the samples of a batch go too many different ways")
    try:
        for way in ways:
            part = [x.take(way) if type(x) is Column else x for x in given]
            named = dict(zip(keywords, part[len(arguments) :], strict=True))
            run.size, run.positions = len(way), way if outer is None else outer[way]
            run.draws.cursor = cursor
            results.append(call(part[: len(arguments)], named))
            cursors.add(run.draws.cursor)
    except Diverged as inner:
        # Its mask is for the samples of one way, and the caller has them all.
        raise Diverged(np.isin(np.arange(size), way[inner.mask])) from None
    finally:
        run.size, run.positions = size, outer
    run.writes = writes  # only to what the call made itself
    if len(cursors) > 1:
        raise Unsupported(
            "some samples draw more random numbers than others",
            "draw them all before the condition",
        )
    sources = [value for value in given if type(value) is Column]
    joined = _joined(run, results, ways, sources, set())
    if type(joined) is Column and all(type(x) is Column and x.memory for x in results):
        joined.memory = object()
    return joined


def require_whole(count: int, size: int) -> None:
    if count != size:
        raise Mismatch(f"a step was for {count} samples instead of {size}")


def _may_hold_columns(run: "Run", value: Any) -> bool:
    if type(value) is types.MethodType:
        return _may_hold_columns(run, value.__self__)
    return id(value) in run.made or isinstance(value, (BatchProxy, slice, *VIEWS))


def _joined(
    run: "Run", results: list[Any], ways: list[Array], sources: list[Column], seen: set[int]
) -> Any:
    """A container that either way has made is new, and nothing but the result holds it."""
    left, right = results
    kind = type(left)
    if left is right and kind is not Column:
        return left
    if id(left) in run.made and id(right) in run.made and isinstance(left, (tuple, list, dict)):
        if type(right) is not kind or _keys(left) != _keys(right) or {id(left), id(right)} & seen:
            raise Unsupported("the samples differ in their structure")
        seen |= {id(left), id(right)}
        items = [_joined(run, [left[x], right[x]], ways, sources, seen) for x in _keys(left)]
        if kind is dict:
            return run.new(dict(zip(left, items, strict=True)))
        return run.new(kind(items) if kind in (tuple, list) else tuple.__new__(kind, items))
    if kind in ATOMS and kind is type(right) and repr(left) == repr(right):
        return left
    columns = [_as_column(run, result, len(way)) for result, way in zip(results, ways, strict=True)]
    merged = merge(columns, ways)
    # One way may have passed on an argument, and two results may be views of each other.
    run.alias(merged, [*sources, *columns])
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


class SourceLine(NamedTuple):
    file: str
    line: int


def place_in(frames: Iterable[tuple[types.FrameType, int]]) -> SourceLine | None:
    """The first that runs rewritten code, the user's own before a library's."""
    ours = [x for x in frames if x[0].f_code.co_varnames[:1] == ("_stoker_run",)]
    own = [x for x in ours if not x[0].f_globals.get("__name__", "").startswith("torch")]
    return next((SourceLine(frame.f_code.co_filename, line) for frame, line in own + ours), None)


class DryRun:
    """What a run has met, where it is made only to find that out."""

    def __init__(self) -> None:
        self.steps: dict[str, None] = {}
        self.loops: dict[tuple[str, SourceLine | None], None] = {}
        self.is_closed = True
        """Whether other samples could only take the ways that `decisions` can force."""
        self.decisions: list[bool] | None = None
        """The answers to give to conditions that differ between samples."""
        self.decided = 0
        self.has_conditions = False
        self.draws_owned = False


class _Target(BatchProxy):
    """What an assignment to an item or an attribute writes to."""

    __slots__ = ("_owner", "_run")
    _owner: Any
    _run: "Run"

    def __init__(self, run: "Run", owner: Any) -> None:
        object.__setattr__(self, "_run", run)
        object.__setattr__(self, "_owner", owner)

    def __setitem__(self, key: Any, value: Any) -> None:
        OPERATORS["setitem"](self._run, self._owner, key, value)

    def __setattr__(self, name: str, _value: Any) -> None:
        raise Unsupported(f"it sets the attribute {name}", "use a local variable")


class Run:
    """With `is_scalar` there is one sample and no column, and each function is simply called."""

    slice = slice
    local = LocalFunction
    lazy = LocalIterator
    attribute = objects.attribute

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
        """Those of the batch that are being run, if not all."""
        self.made: dict[int, Any] = {}
        """The containers that this run has made, and so may change."""
        self.deferred: dict[Writer, Column] = {}
        self.writes = self.splits = 0
        self.has_learnt = self.has_memory_map = False
        self.checked = lookup.checked()
        self.aliases: list[list[Column]] = []

    def note(self, op: Op, *, looped: bool = False) -> None:
        if self.dry_run is not None:
            if looped:
                self.dry_run.loops[op.name, place_in(traceback.walk_stack(None))] = None
            else:
                self.dry_run.steps[op.name] = None

    def doubt(self) -> None:
        """Another batch might go a way that a survey does not see."""
        if self.dry_run is not None:
            self.dry_run.is_closed = False

    def rely_on_spec(self, column: Column) -> None:
        if column.is_varied:
            self.doubt()

    def refuse(self, reason: str) -> NoReturn:
        raise Unsupported(reason)

    def raised(self, error: Any) -> Any:
        """Raising one that the user keeps would give it a traceback."""
        error = self.call(error) if isinstance(error, type) else error
        return error if id(error) in self.made else self.refuse("it raises an error that it keeps")

    def errors(self) -> Any:
        return () if self.is_scalar else Exception

    def new(self, container: Any) -> Any:
        self.made[id(container)] = container
        return container

    def picked(self, values: list[Any], source: Column) -> Column:
        """Parts of a column's samples."""
        part = Column.of(values)
        part.is_original, part.is_varied = source.is_original, True
        self.alias(part, [source])
        return part

    def alias(self, view: Column, others: Sequence[Column]) -> None:
        """The samples of `view` may share memory with theirs."""
        self.aliases.append([view, *others])

    def aliases_of(self, changed: Column) -> dict[int, Column]:
        found, size = {id(changed): changed}, 0
        while size != (size := len(found)):
            for group in self.aliases:
                if any(id(column) in found for column in group):
                    found |= {id(column): column for column in group}
        return found

    def expire_aliases(self, changed: Column) -> None:
        for column in self.aliases_of(changed).values():
            if column is not changed and not (column.spec and column.spec.is_scalar):
                column.expire()

    def call(self, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        kind = type(function)
        if kind is BoundMethod:
            function, arguments = function.function, (function.owner, *arguments)
        elif kind is LocalFunction:
            try:
                return function.function(*arguments, **keywords)
            except TypeError as error:
                if is_from_binding(error) and type(function.function) is functools.partial:
                    raise Unsupported("a method has no rule for those arguments") from None
                raise
        elif kind is types.BuiltinMethodType and (found := generator_behind(function)):
            function, arguments = found[0], (found[1], *arguments)
        elif kind not in DIRECT:
            look = self.lookup
            call = resolve(function, arguments, keywords, look.member, look.builtin)
            if call[0] is not function:
                return self.call(call[0], *call[1], **call[2])
        op = OPS.get(id(function))
        if op is not None and (handler := op.batched or _BY_EFFECT.get(op.effect)):
            try:
                return handler(self, op, *arguments, **keywords)
            except TypeError as error:
                if is_from_binding(error):
                    raise Unsupported(f"{op.name} has no rule for those arguments") from None
                raise
        kind = type(function)
        if kind is types.FunctionType and is_followed(function.__globals__.get("__name__", "")):
            return self._follow(function, arguments, keywords)
        if kind is Column:
            return self.call(self.agreed(function), *arguments, **keywords)
        if isinstance(function, type):
            return OPERATORS["construct"](self, function, *arguments, **keywords)
        if self.is_scalar:
            return function(*arguments, **keywords)
        name = name_of(function)
        is_reader = op is not None and op.effect and op.effect.reads_file is not None
        cure = _READ_ONCE if is_reader else _DO_IT_ONCE
        raise Unsupported(f"there is no rule for {name}", cure)

    def _follow(self, function: types.FunctionType, arguments: Any, keywords: Any) -> Any:
        twin, draws, writes = self.lookup.function(function), self.draws.cursor, self.writes
        try:
            return twin(self, *arguments, **keywords)
        except Diverged as split:
            if self.writes != writes:
                raise  # it cannot be run again from here
            mask = split.mask
        self.draws.cursor = draws

        def again(given: Any, named: Any) -> Any:
            return self._follow(function, given, named)

        return each_branch(self, mask, again, arguments, keywords)

    def special(self, owner: Any, name: str, *arguments: Any) -> Any:
        """Call a method that Python looks for on the class."""
        if (method := self.lookup.member(type(owner), name)) is MISSING:
            raise Unsupported(f"{name_of(type(owner))} has no {name}")
        return self.call(method, owner, *arguments)

    def getitem(self, owner: Any, key: Any) -> Any:
        return OPERATORS["getitem"](self, owner, key)

    def target(self, owner: Any) -> _Target:
        return _Target(self, owner)

    def operate(self, name: str, *operands: Any) -> Any:
        return OPERATORS[name](self, *operands)

    def augment(self, name: str, target: Any, value: Any) -> Any:
        return OPERATORS["augment"](self, name, target, value)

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
        OPERATORS["setitem"](self, owner, key, result)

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
                "there is no rule for the truth of a row"
            )
        for name in "__bool__", "__len__":
            if self.lookup.member(kind, name) is not MISSING:
                return self.truth(self.special(value, name))
        return True

    def _truth_of_column(self, column: Column) -> bool:
        mask = OPERATORS["truth"](self, column)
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
        """The one value that the samples have. Those with another are run apart."""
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
        items: Iterator[Any] = OPERATORS["iterate"](self, value)
        return items if pattern is None else (self.unpack(item, pattern) for item in items)

    def unpack(self, value: Any, pattern: tuple[Any, ...]) -> list[Any]:
        if type(value) is Column and "*" not in pattern:
            items = OPERATORS["split"](self, value)  # with another length, this is an error
        else:
            items = list(self.iterate(value))
        if any(type(part) is tuple for part in pattern):
            if "*" in pattern:
                raise Unsupported("it unpacks with a star and in depth at once")
            for at, (item, part) in enumerate(zip(items, pattern, strict=False)):
                items[at] = item if part is None else self.unpack(item, part)
        return items  # type: ignore[no-any-return]

    def mapping(self, value: Any) -> Any:
        return OPERATORS["mapping"](self, value)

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
