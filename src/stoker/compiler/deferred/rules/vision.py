"""Rules for torchvision. Most of its functions need none, and are followed to Pillow's.

Any process.
"""

import functools
from typing import Any

import numpy as np
from torchvision.transforms import _functional_pil, functional

from stoker.compiler.deferred import arrays, checks, images, nodes, tensors
from stoker.compiler.deferred.images import is_image
from stoker.compiler.deferred.rules.pillow import is_factor
from stoker.compiler.deferred.table import WATCHES, Prepared, define, given
from stoker.compiler.deferred.tensors import LazyTensor
from stoker.compiler.deferred.values import is_pending, real
from stoker.compiler.torchvision_internals import Callees

_adjust_hue = _functional_pil.adjust_hue


def _shifted(node: nodes.Node, factor: float) -> nodes.Node:
    by_library = functools.partial(_adjust_hue, hue_factor=factor)
    return nodes.HueShifted(node, int(factor * 255) % 256, by_library)


def _hue(img: Any, hue_factor: Any) -> Prepared | None:
    if not is_factor(hue_factor) or abs(hue_factor) > 0.5:
        return None
    if getattr(img if is_image(img) else real(img), "mode", None) != "RGB":
        return None
    if not checks.passes("hue", lambda x: [_shifted(x, one) for one in (-0.301, 0.101)]):
        return None
    found = images.node_or_copy_of(img)
    return None if found is None else images.put_off(_shifted(found[0], float(hue_factor)), {})


def _dimensions(img: Any) -> Prepared | None:
    if is_image(img):
        return given([len(img.mode), img.height, img.width])
    return given(list(img.shape)) if is_pending(img, LazyTensor) else None


def normalize(function: Any, tensor: Any, mean: Any, std: Any, inplace: Any = False) -> Any:
    return tensors.pointwise(function, tensor, mean, std) if inplace is False else None


def _to_tensor(function: Any, picture: Any, /) -> Prepared | None:
    if is_pending(picture, arrays.LazyArray):
        return tensors.from_node(function, picture.node, np.array)
    return tensors.from_image(function, picture)


def add_rules(owner: Any, names: str, handler: Any) -> None:
    """Their handler gets the function first."""
    functions = [getattr(owner, name) for name in names.split()]
    for name, function in zip(names.split(), functions, strict=True):
        define(owner, name, functools.partial(handler, function))
    WATCHES.append(Callees(*functions))


define(_functional_pil, "adjust_hue", _hue)
define(_functional_pil, "_is_pil_image", lambda img: given(True) if is_image(img) else None)
define(functional, "get_dimensions", _dimensions)
WATCHES.append(Callees(_adjust_hue, functional.get_dimensions))
add_rules(functional, "to_tensor", _to_tensor)
add_rules(functional, "pil_to_tensor", tensors.from_image)
add_rules(functional, "normalize", normalize)
add_rules(functional, "convert_image_dtype", tensors.pointwise)
