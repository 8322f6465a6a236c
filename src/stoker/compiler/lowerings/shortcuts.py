"""Lowerings of torchvision's commonest functions on Pillow's images. Any process.

Following such a function to Pillow's gives the same steps, and takes several times as long. So each
takes only the usual arguments, and is dropped if it differs from the installed function.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image, ImageEnhance
from torchvision.transforms import ColorJitter, InterpolationMode
from torchvision.transforms.functional import _compute_resized_output_size, pil_modes_mapping

from stoker import torch_internals
from stoker.compiler.frontend.torchvision_internals import Callees
from stoker.compiler.graph import rendering
from stoker.compiler.graph.images import Converted, Extended, is_size, stored
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, materialise
from stoker.compiler.lowerings import images, pillow, pillow_colours, random_crops, vision
from stoker.compiler.lowerings.images import LazyImage, is_image
from stoker.compiler.registry import Op

Lowering = Callable[..., Prepared | None]
_JITTERS = "adjust_brightness", "adjust_contrast", "adjust_saturation", "adjust_hue"
_draw_jitter = ColorJitter.get_params


def _lengths(size: Any) -> list[int] | None:
    lengths = [size] if type(size) is int else size
    is_usual = pillow.are(lengths, 2, {int}) or pillow.are(lengths, 1, {int})
    return [*lengths] if is_usual and min(lengths) > 0 else None


def crop(run: LazyRun, _: Any, img: Any, /, top: Any, left: Any, height: Any, width: Any) -> Any:
    if {type(top), type(left), type(height), type(width)} != {int}:
        return None
    return pillow.crop(run, None, img, (left, top, left + width, top + height))


def center_crop(run: LazyRun, _: Any, img: Any, /, output_size: Any) -> Any:
    if not is_image(img) or (lengths := _lengths(output_size)) is None:
        return None
    height, width = lengths[0], lengths[-1]
    top, left = (img.height - height) / 2, (img.width - width) / 2
    return (
        None if min(top, left) < 0 else crop(run, None, img, round(top), round(left), height, width)
    )


def resize(
    run: LazyRun,
    _: Any,
    img: Any,
    /,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    max_size: Any = None,
    antialias: Any = True,
) -> Any:
    if not is_image(img) or type(interpolation) is not InterpolationMode or antialias is False:
        return None
    if (lengths := _lengths(size)) is None or interpolation not in pil_modes_mapping:
        return None
    is_limit = type(max_size) is int and len(lengths) == 1 and max_size > lengths[0]
    if max_size is not None and not is_limit:
        return None
    height, width = _compute_resized_output_size((img.height, img.width), lengths, max_size)
    if (width, height) == img.size:
        return given(img)
    return pillow.resize(run, None, img, (width, height), pil_modes_mapping[interpolation])


def resized_crop(
    run: LazyRun,
    _: Any,
    img: Any,
    /,
    top: Any,
    left: Any,
    height: Any,
    width: Any,
    size: Any,
    interpolation: Any = InterpolationMode.BILINEAR,
    antialias: Any = True,
) -> Any:
    cropped = crop(run, None, img, top, left, height, width)
    return cropped and resize(run, None, cropped(), size, interpolation, None, antialias)


def pad(
    _run: LazyRun, _: Any, img: Any, /, padding: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> Any:
    """Lower a padding with the image's own pixels. A constant one is followed to Pillow's."""
    sides = [padding] if type(padding) is int else padding
    if type(padding_mode) is not str or padding_mode not in ("edge", "reflect", "symmetric"):
        return None
    if not any(pillow.are(sides, count, {int}) for count in (1, 2, 4)) or min(sides) < 0:
        return None
    left, top, right, bottom = sides * (4 // len(sides))
    if not is_image(img) or img.mode != "RGB" or type(fill) not in (int, type(None)):
        return None  # a grey image would come out read-only
    size = left + img.width + right, top + img.height + bottom
    primitive = Extended((left, right), (top, bottom), padding_mode)
    return images.defer_step(img, primitive, size, info={}) if is_size(*size) else None


def _flip(method: Image.Transpose) -> Lowering:
    return lambda run, _, img, /: pillow.transpose(run, None, img, method)


def _enhance(kind: type, keyword: str) -> Lowering:
    def lower(run: LazyRun, _: Any, img: Any, /, *factors: Any, **named: Any) -> Prepared | None:
        if not is_image(img) or len(factors) + len(named) != 1 or named.keys() - {keyword}:
            return None
        factor = factors[0] if factors else named[keyword]
        return pillow_colours.enhanced(run, kind, img, factor, img.info)

    return lower


def grayscale(run: LazyRun, _: Any, img: Any, /, num_output_channels: Any = 1) -> Any:
    if type(num_output_channels) is not int or num_output_channels not in (1, 3):
        return None
    if (grey := pillow.convert(run, None, img, "L")) is None or num_output_channels == 1:
        return grey
    return images.defer_step(grey(), Converted(), mode="RGB", info={})


_BICUBIC = InterpolationMode.BICUBIC
SHORTCUTS: dict[str, tuple[Lowering, tuple[Any, ...]]] = {
    "crop": (crop, (1, 2, 30, 50)),
    "center_crop": (center_crop, ([33, 27],)),
    "resize": (resize, ([23],)),
    "resized_crop": (resized_crop, (1, 2, 30, 20, [17, 25], _BICUBIC)),
    "pad": (pad, ([1, 2, 3, 4], 0, "reflect")),
    "hflip": (_flip(Image.Transpose.FLIP_LEFT_RIGHT), ()),
    "vflip": (_flip(Image.Transpose.FLIP_TOP_BOTTOM), ()),
    "adjust_brightness": (_enhance(ImageEnhance.Brightness, "brightness_factor"), (1.3,)),
    "adjust_contrast": (_enhance(ImageEnhance.Contrast, "contrast_factor"), (1.3,)),
    "adjust_saturation": (_enhance(ImageEnhance.Color, "saturation_factor"), (1.3,)),
    "adjust_sharpness": (_enhance(ImageEnhance.Sharpness, "sharpness_factor"), (1.3,)),
    "adjust_hue": (vision.hue, (0.2,)),
    "adjust_gamma": (pillow_colours.by_table, (0.7,)),
    "rgb_to_grayscale": (grayscale, (3,)),
}
"""The lowering for each function of the first version, with arguments to try after an image."""


def _agrees(run: LazyRun, function: Any, lower: Lowering, arguments: tuple[Any, ...]) -> bool:
    image = rendering.noise().copy()
    image.info["note"] = 1
    try:
        expected = function(image, *arguments)
    except Exception:
        return False
    prepared = lower(run, function, LazyImage(run, stored(image), dict(image.info)), *arguments)
    if prepared is None or (got := prepared()).info != expected.info:
        return False
    pixels = got.node.by_library()
    return (pixels.size, pixels.tobytes()) == (expected.size, expected.tobytes())


def checked_at_first_use(op: Op, lower: Lowering, arguments: tuple[Any, ...]) -> Lowering:
    """Return a lowering that replaces itself by `lower`, if that agrees with the function."""

    def check(run: LazyRun, function: Any, /, *given: Any, **named: Any) -> Prepared | None:
        if not (given and is_image(given[0])):
            return None
        run.count_one_off()
        op.lower = lower if _agrees(run, function, lower, arguments) else None
        return run.call(run.site, function, *given, **named)

    return check


class Shortcuts(Callees):
    """Gives entries their lowerings only while all that their functions call is unpatched.

    Without those, the functions are followed, so this guard itself always holds.
    """

    def __init__(self, lowerings: dict[Op, Lowering]) -> None:
        super().__init__(*(op.function for op in lowerings))
        self._lowerings, self._are_on = lowerings, False

    def holds(self) -> bool:
        if (are_on := super().holds()) != self._are_on:
            self._are_on = are_on
            for op, lower in self._lowerings.items():
                op.lower = lower if are_on else None
        return True


class Outline(Image.Image):
    """Shows an image's size and mode, and gets anything else from the materialised image."""

    size: Any = None
    mode: Any = None

    def __init__(self, image: Any) -> None:
        self.size, self.mode, self.proxy = image.size, image.mode, image

    def __getattr__(self, name: str) -> Any:
        return getattr(materialise(self.proxy), name)


def outline_of(value: Any) -> Any:
    """Return an argument for a function of torchvision that draws parameters for a size."""
    return Outline(value) if is_image(value) else materialise(value)


def by_size(_run: LazyRun, function: Any, img: Any, /, *arguments: Any) -> Prepared | None:
    return functools.partial(function, *map(outline_of, (img, *arguments)))


def crop_box(_run: LazyRun, function: Any, img: Any, scale: Any, ratio: Any) -> Prepared | None:
    if not (is_image(img) and random_crops.is_range(scale) and random_crops.is_range(ratio)):
        return None
    if torch_internals.has_modes():
        return None
    logs = random_crops.logarithms(torch.get_default_dtype(), *ratio)
    box = random_crops.draw(
        function, lambda: function(Outline(img), scale, ratio), img.size, scale, ratio, logs
    )
    return given(box)


def jitter(run: LazyRun, function: Any, transform: Any, img: Any) -> Prepared | None:
    """Lower `ColorJitter.forward`, which spends most of its time on its tensor of four indices."""
    if not is_image(img) or transform.get_params is not _draw_jitter:
        return None

    site, functional = run.site, function.__globals__["F"]

    def adjusted() -> Any:
        ranges = transform.brightness, transform.contrast, transform.saturation, transform.hue
        (order, *factors), result = _draw_jitter(*ranges), img
        for at in order.tolist():
            if factors[at] is not None:
                result = run.call(site, getattr(functional, _JITTERS[at]), result, factors[at])()
        return result

    return adjusted
