"""The entry for albumentations' `Compose`, whose leading fixed transforms are cached. Any process.

The library's own `__call__` runs, on a copy of the pipeline in which one step stands for those
transforms. Until then it reads only the shapes of the images, so it gets placeholders for them.
"""

import functools
import itertools
from typing import Any

import albucore
import albumentations
import cv2
import numpy as np
from albumentations import Compose

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, is_pending, materialise
from stoker.compiler.libraries import albumentations_tail
from stoker.compiler.memo import configured, pipelines, settings
from stoker.compiler.memo.arguments import Unkeyable
from stoker.compiler.memo.object_state import Rules
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.sites import CallSite

_TRANSFORMS = """Resize LongestMaxSize SmallestMaxSize CenterCrop Crop Pad PadIfNeeded
    HorizontalFlip VerticalFlip Transpose ToGray ToRGB"""
"""`Normalize` and `ToFloat` are left out: they are as quick as loading their bigger results."""
_FIXED = {getattr(albumentations, name, None) for name in _TRANSFORMS.split()}
_HELPERS = {"BboxProcessor", "KeypointsProcessor", "BboxParams", "KeypointParams"}
_OWN_STATE = "seed", "py_random", "random_generator", "is_sequence_input", "label_manager"
_RULES = Rules(lambda x: x in _FIXED or x.__name__ in _HELPERS, ("params", *_OWN_STATE))
_LIST_FLAGS = "_images_was_list", "_masks_was_list"
_ZEROS = bytes(32)
_call = Compose.__call__


def _is_fixed(step: Any) -> bool:
    """Return whether a transform is always applied, and draws nothing."""
    if type(step) not in _FIXED or step.p < 1 or step.replay_mode or step.deterministic:
        return False
    positions = [getattr(step, name, None) for name in ("position", "pad_position")]
    return "random" not in positions and type(getattr(step, "max_size", None)) in (int, type(None))


class _AlbumentationsSteps(pipelines.FixedSteps):
    is_known_pure = True

    def __init__(self, compose: Any) -> None:
        self._filters = compose.check_each_transform
        candidates = [*itertools.takewhile(_is_fixed, compose.transforms)]
        if type(compose) is not Compose or any(map(callable, vars(compose).values())):
            raise Unkeyable
        self._names = set(vars(compose))
        shared = Compose, compose.processors, compose._additional_targets, self._filters
        self._shared = [*map(id, shared[1:])]
        super().__init__(compose, _RULES, candidates, *shared)

    def is_current(self) -> bool:
        compose = self.pipeline
        shared = compose.processors, compose._additional_targets, compose.check_each_transform
        is_same = [*map(id, shared)] == self._shared and vars(compose).keys() == self._names
        return is_same and super().is_current()

    def generators(self) -> list[Any]:
        own = {id(x): x for step in self.steps for x in (step.py_random, step.random_generator)}
        return [*own.values(), *super().generators()]

    def to_plain(self, result: Any) -> Any:
        return result, [step.params for step in self.steps]

    def from_plain(self, plain: Any) -> Any:
        result, parameters = plain
        for step, params in zip(self.steps, parameters, strict=True):
            step.params = params
        return result


def _apply(compose: Any, steps: list[Any], data: dict[str, Any]) -> Any:
    """Apply the steps. The library filters the boxes after the last one."""
    for step in steps[:-1]:
        data = compose.check_data_post_transform(step(**data))
    return steps[-1](**data)


def _cached_steps(
    run: LazyRun,
    site: CallSite,
    subject: _AlbumentationsSteps,
    proxies: dict[str, Any],
    /,
    **data: Any,
) -> Any:
    data |= proxies
    apply = functools.partial(_apply, subject.pipeline, subject.steps)
    changes = configured.result_of(
        run, site, _call, subject, "", pipelines.for_changes(apply), data
    )
    if changes is MISSING:
        return apply({name: materialise(value) for name, value in data.items()})
    return pipelines.with_changes(data, changes)


def _run(run: LazyRun, original: Any, transforms: list[Any], data: dict[str, Any]) -> Any:
    copy, tail = object.__new__(Compose), albumentations_tail.Tail(run, transforms, data)
    vars(copy).update(vars(original), transforms=tail.transforms)
    try:
        return tail.finished(_call(copy, **data))
    finally:
        vars(original).update({name: vars(copy)[name] for name in _LIST_FLAGS})


def _compose(run: LazyRun, function: Any, compose: Any, /, **data: Any) -> Prepared | None:
    if (found := configured.subject_for(run, function, compose, _AlbumentationsSteps)) is None:
        return None
    site, subject = found
    if type(compose) is not Compose or compose.p < 1 or compose.save_applied_params:
        return None
    proxies = {}
    for name, value in data.items():
        is_image = compose._additional_targets.get(name, name) in ("image", "mask")
        if is_image and is_pending(value) and value.kind is np.ndarray:
            proxies[name] = value
            data[name] = np.ndarray(value.shape, value.dtype, _ZEROS, strides=[0] * value.ndim)
        else:
            data[name] = materialise(value)
    first = functools.partial(_cached_steps, run, site, subject, proxies)
    transforms = [first, *compose.transforms[len(subject.steps) :]]
    return functools.partial(_run, run, compose, transforms, data)


def _uncached(run: LazyRun, _function: Any, compose: Any, /, **data: Any) -> Prepared | None:
    if type(compose) is not Compose or any(map(callable, vars(compose).values())):
        return None
    if compose.save_applied_params or not albumentations_tail.length_of(compose.transforms):
        return None
    data = {name: materialise(value) for name, value in data.items()}
    return functools.partial(_run, run, compose, [*compose.transforms], data)


# Earlier versions draw for each `p`, and later ones are another project's.
if albumentations.__version__.startswith("2.0.") and set(_LIST_FLAGS) <= {
    *Compose.__init__.__code__.co_names
}:
    settings.add_versions("albumentations", lambda: (albucore.__version__, cv2.__version__))
    configured.define_method(Compose, "__call__", _compose, tabulate=_uncached)
