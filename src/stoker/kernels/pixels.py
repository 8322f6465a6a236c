"""The kernels, on NumPy arrays. Any process.

An image is an array of rows, columns and four bytes: red, green, blue and one that means nothing.
It may be any view of another, and no kernel changes it.
"""

import importlib
from typing import Any, NamedTuple

import numpy as np

Array = np.ndarray[Any, np.dtype[Any]]

try:
    native: Any = importlib.import_module("stoker.kernels._native")
except ImportError:
    native = None

VERSION: str = native.VERSIONS[-1] if native else ""
"""The quickest version of the kernels for this processor, or empty without the extension."""
LONGEST_SIDE: int = native.LONGEST_SIDE if native else 0


class Axis(NamedTuple):
    """A resize of `low` to `high`, out of `before` pixels, to `after`, and the arrays' offsets."""

    before: int
    after: int
    source_start: int
    target_start: int
    low: float
    high: float


def empty(width: int, height: int) -> Array:
    return np.empty((height, width, 4), np.uint8)


def words(image: Array) -> Array:
    """Return a view of an image with one item for each pixel."""
    return image.view(np.uint32)[..., 0]


def packed(image: Array) -> Array:
    """Return an image with each row's pixels next to each other, from left to right."""
    if image.strides[1] == 4:
        return image
    if image.strides[1] == -4:
        return apply("mirror", image[:, ::-1])
    return np.ascontiguousarray(words(image))[..., None].view(np.uint8)


def apply(kernel: str, image: Array, *numbers: float, target: Array | None = None) -> Array:
    """Run a kernel of `c/steps.c`, which says what its numbers are, by default into a new image."""
    target = np.empty(image.shape, np.uint8) if target is None else target
    native.apply(VERSION, kernel, packed(image), target, numbers)
    return target


def resize(
    image: Array, size: tuple[int, int], method: int, x: Axis, y: Axis, vertical_first: bool
) -> Array:
    target = empty(*size)
    native.resize(VERSION, packed(image), target, method, x, y, vertical_first)
    return target


def _forwards(image: Array) -> Array:
    return image[:, ::-1] if image.strides[1] < 0 else image


def recolour(kernel: str, image: Array, *numbers: float) -> Array:
    """Run a kernel that maps pixel to pixel, for which a mirrored image need not be copied."""
    result = apply(kernel, _forwards(image), *numbers)
    return result[:, ::-1] if image.strides[1] < 0 else result


def luma_sum(image: Array) -> int:
    return native.luma_sum(VERSION, packed(_forwards(image)))  # type: ignore[no-any-return]


def histogram(image: Array) -> Array:
    """Return how often each of the three channels has each level."""
    return words(apply("histogram", _forwards(image), target=empty(256, 3))).astype(np.int64)


def lookup(planes: Array, table: Array, target: Array) -> None:
    """Map bytes, indexed by image, channel, row and column, through 256 items a channel."""
    native.lookup(VERSION, planes, table, target)


def rearranged(array: Array) -> Array | None:
    """Return a C-contiguous copy of a view of three-byte pixels, with channels first or last.

    The view may be cropped, and reversed along any axis. Any other array gives None.
    """
    if array.ndim != 3 or array.dtype != np.uint8 or native is None:
        return None
    order = (2, 0, 1) if array.shape[2] == 3 else (0, 1, 2)
    planes = array.transpose(order)
    (channels, _, width), (channel_step, _, step) = planes.shape, planes.strides
    if (channels, abs(channel_step), abs(step)) != (3, 1, 3) or width < native.BLOCK:
        return None
    target = np.empty(array.shape, np.uint8)
    native.rearrange(VERSION, planes[None], target.transpose(order)[None])
    return target


def planes_of(image: Array, channels: int) -> Array:
    """Return an image with the channels first. It may also have one byte a pixel, or three."""
    planes = image.transpose(2, 0, 1)[None, :channels]
    return planes if planes.shape[1] == channels else planes.repeat(channels, 1)


def repacked(image: Array, channels: int) -> Array:
    """Convert between four bytes a pixel and one or three."""
    if image.strides[1] != image.shape[2]:
        image = packed(image) if image.shape[2] == 4 else np.ascontiguousarray(image)
    target = np.empty((*image.shape[:2], channels), np.uint8)
    native.repack(VERSION, image, target)
    return target


def widened(image: Array) -> Array:
    """Return an image with four bytes a pixel, whose memory runs in the same directions."""
    if image.shape[2] == 4:
        return image
    if image.strides[1] < 0:
        return widened(image[:, ::-1])[:, ::-1]
    if abs(image.strides[0]) < image.strides[1]:
        return widened(image.swapaxes(0, 1)).swapaxes(0, 1)
    return repacked(image, 4)


def remap(image: Array, table: Array) -> Array:
    target = np.empty((*image.shape[:2], 4), np.uint8)
    lookup(planes_of(image, 3), table, planes_of(target, 3))
    return target
