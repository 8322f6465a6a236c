"""Rules for NumPy and torch: constructors, casts, shapes and arithmetic. Any process."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from stoker import torch_internals
from stoker.compiler.batch import kernels
from stoker.compiler.batch.arguments import columns_in
from stoker.compiler.batch.columns import MAX_SAMPLE_BYTES, Column, too_big
from stoker.compiler.batch.kernels import NUMERIC, Values
from stoker.compiler.batch.objects import PROPERTIES, TYPE_HANDLERS
from stoker.compiler.batch.run import OPERATORS, Run
from stoker.compiler.batch.specs import ARRAYS, Array, ArraySpec, array_of, spec_of
from stoker.compiler.batch.steps import describe, step, write_to
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Guard, Op, define, writes_to

_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
_UFUNCS |= {"floordiv": np.floor_divide, "mod": np.remainder}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_EXACT = "add", "sub", "mul"
_SEQUENCES = list, tuple


def _operator(name: str, kernel: Any) -> Callable[..., Any]:
    bare = name.rstrip("_")
    guard = Guard((Tensor, f"__{side}{bare}__") for side in ("", "r", "i"))
    (op,) = define(operator, name, kernel=kernel, is_fresh=name != "pos", guard=guard)
    op.name = f"operator {bare}"

    def operate(run: Run, left: Any, *right: Any) -> Any:
        if type(left) is int and right and type(right[0]) is int:
            return op.function(left, *right)
        if name in _EXACT and (result := kernels.on_indices(op.function, left, *right)) is not None:
            return result
        if type(left) in _SEQUENCES and (
            (name == "mul" and type(right[0]) is int)
            or (name == "add" and type(right[0]) in _SEQUENCES)
        ):
            return run.new(op.function(left, *right))  # it may hold columns, and only moves them
        return step(run, op, left, *right)

    return operate


OPERATOR_KERNELS: dict[str, Any] = {
    name: kernels.arithmetic(ufunc) for name, ufunc in _UFUNCS.items()
}
OPERATOR_KERNELS |= {name: kernels.comparison(ufunc) for name, ufunc in _COMPARISONS.items()}
OPERATOR_KERNELS |= {"neg": kernels.unary(np.negative)}
for _name in [
    *OPERATOR_KERNELS,
    *["pow", "and_", "or_", "xor", "lshift", "rshift", "pos", "invert"],
]:
    OPERATORS[_name] = _operator(_name, OPERATOR_KERNELS.get(_name))
OPERATORS["matmul"] = lambda run, *_: run.refuse("a matrix product may round differently in a copy")


def in_place(name: str) -> Callable[..., Values]:
    def kernel(
        run: Run, spec: ArraySpec, target: Column, other: Any, *rest: Any, **named: Any
    ) -> Values:
        """In place, a wider operand is not rounded to the target's dtype first."""
        wide = other.spec if type(other) is Column else spec_of(other)
        if wide is None or (wide.dtype != spec.dtype and wide.kind not in (int, float, bool)):
            return None
        return OPERATOR_KERNELS[name](run, spec, target, other, *rest, **named)  # type: ignore[no-any-return]

    return kernel


_AUGMENTED = {
    name: Op(
        f"operator i{name}",
        getattr(operator, f"i{name.rstrip('_')}"),
        writes_to(0),
        kernel=in_place(name) if name in _UFUNCS else None,
        guard=Guard([(Tensor, f"__i{name.rstrip('_')}__")]),
    )
    for name in (*_UFUNCS, "pow", "and_", "or_", "xor", "lshift", "rshift")
}


def _augment(run: Run, name: str, target: Any, value: Any) -> Any:
    kinds = target.kinds() if type(target) is Column else {type(target)}
    if run.is_scalar or (kinds <= {ndarray, Tensor} and name in _AUGMENTED):
        return write_to(run, _AUGMENTED[name], target, value)
    if type(target) is list and name == "add" and type(value) in _SEQUENCES:
        run.call(list.extend, target, value)
        return target
    if any(hasattr(kind, f"__i{name.rstrip('_')}__") for kind in kinds):
        raise Unsupported("it changes a sample's container in place", "build a new one")
    return run.operate(name, target, value)


OPERATORS["augment"] = _augment


def convert(run: Run, op: Op, *arguments: Any, **keywords: Any) -> Any:
    if arguments and (custom := TYPE_HANDLERS.get(type(arguments[0]))) is not None:
        return custom.attribute(run, arguments[0], "__array__")(op, *arguments[1:], **keywords)
    return step(run, op, *arguments, **keywords)


def is_tensor(run: Run, _op: Op, value: Any) -> Any:
    return run.call(isinstance, value, Tensor)


def on_cpu(run: Run, op: Op, value: Any, *arguments: Any, **keywords: Any) -> Any:
    for one in (*arguments, keywords.get("dtype")):
        if (
            (type(one) is str and one != "cpu")
            or type(one) is int
            or "cuda" in str(type(one) is not Column and one)
        ):
            raise Unsupported("it may move a sample to another device", "use the loader's device=")
    return step(run, op, value, *arguments, **keywords)


def legacy(run: Run, op: Op, *arguments: Any, **keywords: Any) -> Any:
    """`torch.FloatTensor(3)` is three numbers that nothing has set."""
    kinds = set[type]()
    if len(arguments) == 1:
        kinds = arguments[0].kinds() if type(arguments[0]) is Column else {type(arguments[0])}
    if not kinds or not (kinds <= {list, tuple, Tensor, *ARRAYS}):
        raise Unsupported(f"{op.name} is given a size", "use torch.zeros or torch.tensor")
    return step(run, op, *arguments, **keywords)


def item(run: Run, spec: ArraySpec, value: Any, *at: Any) -> Values:
    return None if at else kernels.cast(run, spec, value)


@functools.cache
def _as_cast(op: Op) -> Op:
    return dataclasses.replace(op, batched=None, kernel=kernels.cast, is_fresh=False)


def tolist(run: Run, op: Op, value: Any) -> Any:
    is_number = type(value) is Column and value.spec is not None and not value.spec.shape
    return step(run, _as_cast(op) if is_number else op, value)


absolute = kernels.unary(np.abs)


def _only_first(kernel: Callable[..., Values]) -> Callable[..., Values]:
    """For a kernel whose first argument alone may be a column, and is given as its array."""

    def checked(
        _run: Run, spec: ArraySpec, value: Any = None, /, *arguments: Any, **keywords: Any
    ) -> Values:
        if type(value) is not Column or next(columns_in((arguments, keywords)), None) is not None:
            return None
        if value.spec is None or value.spec.kind not in NUMERIC or value.spec.dtype != spec.dtype:
            return None
        return kernel(spec, value.array(), *arguments, **keywords)

    return checked


@_only_first
def reshape(spec: ArraySpec, data: Array, *arguments: Any, **keywords: Any) -> Values:
    has_order = any(type(x) is str and x != "C" for x in (*arguments, *keywords.values()))
    return None if has_order else data.reshape(len(data), *spec.shape)


def _axes(axes: Any, count: int) -> list[int] | None:
    listed = [axes] if type(axes) is int else axes
    if (
        type(listed) not in (list, tuple, torch.Size)
        or set(map(type, listed)) != {int}
        or not count
    ):
        return None
    return [axis % count + 1 for axis in listed]


@_only_first
def permute(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    order = (*axes, *named.values()) or tuple(range(data.ndim - 1))[::-1]
    listed = _axes(order[0] if len(order) == 1 else order, data.ndim - 1)
    return listed and data.transpose(0, *listed)  # type: ignore[return-value]


@_only_first
def swap(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    listed = _axes((*axes, *named.values()), data.ndim - 1)
    return listed and data.swapaxes(*listed)  # type: ignore[return-value]


@_only_first
def move(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    listed = None if named else _axes(axes, data.ndim - 1)
    return listed and np.moveaxis(data, *listed)  # type: ignore[return-value]


@_only_first
def flip(_spec: ArraySpec, data: Array, *axes: Any, **named: Any) -> Values:
    given = (*axes, *named.values())
    listed = _axes(given[0] if len(given) == 1 else given, data.ndim - 1)
    return listed and np.flip(data, tuple(listed))  # type: ignore[return-value]


def joining(join: Callable[..., Array]) -> Callable[..., Values]:
    def kernel(
        run: Run, spec: ArraySpec, items: Any = None, /, *given: Any, **named: Any
    ) -> Values:
        if type(items) not in _SEQUENCES or not named.keys() <= {"dim", "axis"} or given[1:]:
            return None
        axes = _axes((*given, *named.values()) or 0, len(spec.shape))
        dtypes = {
            x.spec.dtype if type(x) is Column and x.spec else getattr(spec_of(x), "dtype", None)
            for x in items
        }
        parts = [kernels.rows_of(run, item, spec.dtype) for item in items]
        if (
            axes is None
            or (len(dtypes) > 1 and spec.dtype.itemsize < 4)
            or any(x is None for x in parts)
        ):
            return None
        return join(
            [np.broadcast_to(x, (run.size, *x.shape[1:])) for x in parts if x is not None], axes[0]
        )

    return kernel


def create(run: Run, op: Op, *arguments: Any, **keywords: Any) -> Any:
    """Each sample gets an array of its own, which it may fill."""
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


def filled(value: int) -> Callable[..., Values]:
    def kernel(
        run: Run, spec: ArraySpec, _like: Any = None, /, *given: Any, **named: Any
    ) -> Values:
        if next(columns_in((given, named)), None) is not None:
            return None
        return np.full((run.size, *spec.shape), value, spec.dtype)

    return kernel


def clamp(_run: Run, spec: ArraySpec, value: Any, min: Any = None, max: Any = None) -> Values:
    """Libraries differ over NaN and the sign of zero, so it takes neither."""
    bounds = [x for x in (min, max) if x is not None]
    if type(value) is not Column or value.spec is None or value.spec.dtype != spec.dtype:
        return None
    if spec.dtype not in (np.float32, np.float64) or not set(map(type, bounds)) <= {int, float}:
        return None
    if not all(x == 0 or 1e-30 < abs(x) < 1 << 24 for x in bounds) or "-0.0" in map(str, bounds):
        return None
    if np.isnan(data := value.array()).any() or (
        0 in bounds and (np.signbit(data) & (data == 0)).any()
    ):
        return None
    low, high = (None if x is None else spec.dtype.type(x) for x in (min, max))
    return np.asarray(np.clip(data, low, high))


def search(side: Any) -> Callable[..., Values]:
    def kernel(
        _run: Run, _spec: ArraySpec, items: Any, item: Any, *rest: Any, **named: Any
    ) -> Values:
        if rest or named or type(items) is not list or type(item) is not Column:
            return None
        bounds = (
            np.array(items) if set(map(type, items)) == {int} and items == sorted(items) else None
        )
        if bounds is None or bounds.dtype != np.int64 or item.kinds() != {int}:
            return None
        return np.searchsorted(bounds, item.array(), side)

    return kernel


def _property(name: str, handler: Callable[..., Any], **details: Any) -> None:
    op = Op(f".{name}", operator.attrgetter(name), **details)
    PROPERTIES[name] = lambda run, owner: handler(run, op, owner)


for _name in "shape", "ndim", "dtype", "size", "device":
    _property(_name, describe)
_property("T", step, kernel=permute)


def call_module(run: Run, _op: Op, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    look = run.lookup
    has_hooks = look.has_any(module, _OWN_HOOKS) or look.has_any(_MODULE, _GLOBAL_HOOKS)
    if has_hooks or look.member(type(module), "_call_impl") is not _CALL:
        raise Unsupported(f"{type(module).__name__} has hooks, or is compiled by torch")
    return run.call(run.attribute(module, "forward"), *arguments, **keywords)


_CALL, _MODULE = torch_internals.module_call, torch.nn.modules.module
_OWN_HOOKS, _GLOBAL_HOOKS = torch_internals.OWN_HOOKS, torch_internals.GLOBAL_HOOKS
