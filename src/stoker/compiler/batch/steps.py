"""Runs one library function or operator on columns. Any process.

The first time that a function meets arguments of some specs, the library itself runs on a few
samples. That gives the result's spec, the errors, and whether the result is a view, so a kernel has
only to compute the values. Those are compared too. A function without a kernel runs in a loop.
"""

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
from torch import Tensor

from stoker.compiler import examples
from stoker.compiler.batch import columns as col
from stoker.compiler.batch import kernels, ragged
from stoker.compiler.batch.columns import ARRAY_TYPES, Column, array_of, signature, spec_of
from stoker.compiler.errors import Mismatch, Unsupported, is_from_binding
from stoker.compiler.registry import Guard, Op, define, writes_to

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run

_COMPARED = 3
_SEQUENCES = list, tuple, dict
_MAX_OUTCOMES = 4096
_NOT_PURE = {"out", "inplace", "pin_memory", "requires_grad", "device", "overwrite_input", "where"}
_HARMLESS = "None", "False", "cpu"

Relation = Literal["fresh", "view", "same", "unknown"]
"""Whether a result is in new memory, is a view of the first argument, or is that argument."""


class StepResult(NamedTuple):
    spec: col.ArraySpec | None
    relation: Relation
    is_compared: bool = False


_memo: dict[Any, Any] = {}
"""Results by function and specs of the arguments: a `StepResult`, or for `describe` a value."""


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
    for name in _NOT_PURE.intersection(keywords):
        if not col.is_constant(keywords[name]) or str(keywords[name]) not in _HARMLESS:
            raise Unsupported(f"{op.name} is not supported with {name}=", "leave that argument out")


def step(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    if run.is_scalar:
        return op.function(*arguments, **keywords)
    if keywords or op not in run.checked or len(arguments) > op.max_arguments:
        _check(run, op, arguments, keywords)
    columns: list[Column] = []
    key: list[Any] = [op, run.default_dtype, signature(keywords, columns) if keywords else None]
    for value in arguments:
        key.append(signature(value, columns))
    if not columns:
        with np.errstate(**run.numpy_errors):
            result = op.function(*arguments, **keywords)
        # A worker has one thread and the trainer many, and only steps with a kernel are exact.
        is_general = op.kernel is None and op.batched is None
        if is_general and any(type(value) in ARRAY_TYPES for value in (result, *arguments)):
            run.doubt()
        return run.new(result) if op.is_fresh and type(result) in (list, dict) else result
    if op.kernel in kernels.ELEMENTWISE and type(columns[0].data) is col.Ragged:

        def on_rows(given: list[Any]) -> Column | None:
            rows = [x for x in given if type(x) is Column]
            return _batched(run, op, (*key, *[x.spec for x in rows]), rows, given, keywords)

        if (result := ragged.by_rows(run, arguments, keywords, columns, on_rows)) is not None:
            return result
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


def _batched(
    run: "Run", op: Op, key: Any, columns: list[Column], arguments: Any, keywords: Any
) -> Column | None:
    if (outcome := _memo.get(key)) is None:
        _remember(key, outcome := _learn(run, op, arguments, keywords)[0])
    (spec, relation, is_compared), first = outcome, arguments[0] if arguments else None
    if spec is None or op.kernel is None:
        return None
    if relation == "same":
        return first if type(first) is Column and len(columns) == 1 else None
    call = kernels.KernelCall(columns[0].size, op.function, spec, columns)
    try:
        values = op.kernel(call, *arguments, **keywords)
    except TypeError as error:
        if not is_from_binding(error):
            raise
        return None
    if values is None:
        return None
    if type(values) is np.ndarray and (values.shape[1:], values.dtype) != (spec.shape, spec.dtype):
        return None
    result = Column(call.size, spec, values)
    if not is_compared:
        # The outcome may be that of values which the kernel declined, such as a crop over the edge.
        latest, expected = _learn(run, op, arguments, keywords)
        if latest != outcome:
            _remember(key, latest)
            return None
        for row, sample in zip(result.array(), expected, strict=False):
            if row.tobytes() != array_of(sample).tobytes():
                op.kernel = None
                raise Mismatch(f"the kernel for {op.name} differs from the installed library")
        _remember(key, outcome._replace(is_compared=True))
        run.has_learnt = True
    run.note(op)
    if relation == "fresh":
        result.is_owned = True
    elif relation == "view" and type(first) is Column:
        result.is_owned = first.is_owned
        run.aliases.append([result, first])
    else:
        run.aliases.append([result, *columns])
    return result


def _remember(key: Any, outcome: Any) -> None:
    if len(_memo) > _MAX_OUTCOMES:
        _memo.clear()
    _memo[key] = outcome


def _learn(run: "Run", op: Op, arguments: Any, keywords: Any) -> tuple[StepResult, list[Any]]:
    count = min(_COMPARED, run.size)
    calls = col.per_sample((arguments, keywords), count, lambda column: column.first(count))
    with np.errstate(**run.numpy_errors):
        results = [op.function(*given, **named) for given, named in calls]
    if writes := op.effect is writes_to(0):  # to the copies, which then are the results
        results = [given[0] for given, _ in calls]
    if (spec := spec_of(results[0])) is None or any(spec_of(x) is not spec for x in results):
        return StepResult(None, "unknown"), results
    col.require_small(spec.nbytes)
    given = *calls[0][0], *calls[0][1].values()
    return StepResult(spec, "fresh" if writes else _relation(results[0], *given)), results


def _relation(result: Any, *given: Any) -> Relation:
    if result is given[0] and (type(result) in ARRAY_TYPES or type(result) is float):
        return "same"  # a NaN's identity matters to a dict
    if type(result) not in ARRAY_TYPES:
        return "fresh"
    memory = array_of(result)
    shared = [bool(spec_of(x)) and np.may_share_memory(memory, array_of(x)) for x in given]
    if any(shared[1:]) or getattr(result, "readonly", False):  # Pillow's may be over an array
        return "unknown"
    return "view" if shared[0] else "fresh"


def _looped(run: "Run", op: Op, columns: list[Column], arguments: Any, keywords: Any) -> Column:
    run.note(op, looped=True)
    for column in columns:
        if column.spec is None:
            col.require_plain(column.samples())
    calls = (col.per_sample(part, run.size) for part in (arguments, keywords))
    results = (op.function(*given, **named) for given, named in zip(*calls, strict=True))
    with np.errstate(**run.numpy_errors):
        values = [next(results)]
        if spec := spec_of(values[0]):
            col.require_small(spec.nbytes)
        values += results
    result, first = Column.of(values), arguments[0] if arguments else None
    # `np.round` may return its input, and a new container may hold what its arguments held.
    is_input = type(first) is Column and any(map(operator.is_, values, first.samples()))
    is_flat = not isinstance(values[0], _SEQUENCES) or all(map(_is_flat, arguments))
    result.is_owned = op.is_fresh and is_flat and not is_input
    if not result.is_owned:
        result.is_original = (
            type(first) is Column
            and all(x.is_original or (x.spec and x.spec.is_scalar) for x in columns)
            and not any(type(x) in ARRAY_TYPES or id(x) in run.made for x in arguments[1:])
        )
        run.aliases.append([result, *columns])
    return result


def _is_flat(value: Any) -> bool:
    return not any(issubclass(kind, _SEQUENCES) for kind in col.kinds_of(value))


def describe(run: "Run", op: Op, value: Any, *arguments: Any, **keywords: Any) -> Any:
    """Call a function whose result follows from its first argument's spec."""
    columns: list[Column] = []
    if type(value) is not Column:
        return step(run, op, value, *arguments, **keywords)
    key = "describe", op, signature((arguments, keywords), columns), value.spec
    run.rely_on_specs()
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
    columns: list[Column] = []
    signature((arguments, keywords), columns)
    if not run.aliases_of(target).keys().isdisjoint(id(x) for x in columns if x is not target):
        raise Unsupported("an array is written to from a view of itself")
    if (result := step(run, op, target, *arguments, **keywords)).spec is None:
        target.spec, result = None, Column.of(target.values)  # a loop has changed each sample
    return overwrite(run, target, result)


def require_own_memory(target: Any) -> None:
    if type(target) is not Column or not target.is_owned:
        reason = "it changes an array in place that may be the dataset's own"
        raise Unsupported(reason, "copy the array first, or compute a new one")


def overwrite(run: "Run", target: Column, result: Column) -> Column:
    """Give a column the values of another, as a change in place does. Its aliases lose theirs."""
    run.writes += 1
    target.data, target.values = result.data, result.values
    target.is_original &= result.is_original
    for alias in run.aliases_of(target).values():
        if alias is not target and not (alias.spec and alias.spec.is_scalar):
            alias.spec = alias.data = alias.values = None
    return target


def on_cpu(run: "Run", op: Op, value: Any, *arguments: Any, **keywords: Any) -> Any:
    for one in (*arguments, keywords.get("dtype")):
        if type(one) is int or (type(one) is str and one != "cpu") or "cuda" in repr(one):
            raise Unsupported("it may move a sample to another device", "use the loader's device=")
    return step(run, op, value, *arguments, **keywords)


def legacy(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Call a legacy constructor, but not with a size: `FloatTensor(3)` is uninitialised memory."""
    if len(arguments) != 1 or not col.kinds_of(arguments[0]) <= {list, tuple, *kernels.INDEXED}:
        raise Unsupported(f"{op.name} is given a size", "use torch.zeros or torch.tensor")
    return step(run, op, *arguments, **keywords)


def create(run: "Run", op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Create an array for each sample, which that sample may then fill."""
    model = arguments[0] if arguments and op.name.endswith("_like") else None
    if type(model) is Column and not col.ragged_of(model) and model.pack() is not None:
        run.rely_on_specs()
        arguments = *model.first(1), *arguments[1:]
    made = step(run, op, *arguments, **keywords)
    if type(made) is Column or run.is_scalar:
        return made
    if (spec := spec_of(made)) is None:
        raise Unsupported(f"{op.name} makes an array that is empty, or not of numbers")
    col.require_small(spec.nbytes)
    run.note(op)
    data = np.broadcast_to(array_of(made), (run.size, *spec.shape))
    return Column(run.size, spec, data, is_owned=True)


def is_tensor(run: "Run", _op: Op, value: Any) -> Any:
    return run.call(isinstance, value, Tensor)


def _on_numbers(run: "Run", op: Op, operands: Any) -> Column | None:
    """Apply an operator to each sample's numbers, which for so few is as quick as NumPy."""
    specs = [x.pack() if type(x) is Column else spec_of(x) for x in operands]
    if not all(spec and spec.is_scalar for spec in specs):
        return None
    result = Column.of(list(map(op.function, *[col.per_sample(x, run.size) for x in operands])))
    if kernels.CASTS_BY_VALUE and not all(spec and spec.kind in col.NUMBERS for spec in specs):
        run.is_varied = True
    else:  # the operands' types decide the result's
        result.spec = spec_of(result.samples()[0])
    return result


def _operate(op: Op, run: "Run", *operands: Any) -> Any:
    left, right = type(operands[0]), type(operands[-1])
    if left in col.NUMBERS and right in col.NUMBERS:
        return op.function(*operands)
    is_offset = op.function is operator.add and right is int and operands[1] >= 0
    if is_offset and left is Column and operands[0].spec is col.INTEGER:
        source, offset = operands[0].origin or (operands[0], 0)
        return Column(run.size, col.INTEGER, origin=(source, offset + operands[1]))
    is_typed = op.function is not operator.pow  # the type of a power depends on the values
    if Column in (left, right) and is_typed and (new := _on_numbers(run, op, operands)) is not None:
        return new
    if left in (list, tuple) and (op.function, right) in _MOVES_ITEMS:
        return run.new(op.function(*operands))
    return step(run, op, *operands)


def augment(run: "Run", name: str, target: Any, value: Any) -> Any:
    kinds = col.kinds_of(target)
    if run.is_scalar or (kinds <= {np.ndarray, Tensor} and name in _AUGMENTED):
        return write_to(run, _AUGMENTED[name], target, value)
    if type(target) is list and name == "add" and type(value) in (list, tuple):
        run.call(list.extend, target, value)
        return target
    if any(hasattr(kind, f"__i{name.rstrip('_')}__") for kind in kinds):
        raise Unsupported("it changes a sample's container in place", "build a new one")
    return run.operate(name, target, value)


_MOVES_ITEMS = {(operator.mul, int), (operator.add, list), (operator.add, tuple)}
_BINARY = "add sub mul truediv floordiv mod pow and_ or_ xor lshift rshift"
_POINTWISE = "eq ne lt le gt ge neg invert"
_AUGMENTED: dict[str, Op] = {}
OPERATORS: dict[str, Callable[..., Any]] = {}
"""The function for each operator, by its name in `operator`. It takes the run and the operands."""
OPERATORS["matmul"] = lambda run, *_: run.refuse("a matrix product may round differently in a copy")
for _name in f"{_BINARY} {_POINTWISE} pos".split():
    _bare, _kernel = _name.rstrip("_"), kernels.OPERATOR_KERNELS.get(_name)
    _guard = Guard((Tensor, f"__{side}{_bare}__") for side in ("", "r", "i"))
    (_op,) = define(operator, _name, is_fresh=_name != "pos", guard=_guard)
    _op.name = f"operator {_bare}"
    _op.kernel = _kernel or (kernels.pointwise if _name in _POINTWISE.split() else None)
    OPERATORS[_name] = functools.partial(_operate, _op)
    if _name in _BINARY.split():
        _op = Op(f"operator i{_bare}", getattr(operator, f"i{_bare}"), writes_to(0), guard=_guard)
        _op.kernel, _AUGMENTED[_name] = _kernel and kernels.in_place(_name), _op
