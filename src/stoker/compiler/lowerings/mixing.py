"""The lowering of torchvision's MixUp and CutMix, which mixes a lazy batch in place. Any process.

The library makes two more copies of the batch. The draws and the labels are left to it.
"""

import functools
from typing import Any

import torch
from torchvision.transforms import v2

from stoker import torch_internals
from stoker.compiler.collate.originals import Originals, has_own_methods
from stoker.compiler.frontend.torchvision_internals import v2_methods
from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, is_pending, materialise
from stoker.compiler.lowerings.stacks import LazyStack

_, _PARAMS, _APPLY = v2_methods(v2.Transform)
_METHODS = _PARAMS, _APPLY, "_check_image_or_video", "_needs_transform_list"
_ORIGINALS = Originals(
    {
        v2.__name__: " ".join(f"{x}.{name}" for x in ("MixUp", "CutMix") for name in _METHODS),
        "torch": "Tensor.roll Tensor.mul Tensor.mul_ Tensor.add_ Tensor.clone",
    }
)


def _mix_up(images: torch.Tensor, params: dict[str, Any]) -> torch.Tensor:
    """Blend each row with the one before it, while both are in the processor's cache."""
    share = params["lam"]
    before, own = images[-1].mul(1.0 - share), torch.empty_like(images[0])
    for row in images.unbind():
        torch.mul(row, 1.0 - share, out=own)
        row.mul_(share).add_(before)
        before, own = own, before
    return images


def _cut_mix(images: torch.Tensor, params: dict[str, Any]) -> torch.Tensor:
    left, top, right, bottom = params["box"]
    images[..., top:bottom, left:right] = images[..., top:bottom, left:right].roll(1, 0)
    return images


_MIXERS = {v2.MixUp: _mix_up, v2.CutMix: _cut_mix}


def _agrees(transform: Any) -> bool:
    """Return whether the library mixes some fixed numbers as this module does."""
    images = torch.arange(3 * 2 * 5 * 7, dtype=torch.float32).sin().view(3, 2, 5, 7)
    params = {"labels": None, "batch_size": 3, "lam": 0.3, "box": (1, 2, 4, 5)}
    expected = getattr(transform, _APPLY)(images, params)
    return torch.equal(_MIXERS[type(transform)](images.clone(), params), expected)


def _are_usual_labels(transform: Any, labels: Any, size: int) -> bool:
    """Return whether the library would find these labels, and accept them."""
    if transform._labels_getter is not v2._utils._find_labels_default_heuristic:
        return False
    if type(labels) is not torch.Tensor or labels.shape[:1] != (size,):
        return False
    if labels.ndim == 2:
        return transform.num_classes in (None, labels.shape[1])
    return labels.ndim == 1 and transform.num_classes is not None


def _mixed(transform: Any, kind: type, images: LazyStack, labels: torch.Tensor) -> Any:
    outline = torch.empty((), dtype=images.dtype).expand(images.shape)
    params = {"labels": labels, "batch_size": len(labels)} | getattr(transform, _PARAMS)([outline])
    # The proxy stays pending, and is rendered again if the unmixed batch is needed too.
    mixed = _MIXERS[type(transform)](images.compute(), params)
    return kind((mixed, getattr(transform, _APPLY)(labels, params)))


def forward(run: LazyRun, _function: Any, transform: Any, /, *inputs: Any) -> Prepared | None:
    pair = inputs[0].items if len(inputs) == 1 and is_open(inputs[0]) else inputs
    if type(pair) is dict or len(pair) != 2 or type(transform) not in _MIXERS:
        return None
    images, labels = pair[0], materialise(pair[1])
    if not is_pending(images, LazyStack) or images.dtype not in (torch.float32, torch.float64):
        return None
    if not _ORIGINALS.hold() or has_own_methods(transform) or torch_internals.has_modes():
        return None
    if images.is_inference != torch.is_inference_mode_enabled():
        return None
    if not _are_usual_labels(transform, labels, images.shape[0]):
        return None
    if not run.checks.passes(type(transform).__name__, _agrees, transform):
        return None
    return functools.partial(_mixed, transform, type(pair), images, labels)
