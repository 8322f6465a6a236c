"""Runs one library function or operator on columns. Any process.

The first time that a function meets arguments of some specs, the library itself runs on a few
samples. That gives the result's spec, the errors, and whether the result is a view, so a kernel has
only to compute the values. Those are compared too. A function without a kernel runs in a loop.
"""

import dataclasses
import enum
import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from stoker.compiler import examples
from stoker.compiler.batch import kernels
from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ARRAYS,
    INTEGER,
    MAX_SAMPLE_BYTES,
    ArraySpec,
    Column,
    array_of,
    columns_in,
    is_constant,
    per_sample,
    require_plain,
    signature,
    spec_of,
    too_big,
)
from stoker.compiler.batch.kernels import (
    OPERATOR_KERNELS,
    UFUNCS,
    assign,
    gather,
    in_place,
    integers,
    varying_part,
)
from stoker.compiler.errors import Mismatch, Unsupported, is_from_binding
from stoker.compiler.registry import Guard, Op, define, writes_to

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run

OPERATORS: dict[str, Callable[..., Any]] = {}
"""The function for each operator, by its name in `operator`. It takes the run and the operands."""
_EXACT = "add", "sub", "mul"


def _operator(name: str, kernel: Any) -> Callable[..., Any]:
    bare = name.rstrip("_")
    guard = Guard((Tensor, f"__{side}{bare}__") for side in ("", "r", "i"))
    (op,) = define(operator, name, kernel=kernel, is_fresh=name != "pos", guard=guard)
    op.name = f"operator {bare}"

    def operate(run: "Run", left: Any, *right: Any) -> Any:
        if type(left) is int and right and type(right[0]) is int:
            return op.function(left, *right)
        if name in _EXACT:
            operands = (*right, left) if type(left) is int and name != "sub" else (left, *right)
            if (result := kernels.on_indices(op.function, *operands)) is not None:
                return result
        if type(left) in (list, tuple) and (
            (name == "mul" and type(right[0]) is int)
            or (name == "add" and type(right[0]) in (list, tuple))
        ):
            return run.new(op.function(left, *right))  # it may hold columns, and only moves them
        return step(run, op, left, *right)

    return operate


for _name in [
    *OPERATOR_KERNELS,
    *["pow", "and_", "or_", "xor", "lshift", "rshift", "pos", "invert"],
]:
    OPERATORS[_name] = _operator(_name, OPERATOR_KERNELS.get(_name))
OPERATORS["matmul"] = lambda run, *_: run.refuse("a matrix product may round differently in a copy")


_AUGMENTED = {
    name: Op(
        f"operator i{name}",
        getattr(operator, f"i{name.rstrip('_')}"),
        writes_to(0),
        kernel=in_place(name) if name in UFUNCS else None,
        guard=Guard([(Tensor, f"__i{name.rstrip('_')}__")]),
    )
    for name in (*UFUNCS, "pow", "and_", "or_", "xor", "lshift", "rshift")
}


def augment(run: "Run", name: str, target: Any, value: Any) -> Any:
    kinds = target.kinds() if type(target) is Column else {type(target)}
    if run.is_scalar or (kinds <= {ndarray, Tensor} and name in _AUGMENTED):
        return write_to(run, _AUGMENTED[name], target, value)
    if type(target) is list and name == "add" and type(value) in (list, tuple):
        run.call(list.extend, target, value)
        return target
    if any(hasattr(kind, f"__i{name.rstrip('_')}__") for kind in kinds):
        raise Unsupported("it changes a sample's container in place", "build a new one")
    return run.operate(name, target, value)


def is_tensor(run: "Run", _op: Op, value: Any) -> Any:
    return run.call(isinstance, value, Tensor)


def on_cpu(run: "Run", op: Op, value: Any, *arguments: Any, **keywords: Any) -> Any:
    for one in (*arguments, keywords.get("dtype")):
        if (
            (type(one) is str and one != "cpu")
            or type(one) is int
            or "cuda" in str(type(one) is not Column and one)
        ):
            raise Unsupported("it may move a sample to another device", "use the loader's device=")
    return step(run, op, value, *arguments, **keywords)


def legacy(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Call a legacy constructor, but not with a size: `FloatTensor(3)` is uninitialised memory."""
    kinds = set[type]()
    if len(arguments) == 1:
        kinds = arguments[0].kinds() if type(arguments[0]) is Column else {type(arguments[0])}
    if not kinds or not (kinds <= {list, tuple, Tensor, *ARRAYS}):
        raise Unsupported(f"{op.name} is given a size", "use torch.zeros or torch.tensor")
    return step(run, op, *arguments, **keywords)


@functools.cache
def _as_cast(op: Op) -> Op:
    return dataclasses.replace(op, batched=None, kernel=kernels.cast, is_fresh=False)


def tolist(run: "Run", op: Op, value: Any) -> Any:
    is_number = type(value) is Column and value.spec is not None and not value.spec.shape
    return step(run, _as_cast(op) if is_number else op, value)


def create(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Create an array for each sample, which that sample may then fill."""
    made = step(run, op, *arguments, **keywords)
    if type(made) is Column or run.is_scalar:
        return made
    if (spec := spec_of(made)) is None:
        raise Unsupported(f"{op.name} makes an array that is empty, or not of numbers")
    if spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    run.note(op)
    column = Column.over(np.broadcast_to(array_of(made), (run.size, *spec.shape)), spec)
    column.memory = object()
    return column


def _window(base: Any, start: int, length: int, step: Any, before: Any, after: Any) -> Any:
    return base[(*before, slice(start, start + length, step), *after)]


def as_window(key: Any) -> tuple[Any, ...] | None:
    """Return the arguments of `_window`, if the key has a slice of one length at varying places."""
    found = ((key,), 0) if type(key) is slice else varying_part(key)
    if found is None or type(cut := found[0][found[1]]) is not slice:
        return None
    (parts, at), starts, stops = found, integers(cut.start), integers(cut.stop)
    if starts is None or stops is None or not (cut.step is None or type(cut.step) is int):
        return None
    length, *others = set((stops - starts).tolist())
    if others or min(length, cut.step or 1) <= 0:
        return None
    start = Column.over(starts, INTEGER)
    start.span = cut.start.span
    return start, length, cut.step, parts[:at], parts[at + 1 :]


_GUARD = Guard([(torch.Tensor, "__getitem__"), (torch.Tensor, "__setitem__")])
GATHER = Op("indexing an array", operator.getitem, kernel=gather, guard=_GUARD)
WINDOW = Op("a window of an array", _window, kernel=kernels.windows, guard=_GUARD)


ASSIGN = Op("assigning into an array", operator.setitem, writes_to(0), kernel=assign, guard=_GUARD)

_COMPARED = 3
_SEQUENCES = list, tuple, dict
_MAX_OUTCOMES = 4096
_NOT_PURE = {"out", "inplace", "pin_memory", "requires_grad", "device", "overwrite_input", "where"}


class Relation(enum.Enum):
    FRESH = enum.auto()
    VIEW = enum.auto()
    """A view of the first argument."""
    SAME = enum.auto()
    UNKNOWN = enum.auto()


_FRESH, _VIEW, _SAME = Relation.FRESH, Relation.VIEW, Relation.SAME  # an enum's lookup is slow


class Outcome(NamedTuple):
    spec: ArraySpec | None
    relation: Relation
    is_compared: bool = False


_memo: dict[Any, Any] = {}
"""Results by function and specs of the arguments: an `Outcome`, or for `describe` a value."""


def require_unpatched(run: "Run", op: Op) -> None:
    """Raise unless the entry agrees with its library, whose functions nobody has replaced."""
    if op not in run.checked:
        if op.guard is not None and not run.lookup.watch(op.guard):
            raise Unsupported(f"a function that {op.name} calls has been replaced")
        if not op.is_checked:
            examples.check(op)
        run.checked.add(op)


def _check(run: "Run", op: Op, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    require_unpatched(run, op)
    if len(arguments) > op.max_arguments:
        raise Unsupported(f"{op.name} is not supported with so many arguments", "pass them by name")
    for name in _NOT_PURE.intersection(keywords) if keywords else ():
        value = keywords[name]
        if not (value is None or value is False or (is_constant(value) and str(value) == "cpu")):
            raise Unsupported(f"{op.name} is not supported with {name}=", "leave that argument out")


def step(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    if run.is_scalar:
        return op.function(*arguments, **keywords)
    if keywords or op not in run.checked or len(arguments) > op.max_arguments:
        _check(run, op, arguments, keywords)
    columns: list[Column] = []
    key: list[Any] = [op, run.default_dtype]
    for value in arguments:
        if type(value) is Column:
            columns.append(value)
            key.append(Column)
        else:
            key.append(signature(value, columns))
    if keywords:
        key.append(signature(keywords, columns))
    if not columns:
        with np.errstate(**run.numpy_errors):
            result = op.function(*arguments, **keywords)
        if run.dry_run is not None and _may_use_threads(op, [result, *arguments]):
            run.doubt()
        return run.new(result) if op.is_fresh and type(result) in (list, dict) else result
    if op.kernel is not None:
        for column in columns:
            spec = column.spec or column.pack(lists=op.takes_lists)
            # An earlier step may have packed lists, which this function does not take as arrays.
            if spec is None or (spec.kind in _SEQUENCES and not op.takes_lists):
                break
            key.append(spec)
        else:
            if (result := _batched(run, op, tuple(key), columns, arguments, keywords)) is not None:
                return result
    return _looped(run, op, columns, arguments, keywords)


def _may_use_threads(op: Op, values: list[Any]) -> bool:
    """Return whether a step with these values may round differently on more threads.

    A worker has one thread and the trainer many. Only steps with a kernel are known to be exact.
    """
    is_general = op.kernel is None and op.batched is None
    return is_general and any(type(value) in ARRAY_TYPES for value in values)


def _batched(
    run: "Run", op: Op, key: Any, columns: list[Column], arguments: Any, keywords: Any
) -> Column | None:
    if (outcome := _memo.get(key)) is None:
        _remember(key, outcome := _learn(run, op, arguments, keywords)[0])
    (spec, relation, is_compared), first = outcome, arguments[0] if arguments else None
    if spec is None or op.kernel is None:
        return None
    if spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    if relation is _SAME:
        return first if type(first) is Column and len(columns) == 1 else None
    try:
        values = op.kernel(run, spec, *arguments, **keywords)
    except TypeError as error:
        if not is_from_binding(error):
            raise
        values = None
    if values is None:
        return None
    result = Column(run.size, spec)
    if type(values) is np.ndarray:
        if values.shape[1:] != spec.shape or values.dtype != spec.dtype:
            return None
        result.data = values
    else:
        result.writer = values
        run.deferred[values] = result
    if not is_compared:
        # The outcome may be that of values which the kernel declined, such as a crop over the edge.
        latest, expected = _learn(run, op, arguments, keywords)
        if latest != outcome:
            run.deferred.pop(result.writer, None)  # type: ignore[arg-type]
            _remember(key, latest)
            return None
        _compare(op, result, expected)
        _remember(key, outcome._replace(is_compared=True))
        run.has_learnt = True
    if run.dry_run is not None:
        run.note(op)
    for column in columns:
        result.is_varied |= column.is_varied
    if relation is _FRESH:
        result.memory = object()
    elif relation is _VIEW and type(first) is Column:
        result.memory = first.memory
        run.aliases.append([result, first])
    else:
        run.aliases.append([result, *columns])
    return result


def _remember(key: Any, outcome: Any) -> None:
    if len(_memo) > _MAX_OUTCOMES:
        _memo.clear()
    _memo[key] = outcome


def _learn(run: "Run", op: Op, arguments: Any, keywords: Any) -> tuple[Outcome, list[Any]]:
    count = min(_COMPARED, run.size)
    calls = per_sample((arguments, keywords), count, lambda column: column.first(count))
    with np.errstate(**run.numpy_errors):
        results = [op.function(*given, **named) for given, named in calls]
    spec = spec_of(results[0])
    if any(spec_of(result) is not spec for result in results):
        spec = None
    given = [*calls[0][0], *calls[0][1].values()]
    return Outcome(spec, _relation(results[0], given) if spec else Relation.UNKNOWN), results


def _relation(result: Any, given: list[Any]) -> Relation:
    if type(result) not in ARRAY_TYPES:
        return Relation.FRESH
    if result is given[0]:
        return Relation.SAME
    memory = array_of(result)
    shared = [
        type(x) in ARRAY_TYPES and bool(spec_of(x)) and np.may_share_memory(memory, array_of(x))
        for x in given
    ]
    if any(shared[1:]) or getattr(result, "readonly", False):  # Pillow's may be over an array
        return Relation.UNKNOWN
    return Relation.VIEW if shared[0] else Relation.FRESH


def _compare(op: Op, result: Column, expected: list[Any]) -> None:
    for row, sample in zip(result.array(), expected, strict=False):
        if row.tobytes() != array_of(sample).tobytes():
            op.kernel = None
            raise Mismatch(f"the kernel for {op.name} differs from the installed library")


def _looped(run: "Run", op: Op, columns: list[Column], arguments: Any, keywords: Any) -> Column:
    run.note(op, looped=True)
    for column in columns:
        if column.spec is None:
            require_plain(column.samples())
    if arguments and next(columns_in(keywords), None) is None:
        samples = [per_sample(value, run.size, Column.samples) for value in arguments]
        results: Any = map(functools.partial(op.function, **keywords), *samples)
    else:
        calls = per_sample((arguments, keywords), run.size, Column.samples)
        results = (op.function(*given, **named) for given, named in calls)
    with np.errstate(**run.numpy_errors):
        values = [next(results)]
        if (spec := spec_of(values[0])) and spec.nbytes > MAX_SAMPLE_BYTES:
            raise too_big()
        values += results
    result = Column.of(values)
    result.is_varied = True
    is_fresh = op.is_fresh
    if is_fresh and arguments and type(arguments[0]) is Column:  # `np.round` may return its input
        is_fresh = not any(map(operator.is_, values, arguments[0].samples()))
    # A new container may hold what its arguments held.
    if is_fresh and (not isinstance(values[0], _SEQUENCES) or all(map(_is_flat, arguments))):
        result.memory = object()
    else:
        result.is_original = all(x.is_original or (x.spec and x.spec.is_scalar) for x in columns)
        result.is_original &= not any(
            type(x) in ARRAY_TYPES or id(x) in run.made for x in arguments[1:]
        )
        result.is_original &= bool(arguments) and type(arguments[0]) is Column
        run.aliases.append([result, *columns])
    return result


def _is_flat(value: Any) -> bool:
    kinds = value.kinds() if type(value) is Column else {type(value)}
    return not any(issubclass(kind, _SEQUENCES) for kind in kinds)


def describe(run: "Run", op: Op, value: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a function whose result follows from its first argument's spec."""
    columns: list[Column] = []
    if type(value) is not Column:
        return step(run, op, value, *arguments, **keywords)
    key = "describe", op, signature((arguments, keywords), columns), value.spec
    run.rely_on_spec(value)
    if columns or value.spec is None:
        return run.agreed(step(run, op, value, *arguments, **keywords))
    _check(run, op, arguments, keywords)
    if key not in _memo:
        _remember(key, op.function(value.first(1)[0], *arguments, **keywords))
    result = _memo[key]
    return run.new(result.copy()) if type(result) is list else result


def write_to(run: "Run", op: Op, target: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a function that changes its first argument."""
    if run.is_scalar:
        return op.function(target, *arguments, **keywords)
    require_own_memory(target)
    _check(run, op, arguments, keywords)
    columns = [target]
    key = op, signature((arguments, keywords), columns)
    if not run.aliases_of(target).keys().isdisjoint(id(x) for x in columns[1:] if x is not target):
        raise Unsupported("an array is written to from a view of itself")
    run.writes += 1
    result = None
    specs = [column.pack() for column in columns] if op.kernel is not None else [None]
    if None not in specs and target.spec is not None and target.spec.writeable:
        # The function is tried on copies, and would return the same object.
        pure = _out_of_place(op)
        result = _batched(run, pure, (key, *specs), columns, (target, *arguments), keywords)
    if result is None or result.spec is None or target.spec is None:
        _looped(run, op, columns, (target, *arguments), keywords)
        target.spec = target.data = target.writer = None
        target.is_varied = True
        run.expire_aliases(target)
    else:
        overwrite(run, target, result)
    return target


def require_own_memory(target: Any) -> None:
    if type(target) is not Column or target.memory is None:
        raise Unsupported(
            "it changes an array in place that may be the dataset's own",
            "copy the array first, or compute a new one",
        )


def overwrite(run: "Run", target: Column, result: Column) -> None:
    """Give a column the values of another with the same spec, as a change in place does."""
    target.data, target.writer, target.values = result.data, result.writer, None
    target.is_original = False
    run.expire_aliases(target)


@functools.cache
def _out_of_place(op: Op) -> Op:
    """Return an entry that applies an in-place function to a copy, and returns the copy."""

    def on_a_copy(target: Any, *arguments: Any, **keywords: Any) -> Any:
        copy = target.copy() if type(target) is np.ndarray else target.clone()
        op.function(copy, *arguments, **keywords)
        return copy

    return Op(op.name, on_a_copy, kernel=op.kernel, is_checked=True)
