"""Stand-ins for an RGB image as an array, on its way to a tensor. Any process."""

import operator
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph import checks
from stoker.compiler.graph.nodes import Node, applied
from stoker.compiler.lazy import images, tensors
from stoker.compiler.lazy.log import LOG
from stoker.compiler.lazy.values import Lazy, Prepared, given, is_pending, real
from stoker.kernels import pixels

_from_numpy = torch.from_numpy
_channels_first = operator.methodcaller("permute", 2, 0, 1)


class LazyArray(Lazy):
    fields = frozenset({"shape", "ndim", "dtype"})
    kind, ndim, dtype = np.ndarray, 3, np.dtype(np.uint8)

    def __init__(self, node: Node) -> None:
        self.node, self.shape = node, (node.size[1], node.size[0], 3)

    def make(self) -> pixels.Array:
        LOG.note_place()
        return pixels.narrowed(applied(*checks.rendered(self.node)), 3)


class ChannelsLast(Lazy):
    """A tensor over the array's memory."""

    kind = torch.Tensor

    def __init__(self, array: LazyArray) -> None:
        self.node, self._array = array.node, array

    @property
    def is_pending(self) -> bool:
        return self._array.is_pending

    def make(self) -> torch.Tensor:
        with torch.inference_mode(False):  # as at the dataset's line
            return _from_numpy(real(self._array))


def from_image(_function: Any, image: Any, /) -> Prepared | None:
    if not images.is_image(image) or image.mode != "RGB" or (node := images.node_of(image)) is None:
        return None
    LOG.steps += 1
    return given(LazyArray(node))


def to_tensor(_function: Any, array: Any, /) -> Prepared | None:
    is_plain = not torch_internals.has_modes() and not torch.is_inference_mode_enabled()
    return given(ChannelsLast(array)) if is_plain and is_pending(array, LazyArray) else None


def _as_tensor(image: Any) -> torch.Tensor:
    return _from_numpy(np.array(image))


def permute(_function: Any, tensor: Any, /, *order: Any) -> Prepared | None:
    order = (*order[0],) if len(order) == 1 and type(order[0]) in (tuple, list) else order
    if not is_pending(tensor, ChannelsLast) or {*map(type, order)} != {int} or order != (2, 0, 1):
        return None
    probe = tensors.first_probe(_channels_first, tensor.node, _as_tensor)
    return None if probe is None else given(tensors.Alias(tensor, probe, _channels_first))
