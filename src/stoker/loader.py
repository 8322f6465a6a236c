"""The public `DataLoader` class. Runs in the trainer."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, Sampler

from stoker import torch_internals
from stoker.base import BaseLoader, context_of
from stoker.engine.iterator import LoaderIterator
from stoker.engine.sampling import resume
from stoker.frameworks import lightning
from stoker.introspect import exclusion
from stoker.options import Cluster, OnError, OpenPrefetch, Options, Schedule, worker_count
from stoker.plan import state as states
from stoker.torch_internals import untraced

T_co = TypeVar("T_co", covariant=True)


@untraced
def _each_untraced(numbers: Iterator[int]) -> Iterator[int]:
    """Yield the numbers. A generator's body runs later, outside the call that made it."""
    yield from numbers


@untraced
def _with_positions(loader: BaseLoader[Any]) -> Iterator[tuple[int, Any]]:
    checkpoint = context_of(loader).checkpoint
    run, position = checkpoint.run, 0
    batches = iter(loader)
    for batch in batches:
        # A stream that cannot be repeated starts afresh, as a new run of the same iterator.
        if isinstance(batches, LoaderIterator):
            latest = batches._run
        else:  # a subclass has wrapped the iterator, or it is torch's
            latest = run if position else checkpoint.run
        if latest is not None and latest is not run:
            run, position = latest, latest.first_position
        yield position, batch
        position += 1


class DataLoader(BaseLoader[T_co]):
    """torch's `DataLoader`, with stoker's engine behind it.

    With an integer `num_workers` it gives torch's batches, bit for bit. With `"auto"` it picks the
    count, and the data does not depend on it. The other arguments up to `in_order` are torch's.

    Args:
        schedule: "static" (torch's) or "dynamic" (any worker takes any work, as under "auto").
        threads: `__getitem__` calls in flight in each worker, or in the trainer at 0 workers.
        prefetch_bytes: a cap on batches in flight, such as "2GB".
        exclude: dataset attributes that workers do not need, as "name" or "dotted.path".
        track_changes: whether persistent workers see changes to the dataset at the next `iter()`.
        on_error: "skip" leaves a failing sample out, and records it in `stats().skipped`.
        max_restarts: dead workers replaced before giving up. 0 if static, 3 if dynamic.
        device: batches arrive on this device, copied while the step before runs.
        device_transform: applied to each batch after that copy.
        cluster: "ray" runs the workers on a Ray cluster.
        compile: whether the dataset's code may be run in a quicker way that gives the same bytes.
        cache_bytes: memory for the results of fixed steps: a size, "auto" for a safe share, or 0.
            None means "auto" under `num_workers="auto"`, and otherwise 0.
        cache_dir: a local folder that keeps them across runs, up to `cache_dir_bytes`.
    """

    @untraced
    def __init__(
        self,
        dataset: Dataset[T_co],
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Sampler[Any] | Iterable[Any] | None = None,
        batch_sampler: Sampler[list[Any]] | Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        schedule: Schedule | None = None,
        threads: int = 1,
        prefetch_bytes: int | float | str | None = None,
        exclude: Collection[str] = (),
        track_changes: bool = True,
        on_error: OnError = "raise",
        max_restarts: int | None = None,
        device: torch.device | str | int | None = None,
        device_transform: Callable[[Any], Any] | None = None,
        cluster: Cluster | None = None,
        compile: bool = True,
        cache_bytes: int | float | str | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_bytes: int | float | str | None = None,
    ) -> None:
        options = Options(
            schedule=schedule,
            threads=threads,
            prefetch_bytes=prefetch_bytes,
            exclude=exclude,
            track_changes=track_changes,
            on_error=on_error,
            max_restarts=max_restarts,
            device=device,
            device_transform=device_transform,
            cluster=cluster,
            compile=compile,
            cache_bytes=cache_bytes,
            cache_dir=cache_dir,
            cache_dir_bytes=cache_dir_bytes,
        )
        count = worker_count(num_workers)
        if prefetch_factor is None and options.is_auto(count):
            prefetch_factor = OpenPrefetch(2)
        self._set_options(options)
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=count,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        options.check(count, stream=torch_internals.is_stream(self))
        exclusion.targets(self.dataset, options.excluded)

    @untraced
    def _get_iterator(self) -> Any:
        return lightning.get_iterator(self, super()._get_iterator)

    @untraced
    def epochs(self, count: int) -> Iterator[int]:
        """Yield the numbers of `count` epochs, each after calling the sampler's `set_epoch`.

        A state that is taken inside this loop knows its epoch. After such a state is loaded, the
        loop begins with that epoch, and otherwise with 0.
        """
        if not isinstance(count, Integral):
            raise TypeError(f"epochs() takes the whole run's number of epochs, not {count!r}.")
        context = context_of(self)
        if (state := context.checkpoint.loaded) is not None and state.complete:
            context.seeds.unbroken.go_on(is_final=True)
        return _each_untraced(context.numbering.epochs(self, count))

    @untraced
    def enumerate(self) -> Iterator[tuple[int, Any]]:
        """Yield an epoch's batches as `enumerate(loader)` does, but from a resumed position."""
        return _with_positions(self)

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last batch that the latest iterator delivered."""
        context = context_of(self)
        state = context.checkpoint.loaded
        if state is None and (run := context.checkpoint.run) is not None:
            state = context.seeds.stamp(lightning.state_to_save(self, run), run)
        return states.to_dict(*context.numbering.stamp(state))

    @untraced
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Make the next `iter()` resume from a state that `state_dict` returned."""
        context = context_of(self)
        state = lightning.state_to_load(states.from_dict(state_dict), context)
        context.checkpoint.load(state)
        context.numbering.load(state, states.number_in(state_dict))
        if notice := context.seeds.load(self, state):
            context.notices.add(notice)
        if state is not None and state.complete:
            try:
                resume.finish(self, state)
            except states.Misfit as reason:
                context.notices.add(
                    f"The loaded state does not fit: {reason}. Later epochs may have another order "
                    "than in an unbroken run, or repeat an earlier one."
                )
