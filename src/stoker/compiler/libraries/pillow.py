"""The entries for Pillow, with the kernels for small grey and RGB images. Any process."""

import functools
import operator
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageEnhance, ImageFile, ImageFilter, ImageOps, ImageStat
from PIL.JpegImagePlugin import JpegImageFile
from PIL.PngImagePlugin import PngImageFile

from stoker.compiler.batch import kernels, vision
from stoker.compiler.batch.columns import ARRAY_TYPES, ArraySpec, ArrayType, make_spec
from stoker.compiler.batch.objects import PROPERTIES
from stoker.compiler.batch.steps import describe
from stoker.compiler.lazy.operators import OPERATORS
from stoker.compiler.lazy.values import INVOLVED
from stoker.compiler.lowerings import (
    arrays,
    erasing,
    opened,
    pillow_colours,
    pillow_filters,
    stacks,
    tensors,
    traced_images,
)
from stoker.compiler.lowerings import pillow as lowering
from stoker.compiler.registry import (
    CHANGES_ITS_OBJECT,
    LOWERING_GUARDS,
    UNLOOPED,
    Guard,
    Only,
    Op,
    Returns,
    add_lowering,
    define,
    define_methods,
    reads_file,
)

_BANDS = {"L": (), "RGB": (3,)}


def _spec_of(image: Image.Image) -> ArraySpec | None:
    if image.mode not in _BANDS or image.info or image.palette is not None:
        return None
    shape = image.height, image.width, *_BANDS[image.mode]
    return make_spec(Image.Image, np.dtype(np.uint8), shape)


class _Callees(Guard):
    def holds(self) -> bool:
        kinds = [Image.Image]
        for kind in kinds:  # Pillow imports the class for a format when it meets one
            kinds += kind.__subclasses__()
        INVOLVED.update(kinds)
        return super().holds()


opened.check_internals()
traced_images.register()
ARRAY_TYPES[Image.Image] = ArrayType(_spec_of, np.asarray, Image.fromarray)
for _name in "mode", "width", "height":
    _op = Op(f".{_name}", operator.attrgetter(_name))
    PROPERTIES[_name] = lambda run, owner, op=_op: describe(run, op, owner)  # type: ignore[misc]


def _define_step(name: str, arguments: str, *steps: str, **details: Any) -> None:
    """Add the entry of a method that returns a new image, with the lowering of the same name."""
    details |= {"lower": getattr(lowering, name), "examples": f"image, {arguments}"}
    define(Image.Image, name, steps=steps, is_fresh=True, **details)


_OPENING: dict[str, Any] = {"lower": lowering.open_, "returns": Returns.NEW, "steps": ("open",)}
define(Image, "open", reads_file(0), examples="image_file", **_OPENING)
_BUFFERS = Guard([(Image, "frombuffer")])
define(Image, "fromarray", kernel=vision.from_array, guard=_BUFFERS, examples="x.astype('u1')")
_define_step("convert", "'L'", "convert", kernel=vision.convert_mode)
_define_step("copy", "", kernel=kernels.cast)
_define_step("crop", "(0, 1, 4, 5)", "crop")
_define_step("resize", "(3, 4)", "resize")
_define_step("transpose", "0", "flip")
define(Image.Image, "rotate", is_fresh=True, lower=pillow_filters.rotate, examples="image, 30")
_WARP = "image, (3, 4), 0, (1, 0.3, 0, 0, 1, 0)"
define(Image.Image, "transform", UNLOOPED, lower=pillow_filters.transform, examples=_WARP)
define(Image.Image, "filter", UNLOOPED, lower=pillow_filters.filter_)
define(Image.Image, "paste", CHANGES_ITS_OBJECT, lower=lowering.paste)
define(Image.Image, "getbands", lower=lowering.getbands, examples="image")
define(
    Image.Image, "point", UNLOOPED, lower=pillow_colours.point, examples="image, lambda v: v // 2"
)
define(Image.Image, "getexif", UNLOOPED, lower=lowering.getexif, examples="image")
define(PngImageFile, "getexif", CHANGES_ITS_OBJECT, lower=lowering.png_exif)
define(ImageFile.ImageFile, "close", CHANGES_ITS_OBJECT, lower=lowering.close)
define(ImageOps, "expand", UNLOOPED, steps=("pad",), lower=lowering.expand, examples="image, i")
_ENHANCERS = "Brightness Contrast Color Sharpness"
define(ImageEnhance, _ENHANCERS, UNLOOPED, lower=pillow_colours.make_enhancer, examples="image")
define(ImageEnhance.Color, "enhance", UNLOOPED, lower=pillow_colours.enhance)
_MAKING = "'L', (1, 1), b'a'; 'L', (1, 1); image, image, 0.5; 'RGB', image.split()"
define(Image, "new blend merge frombytes", UNLOOPED, returns=Returns.NEW, examples=_MAKING)
define(ImageFilter, "GaussianBlur BoxBlur MedianFilter UnsharpMask", UNLOOPED, examples="3")
_OPERATIONS = "autocontrast equalize flip grayscale invert mirror posterize solarize"
define(ImageOps, _OPERATIONS, UNLOOPED, examples="image; image, i")
define(ImageOps, "exif_transpose", UNLOOPED, requires=(Only("in_place", None),), examples="image")
define(Image.Image, "getchannel split tobytes", UNLOOPED, is_fresh=True, examples="image; image, 0")
define(Image.Image, "size width height mode", UNLOOPED, examples="image")
define_methods([Image.Image], "filter transform", UNLOOPED)
define_methods([Image.Image], "load paste thumbnail", CHANGES_ITS_OBJECT)

add_lowering(Image, "blend", pillow_colours.blend)
add_lowering(ImageOps, "invert posterize solarize", pillow_colours.by_table)
add_lowering(ImageOps, "equalize", pillow_colours.equalize)
add_lowering(ImageOps, "autocontrast", pillow_colours.autocontrast)
add_lowering(np, "array", arrays.from_image)
add_lowering(np, "asarray", arrays.from_pixels)
add_lowering(torch, "from_numpy", arrays.to_tensor)
add_lowering(torch, "stack", stacks.stack)
define(torch.utils.data, "default_collate", None, lower=stacks.default_collate)
add_lowering(torch.Tensor, "copy_", stacks.copy_)
OPERATORS["assign"].lower = stacks.assign
LOWERING_GUARDS.append(Guard([(torch.Tensor, "__getitem__"), (torch.Tensor, "__setitem__")]))
add_lowering(torch.Tensor, "permute", arrays.permute)
add_lowering(torch.Tensor, "size", tensors.size)
add_lowering(torch.Tensor, "dim is_floating_point", tensors.describe)
add_lowering(torch.Tensor, "float half double to contiguous add sub mul div", tensors.method)
add_lowering(torch.Tensor, "add_ sub_ mul_ div_", functools.partial(tensors.method, in_place=True))
define(torch.Tensor, "as_subclass", None, lower=tensors.as_plain)
OPERATORS["setitem"].lower = erasing.assign

_METHODS = "load copy _new convert crop _crop resize transpose point paste split histogram"
_METHODS += " filter _Image__transformer"
_METHODS += " __array_interface__ tobytes frombytes getbands __enter__ __exit__ rotate transform"
_LOADING = f"{_METHODS} _open load_prepare load_read load_seek load_end"
_CALLEES = {
    Image: "new blend merge frombytes fromarray _getdecoder _decompression_bomb_check",
    Image.Image: _METHODS,
    ImageStat: "Stat",
    ImageOps: "_lut",
    **dict.fromkeys([ImageFilter.GaussianBlur, ImageFilter.BoxBlur], "filter"),
    ImageFilter.BuiltinFilter: "filter",
    **dict.fromkeys([JpegImageFile, PngImageFile], _LOADING),
    **{getattr(ImageEnhance, name): "__init__ enhance" for name in _ENHANCERS.split()},
}
LOWERING_GUARDS.append(_Callees((x, name) for x in _CALLEES for name in _CALLEES[x].split()))
