"""Proxies for arrays, such as an RGB image on its way to a tensor. Any process."""

import operator
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph import rendering
from stoker.compiler.graph.nodes import Node, ValueSpec
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.lowerings import images, tensors

_TO_ARRAY, _BYTE = rendering.ToArray(), np.dtype(np.uint8)
_from_numpy = torch.from_numpy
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


def from_image(run: LazyRun, _function: Any, image: Any, /) -> Prepared | None:
    if not images.is_image(image) or image.mode != "RGB" or not (node := images.node_of(image)):
        return None
    run.deferred_steps += 1
    spec = ValueSpec(np.ndarray, _BYTE, (*node.spec.shape[::-1], 3))
    return given(LazyArray(run, node.then(_TO_ARRAY, spec)))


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
