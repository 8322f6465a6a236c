"""Recognising torch's and stoker's own samplers, whose behaviour is known. Runs in the trainer."""

from typing import Any

import torch
from torch.utils import data

from stoker.introspect.libraries import module_of

_TORCH_SAMPLERS = {
    *(data.SequentialSampler, data.RandomSampler, data.DistributedSampler),
    *(data.WeightedRandomSampler, data.SubsetRandomSampler, data.BatchSampler),
}
_LEAVES = {type(None), bool, int, float, range, torch.Generator, torch.Tensor}


def is_torch_sampler(sampler: Any) -> bool:
    """Whether the sampler is exactly one of torch's classes, with its `__iter__` unpatched."""
    kind = type(sampler)
    return kind in _TORCH_SAMPLERS and module_of(kind.__iter__) == kind.__module__


def is_chunk_sampler(sampler: Any) -> bool:
    kind = type(sampler)
    return kind.__name__ == "ChunkSampler" and kind.__module__.startswith("stoker.")


def is_builtin_sampler(sampler: Any) -> bool:
    """Whether the sampler decides an epoch's order without running the user's code."""
    kind = type(sampler)
    if kind is range or is_chunk_sampler(sampler):
        return True
    return kind is not data.BatchSampler and is_torch_sampler(sampler)


def flat_samplers(root: Any, dataset: Any) -> dict[str, Any] | None:
    """Return the samplers by path, if they are torch's and hold nothing that needs a search.

    Such samplers draw only from torch's generators. Searching them for other generators and
    samplers would cost more than a small batch does.
    """
    samplers, inner = {"sampler": root}, None
    if type(root) is data.BatchSampler:
        inner = samplers["sampler.sampler"] = root.sampler
    for sampler in samplers.values():
        if sampler is dataset or not is_torch_sampler(sampler):
            return None
        for value in vars(sampler).values():
            if type(value) not in _LEAVES and value is not dataset and value is not inner:
                return None
    return samplers
