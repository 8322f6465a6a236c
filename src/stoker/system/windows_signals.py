"""The Windows version of `posix_signals.py`. The only signal there is Ctrl-C. Any process."""

import _thread
import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable

from stoker.system import win32
from stoker.system.memory import File

CRASHES = {0xC0000005: "access violation", 0xC00000FD: "stack overflow", 0xC0000409: "abort"}
held = contextlib.nullcontext


def set_for_launcher(_wakeup: File) -> None:
    raise NotImplementedError("On Windows the launcher is a thread of the trainer.")


def set_for_idle_worker() -> None:
    """Ignore Ctrl-C. Every process of a console receives it, but only the trainer should react."""
    for number in signal.SIGINT, vars(signal)["SIGBREAK"]:
        signal.signal(number, signal.SIG_IGN)


def set_for_worker(_is_dismissed: Callable[[], object], _trainer: int) -> None:
    set_for_idle_worker()


def _stack_event(pid: int) -> File:
    return File(win32.CreateEvent(None, False, False, f"Local\\stoker-stack-{pid}"))


def start_recording_stacks(stream: int) -> None:
    """Start a thread that answers `ask_for_stack`. Code that holds the GIL delays the answer."""

    def answer(event: File) -> None:
        while win32.wait_for_any([event.descriptor], win32.FOREVER):
            faulthandler.dump_traceback(stream)

    _thread.start_new_thread(answer, (_stack_event(os.getpid()),))


def ask_for_stack(pid: int) -> None:
    event = _stack_event(pid)
    win32.SetEvent(event.descriptor)
