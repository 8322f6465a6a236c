"""stoker's own options, and `AUTO`. Runs in the trainer."""

import dataclasses
import importlib.util
import operator
import os
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from stoker import ranks
from stoker.devices import check_device
from stoker.sizes import parse_size

Schedule = Literal["static", "dynamic"]
OnError = Literal["raise", "skip"]
Cluster = Literal["ray"]


def _refuse(name: str, value: object, allowed: str) -> NoReturn:
    raise ValueError(f"{name} must be {allowed}, not {value!r}.")


def _is_count(value: object, minimum: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= minimum


@dataclass(frozen=True)
class Options:
    """The options that stoker adds to torch's, as the user gave them."""

    schedule: Schedule | None = None
    threads: int = 1
    prefetch_bytes: int | float | str | None = None
    exclude: Collection[str] = ()
    track_changes: bool = True
    on_error: OnError = "raise"
    max_restarts: int | None = None
    device: Any = None
    device_transform: Callable[[Any], Any] | None = None
    cluster: Cluster | None = None
    compile: bool = True
    cache_bytes: int | float | str | None = None
    cache_dir: str | os.PathLike[str] | None = None
    cache_dir_bytes: int | float | str | None = None
    auto: bool = False
    """Whether `num_workers` was `"auto"`. The loader's attribute is a plain count."""
    open_prefetch: bool = False
    """Whether `prefetch_factor` was left out, so that the loader's attribute is torch's default."""

    @classmethod
    def names(cls) -> list[str]:
        """Return the names of the options that are keyword arguments of the loader."""
        fields = dataclasses.fields(cls)
        return [field.name for field in fields if field.name not in ("auto", "open_prefetch")]

    def __post_init__(self) -> None:
        if self.schedule not in (None, "static", "dynamic"):
            _refuse("schedule", self.schedule, '"static", "dynamic" or None')
        if not _is_count(self.threads, 1):
            _refuse("threads", self.threads, "an integer of 1 or more")
        if self.prefetch_bytes is not None:
            parse_size(self.prefetch_bytes, "prefetch_bytes")
        if not isinstance(self.exclude, Collection) or not all(
            isinstance(name, str) for name in self.exclude
        ):
            _refuse("exclude", self.exclude, 'a list of attribute names, such as ["db", "a.b"]')
        if not isinstance(self.track_changes, bool):
            _refuse("track_changes", self.track_changes, "True or False")
        if not isinstance(self.compile, bool):
            _refuse("compile", self.compile, "True or False")
        if self.cache_bytes not in (None, "auto", 0) or self.cache_bytes is False:
            parse_size(self.cache_bytes, 'cache_bytes, unless it is "auto" or 0 for no cache,')
        if self.cache_dir is not None and not (
            isinstance(self.cache_dir, (str, os.PathLike)) and os.fspath(self.cache_dir)
        ):
            _refuse("cache_dir", self.cache_dir, "the path of a local folder, or None")
        if self.cache_dir_bytes is not None:
            parse_size(self.cache_dir_bytes, "cache_dir_bytes")
            if self.cache_dir is None:
                raise ValueError("cache_dir_bytes caps a folder, so pass cache_dir= too.")
        if self.on_error not in ("raise", "skip"):
            _refuse("on_error", self.on_error, '"raise" or "skip"')
        if self.max_restarts is not None and not _is_count(self.max_restarts, 0):
            _refuse("max_restarts", self.max_restarts, "None or an integer of 0 or more")
        if self.device is not None:
            check_device(self.device)
        if self.device_transform is not None and not callable(self.device_transform):
            _refuse("device_transform", self.device_transform, "a function of one batch")
        if self.cluster not in (None, "ray"):
            _refuse("cluster", self.cluster, '"ray" or None')
        if self.cluster and importlib.util.find_spec("ray") is None:
            raise ModuleNotFoundError(
                'cluster="ray" needs Ray, which is not installed. Run `pip install ray`, or '
                '`pip install ".[ray]"` in a clone of stoker.',
                name="ray",
            )

    @property
    def excluded(self) -> tuple[str, ...]:
        return (self.exclude,) if isinstance(self.exclude, str) else tuple(self.exclude)

    def is_auto(self, count: int) -> bool:
        return self.auto or getattr(count, "auto", False)

    def is_dynamic(self, count: int) -> bool:
        return self.schedule == "dynamic" or self.is_auto(count)

    def caches_in_memory(self, count: int) -> bool:
        return self.is_auto(count) if self.cache_bytes is None else self.cache_bytes != 0

    def has_cache(self, count: int) -> bool:
        return self.caches_in_memory(count) or self.cache_dir is not None

    def given(self) -> dict[str, Any]:
        """Return the options that differ from their defaults."""
        values = {name: getattr(self, name) for name in self.names()}
        return {name: value for name, value in values.items() if value != getattr(Options, name)}

    def check(self, count: int, *, stream: bool) -> None:
        """Raise if an option conflicts with the worker count or the kind of dataset."""
        if self.is_auto(count) and self.schedule == "static":
            raise ValueError(
                'num_workers="auto" changes the worker count, and under schedule="static" that '
                'would change the data. Use "auto" with schedule="dynamic" or None, or an integer '
                "with either schedule."
            )
        if self.cluster and not count and not self.is_auto(count):
            raise ValueError(
                'cluster="ray" says where the workers run, but num_workers=0 starts none. Pass '
                'num_workers="auto" or a count.'
            )
        if stream and self.on_error == "skip":
            raise ValueError(
                'An IterableDataset cannot use on_error="skip", because its iterator dies with '
                "the error. Catch the error inside its __iter__ instead."
            )
        if stream and self.threads > 1:
            raise ValueError(
                "An IterableDataset is read one sample at a time, so threads must be 1. Use more "
                "workers, or a map-style dataset."
            )


class WorkerCount(int):
    """The class of `AUTO`. Older pickled loaders hold one too, with their options on it."""

    auto = True


class OpenPrefetch(int):
    """A `prefetch_factor` left to `"auto"`, on its way into a loader. Older pickles hold it."""


def auto_count() -> WorkerCount:
    """Return a count that means "auto". As an `int`, it is this rank's share of the cores."""
    return WorkerCount(max(1, round(ranks.cores_for_rank())))


def worker_count(value: Any) -> int:
    """Return `num_workers` as a plain `int`, or as a `WorkerCount` for `"auto"`."""
    if isinstance(value, str) or not hasattr(value, "__index__"):
        if value != "auto":
            _refuse("num_workers", value, 'an integer of 0 or more, or "auto"')
        return auto_count()
    return WorkerCount(value) if getattr(value, "auto", False) else operator.index(value)


AUTO = auto_count()
"""`"auto"`, for code that wants an `int`."""
