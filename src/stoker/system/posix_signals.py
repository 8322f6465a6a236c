"""Signal handling for the launcher and the workers, on Linux and macOS. Any process."""

import _signal  # type: ignore[import-not-found]
import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from types import FrameType

from stoker.system import host
from stoker.system.memory import File
from stoker.system.termination import Terminated, die_of_sigterm

CRASHES: dict[int, str] = {}
_ALL = signal.valid_signals()
_STACK_SIGNAL = signal.SIGURG  # ignored until a worker registers a handler
# The public function builds an enum for each signal, which takes a millisecond in a new fork.
mask_signals: Callable[[int, Iterable[int]], set[int]] = _signal.pthread_sigmask


def overlook(_number: int, _frame: FrameType | None) -> None:
    """Ignore a signal. Unlike `SIG_IGN`, this is not inherited by programs that a dataset runs."""


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Block signals across a fork, so that the child cannot run its parent's handler."""
    before = mask_signals(signal.SIG_BLOCK, _ALL)
    try:
        yield
    finally:
        mask_signals(signal.SIG_SETMASK, before)


def set_for_launcher(wakeup: File) -> None:
    """Make the launcher survive every signal that the trainer may handle.

    The launcher exits by itself when the trainer does.
    """
    # Timers are not inherited, so a worker only gets these signals from a timer that it set itself.
    for number in _ALL - {signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF}:
        if callable(signal.getsignal(number)):
            signal.signal(number, overlook)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD):
        signal.signal(number, overlook)
    # The fork server has not imported the script, which may handle these in each worker.
    for number in (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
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


def start_recording_stacks(stream: int) -> None:
    faulthandler.register(_STACK_SIGNAL, stream)


def ask_for_stack(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(pid, _STACK_SIGNAL)
