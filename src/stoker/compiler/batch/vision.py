"""Kernels for Pillow's and torchvision's functions on small images. Any process."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from PIL import Image

from stoker.compiler.batch import kernels
from stoker.compiler.batch.columns import TO_TORCH, Array, ArraySpec, Column, require_plain
from stoker.compiler.batch.draws import Draw, copied, draw_key, with_generator
from stoker.compiler.batch.kernels import Values, integers
from stoker.compiler.batch.run import Run
from stoker.compiler.batch.steps import overwrite, require_own_memory, require_unpatched, step
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op
from stoker.introspect.libraries import is_unpatched

_ERASE = Op("RandomErasing", None)
_MODES = "constant", "edge", "reflect", "symmetric"


def from_array(
    run: Run, spec: ArraySpec, pixels: Any = None, /, *mode: Any, **named: Any
) -> Values:
    if type(pixels) is not Column or pixels.spec is None or pixels.spec.dtype != np.uint8:
        return None
    return kernels.cast(run, spec, pixels, *mode, **named)


def convert_mode(_run: Run, spec: ArraySpec, image: Column, *mode: Any, **named: Any) -> Values:
    if image.spec is None or (*mode, *named.values()) not in (("RGB",), ("L",)):
        return None
    if image.spec.shape == spec.shape:
        return image.array()
    return np.repeat(image.array()[..., None], 3, 3) if len(spec.shape) == 3 else None


def planes(image: Any) -> Array | None:
    """Return an image column's values, with the height and the width last."""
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
    return _scaled(data, spec.dtype)


def convert_dtype(_run: Run, spec: ArraySpec, image: Any, dtype: Any = None) -> Values:
    if type(image) is not Column or spec.dtype.kind != "f" or spec.dtype.itemsize < 4:
        return None
    return _scaled(image.array(), spec.dtype) if image.array().dtype == np.uint8 else None


def _scaled(data: Array, dtype: np.dtype[Any]) -> Values:
    return kernels.then(kernels.CastWriter(data, dtype), np.true_divide, np.array([255], dtype))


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
        raise Unsupported(f"{op.name} is not supported with inplace=", "leave that argument out")
    return step(run, op, *given, **named)


def erase(run: Run, op: Op, transform: Any, image: Any) -> Any:
    """Run the first version's `RandomErasing`."""
    get_params = run.attribute(transform, "get_params")
    settings = settings_of(run, transform, "p", "scale", "ratio", "value")
    value = settings.value
    if type(value) not in (int, float, str, list, tuple) or not is_unpatched(get_params):
        raise Unsupported("the compiler does not support this kind of RandomErasing")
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
    tensors = {name: x.clone() for name, x in found.items() if type(x) is torch.Tensor}
    return types.SimpleNamespace(**found | tensors)


def erased(
    run: Run, op: Op, transform: Any, image: Any, settings: Any, draw_box: Callable[..., Any]
) -> Column:
    """Fill a random box in some of the images, in either version of `RandomErasing`.

    How many numbers that takes depends on the numbers, so all of a sample's count as one draw.
    `draw_box` gives torchvision's own code an image of the same shape, to choose the box and fill.
    """
    require_unpatched(run, op)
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
    before = kernels.writer_of(run, image, spec.dtype)

    def write(out: Array, rows: slice) -> None:
        before(out, rows)
        for row, box in zip(out, boxes[rows], strict=True):
            if box is not None:
                top, left, height, width, fill = box
                row[..., top : top + height, left : left + width] = fill

    run.note(_ERASE)
    run.doubt()  # the main process must not lend out its generator
    result = Column(run.size, spec)
    result.writer, result.memory, result.is_varied = write, image.memory, image.is_varied
    run.deferred[write] = result
    if run.truth(run.attribute(transform, "inplace")):
        require_own_memory(image)
        run.writes += 1
        overwrite(run, image, result)
        return image  # type: ignore[no-any-return]
    run.aliases.append([result, image])  # an image that is left alone is returned itself
    return result
