"""The entries for the second version of torchvision's transforms. Any process.

Each transform's own `make_params` and `transform` are followed. The entries for `forward` stand for
the code around those, which looks for images in a sample of any structure.
"""

import typing
from collections.abc import Iterator

import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import _auto_augment, _transform, _utils, functional

from stoker.compiler.batch import vision, vision_v2
from stoker.compiler.batch.steps import describe
from stoker.compiler.frontend.torchvision_internals import Callees, v2_methods
from stoker.compiler.lazy import scope
from stoker.compiler.libraries import torchvision as v1
from stoker.compiler.lowerings import erasing, mapping, mixing, shortcuts, tensors
from stoker.compiler.lowerings import vision as lowering_v1
from stoker.compiler.lowerings import vision_v2 as lowering
from stoker.compiler.registry import LOWERING_GUARDS, OPS, UNLOOPED, Guard, Op, add_lowering, define
from stoker.introspect.libraries import is_unpatched

_CHECK, _PARAMS, _APPLY = v2_methods(v2.Transform)
_FLIPS = {"hflip": "horizontal_flip", "vflip": "vertical_flip"}
_BY_SIZE = """RandomCrop RandomAffine RandomRotation RandomPerspective ScaleJitter
    RandomZoomOut RandomIoUCrop RandomShortestSize RandomResize ColorJitter RandomGrayscale
    RandomPhotometricDistort"""
"""The transforms whose parameters depend on no pixel of an image."""

for _owner in v2.Transform, _transform._RandomApplyTransform:
    _lower = lowering.forward if lowering.is_known_forward(_owner.forward) else None
    define(_owner, "forward", None, batched=vision_v2.forward, lower=_lower)
define(v2.MixUp, "forward", None, lower=mixing.forward)  # which CutMix shares
define(v2.Transform, "_call_kernel", None, batched=vision_v2.call_kernel)
define(_utils, "_get_fill", None, batched=vision_v2.get_fill)
define(_utils, "query_size", None, batched=vision_v2.size)
define(_utils, "has_any", None, batched=vision_v2.has_any, lower=lowering.any_is)
define(_utils, "is_pure_tensor", None, batched=vision_v2.is_pure_tensor)
OPS.setdefault(id(typing.cast), Op("_cast", typing.cast, None)).lower = lowering.cast
define(functional._meta, "_get_size_image_pil", None, lower=lowering.size)

v1.define_functions(functional, *_FLIPS.values())
v1.define_guarded(functional, "get_size get_dimensions get_num_channels", batched=describe)
v1.define_guarded(functional, "to_image", kernel=vision.channels_first, lower=lowering.to_image)
v1.define_guarded(tv_tensors, "Image", "", effect=UNLOOPED, lower=lowering.to_image)
v1.define_guarded(functional, "to_dtype", "x", kernel=vision_v2.to_dtype)
define(tv_tensors, "BoundingBoxes Mask Video", UNLOOPED)
_ONLY_V2 = """Identity ToImage ToDtype ToPureTensor RGB RandomResize RandomShortestSize ScaleJitter
    RandomZoomOut RandomIoUCrop RandomPhotometricDistort ClampBoundingBoxes SanitizeBoundingBoxes"""
v1.define_transforms(v2, _ONLY_V2)

# These are lowered where they are dispatched to. A kernel that the user registers has no entry.
_kernel_of = functional._utils._get_kernel
for _dispatcher, _lower in (
    (functional.normalize, lowering_v1.normalize),
    (functional.to_dtype, tensors.pointwise),
    (functional.erase, erasing.erase),
):
    for _kind in torch.Tensor, tv_tensors.Image, tv_tensors.Video:
        if is_unpatched(_kernel := _kernel_of(_dispatcher, _kind)):
            OPS[id(_kernel)] = Op(f"v2._{_dispatcher.__name__}", _kernel, None, lower=_lower)
            OPS[id(_kernel)].tabulate = None if _lower is erasing.erase else mapping.convert
            LOWERING_GUARDS.append(Callees(_kernel, getattr(_kernel, "__wrapped__", _kernel)))
LOWERING_GUARDS.append(Callees(v2.Transform._needs_transform_list, _utils.has_any))
LOWERING_GUARDS.append(Guard([(_transform, "tree_flatten"), (_transform, "tree_unflatten")]))
LOWERING_GUARDS.append(Guard((v2.Transform, x) for x in (_CHECK, _PARAMS, "_needs_transform_list")))
LOWERING_GUARDS.append(Guard([(v2.ColorJitter, _PARAMS), (v2.ColorJitter, _APPLY)]))
LOWERING_GUARDS.append(Guard([(v2.SanitizeBoundingBoxes, _APPLY)]))
LOWERING_GUARDS.append(Guard([(tv_tensors.Image, "__new__"), (tv_tensors.Image, "__init__")]))

scope.ARRAY_KINDS |= {tv_tensors.Image, tv_tensors.Video}
scope.ROUTES["torchvision.transforms.v2._container"] = ("Compose.",)
scope.ROUTES["torchvision.transforms.v2._misc"] = "ToDtype.", "ConvertImageDtype."
scope.ROUTES["torchvision.transforms.v2._transform"] = ("Transform._call_kernel",)
scope.ROUTES["torchvision.transforms.v2.functional._misc"] = "to_dtype", "convert_image_dtype"
add_lowering(torch.Tensor, "as_subclass", mapping.onward, "tabulate")
if lowering.is_known_forward(v2.Transform.forward):
    add_lowering(v2.Transform, "forward", lowering.forward_to_floats, "tabulate")


def _shortcuts() -> Iterator[tuple[typing.Any, ...]]:
    for name, (lower, trial) in shortcuts.SHORTCUTS.items():
        dispatcher = getattr(functional, _FLIPS.get(name, name))
        lower = lowering.with_any_interpolation(lower) if "resize" in name else lower
        yield _kernel_of(dispatcher, Image.Image), lower, trial
    for name in _BY_SIZE.split():
        yield getattr(getattr(v2, name), _PARAMS), lowering.by_size
    yield getattr(v2.RandomResizedCrop, _PARAMS), lowering.crop_box
    yield v2.SanitizeBoundingBoxes.forward, lowering.sanitize
    yield v2.Compose.forward, lowering.compose
    yield functional.get_size, lowering.size
    yield functional.get_dimensions, lowering_v1.dimensions
    yield v2.Transform._call_kernel, lowering.call_kernel
    yield _auto_augment._AutoAugmentBase._flatten_and_extract_image_or_video, lowering.extract_image
    yield _auto_augment._AutoAugmentBase._unflatten_and_insert_image_or_video, lowering.insert_image


v1.add_shortcuts(_shortcuts())
