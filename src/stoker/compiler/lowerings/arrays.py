"""Proxies for arrays, such as an RGB image on its way to a tensor. Any process."""

import operator
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph import rendering
from stoker.compiler.graph.images import Decoded
from stoker.compiler.graph.nodes import Node, ValueSpec
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.lowerings import images, tensors
from stoker.compiler.lowerings.opened import OpenedPng

_TO_ARRAY, _BYTE = rendering.ToArray(), np.dtype(np.uint8)
_asarray, _from_numpy = np.asarray, torch.from_numpy
_channels_first = operator.methodcaller("permute", 2, 0, 1)


class LazyArray(Proxy):
    fields = frozenset({"shape", "ndim", "dtype"})
    kind = np.ndarray
    is_shared = False
    """Whether another proxy has its memory."""

    def __init__(self, run: LazyRun, node: Node) -> None:
        self.run, self.node = run, node
        self.dtype, self.shape, self.ndim = node.spec.dtype, node.spec.shape, len(node.spec.shape)

    def adopt(self, result: Any) -> None:
        """Become another name for the result of a traced call, which may be a proxy."""
        if is_pending(result):
            self.base = result
        else:
            self.value = result

    def compute(self) -> Any:
        if self.base is not None:
            return materialise(self.base)
        self.run.note_place()
        return rendering.value_of(self.node, self.run)


def is_image_array(value: Any) -> bool:
    """Return whether the value is a pending `np.array(image)`."""
    return is_pending(value, LazyArray) and value.base is None


class ChannelsLast(Proxy):
    """A tensor over the array's memory."""

    kind = torch.Tensor

    def __init__(self, array: LazyArray) -> None:
        self.run, self.image, self.base = array.run, array.node.inputs[0], array
        array.is_shared = True

    def compute(self) -> torch.Tensor:
        with torch.inference_mode(False):  # as at the dataset's line
            return _from_numpy(materialise(self.base))


def _array_node(node: Node) -> Node:
    return node.then(_TO_ARRAY, ValueSpec(np.ndarray, _BYTE, (*node.spec.shape[::-1], 3)))


def from_image(run: LazyRun, function: Any, image: Any, /, *rest: Any, **named: Any) -> Any:
    if rest or named or not images.is_image(image) or image.mode != "RGB":
        return from_pixels(run, function, image, *rest, **named)
    if (node := images.node_of(image)) is None:
        return None
    run.deferred_steps += 1
    return given(LazyArray(run, _array_node(node)))


def _exported(run: LazyRun, image: Any) -> Any:
    """Return what NumPy reads from an image's proxy, which is an array over `bytes`, or None."""
    if is_pending(image, OpenedPng):
        return None if (plain := image.image()) is None else _asarray(plain)
    if (node := images.node_of(image)) is None:
        return None
    if image.mode != "RGB":
        return _asarray(node.by_library()) if type(node.primitive) is Decoded else None
    run.note_place()
    node.memo.was_read = True  # so that the pixels are kept for the image's next use
    array = rendering.value_of(_array_node(node), run)
    return np.ndarray(array.shape, _BYTE, array.tobytes())


def from_pixels(run: LazyRun, function: Any, image: Any, /, *rest: Any, **named: Any) -> Any:
    """Lower `np.array` or `np.asarray` of an image, without building Pillow's object for it."""
    if run.tracer is not None or (array := _exported(run, image)) is None:
        return None
    run.deferred_steps += 1
    return run.call(run.site, function, array, *rest, **named)


def to_tensor(_run: LazyRun, _function: Any, array: Any, /) -> Prepared | None:
    is_plain = not torch_internals.has_modes() and not torch.is_inference_mode_enabled()
    return given(ChannelsLast(array)) if is_plain and is_image_array(array) else None


def _as_tensor(image: Any) -> torch.Tensor:
    return _from_numpy(np.array(image))


def permute(run: LazyRun, _function: Any, tensor: Any, /, *order: Any) -> Prepared | None:
    order = (*order[0],) if len(order) == 1 and type(order[0]) in (tuple, list) else order
    if not is_pending(tensor, ChannelsLast) or {*map(type, order)} != {int} or order != (2, 0, 1):
        return None
    probe = tensors.first_probe(run, _channels_first, tensor.image, _as_tensor)
    return None if probe is None else given(tensors.TensorAlias(tensor, probe, _channels_first))
