"""Stand-ins for an RGB image as an array, on its way to a tensor. Any process."""

import operator
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph.nodes import Node, applied
from stoker.compiler.lazy import images, tensors
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.kernels import pixels

_from_numpy = torch.from_numpy
_channels_first = operator.methodcaller("permute", 2, 0, 1)


class LazyArray(Proxy):
    fields = frozenset({"shape", "ndim", "dtype"})
    kind, ndim, dtype = np.ndarray, 3, np.dtype(np.uint8)

    def __init__(self, run: LazyRun, node: Node) -> None:
        self.run, self.node, self.shape = run, node, (node.size[1], node.size[0], 3)

    def compute(self) -> pixels.Array:
        self.run.note_place()
        return pixels.narrowed(applied(*self.run.checks.rendered(self.node)), 3)


class ChannelsLast(Proxy):
    """A tensor over the array's memory."""

    kind = torch.Tensor

    def __init__(self, array: LazyArray) -> None:
        self.run, self.node, self._array = array.run, array.node, array

    @property
    def is_pending(self) -> bool:
        return self._array.is_pending

    def compute(self) -> torch.Tensor:
        with torch.inference_mode(False):  # as at the dataset's line
            return _from_numpy(materialise(self._array))


def from_image(run: LazyRun, _function: Any, image: Any, /) -> Prepared | None:
    if (
        not images.is_image(image)
        or image.mode != "RGB"
        or (node := images.node_of(run, image)) is None
    ):
        return None
    run.deferred_steps += 1
    return given(LazyArray(run, node))


def to_tensor(run: LazyRun, _function: Any, array: Any, /) -> Prepared | None:
    is_plain = not torch_internals.has_modes() and not torch.is_inference_mode_enabled()
    return given(ChannelsLast(array)) if is_plain and is_pending(array, LazyArray) else None


def _as_tensor(image: Any) -> torch.Tensor:
    return _from_numpy(np.array(image))


def permute(run: LazyRun, _function: Any, tensor: Any, /, *order: Any) -> Prepared | None:
    order = (*order[0],) if len(order) == 1 and type(order[0]) in (tuple, list) else order
    if not is_pending(tensor, ChannelsLast) or {*map(type, order)} != {int} or order != (2, 0, 1):
        return None
    probe = tensors.first_probe(run, _channels_first, tensor.node, _as_tensor)
    return None if probe is None else given(tensors.Alias(tensor, probe, _channels_first))
