"""Lowering `torch.stack`, to render lazy tensors straight into the result. Any process."""

from typing import Any

import torch

from stoker import torch_internals
from stoker.compiler.lazy.containers import is_open
from stoker.compiler.lazy.rows import THREADED_ITEMS, LocalAllocator
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.tensors import LazyTensor
from stoker.compiler.lazy.values import Prepared, given, is_pending


def stack(run: LazyRun, function: Any, tensors: Any, /, dim: Any = 0) -> Prepared | None:
    if not is_open(tensors) or tensors.kind is dict or type(dim) is not int or dim != 0:
        return None
    items = tensors.items
    if not items or not all(is_pending(x, LazyTensor) for x in items):
        return None
    probe, shape = items[0].probe, items[0].shape
    if torch_internals.has_modes() or any(x.probe is not probe or x.shape != shape for x in items):
        return None
    like = function([probe.tensor] * min(2, len(items)))
    if type(like) is not torch.Tensor or not like.is_contiguous():
        return None
    stacked = torch.empty((len(items), *shape), dtype=probe.dtype, device="cpu")
    is_threaded = run.render_threads > 1 and shape.numel() >= THREADED_ITEMS
    with LocalAllocator() as threads:
        threads.threads = run.render_threads
        for tensor, row in zip(items, stacked.unbind(), strict=True):
            if is_threaded:
                threads.submit([tensor.writer(row)])
            else:
                tensor.writer(row)()
        threads.wait()
    return given(stacked)
