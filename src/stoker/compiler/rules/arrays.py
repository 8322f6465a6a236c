"""Rules for NumPy and torch: constructors, casts, shapes and arithmetic. Any process."""

import bisect
import builtins
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from stoker import torch_internals
from stoker.compiler import kernels
from stoker.compiler.arguments import columns_in
from stoker.compiler.columns import MOST_SAMPLE_BYTES, Column, too_big
from stoker.compiler.errors import Unsupported
from stoker.compiler.forms import ARRAYS, NUMPY_SCALARS, Array, Form, array_of, form_of
from stoker.compiler.kernels import NUMERIC, Values
from stoker.compiler.objects import CUSTOM, PROPERTIES
from stoker.compiler.run import OPERATORS, Run
from stoker.compiler.steps import describe, step, write_to
from stoker.compiler.table import Rule, Watch, define

_UFUNCS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "truediv": np.true_divide}
_UFUNCS |= {"floordiv": np.floor_divide, "mod": np.remainder}
_COMPARISONS = {"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal}
_COMPARISONS |= {"gt": np.greater, "ge": np.greater_equal}
_EXACT = "add", "sub", "mul"
_SEQUENCES = list, tuple
_owner: Any


def _operator(name: str, kernel: Any) -> Callable[..., Any]:
    bare = name.rstrip("_")
    watch = Watch((Tensor, f"__{side}{bare}__") for side in ("", "r", "i"))
    (rule,) = define(operator, name, step, kernel=kernel, is_fresh=name != "pos", watch=watch)
    rule.name = f"operator {bare}"
    rule.mode = "batch" if kernel else "loop"

    def operate(run: Run, left: Any, *right: Any) -> Any:
        if type(left) is int and right and type(right[0]) is int:
            return rule.function(left, *right)
        if (
            name in _EXACT
            and (result := kernels.on_indices(rule.function, left, *right)) is not None
        ):
            return result
        if type(left) in _SEQUENCES and (
            (name == "mul" and type(right[0]) is int)
            or (name == "add" and type(right[0]) in _SEQUENCES)
        ):
            return run.new(rule.function(left, *right))  # it may hold columns, and only moves them
        return step(run, rule, left, *right)

    return operate


_KERNELS: dict[str, Any] = {name: kernels.arithmetic(ufunc) for name, ufunc in _UFUNCS.items()}
_KERNELS |= {name: kernels.comparison(ufunc) for name, ufunc in _COMPARISONS.items()}
_KERNELS |= {"neg": kernels.unary(np.negative)}
for _name in [*_KERNELS, *["pow", "and_", "or_", "xor", "lshift", "rshift", "pos", "invert"]]:
    OPERATORS[_name] = _operator(_name, _KERNELS.get(_name))
OPERATORS["matmul"] = lambda run, *_: run.refuse("a matrix product may round differently in a copy")


def _in_place(name: str) -> Callable[..., Values]:
    def kernel(
        run: Run, form: Form, target: Column, other: Any, *rest: Any, **named: Any
    ) -> Values:
        """In place, a wider operand is not rounded to the target's dtype first."""
        wide = other.form if type(other) is Column else form_of(other)
        if wide is None or (wide.dtype != form.dtype and wide.kind not in (int, float, bool)):
            return None
        return _KERNELS[name](run, form, target, other, *rest, **named)  # type: ignore[no-any-return]

    return kernel


_AUGMENTED = {
    name: Rule(
        f"operator i{name}",
        getattr(operator, f"i{name.rstrip('_')}"),
        write_to,
        kernel=_in_place(name) if name in _UFUNCS else None,
        watch=Watch([(Tensor, f"__i{name.rstrip('_')}__")]),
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


def convert(run: Run, rule: Rule, value: Any = 0, /, *arguments: Any, **keywords: Any) -> Any:
    if type(value) in CUSTOM:
        return CUSTOM[type(value)].attribute(run, value, "__array__")(rule, *arguments, **keywords)
    return step(run, rule, value, *arguments, **keywords)


def _positional(handler: Callable[..., Any]) -> Callable[..., Any]:
    def checked(run: Run, rule: Rule, *arguments: Any, **keywords: Any) -> Any:
        return (handler if arguments else step)(run, rule, *arguments, **keywords)

    return checked


def _on_cpu(run: Run, rule: Rule, value: Any, *arguments: Any, **keywords: Any) -> Any:
    for one in (*arguments, keywords.get("dtype")):
        if (
            (type(one) is str and one != "cpu")
            or type(one) is int
            or "cuda" in str(type(one) is not Column and one)
        ):
            raise Unsupported("it may move a sample to another device", "use the loader's device=")
    return step(run, rule, value, *arguments, **keywords)


def _legacy(run: Run, rule: Rule, *arguments: Any, **keywords: Any) -> Any:
    """`torch.FloatTensor(3)` is three numbers that nothing has set."""
    kinds = set[type]()
    if len(arguments) == 1:
        kinds = arguments[0].kinds() if type(arguments[0]) is Column else {type(arguments[0])}
    if not kinds or not (kinds <= {list, tuple, Tensor, *ARRAYS}):
        raise Unsupported(f"{rule.name} is given a size", "use torch.zeros or torch.tensor")
    return step(run, rule, *arguments, **keywords)


_CAST: dict[str, Any] = {"kernel": kernels.cast, "takes_lists": True}
_convert = _positional(convert)
define(torch, "tensor", _convert, is_fresh=True, **_CAST)
define(torch, "as_tensor asarray from_numpy clone", _convert, **_CAST)
define(
    torch,
    "Tensor FloatTensor DoubleTensor LongTensor IntTensor ByteTensor BoolTensor",
    _legacy,
    **_CAST,
)
define(np, "array asarray asanyarray ascontiguousarray copy", _convert, **_CAST)
define(np, " ".join({kind.__name__ for kind in NUMPY_SCALARS}), _convert, **_CAST)
define(builtins, "int float bool", step, kernel=kernels.cast)
define(operator, "index", step, kernel=kernels.cast)
define(Tensor, "float double half long int short char byte bool", step, kernel=kernels.cast)
define(Tensor, "clone contiguous detach cpu numpy item", step, kernel=kernels.cast)
define(Tensor, "to type", _on_cpu, kernel=kernels.cast)
define(Tensor, "type_as", step, kernel=kernels.cast)
for _owner in *NUMPY_SCALARS, np.generic, ndarray:
    define(_owner, "astype copy", step, kernel=kernels.cast)
    define(
        _owner,
        "item",
        step,
        kernel=lambda run, form, value, *at: None if at else kernels.cast(run, form, value),
    )


def _tolist(run: Run, rule: Rule, value: Any) -> Any:
    is_number = type(value) is Column and value.form is not None and not value.form.shape
    return step(run, _TO_NUMBER[rule] if is_number else rule, value)


_TO_NUMBER = {
    rule: Rule(rule.name, rule.function, step, kernel=kernels.cast)
    for owner in (Tensor, ndarray, np.generic)
    for rule in define(owner, "tolist", _tolist, mode="loop", is_fresh=True)
}


def _only_first(kernel: Callable[..., Values]) -> Callable[..., Values]:
    """For a kernel whose first argument alone may be a column, and is given as its array."""

    def checked(
        _run: Run, form: Form, value: Any = None, /, *arguments: Any, **keywords: Any
    ) -> Values:
        if type(value) is not Column or next(columns_in((arguments, keywords)), None) is not None:
            return None
        if value.form is None or value.form.kind not in NUMERIC or value.form.dtype != form.dtype:
            return None
        return kernel(form, value.array(), *arguments, **keywords)

    return checked


@_only_first
def _reshape(form: Form, data: Array, *arguments: Any, **keywords: Any) -> Values:
    has_order = any(type(x) is str and x != "C" for x in (*arguments, *keywords.values()))
    return None if has_order else data.reshape(len(data), *form.shape)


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
def _permute(_form: Form, data: Array, *axes: Any, **named: Any) -> Values:
    order = (*axes, *named.values()) or tuple(range(data.ndim - 1))[::-1]
    listed = _axes(order[0] if len(order) == 1 else order, data.ndim - 1)
    return listed and data.transpose(0, *listed)  # type: ignore[return-value]


@_only_first
def _swap(_form: Form, data: Array, *axes: Any, **named: Any) -> Values:
    listed = _axes((*axes, *named.values()), data.ndim - 1)
    return listed and data.swapaxes(*listed)  # type: ignore[return-value]


@_only_first
def _move(_form: Form, data: Array, *axes: Any, **named: Any) -> Values:
    listed = None if named else _axes(axes, data.ndim - 1)
    return listed and np.moveaxis(data, *listed)  # type: ignore[return-value]


@_only_first
def _flip(_form: Form, data: Array, *axes: Any, **named: Any) -> Values:
    given = (*axes, *named.values())
    listed = _axes(given[0] if len(given) == 1 else given, data.ndim - 1)
    return listed and np.flip(data, tuple(listed))  # type: ignore[return-value]


define(Tensor, "view reshape flatten ravel squeeze unsqueeze unflatten", step, kernel=_reshape)
define(torch, "reshape flatten ravel squeeze unsqueeze", step, kernel=_reshape)
define(ndarray, "reshape flatten ravel squeeze", step, kernel=_reshape)
define(np, "reshape ravel squeeze expand_dims", step, kernel=_reshape)
for _owner in Tensor, torch:
    define(_owner, "permute t", step, kernel=_permute)
    define(_owner, "transpose swapaxes", step, kernel=_swap)
    define(_owner, "movedim moveaxis", step, kernel=_move)
    define(_owner, "flip", step, kernel=_flip, is_fresh=True)
for _owner in ndarray, np:
    define(_owner, "transpose", step, kernel=_permute)
    define(_owner, "swapaxes", step, kernel=_swap)
define(np, "moveaxis", step, kernel=_move)
define(np, "flip", step, kernel=_flip)


def _joining(join: Callable[..., Array]) -> Callable[..., Values]:
    def kernel(run: Run, form: Form, items: Any = None, /, *given: Any, **named: Any) -> Values:
        if type(items) not in _SEQUENCES or not named.keys() <= {"dim", "axis"} or given[1:]:
            return None
        axes = _axes((*given, *named.values()) or 0, len(form.shape))
        dtypes = {
            x.form.dtype if type(x) is Column and x.form else getattr(form_of(x), "dtype", None)
            for x in items
        }
        parts = [kernels.rows_of(run, item, form.dtype) for item in items]
        if (
            axes is None
            or (len(dtypes) > 1 and form.dtype.itemsize < 4)
            or any(x is None for x in parts)
        ):
            return None
        return join(
            [np.broadcast_to(x, (run.size, *x.shape[1:])) for x in parts if x is not None], axes[0]
        )

    return kernel


define(torch, "cat concat concatenate", step, kernel=_joining(np.concatenate), is_fresh=True)
define(np, "concatenate", step, kernel=_joining(np.concatenate), is_fresh=True, most_arguments=2)
define(torch, "stack", step, kernel=_joining(np.stack), is_fresh=True)
define(np, "stack", step, kernel=_joining(np.stack), is_fresh=True, most_arguments=2)


def _create(run: Run, rule: Rule, *arguments: Any, **keywords: Any) -> Any:
    """Each sample gets an array of its own, which it may fill."""
    made = step(run, rule, *arguments, **keywords)
    if type(made) is Column or run.is_scalar:
        return made
    if (form := form_of(made)) is None:
        raise Unsupported(f"{rule.name} makes an array that is empty, or not of numbers")
    if form.nbytes > MOST_SAMPLE_BYTES:
        raise too_big()
    run.note(rule)
    column = Column.over(np.broadcast_to(array_of(made), (run.size, *form.shape)), form)
    column.memory = object()
    return column


def _filled(value: int) -> Callable[..., Values]:
    def kernel(run: Run, form: Form, _like: Any = None, /, *given: Any, **named: Any) -> Values:
        if next(columns_in((given, named)), None) is not None:
            return None
        return np.full((run.size, *form.shape), value, form.dtype)

    return kernel


for _owner in np, torch:
    define(_owner, "zeros ones full", _create, is_fresh=True)
    define(_owner, "zeros_like", _create, kernel=_filled(0), is_fresh=True)
    define(_owner, "ones_like", _create, kernel=_filled(1), is_fresh=True)

for _name, _same in {"add": "add", "sub": "sub", "mul": "mul", "div": "truediv"}.items():
    define(Tensor, _name, step, kernel=_KERNELS[_same], is_fresh=True)
    define(Tensor, f"{_name}_", write_to, kernel=_in_place(_same))
define(builtins, "abs", step, kernel=kernels.unary(np.abs), is_fresh=True)
define(Tensor, "abs", step, kernel=kernels.unary(np.abs), is_fresh=True)
define(Tensor, "clamp_ clip_ fill_ zero_ masked_fill_ neg_ abs_", write_to, mode="loop")


def _clamp(_run: Run, form: Form, value: Any, min: Any = None, max: Any = None) -> Values:
    """Libraries differ over NaN and the sign of zero, so it takes neither."""
    bounds = [x for x in (min, max) if x is not None]
    if type(value) is not Column or value.form is None or value.form.dtype != form.dtype:
        return None
    if form.dtype not in (np.float32, np.float64) or not set(map(type, bounds)) <= {int, float}:
        return None
    if not all(x == 0 or 1e-30 < abs(x) < 1 << 24 for x in bounds) or "-0.0" in map(str, bounds):
        return None
    if np.isnan(data := value.array()).any() or (
        0 in bounds and (np.signbit(data) & (data == 0)).any()
    ):
        return None
    low, high = (None if x is None else form.dtype.type(x) for x in (min, max))
    return np.asarray(np.clip(data, low, high))


for _owner in Tensor, torch:
    define(_owner, "clamp clip", step, kernel=_clamp, is_fresh=True)


def _search(side: Any) -> Callable[..., Values]:
    def kernel(_run: Run, _form: Form, items: Any, item: Any, *rest: Any, **named: Any) -> Values:
        if rest or named or type(items) is not list or type(item) is not Column:
            return None
        bounds = (
            np.array(items) if set(map(type, items)) == {int} and items == sorted(items) else None
        )
        if bounds is None or bounds.dtype != np.int64 or item.kinds() != {int}:
            return None
        return np.searchsorted(bounds, item.array(), side)

    return kernel


define(bisect, "bisect_left", step, kernel=_search("left"))
define(bisect, "bisect_right", step, kernel=_search("right"))

# Reductions and transcendental functions may round otherwise on a batch, so these loop.
_MATH = "sqrt exp log log2 log10 log1p expm1 sin cos tanh floor ceil sign square isnan isfinite"
_REDUCTIONS = "sum mean std var min max prod argmax argmin any all cumsum"
_LOOP: dict[str, Any] = {"mode": "loop", "is_fresh": True}
for _owner in Tensor, torch:
    define(_owner, f"{_MATH} {_REDUCTIONS} round sigmoid softmax pow neg", step, **_LOOP)
    define(
        _owner, "eq ne lt le gt ge masked_fill roll tile tril triu nan_to_num rot90", step, **_LOOP
    )
    define(_owner, "maximum minimum where index_select gather repeat_interleave", step, **_LOOP)
    define(_owner, "split chunk unbind narrow", step, mode="loop")
define(Tensor, "expand expand_as", step, mode="loop")
define(Tensor, "repeat", step, **_LOOP)
define(torch, "abs add sub mul div arange eye linspace full_like hstack vstack", step, **_LOOP)
define(torch.nn.functional, "pad one_hot", step, **_LOOP)
define(np, f"{_MATH} abs rint", step, most_arguments=1, **_LOOP)
define(np, "add subtract multiply divide maximum minimum power", step, most_arguments=2, **_LOOP)
define(np, f"{_REDUCTIONS} median round", step, most_arguments=2, **_LOOP)
define(ndarray, f"{_REDUCTIONS} round repeat", step, most_arguments=2, **_LOOP)
define(np, "clip where", step, most_arguments=3, **_LOOP)
define(ndarray, "clip", step, most_arguments=3, **_LOOP)
define(np, "pad roll tile repeat append hstack vstack arange eye linspace full_like", step, **_LOOP)
define(np, "fliplr flipud rot90 split", step, mode="loop")

define(Tensor, "size dim numel is_floating_point", describe)
define(np, "shape ndim", describe)
define(torch, "is_tensor", lambda run, _rule, value: run.call(isinstance, value, Tensor))
define(torch, "device Size get_default_dtype", step)
define(np, "dtype", step)
define(torch.jit, "is_scripting", step)


def _property(name: str, handler: Callable[..., Any], **details: Any) -> None:
    rule = Rule(f".{name}", operator.attrgetter(name), handler, **details)
    PROPERTIES[name] = lambda run, owner: handler(run, rule, owner)


for _name in "shape", "ndim", "dtype", "size", "device":
    _property(_name, describe)
_property("T", step, kernel=_permute)


def _call_module(run: Run, _rule: Rule, module: Any, /, *arguments: Any, **keywords: Any) -> Any:
    look = run.lookup
    has_hooks = look.has_any(module, _OWN_HOOKS) or look.has_any(_MODULE, _GLOBAL_HOOKS)
    if has_hooks or look.member(type(module), "_call_impl") is not _CALL:
        raise Unsupported(f"{type(module).__name__} has hooks, or is compiled by torch")
    return run.call(run.attribute(module, "forward"), *arguments, **keywords)


_CALL, _MODULE = torch_internals.module_call, torch.nn.modules.module
_OWN_HOOKS, _GLOBAL_HOOKS = torch_internals.OWN_HOOKS, torch_internals.GLOBAL_HOOKS
define(torch.nn.Module, "__call__", _call_module)
