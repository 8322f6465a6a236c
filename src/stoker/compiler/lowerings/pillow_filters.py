"""Lowerings of Pillow's warps and filters. Any process.

A compiler may fuse their products and sums in several ways, which no trial can tell apart. So a
Pillow that fuses is left to do whatever it computes in floating point.
"""

import math
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from stoker.compiler.graph.colours import pillow_fuses
from stoker.compiler.graph.filters import Blurred, Convolved, Warped, corners
from stoker.compiler.graph.images import Box, is_size, step
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, materialise
from stoker.compiler.lowerings import pillow
from stoker.compiler.lowerings.images import defer_on_copy, is_checked, is_image, mode_of
from stoker.compiler.lowerings.pillow import NUMBERS, are, colour_of, is_factor
from stoker.kernels import pixels

_AFFINE, _PERSPECTIVE = int(Image.Transform.AFFINE), int(Image.Transform.PERSPECTIVE)
_MAX_PLACE = 30_000
"""Pillow's nearest pixels are in fixed point only while places stay under 2^15."""
_MIN_DEPTH = 0.01
_MAX_COPIED = 8
"""How many pixels of a real image are worth copying for each that a warp makes."""
_FLOATS = {int, float, np.float64}
_PLAIN = {*NUMBERS, bool, type(None), Image.Resampling}
_TRIAL_MATRICES = (0.9, 0.4, -7, -0.4, 0.9, 9), (1, 0.3, 0, 0, 1, 0), (1, 0, 0, 0, 1, 2.5)
_BUILT_IN = ImageFilter.BuiltinFilter.filter


def _is_tame(matrix: tuple[float, ...], size: tuple[int, int]) -> bool:
    """Return whether all of the output comes from nearby places, on one side of the horizon."""
    return all(abs(x) < _MAX_PLACE for x in matrix) and all(
        depth > _MIN_DEPTH and abs(x) < _MAX_PLACE and abs(y) < _MAX_PLACE
        for x, y, depth in corners(matrix, Box(0, 0, *size))
    )


def _is_summed(matrix: tuple[float, ...]) -> bool:
    """Return whether Pillow finds the nearest pixels by running sums, which would round."""
    return matrix[1] == matrix[3] == 0 and not all((x * 2**15).is_integer() for x in matrix)


def _warps(noise: Node, kind: int, method: int) -> list[Node]:
    depth = (0.002, 0.004) if kind == _PERSPECTIVE else (0, 0)
    return [step(noise, Warped(kind, method, (*x, *depth), (1, 2, 3))) for x in _TRIAL_MATRICES]


def transform(
    run: LazyRun,
    _function: Any,
    image: Any,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = 0,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Prepared | None:
    if type(method) not in (int, Image.Transform) or method not in (_AFFINE, _PERSPECTIVE):
        return None
    if type(resample) not in (int, Image.Resampling) or resample not in (0, 2, 3):
        return None
    if type(size) is not tuple or not are(size, 2, {int}) or not is_size(*size):
        return None
    if not are(data, 6 if method == _AFFINE else 8, NUMBERS) or not all(map(is_factor, data)):
        return None
    kind, resample, matrix = int(method), int(resample), (*map(float, data), 0.0, 0.0)[:8]
    if kind == _AFFINE and resample == Image.Resampling.NEAREST:
        if not is_image(image) or _is_summed(matrix):  # Pillow is quick at it
            return None
    elif pillow_fuses():
        return None
    mode = mode_of(image)
    colour = mode and colour_of(0 if fillcolor is None else fillcolor, mode)
    if not colour or not _is_tame(matrix, size):
        return None
    if not is_image(image) and math.prod(materialise(image).size) > _MAX_COPIED * math.prod(size):
        return None
    if not is_checked(run, f"warp {kind} {resample}", lambda x: _warps(x, kind, resample)):
        return None
    return defer_on_copy(run, image, Warped(kind, resample, matrix, colour), size)


class _Rotation:
    """Stands for an image in Pillow's own `rotate`, which then calls the lowering that it needs."""

    def __init__(self, run: LazyRun, image: Any) -> None:
        self.size = self.width, self.height = image.size
        self._start = run, None, image

    def copy(self) -> Any:
        return lambda: pillow.copy(*self._start)

    def transpose(self, method: Any) -> Any:
        return lambda: pillow.transpose(*self._start, method)

    def transform(self, *arguments: Any, **keywords: Any) -> Any:
        return lambda: transform(*self._start, *arguments, **keywords)


def _is_plain(value: Any) -> bool:
    """Return whether computing with the value can neither warn nor run the user's code."""
    if type(value) in (tuple, list):
        return all(map(is_factor, value))
    return is_factor(value) if type(value) in NUMBERS else type(value) in _PLAIN


def rotate(run: LazyRun, function: Any, image: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if not all(map(_is_plain, (*arguments, *keywords.values()))) or not mode_of(image):
        return None
    rotation = _Rotation(run, image if is_image(image) else materialise(image))
    try:
        lower = function(rotation, *arguments, **keywords)
    except Exception:
        return None  # and the real image meets the same error
    return lower()


def _blur_of(blur: Any) -> Blurred | None:
    radii, is_gaussian = vars(blur).get("radius"), type(blur) is ImageFilter.GaussianBlur
    radii = (radii, radii) if type(radii) in _FLOATS else radii
    if len(vars(blur)) != 1 or not are(radii, 2, _FLOATS) or (is_gaussian and pillow_fuses()):
        return None
    is_small = all(0 <= x <= pixels.native.MAX_BLUR for x in radii)
    return Blurred(is_gaussian, (float(radii[0]), float(radii[1]))) if is_small else None


def _convolution_of(kernel: Any) -> Convolved | None:
    if getattr(kernel.filter, "__func__", None) is not _BUILT_IN or pillow_fuses():
        return None
    match getattr(kernel, "filterargs", None):
        case tuple([size, divisor, offset, weights]) if are(size, 2, {int}):
            if tuple(size) not in ((3, 3), (5, 5)) or not are(weights, size[0] ** 2, NUMBERS):
                return None
            if all(map(is_factor, (divisor, offset, *weights))) and abs(divisor) > 1e-5:
                return Convolved(size[0], float(divisor), float(offset), (*map(float, weights),))
    return None


def _filters(noise: Node, like: Blurred | Convolved) -> list[Node]:
    if isinstance(like, Blurred):
        return [step(noise, Blurred(like.is_gaussian, x)) for x in ((0.7, 1.9), (4.2, 0.1))]
    return [step(noise, Convolved(x, 13, 9, (*range(-3, x * x - 3),))) for x in (3, 5)]


def filter_of(run: LazyRun, given: Any) -> Blurred | Convolved | None:
    """Return the checked primitive for one of Pillow's own filters, or for its class."""
    kind = given if isinstance(given, type) else type(given)
    if vars(ImageFilter).get(kind.__name__) is not kind:
        return None
    primitive: Blurred | Convolved | None = None
    if type(given) in (ImageFilter.GaussianBlur, ImageFilter.BoxBlur):
        primitive = _blur_of(given)
    elif issubclass(kind, ImageFilter.BuiltinFilter) and given is not ImageFilter.Kernel:
        primitive = _convolution_of(given() if given is kind else given)
    if primitive and is_checked(
        run, f"the filter {kind.__name__}", lambda x: _filters(x, primitive)
    ):
        return primitive
    return None


def filter_(run: LazyRun, _function: Any, image: Any, filter: Any) -> Prepared | None:
    primitive = filter_of(run, filter)
    return None if primitive is None else defer_on_copy(run, image, primitive)
