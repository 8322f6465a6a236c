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
    return np.ascontiguousarray(words(image))[..., None].view(np.uint8)


def resize(
    image: Array, size: tuple[int, int], method: int, x: Axis, y: Axis, vertical_first: bool
) -> Array:
    target = empty(*size)
    native.resize(VERSION, packed(image), target, method, x, y, vertical_first)
    return target


def recolour(kernel: str, image: Array, *amounts: float) -> Array:
    """Apply the kernel `grey`, `saturate` or `shift_hue`, each of which maps pixel to pixel."""
    if image.strides[1] < 0:
        return recolour(kernel, image[:, ::-1], *amounts)[:, ::-1]
    target = np.empty(image.shape, np.uint8)
    getattr(native, kernel)(VERSION, packed(image), target, *amounts)
    return target


def luma_sum(image: Array) -> int:
    forwards = image[:, ::-1] if image.strides[1] < 0 else image
    return native.luma_sum(VERSION, packed(forwards))  # type: ignore[no-any-return]


def lookup(planes: Array, table: Array, target: Array) -> None:
    """Map bytes, indexed by image, channel, row and column, through 256 items a channel."""
    native.lookup(VERSION, planes, table, target)


def planes_of(image: Array, channels: int) -> Array:
    """Return an image with the channels first. It may also have one byte a pixel, or three."""
    planes = image.transpose(2, 0, 1)[None, :channels]
    return planes if planes.shape[1] == channels else planes.repeat(channels, 1)


def repacked(image: Array, channels: int) -> Array:
    """Convert between four bytes a pixel and one or three."""
    if image.strides[1] != image.shape[2]:
        image = np.ascontiguousarray(image)
    target = np.empty((*image.shape[:2], channels), np.uint8)
    native.repack(image, target)
    return target


def remap(image: Array, table: Array) -> Array:
    target = np.empty((*image.shape[:2], 4), np.uint8)
    lookup(planes_of(image, 3), table, planes_of(target, 3))
    return target
