"""Lowerings of the second version of torchvision's transforms. Any process.

Each transform's own methods are followed. The lowering of `forward` stands for the code around
those, which takes a sample apart and puts it together again.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import _transform, _utils

from stoker import torch_internals
from stoker.compiler.errors import is_from_binding
from stoker.compiler.frontend.torchvision_internals import v2_methods
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import (
    LazyContainer,
    Prepared,
    given,
    hold,
    is_pending,
    kind_of,
    materialise,
    spread,
)
from stoker.compiler.lowerings import mapping, random_crops, tensors
from stoker.compiler.lowerings.images import is_image
from stoker.compiler.lowerings.shortcuts import Outline, outline_of
from stoker.compiler.lowerings.tensors import LazyTensor
from stoker.introspect.libraries import package_of

_CHECK, _PARAMS, _APPLY = v2_methods(v2.Transform)
_CONTAINERS = tuple, list, dict
_LEAVES = torch.Tensor, Image.Image, np.ndarray, np.generic, int, float, str, bytes, type(None)
_KNOWN_NAMES = {_CHECK, _PARAMS, _APPLY, "_needs_transform_list", "tree_flatten", "tree_unflatten"}
_KNOWN_NAMES |= {"len", "zip", "torch", "rand", "p"}
_FORWARD, _choose = v2.Transform.forward, v2.Transform._needs_transform_list
_is_pure_tensor, _has_any = _utils.is_pure_tensor, _utils.has_any
_NO_CHECK, _NO_PARAMS = getattr(v2.Transform, _CHECK), getattr(v2.Transform, _PARAMS)
_get_kernel = v2.functional._utils._get_kernel
_check_interpolation = v2.functional._geometry._check_interpolation
_JITTER, _ORDER = getattr(v2.ColorJitter, _APPLY), getattr(v2.ColorJitter, _PARAMS)
_SIDES = "top", "left", "height", "width"
_BOX = operator.itemgetter(*_SIDES)
_MAX_CHOICES = 1024
_chosen: dict[Any, tuple[list[bool], Any]] = {}
"""A memo of `_choices`. It keeps alive the checks whose id is in a key."""


def _leaves(tree: Any) -> list[Any]:
    if kind_of(tree) not in _CONTAINERS:
        return [tree]
    items = spread(tree)
    return [x for item in (items.values() if type(items) is dict else items) for x in _leaves(item)]


def _rebuilt(tree: Any, leaves: Iterator[Any]) -> Any:
    if (kind := kind_of(tree)) not in _CONTAINERS:
        return next(leaves)
    if kind is dict:
        return hold({key: _rebuilt(item, leaves) for key, item in spread(tree).items()})
    return hold(kind([_rebuilt(item, leaves) for item in spread(tree)]))


def _examples(values: Any) -> list[Any]:
    return [x.example() if is_pending(x) else materialise(x) for x in values]


def _go_by_class(checks: Any) -> bool:
    return type(checks) is tuple and all(x is _is_pure_tensor or _is_class(x) for x in checks)


def _is_class(check: Any) -> bool:
    return isinstance(check, type) and type(check).__instancecheck__ is type.__instancecheck__


def _chooses_by_class(transform: Any) -> bool:
    is_own = getattr(transform._needs_transform_list, "__func__", None) is _choose
    return is_own and _go_by_class(transform._transformed_types)


def _choices(call: Any, transform: Any, leaves: list[Any]) -> list[bool]:
    """Return which leaves the transform applies to, as its own method says."""
    choose, checks = transform._needs_transform_list, transform._transformed_types
    key = getattr(choose, "__func__", None), id(checks), *map(kind_of, leaves)
    if key not in _chosen:
        if not _chooses_by_class(transform) or len(_chosen) > _MAX_CHOICES:
            return materialise(call(choose, hold(leaves))())  # type: ignore[no-any-return]
        _chosen[key] = choose(_examples(leaves)), checks
    return _chosen[key][0]


def _transformed(call: Any, transform: Any, leaves: list[Any], is_random: bool) -> list[Any] | None:
    """Return what becomes of a sample's leaves, or None if the transform skips this sample."""
    if getattr(check := getattr(transform, _CHECK), "__func__", None) is not _NO_CHECK:
        call(check, flat := hold(leaves))()
        leaves = list(spread(flat))
    if is_random and torch.rand(1) >= transform.p:
        return None
    pairs = list(zip(leaves, _choices(call, transform, leaves), strict=False))
    params: Any = {}
    if getattr(draw := getattr(transform, _PARAMS), "__func__", None) is not _NO_PARAMS:
        params = call(draw, hold([x for x, applies in pairs if applies]))()
    apply = getattr(transform, _APPLY)
    if getattr(apply, "__func__", None) is _JITTER and getattr(draw, "__func__", None) is _ORDER:
        # It only compares the items of its tensor of indices, which is slow.
        params = {
            x: y.tolist() if type(y) is torch.Tensor else y for x, y in materialise(params).items()
        }
    return [call(apply, x, params)() if applies else x for x, applies in pairs]


def _run_on_tree(call: Any, transform: Any, tree: Any, leaves: list[Any], is_random: bool) -> Any:
    skeleton = _rebuilt(tree, itertools.repeat(0))  # a transform may change the containers
    results = _transformed(call, transform, leaves, is_random)
    return tree if results is None else _rebuilt(skeleton, iter(results))


def forward(run: LazyRun, function: Any, transform: Any, /, *inputs: Any) -> Prepared | None:
    if not inputs or is_pending(transform):
        return None
    tree = inputs[0] if len(inputs) == 1 else hold(inputs)
    call, is_random = functools.partial(run.call, run.site), function is not _FORWARD
    if issubclass(kind_of(tree), _LEAVES):
        return lambda: (_transformed(call, transform, [tree], is_random) or [tree])[0]
    leaves = _leaves(tree)
    if not all(issubclass(kind_of(x), _LEAVES) for x in leaves):
        return None
    return functools.partial(_run_on_tree, call, transform, tree, leaves, is_random)


def compose(run: LazyRun, _function: Any, transform: Any, sample: Any, /) -> Prepared | None:
    """Lower `Compose.forward` for one argument, which spares packing it for every transform."""
    site = run.site

    def composed() -> Any:
        result = sample
        for step in transform.transforms:
            result = run.call(site, step, result)()
        return result

    return composed if type(transform) is v2.Compose and transform.transforms else None


def forward_to_floats(run: LazyRun, function: Any, transform: Any, /, *inputs: Any) -> Any:
    """Lower `forward` for real inputs, if it may convert bytes."""
    converts = type(transform) in (v2.ToDtype, v2.ConvertImageDtype)
    is_promising = converts and any(map(mapping.has_bytes, inputs))
    return forward(run, function, transform, *inputs) if is_promising else None


def call_kernel(
    run: LazyRun, _: Any, _self: Any, functional: Any, inpt: Any, /, *rest: Any, **named: Any
) -> Prepared | None:
    kernel = _get_kernel(functional, kind_of(inpt), allow_passthrough=True)
    return run.call(run.site, kernel, inpt, *rest, **named)


def with_any_interpolation(lower: Any) -> Any:
    """Let a lowering take each name for an interpolation that the installed version does."""

    def convert(run: LazyRun, function: Any, /, *arguments: Any, **named: Any) -> Any:
        try:
            if type(named.get("interpolation")) in (str, int):
                named["interpolation"] = _check_interpolation(named["interpolation"])
        except Exception:
            return None
        try:
            return lower(run, function, *arguments, **named)
        except TypeError as error:
            if is_from_binding(error):
                return None
            raise

    return convert


def by_size(_run: LazyRun, function: Any, transform: Any, leaves: Any, /) -> Prepared | None:
    """Lower a method that draws parameters, and reads only the sizes of a sample's images."""
    if not is_pending(leaves, LazyContainer) or leaves.kind is not list:
        return None
    if any(is_pending(x) and not is_image(x) for x in leaves.items):
        return None
    return functools.partial(function, materialise(transform), [*map(outline_of, leaves.items)])


def crop_box(run: LazyRun, function: Any, transform: Any, leaves: Any, /) -> Prepared | None:
    """Lower the draws of `RandomResizedCrop`, by a shorter route for a lone image."""
    if (eagerly := by_size(run, function, transform, leaves)) is None:
        return None
    image, scale, ratio = leaves.items[0], transform.scale, transform.ratio
    is_usual = len(leaves.items) == 1 and is_image(image) and not torch_internals.has_modes()
    if not (is_usual and random_crops.is_range(scale) and random_crops.is_range(ratio)):
        return eagerly
    logs = transform._log_ratio.tolist()
    box = random_crops.draw(function, lambda: _BOX(eagerly()), image.size, scale, ratio, logs)
    return given(dict(zip(_SIDES, box, strict=True)))


def _without_outline(value: Any) -> Any:
    return value.proxy if type(value) is Outline else value


def extract_image(_run: LazyRun, function: Any, transform: Any, inputs: Any, /) -> Prepared | None:
    """Lower the search of an automatic augmentation for a sample's only image."""
    if not is_pending(inputs, LazyContainer) or not _chooses_by_class(transform):
        return None
    leaves = _leaves(inputs)
    if not all(issubclass(kind_of(x), _LEAVES) for x in leaves):
        return None

    def extract() -> Any:
        (flat, spec, at), _ = function(transform, _rebuilt(inputs, map(outline_of, leaves)))
        flat = [*map(_without_outline, flat)]
        return hold((hold((hold(flat), spec, at)), flat[at]))

    return extract


def sanitize(_run: LazyRun, function: Any, transform: Any, /, *inputs: Any) -> Prepared | None:
    """Lower `SanitizeBoundingBoxes.forward`, which passes a sample's images through."""
    if type(transform) is not v2.SanitizeBoundingBoxes or _APPLY in vars(transform):
        return None
    if package_of(transform._labels_getter) != "torchvision":  # the user's would see the outlines
        return None
    leaves = _leaves(inputs)
    if not all(issubclass(kind_of(x), _LEAVES) for x in leaves):
        return None

    def sanitized() -> Any:
        with contextlib.suppress(Exception):  # whose message might name an outline
            result = function(transform, *_rebuilt(inputs, map(outline_of, leaves)))
            return _rebuilt(result, map(_without_outline, _leaves(result)))
        return function(transform, *map(materialise, inputs))

    return sanitized


def insert_image(_run: LazyRun, _: Any, _self: Any, place: Any, image: Any, /) -> Prepared | None:
    if not is_pending(place, LazyContainer):
        return None
    flat, spec, at = place.items
    if not is_pending(flat, LazyContainer) or type(at) is not int:
        return None
    skeleton = _transform.tree_unflatten([*range(len(flat.items))], spec)
    if _leaves(skeleton) != [*range(len(flat.items))]:  # it has a container of another kind
        return None
    flat.items[at] = image
    return given(_rebuilt(skeleton, iter(flat.items)))


def any_is(_run: LazyRun, _function: Any, values: Any, /, *checks: Any) -> Prepared | None:
    if not is_pending(values, LazyContainer) or values.kind is not list or not _go_by_class(checks):
        return None
    return given(_has_any(_examples(values.items), *checks))


def to_image(run: LazyRun, function: Any, data: Any, /) -> Prepared | None:
    if is_pending(data, LazyTensor):
        return tensors.pointwise(run, function, data)
    return tensors.from_image(run, function, data)


def size(_run: LazyRun, _function: Any, inpt: Any) -> Prepared | None:
    return given([inpt.height, inpt.width]) if is_image(inpt) else None


operator.attrgetter("_transformed_types", "_log_ratio")(v2.RandomResizedCrop(1))  # they exist


def is_known_forward(function: Any) -> bool:
    return _KNOWN_NAMES.issuperset(function.__code__.co_names)


def cast(_run: LazyRun, _function: Any, _kind: Any, value: Any, /) -> Prepared:
    return given(value)
