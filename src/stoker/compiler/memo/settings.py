"""The versions and settings that a pure call depends on, besides its arguments. Any process."""

import contextlib
import functools
import locale
import platform
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.registry import Op
from stoker.fetch import native_threads

_READERS: list[Callable[[], Any]] = [*torch_internals.MODE_READERS, torch.is_inference_mode_enabled]
_ORDINARY = [*torch_internals.NO_MODES, False]
_WRITERS: list[Callable[[Any], Any]] = []
_COMPANIONS: dict[str, Callable[[], Any]] = {}
_SMALLEST = 5e-324


def add_setting(read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
    """Make a library's setting part of every key. `read` runs at each step, so it must be quick."""
    _READERS.append(read)
    _WRITERS.append(write)


def add_versions(package: str, describe: Callable[[], Any]) -> None:
    """Make the versions of what a package calls, such as a codec, part of its calls' keys."""
    _COMPANIONS[package] = describe


add_setting(np.geterr, lambda state: np.seterr(**state))
add_setting(torch.get_default_dtype, torch.set_default_dtype)
add_setting(torch.get_num_threads, torch.set_num_threads)
for _setting in torch_internals.kernel_settings():
    add_setting(*_setting)
add_setting(
    functools.partial(torch.is_autocast_enabled, "cpu"),
    functools.partial(torch.set_autocast_enabled, "cpu"),
)
add_setting(functools.partial((0.0).__eq__, _SMALLEST), torch.set_flush_denormal)


class Settings(NamedTuple):
    values: list[Any]
    text: str
    """The part of a key, or "" under settings with which no call is traced."""


def _read() -> list[Any]:
    return [read() for read in _READERS]


class SettingsWatch:
    """Gives the current settings, as the same object for as long as they stay the same."""

    def __init__(self) -> None:
        self._last = Settings([], "")
        self._slow: Any = None

    def begin_batch(self) -> None:
        """Look at the settings that are too slow to read at each step."""
        threads = max((x.get_num_threads() or 1 for x in native_threads.libraries()), default=1)
        if (slow := (threads, locale.getpreferredencoding(False))) != self._slow:
            self._slow, self._last = slow, Settings([], "")

    def current(self) -> Settings:
        if (values := _read()) != self._last.values:
            # NumPy's other ways to report an error are side effects, and autocast has a dtype.
            is_quiet = {"ignore", "warn", "raise"}.issuperset(np.geterr().values())
            is_usual = values[: len(_ORDINARY)] == _ORDINARY and not torch.is_autocast_enabled(
                "cpu"
            )
            self._last = Settings(values, f"{values} {self._slow}" * (is_quiet and is_usual))
        return self._last


@contextlib.contextmanager
def _restored(then: list[Any], now: list[Any]) -> Iterator[None]:
    count = len(_ORDINARY)
    with contextlib.ExitStack() as stack:
        if now[:count] != _ORDINARY:
            stack.enter_context(torch_internals.without_modes())
        for write, old, new in zip(_WRITERS, then[count:], now[count:], strict=False):
            if old != new:
                stack.callback(write, new)
                write(old)
        yield


def run_under(settings: Settings, step: Callable[[], Any]) -> Any:
    """Run a step that was deferred, as it would have run at the dataset's line."""
    if (now := _read()) == settings.values:
        return step()
    with _restored(settings.values, now):
        return step()


@functools.cache
def _machine() -> str:
    """Describe what makes libraries round otherwise on another machine that has the same files."""
    features = torch.backends.cpu.get_cpu_capability()
    return f"{sys.version} {sys.platform} {platform.machine()} {features}"


def version_of(op: Op) -> str | None:
    """Return the version of an entry's library, or None if that has none."""
    if op.is_builtin:
        return ""
    version = getattr(sys.modules.get(op.name.partition(".")[0]), "__version__", None)
    return None if version is None else str(version)


def label_of(op: Op) -> str | None:
    """Return the part of a key that names the function, or None if it has no version."""
    if (version := version_of(op)) is None:
        return None
    companions = _COMPANIONS.get(op.name.partition(".")[0], str)()
    return f"{op.name} {version} {companions} {np.__version__} {torch.__version__} {_machine()}"
