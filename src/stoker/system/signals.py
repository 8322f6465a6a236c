"""Signals, exit codes and stacks, on every platform. Any process."""

import contextlib
import faulthandler
import os
import signal
import sys
import threading
from collections.abc import Iterator

from stoker.system import files
from stoker.system.memory import File

if sys.platform == "win32":
    from stoker.system import windows_signals as _platform
else:
    from stoker.system import posix_signals as _platform

KILLED = -getattr(signal, "SIGKILL", 9)
"""The exit code of a process that was killed."""
ENDED_ON_PURPOSE = -signal.SIGTERM, -signal.SIGINT

held, ask_for_stack = _platform.held, _platform.ask_for_stack
set_for_launcher, set_for_worker = _platform.set_for_launcher, _platform.set_for_worker
set_for_idle_worker = _platform.set_for_idle_worker


@contextlib.contextmanager
def uninterrupted() -> Iterator[None]:
    """Defer Ctrl-C until the block ends, so that a new process is always recorded.

    `held` is not enough: another thread receives the signal, and Python runs the handler in this
    one.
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
    """Describe an exit code. The wording for a signal is torch's, since programs match on it."""
    if exitcode < 0:
        names = {-number: number.name for number in signal.Signals}
        return f"is killed by signal: {names.get(exitcode, -exitcode)}"
    crash = _platform.CRASHES.get(exitcode)
    return f"crashed ({crash})" if crash else f"ended with exit code {exitcode}"


def record_stacks(file: File, offset: int) -> None:
    """Arrange to write Python's stack to the file at a crash, and at `ask_for_stack`."""
    stream = files.to_python(file.descriptor)
    os.lseek(stream, offset, os.SEEK_SET)
    faulthandler.enable(stream)
    _platform.start_recording_stacks(stream)
