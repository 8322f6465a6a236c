"""Callbacks that log a training loader's figures to the framework's loggers. Runs in the trainer.

Each class is created on first access, so that only its own framework is imported.
"""

import functools
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from stoker.base import context_of
from stoker.frameworks.wrapping import wrap_on_import
from stoker.introspect import walk
from stoker.warn import StokerWarning, warn_user

if TYPE_CHECKING:
    LightningCallback: Any
    TransformersCallback: Any

__all__ = ["LightningCallback", "TransformersCallback"]


class _Readings:
    _has_warned = False

    def __init__(self) -> None:
        self._before: list[float] = [0, 0, 0, 0]

    def since_last(self, loaders: Iterable[Any]) -> dict[str, float]:
        """Return the figures since the last call. Loaders that stoker does not run are ignored."""
        contexts = [x for x in map(context_of, loaders) if x.metrics.epochs]
        if not contexts and not self._has_warned:
            self._has_warned = True
            warn_user(
                "stoker's callback has nothing to log, since stoker does not run the training "
                "loader. Pass a stoker.DataLoader, or call stoker.patch() before training.",
                StokerWarning,
            )
        uses = [use for x in contexts if (use := x.caching.use())]
        totals = [
            sum(x.metrics.waited for x in contexts),
            max((x.metrics.waited + x.metrics.stepped for x in contexts), default=0),
            sum(use.hits for use in uses),
            sum(use.hits + use.misses for use in uses),
        ]
        if totals[1] < self._before[1]:  # the framework has rebuilt its loaders
            self._before = [0, 0, 0, 0]
        waited, seconds, hits, reads = (a - b for a, b in zip(totals, self._before, strict=True))
        self._before = totals
        if not seconds:
            return {}
        figures = {
            "stoker/waiting_share": min(1.0, waited / seconds),
            "stoker/workers": float(sum(x.metrics.workers for x in contexts)),
        }
        return figures | ({"stoker/cache_hit_share": hits / reads} if reads > 0 else {})


def _loaders_in(value: Any) -> list[Any]:
    if walk.container_type(value):
        parts = value.values() if isinstance(value, dict) else value
        return [loader for part in parts for loader in _loaders_in(part)]
    loader = getattr(value, "base_dataloader", value)  # Accelerate wraps it
    return [loader] if "_stoker_context" in getattr(loader, "__dict__", ()) else []


def _lightning() -> type:
    names = "lightning", "pytorch_lightning"
    name = next(
        (x for x in names if x in sys.modules),
        next(filter(importlib.util.find_spec, names), names[0]),
    )
    base: Any = importlib.import_module(name).Callback

    class LightningCallback(base):  # type: ignore[misc]
        """Logs the training loaders' figures every `log_every_n_steps` batches."""

        def __init__(self) -> None:
            self._readings = _Readings()

        def on_train_batch_end(self, trainer: Any, module: Any, *_batch: Any) -> None:
            every, progress = trainer.log_every_n_steps, trainer.fit_loop.epoch_loop.total_batch_idx
            if every and (progress + 1) % every == 0:
                figures = self._readings.since_last(_loaders_in(trainer.train_dataloader))
                module.log_dict(figures, on_step=True, on_epoch=False, batch_size=1)

    return LightningCallback


def _transformers() -> type:
    base: Any = importlib.import_module("transformers").TrainerCallback

    class TransformersCallback(base):  # type: ignore[misc]
        """Adds the training loader's figures to each log of the training loss."""

        def __init__(self) -> None:
            self._readings = _Readings()

    def on_log(log: Callable[..., Any], handler: Any, *given: Any, **named: Any) -> Any:
        """Add the figures before any callback runs, since the trainer's own loggers go first."""
        _, state, _, logs = *given, *named.values()
        for callback in handler.callbacks:
            if isinstance(callback, TransformersCallback) and "loss" in logs:
                figures = callback._readings.since_last(_loaders_in(handler.train_dataloader))
                for entry in logs, *state.log_history[-1:]:
                    entry.update(figures)
        return log(handler, *given, **named)

    wrap_on_import("transformers.trainer_callback", "CallbackHandler.on_log", on_log)
    return TransformersCallback


@functools.cache
def __getattr__(name: str) -> type:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    kind = _lightning() if name == "LightningCallback" else _transformers()
    kind.__qualname__ = name  # so that it pickles
    return kind
