"""Lowerings of the second version of torchvision's transforms. Any process.

Each transform's own methods are followed. The lowering of `forward` stands for the code around
those, which takes a sample apart and puts it together again.
"""

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2
from torchvision.transforms.v2 import _utils

from stoker.compiler.frontend.torchvision_internals import v2_methods
from stoker.compiler.lazy import tensors
from stoker.compiler.lazy.images import is_image
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.tensors import LazyTensor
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

_CHECK, _PARAMS, _APPLY = v2_methods(v2.Transform)
_CONTAINERS = tuple, list, dict
_LEAVES = torch.Tensor, Image.Image, np.ndarray, np.generic, int, float, str, bytes, type(None)
_KNOWN_NAMES = {_CHECK, _PARAMS, _APPLY, "_needs_transform_list", "tree_flatten", "tree_unflatten"}
_KNOWN_NAMES |= {"len", "zip", "torch", "rand", "p"}
_FORWARD, _choose = v2.Transform.forward, v2.Transform._needs_transform_list
_is_pure_tensor, _has_any = _utils.is_pure_tensor, _utils.has_any
_chosen: dict[Any, list[bool]] = {}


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


def _choices(call: Any, transform: Any, leaves: list[Any]) -> list[bool]:
    """Return which leaves the transform applies to, as its own method says."""
    choose, checks = transform._needs_transform_list, transform._transformed_types
    if getattr(choose, "__func__", None) is not _choose or not _go_by_class(checks):
        return materialise(call(choose, hold(leaves))())  # type: ignore[no-any-return]
    key = checks, *map(kind_of, leaves)
    if key not in _chosen:
        _chosen[key] = choose(_examples(leaves))
    return _chosen[key]


def _run(call: Any, transform: Any, tree: Any, flat: Any, is_random: bool) -> Any:
    skeleton = _rebuilt(tree, itertools.repeat(0))  # a transform may change the containers
    call(getattr(transform, _CHECK), flat)()
    if is_random and torch.rand(1) >= transform.p:
        return tree
    leaves = list(spread(flat))
    pairs = list(zip(leaves, _choices(call, transform, leaves), strict=False))
    params = call(getattr(transform, _PARAMS), hold([x for x, applies in pairs if applies]))()
    results = [
        call(getattr(transform, _APPLY), x, params)() if applies else x for x, applies in pairs
    ]
    return _rebuilt(skeleton, iter(results))


def forward(run: LazyRun, function: Any, transform: Any, /, *inputs: Any) -> Prepared | None:
    if not inputs or is_pending(transform):
        return None
    tree = inputs[0] if len(inputs) == 1 else hold(inputs)
    leaves = _leaves(tree)
    if not all(issubclass(kind_of(x), _LEAVES) for x in leaves):
        return None
    call = functools.partial(run.call, run.site)
    return functools.partial(_run, call, transform, tree, hold(leaves), function is not _FORWARD)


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


operator.attrgetter(_CHECK, _PARAMS, _APPLY, "_transformed_types")(v2.Transform)  # they exist


def is_known_forward(function: Any) -> bool:
    return _KNOWN_NAMES.issuperset(function.__code__.co_names)
