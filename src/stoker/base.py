"""Putting stoker's engine behind any torch loader. Runs in the trainer."""

import dataclasses
from collections.abc import Callable
from numbers import Integral
from typing import Any, Literal, TypeVar

import torch.utils.data

from stoker.compiler.explain import Explanation
from stoker.engine.config import why_torchs_engine
from stoker.engine.context import LoaderContext
from stoker.engine.iterator import LoaderIterator
from stoker.engine.observations import observe
from stoker.options import OpenPrefetch, Options, WorkerCount, worker_count
from stoker.profiling.explanation import explain_loader
from stoker.registry import register
from stoker.sizes import format_arguments
from stoker.stats.report import Stats
from stoker.torch_internals import untraced

T_co = TypeVar("T_co", covariant=True)
Loader = TypeVar("Loader", bound="BaseLoader[Any]")

_TORCH_BEHAVIOUR = {
    "schedule": "static",
    "track_changes": False,
    "max_restarts": 0,
    "compile": False,
}
_TORCH_BEHAVIOUR |= {"cache_bytes": 0}

observers: list[Callable[[torch.utils.data.DataLoader[Any]], None]] = []
"""Callbacks that receive a stoker loader or a patched one, just before it makes an iterator."""


def notify_observers(loader: torch.utils.data.DataLoader[Any]) -> None:
    for observer in observers:
        observer(loader)


def context_of(loader: torch.utils.data.DataLoader[Any]) -> LoaderContext:
    context = vars(loader).get("_stoker_context")
    if context is None:
        context = vars(loader)["_stoker_context"] = LoaderContext()
    return context


@untraced
def engine_iterator(loader: torch.utils.data.DataLoader[Any], options: Options) -> LoaderIterator:
    if not options.is_dynamic(loader.num_workers):
        loader.check_worker_number_rationality()
    context = context_of(loader)
    register(loader, context)
    iterator = LoaderIterator(loader, options, context)
    context.iterators.add(iterator)
    return iterator


def refuse_options(options: Options, count: int, reason: str) -> None:
    """Raise if the loader has options that torch's own iterator cannot honour."""
    asked = {name: x for name, x in options.given().items() if _TORCH_BEHAVIOUR.get(name, ...) != x}
    if options.is_auto(count):
        asked["num_workers"] = "auto"
    if asked:
        listed = format_arguments(asked)
        raise ValueError(
            f"torch's own iterator runs {reason}, and cannot honour {listed}. Leave that out."
        )


class BaseLoader(torch.utils.data.DataLoader[T_co]):
    """A loader with stoker's engine but no `state_dict`, for loaders that frameworks rebuild."""

    # The engine reads this, so a subclass's attribute named like an option switches nothing on.
    _stoker_options = Options()

    def _options(self) -> Options:
        return self._stoker_options

    def _set_options(self, options: Options) -> None:
        """Store the options, also as public attributes unless a subclass uses the name."""
        before, own = self._options(), vars(self)
        for name in Options.names():
            was = getattr(before, name)
            if own.get(name, was) is was and not hasattr(type(self), name):
                own[name] = getattr(options, name)
        own["_stoker_options"] = options

    @property
    def num_workers(self) -> int:
        count: int = vars(self)["num_workers"]
        return count

    @num_workers.setter
    def num_workers(self, value: int | Literal["auto"]) -> None:
        count = worker_count(value)
        options = dataclasses.replace(self._options(), auto=isinstance(count, WorkerCount))
        vars(self).update(num_workers=int(count), _stoker_options=options)

    @property
    def prefetch_factor(self) -> int | None:
        factor: int | None = vars(self)["prefetch_factor"]
        return factor

    @prefetch_factor.setter
    def prefetch_factor(self, value: int | None) -> None:
        options = dataclasses.replace(self._options(), open_prefetch=type(value) is OpenPrefetch)
        factor = int(value) if isinstance(value, Integral) else value
        vars(self).update(prefetch_factor=factor, _stoker_options=options)

    def check_worker_number_rationality(self) -> None:
        # More workers than cores is what the dynamic schedule is for, when samples wait on I/O.
        if not self._options().is_dynamic(self.num_workers):
            super().check_worker_number_rationality()

    @untraced
    def _get_iterator(self) -> Any:
        notify_observers(self)
        if (reason := why_torchs_engine(self)) is None:
            return engine_iterator(self, self._options())
        refuse_options(self._options(), self.num_workers, reason)
        if (context := context_of(self)).checkpoint.loaded is not None:
            context.checkpoint.load(None)
            context.notices.add(f"torch's own iterator runs {reason}, so the epoch starts afresh.")
            context.notices.warn()
        return super()._get_iterator()

    @untraced
    def close(self) -> None:
        """Release every process and buffer now. The next `iter()` starts afresh."""
        context = context_of(self)
        for iterator in list(context.iterators):
            iterator.close()
        self._iterator = None
        context.resources.close()
        context.caching.close()

    def __enter__(self: Loader) -> Loader:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    @untraced
    def stats(self) -> Stats:
        """Return what the loop has waited for and what to change, which prints as a report."""
        return Stats.of(*observe(context_of(self)))

    @untraced
    def explain(self, *, profile: bool | None = None) -> Explanation:
        """Return what is compiled, line by line, and why the rest is not.

        For the lines, a subprocess reads a few samples. By default it does so only where the source
        proves that reading has no side effect. `profile=True` always does, and `False` never.
        """
        return explain_loader(self, self._options(), context_of(self), profile)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_stoker_context"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        # Older pickles have these facts on the two integers.
        if isinstance(count := state.get("num_workers"), WorkerCount):
            vars(self).setdefault("_stoker_options", vars(count).get("options", Options()))
            self.num_workers = count
        if isinstance(factor := state.get("prefetch_factor"), OpenPrefetch):
            self.prefetch_factor = factor
