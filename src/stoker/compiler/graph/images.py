"""The primitives for grey and RGB images, which compute only the region that is asked for.

Any process. The kernels hold a grey image as three equal channels.
"""

import functools
import platform
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import PIL
from PIL import Image, _imaging

from stoker.compiler.graph.codecs import Codec
from stoker.compiler.graph.nodes import Memo, Node, Primitive, ValueSpec, leaf
from stoker.kernels import jpeg, pixels
from stoker.kernels.pixels import Array, Axis

Size = tuple[int, int]
Region = tuple[Array, Array | None]
"""Pixels of one, three or four bytes, and a table for each channel that is still to be applied."""

MODES = "L", "RGB"
PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
VERSIONS = (
    f"{PIL.__version__} {getattr(_imaging, 'libjpeg_turbo_version', '')} {platform.machine()}"
)
_MAX_PIXELS = 1 << 27  # beyond that, memory may well run out, which is a way to fail
_ROWS = np.arange(3)[:, None]


def is_size(width: int, height: int) -> bool:
    """Return whether the kernels take an image of that size."""
    longest = pixels.LONGEST_SIDE
    return 0 < width <= longest and 0 < height <= longest and width * height <= _MAX_PIXELS


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, image: Array) -> Array:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]

    def inside(self, size: Size, margin: int = 0) -> "Box":
        """Return the part of this box, grown by a margin, that is in an image of that size."""
        x, y, width, height = self
        left, top = max(x - margin, 0), max(y - margin, 0)
        right, bottom = min(x + width + margin, size[0]), min(y + height + margin, size[1])
        return Box(left, top, right - left, bottom - top)

    def within(self, other: "Box") -> "Box":
        """Return this box as measured from the other's corner."""
        return Box(self.left - other.left, self.top - other.top, self.width, self.height)


def whole(node: Node) -> Box:
    return Box(0, 0, *node.spec.shape)


def from_pillow(image: Image.Image) -> Array:
    data = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, 4)


def to_pillow(image: Array, mode: str) -> Image.Image:
    size = image.shape[1], image.shape[0]
    if mode == "L":
        return Image.frombytes("L", size, image[..., 0].tobytes())
    words = np.bitwise_or(pixels.words(image), np.uint32(0xFF000000), order="C")  # the spare byte
    return Image.frombytes("RGB", size, words.data, "raw", "RGBX")


def applied(image: Array, table: Array | None) -> Array:
    """Return a region's pixels with four bytes each, and with its table applied."""
    return pixels.widened(image) if table is None else pixels.remap(image, table)


def composed(first: Array, second: Array) -> Array:
    """Return the table that applies one table and then another."""
    return second[_ROWS[: len(second)], first[: len(second)]]


class ImagePrimitive(Primitive):
    """A primitive with a kernel, which maps a region of its output to a region of its input."""

    @property
    def adds_colour(self) -> bool:
        """Whether equal channels may come out unequal."""
        return False

    def region(self, node: Node, box: Box) -> Region:
        raise NotImplementedError


def image_spec(mode: str, size: Size) -> ValueSpec:
    return ValueSpec(Image.Image, mode, size, len(mode))


def step(node: Node, primitive: ImagePrimitive, size: Any = None, mode: Any = None) -> Node:
    """Return the image that a primitive makes of another, by default in its size and mode."""
    spec, mode = node.spec, mode or node.spec.dtype
    channels = len(mode) if primitive.adds_colour else min(len(mode), spec.channels)
    node.memo.users += 1
    return node.then(primitive, ValueSpec(Image.Image, mode, size or spec.shape, channels))


def joined(first: Node, second: Node, primitive: ImagePrimitive) -> Node:
    """Return the image that a primitive makes of two. It has no one file, and so no key.

    Its depth counts the steps of both, and so bounds the work of any walk over them.
    """
    spec = first.spec._replace(channels=max(first.spec.channels, second.spec.channels))
    first.memo.users += 1
    second.memo.users += 1
    return Node(primitive, (first, second), spec, None, first.depth + second.depth + 1, Memo())


def compute(node: Node, box: Box) -> Region:
    return node.primitive.region(node, box)  # type: ignore[attr-defined, no-any-return]


def region_of(node: Node, box: Box) -> Region:
    """Return a region of an image. An image that is needed twice is computed whole, and kept."""
    memo = node.memo
    find = memo.through_cache or compute
    if memo.value is None and (memo.users > 1 or memo.was_read):
        memo.value = applied(*find(node, whole(node)))
    memo.was_read = True
    return find(node, box) if memo.value is None else (box.of(memo.value), None)


def read(node: Node, box: Box) -> Array:
    return applied(*region_of(node, box))


def _copy_overlap(node: Node, box: Box, target: Array) -> None:
    """Fill the part of `target`, which stands for the box, that lies inside the node's image."""
    inside = box.inside(node.spec.shape)
    if inside.width > 0 and inside.height > 0:
        inside.within(box).of(target)[...] = pixels.packed(read(node, inside))


def _contents(node: Node) -> bytes:
    assert node.source is not None
    return node.source.contents()


@dataclass(frozen=True)
class Stored(ImagePrimitive):
    """A copy of an image that was in memory. It has no file, and so no key."""

    image: Array = field(compare=False)

    def region(self, node: Node, box: Box) -> Region:
        return box.of(self.image), None

    def apply(self, node: Node, *_inputs: Any) -> Image.Image:
        return to_pillow(self.image, node.spec.dtype)


def stored(image: Image.Image) -> Node:
    return leaf(Stored(from_pillow(image)), image_spec(image.mode, image.size), None)


@dataclass(frozen=True)
class Jpeg(ImagePrimitive):
    """A JPEG file that the decoder has found sound."""

    versions: str
    mode: str
    decoder: jpeg.Decoder = field(compare=False)

    def region(self, node: Node, box: Box) -> Region:
        image = self.decoder.decode(_contents(node), *box)
        return box.of(from_pillow(self.apply(node))) if image is None else image, None

    def apply(self, node: Node, *_inputs: Any) -> Image.Image:
        return Image.frombytes(self.mode, node.spec.shape, _contents(node), "jpeg", self.mode, "")


@dataclass(frozen=True)
class Decoded(ImagePrimitive):
    """A file that its codec has decoded without an error, now or in an earlier epoch."""

    versions: str
    mode: str
    loads_truncated: bool
    """Pillow's setting. It does not change such a file's pixels, but stored keys contain it."""
    codec: Codec = field(compare=False)
    image: Image.Image | None = field(compare=False)

    def region(self, node: Node, box: Box) -> Region:
        image = self.image or self.apply(node)
        return box.of(
            np.asarray(image)[..., None] if self.mode == "L" else from_pillow(image)
        ), None

    def apply(self, node: Node, *_inputs: Any) -> Image.Image:
        if self.image is not None and self.mode in MODES:
            return self.image.copy()
        return self.codec.decode(_contents(node), self.mode, node.spec.shape)


@dataclass(frozen=True)
class Converted(ImagePrimitive):
    def region(self, node: Node, box: Box) -> Region:
        if node.spec.dtype == "L":
            return pixels.recolour("grey", read(node.inputs[0], box)), None
        return region_of(node.inputs[0], box)

    def apply(self, node: Node, *inputs: Any) -> Any:
        return inputs[0].convert(node.spec.dtype)


@dataclass(frozen=True)
class Framed(ImagePrimitive):
    """A crop or a padding. What the frame covers beyond the input has the colour `fill`."""

    frame: tuple[int, int, int, int]
    """Left, top, width and height."""
    fill: tuple[int, ...] = (0, 0, 0)

    @property
    def adds_colour(self) -> bool:
        return len(set(self.fill)) > 1

    def region(self, node: Node, box: Box) -> Region:
        source = node.inputs[0]
        wanted = Box(self.frame[0] + box.left, self.frame[1] + box.top, box.width, box.height)
        if wanted.inside(source.spec.shape) == wanted:
            return region_of(source, wanted)
        image = pixels.empty(box.width, box.height)
        pixels.words(image)[...] = int.from_bytes(self.fill, "little")
        _copy_overlap(source, wanted, image)
        return image, None

    def apply(self, node: Node, *inputs: Any) -> Any:
        image = Image.new(node.spec.dtype, node.spec.shape, self.fill[: len(node.spec.dtype)])
        image.paste(inputs[0], (-self.frame[0], -self.frame[1]))
        return image


TURNS: dict[int, tuple[bool, bool, bool]] = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, False, True),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_180: (False, True, True),
    Image.Transpose.ROTATE_270: (True, True, False),
    Image.Transpose.TRANSPOSE: (True, False, False),
    Image.Transpose.TRANSVERSE: (True, True, True),
}
"""Whether the axes are swapped, and whether each is then reversed: across, and down."""


@dataclass(frozen=True)
class Turned(ImagePrimitive):
    method: int

    def region(self, node: Node, box: Box) -> Region:
        (swaps, across, down), (left, top, width, height) = TURNS[self.method], box
        left = node.spec.shape[0] - left - width if across else left
        top = node.spec.shape[1] - top - height if down else top
        wanted = Box(top, left, height, width) if swaps else Box(left, top, width, height)
        image, table = region_of(node.inputs[0], wanted)
        image = image.swapaxes(0, 1) if swaps else image
        return image[:: -1 if down else 1, :: -1 if across else 1], table

    def apply(self, _node: Node, *inputs: Any) -> Any:
        return inputs[0].transpose(self.method)


@dataclass(frozen=True)
class Resized(ImagePrimitive):
    method: int
    area: tuple[float, float, float, float]

    def region(self, node: Node, box: Box) -> Region:
        source, method, across, down = node.inputs[0], self.method, self.area[::2], self.area[1::2]
        (old_width, old_height), (width, height) = source.spec.shape, node.spec.shape
        window = pixels.native.window
        left, right = window(method, Axis(old_width, width, 0, box.left, *across), box.width)
        top, bottom = window(method, Axis(old_height, height, 0, box.top, *down), box.height)
        image = read(source, Box(left, top, right - left, bottom - top))
        x = Axis(old_width, width, left, box.left, *across)
        y = Axis(old_height, height, top, box.top, *down)
        vertical_first = PILLOW >= (13,) and old_height - height > max(0, 2 * (old_width - width))
        return pixels.resize(image, box[2:], method, x, y, vertical_first), None

    def apply(self, node: Node, *inputs: Any) -> Any:
        return inputs[0].resize(node.spec.shape, self.method, self.area)


@dataclass(frozen=True)
class Pasted(ImagePrimitive):
    """Covers part of the first input with the second."""

    left: int
    top: int

    def region(self, node: Node, box: Box) -> Region:
        below, above = node.inputs
        image = pixels.packed(read(below, box)).copy()
        x, y = box.left - self.left, box.top - self.top
        _copy_overlap(above, Box(x, y, box.width, box.height), image)
        return image, None

    def apply(self, _node: Node, *inputs: Any) -> Any:
        image = inputs[0].copy()
        image.paste(inputs[1], (self.left, self.top))
        return image


@dataclass(frozen=True)
class Extended(ImagePrimitive):
    """Pads an image with its own pixels, in one of the modes of `np.pad`."""

    across: tuple[int, int]
    down: tuple[int, int]
    manner: Any

    def region(self, node: Node, box: Box) -> Region:
        source = node.inputs[0]
        width, height = source.spec.shape
        columns = _padded_range(width, self.across, self.manner)[box.left :][: box.width]
        rows = _padded_range(height, self.down, self.manner)[box.top :][: box.height]
        left, top = int(columns.min()), int(rows.min())
        wanted = Box(left, top, int(columns.max()) + 1 - left, int(rows.max()) + 1 - top)
        words = pixels.words(read(source, wanted)).take(rows - top, 0).take(columns - left, 1)
        return words[..., None].view(np.uint8), None

    def apply(self, _node: Node, *inputs: Any) -> Any:
        array = np.asarray(inputs[0])
        widths = (self.down, self.across, (0, 0))[: array.ndim]
        return Image.fromarray(np.pad(array, widths, self.manner))


@functools.lru_cache(1024)
def _padded_range(length: int, widths: tuple[int, int], manner: Any) -> Array:
    return np.pad(np.arange(length), widths, manner)
