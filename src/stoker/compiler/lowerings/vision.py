"""Lowerings of torchvision. Most of its functions need none, and are followed to Pillow's.

Any process.
"""

import functools
from typing import Any

import numpy as np
from torchvision.transforms import _functional_pil

from stoker.compiler.graph.colours import HueShifted
from stoker.compiler.graph.images import step
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, is_pending
from stoker.compiler.lowerings import arrays, images, tensors
from stoker.compiler.lowerings.images import is_image
from stoker.compiler.lowerings.pillow import is_factor
from stoker.compiler.lowerings.tensors import LazyTensor

_adjust_hue = _functional_pil.adjust_hue


def _shifted(node: Node, factor: float) -> Node:
    function = functools.partial(_adjust_hue, hue_factor=factor)
    return step(node, HueShifted(int(factor * 255) % 256, function))


def hue(run: LazyRun, _function: Any, img: Any, /, hue_factor: Any) -> Prepared | None:
    if not is_factor(hue_factor) or abs(hue_factor) > 0.5:
        return None
    if images.mode_of(img) != "RGB":
        return None
    if not images.is_checked(run, "hue", lambda x: [_shifted(x, one) for one in (-0.301, 0.101)]):
        return None
    found = images.node_or_copy_of(run, img)
    return None if found is None else images.defer(run, _shifted(found[0], float(hue_factor)), {})


def dimensions(_run: LazyRun, _function: Any, img: Any) -> Prepared | None:
    if is_image(img):
        return given([len(img.mode), img.height, img.width])
    return given(list(img.shape)) if is_pending(img, LazyTensor) else None


def normalize(
    run: LazyRun, function: Any, tensor: Any, mean: Any, std: Any, inplace: Any = False
) -> Any:
    if inplace is True:
        return tensors.pointwise_in_place(run, function, tensor, mean, std, inplace)
    return tensors.pointwise(run, function, tensor, mean, std) if inplace is False else None


def to_tensor(run: LazyRun, function: Any, picture: Any, /) -> Prepared | None:
    if arrays.is_image_array(picture):
        return tensors.from_node(run, function, picture.node.inputs[0], np.array)
    return tensors.from_image(run, function, picture)


def is_pil_image(_run: LazyRun, _function: Any, img: Any) -> Prepared | None:
    return given(True) if is_image(img) else None


def image_size(_run: LazyRun, _function: Any, img: Any) -> Prepared | None:
    return given([*img.size]) if is_image(img) else None


def channels(_run: LazyRun, _function: Any, img: Any) -> Prepared | None:
    return given(len(img.mode)) if is_image(img) else None
