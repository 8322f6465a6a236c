"""What samples have in common besides their values: type, dtype, shape and layout. Any process."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from stoker.torch_internals import is_plain

Array = np.ndarray[Any, Any]

NUMBERS: dict[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, float)}
NUMBERS[int] = np.dtype(np.int64)
_NAMES = "bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"
FROM_TORCH = {getattr(torch, name): np.dtype(name) for name in _NAMES}
TO_TORCH = {dtype: name for name, dtype in FROM_TORCH.items()}
NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefd"}
ARRAYS = np.ndarray, np.memmap


@dataclass(frozen=True, slots=True, eq=False)
class ArraySpec:
    """There is one object for each form."""

    kind: type
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """In elements. A gap is narrowed to one step, since only that there is one matters."""
    writeable: bool
    is_dense: bool
    nbytes: int

    @property
    def is_scalar(self) -> bool:
        return self.kind in NUMBERS or self.kind in NUMPY_SCALARS


@functools.lru_cache(4096)
def make_spec(
    kind: Any,
    dtype: np.dtype[Any],
    shape: tuple[int, ...] = (),
    strides: tuple[int, ...] = (),
    writeable: bool = True,
    _code: str = "",
) -> ArraySpec | None:
    """None for what is empty, or overlaps itself. Equal dtypes can differ in their `_code`."""
    narrowed, extent, real_extent, is_dense = list(strides), 1, 1, True
    for axis in sorted(range(len(strides)), key=lambda at: abs(strides[at])):
        if shape[axis] > 1:
            if (step := abs(strides[axis])) < real_extent:
                return None
            is_dense &= strides[axis] == real_extent
            extent += step > real_extent
            narrowed[axis] = extent if strides[axis] > 0 else -extent
            extent, real_extent = extent * shape[axis], step * shape[axis]
    size = math.prod(shape) * dtype.itemsize
    return (
        ArraySpec(kind, dtype, shape, tuple(narrowed), writeable, is_dense, size) if size else None
    )


@dataclass(frozen=True)
class ArrayType:
    """A library's type whose values are arrays of numbers."""

    spec_of: Callable[[Any], ArraySpec | None]
    array_of: Callable[[Any], Array]
    build: Callable[[Array], Any]
    """From an array that has the form's layout."""


class _Memory:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, dtype = tensor, FROM_TORCH[tensor.dtype]
        strides = None
        if not tensor.is_contiguous():
            strides = tuple(stride * dtype.itemsize for stride in tensor.stride())
        self.__array_interface__ = {
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "strides": strides,
            "typestr": dtype.str,
            "version": 3,
        }


def view_of(tensor: torch.Tensor) -> Array:
    """Unlike `numpy()`, this leaves the tensor's storage resizable."""
    return np.asarray(_Memory(tensor))


def is_ordinary(tensor: torch.Tensor) -> bool:
    return is_plain(tensor) and not (tensor.requires_grad or tensor.is_neg() or tensor.__dict__)


def tensor_spec(tensor: torch.Tensor) -> ArraySpec | None:
    if (dtype := FROM_TORCH.get(tensor.dtype)) is None or not is_ordinary(tensor):
        return None
    return make_spec(type(tensor), dtype, tuple(tensor.shape), tensor.stride())


def _array_spec(array: Array) -> ArraySpec | None:
    dtype, flags = array.dtype, array.flags
    if dtype.type not in NUMPY_SCALARS or not dtype.isnative or not flags.aligned:
        return None
    strides = tuple([stride // dtype.itemsize for stride in array.strides])
    return make_spec(np.ndarray, dtype, array.shape, strides, flags.writeable, dtype.char)


ARRAY_TYPES: dict[type, ArrayType] = {
    torch.Tensor: ArrayType(tensor_spec, view_of, torch.from_numpy),
    **dict.fromkeys(ARRAYS, ArrayType(_array_spec, np.asarray, np.asarray)),
}


def spec_of(value: Any) -> ArraySpec | None:
    kind: Any = type(value)
    if (known := ARRAY_TYPES.get(kind)) is not None:
        return known.spec_of(value)
    if kind in NUMBERS:
        fits = kind is not int or abs(value) < 1 << 63
        return make_spec(kind, NUMBERS[kind]) if fits else None
    return make_spec(kind, value.dtype) if kind in NUMPY_SCALARS else None


def array_of(value: Any) -> Array:
    known = ARRAY_TYPES.get(type(value))
    return np.asarray(value) if known is None else known.array_of(value)


def build(spec: ArraySpec, data: Array) -> list[Any]:
    """The sample for each row, in memory of its own."""
    if spec.is_scalar:
        return data.tolist() if spec.kind in NUMBERS else list(data.view(spec.kind))
    if spec.kind in (list, tuple):
        return list(map(spec.kind, data.tolist()))
    spans = [(size - 1) * step for size, step in zip(spec.shape, spec.strides, strict=False)]
    count = 1 + sum(map(abs, spans)) if spec.strides else math.prod(spec.shape)
    size, samples, finish = spec.dtype.itemsize, [], ARRAY_TYPES[spec.kind].build
    start = -size * sum(span for span in spans if span < 0)
    strides = [step * size for step in spec.strides] or None
    for row in data:
        sample = np.ndarray(spec.shape, spec.dtype, np.empty(count, spec.dtype), start, strides)
        sample[...] = row
        sample.flags.writeable = spec.writeable
        samples.append(finish(sample))
    return samples


def same(left: Any, right: Any) -> bool:
    """Equal in type, dtype, shape and every bit, through containers and objects."""
    kind = type(left)
    if left is right:
        return True
    if kind is not type(right):
        return False
    if isinstance(left, (list, tuple)):
        return len(left) == len(right) and all(map(same, left, right))
    if isinstance(left, dict):
        return same(list(left.items()), list(right.items()))
    if kind in ARRAY_TYPES and spec_of(left) and spec_of(right):
        left, right = array_of(left), array_of(right)
        return (left.dtype, left.shape, left.tobytes()) == (
            right.dtype,
            right.shape,
            right.tobytes(),
        )
    return repr(left) == repr(right) or (
        hasattr(left, "__dict__") and same(vars(left), vars(right))
    )
