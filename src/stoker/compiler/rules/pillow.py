"""Rules for small grey and RGB images that are in memory. Any process."""

import operator
from typing import Any

import numpy as np
from PIL import Image

from stoker.compiler import kernels
from stoker.compiler.columns import Column
from stoker.compiler.forms import KINDS, Form, Kind, make_form
from stoker.compiler.objects import PROPERTIES
from stoker.compiler.run import Run
from stoker.compiler.steps import describe, step
from stoker.compiler.table import Rule, Watch, define

_BANDS = {"L": (), "RGB": (3,)}


def _form_of(image: Image.Image) -> Form | None:
    if image.mode not in _BANDS or image.info or image.palette is not None:
        return None
    return make_form(
        Image.Image, np.dtype(np.uint8), (image.height, image.width, *_BANDS[image.mode])
    )


def from_array(
    run: Run, form: Form, pixels: Any = None, /, *mode: Any, **named: Any
) -> kernels.Values:
    if type(pixels) is not Column or pixels.form is None or pixels.form.dtype != np.uint8:
        return None
    return kernels.cast(run, form, pixels, *mode, **named)


def _convert(run: Run, form: Form, image: Column, *mode: Any, **named: Any) -> kernels.Values:
    if image.form is None or (*mode, *named.values()) not in (("RGB",), ("L",)):
        return None
    if image.form.shape == form.shape:
        return image.array()
    return np.repeat(image.array()[..., None], 3, 3) if len(form.shape) == 3 else None


KINDS[Image.Image] = Kind(_form_of, np.asarray, Image.fromarray)
define(Image, "fromarray", step, kernel=from_array, watch=Watch([(Image, "frombuffer")]))
define(Image.Image, "convert", step, kernel=_convert, is_fresh=True)
define(Image.Image, "copy", step, kernel=kernels.cast, is_fresh=True)
define(Image.Image, "resize crop transpose rotate", step, mode="loop", is_fresh=True)
for _name in "mode", "width", "height":
    _rule = Rule(f".{_name}", operator.attrgetter(_name), describe)
    PROPERTIES[_name] = lambda run, owner, rule=_rule: describe(run, rule, owner)  # type: ignore[misc]
