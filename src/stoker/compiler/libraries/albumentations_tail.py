"""Deferring the `Normalize` and `ToTensorV2` that end a `Compose` of albumentations. Any process.

The image's part of those steps becomes a table. The steps still run for the other targets, as
copies that pass the bytes on. From there the library reads only the image's height and width.
"""

import functools
import sys
import types
from typing import Any

import albucore
import albumentations
import cv2
import numpy as np
from albumentations import BasicTransform, Compose, Normalize

from stoker.compiler.lazy import scope
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import hold
from stoker.compiler.lowerings import mapping
from stoker.compiler.lowerings.miniatures import MAX_CHANNELS
from stoker.compiler.registry import Guard
from stoker.introspect.libraries import is_library

_TO_TENSOR: Any = getattr(albumentations, "ToTensorV2", None)
_METHODS = ["__call__", "should_apply", "get_params", "update_transform_params"]
_METHODS += ["get_params_dependent_on_data", "apply_with_params"]
_AFTER_A_STEP = "_track_transform_params", "check_data_post_transform", "postprocess"
_GUARD = Guard(
    [
        *((kind, name) for kind in (Normalize, _TO_TENSOR or BasicTransform) for name in _METHODS),
        *((Compose, name) for name in _AFTER_A_STEP),
        *((albucore.functions, name) for name in ("normalize", "normalize_lut")),
        *((cv2, name) for name in ("LUT", "merge")),
    ]
)
_NAMES = vars(sys.modules[Normalize.__module__])


def _is_plain(step: Any) -> bool:
    """Return whether a transform is always applied, by the library's own method."""
    if step.p < 1 or step.replay_mode or step.deterministic:
        return False
    method = step._key2func.get("image")
    is_own = type(method) is types.MethodType and is_library(method.__func__)
    is_own = is_own and method.__self__ is step and method.__name__ == "apply"
    return is_own and not any(map(callable, vars(step).values()))


def length_of(transforms: Any) -> int:
    """Return how many of the last transforms are of the classes that may be deferred."""
    kinds = [type(step) for step in transforms[-2:]]
    return 2 if kinds == [Normalize, _TO_TENSOR] else int(kinds[-1:] == [Normalize])


def _may_defer(steps: list[Any], image: Any) -> bool:
    if type(image) is not np.ndarray or not scope.is_bytes(image):
        return False
    if image.ndim != 3 or image.shape[2] > MAX_CHANNELS or steps[0].normalization != "standard":
        return False
    is_unpatched = _GUARD.holds() and _NAMES["normalize"] is albucore.functions.normalize
    return is_unpatched and mapping.may_defer() and all(map(_is_plain, steps))


class Tail:
    """Stands for the last steps in one call of a pipeline."""

    def __init__(self, run: LazyRun, transforms: list[Any], data: dict[str, Any]) -> None:
        self._run, self._site = run, run.site
        self._image: Any = None
        is_recorded = "applied_transforms" in data  # the library then looks at each step
        start = len(transforms) - (0 if is_recorded else length_of(transforms))
        self._steps = transforms[start:]
        stand_ins = [functools.partial(self._call, step) for step in self._steps]
        self.transforms = [*transforms[:start], *stand_ins]

    def normalised(self, image: Any) -> Any:
        for step in self._steps:
            image = step.apply_with_params({}, image=image)["image"]
        return image

    def _call(self, step: Any, /, **data: Any) -> Any:
        if step is self._steps[0] and _may_defer(self._steps, image := data.get("image")):
            self._run.site = self._site
            key = len(self._steps), mapping.key_of((step.mean_np, step.denominator))
            both = mapping.KeyedStep(self.normalised, key)
            prepared = mapping.begin(self._run, Tail.normalised, image, both, passes=4)
            self._image = prepared and prepared()
        if self._image is None:
            return step(**data)
        copy = object.__new__(type(step))
        targets = {name: apply for name, apply in step._key2func.items() if name != "image"}
        vars(copy).update(vars(step), _key2func=targets)
        try:
            return copy(**data)
        finally:
            step.params = copy.params

    def finished(self, result: dict[str, Any]) -> Any:
        """Return the pipeline's result, with the proxy in place of the bytes."""
        return result if self._image is None else hold(result | {"image": self._image})
