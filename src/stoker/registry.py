"""Every loader that the engine has run in this process, for `report`. Runs in the trainer."""

import html
import inspect
import os
import traceback
import weakref
from collections import deque
from typing import Any

import torch.utils.data as data

from stoker import ranks
from stoker.engine.context import LoaderContext
from stoker.engine.observations import circumstances_of, observe
from stoker.metrics import Circumstances, Metrics
from stoker.pools import is_users_module
from stoker.sizes import printable
from stoker.stats.report import Stats
from stoker.system import forks

_MAX_KEPT = 40
_BUILDERS = "timm.data.loader", "ultralytics.data.build", "transformers.trainer"
_IN_ORDER, _SHUFFLED = ", in order", ", shuffled"


def name_of(loader: data.DataLoader[Any], verb: str) -> str:
    """Return a name for the loader, from its dataset, the user's calling line and its order."""
    name = f"{type(loader).__name__} over {type(loader.dataset).__name__}"
    frame = inspect.currentframe()
    while frame is not None and (
        not is_users_module(frame.f_globals.get("__name__"))
        or (frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is loader)
    ):
        frame = frame.f_back
    if frame is not None:
        name += f", {verb} at {os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    rank, world = ranks.rank_and_world()
    return name + f", rank {rank}" * (world > 1) + _order_of(loader)


def _builder_of(loader: data.DataLoader[Any]) -> str:
    """Return who takes the options of a loader that is being iterated, for advice to name."""
    if hasattr(type(loader), "_stoker_options"):
        return "stoker"
    seeding = getattr(loader.worker_init_fn, "func", None)
    modules = {type(loader).__module__, getattr(seeding, "__module__", None)}
    modules |= {frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None)}
    return next((x.partition(".")[0] for x in _BUILDERS if x in modules), "torch")


def _order_of(loader: data.DataLoader[Any]) -> str:
    """Describe the order, which tells training from validation where one line makes both."""
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if isinstance(sampler, data.DistributedSampler):
        return _SHUFFLED if sampler.shuffle else _IN_ORDER
    if isinstance(sampler, (data.RandomSampler, data.WeightedRandomSampler)):
        return _SHUFFLED
    return _IN_ORDER if isinstance(sampler, data.SequentialSampler) else ""


class Report(dict[str, Stats]):
    """Each loader's `stats()`, by a descriptive name. The report prints as text."""

    def as_dict(self) -> dict[str, dict[str, Any]]:
        return {name: stats.as_dict() for name, stats in self.items()}

    def __repr__(self) -> str:
        parts = [f"{printable(name)}\n{stats}" for name, stats in self.items()]
        return "\n\n".join(parts) or (
            "stoker has run no loader in this process. Iterate over a stoker.DataLoader, or call "
            "stoker.patch() first."
        )

    def _repr_html_(self) -> str:
        parts = [f"<h4>{html.escape(name)}</h4>{x._repr_html_()}" for name, x in self.items()]
        return f'<div class="tex2jax_ignore">{"".join(parts) or repr(self)}</div>'


class _Registry:
    def __init__(self) -> None:
        self.disown()

    def disown(self) -> None:
        self._count = 0
        self._live = weakref.WeakKeyDictionary[LoaderContext, tuple[int, str]]()
        self._ended = deque[tuple[tuple[int, str], Metrics, Circumstances]](maxlen=_MAX_KEPT)

    def add(self, loader: data.DataLoader[Any], context: LoaderContext) -> None:
        if context not in self._live:
            self._count += 1
            label = self._live[context] = self._count, name_of(loader, "first read")
            ended, context.builder = self._ended, _builder_of(loader)

            def keep_figures(last: LoaderContext) -> None:
                """Keep only the figures, so that the dataset can be freed."""
                last.metrics.settle()
                ended.append((label, last.metrics, circumstances_of(last)))

            context.on_end = keep_figures
            forks.register(self)

    def report(self) -> Report:
        live = [(label, *observe(context)) for context, label in list(self._live.items())]
        report = Report()
        for (number, name), metrics, around in sorted(
            [*self._ended, *live], key=lambda entry: entry[0]
        ):
            report[f"{name} (loader {number})" if name in report else name] = Stats.of(
                metrics, around
            )
        return report


_registry = _Registry()
register = _registry.add


def report() -> Report:
    """Return the statistics of every loader in this process, including patched ones.

    The report also covers the last 40 loaders that no longer exist.
    """
    return _registry.report()
