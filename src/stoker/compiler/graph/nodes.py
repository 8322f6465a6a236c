"""Grey and RGB images as recipes. Each computes only the part that is asked for. Any process."""

import copy
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import PIL
from PIL import Image, ImageEnhance, ImageFile

from stoker.compiler.graph.codecs import Codec
from stoker.compiler.graph.keeping import Keeper, Kinds
from stoker.compiler.graph.sources import Source
from stoker.kernels import jpeg, pixels
from stoker.kernels.pixels import Array, Axis

Size = tuple[int, int]
Area = tuple[float, float, float, float]
Part = tuple[Array, Array | None]
"""Pixels of one, three or four bytes, and a table for each channel that is still to be applied."""

MODES = "L", "RGB"
_MOST_PIXELS = 1 << 27  # beyond that, memory may well run out, which is a way to fail
PILLOW = tuple(map(int, PIL.__version__.split(".")[:2]))
RAMP = Image.frombytes("L", (256, 1), bytes(range(256)))


def is_size(width: int, height: int) -> bool:
    longest = pixels.LONGEST_SIDE
    return 0 < width <= longest and 0 < height <= longest and width * height <= _MOST_PIXELS


class Box(NamedTuple):
    left: int
    top: int
    width: int
    height: int

    def of(self, image: Array) -> Array:
        return image[self.top : self.top + self.height, self.left : self.left + self.width]


def from_pillow(image: Image.Image) -> Array:
    data = (image if image.mode == "RGB" else image.convert("RGB")).tobytes("raw", "RGBX")
    return np.frombuffer(data, np.uint8).reshape(image.height, image.width, 4)


def to_pillow(image: Array, mode: str) -> Image.Image:
    size = image.shape[1], image.shape[0]
    if mode == "L":
        return Image.frombytes("L", size, image[..., 0].tobytes())
    words = np.bitwise_or(pixels.words(image), np.uint32(0xFF000000), order="C")  # the spare byte
    return Image.frombytes("RGB", size, words.data, "raw", "RGBX")


class Node:
    """It never changes. A grey one has three equal channels."""

    is_cheap_in_pillow = False
    """Whether Pillow has no more to do for it than the kernels have."""

    held_bytes = 0
    """Of the file or the pixels that it starts from."""
    file: "File | None" = None
    depth, is_fixed = 0, True
    kinds: Kinds = ()
    through: "Callable[[Node, Box], Part] | None" = None
    """In place of `compute`, where it is the step that the cache keeps."""

    def __init__(self, size: Size, mode: str) -> None:
        self.size, self.mode, self.whole = size, mode, Box(0, 0, *size)
        self.channels = len(mode)
        """How many may differ."""
        self.users = 0
        self._was_read = False
        self._kept: Array | None = None

    @property
    def is_used_once(self) -> bool:
        return self.users <= 1 and not self._was_read

    def compute(self, box: Box) -> Part:
        raise NotImplementedError

    def by_pillow(self) -> Image.Image:
        """The same image, by the library's own functions all the way."""
        raise NotImplementedError

    def recipe(self) -> str:
        """All that its pixels depend on, besides its file."""
        raise NotImplementedError

    def afresh(self) -> "Node":
        """A copy that has computed nothing, and that goes past the cache."""
        node = copy.copy(self)
        node.users, node._was_read, node._kept, node.through = 0, False, None, None
        if isinstance(node, Step):
            node.source = node.source.afresh()
        return node

    def _compute(self, box: Box) -> Part:
        return self.compute(box) if self.through is None else self.through(self, box)

    def part(self, box: Box) -> Part:
        """One that is needed more than once is computed whole, and kept."""
        if self._kept is None and (self.users > 1 or self._was_read):
            self._kept = applied(*self._compute(self.whole))
        self._was_read = True
        return self._compute(box) if self._kept is None else (box.of(self._kept), None)

    def read(self, box: Box) -> Array:
        return applied(*self.part(box))


def applied(image: Array, table: Array | None) -> Array:
    return pixels.widened(image) if table is None else pixels.remap(image, table)


class Stored(Node):
    def __init__(self, image: Image.Image) -> None:
        super().__init__(image.size, image.mode)
        self._pixels = from_pillow(image)
        self.held_bytes = self._pixels.nbytes

    def compute(self, box: Box) -> Part:
        return box.of(self._pixels), None

    def by_pillow(self) -> Image.Image:
        return to_pillow(self._pixels, self.mode)


class File(Node):
    is_cheap_in_pillow = True
    keeper: Keeper | None = None

    def __init__(self, contents: Source, size: Size, mode: str) -> None:
        super().__init__(size, mode)
        self.contents, self.held_bytes = contents, contents.held_bytes
        self.views = 0
        """How many images that are made from it have been looked up in the cache."""
        self.passed_over = 0
        """How many steps were not kept, because they vary."""
        self._is_counted = False

    @property
    def file(self) -> "File":  # type: ignore[override]
        return self

    def recipe(self) -> str:
        return self.mode

    def count(self, *, is_hit: bool) -> None:
        """Once, however many views it has."""
        if not self._is_counted:
            self.contents.count(is_hit=is_hit)
        self._is_counted = True


class Jpeg(File):
    """One that the decoder has found sound."""

    def __init__(self, contents: Source, size: Size, mode: str, decoder: jpeg.Decoder) -> None:
        super().__init__(contents, size, mode)
        self._decoder = decoder

    def compute(self, box: Box) -> Part:
        image = self._decoder.decode(self.contents.contents(), *box)
        return box.of(from_pillow(self.by_pillow())) if image is None else image, None

    def by_pillow(self) -> Image.Image:
        data = self.contents.contents()
        return Image.frombytes(self.mode, self.size, data, "jpeg", self.mode, "")


class Decoded(File):
    """A file that its codec has decoded without an error, now or in an earlier epoch."""

    def __init__(self, contents: Source, size: Size, mode: str, codec: Codec) -> None:
        super().__init__(contents, size, mode)
        self._codec, self.held_bytes = codec, self.held_bytes + 4 * size[0] * size[1]
        # The flag does not change such a file's pixels, but is part of the keys in `cache_dir`.
        self._recipe = f"{mode} {bool(ImageFile.LOAD_TRUNCATED_IMAGES)}"
        self.image: Image.Image | None = None

    def recipe(self) -> str:
        return self._recipe

    def compute(self, box: Box) -> Part:
        return box.of(from_pillow(self.image or self.by_pillow())), None

    def by_pillow(self) -> Image.Image:
        return self._codec.decode(self.contents.contents(), self.mode, self.size)


class Step(Node):
    def __init__(self, source: Node, size: Size | None = None, mode: str | None = None) -> None:
        super().__init__(size or source.size, mode or source.mode)
        self.source, self.held_bytes = source, source.held_bytes
        self.file, self.depth = source.file, source.depth + 1
        self.channels = min(self.channels, source.channels)
        source.users += 1
        if self.file is not None and self.file.keeper is not None:
            # Only some files need a conversion, so it is not what tells one step from another.
            self.kinds = source.kinds + (type(self),) * (type(self) is not Converted)
            self.is_fixed = source.is_fixed and self.file.keeper.is_fixed(self.kinds)

    def details(self) -> object:
        return ""

    def recipe(self) -> str:
        return (
            f"{self.source.recipe()} {type(self).__name__} {self.mode} {self.size} {self.details()}"
        )

    @property
    def is_used_once(self) -> bool:
        return super().is_used_once and self.source.is_used_once


class Converted(Step):
    def __init__(self, source: Node, mode: str) -> None:
        super().__init__(source, mode=mode)
        self.is_cheap_in_pillow = source.is_cheap_in_pillow

    def compute(self, box: Box) -> Part:
        if self.mode == "L":
            return pixels.grey(self.source.read(box)), None
        return self.source.part(box)

    def by_pillow(self) -> Image.Image:
        return self.source.by_pillow().convert(self.mode)


class Framed(Step):
    """A crop, or a padding: what the box covers beyond the source has the colour `fill`."""

    def __init__(self, source: Node, frame: Box, fill: tuple[int, ...] = (0, 0, 0)) -> None:
        super().__init__(source, (frame.width, frame.height))
        self._frame, self._fill = frame, fill
        self.channels = 3 if len(set(fill)) > 1 else self.channels

    def details(self) -> object:
        return tuple(self._frame), self._fill

    def compute(self, box: Box) -> Part:
        x, y = self._frame.left + box.left, self._frame.top + box.top
        left, top, (width, height) = max(x, 0), max(y, 0), self.source.size
        inside = Box(left, top, min(x + box.width, width) - left, min(y + box.height, height) - top)
        if inside[2:] == box[2:]:
            return self.source.part(inside)
        image = pixels.empty(box.width, box.height)
        pixels.words(image)[...] = int.from_bytes(self._fill, "little")
        if inside.width > 0 and inside.height > 0:
            inside._replace(left=left - x, top=top - y).of(image)[...] = self.source.read(inside)
        return image, None

    def by_pillow(self) -> Image.Image:
        image = Image.new(self.mode, self.size, self._fill[: len(self.mode)])
        image.paste(self.source.by_pillow(), (-self._frame.left, -self._frame.top))
        return image


_TURNS = {
    Image.Transpose.FLIP_LEFT_RIGHT: (False, True, False),
    Image.Transpose.FLIP_TOP_BOTTOM: (False, False, True),
    Image.Transpose.ROTATE_90: (True, False, True),
    Image.Transpose.ROTATE_180: (False, True, True),
    Image.Transpose.ROTATE_270: (True, True, False),
    Image.Transpose.TRANSPOSE: (True, False, False),
    Image.Transpose.TRANSVERSE: (True, True, True),
}
"""Whether the axes are swapped, and whether each is then reversed: across, and down."""


class Turned(Step):
    def __init__(self, source: Node, method: Image.Transpose) -> None:
        super().__init__(source, source.size[::-1] if _TURNS[method][0] else None)
        self._method = method

    def details(self) -> object:
        return int(self._method)

    def compute(self, box: Box) -> Part:
        (swaps, across, down), (left, top, width, height) = _TURNS[self._method], box
        left = self.size[0] - left - width if across else left
        top = self.size[1] - top - height if down else top
        wanted = Box(top, left, height, width) if swaps else Box(left, top, width, height)
        image, table = self.source.part(wanted)
        image = image.swapaxes(0, 1) if swaps else image
        return image[:: -1 if down else 1, :: -1 if across else 1], table

    def by_pillow(self) -> Image.Image:
        return self.source.by_pillow().transpose(self._method)


class Resized(Step):
    def __init__(self, source: Node, size: Size, method: int, area: Area | None = None) -> None:
        super().__init__(source, size)
        self._method, self._area = method, area or (0, 0, *source.size)

    def details(self) -> object:
        return int(self._method), self._area

    def compute(self, box: Box) -> Part:
        (old_width, old_height), (width, height), area = self.source.size, self.size, self._area
        left, right = pixels.window(
            self._method, Axis(old_width, width, 0, box.left, *area[::2]), box.width
        )
        top, bottom = pixels.window(
            self._method, Axis(old_height, height, 0, box.top, *area[1::2]), box.height
        )
        image = self.source.read(Box(left, top, right - left, bottom - top))
        x = Axis(old_width, width, left, box.left, *area[::2])
        y = Axis(old_height, height, top, box.top, *area[1::2])
        vertical_first = PILLOW >= (13,) and old_height - height > max(0, 2 * (old_width - width))
        return pixels.resize(image, box[2:], self._method, x, y, vertical_first), None

    def by_pillow(self) -> Image.Image:
        return self.source.by_pillow().resize(self.size, self._method, self._area)


class Mapped(Step):
    """Each channel through its row of a table."""

    def __init__(self, source: Node, table: Array) -> None:
        super().__init__(source)
        self._table = table
        self.channels = len(self.mode)

    def details(self) -> object:
        return self._table.tobytes().hex()

    def compute(self, box: Box) -> Part:
        image, before = self.source.part(box)
        return image, self._table if before is None else composed(before, self._table)

    def by_pillow(self) -> Image.Image:
        return self.source.by_pillow().point(self._table[: len(self.mode)].ravel().tolist())


_ROWS = np.arange(3)[:, None]


def composed(first: Array, second: Array) -> Array:
    return second[_ROWS[: len(second)], first[: len(second)]]


def blend_table(level: int, factor: float) -> Array:
    """From Pillow itself, so that it is exact whatever compiled that."""
    row = Image.blend(Image.new("L", RAMP.size, level), RAMP, factor).tobytes()
    return np.frombuffer(row * 3, np.uint8).reshape(3, 256)


class Contrasted(Step):
    def __init__(self, source: Node, factor: float) -> None:
        super().__init__(source)
        self._factor = factor

    def details(self) -> object:
        return self._factor

    def compute(self, box: Box) -> Part:
        image = self.source.read(self.whole)
        mean = pixels.luma_sum(image) / (self.size[0] * self.size[1])
        return box.of(image), blend_table(int(mean + 0.5), self._factor)

    def by_pillow(self) -> Image.Image:
        return ImageEnhance.Contrast(self.source.by_pillow()).enhance(self._factor)


@functools.cache
def _blend_is_fused() -> bool:
    """In floats, 2 - 0.1 * 10 is just under 1, unless the product is rounded first."""
    return bool(blend_table(2, -0.1)[0, 12] == 0)


class Saturated(Step):
    def __init__(self, source: Node, factor: float) -> None:
        super().__init__(source)
        self._factor = factor

    def details(self) -> object:
        return self._factor

    def compute(self, box: Box) -> Part:
        return pixels.saturate(self.source.read(box), self._factor, _blend_is_fused()), None

    def by_pillow(self) -> Image.Image:
        return ImageEnhance.Color(self.source.by_pillow()).enhance(self._factor)


class HueShifted(Step):
    def __init__(self, source: Node, shift: int, by_library: Callable[..., Image.Image]) -> None:
        super().__init__(source)
        self._shift, self._by_library = shift, by_library

    def details(self) -> object:
        return self._shift

    def compute(self, box: Box) -> Part:
        return pixels.shift_hue(self.source.read(box), self._shift), None

    def by_pillow(self) -> Image.Image:
        return self._by_library(self.source.by_pillow())
