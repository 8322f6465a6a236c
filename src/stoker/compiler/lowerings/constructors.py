"""Quicker ways to make a tensor from a list of numbers, or of zeros, in a lazy run. Any process."""

import math
from typing import Any

import torch

from stoker.compiler.collate.lists import tensor_from
from stoker.compiler.lazy.rows import zeroed_batch
from stoker.compiler.lazy.run import LazyRun
from stoker.torch_internals import has_modes

_SURE_GAIN_ITEMS = 1024
_MIN_ZEROS, _MAX_ZEROS = 1 << 20, 1 << 32
_BATCH_DTYPES = torch.float32, torch.float16, torch.uint8, torch.int64
_EXAMPLES = [*range(-3, 70)], [[x / 3 for x in range(40)]] * 2, [True, False] * 40


def _agrees(examples: Any) -> bool:
    pairs = [(tensor_from(data, None), torch.tensor(data)) for data in examples]
    return all(x is None or (x.dtype is y.dtype and torch.equal(x, y)) for x, y in pairs)


def tensor(run: LazyRun, _function: Any, data: Any, /, *, dtype: Any = None) -> Any:
    if (made := tensor_from(data, dtype)) is None:
        return None
    # A run with a cache is not timed, so only a sure gain may count as a reason to go on with it.
    run.deferred_steps += run.tracer is None or made.numel() >= _SURE_GAIN_ITEMS
    return made if run.checks.passes("reading a list", _agrees, _EXAMPLES) else None


def legacy(run: LazyRun, kind: Any, data: Any, /) -> Any:
    """Stand in for `torch.LongTensor` and its like."""
    dtype = torch.get_default_dtype() if kind is torch.Tensor else kind.dtype
    return tensor(run, kind, data, dtype=dtype)


def zeros(
    run: LazyRun, _function: Any, /, *sizes: Any, dtype: Any = None, device: Any = None
) -> Any:
    """Make a big batch for padding in memory that needs few page faults."""
    shape = sizes[0] if len(sizes) == 1 and type(sizes[0]) in (tuple, list, torch.Size) else sizes
    if run.tracer is not None or not all(type(x) is int and x > 0 for x in shape):
        return None
    if not _MIN_ZEROS <= math.prod(shape) <= _MAX_ZEROS or has_modes():
        return None
    if dtype is None:
        dtype = torch.get_default_dtype()
    is_here = device is None or (type(device) in (str, torch.device) and str(device) == "cpu")
    if not is_here or not any(dtype is x for x in _BATCH_DTYPES):
        return None
    run.deferred_steps += 1
    return zeroed_batch(shape, dtype)
