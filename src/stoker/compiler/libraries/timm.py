"""The entries for timm's transforms. Any process."""

from typing import Any

from timm.data import auto_augment, random_erasing, transforms  # type: ignore[import-not-found]

from stoker.compiler.lowerings import pillow_colours
from stoker.compiler.registry import DRAWS, TRANSFORMS, Effect, add_lowering, define, define_methods

for _names, _steps in {
    "ToNumpy ResizeKeepRatio CenterCropOrPad RandomCropOrPad RandomPad TrimBorder": (),
    "ToTensor MaybeToTensor MaybePILToTensor": ("to tensor",),
    "RandomResizedCropAndInterpolation": ("crop", "resize"),
}.items():
    _kinds = [getattr(transforms, x, None) for x in _names.split()]
    define_methods(_kinds, "__call__", TRANSFORMS, steps=_steps)

_POLICIES = "AugmentOp AutoAugment RandAugment AugMixAugment"
define_methods([getattr(auto_augment, x, None) for x in _POLICIES.split()], "__call__", TRANSFORMS)
_OPERATIONS = [*auto_augment.NAME_TO_OP.values(), *auto_augment.LEVEL_TO_ARG.values()]
define(auto_augment, " ".join(getattr(x, "__name__", "") for x in _OPERATIONS), DRAWS)
define_methods([random_erasing.RandomErasing], "__call__", Effect(draws=True, writes_to=1))


def _solarize_add(run: Any, function: Any, img: Any, add: Any, thresh: Any = 128, **_: Any) -> Any:
    return pillow_colours.by_table(run, function, img, add, thresh)


add_lowering(auto_augment, "solarize_add", _solarize_add)
