"""The primitives that change an image's colours, pixel by pixel. Any process.

Those that map each channel by itself only add a table to a region, so a chain of them is one pass.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

from stoker.compiler.graph.images import (
    Box,
    ImagePrimitive,
    Region,
    composed,
    read,
    region_of,
    whole,
)
from stoker.compiler.graph.nodes import Node
from stoker.kernels import pixels
from stoker.kernels.pixels import Array

_LEVELS = np.arange(256)
_RAMPS = np.tile(_LEVELS.astype(np.uint8), 3).reshape(3, 64, 4)


@functools.cache
def pillow_fuses() -> bool:
    """Return whether Pillow was compiled to round a product and a sum only once, as on ARM.

    Then 2 - 0.1 * 10 is just under 1.
    """
    return (
        Image.blend(Image.new("L", (1, 1), 2), Image.new("L", (1, 1), 12), -0.1).tobytes() == b"\0"
    )


def blend_table(level: int, factor: float) -> Array:
    """Return the table of a blend with one level."""
    table = np.full(_RAMPS.shape, level, np.uint8)
    return pixels.apply("blend", _RAMPS, pillow_fuses(), factor, target=table).reshape(3, 256)


@dataclass(frozen=True)
class Mapped(ImagePrimitive):
    """Maps each of three channels through its 256 bytes of a table."""

    table: bytes
    adds_colour = True

    def region(self, node: Node, box: Box) -> Region:
        table = np.frombuffer(self.table, np.uint8).reshape(3, 256)
        image, before = region_of(node.inputs[0], box)
        return image, table if before is None else composed(before, table)

    def apply(self, node: Node, *inputs: Any) -> Any:
        return inputs[0].point([*self.table[: 256 * len(node.spec.dtype)]])


class _ByHistogram(ImagePrimitive):
    """Maps each channel through a table that depends on the channel's histogram."""

    def table_for(self, counts: Array) -> Array:
        raise NotImplementedError

    def region(self, node: Node, box: Box) -> Region:
        image, before = region_of(node.inputs[0], whole(node))
        counts: Any = pixels.histogram(image := pixels.widened(image))
        if before is not None:
            pairs = zip(before, counts, strict=True)
            counts = [np.bincount(levels, x, 256).astype(np.int64) for levels, x in pairs]
        table = np.array([*map(self.table_for, counts)]).clip(0, 255).astype(np.uint8)
        return box.of(image), table if before is None else composed(before, table)


@dataclass(frozen=True)
class Equalized(_ByHistogram):
    def table_for(self, counts: Array) -> Array:
        below = counts.cumsum() - counts
        share = below[counts.nonzero()[0][-1]] // 255
        return (below + share // 2) // share if share else _LEVELS

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return ImageOps.equalize(inputs[0])


@dataclass(frozen=True)
class Stretched(_ByHistogram):
    """Spreads the levels over the whole range, ignoring a percentage of the pixels at each end."""

    cutoff: float

    def table_for(self, counts: Array) -> Array:
        totals = counts.cumsum()
        cut = int(int(totals[-1]) * self.cutoff // 100)
        low, high = totals.searchsorted([cut + 1, totals[-1] - cut]).tolist()
        if high <= low:
            return _LEVELS
        scale = 255 / (high - low)
        return (_LEVELS * scale - low * scale).astype(np.int64)  # type: ignore[no-any-return]

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return ImageOps.autocontrast(inputs[0], self.cutoff)


@dataclass(frozen=True)
class Contrasted(ImagePrimitive):
    factor: float

    def region(self, node: Node, box: Box) -> Region:
        image = read(node.inputs[0], whole(node))
        mean = pixels.luma_sum(image) / (image.shape[0] * image.shape[1])
        return box.of(image), blend_table(int(mean + 0.5), self.factor)

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return ImageEnhance.Contrast(inputs[0]).enhance(self.factor)


@dataclass(frozen=True)
class Saturated(ImagePrimitive):
    factor: float

    def region(self, node: Node, box: Box) -> Region:
        image = read(node.inputs[0], box)
        return pixels.recolour("saturate", image, pillow_fuses(), self.factor), None

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return ImageEnhance.Color(inputs[0]).enhance(self.factor)


@dataclass(frozen=True)
class HueShifted(ImagePrimitive):
    shift: int
    function: Callable[[Image.Image], Image.Image] = field(compare=False)

    def region(self, node: Node, box: Box) -> Region:
        return pixels.recolour("shift_hue", read(node.inputs[0], box), self.shift), None

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return self.function(inputs[0])


@dataclass(frozen=True)
class Blended(ImagePrimitive):
    """Moves the first input's pixels towards the second's."""

    factor: float

    def region(self, node: Node, box: Box) -> Region:
        image, other = pixels.packed(read(node.inputs[0], box)).copy(), read(node.inputs[1], box)
        return pixels.apply("blend", other, pillow_fuses(), self.factor, target=image), None

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return Image.blend(inputs[0], inputs[1], self.factor)
