"""`ChunkSampler`: a shuffle that keeps reads close together. Runs in the trainer."""

import copy
import itertools
import operator
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, Literal

import numpy as np
from torch.utils.data import DistributedSampler, IterableDataset

from stoker import ranks
from stoker.fetch.spec import look_through

_VERSION = 1
"""The version of the state and of the order, since a state is a position in that order."""

_REMAINDERS = ("keep", "pad", "drop")

Integers = np.ndarray[Any, np.dtype[np.int64]]


class ChunkSampler(DistributedSampler[int]):
    """Shuffles the chunks, then the samples within each `window` chunks.

    `chunk_size` is the number of samples in a chunk, or a list with the length of each chunk. The
    order depends only on `seed` and the epoch, so call `set_epoch` before each epoch. A `Subset` is
    chunked by where its samples lie in the dataset under it.

    The reader must keep `window` chunks unpacked, and each worker unpacks them for itself. For
    HDF5, pass `rdcc_w0=0` and an `rdcc_nbytes` with room for one chunk more.

    Each rank reads chunks of its own. Where the samples do not divide evenly, `remainder` says
    whether to "keep" shares that differ by one sample, "pad" the short ones, or "drop" the excess.
    It is a `DistributedSampler`, so that frameworks do not divide its share a second time.
    `num_replicas` and `rank` come from `torch.distributed`, or from `WORLD_SIZE` and `RANK`.
    """

    def __init__(
        self,
        dataset: Sized,
        chunk_size: int | Sequence[int],
        window: int = 4,
        *,
        seed: int = 0,
        num_replicas: int | None = None,
        rank: int | None = None,
        remainder: Literal["keep", "pad", "drop"] | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized):
            raise TypeError(
                "ChunkSampler needs a dataset with __len__ and __getitem__, which a "
                f"{type(dataset).__name__} is not. A stream has to shuffle itself."
            )
        if remainder is not None and remainder not in _REMAINDERS:
            raise ValueError(f'remainder must be "keep", "pad" or "drop", not {remainder!r}.')
        self.dataset: Any = dataset
        self.chunk_size = (
            [_whole(size, "Each length in chunk_size", 0) for size in chunk_size]
            if isinstance(chunk_size, Iterable) and getattr(chunk_size, "ndim", 1) != 0
            else _whole(chunk_size, "chunk_size", 1)
        )
        self.window, self.seed = _whole(window, "window", 1), _whole(seed, "seed", 0)
        self.remainder, self.shuffle, self.drop_last = remainder, True, remainder == "drop"
        self._replicas = None if num_replicas is None else _whole(num_replicas, "num_replicas", 1)
        self._rank = None if rank is None else _whole(rank, "rank", 0)
        self.epoch = 0
        self._drawn = 0
        self._resume_at = 0
        self._finished_epoch: int | None = None
        self._chunks()
        if self._replicas is not None:
            self._share()

    # Looked up on use, because frameworks build samplers before the process group exists.
    @property
    def num_replicas(self) -> int:  # type: ignore[override]
        return self._replicas or ranks.rank_and_world()[1]

    @property
    def rank(self) -> int:  # type: ignore[override]
        if self._rank is not None:
            return self._rank
        return 0 if self._replicas == 1 else ranks.rank_and_world()[0]

    @property
    def num_samples(self) -> int:  # type: ignore[override]
        return len(self)

    @property
    def total_size(self) -> int:  # type: ignore[override]
        size, ranks = len(self.dataset), self.num_replicas
        return size if self.remainder in (None, "keep") else len(self) * ranks

    def __len__(self) -> int:
        return len(self._share())

    def set_epoch(self, epoch: int) -> None:
        """Select the epoch's order. A loaded position is kept if it belongs to this epoch."""
        epoch = _whole(epoch, "epoch", 0)
        if epoch != self.epoch:
            self.epoch, self._drawn, self._resume_at = epoch, 0, 0
        self._finished_epoch = None

    def __iter__(self) -> Iterator[int]:
        self._drawn = self._resume_at
        if self._resume_at and self._resume_at >= len(self):
            self._resume_at = 0
            return iter(())
        return self._draw()

    def _draw(self) -> Iterator[int]:
        # A loader may discard its first iter(), so the loaded position is consumed only here.
        drawn, self._resume_at = self._resume_at, 0
        epoch = self.epoch
        self._warn_of_traps()
        for window in self._windows(epoch, drawn):
            for index in window.tolist():
                drawn += 1
                if self.epoch == epoch:
                    self._drawn = drawn
                yield index
        self._finished_epoch = epoch

    def _warn_of_traps(self) -> None:
        if self._finished_epoch == self.epoch:
            warnings.warn(
                "ChunkSampler is repeating the order of the epoch before. "
                "Call sampler.set_epoch(epoch) before each epoch.",
                stacklevel=3,
            )
        if self.remainder is None and len(self.dataset) % self.num_replicas:
            warnings.warn(
                f"{len(self.dataset):,} samples do not divide among {self.num_replicas} ranks, so "
                "some ranks get one sample more. If that makes an extra batch, distributed "
                'training hangs. Give ChunkSampler remainder="pad" or "drop", or "keep" to accept '
                "it.",
                stacklevel=3,
            )

    def _share(self) -> range:
        """Return this rank's positions in the shuffled chunks. Padding runs past the end."""
        size, rank, ranks = len(self.dataset), self.rank, self.num_replicas
        if rank >= ranks:
            raise ValueError(f"rank must be below num_replicas, which is {ranks}, not {rank}.")
        if self.remainder == "pad":
            size += -size % ranks
        elif self.remainder == "drop":
            size -= size % ranks
        return range(rank * size // ranks, (rank + 1) * size // ranks)

    def _chunks(self) -> tuple[Integers, Integers | None]:
        """Return each chunk's length, and for a `Subset` its indices in storage order."""
        stored, subsets = look_through(self.dataset)
        if isinstance(self.chunk_size, int):
            edges = np.append(np.arange(0, len(stored), self.chunk_size), len(stored))
        elif sum(self.chunk_size) == len(stored):
            edges = np.cumsum([0, *self.chunk_size])
        else:
            raise ValueError(
                f"The lengths in chunk_size add up to {sum(self.chunk_size):,}, but the data has "
                f"{len(stored):,} samples. Give one length for each chunk, in their stored order."
            )
        by_place = None
        if subsets:
            places = np.arange(len(stored))
            for subset in reversed(subsets):
                places = places[np.asarray(subset.indices, np.int64)]
            by_place = np.argsort(places, kind="stable")
            edges = np.searchsorted(places[by_place], edges)
        return np.diff(edges), by_place

    def _windows(self, epoch: int, skip: int) -> Iterator[Integers]:
        if not (share := self._share()):
            return
        lengths, by_place = self._chunks()
        starts = (np.cumsum(lengths) - lengths)[lengths > 0]
        lengths = lengths[lengths > 0]
        order = _permutation(len(lengths), self.seed, epoch, 0)
        runs = _cut(starts[order].tolist(), lengths[order].tolist(), share)
        position = share.start
        while window := list(itertools.islice(runs, self.window)):
            size = sum(map(len, window))
            if skip < size:
                indices = np.concatenate([np.arange(run.start, run.stop) for run in window])
                indices = indices[_permutation(size, self.seed, epoch, position + 1)][skip:]
                yield indices if by_place is None else by_place[indices]
            skip, position = max(0, skip - size), position + size

    def _whole_order(self, replicas: int, remainder: Any) -> Integers:
        """Return the shares of so many ranks in a row, and then the samples that they drop."""
        other, windows = copy.copy(self), [np.empty(0, np.int64)]
        other._replicas, other.remainder = replicas, remainder
        for rank in range(replicas):
            other._rank = rank
            windows += other._windows(self.epoch, 0)
        order = np.concatenate(windows)
        is_dropped = np.ones(len(self.dataset), bool)
        is_dropped[order] = False
        return np.append(order, np.flatnonzero(is_dropped))

    def _shape(self) -> dict[str, int]:
        """Return the settings that a position depends on, less the rank: one may save for all."""
        return {
            "samples": len(self.dataset),
            "chunk_size": self.chunk_size if isinstance(self.chunk_size, int) else 0,
            "chunks": len(self._chunks()[0]) if isinstance(self.chunk_size, list) else 0,
            "window": self.window,
            "num_replicas": self.num_replicas,
            "remainder": _REMAINDERS.index(self.remainder or "keep"),
        }

    def state_dict(self) -> dict[str, int]:
        """Return the epoch, and how many of its indices have been drawn. Any rank can load it.

        Workers draw ahead of the training loop, so with workers, save the loader's state instead.
        """
        position = {"seed": self.seed, "epoch": self.epoch, "drawn": self._drawn}
        return {"version": _VERSION, **position, **self._shape()}

    def load_state_dict(self, state: Mapping[str, int]) -> None:
        """Make the next `iter()` continue from where `state` was taken.

        A state from a sampler with a different order gives a warning, and its epoch starts afresh.
        """
        own = self.state_dict()
        if not isinstance(state, Mapping) or state.get("version") != _VERSION or own.keys() - state:
            raise ValueError(
                f"This is not a ChunkSampler state of version {_VERSION}. Pass what state_dict() "
                "returned, under the version of stoker that saved it."
            )
        saved = {name: _whole(state[name], name, 0) for name in own}
        self.epoch, self._finished_epoch = saved["epoch"], None
        self._drawn = self._resume_at = 0
        if reason := self._stoker_misfit(saved):
            text = f"The loaded state does not fit: {reason}. The epoch starts afresh."
            warnings.warn(text, stacklevel=2)
        else:
            self.seed = saved["seed"]
            self._drawn = self._resume_at = saved["drawn"]

    def _stoker_misfit(self, state: Mapping[str, int]) -> str | None:
        """Return why the state does not fit this sampler's order, or None if it fits."""
        for name, own in self._shape().items():
            if state.get(name, own) != own:
                return f"it has {name}={state[name]}, but this sampler has {name}={own}"
        return None


def _whole(value: Any, name: str, least: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        number = None
    if number is None or number < least or isinstance(value, bool):
        raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}.")
    return number


def _permutation(size: int, *key: int) -> Integers:
    """Return a permutation that is the same in every NumPy version.

    NumPy keeps a bit generator's raw stream stable across versions, but not its shuffles.
    """
    return np.argsort(np.random.PCG64(key).random_raw(size), kind="stable")


def _cut(starts: list[int], lengths: list[int], share: range) -> Iterator[range]:
    """Yield the parts of the chunks that fall in `share`, with the chunks laid out in a ring."""
    position = 0
    for start, length in itertools.cycle(zip(starts, lengths, strict=True)):
        if position >= share.stop:
            return
        if position + length > share.start:
            chunk = range(start, start + length)
            yield chunk[max(0, share.start - position) : share.stop - position]
        position += length
