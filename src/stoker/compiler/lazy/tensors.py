"""Stand-ins for tensors that are made from an image, value by value. Any process.

Such steps are never imitated. The library's own function runs once on a *probe*, which holds each
byte in each channel. Its result is then the table, and tells the class, the dtype and the layout.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from PIL import Image

from stoker import torch_internals
from stoker.compiler.graph.nodes import Node, composed
from stoker.compiler.lazy import images
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.kernels import pixels

_HEIGHT, _WIDTH = 8, 32
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MOST_PROBES = 64
"""After one probe. Arguments that keep changing are not worth a table each."""
_NARROW = torch.float16, torch.bfloat16
"""Arithmetic on these may round once or twice, by whether a value is in a vector's tail."""
_ATOMS = {int, float, bool, type(None), torch.dtype}


def _bits(tensor: torch.Tensor) -> pixels.Array:
    plain = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    return plain.view(_BITS[tensor.element_size()]).numpy()


class Probe:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.kind, self.dtype = tensor, type(tensor), tensor.dtype
        self.table = _bits(tensor).reshape(-1, 256).copy()
        self.strides, self.address = tensor.stride(), tensor.data_ptr()
        self.after: dict[Hashable, Probe | None] = {}

    def strides_for(self, height: int, width: int) -> list[int]:
        channels = len(self.table)
        scaled = {1: 1, _WIDTH: width, _WIDTH * _HEIGHT: width * height}
        scaled |= {channels * old: channels * new for old, new in scaled.items()}
        return [scaled[stride] for stride in self.strides]


def _probed(
    run: LazyRun,
    known: dict[Hashable, Probe | None],
    key: Hashable,
    channels: int,
    step: Callable[[], Any],
) -> Probe | None:
    if key not in known and len(known) < _MOST_PROBES:
        run.count_one_off()
        known[key] = None
        try:
            result = step()
        except Exception:
            return None  # and the real tensor meets the same error
        is_like = result.shape == (channels, _HEIGHT, _WIDTH) and torch_internals.is_plain(result)
        if is_like and not (result.requires_grad or result.is_complex()):
            known[key] = Probe(result)
    return known.get(key)


def _key_of(value: Any) -> str | None:
    """For a number, or one for each channel."""
    kind = type(value)
    if kind in _ATOMS:
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if kind is list or kind is tuple:
        return repr(value) if _ATOMS.issuperset(map(type, value)) else None
    if kind is torch.Tensor and (value.requires_grad or not torch_internals.is_plain(value)):
        return None
    if (kind is torch.Tensor or kind is np.ndarray) and value.shape in ((), (1,), (3,)):
        numbers = _key_of(value.tolist())
        return None if numbers is None else f"{value.dtype!r} {numbers}"
    return None


class LazyTensor(Proxy):
    fields = frozenset({"shape", "ndim", "dtype", "device"})
    ndim, device = 3, torch.device("cpu")
    is_shared = False
    """Whether another stand-in has its memory."""

    def __init__(self, run: LazyRun, node: Node, probe: Probe) -> None:
        self.node, self.probe, self.kind, self.dtype = node, probe, probe.kind, probe.dtype
        self.shape = torch.Size((len(probe.table), node.size[1], node.size[0]))
        self.run, self.is_inference = run, torch.is_inference_mode_enabled()

    def write(self, target: pixels.Array) -> None:
        """Into integers of its item size."""
        image, before = self.run.checks.rendered(self.node)
        table = self.probe.table if before is None else composed(before, self.probe.table)
        pixels.lookup(pixels.planes_of(image, len(table)), table, target[None])

    def writer(self, target: torch.Tensor) -> Callable[[], None]:
        return functools.partial(self.write, _bits(target))

    def compute(self) -> torch.Tensor:
        strides = self.probe.strides_for(*self.shape[1:])
        with torch.inference_mode(self.is_inference):
            tensor = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)
            self.writer(tensor)()
            return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

    def example(self) -> torch.Tensor:
        return self.probe.tensor


class Alias(LazyTensor):
    """Another object over the same memory, so that making one of them makes both."""

    def __init__(self, base: Any, probe: Probe, step: Callable[[Any], Any]) -> None:
        super().__init__(base.run, base.node, probe)
        self._base, self._step = base, step
        self.is_shared = base.is_shared = True

    @property
    def is_pending(self) -> bool:
        return is_pending(self._base)

    def compute(self) -> torch.Tensor:
        with torch.inference_mode(self.is_inference):
            return self._step(materialise(self._base))  # type: ignore[no-any-return]


_first_probes: dict[Hashable, Probe | None] = {}


def _ramp(mode: str) -> Image.Image:
    return Image.frombytes("L", (_WIDTH, _HEIGHT), bytes(range(256))).convert(mode)


def first_probe(
    run: LazyRun, function: Any, node: Node, prepare: Callable[[Any], Any]
) -> Probe | None:
    """For a function that gives an image's channels first, from what `prepare` makes of it."""
    if torch_internals.has_modes() or 1 in node.size:  # such a side has a stride of no rule
        return None
    key = function, prepare, node.mode, torch.get_default_dtype()
    return _probed(
        run, _first_probes, key, len(node.mode), lambda: function(prepare(_ramp(node.mode)))
    )


def from_node(
    run: LazyRun, function: Any, node: Node, prepare: Callable[[Any], Any] = materialise
) -> Prepared | None:
    if (probe := first_probe(run, function, node, prepare)) is None:
        return None
    run.deferred_steps += 1
    return given(LazyTensor(run, node, probe))


def from_image(run: LazyRun, function: Any, image: Any, /) -> Prepared | None:
    found = images.node_or_copy_of(run, image)
    return None if found is None else from_node(run, function, found[0])


def pointwise(
    run: LazyRun, function: Any, tensor: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    """For a pure function of each value and its channel, which rounds as IEEE 754 says."""
    if not is_pending(tensor, LazyTensor) or torch_internals.has_modes():
        return None
    if tensor.dtype in _NARROW:
        return None
    keys = (*map(_key_of, arguments), *map(_key_of, keywords.values()))
    if None in keys:
        return None

    def step(value: Any) -> Any:
        return function(value, *arguments, **keywords)

    old, key = tensor.probe, (function, keys, *keywords, torch.get_default_dtype())
    if (new := _probed(run, old.after, key, len(old.table), lambda: step(old.tensor))) is None:
        return None
    if new.tensor is old.tensor:
        return given(tensor)
    return given(
        Alias(tensor, new, step)
        if new.address == old.address
        else LazyTensor(run, tensor.node, new)
    )


def method(
    run: LazyRun, function: Any, tensor: Any, /, *arguments: Any, in_place: bool = False
) -> Prepared | None:
    """With one number or dtype at most: `alpha=` is rounded in more than one way."""
    if not is_pending(tensor, LazyTensor) or tensor.kind is not torch.Tensor or len(arguments) > 1:
        return None
    kinds = {torch.dtype} if function is torch.Tensor.to else {int, float}
    if not kinds.issuperset(map(type, arguments)):
        return None
    if not in_place:
        return pointwise(run, function, tensor, *arguments)
    if tensor.is_shared or tensor.is_inference != torch.is_inference_mode_enabled():
        return None
    if (changed := pointwise(run, _on_a_copy(function), tensor, *arguments)) is None:
        return None
    tensor.probe = changed().probe
    return given(tensor)


@functools.cache
def _on_a_copy(function: Any) -> Any:
    return lambda tensor, *arguments: function(tensor.clone(), *arguments)


def describe(run: LazyRun, function: Any, tensor: Any, /) -> Prepared | None:
    return given(function(tensor.example())) if is_pending(tensor, LazyTensor) else None


def size(run: LazyRun, _function: Any, tensor: Any, /) -> Prepared | None:
    return given(tensor.shape) if is_pending(tensor, LazyTensor) else None
