"""stoker's engine behind a torch loader, whoever built it. Runs in the trainer."""

from typing import Any, TypeVar

import torch.utils.data

from stoker.engine.iterator import LoaderIterator
from stoker.engine.ledger import Ledger
from stoker.engine.settings import why_torchs_engine
from stoker.options import Options, WorkerCount
from stoker.pools.session import finish_stopped
from stoker.sizes import format_arguments
from stoker.stats.report import Stats

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="EnginedLoader[Any]")

_TORCHS_WAY = {"schedule": "static", "track_changes": False, "max_restarts": 0}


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


def refuse_options(options: Options, count: int, reason: str) -> None:
    """Before torch's own iterator serves a loader."""
    asked = {name: x for name, x in options.given().items() if _TORCHS_WAY.get(name, ...) != x}
    if options.is_auto(count):
        asked = {name: x for name, x in asked.items() if name != "auto"} | {"num_workers": "auto"}
    if asked:
        listed = format_arguments(asked)
        raise ValueError(
            f"torch's own iterator runs {reason}, and cannot honour {listed}. Leave that out."
        )


class EnginedLoader(torch.utils.data.DataLoader[T_co]):
    """What a framework's rebuilt loader becomes. It has no `state_dict` for them to call."""

    _stoker_options: Options

    def _options(self) -> Options:
        if (options := vars(self).get("_stoker_options")) is None:
            count = self.num_workers
            options = count.options if isinstance(count, WorkerCount) else Options()
        return options

    def check_worker_number_rationality(self) -> None:
        # More workers than cores is what the dynamic schedule is for, when samples wait on I/O.
        if not self._options().is_dynamic(self.num_workers):
            super().check_worker_number_rationality()

    def _get_iterator(self) -> Any:
        if (reason := why_torchs_engine(self)) is None:
            return engine_iterator(self, self._options())
        refuse_options(self._options(), self.num_workers, reason)
        if (ledger := ledger_of(self)).loaded is not None:
            ledger.loaded = None
            ledger.notice(f"torch's own iterator runs {reason}, so the epoch starts afresh.")
            ledger.warn()
        return super()._get_iterator()

    def close(self) -> None:
        """Give back every process and buffer now. The next `iter()` starts afresh."""
        ledger = ledger_of(self)
        for iterator in list(ledger.iterators):
            iterator.close()
        self._iterator = None
        finish_stopped(wait=lambda session: session.owner() is ledger)
        if ledger.reserve is not None:
            ledger.reserve.close()
            ledger.reserve = None

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def stats(self) -> Stats:
        """What the loop has waited for so far, and what to change. It prints as a report."""
        return Stats.of(ledger_of(self))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stoker_ledger"}
