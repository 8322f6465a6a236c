"""Which signals the launcher and the workers obey, and when the trainer does. Any process."""

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from stoker.system import host
from stoker.system.memory import File

KILLED = -getattr(signal, "SIGKILL", 9)
"""The exit code of a process that was killed."""
ENDED_ON_PURPOSE = -signal.SIGTERM, -signal.SIGINT
_ALL = signal.valid_signals()
_STACK_SIGNAL = getattr(signal, "SIGURG", 0)  # does nothing until a worker listens for it
# Without the public one's enum for each signal, which takes a millisecond in a fresh fork.
mask_signals: Callable[[int, Iterable[int]], set[int]] = getattr(_signal, "pthread_sigmask", ...)  # type: ignore[arg-type]


class Terminated(BaseException):
    """SIGTERM, as an exception, so that the dataset's `finally` blocks release their locks."""


def overlook(_number: int, _frame: FrameType | None) -> None:
    """Unlike `SIG_IGN`, a handler is not inherited by the programs that a dataset runs."""


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Hold signals across a fork, or the child could run its parent's handler."""
    before = mask_signals(signal.SIG_BLOCK, _ALL)
    try:
        yield
    finally:
        mask_signals(signal.SIG_SETMASK, before)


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


def set_for_launcher(wakeup: File) -> None:
    """The launcher goes when the trainer does, so it outlives whatever the trainer may handle."""
    # Timers are not inherited, so a worker only gets these signals from a timer that it set itself.
    for number in _ALL - {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}:
        if callable(signal.getsignal(number)):
            signal.signal(number, overlook)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, overlook)
    signal.set_wakeup_fd(wakeup.descriptor, warn_on_full_buffer=False)
    mask_signals(signal.SIG_SETMASK, ())


def set_for_worker(is_dismissed: Callable[[], object], trainer: int) -> None:
    worker = os.getpid()

    def on_sigterm(_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != worker:
            die_of_sigterm()
        # A job scheduler signals every process. A trainer that handles that may need more batches
        # to finish its step.
        if is_dismissed() or not host.handles_sigterm(trainer):
            raise Terminated

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, overlook)
    signal.signal(signal.SIGTERM, on_sigterm)
    mask_signals(signal.SIG_SETMASK, ())


def set_for_idle_worker() -> None:
    signal.signal(signal.SIGINT, overlook)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    mask_signals(signal.SIG_SETMASK, ())


def obey_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def die_of_sigterm() -> None:
    obey_sigterm()
    signal.raise_signal(signal.SIGTERM)


def name_of(exitcode: int) -> str:
    """The signal that a negative exit code stands for."""
    return {-number: number.name for number in signal.Signals}.get(exitcode, str(-exitcode))


def record_stacks(file: File, offset: int) -> None:
    """Write Python's stack there at a crash, and at `ask_for_stack`."""
    os.lseek(file.descriptor, offset, os.SEEK_SET)
    faulthandler.enable(file.descriptor)
    faulthandler.register(_STACK_SIGNAL, file.descriptor)


def stop_recording_stacks() -> None:
    faulthandler.disable()
    faulthandler.unregister(_STACK_SIGNAL)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, _STACK_SIGNAL)


@contextlib.contextmanager
def ticking(seconds: float, on_tick: Callable[[FrameType | None], None]) -> Iterator[None]:
    """Interrupt the main thread that often."""
    signal.signal(signal.SIGALRM, lambda _number, frame: on_tick(frame))
    signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
