"""The batches of torch's own shuffle, without a Python integer for every index. In the trainer.

`RandomSampler` turns its whole permutation into a list, and a second one at its end. For a big or
cheap dataset that is most of an epoch's start, or of the epoch. This module makes the same draws at
the same moments, and cuts the batches from the permutation itself.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, RandomSampler

from stoker.engine.sampling.builtin import is_torch_sampler
from stoker.engine.sampling.index_queue import sliced
from stoker.fetch.seeding import may_borrow_generators
from stoker.sizes import format_size
from stoker.system import limits
from stoker.torch_internals import has_modes

_CHECKED_COUNT = 1 << 24  # from here on, ask for room instead of meeting the OOM killer


def applies(sampler: Any) -> bool:
    """Whether `batches` gives the same indices and draws as iterating the batch sampler."""
    if type(sampler) is not BatchSampler or type(inner := sampler.sampler) is not RandomSampler:
        return False
    if not (is_torch_sampler(sampler) and is_torch_sampler(inner)):
        return False
    if has_modes():
        return False  # a default device would refuse the CPU generators of the comparison
    if not (may_borrow_generators() or _agrees.cache_info().currsize):
        return False  # the comparison with torch seeds the global generator
    return not inner.replacement and inner.num_samples == len(inner.data_source) > 0 and _agrees()


def batches(sampler: Any, *, as_arrays: bool = False) -> Iterator[Any]:
    return sliced(sampler, functools.partial(_permutation, sampler), as_arrays)


def _permutation(sampler: Any) -> tuple[Any, Callable[[], object]]:
    """Return the permutation, and a function that makes the sampler's final, unused draw."""
    inner = sampler.sampler
    count, generator = len(inner.data_source), inner.generator
    if count > _CHECKED_COUNT and 8 * count > (free := limits.free_memory()):
        raise MemoryError(
            f"Shuffling {count:,} indices takes {format_size(8 * count)}, and {format_size(free)} "
            "of memory are free. Use sampler=stoker.ChunkSampler(...), which shuffles a part at a "
            "time, or a RandomSampler with replacement=True."
        )
    if generator is None:
        seed = int(torch.empty((), dtype=torch.int64).random_())
        generator = torch.Generator().manual_seed(seed)
    draw = functools.partial(torch.randperm, count, generator=generator)
    return draw().cpu().numpy(), tuple if inner.generator is None else draw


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
