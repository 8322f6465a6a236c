"""The batches of torch's own shuffle, without a Python integer for every index. In the trainer.

`RandomSampler` turns its whole permutation into a list, and a second one at its end. For a big or
cheap dataset that is most of an epoch's start, or of the epoch. This makes the same draws at the
same moments, and cuts the batches from the permutation itself.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler


def applies(sampler: Any) -> bool:
    if type(sampler) is not BatchSampler or type(inner := sampler.sampler) is not RandomSampler:
        return False
    return not inner.replacement and inner.num_samples == len(inner.data_source) > 0 and _agrees()


def batches(sampler: Any, *, as_arrays: bool = False) -> Iterator[Any]:
    inner, size = sampler.sampler, sampler.batch_size
    count, generator = len(inner.data_source), inner.generator
    if generator is None:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        generator = torch.Generator().manual_seed(seed)
    order = torch.randperm(count, generator=generator).cpu().numpy()
    whole = count - count % size
    for start in range(0, whole, size):
        yield order[start : start + size] if as_arrays else order[start : start + size].tolist()
    if inner.generator is not None:
        torch.randperm(count, generator=generator)  # the sampler's last draw, of which it uses none
    if whole < count and not sampler.drop_last:
        yield order[whole:] if as_arrays else order[whole:].tolist()


@functools.cache
def _agrees() -> bool:
    """Whether the installed torch still shuffles this way."""
    outcomes = []
    for read in (iter, batches):
        for own in (None, torch.Generator().manual_seed(1)):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(1)
                sampler = BatchSampler(RandomSampler(range(11), generator=own), 4, drop_last=False)
                drawn = [(x, torch.rand(1, generator=own).item()) for x in read(sampler)]
            outcomes.append(drawn)
    return outcomes[:2] == outcomes[2:]
