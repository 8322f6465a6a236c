"""Rules for torchvision's functions on small images. Its transforms are followed to these."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from stoker.compiler.batch import kernels
from stoker.compiler.batch.columns import Array, ArraySpec, Column
from stoker.compiler.batch.kernels import Values, integers
from stoker.compiler.batch.run import Run
from stoker.compiler.batch.steps import step
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op

_MODES = "constant", "edge", "reflect", "symmetric"


def planes(image: Any) -> Array | None:
    """An image column's values, with the height and the width last."""
    spec = image.spec if type(image) is Column else None
    if spec is None or len(spec.shape) < 2:
        return None
    if spec.kind is Image.Image:
        return image.array().transpose(0, 3, 1, 2) if len(spec.shape) == 3 else image.array()  # type: ignore[no-any-return]
    return image.array() if issubclass(spec.kind, torch.Tensor) else None


def _geometric(kernel: Callable[..., Array | None]) -> Callable[..., Values]:
    def on_planes(
        _run: Run, spec: ArraySpec, image: Any = None, /, *given: Any, **named: Any
    ) -> Values:
        data = planes(image)
        result = None if data is None else kernel(data, *given, **named)
        if result is not None and spec.kind is Image.Image and result.ndim == 4:
            return result.transpose(0, 2, 3, 1)
        return result

    return on_planes


@_geometric
def pad(data: Array, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Array | None:
    sides = [padding] if type(padding) is int else padding
    if (
        type(sides) not in (list, tuple)
        or len(sides) not in (1, 2, 4)
        or type(padding_mode) is not str
    ):
        return None
    if set(map(type, sides)) != {int} or min(sides) < 0 or padding_mode not in _MODES:
        return None
    (left, top, right, bottom), (height, width) = [*sides] * (4 // len(sides)), data.shape[-2:]
    if padding_mode != "constant":
        widths = [(0, 0)] * (data.ndim - 2) + [(top, bottom), (left, right)]
        return np.pad(data, widths, padding_mode) if max(sides) < min(height, width) else None  # type: ignore[call-overload]
    if fill is not None and (type(fill) not in (int, float) or not 0 <= fill <= 127 or fill % 1):
        return None
    shape = *data.shape[:-2], top + height + bottom, left + width + right
    out = np.full(shape, fill or 0, data.dtype)
    _rows(out[..., top : top + height, left : left + width])[...] = _rows(data)
    return out


def _rows(data: Array) -> Array:
    """Each row of pixels as one item, which NumPy copies in one go."""
    if data.strides[-1] != data.itemsize:
        data = np.ascontiguousarray(data)
    return data.view(f"V{data.shape[-1] * data.itemsize}")


@_geometric
def crop(data: Array, top: Any, left: Any, height: Any, width: Any) -> Array | None:
    tops, lefts = (np.array([x]) if type(x) is int else integers(x) for x in (top, left))
    if tops is None or lefts is None or type(height) is not int or type(width) is not int:
        return None
    spare = data.shape[-2] - height, data.shape[-1] - width
    if min(tops.min(), lefts.min()) < 0 or tops.max() > spare[0] or lefts.max() > spare[1]:
        return None
    if data.strides[-1] != data.itemsize:
        data = np.ascontiguousarray(data)
    shape = len(data), spare[0] + 1, spare[1] + 1, *data.shape[1:-2], height, width
    strides = data.strides[0], *data.strides[-2:], *data.strides[1:]
    every = _rows(as_strided(data, shape, strides, writeable=False))
    return every[np.arange(len(data)), tops, lefts].view(data.dtype)  # type: ignore[no-any-return]


@_geometric
def center_crop(data: Array, output_size: Any) -> Array | None:
    size = [output_size] if type(output_size) is int else output_size
    if type(size) not in (list, tuple) or set(map(type, size)) != {int}:
        return None
    height, width = size[0], size[-1]
    top, left = round((data.shape[-2] - height) / 2), round((data.shape[-1] - width) / 2)
    fits = height <= data.shape[-2] and width <= data.shape[-1]
    return data[..., top : top + height, left : left + width] if fits else None


@_geometric
def hflip(data: Array) -> Array:
    if data.itemsize == 1 and data.shape[-1] % 4 == 0 and data.strides[-1] == 1:
        words = data.view(np.uint32 if data.shape[-1] % 8 else np.uint64)
        return words[..., ::-1].astype(words.dtype.newbyteorder(), "C").view(data.dtype)
    return data[..., ::-1]


@_geometric
def vflip(data: Array) -> Array:
    return data[..., ::-1, :]


def channels_first(_run: Run, spec: ArraySpec, image: Any = None, /, **_named: Any) -> Values:
    source = image.spec if type(image) is Column else None
    if source is None or len(source.shape) not in (2, 3):
        return None
    data = image.array()
    if issubclass(source.kind, torch.Tensor):
        return data.reshape(len(data), *spec.shape)  # type: ignore[no-any-return]
    return data[:, None] if data.ndim == 3 else data.transpose(0, 3, 1, 2)  # type: ignore[no-any-return]


def to_tensor(run: Run, spec: ArraySpec, image: Any = None, /, **_named: Any) -> Values:
    data = channels_first(run, spec, image)
    if type(data) is not np.ndarray or data.dtype != np.uint8:
        return data
    if spec.dtype.itemsize < 4:
        return None
    pixels = kernels.image_writer(run, Column.over(data, None), spec.dtype)
    return kernels.then(pixels, np.true_divide, np.array([255], spec.dtype))


def _by_channel(dtype: np.dtype[Any], *values: float) -> Array:
    return np.array(values, np.float64).astype(dtype).reshape(1, -1, 1, 1)


def normalize(
    run: Run, spec: ArraySpec, image: Any, mean: Any, std: Any, inplace: Any = False
) -> Values:
    if type(image) is not Column or inplace is not False or spec.dtype.itemsize < 4:
        return None
    if not all(type(x) in (list, tuple) and set(map(type, x)) <= {int, float} for x in (mean, std)):
        return None
    shift, scale = _by_channel(spec.dtype, *mean), _by_channel(spec.dtype, *std)
    if image.spec is None or image.spec.shape != spec.shape or len(spec.shape) != 3:
        return None
    shifted = kernels.then(kernels.writer_of(run, image, spec.dtype), np.subtract, shift)
    return kernels.then(shifted, np.true_divide, scale)


def without_inplace(run: Run, op: Op, *given: Any, **named: Any) -> Any:
    if len(given) > 3 and given[3] is not False and not run.is_scalar:
        raise Unsupported(f"{op.name} has no rule for inplace=", "leave that argument out")
    return step(run, op, *given, **named)
