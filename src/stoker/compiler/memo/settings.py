"""The versions and settings that a pure call depends on, besides its arguments. Any process."""

import contextlib
import functools
import locale
import platform
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash

from stoker import torch_internals
from stoker.compiler.registry import Op
from stoker.fetch import native_threads


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], Any] | None
    """None for a mode of torch. No call is traced while one is on."""


def _numpy_state() -> Setting:
    """Return NumPy's handling of errors. Since NumPy 2 it is one object, which is quick to read."""
    core = sys.modules.get("numpy._core._multiarray_umath")
    if (variable := getattr(core, "_extobj_contextvar", None)) is not None:
        return Setting(variable.get, variable.set)
    return Setting(np.geterr, lambda state: np.seterr(**state))


_FLUSHES_DENORMALS = Setting(functools.partial((0.0).__eq__, 5e-324), torch.set_flush_denormal)
NUMPY_SETTINGS = [_numpy_state(), _FLUSHES_DENORMALS]
"""All that NumPy's own functions depend on, if they get nothing but arrays and constants."""
_MODES = [*torch_internals.MODE_READERS, torch.is_inference_mode_enabled]
_NO_MODES = [*torch_internals.NO_MODES, False]
ALL_SETTINGS = [*NUMPY_SETTINGS, *(Setting(read, None) for read in _MODES)]
_COMPANIONS: dict[str, Callable[[], Any]] = {}


def add_setting(read: Callable[[], Any], write: Callable[[Any], Any]) -> None:
    """Make a library's setting part of the keys. `read` runs at each step, so it must be quick."""
    ALL_SETTINGS.append(Setting(read, write))


def add_versions(package: str, describe: Callable[[], Any]) -> None:
    """Make the versions of what a package calls, such as a codec, part of its calls' keys."""
    _COMPANIONS[package] = describe


add_setting(torch.get_default_dtype, torch.set_default_dtype)
add_setting(torch.get_num_threads, torch.set_num_threads)
for _setting in torch_internals.kernel_settings():
    add_setting(*_setting)
add_setting(
    functools.partial(torch.is_autocast_enabled, "cpu"),
    functools.partial(torch.set_autocast_enabled, "cpu"),
)


class Settings(NamedTuple):
    table: list[Setting]
    values: list[Any]
    text: str
    """The part of a key, or "" under settings with which no call is traced."""


def _has_modes() -> bool:
    return [read() for read in _MODES] != _NO_MODES


class SettingsWatch:
    """Gives the current values of those settings, as one object for as long as they last."""

    def __init__(self, table: list[Setting]) -> None:
        self._table, self._last = table, Settings(table, [], "")
        self._slow: Any = None

    def begin_batch(self, slow: Any) -> None:
        if slow != self._slow:
            self._slow, self._last = slow, Settings(self._table, [], "")

    def current(self) -> Settings:
        if (values := [read() for read, _ in self._table]) != self._last.values:
            # NumPy's other ways to report an error are side effects, and autocast has a dtype.
            is_usual = {"ignore", "warn", "raise"}.issuperset(np.geterr().values())
            if self._table is ALL_SETTINGS:
                is_usual = is_usual and not (_has_modes() or torch.is_autocast_enabled("cpu"))
            text = key_of(f"{np.geterr()} {np.getbufsize()} {values[1:]} {self._slow}")
            self._last = Settings(self._table, values, text * is_usual)
        return self._last


def slow_settings() -> Any:
    """Describe the settings that are too slow to read at each step."""
    threads = max((x.get_num_threads() or 1 for x in native_threads.libraries()), default=1)
    return threads, locale.getpreferredencoding(False)


def run_under(settings: Settings, step: Callable[..., Any], *arguments: Any) -> Any:
    """Run a step that was deferred, as it would have run at the dataset's line."""
    if (now := [read() for read, _ in settings.table]) == settings.values:
        return step(*arguments)
    with contextlib.ExitStack() as stack:
        if _has_modes():
            stack.enter_context(torch_internals.without_modes())
        for (_, write), old, new in zip(settings.table, settings.values, now, strict=False):
            if write is not None and old != new:
                stack.callback(write, new)
                write(old)
        return step(*arguments)


def key_of(text: str) -> str:
    return xxhash.xxh3_128_hexdigest(text.encode(errors="surrogatepass"))


@functools.cache
def _machine() -> str:
    """Describe what makes libraries round otherwise on another machine that has the same files."""
    features = torch.backends.cpu.get_cpu_capability()
    return f"{sys.version} {sys.platform} {platform.machine()} {features}"


def version_of(op: Op) -> str | None:
    """Return the version of an entry's library, or None if that has none."""
    if op.is_builtin:
        return ""
    version = getattr(sys.modules.get(op.package), "__version__", None)
    return None if version is None else str(version)


def label_of(op: Op) -> str | None:
    """Return the part of a key that names the function, or None if it has no version."""
    if (version := version_of(op)) is None:
        return None
    companions = _COMPANIONS.get(op.package, str)()
    versions = f"{version} {companions} {np.__version__} {torch.__version__}"
    return key_of(f"{op.name} {versions} {_machine()}")
