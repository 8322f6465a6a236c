"""Iterating over a loader with other settings. Runs in a trial's process."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

from stoker.base import BaseLoader, engine_iterator
from stoker.frameworks.patching import TorchLoader, options_for, options_in_force, torch_iterator
from stoker.options import Options
from stoker.sizes import counted


class TrialSetting(NamedTuple):
    engine: str
    """Either "torch" or "stoker"."""
    workers: int | str
    dynamic: bool = False
    compiles: bool = True
    caches: bool = False

    def __str__(self) -> str:
        count = counted(self.workers, "worker") if isinstance(self.workers, int) else '"auto"'
        return f"{self.engine} at {count}" + " with the cache" * self.caches


def own_options(loader: TorchLoader[Any]) -> Options | None:
    """Return the options that the script gives this loader, or None if it leaves it to torch."""
    return loader._options() if isinstance(loader, BaseLoader) else options_in_force()


def trial_options(loader: TorchLoader[Any], setting: TrialSetting) -> Options:
    own, is_auto = own_options(loader) or Options(track_changes=False), setting.workers == "auto"
    options = dataclasses.replace(
        own,
        auto=is_auto,
        open_prefetch=is_auto,
        schedule="dynamic" if setting.dynamic else None,
        compile=own.compile and setting.compiles,
        cache_bytes=(own.cache_bytes or "auto") if setting.caches or is_auto else None,
        cache_dir=None,  # its records would turn a first epoch into a later one
        cache_dir_bytes=None,
        device=None,  # CUDA does not survive the fork
        device_transform=None,
    )
    return options_for(loader, options)


def iterate(
    loader: TorchLoader[Any], setting: TrialSetting, *, persistent: bool = False
) -> Iterator[Any]:
    """Iterate with the given settings. This modifies the loader, so call it in a subprocess."""
    count = 1 if setting.workers == "auto" else int(setting.workers)
    prefetch = (loader.prefetch_factor or 2) if count else None
    vars(loader).update(num_workers=count, prefetch_factor=prefetch, pin_memory=False)
    vars(loader).update(persistent_workers=persistent, timeout=loader.timeout if count else 0)
    if setting.engine == "torch":
        return torch_iterator(loader)  # type: ignore[no-any-return]
    return engine_iterator(loader, trial_options(loader, setting))
