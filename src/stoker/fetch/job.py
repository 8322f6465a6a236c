"""What it takes to load a batch. Made in the trainer, used wherever work runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Job:
    dataset: Any
    collate_fn: Callable[[Any], Any]
    worker_init_fn: Callable[[int], None] | None
    batched: bool
    """Whether the sampler gives lists of indices. If not, each index is a batch."""
    stream: bool
    """Whether the dataset is an `IterableDataset`."""
    drop_last: bool
