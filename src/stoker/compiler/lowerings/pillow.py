"""Lowerings of Pillow's geometry. Any process.

Each lowering of Pillow checks the arguments, and only then loads the image.
"""

import functools
from typing import Any

import numpy as np
import PIL
from PIL import Image

from stoker.compiler.graph import images as primitives
from stoker.compiler.graph.images import MODES, Converted, Framed, Resized, is_size, step
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, is_pending, materialise
from stoker.compiler.lowerings import images
from stoker.compiler.lowerings.images import defer_step, is_checked, is_image, node_of
from stoker.compiler.lowerings.opened import Opened, open_image
from stoker.compiler.lowerings.other_images import may_change_palette, proxy_for
from stoker.kernels import pixels

NEWEST = 13
"""A later Pillow may order the passes of a resize otherwise, so it does that step itself."""
RESIZES = primitives.PILLOW[0] <= NEWEST and "post" not in PIL.__version__  # which is Pillow-SIMD

INTEGERS = {int, np.int32, np.int64}
NUMBERS = {*INTEGERS, float, np.float64}
_FILTERS = {0: "nearest", 1: "Lanczos", 2: "bilinear", 3: "bicubic"}


def are(values: Any, count: int, kinds: set[Any]) -> bool:
    """Return whether it is a tuple or a list of so many values, each of one of those types."""
    is_sequence = type(values) in (tuple, list)
    return is_sequence and len(values) == count and kinds.issuperset(map(type, values))


def is_factor(value: Any) -> bool:
    return type(value) in NUMBERS and bool(abs(value) <= 1e6)


def colour_of(fill: Any, mode: str) -> tuple[int, ...] | None:
    """Return a plain colour's three bytes, and None for any other value."""
    if type(fill) is int:  # which for RGB is the three bytes in one
        fill = (fill,) if mode == "L" else (fill, 0, 0)
    if type(fill) is not tuple or not are(fill, len(mode), {int}):
        return None
    return fill * (3 // len(fill)) if min(fill) >= 0 and max(fill) <= 255 else None


def open_(run: LazyRun, _function: Any, *arguments: Any, **keywords: Any) -> Prepared:
    named = {name: materialise(value) for name, value in keywords.items()}
    return lambda: proxy_for(run, open_image(run, *map(materialise, arguments), **named))


def copy(run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    return None if (node := node_of(image)) is None else images.proxy_for(run, node, image.info)


def convert(
    run: LazyRun, function: Any, image: Any, mode: Any = None, *rest: Any, **named: Any
) -> Prepared | None:
    if run.tracer is not None and may_change_palette(run, image, mode):
        named = {name: materialise(value) for name, value in named.items()}
        arguments = map(materialise, (image, mode, *rest))
        return run.from_site(functools.partial(function, *arguments, **named))
    if rest or named or not is_image(image):
        return None
    if mode is not None and (type(mode) is not str or mode not in MODES):
        return None
    if mode in (None, image.mode):
        return copy(run, function, image)
    is_right = is_checked(run, "converting", lambda noise: [step(noise, Converted(), mode="L")])
    return defer_step(image, Converted(), mode=mode) if is_right else None


def _is_allowed(width: int, height: int) -> bool:
    limit = Image.MAX_IMAGE_PIXELS
    return is_size(width, height) and (limit is None or width * height <= limit)


def crop(run: LazyRun, function: Any, image: Any, box: Any = None) -> Prepared | None:
    if box is None:
        return copy(run, function, image)
    if not are(box, 4, NUMBERS) or not all(abs(x) < pixels.LONGEST_SIDE for x in box):
        return None
    left, top, right, bottom = map(int, map(round, box))
    size = right - left, bottom - top
    return defer_step(image, Framed((left, top, *size)), size) if _is_allowed(*size) else None


def expand(
    _run: LazyRun, _function: Any, image: Any, border: Any = 0, fill: Any = 0
) -> Prepared | None:
    sides = (border, border) if type(border) is int else border
    if type(sides) is not tuple or not (are(sides, 2, {int}) or are(sides, 4, {int})):
        return None
    if not is_image(image) or min(sides) < 0:
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    size = left + image.width + right, top + image.height + bottom
    if (colour := colour_of(fill, image.mode)) is None or not _is_allowed(*size):
        return None
    return defer_step(image, Framed((-left, -top, *size), colour), size, info={})


def transpose(_run: LazyRun, _function: Any, image: Any, method: Any) -> Prepared | None:
    if type(method) not in (int, Image.Transpose) or not (0 <= method <= 6 and is_image(image)):
        return None
    size = image.size[::-1] if primitives.TURNS[method][0] else image.size
    return defer_step(image, primitives.Turned(int(method)), size)


def _is_area(box: Any, size: primitives.Size) -> bool:
    """Return whether a box covers at least a pixel, and so stays valid when rounded to floats."""
    if not are(box, 4, {int, float}):
        return False
    return all(0 <= box[at] <= box[at + 2] - 1 <= size[at] - 1 for at in (0, 1))


def _resized(node: Node, size: Any, method: int, box: Any = None) -> Node:
    return step(node, Resized(int(method), (*(box or (0, 0, *node.spec.shape)),)), (*size,))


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
    if reducing_gap is not None or not are(size, 2, {int}) or not is_size(*size):
        return None
    if box is not None and not (method and is_image(image) and _is_area(box, image.size)):
        return None
    if method == Image.Resampling.NEAREST and not is_image(image):
        return None
    area = (1.5, 2, 40, 33.3) if method else None
    trials: Any = [((31, 17), method), ((45, 13), method), ((61, 47), method, area)]
    name = f"{_FILTERS[method]} resizing"
    if not is_checked(run, name, lambda noise: [_resized(noise, *x) for x in trials]):
        return None
    if (found := images.node_or_copy_of(run, image)) is None:
        return None
    node, info = found
    if node.spec.shape == tuple(size) and box is None:
        return images.proxy_for(run, node, info)
    is_strip = node.spec.shape[1] > 100 * node.spec.shape[0]  # which Pillow 12 treats otherwise
    return None if is_strip else images.defer(run, _resized(node, size, method, box), info)


def paste(
    run: LazyRun, _function: Any, image: Any, im: Any, box: Any = None, mask: Any = None
) -> Prepared | None:
    """Lower a paste of a colour or of an image in the same mode, which rebinds the proxy."""
    box = (0, 0) if box is None else box
    if type(image) is not images.LazyImage or mask is not None or im is image:
        return None
    if type(box) is not tuple or not are(box, len(box), INTEGERS) or len(box) not in (2, 4):
        return None
    if max(map(abs, box)) >= pixels.LONGEST_SIDE or node_of(image) is None:
        return None
    size = (box[2] - box[0], box[3] - box[1]) if len(box) == 4 else None
    if size and is_size(*size) and colour_of(im, image.mode):
        above = primitives.stored(Image.new(image.mode, size, im))
    elif images.mode_of(im) != image.mode or (found := images.node_or_copy_of(run, im)) is None:
        return None
    elif size in (None, found[0].spec.shape):
        above = found[0]
    else:
        return None
    if not is_image(image):  # the other argument was a container that held it
        return None
    image.node = primitives.joined(image.node, above, primitives.Pasted(int(box[0]), int(box[1])))
    return given(None)


def close(_run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    if not is_pending(image, Opened):
        return None
    image.value = image.unloaded()
    return image.value.close  # type: ignore[no-any-return]


def getexif(_run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    is_jpeg = is_pending(image, Opened) and image.format == "JPEG"
    return image.exif_holder().getexif if is_jpeg else None


def png_exif(_run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    """Lower a PNG's `getexif`, which loads the file in search of chunks that a node's has not."""
    if not is_pending(image, Opened) or image.load() is None:
        return None
    return functools.partial(Image.Image.getexif, image.unloaded())


def getbands(_run: LazyRun, _function: Any, image: Any) -> Prepared | None:
    return given(tuple(image.mode)) if is_image(image) else None
