"""The entries for torchvision's functions. Its transforms are followed to these. Any process."""

from collections.abc import Iterable
from typing import Any

import torchvision
from torchvision import transforms
from torchvision.transforms import _functional_pil, functional

from stoker.compiler.batch import vision
from stoker.compiler.batch.steps import describe
from stoker.compiler.frontend.torchvision_internals import Callees
from stoker.compiler.lazy.scope import ROUTES
from stoker.compiler.lowerings import erasing, mapping, shortcuts, tensors
from stoker.compiler.lowerings import vision as lowering
from stoker.compiler.registry import (
    DRAWS,
    EXTERNAL,
    LOWERING_GUARDS,
    OPS,
    TRANSFORMS,
    UNLOOPED,
    Guard,
    Only,
    Op,
    Returns,
    add_lowering,
    define,
    define_methods,
)
from stoker.introspect.libraries import is_unpatched

_LOOPED = "resize resized_crop rotate affine rgb_to_grayscale invert posterize solarize"
_LOOPED += " gaussian_blur adjust_brightness adjust_contrast adjust_saturation adjust_hue"
_LOOPED_EXAMPLES = "image, [3, 3]; image, 0.25; image, 4; image; image, 0, 0, 3, 3, [2, 2]"
_LOOPED_EXAMPLES += "; image, 9.0, [0, 0], 1.0, [0.0, 0.0]"
_NORMALIZE: dict[str, Any] = {"batched": vision.without_inplace, "kernel": vision.normalize}
_NORMALIZE |= {"is_fresh": True, "requires": (Only("inplace", 3),)}

_STEPS = {
    "pad": "pad Pad RandomCrop",
    "crop": "crop center_crop resized_crop CenterCrop RandomCrop RandomResizedCrop",
    "resize": "resize resized_crop Resize RandomResizedCrop",
    "flip": "hflip vflip horizontal_flip vertical_flip RandomHorizontalFlip RandomVerticalFlip",
    **{x: f"adjust_{x} ColorJitter" for x in ("brightness", "contrast", "saturation", "hue")},
    "to tensor": "to_tensor pil_to_tensor to_image ToTensor PILToTensor ToImage",
    "normalise": "normalize Normalize",
}
"""The functions and transforms, of either version, that perform each image step."""
_TRANSFORMS = """Compose Lambda RandomApply RandomChoice RandomOrder ToTensor PILToTensor ToPILImage
    ConvertImageDtype Normalize Resize CenterCrop Pad RandomCrop RandomResizedCrop FiveCrop TenCrop
    RandomHorizontalFlip RandomVerticalFlip ColorJitter RandomRotation RandomAffine Grayscale
    RandomGrayscale RandomPerspective RandomErasing GaussianBlur RandomInvert RandomPosterize
    RandomSolarize RandomAdjustSharpness RandomAutocontrast RandomEqualize ElasticTransform
    AutoAugment RandAugment TrivialAugmentWide AugMix"""


def _steps_of(name: str) -> tuple[str, ...]:
    return tuple(step for step, names in _STEPS.items() if name in names.split())


def define_transforms(module: Any, more: str = "") -> None:
    """Add entries for the transforms, none of which keeps anything from one call to the next."""
    for name in f"{_TRANSFORMS} {more}".split():
        kind, requires = getattr(module, name, None), (Only("inplace", None),)
        details: dict[str, Any] = {"steps": _steps_of(name), "requires": requires}
        define_methods([kind], "__call__ forward", TRANSFORMS, **details)
        if id(getattr(kind, "get_params", None)) not in OPS:  # the versions share these
            define(kind, "get_params", DRAWS)


def define_guarded(module: Any, names: str, examples: str = "image", **details: Any) -> None:
    """Add entries that hold only while the functions that they call are torchvision's own."""
    for op in define(module, names, examples=examples, **details):
        op.guard, op.steps = Callees(op.function), _steps_of(op.name.rpartition(".")[2])
        op.name, op.package = op.name.replace("torchvision.transforms.", ""), "torchvision"
        if op.lower is not None:
            LOWERING_GUARDS.append(Callees(op.function))


def add_shortcuts(rows: Iterable[tuple[Any, ...]]) -> None:
    """Lower functions that could be followed. A row has one, its lowering, and perhaps a trial."""
    lowerings = {}
    for function, lower, *trial in rows:
        if is_unpatched(function):
            op = OPS.setdefault(id(function), Op(f"_{function.__name__}", function, None))
            lowerings[op] = shortcuts.checked_at_first_use(op, lower, *trial) if trial else lower
    LOWERING_GUARDS.append(shortcuts.Shortcuts(lowerings))


def define_functions(module: Any, hflip: str, vflip: str, normalize: Any = None) -> None:
    """Add entries for the functions that both versions have."""
    define_guarded(module, "normalize", "x[None], [0.5], [2.0]", **_NORMALIZE, lower=normalize)
    define_guarded(module, "pad", "image, i", kernel=vision.pad)
    define_guarded(module, "crop", "image, 1, 1, i, i", kernel=vision.crop)
    define_guarded(module, "center_crop", "image, i", kernel=vision.center_crop)
    define_guarded(module, hflip, kernel=vision.hflip)
    define_guarded(module, vflip, kernel=vision.vflip)
    define_guarded(module, _LOOPED, _LOOPED_EXAMPLES)


define_functions(functional, "hflip", "vflip", lowering.normalize)
_ARRAY = "x.byte().numpy(), 'L'"
define_guarded(torchvision.utils, "_Image_fromarray", _ARRAY, kernel=vision.from_array)
define_guarded(functional, "to_tensor", kernel=vision.to_tensor, lower=lowering.to_tensor)
define_guarded(functional, "pil_to_tensor", kernel=vision.channels_first, lower=tensors.from_image)
_CONVERTING: dict[str, Any] = {"kernel": vision.convert_dtype, "lower": tensors.pointwise}
define_guarded(functional, "convert_image_dtype", "x", **_CONVERTING)
define_guarded(functional, "get_dimensions", batched=describe, lower=lowering.dimensions)
define_guarded(functional, "get_image_size get_image_num_channels", batched=describe)
_ERASING = torchvision.transforms.RandomErasing
_CALLEES = Callees(_ERASING.forward, _ERASING.get_params)
define(_ERASING, "forward", None, batched=vision.erase, guard=_CALLEES)
define_guarded(functional, "to_pil_image", "x.byte()")
define_guarded(_functional_pil, "adjust_hue", "", effect=None, lower=lowering.hue)
define(_functional_pil, "_is_pil_image", None, lower=lowering.is_pil_image)
_UNLOOPED = "adjust_gamma adjust_sharpness autocontrast equalize"
define(functional, _UNLOOPED, UNLOOPED, examples="image; image, i")
define(torchvision, "get_image_backend", EXTERNAL)
define(torchvision.datasets.folder, "accimage_loader", EXTERNAL, returns=Returns.NEW)
define_transforms(transforms)

ROUTES["torch.nn.modules.container"] = ("Sequential.forward",)
ROUTES["torchvision.transforms.transforms"] = "Compose.", "ToTensor.", "ConvertImageDtype."
add_lowering(functional, "to_tensor", mapping.from_array, "tabulate")
add_lowering(functional, "convert_image_dtype normalize", mapping.convert, "tabulate")

LOWERING_GUARDS.append(Guard([(transforms.ColorJitter, "get_params")]))
add_shortcuts(
    [
        *((getattr(functional, name), *row) for name, row in shortcuts.SHORTCUTS.items()),
        (functional.get_image_size, lowering.image_size),
        (functional.get_image_num_channels, lowering.channels),
        (_functional_pil.get_image_num_channels, lowering.channels),
        (functional.erase, erasing.erase),
        (transforms.RandomResizedCrop.get_params, shortcuts.crop_box),
        (transforms.ColorJitter.forward, shortcuts.jitter),
        (transforms.RandomCrop.get_params, shortcuts.by_size),
    ]
)
