"""Fills a cache in parallel. Runs in the trainer, with `_Filler` in a loader's workers."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import Dataset

from stoker import ranks
from stoker.loader import DataLoader

Fill = Callable[[list[Any]], bool]
"""Reads the keys that the cache lacks, and returns whether it has room for more."""

_BATCH_SIZE = 16
_MIN_WORKERS = 8
"""The fewest workers. This may exceed the cores, since a source worth caching mostly waits."""


class _Filler(Dataset[bool]):
    def __init__(self, fill: Fill) -> None:
        self.fill = fill

    def __getitem__(self, key: Any) -> bool:
        return self.fill([key])


class _BatchFiller(_Filler):
    def __getitems__(self, keys: list[Any]) -> list[bool]:
        return [self.fill(keys)]


class _PreloadingLoader(DataLoader[bool]):
    def check_worker_number_rationality(self) -> None:
        """Give no warning of more workers than cores, which is intended here."""


def preload(
    fill: Fill, keys: list[Any], *, batched: bool, progress: bool, options: dict[str, Any]
) -> None:
    """Call `fill` on all the keys in worker processes, until the cache is full.

    Threads would give wrong data for a source that shares a file handle.
    """
    if not keys:
        return
    # Ranks that fill one cache start in different places, or all would miss the same key at once.
    local = ranks.local_ranks()
    start = len(keys) * (ranks.rank_and_world()[0] % local) // local
    workers = max(_MIN_WORKERS, math.ceil(ranks.cores_for_rank()))
    batch_size = min(_BATCH_SIZE, math.ceil(len(keys) / workers))
    options = {"batch_size": batch_size, "num_workers": min(workers, len(keys))} | options
    loader = _PreloadingLoader(
        (_BatchFiller if batched else _Filler)(fill),
        sampler=keys[start:] + keys[:start],
        collate_fn=any,
        generator=torch.Generator(),  # otherwise the trainer's random stream would advance
        in_order=False,
        **options,
    )
    # The workers are forked before the bar starts its thread and redirects the output.
    batches = iter(loader)
    with loader, _random_state_kept(), _bar(len(keys), progress) as advance:
        for has_room in batches:
            if not has_room:
                break
            advance(loader.batch_size or 1)


@contextlib.contextmanager
def _random_state_kept() -> Iterator[None]:
    """Restore the state of `random` afterwards, since rich's progress bar draws from it."""
    state = random.getstate()
    try:
        yield
    finally:
        random.setstate(state)


@contextlib.contextmanager
def _bar(total: int, shown: bool) -> Iterator[Callable[[int], None]]:
    from rich import console, progress

    columns = *progress.Progress.get_default_columns(), progress.MofNCompleteColumn()
    output = console.Console(stderr=True)
    quiet = not shown or ranks.rank_and_world()[0] != 0
    with progress.Progress(*columns, console=output, disable=quiet, redirect_stdout=False) as bar:
        task = bar.add_task("Filling the cache", total=total)
        yield lambda count: bar.advance(task, min(count, total - bar.tasks[0].completed))
