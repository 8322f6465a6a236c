"""Signals, exit codes and stacks, on every platform. Any process."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from stoker.system import files
from stoker.system.memory import File

if sys.platform == "win32":
    from stoker.system import windows_signals as _platform
else:
    from stoker.system import posix_signals as _platform

KILLED = -getattr(signal, "SIGKILL", 9)
"""The exit code of a process that was killed."""
ENDED_ON_PURPOSE = -signal.SIGTERM, -signal.SIGINT

held, ticking, ask_for_stack = _platform.held, _platform.ticking, _platform.ask_for_stack
set_for_launcher, set_for_worker = _platform.set_for_launcher, _platform.set_for_worker
set_for_idle_worker = _platform.set_for_idle_worker

_streams: list[int] = []


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until a new process is on record.

    `held` is not enough: another thread takes the signal, and Python runs the handler in this one.
    """
    handler = signal.getsignal(signal.SIGINT)
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    caught: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _frame: caught.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if caught:
            handler(signal.SIGINT, None)


def cause_of(exitcode: int) -> str:
    """Programs match on the words for a signal, which are torch's."""
    if exitcode < 0:
        names = {-number: number.name for number in signal.Signals}
        return f"is killed by signal: {names.get(exitcode, -exitcode)}"
    crash = _platform.CRASHES.get(exitcode)
    return f"crashed ({crash})" if crash else f"ended with exit code {exitcode}"


def record_stacks(file: File, offset: int) -> None:
    """Write Python's stack there at a crash, and at `ask_for_stack`."""
    _streams.append(stream := files.to_python(file.descriptor))
    os.lseek(stream, offset, os.SEEK_SET)
    faulthandler.enable(stream)
    _platform.start_recording_stacks(stream)


def stop_recording_stacks() -> None:
    faulthandler.disable()
    _platform.stop_answering()
    while _streams:
        os.close(_streams.pop())


def present_handlers() -> list[Callable[[], object]]:
    """The calls that bring them back."""
    return [
        _platform.stop_timers,
        *(functools.partial(_set_handler, x, signal.getsignal(x)) for x in signal.valid_signals()),
    ]


def _set_handler(number: int, handler: Any) -> None:
    if signal.getsignal(number) is not handler:
        signal.signal(number, signal.SIG_DFL if handler is None else handler)
