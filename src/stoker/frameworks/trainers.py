"""Builds the loaders that a framework's trainer has not built yet. Runs in the trainer."""

import inspect
import sys
from typing import Any

_LIGHTNING = "lightning.pytorch.trainer.trainer", "pytorch_lightning.trainer.trainer"


def _caller(*modules: str) -> Any:
    """Return the `Trainer` of one of those modules that is on the call stack, or None."""
    kinds = tuple(sys.modules[name].Trainer for name in modules if name in sys.modules)
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(found := frame.f_locals.get("self"), kinds):
            return found
        frame = frame.f_back
    return None


def is_in_trainer() -> bool:
    return _caller(*_LIGHTNING, "transformers.trainer") is not None


def _of_lightning(trainer: Any) -> list[Any]:
    sources = [x for x in (trainer.datamodule, trainer.lightning_module) if x is not None]
    built = {
        "train_dataloader": trainer.train_dataloader,
        "val_dataloader": trainer.val_dataloaders,
    }
    loaders = []
    for name in (name for name, loader in built.items() if loader is None):
        hooks = [getattr(source, name) for source in sources]
        # The base class's hook only raises.
        own = [x for x in hooks if not getattr(x, "__qualname__", "").startswith("DataHooks.")]
        loaders += [hook() for hook in own[:1]]
    return loaders


def _of_transformers(trainer: Any) -> list[Any]:
    if isinstance(datasets := trainer.eval_dataset, dict):
        return [trainer.get_eval_dataloader(name) for name in datasets]
    return [] if datasets is None else [trainer.get_eval_dataloader()]


def build_later_loaders() -> list[Any]:
    """Call the user's hooks to build the missing training and validation loaders."""
    if (trainer := _caller(*_LIGHTNING)) is not None and trainer.state.fn == "fit":
        return _of_lightning(trainer)
    if (trainer := _caller("transformers.trainer")) is not None and trainer.is_in_train:
        return _of_transformers(trainer)
    return []
