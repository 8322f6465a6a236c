"""The class: its options and its lifetime. Runs in the trainer."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, Literal, TypeVar

import torch.utils.data
from torch.utils.data import Dataset, Sampler

from stoker import torch_internals
from stoker.engine import resume
from stoker.engine.iterator import LoaderIterator
from stoker.engine.ledger import Ledger
from stoker.engine.settings import why_torchs_engine
from stoker.options import OnError, Options, Schedule, WorkerCount, worker_count
from stoker.plan import state as states
from stoker.pools.session import finish_stopped
from stoker.snapshot import exclusion
from stoker.stats import Stats

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="DataLoader[Any]")


def ledger_of(loader: torch.utils.data.DataLoader[Any]) -> Ledger:
    ledger = vars(loader).get("_stoker_ledger")
    if ledger is None:
        ledger = vars(loader)["_stoker_ledger"] = Ledger()
    return ledger


def engine_iterator(loader: torch.utils.data.DataLoader[Any], options: Options) -> LoaderIterator:
    if not options.is_dynamic(loader.num_workers):
        loader.check_worker_number_rationality()
    ledger = ledger_of(loader)
    iterator = LoaderIterator(loader, options, ledger)
    ledger.iterators.add(iterator)
    return iterator


class DataLoader(torch.utils.data.DataLoader[T_co]):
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
    """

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
    ) -> None:
        options = Options(
            schedule=schedule,
            threads=threads,
            prefetch_bytes=prefetch_bytes,
            exclude=exclude,
            track_changes=track_changes,
            on_error=on_error,
            max_restarts=max_restarts,
        )
        if isinstance(num_workers, WorkerCount):
            options = dataclasses.replace(num_workers.options, **options.given())
        count = worker_count(num_workers, options)
        # The engine reads this, so a subclass's attribute of the same name switches nothing on.
        self._stoker_options = options
        for name, value in vars(options).items():
            if not hasattr(self, name):
                setattr(self, name, value)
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

    def check_worker_number_rationality(self) -> None:
        # More workers than cores is what the dynamic schedule is for, when samples wait on I/O.
        if not self._stoker_options.is_dynamic(self.num_workers):
            super().check_worker_number_rationality()

    def _get_iterator(self) -> Any:
        options = self._stoker_options
        if (reason := why_torchs_engine(self)) is None:
            return engine_iterator(self, options)
        asked = options.given()
        harmless = {"schedule": "static", "track_changes": False, "max_restarts": 0}
        asked = {name: value for name, value in asked.items() if harmless.get(name, ...) != value}
        if getattr(self.num_workers, "auto", False):
            asked["num_workers"] = "auto"
        if asked:
            listed = ", ".join(f"{name}={value!r}" for name, value in asked.items())
            raise ValueError(f"torch's own iterator runs {reason}, and cannot honour {listed}.")
        if ledger_of(self).loaded is not None:
            ledger_of(self).loaded = None
            ledger_of(self).notice(f"torch's own iterator runs {reason}, and cannot resume.")
            ledger_of(self).warn()
        return super()._get_iterator()

    def close(self) -> None:
        """Give back every process and buffer now. The next `iter()` starts afresh."""
        ledger = ledger_of(self)
        for iterator in list(ledger.iterators):
            iterator.close()
        self._iterator = None
        finish_stopped(wait=lambda session: session.owner is ledger)

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def stats(self) -> Stats:
        """What the loop has waited for so far, and what to change."""
        return Stats.of(ledger_of(self).counters)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last batch that the latest iterator delivered."""
        ledger = ledger_of(self)
        return states.to_dict(ledger.loaded or (ledger.run.state(self) if ledger.run else None))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Have the next `iter()` go on from there."""
        state, ledger = states.from_dict(state_dict), ledger_of(self)
        ledger.loaded, ledger.run = state, None
        if state is not None and state.complete:
            resume.finish(self, state)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stoker_ledger"}
