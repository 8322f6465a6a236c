"""The primitives that compute a pixel from several near each other: warps and filters.

Any process.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image, ImageFilter

from stoker.compiler.graph.images import Box, ImagePrimitive, Region, read
from stoker.compiler.graph.nodes import Node
from stoker.kernels import pixels

_WARP_MARGIN = 3
_GAUSSIAN_PASSES = 3
_FIXED_ONE = 1 << 16


def corners(matrix: Sequence[float], box: Box) -> list[tuple[float, float, float]]:
    """Return where a warp takes each corner of a box from, as x and y times a depth, and that."""
    a, b, c, d, e, f, g, h = matrix
    return [
        (a * x + b * y + c, d * x + e * y + f, g * x + h * y + 1)
        for x in (box.left, box.left + box.width)
        for y in (box.top, box.top + box.height)
    ]


def _in_fixed_point(x: float, y: float, offset: float) -> tuple[float, ...]:
    """Round one axis of an affine map as Pillow does, to 16 binary places at the first pixel."""
    first = offset + x * 0.5 + y * 0.5
    x, y, first = (math.floor(one * _FIXED_ONE + 0.5) / _FIXED_ONE for one in (x, y, first))
    return x, y, first - (x + y) / 2


@dataclass(frozen=True)
class Warped(ImagePrimitive):
    """Takes each pixel from where a matrix says. Outside the input, it has the colour `fill`."""

    kind: int
    method: int
    matrix: tuple[float, ...]
    """Eight numbers. The last two are 0 for an affine map."""
    fill: tuple[int, ...]

    @property
    def adds_colour(self) -> bool:
        return len(set(self.fill)) > 1

    def region(self, node: Node, box: Box) -> Region:
        source, matrix = node.inputs[0], self.matrix
        if self.kind == Image.Transform.AFFINE and self.method == Image.Resampling.NEAREST:
            matrix = (*_in_fixed_point(*matrix[:3]), *_in_fixed_point(*matrix[3:6]), 0, 0)
        places, (width, height) = corners(matrix, box), source.spec.shape
        xs = [min(max(int(x / depth), 0), width - 1) for x, _, depth in places]
        ys = [min(max(int(y / depth), 0), height - 1) for _, y, depth in places]
        wanted = Box(min(xs), min(ys), max(xs) - min(xs) + 1, max(ys) - min(ys) + 1)
        wanted = wanted.inside((width, height), _WARP_MARGIN)
        fill = int.from_bytes(self.fill, "little")
        numbers = self.method, fill, width, height, *wanted[:2], *box[:2], *matrix
        target = pixels.empty(box.width, box.height)
        return pixels.apply("warp", read(source, wanted), *numbers, target=target), None

    def apply(self, node: Node, *inputs: Any) -> Any:
        fill = self.fill[: len(node.spec.dtype)]
        return inputs[0].transform(node.spec.shape, self.kind, self.matrix, self.method, 1, fill)


def _filtered(node: Node, box: Box, reach: int, kernel: str, *numbers: float) -> Region:
    """Filter a box with a margin, which takes the effects of the cut edges."""
    wanted = box.inside(node.spec.shape, reach)
    image = pixels.apply(kernel, read(node.inputs[0], wanted), *numbers)
    return box.within(wanted).of(image), None


@dataclass(frozen=True)
class Blurred(ImagePrimitive):
    is_gaussian: bool
    radii: tuple[float, float]

    def region(self, node: Node, box: Box) -> Region:
        # A Gaussian is three boxes, each of a smaller radius. A float may round a radius up.
        reach = (int(max(self.radii)) + 2) * (_GAUSSIAN_PASSES if self.is_gaussian else 1)
        return _filtered(node, box, reach, "blur", self.is_gaussian, *self.radii)

    def apply(self, _node: Node, *inputs: Any) -> Any:
        kind = ImageFilter.GaussianBlur if self.is_gaussian else ImageFilter.BoxBlur
        return inputs[0].filter(kind(self.radii))


@dataclass(frozen=True)
class Convolved(ImagePrimitive):
    side: int
    divisor: float
    offset: float
    weights: tuple[float, ...]

    def region(self, node: Node, box: Box) -> Region:
        weights = self.weights + (0,) * (25 - len(self.weights))
        numbers = self.side, self.divisor, self.offset, *weights
        return _filtered(node, box, self.side // 2, "convolve", *numbers)

    def apply(self, _node: Node, *inputs: Any) -> Any:
        size = self.side, self.side
        return inputs[0].filter(ImageFilter.Kernel(size, self.weights, self.divisor, self.offset))
