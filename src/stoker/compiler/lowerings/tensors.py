"""Proxies for tensors that are computed from an image, value by value. Any process.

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
from stoker.compiler.graph import rendering
from stoker.compiler.graph.nodes import Node
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, Proxy, given, is_pending, materialise
from stoker.compiler.lowerings import images
from stoker.kernels import pixels

_HEIGHT, _WIDTH = 8, 32
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_MAX_PROBES = 64
"""How many steps may follow one probe. Arguments that keep changing are not worth a table each."""
_NARROW = torch.float16, torch.bfloat16
"""Arithmetic on these may round once or twice, by whether a value is in a vector's tail."""
_ATOMS = {int, float, bool, type(None), torch.dtype}
_Probes = dict[Hashable, "TensorProbe | None"]


def bits_of(tensor: torch.Tensor) -> pixels.Array:
    """Return a tensor's memory as an array of integers."""
    if tensor.dtype is torch.float32 and type(tensor) is torch.Tensor:  # the usual case
        return tensor.numpy().view(np.int32)
    plain = tensor if type(tensor) is torch.Tensor else tensor.as_subclass(torch.Tensor)
    return plain.view(_BITS[tensor.element_size()]).numpy()


class TensorProbe:
    """What a chain of steps has made of the ramp of all bytes."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.kind, self.dtype = tensor, type(tensor), tensor.dtype
        self.table = bits_of(tensor).tobytes()
        self.channels, self.address = tensor.shape[0], tensor.data_ptr()
        self.after: _Probes = {}

    def strides_for(self, height: int, width: int) -> list[int]:
        scaled = {1: 1, _WIDTH: width, _WIDTH * _HEIGHT: width * height}
        scaled |= {self.channels * old: self.channels * new for old, new in scaled.items()}
        return [scaled[stride] for stride in self.tensor.stride()]


def _probed(
    run: LazyRun, known: _Probes, key: Hashable, channels: int, step: Callable[[], Any]
) -> TensorProbe | None:
    if key not in known and len(known) < _MAX_PROBES:
        run.count_one_off()
        known[key] = None
        try:
            result = step()
        except Exception:
            return None  # and the real tensor meets the same error
        is_like = result.shape == (channels, _HEIGHT, _WIDTH) and torch_internals.is_plain(result)
        if is_like and not (result.requires_grad or result.is_complex()):
            known[key] = TensorProbe(result)
    return known.get(key)


def _key_of(value: Any) -> str | None:
    """Return the key of a number, or of one number for each channel, and else None."""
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
    """Whether another proxy has its memory."""
    patches: tuple[rendering.Patch, ...] = ()
    """What has been written over parts of it. Only `writer` and `compute` give its whole value."""

    def __init__(self, run: LazyRun, image: Node, probe: TensorProbe) -> None:
        self.run, self.image, self.probe = run, image, probe
        self.kind, self.dtype = probe.kind, probe.dtype
        self.is_inference = torch.is_inference_mode_enabled()

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self.probe.channels, *self.image.spec.shape[::-1]))

    def writer(self, target: torch.Tensor) -> Callable[[], None]:
        """Return a function that renders the tensor into `target`, on any thread."""
        parts = self.image, self.probe.table, self.patches
        return functools.partial(rendering.write, *parts, bits_of(target), self.run)

    @property
    def is_writable(self) -> bool:
        """Whether a write in place would succeed, and change nothing but this proxy."""
        return not self.is_shared and self.is_inference == torch.is_inference_mode_enabled()

    @property
    def held_bytes(self) -> int:
        return rendering.held_bytes(self.image) + sum(x.nbytes for _, x in self.patches)

    def own_strides(self) -> list[int] | None:
        is_plain = self.kind is torch.Tensor and not self.is_shared
        return self.probe.strides_for(*self.shape[1:]) if is_plain else None

    def compute(self) -> torch.Tensor:
        strides = self.probe.strides_for(*self.shape[1:])
        with torch.inference_mode(self.is_inference):
            tensor = torch.empty_strided(self.shape, strides, dtype=self.dtype, device=self.device)
            # Through another storage, since one that is rendered into cannot be resized.
            self.writer(torch.from_dlpack(tensor))()  # type: ignore[attr-defined]
            return tensor if self.kind is torch.Tensor else tensor.as_subclass(self.kind)

    def example(self) -> torch.Tensor:
        return self.probe.tensor


class TensorAlias(LazyTensor):
    """Another object over the same memory, so that materialising either materialises both."""

    def __init__(self, base: Any, probe: TensorProbe, step: Callable[[Any], Any]) -> None:
        super().__init__(base.run, base.image, probe)
        self.base, self._step = base, step
        self.patches = getattr(base, "patches", ())
        self.is_shared = base.is_shared = True

    def compute(self) -> torch.Tensor:
        with torch.inference_mode(self.is_inference):
            return self._step(materialise(self.base))  # type: ignore[no-any-return]


_first_probes: _Probes = {}
"""A memo of what the installed library's functions make of the ramp."""


def _ramp(mode: str) -> Image.Image:
    return Image.frombytes("L", (_WIDTH, _HEIGHT), bytes(range(256))).convert(mode)


def first_probe(
    run: LazyRun, function: Any, node: Node, prepare: Callable[[Any], Any]
) -> TensorProbe | None:
    """Probe a function that puts an image's channels first, on what `prepare` makes of it."""
    if torch_internals.has_modes() or 1 in node.spec.shape:  # such a side may have any stride
        return None
    mode = node.spec.dtype
    key = function, prepare, mode, torch.get_default_dtype()
    return _probed(run, _first_probes, key, len(mode), lambda: function(prepare(_ramp(mode))))


def from_node(
    run: LazyRun, function: Any, node: Node, prepare: Callable[[Any], Any] = materialise
) -> Prepared | None:
    if (probe := first_probe(run, function, node, prepare)) is None:
        return None
    run.deferred_steps += 1
    run.deferred_values += probe.channels * node.spec.shape[0] * node.spec.shape[1]
    return given(LazyTensor(run, node, probe))


def from_image(run: LazyRun, function: Any, image: Any, /) -> Prepared | None:
    found = images.node_or_copy_of(run, image)
    return None if found is None else from_node(run, function, found[0])


def pointwise(
    run: LazyRun, function: Any, tensor: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    """Lower a pure function of each value and its channel, which rounds as IEEE 754 says."""
    if not is_pending(tensor, LazyTensor) or torch_internals.has_modes() or tensor.dtype in _NARROW:
        return None
    keys = (*map(_key_of, arguments), *map(_key_of, keywords.values()))
    if None in keys:
        return None

    def step(value: Any) -> Any:
        return function(value, *arguments, **keywords)

    old, key = tensor.probe, (function, keys, *keywords, torch.get_default_dtype())
    if (new := _probed(run, old.after, key, old.channels, lambda: step(old.tensor))) is None:
        return None
    if new.tensor is old.tensor:
        return given(tensor)
    if new.address == old.address:
        return given(TensorAlias(tensor, new, step))
    return None if tensor.patches else given(LazyTensor(run, tensor.image, new))


def method(
    run: LazyRun, function: Any, tensor: Any, /, *arguments: Any, in_place: bool = False
) -> Prepared | None:
    """Lower a method with at most one number or dtype. With `alpha=`, the rounding varies."""
    if not is_pending(tensor, LazyTensor) or tensor.kind is not torch.Tensor or len(arguments) > 1:
        return None
    kinds = {torch.dtype} if function is torch.Tensor.to else {int, float}
    if not kinds.issuperset(map(type, arguments)):
        return None
    return (pointwise_in_place if in_place else pointwise)(run, function, tensor, *arguments)


def pointwise_in_place(run: LazyRun, function: Any, tensor: Any, /, *arguments: Any) -> Any:
    """Lower such a function that writes to a plain tensor and returns it."""
    if not is_pending(tensor, LazyTensor) or tensor.kind is not torch.Tensor:
        return None
    changed = tensor.is_writable and pointwise(run, _on_a_copy(function), tensor, *arguments)
    if not changed:
        return None
    tensor.probe = changed().probe
    return given(tensor)


@functools.cache
def _on_a_copy(function: Any) -> Any:
    return lambda tensor, *arguments: function(tensor.clone(), *arguments)


def as_plain(run: LazyRun, _function: Any, tensor: Any, kind: Any, /) -> Prepared | None:
    """Lower `as_subclass(torch.Tensor)`."""
    return pointwise(run, _as_plain, tensor) if kind is torch.Tensor else None


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def describe(_run: LazyRun, function: Any, tensor: Any, /) -> Prepared | None:
    return given(function(tensor.example())) if is_pending(tensor, LazyTensor) else None


def size(_run: LazyRun, _function: Any, tensor: Any, /) -> Prepared | None:
    return given(tensor.shape) if is_pending(tensor, LazyTensor) else None
