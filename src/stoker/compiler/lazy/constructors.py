"""Quicker ways to make a tensor from a list of numbers in a lazy run. Any process."""

from typing import Any

import torch

from stoker.compiler.collate.lists import tensor_from
from stoker.compiler.lazy.run import LazyRun

_SURE_GAIN_ITEMS = 1024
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
