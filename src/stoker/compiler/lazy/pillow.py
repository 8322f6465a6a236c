"""Rules for Pillow. Each checks the arguments first, and only then loads the image. Any process."""

from typing import Any

import numpy as np
import PIL
from PIL import Image, ImageEnhance

from stoker.compiler.graph import nodes
from stoker.compiler.graph.nodes import MODES, Box, Node, is_size
from stoker.compiler.lazy import images
from stoker.compiler.lazy.images import defer, is_image, node_of
from stoker.compiler.lazy.opened import Opened, open_image
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.kernels import pixels

NEWEST = 13
"""A later Pillow may order the passes of a resize otherwise, so it does that step itself."""
RESIZES = nodes.PILLOW[0] <= NEWEST and "post" not in PIL.__version__  # which is Pillow-SIMD

_INTEGERS = {int, np.int32, np.int64}
_NUMBERS = {*_INTEGERS, float, np.float64}
_FILTERS = {0: "nearest", 1: "Lanczos", 2: "bilinear", 3: "bicubic"}


def _are(values: Any, count: int, kinds: set[Any]) -> bool:
    return (
        type(values) in (tuple, list)
        and len(values) == count
        and kinds.issuperset(map(type, values))
    )


def is_factor(value: Any) -> bool:
    return type(value) in _NUMBERS and bool(abs(value) <= 1e6)


def open_(run: LazyRun, _function: Any, *arguments: Any, **keywords: Any) -> Prepared:
    named = {name: materialise(value) for name, value in keywords.items()}
    return lambda: open_image(run, *map(materialise, arguments), **named)


def copy(run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    return None if (node := node_of(run, image)) is None else defer(run, node, image.info)


def convert(run: LazyRun, _function: Any, image: Any, mode: Any = None) -> Prepared | None:
    if not is_image(image) or (mode is not None and (type(mode) is not str or mode not in MODES)):
        return None
    if mode in (None, image.mode):
        return copy(run, _function, image)
    if not run.checks.passes(
        "converting", lambda x: [nodes.Converted(nodes.Converted(x, "L"), "RGB")]
    ):
        return None
    return (
        None
        if (node := node_of(run, image)) is None
        else defer(run, nodes.Converted(node, mode), image.info)
    )


def _is_allowed(width: int, height: int) -> bool:
    limit = Image.MAX_IMAGE_PIXELS
    return is_size(width, height) and (limit is None or width * height <= limit)


def crop(run: LazyRun, _function: Any, image: Any, box: Any = None) -> Prepared | None:
    if box is None:
        return copy(run, _function, image)
    if not _are(box, 4, _NUMBERS) or not all(abs(x) < pixels.LONGEST_SIDE for x in box):
        return None
    left, top, right, bottom = map(int, map(round, box))
    if not _is_allowed(right - left, bottom - top) or (node := node_of(run, image)) is None:
        return None
    return defer(run, nodes.Framed(node, Box(left, top, right - left, bottom - top)), image.info)


def expand(
    run: LazyRun, _function: Any, image: Any, border: Any = 0, fill: Any = 0
) -> Prepared | None:
    sides = (border, border) if type(border) is int else border
    if type(sides) is not tuple or not (_are(sides, 2, {int}) or _are(sides, 4, {int})):
        return None
    if not is_image(image) or min(sides) < 0:
        return None
    if type(fill) is int:  # which for RGB is the three bytes in one
        fill = (fill,) if image.mode == "L" else (fill, 0, 0)
    if type(fill) is not tuple or not _are(fill, len(image.mode), {int}):
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    frame = Box(-left, -top, left + image.width + right, top + image.height + bottom)
    if min(fill) < 0 or max(fill) > 255 or not _is_allowed(frame.width, frame.height):
        return None
    node = node_of(run, image)
    return (
        None if node is None else defer(run, nodes.Framed(node, frame, fill * (3 // len(fill))), {})
    )


def transpose(run: LazyRun, _function: Any, image: Any, method: Any) -> Prepared | None:
    if type(method) not in (int, Image.Transpose) or not 0 <= method < len(Image.Transpose):
        return None
    node = node_of(run, image)
    return (
        None
        if node is None
        else defer(run, nodes.Turned(node, Image.Transpose(method)), image.info)
    )


def _is_area(box: Any, size: nodes.Size) -> bool:
    """At least a pixel of the image, so that it is still that after its rounding to floats."""
    if not _are(box, 4, {int, float}):
        return False
    return all(0 <= box[at] <= box[at + 2] - 1 <= size[at] - 1 for at in (0, 1))


def resize(
    run: LazyRun,
    _function: Any,
    image: Any,
    size: Any,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> Prepared | None:
    method = Image.Resampling.BICUBIC if resample is None else resample
    if type(method) not in (int, Image.Resampling) or method not in _FILTERS or not RESIZES:
        return None
    if reducing_gap is not None or not _are(size, 2, {int}) or not is_size(*size):
        return None
    if box is not None and not (method and is_image(image) and _is_area(box, image.size)):
        return None
    if method == Image.Resampling.NEAREST and not is_image(image):
        return None
    trials = [
        ((31, 17), None),
        ((45, 13), None),
        ((61, 47), (1.5, 2, 40, 33.3) if method else None),
    ]
    name = f"{_FILTERS[method]} resizing"
    if not run.checks.passes(
        name, lambda x: [nodes.Resized(x, to, method, of) for to, of in trials]
    ):
        return None
    if (found := images.node_or_copy_of(run, image)) is None:
        return None
    node, info = found
    if node.size == tuple(size) and box is None:
        return defer(run, node, info)
    if node.size[1] > 100 * node.size[0]:  # Pillow 12 treats such a strip otherwise
        return None
    return defer(run, nodes.Resized(node, (size[0], size[1]), int(method), box and (*box,)), info)


def point(run: LazyRun, _function: Any, image: Any, lut: Any, mode: Any = None) -> Prepared | None:
    if not is_image(image) or mode is not None or not _are(lut, 256 * len(image.mode), {int}):
        return None
    if min(lut) < 0 or max(lut) > 255 or (node := node_of(run, image)) is None:
        return None
    table = np.frombuffer(bytes(lut) * (3 // len(image.mode)), np.uint8).reshape(3, 256)
    return defer(run, nodes.Mapped(node, table), image.info)


class Enhancer(Proxy):
    """It takes what it blends with from the image as it is now, and the image itself later."""

    def __init__(self, kind: type, image: Any, node: Node) -> None:
        self.kind, self.image, self.node, self.info = kind, image, node, dict(image.info)

    def compute(self) -> Any:
        if self.image.is_pending:
            return self.kind(materialise(self.image))
        enhancer = self.kind(materialise(images.LazyImage(self.image.run, self.node, self.info)))
        if enhancer.degenerate is enhancer.image:
            enhancer.degenerate = materialise(self.image)
        enhancer.image = materialise(self.image)
        return enhancer


def make_enhancer(run: LazyRun, kind: type, image: Any) -> Prepared | None:
    return None if (node := node_of(run, image)) is None else given(Enhancer(kind, image, node))


def enhance(run: LazyRun, _function: Any, enhancer: Any, factor: Any) -> Prepared | None:
    if not is_pending(enhancer, Enhancer) or not is_factor(factor):
        return None
    if (node := node_of(run, enhancer.image)) is None:
        return None
    if enhancer.kind is ImageEnhance.Brightness:
        return defer(run, nodes.Mapped(node, nodes.blend_table(0, factor)), {})
    is_contrast = enhancer.kind is ImageEnhance.Contrast
    step = nodes.Contrasted if is_contrast else nodes.Saturated
    name = "contrast" if is_contrast else "saturation"
    if not run.checks.passes(name, lambda x: [step(x, one) for one in (0.3, 0.9, 1.1, 1.7)]):
        return None
    return defer(run, step(node, float(factor)), {} if is_contrast else enhancer.info)


def close(run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    if not is_pending(image, Opened):
        return None
    image.value = image.unloaded()
    return image.value.close  # type: ignore[no-any-return]


def getexif(run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    return (
        image.unloaded().getexif if is_pending(image, Opened) and image.format == "JPEG" else None
    )


def getbands(run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    return given(tuple(image.mode)) if is_image(image) else None
