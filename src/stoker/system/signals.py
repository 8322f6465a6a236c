"""Which signals the launcher and the workers obey, and when the trainer does. Any process."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from types import FrameType

from stoker.fetch.progress import STOP, Progress, Stopped
from stoker.torch_internals import mask_signals

_ALL = signal.valid_signals()


class Terminated(Stopped):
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


def set_for_launcher(wakeup: int) -> None:
    """The launcher goes when the trainer does, so it outlives whatever the trainer may handle."""
    # Timers are not inherited, so a worker only gets these signals from a timer that it set itself.
    for number in _ALL - {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}:
        if callable(signal.getsignal(number)):
            signal.signal(number, overlook)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, overlook)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    mask_signals(signal.SIG_SETMASK, ())


def set_for_worker(progress: Progress, trainer: int) -> None:
    worker = os.getpid()

    def on_sigterm(_number: int, _frame: FrameType | None) -> None:
        if os.getpid() != worker:
            die_of_sigterm()
        # A job scheduler signals every process. A trainer that handles that may need more batches
        # to finish its step.
        if progress[STOP] or not _handles_sigterm(trainer):
            raise Terminated

    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, overlook)
    signal.signal(signal.SIGTERM, on_sigterm)
    mask_signals(signal.SIG_SETMASK, ())


def _handles_sigterm(pid: int) -> bool:
    """Where the system cannot tell, assume so: a trainer that dies takes its workers along."""
    try:
        with open(f"/proc/{pid}/status") as status:
            masks = [line.split()[1] for line in status if line.startswith(("SigCgt", "SigIgn"))]
    except OSError:
        return True
    return any(int(mask, 16) >> (signal.SIGTERM - 1) & 1 for mask in masks)


def die_of_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)
