"""Lowerings of casts, arithmetic and movements on real bytes and on mapped values. Any process.

A step is deferred only if it gives finite floats for every byte, and raises no floating-point flag.
It then cannot fail or warn, and IEEE 754 leaves no room for a vector's tail to round otherwise.
"""

import operator
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.lazy import builtin_calls, scope
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import LazyContainer, Prepared, given, is_pending, materialise
from stoker.compiler.lowerings.mapped import Chain, MappedValue, Tally, private_copy
from stoker.compiler.lowerings.miniatures import (
    FLOATS,
    MAX_CHANNELS,
    Outcome,
    Step,
    as_array,
    first_outcome,
    is_plain_tensor,
    next_outcome,
    small_layout,
)
from stoker.kernels import pixels

_MAX_TRIES, _MAX_FIELDS = 4, 8
_FOR_MODULES = 2
"""Deferring torchvision's modules takes longer, so they need that many times the usual size."""
_ATOMS = {int, float, bool, str, type(None), torch.dtype, *map(type, FLOATS)}
_NUMBERS = {int, float, np.float32, np.float64, np.int32, np.int64}
_CLASSES = float, np.float32, np.float64, torch.Tensor, torch.FloatTensor
_KEYWORDS = {"dtype", "scale", "mean", "std", "inplace", "axis", "axes", "dims"}
_WHOLE, _REVERSED = slice(None), slice(None, None, -1)
_ALWAYS_VIEWS = torch.from_numpy, torch.Tensor.permute, np.ndarray.transpose, np.transpose
_OPERATORS = operator.sub, operator.mul, operator.truediv, operator.isub, operator.itruediv
_SWAPPED = {
    operator.add: lambda right, left: left + right,
    operator.sub: lambda right, left: left - right,
    operator.mul: lambda right, left: left * right,
}


class KeyedStep(NamedTuple):
    """A call as a function of its first argument."""

    apply: Step
    key: Hashable
    """Covers all else that the result depends on, or is None."""


def _is_constant(value: Any, families: tuple[type, ...]) -> bool:
    """Return whether an argument is plain data that can only vary along the channels."""
    if (kind := type(value)) is list or kind is tuple:
        return len(value) <= MAX_CHANNELS and _NUMBERS.issuperset(map(type, value))
    if kind is str and value in ("A", "a"):  # an order that depends on a crop's gaps
        return False
    if any(value is known for known in _CLASSES):
        return True
    if kind in _ATOMS or kind in _NUMBERS:
        return kind in _ATOMS or np.ndarray in families
    if kind not in families:
        return False
    if kind is np.ndarray:
        return value.size <= MAX_CHANNELS and value.dtype.kind in "iuf"
    return is_plain_tensor(value) and value.numel() <= MAX_CHANNELS and not value.is_complex()


def key_of(constant: Any) -> Any:
    """Return a key that tells 1 from 1.0, and 0.0 from -0.0."""
    if (kind := type(constant)) is list or kind is tuple:
        return kind, *map(key_of, constant)
    if kind is np.ndarray:
        return constant.dtype, constant.shape, constant.strides, constant.tobytes()
    if kind is torch.Tensor:
        return constant.dtype, constant.shape, constant.stride(), repr(constant.tolist())
    return kind, constant.tobytes() if isinstance(constant, np.generic) else repr(constant)


def may_defer() -> bool:
    return not (torch_internals.has_modes() or torch.is_inference_mode_enabled())


def _step_for(function: Any, kind: type, arguments: Any, keywords: Any) -> KeyedStep | None:
    """Return the call as a function of its first argument, if the others are constants."""
    if not may_defer():
        return None
    package = (module := getattr(function, "__module__", None) or "").partition(".")[0]
    takes_subclass = package == "torchvision" or function is torch.Tensor.as_subclass
    takes_tensor = package != "numpy" and (kind is torch.Tensor or takes_subclass)
    if kind is not np.ndarray and not takes_tensor:
        return None
    families = (np.ndarray, torch.Tensor) if package == "torchvision" else (kind,)
    real = [*map(materialise, (*arguments, *keywords.values()))]
    if not _KEYWORDS.issuperset(keywords) or not all(_is_constant(x, families) for x in real):
        return None
    real = [x.copy() if type(x) in (list, np.ndarray) else x for x in real]  # for a view, later
    rest, named = real[: len(arguments)], dict(zip(keywords, real[len(arguments) :], strict=True))
    key: Hashable = function, torch.get_default_dtype(), (*keywords,), *map(key_of, real)
    if kind not in (np.ndarray, torch.Tensor) and package == "torchvision" and ".v2." not in module:
        key = None  # `set_return_type` decides the result's class
    return KeyedStep(lambda value: function(value, *rest, **named), key)


def _agrees(run: LazyRun, function: Any, new: MappedValue, expect: Callable[[], Any]) -> bool:
    """Compare a function's first deferred result in this process with its real one."""

    def compare(_: None) -> bool:
        return np.array_equal(as_array(new.rendered()), as_array(expect()))

    return run.checks.passes(_check_name(function), compare, None)


def _check_name(function: Any) -> str:
    return f"a table for {function.__name__}"


def _passes(function: Any, arguments: Any) -> int:
    """Estimate a step's cost. NumPy's loops are slow with a number for each channel."""
    if function in _OPERATORS and type(materialise(arguments[0])) in (np.ndarray, list, tuple):
        return 7
    return 2 if type(function) is types.FunctionType else 1


def begin(run: LazyRun, function: Any, real: Any, step: KeyedStep, passes: int) -> Prepared | None:
    """Defer a step on real bytes, whose result depends only on each value and its channel."""
    tally = run.tallies.get(run.site) or run.tallies.setdefault(run.site, Tally())
    if not tally.has_gained and tally.tries >= _MAX_TRIES:
        return None
    if type(real) is not np.ndarray and not is_plain_tensor(real):
        return None
    tally.tries += 1
    try:
        source = as_array(real, stays_resizable=True)
    except (BufferError, RuntimeError):
        return None
    if (layout := small_layout(source)) is None:
        return None
    kind, key = type(real), step.key and (type(real), layout, step.key)
    outcome = tally.recall(tally.outcomes, key, lambda: first_outcome(kind, layout, step.apply))
    if outcome is None:
        return None
    moved = private_copy(source).transpose(outcome.order)
    new = MappedValue(outcome, Chain(moved, frozenset(), passes, tally))
    if not _agrees(run, function, new, lambda: step.apply(real)):
        return None
    run.deferred_steps += 1
    run.deferred_values += source.size
    if tally.has_gained:
        run.credit()
    return given(new)


def _outcome(old: MappedValue, step: KeyedStep, *, moves: bool = False) -> Outcome | None:
    before, key = old.block.miniatures, step.key and (old.place, step.key)
    return old.chain.tally.recall(
        before.outcomes, key, lambda: next_outcome(before, old.place, step.apply, moves=moves)
    )


def _result(old: MappedValue, outcome: Outcome, chain: Chain, step: Step) -> MappedValue:
    """Make a step's changes to its argument, and return its result."""
    old.block.miniatures = outcome.afterwards
    if outcome.result is not outcome.afterwards:
        return MappedValue(outcome, chain)
    return old if outcome.place == old.place else MappedValue(outcome, chain, old, step)


def _continue(
    run: LazyRun, function: Any, old: MappedValue, step: KeyedStep, passes: int
) -> Prepared | None:
    if (outcome := _outcome(old, step)) is None:
        return None
    is_shared = outcome.result is outcome.afterwards
    # A crop has gaps that its miniature lacks, so the real call may make a copy.
    if old.block.is_cropped and is_shared and function not in _ALWAYS_VIEWS:
        return None
    source, backwards, earlier, tally = old.chain
    is_free = is_shared and outcome.place != old.place
    chain = Chain(
        source.transpose(outcome.order), backwards, earlier + passes * (not is_free), tally
    )
    if not run.checks.is_made(_check_name(function)) and not _agrees(
        run, function, MappedValue(outcome, chain), lambda: step.apply(old.rendered())
    ):
        return None
    new = _result(old, outcome, chain, step.apply)
    new.chain = chain
    return given(new)


def onward(run: LazyRun, function: Any, value: Any, /, *rest: Any, **named: Any) -> Prepared | None:
    """Lower a function of each value and its channel, if the value is mapped already."""
    step = is_pending(value, MappedValue) and _step_for(function, value.kind, rest, named)
    if not step or not is_pending(value):  # an argument may have been a view of it
        return None
    return _continue(run, function, value, step, _passes(function, rest))


def convert(run: LazyRun, function: Any, value: Any, /, *rest: Any, **named: Any) -> Any:
    """Lower such a function, which may also make floats from real bytes."""
    if is_pending(value, MappedValue) or not scope.is_bytes(value):
        return onward(run, function, value, *rest, **named)
    step = _step_for(function, type(real := materialise(value)), rest, named)
    return step and begin(run, function, real, step, _passes(function, rest))


def from_array(run: LazyRun, function: Any, array: Any, /, **named: Any) -> Any:
    """Lower a function that makes a tensor, and that warns unless it gets a writable array."""
    if is_pending(array, MappedValue):
        return onward(run, function, array, **named) if array.kind is np.ndarray else None
    if not scope.is_bytes(array):
        return None
    is_quiet = type(real := materialise(array)) is np.ndarray and real.flags.writeable
    return convert(run, function, real, **named) if is_quiet else None


def to_array(run: LazyRun, function: Any, array: Any, /, dtype: Any = None) -> Any:
    return (onward if dtype is None else convert)(run, function, array, dtype)


def to_contiguous(run: LazyRun, function: Any, array: Any, /, *rest: Any, **named: Any) -> Any:
    """Lower a copy in C order. NumPy is slow at that for a flipped or transposed image."""
    if rest or named or not scope.is_bytes(array):
        return convert(run, function, array, *rest, **named)
    if type(real := materialise(array)) is not np.ndarray or real.strides[1:] == (3, 1):
        return None
    if (copy := pixels.rearranged(real)) is None:
        return None
    run.deferred_steps += 1
    run.credit()
    return given(copy)


def arithmetic(run: LazyRun, function: Any, left: Any, right: Any, /) -> Any:
    """Lower an operator or its method. With `alpha`, the rounding would vary."""
    if is_pending(right, MappedValue) and function in _SWAPPED:
        return onward(run, _SWAPPED[function], right, left)
    return convert(run, function, left, right)


def _moved(old: MappedValue, source: Any, on_miniature: KeyedStep, step: Step) -> Prepared | None:
    """Defer a step that only reorders and reverses axes, and that `source` has been cropped for."""
    if (outcome := _outcome(old, on_miniature, moves=True)) is None:
        return None
    shape, axes = old.miniature.shape, outcome.reversed_axes
    source = (np.flip(source, axes) if axes else source).transpose(outcome.order)
    backwards = old.chain.backwards ^ {shape[x] for x in axes if shape[x] > MAX_CHANNELS}
    chain = old.chain._replace(source=source, backwards=backwards)
    return given(_result(old, outcome, chain, step))


def flip(_run: LazyRun, function: Any, value: Any, /, *rest: Any, **named: Any) -> Prepared | None:
    step = is_pending(value, MappedValue) and _step_for(function, value.kind, rest, named)
    if not step or not is_pending(value):
        return None
    return _moved(value, value.chain.source, step, step.apply)


def _is_range(part: Any) -> bool:
    if type(part) is not slice:
        return part is Ellipsis
    bounds = {type(part.start), type(part.stop)}
    has_integers = bounds <= {int, np.int32, np.int64, type(None)}
    return has_integers and (part.step is None or (type(part.step) is int and part == _REVERSED))


def index(_run: LazyRun, function: Any, value: Any, key: Any, /) -> Prepared | None:
    """Lower an index that crops or reverses axes."""
    parts = key if type(key) is tuple else (key,)
    if not is_pending(value, MappedValue) or not all(map(_is_range, parts)):
        return None
    if not _step_for(function, value.kind, (), {}):
        return None
    crop = tuple(_WHOLE if x is not Ellipsis and x.step else x for x in parts)
    flips = tuple(x if x is Ellipsis or x.step else _WHOLE for x in parts)
    try:
        source = value.chain.source[crop]
    except IndexError:
        return None
    lengths = zip(source.shape, value.miniature.shape, strict=True)
    if any(real < min(small, MAX_CHANNELS + 1) for real, small in lengths):
        return None
    value.block.is_cropped |= source.shape != value.chain.source.shape
    on_miniature = KeyedStep(operator.itemgetter(flips), repr(flips))
    return _moved(value, source, on_miniature, operator.itemgetter(key))


def size(_run: LazyRun, _function: Any, value: Any, /) -> Prepared | None:
    return given(value.shape) if is_pending(value, MappedValue) else None


def has_bytes(sample: Any) -> bool:
    """Return whether a value is a big array of bytes, or a small container that has one."""
    items = sample.items if is_pending(sample, LazyContainer) else sample
    is_small = type(items) in (tuple, list, dict) and len(items) <= _MAX_FIELDS
    fields = (items.values() if type(items) is dict else items) if is_small else [sample]
    return any(scope.is_bytes(x, _FOR_MODULES) for x in fields)


def call_module(run: LazyRun, function: Any, module: Any, /, *inputs: Any) -> Prepared | None:
    """Go on into a module's `forward`, which may convert the bytes."""
    is_promising = any(map(has_bytes, inputs))
    return builtin_calls.call_module(run, function, module, *inputs) if is_promising else None
