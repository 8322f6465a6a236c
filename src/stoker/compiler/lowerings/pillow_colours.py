"""Lowerings of Pillow's tables, enhancers and blends. Any process."""

import functools
import types
from typing import Any

import numpy as np
from PIL import Image, ImageEnhance, ImageFilter

from stoker.compiler.graph import colours
from stoker.compiler.graph.colours import Blended, Mapped
from stoker.compiler.graph.images import Turned, joined, step
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.lowerings import images
from stoker.compiler.lowerings.images import defer_step, is_checked, is_image, node_of
from stoker.compiler.lowerings.pillow import are, is_factor
from stoker.compiler.lowerings.pillow_filters import filter_of

_TRIAL_FACTORS = 0.3, 0.9, 1.1, 1.7
_BRIGHTNESS, _CONTRAST = ImageEnhance.Brightness, ImageEnhance.Contrast
_COLOR = ImageEnhance.Color


def point(run: LazyRun, function: Any, image: Any, lut: Any, mode: Any = None) -> Prepared | None:
    if not is_image(image) or mode is not None:
        return None
    if type(lut) is types.FunctionType and node_of(image) is not None:
        site, bands = run.site, len(image.mode)
        return lambda: run.call(site, function, image, [lut(x) for x in range(256)] * bands)()
    if not are(lut, 256 * len(image.mode), {int}) or min(lut) < 0 or max(lut) > 255:
        return None
    return defer_step(image, Mapped(bytes(lut) * (3 // len(image.mode))))


@functools.lru_cache(1024, typed=True)
def _table_of(function: Any, /, *arguments: Any, **keywords: Any) -> Mapped | None:
    try:
        ramp = Image.frombytes("L", (256, 1), bytes(range(256)))
        return Mapped(function(ramp, *arguments, **keywords).tobytes() * 3)
    except Exception:
        return None  # and the real image meets the same error


def _eagerly(function: Any, /, *arguments: Any, **keywords: Any) -> Prepared:
    """Prepare a call that is not to be followed, since its loops over levels would be slow."""
    named = {name: materialise(value) for name, value in keywords.items()}
    return functools.partial(function, *map(materialise, arguments), **named)


def by_table(_run: LazyRun, function: Any, image: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Lower a function that maps all channels by one table, which it shows on a ramp."""
    is_usual = is_image(image) and {*map(type, (*arguments, *keywords.values()))} <= {int, float}
    primitive = _table_of(function, *arguments, **keywords) if is_usual else None
    prepared = primitive and defer_step(image, primitive)
    return prepared or _eagerly(function, image, *arguments, **keywords)


def _by_histogram(run: LazyRun, image: Any, primitive: Any) -> Prepared | None:
    def trials(noise: Node) -> list[Node]:
        darker = Mapped(bytes(9 + level * level // 400 for level in range(256)) * 3)
        return [step(step(noise, darker), primitive)]

    is_right = is_image(image) and is_checked(run, type(primitive).__name__, trials)
    return defer_step(image, primitive) if is_right else None


def equalize(run: LazyRun, function: Any, image: Any) -> Prepared:
    return _by_histogram(run, image, colours.Equalized()) or _eagerly(function, image)


def autocontrast(run: LazyRun, function: Any, image: Any, cutoff: Any = 0) -> Prepared:
    is_usual = type(cutoff) in (int, float) and 0 <= cutoff < 50
    prepared = _by_histogram(run, image, colours.Stretched(cutoff)) if is_usual else None
    return prepared or _eagerly(function, image, cutoff)


def _can_blend(run: LazyRun) -> bool:
    def trials(noise: Node) -> list[Node]:
        other = step(noise, Turned(Image.Transpose.ROTATE_180))
        return [joined(noise, other, Blended(x)) for x in _TRIAL_FACTORS]

    return is_checked(run, "blending", trials)


def blend(run: LazyRun, _function: Any, im1: Any, im2: Any, alpha: Any) -> Prepared | None:
    alpha = float(alpha) if type(alpha) is np.float32 else alpha
    if not (is_image(im1) and is_image(im2) and is_factor(alpha)):
        return None
    if (im1.mode, im1.size) != (im2.mode, im2.size) or not _can_blend(run):
        return None
    if (first := node_of(im1)) is None or (second := node_of(im2)) is None:
        return None
    return images.defer(run, joined(first, second, Blended(float(alpha))), im1.info)


def enhanced(run: LazyRun, kind: type, image: Any, factor: Any, info: Any) -> Prepared | None:
    """Lower the work of an enhancer that was made when the image had that `info`."""
    if not is_factor(factor) or not _can_blend(run):
        return None
    factor = float(factor)
    if kind is _BRIGHTNESS:
        return defer_step(image, Mapped(colours.blend_table(0, factor).tobytes()), info={})
    if kind is _CONTRAST or kind is _COLOR:
        change = colours.Contrasted if kind is _CONTRAST else colours.Saturated
        if not is_checked(
            run, kind.__name__, lambda x: [step(x, change(y)) for y in _TRIAL_FACTORS]
        ):
            return None
        return defer_step(image, change(factor), info={} if kind is _CONTRAST else info)
    if (smooth := filter_of(run, ImageFilter.SMOOTH)) is None or (node := node_of(image)) is None:
        return None
    return images.defer(run, joined(step(node, smooth), node, Blended(factor)), info)


class Enhancer(Proxy):
    """An enhancer, which derives what it blends with from the image as that is at its creation."""

    def __init__(self, kind: type, image: Any, node: Node) -> None:
        self.kind, self.image, self.node, self.info = kind, image, node, dict(image.info)

    def compute(self) -> Any:
        if node_of(self.image) is self.node:
            return self.kind(materialise(self.image))
        enhancer = self.kind(materialise(images.LazyImage(self.image.run, self.node, self.info)))
        if enhancer.degenerate is enhancer.image:
            enhancer.degenerate = materialise(self.image)
        enhancer.image = materialise(self.image)
        return enhancer


def make_enhancer(_run: LazyRun, kind: type, image: Any) -> Prepared | None:
    return None if (node := node_of(image)) is None else given(Enhancer(kind, image, node))


def enhance(run: LazyRun, _function: Any, enhancer: Any, factor: Any) -> Prepared | None:
    if not is_pending(enhancer, Enhancer) or node_of(enhancer.image) is not enhancer.node:
        return None
    return enhanced(run, enhancer.kind, enhancer.image, factor, enhancer.info)
