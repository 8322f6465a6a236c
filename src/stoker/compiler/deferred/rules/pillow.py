"""Rules for Pillow. Each checks the arguments first, and only then loads the image. Any process."""

import functools
from typing import Any

import numpy as np
import PIL
import torch
from PIL import Image, ImageEnhance, ImageFile, ImageOps, ImageStat, JpegImagePlugin, PngImagePlugin

from stoker.compiler.deferred import arrays, checks, images, nodes, tensors
from stoker.compiler.deferred.images import is_image, node_of, put_off
from stoker.compiler.deferred.nodes import MODES, Box, Node, is_size
from stoker.compiler.deferred.opened import Opened, check_internals, open_image
from stoker.compiler.deferred.table import REFRESHERS, WATCHES, Prepared, define, given
from stoker.compiler.deferred.values import INVOLVED, Lazy, is_pending, real
from stoker.compiler.table import Watch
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


def _open(*arguments: Any, **keywords: Any) -> Prepared:
    named = {name: real(value) for name, value in keywords.items()}
    return lambda: open_image(*map(real, arguments), **named)


def _copy(image: Any) -> Prepared | None:
    return None if (node := node_of(image)) is None else put_off(node, image.info)


def _convert(image: Any, mode: Any = None) -> Prepared | None:
    if not is_image(image) or (mode is not None and (type(mode) is not str or mode not in MODES)):
        return None
    if mode in (None, image.mode):
        return _copy(image)
    if not checks.passes("converting", lambda x: [nodes.Converted(nodes.Converted(x, "L"), "RGB")]):
        return None
    return (
        None
        if (node := node_of(image)) is None
        else put_off(nodes.Converted(node, mode), image.info)
    )


def _is_allowed(width: int, height: int) -> bool:
    limit = Image.MAX_IMAGE_PIXELS
    return is_size(width, height) and (limit is None or width * height <= limit)


def _crop(image: Any, box: Any = None) -> Prepared | None:
    if box is None:
        return _copy(image)
    if not _are(box, 4, _NUMBERS) or not all(abs(x) < pixels.LONGEST_SIDE for x in box):
        return None
    left, top, right, bottom = map(int, map(round, box))
    if not _is_allowed(right - left, bottom - top) or (node := node_of(image)) is None:
        return None
    return put_off(nodes.Framed(node, Box(left, top, right - left, bottom - top)), image.info)


def _expand(image: Any, border: Any = 0, fill: Any = 0) -> Prepared | None:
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
    node = node_of(image)
    return None if node is None else put_off(nodes.Framed(node, frame, fill * (3 // len(fill))), {})


def _transpose(image: Any, method: Any) -> Prepared | None:
    if type(method) not in (int, Image.Transpose) or not 0 <= method < len(Image.Transpose):
        return None
    node = node_of(image)
    return (
        None if node is None else put_off(nodes.Turned(node, Image.Transpose(method)), image.info)
    )


def _is_area(box: Any, size: nodes.Size) -> bool:
    """At least a pixel of the image, so that it is still that after its rounding to floats."""
    if not _are(box, 4, {int, float}):
        return False
    return all(0 <= box[at] <= box[at + 2] - 1 <= size[at] - 1 for at in (0, 1))


def _resize(
    image: Any, size: Any, resample: Any = None, box: Any = None, reducing_gap: Any = None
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
    if not checks.passes(name, lambda x: [nodes.Resized(x, to, method, of) for to, of in trials]):
        return None
    if (found := images.node_or_copy_of(image)) is None:
        return None
    node, info = found
    if node.size == tuple(size) and box is None:
        return put_off(node, info)
    if node.size[1] > 100 * node.size[0]:  # Pillow 12 treats such a strip otherwise
        return None
    return put_off(nodes.Resized(node, (size[0], size[1]), int(method), box and (*box,)), info)


def _point(image: Any, lut: Any, mode: Any = None) -> Prepared | None:
    if not is_image(image) or mode is not None or not _are(lut, 256 * len(image.mode), {int}):
        return None
    if min(lut) < 0 or max(lut) > 255 or (node := node_of(image)) is None:
        return None
    table = np.frombuffer(bytes(lut) * (3 // len(image.mode)), np.uint8).reshape(3, 256)
    return put_off(nodes.Mapped(node, table), image.info)


class Enhancer(Lazy):
    """It takes what it blends with from the image as it is now, and the image itself later."""

    def __init__(self, kind: type, image: Any, node: Node) -> None:
        self.kind, self.image, self.node, self.info = kind, image, node, dict(image.info)

    def make(self) -> Any:
        if self.image.is_pending:
            return self.kind(real(self.image))
        enhancer = self.kind(real(images.LazyImage(self.node, self.info)))
        if enhancer.degenerate is enhancer.image:
            enhancer.degenerate = real(self.image)
        enhancer.image = real(self.image)
        return enhancer


def _enhancer(kind: type, image: Any) -> Prepared | None:
    return None if (node := node_of(image)) is None else given(Enhancer(kind, image, node))


def _enhance(enhancer: Any, factor: Any) -> Prepared | None:
    if not is_pending(enhancer, Enhancer) or not is_factor(factor):
        return None
    if (node := node_of(enhancer.image)) is None:
        return None
    if enhancer.kind is ImageEnhance.Brightness:
        return put_off(nodes.Mapped(node, nodes.blend_table(0, factor)), {})
    is_contrast = enhancer.kind is ImageEnhance.Contrast
    step = nodes.Contrasted if is_contrast else nodes.Saturated
    name = "contrast" if is_contrast else "saturation"
    if not checks.passes(name, lambda x: [step(x, one) for one in (0.3, 0.9, 1.1, 1.7)]):
        return None
    return put_off(step(node, float(factor)), {} if is_contrast else enhancer.info)


def _close(image: Any) -> Prepared | None:
    if not is_pending(image, Opened):
        return None
    image.value = image.unloaded()
    return image.value.close  # type: ignore[no-any-return]


def _getexif(image: Any) -> Prepared | None:
    return (
        image.unloaded().getexif if is_pending(image, Opened) and image.format == "JPEG" else None
    )


def _getbands(image: Any) -> Prepared | None:
    return given(tuple(image.mode)) if is_image(image) else None


def _note_classes() -> None:
    """Pillow imports the class for a format when it meets one."""
    kinds = [Image.Image]
    for kind in kinds:
        kinds += kind.__subclasses__()
    INVOLVED.update(kinds)


check_internals()
define(Image, "open", _open, needs_image=False)
define(np, "array", arrays.from_image)
define(torch, "from_numpy", arrays.to_tensor)
define(torch.Tensor, "permute", arrays.permute)
define(torch.Tensor, "size", tensors.size)
for _names, _handler in (
    ("float half double to contiguous add sub mul div", tensors.method),
    ("add_ sub_ mul_ div_", functools.partial(tensors.method, in_place=True)),
    ("dim is_floating_point", tensors.describe),
):
    for _name in _names.split():
        define(torch.Tensor, _name, functools.partial(_handler, getattr(torch.Tensor, _name)))
define(Image.Image, "convert", _convert)
define(Image.Image, "copy", _copy)
define(Image.Image, "crop", _crop)
define(Image.Image, "resize", _resize)
define(Image.Image, "transpose", _transpose)
define(Image.Image, "point", _point)
define(Image.Image, "getexif", _getexif)
define(Image.Image, "getbands", _getbands)
define(ImageFile.ImageFile, "close", _close)
define(ImageOps, "expand", _expand)
define(ImageEnhance.Color, "enhance", _enhance)
for _name in "Brightness", "Contrast", "Color":
    define(ImageEnhance, _name, functools.partial(_enhancer, getattr(ImageEnhance, _name)))

_METHODS = "load copy _new convert crop _crop resize transpose point paste split histogram"
_METHODS += " __array_interface__ tobytes frombytes getbands __enter__ __exit__"
_LOADING = "_open load_prepare load_read load_seek load_end"
_CALLEES = {
    Image: "new blend merge frombytes fromarray _getdecoder _decompression_bomb_check",
    Image.Image: _METHODS,
    JpegImagePlugin.JpegImageFile: f"{_METHODS} {_LOADING}",
    PngImagePlugin.PngImageFile: f"{_METHODS} {_LOADING}",
    ImageStat: "Stat",
    ImageEnhance.Brightness: "__init__ enhance",
    ImageEnhance.Contrast: "__init__ enhance",
    ImageEnhance.Color: "__init__ enhance",
}
WATCHES.append(Watch((owner, x) for owner, names in _CALLEES.items() for x in names.split()))
REFRESHERS.append(_note_classes)
