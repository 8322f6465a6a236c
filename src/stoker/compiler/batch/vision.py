"""Kernels for Pillow's and torchvision's functions on small images. Any process."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from stoker.compiler.batch import kernels, steps
from stoker.compiler.batch.columns import TO_TORCH, Array, Column, require_plain, unsupported
from stoker.compiler.batch.draws import Draw, copied, draw_key, with_generator
from stoker.compiler.batch.kernels import Kernel, KernelCall, Values, integers, then
from stoker.compiler.batch.run import Run
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op
from stoker.introspect.libraries import is_unpatched

_ERASE = Op("RandomErasing", None)


def from_array(step: KernelCall, pixels: Column, *mode: Any, **named: Any) -> Values:
    is_bytes = step.columns[0].array().dtype == np.uint8
    return kernels.cast(step, pixels, *mode, **named) if is_bytes else None


def convert_mode(step: KernelCall, image: Column, mode: Any) -> Values:
    if type(mode) is not str or mode not in ("RGB", "L"):
        return None
    if (data := image.array()).shape[1:] == step.spec.shape:
        return data
    return np.repeat(data[..., None], 3, 3) if mode == "RGB" else None


def _geometric(kernel: Callable[..., Array | None]) -> Kernel:
    """Wrap a kernel that takes and returns images with the height and the width last."""

    def on_planes(step: KernelCall, image: Any, *given: Any, **named: Any) -> Values:
        if type(image) is not Column or len(step.spec.shape) < 2 or step.spec.kind is np.ndarray:
            return None
        if step.spec.kind is not Image.Image or len(step.spec.shape) == 2:
            return kernel(image.array(), *given, **named)
        result = kernel(image.array().transpose(0, 3, 1, 2), *given, **named)
        return None if result is None else result.transpose(0, 2, 3, 1)

    return on_planes


def _sizes(value: Any) -> list[int]:
    """Return a number or a sequence of numbers as a list, or else an empty list."""
    sizes = list(value) if type(value) in (list, tuple) else [value]
    return sizes if set(map(type, sizes)) == {int} and min(sizes) >= 0 else []


@_geometric
def pad(data: Array, padding: Any, fill: Any = 0, padding_mode: Any = "constant") -> Array | None:
    if len(sides := _sizes(padding)) not in (1, 2, 4) or type(padding_mode) is not str:
        return None
    (left, top, right, bottom), (height, width) = sides * (4 // len(sides)), data.shape[-2:]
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
    """Return a view with each row of pixels as one item, which NumPy copies in one go."""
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
    if not (size := _sizes(output_size)):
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


def channels_first(step: KernelCall, image: Column) -> Array | None:
    if type(image) is not Column or (data := image.array()).ndim not in (3, 4):
        return None
    if data.ndim == 3 or issubclass(image.kinds().pop(), torch.Tensor):
        return data.reshape(len(data), *step.spec.shape)
    return data.transpose(0, 3, 1, 2)


def scaled(step: KernelCall, data: Array, ufunc: np.ufunc, factor: float) -> Values:
    """Convert bytes to floats, and multiply or divide them."""
    if data.dtype != np.uint8 or (dtype := step.spec.dtype).char not in "fd":
        return None
    return then(kernels.converted(data, dtype), ufunc, np.array([factor], dtype))


def to_tensor(step: KernelCall, image: Column) -> Values:
    if (data := channels_first(step, image)) is None or data.dtype != np.uint8:
        return data
    return scaled(step, data, np.true_divide, 255)


def convert_dtype(step: KernelCall, image: Column, dtype: Any = None) -> Values:
    return None if step.columns[1:] else scaled(step, step.columns[0].array(), np.true_divide, 255)


def normalize(step: KernelCall, image: Any, mean: Any, std: Any, inplace: Any = False) -> Values:
    if not all(type(x) in (list, tuple) and set(map(type, x)) <= {int, float} for x in (mean, std)):
        return None
    dtype, shape = step.spec.dtype, step.spec.shape
    if inplace is not False or dtype.itemsize < 4 or len(shape) != 3 or image.spec.shape != shape:
        return None
    shift, scale = (np.array(x, float).astype(dtype).reshape(1, -1, 1, 1) for x in (mean, std))
    shifted = then(kernels.values_of(image, dtype), np.subtract, shift)
    return then(shifted, np.true_divide, scale)


def without_inplace(run: Run, op: Op, *given: Any, **named: Any) -> Any:
    if len(given) > 3 and given[3] is not False and not run.is_scalar:
        raise Unsupported(f"{op.name} is not supported with inplace=", "leave that argument out")
    return steps.step(run, op, *given, **named)


def erase(run: Run, op: Op, transform: Any, image: Any) -> Any:
    """Run the first version's `RandomErasing`."""
    get_params = run.attribute(transform, "get_params")
    settings = settings_of(run, transform, "p", "scale", "ratio", "value")
    value = settings.value
    if type(value) not in (int, float, str, list, tuple) or not is_unpatched(get_params):
        raise unsupported("this kind of RandomErasing")
    numbers = [value] if type(value) in (int, float) else value
    values = None if type(value) is str else list(map(float, numbers))

    def draw_box(blank: torch.Tensor) -> Any:
        if values is not None and len(values) not in (1, blank.shape[-3]):
            raise Unsupported("RandomErasing has the wrong number of values")
        *box, fill = get_params(blank, settings.scale, settings.ratio, values)
        return *box, None if fill is blank else fill

    return erased(run, op, transform, image, settings, draw_box)


def settings_of(run: Run, transform: Any, *names: str) -> types.SimpleNamespace:
    """Return a copy of those attributes, since a planned draw is made before they are next read."""
    found = {name: copied(run.attribute(transform, name)) for name in names}
    require_plain(found.values())
    return types.SimpleNamespace(**found)


def erased(
    run: Run, op: Op, transform: Any, image: Any, settings: Any, draw_box: Callable[..., Any]
) -> Column:
    """Fill a random box in some of the images, in either version of `RandomErasing`.

    How many numbers that takes depends on the numbers, so all of a sample's count as one draw.
    `draw_box` gives torchvision's own code an image of the same shape, to choose the box and fill.
    """
    steps.require_unpatched(run, op)
    spec = image.pack() if type(image) is Column else None
    if spec is None or not (issubclass(spec.kind, torch.Tensor) and spec.is_dense):
        raise Unsupported("RandomErasing is supported only for tensors of one shape, without gaps")
    dtype, shape, guard = TO_TORCH[spec.dtype], spec.shape, op.guard
    blank, rand = torch.empty(()).expand(shape), torch.rand

    def make(generator: torch.Generator) -> Any:
        if not rand(1, generator=generator) < settings.p:
            return None
        if guard is None or not guard.holds():  # a draw is made before the run would notice
            raise Unsupported(f"a function that {op.name} calls has been replaced")
        *box, fill = with_generator(generator, draw_box, blank)
        return None if fill is None else (*box, fill.to(dtype).numpy())

    key = op, run.default_dtype, spec, draw_key(tuple(vars(settings).values()))
    draw = Draw(key, torch.default_generator, make, is_optional=True)
    boxes = run.draws.take(draw, run.size, run.positions).samples()
    data = image.write(np.empty((run.size, *shape), spec.dtype))
    for row, box in zip(data, boxes, strict=True):
        if box is not None:
            top, left, height, width, fill = box
            row[..., top : top + height, left : left + width] = fill
    run.note(_ERASE)
    run.doubt()  # the main process must not lend out its generator
    result = Column(run.size, spec, data, is_owned=image.is_owned)
    if run.truth(run.attribute(transform, "inplace")):
        steps.require_own_memory(image)
        return steps.overwrite(run, image, result)
    run.aliases.append([result, image])  # an image that is left alone is returned itself
    return result
