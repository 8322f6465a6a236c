"""Ending a process on SIGTERM. Runs in the worker, and in the doctor."""

import contextlib
import signal
from collections.abc import Iterator


class Terminated(BaseException):
    """SIGTERM, as an exception, so that the dataset's `finally` blocks release their locks."""


def obey_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def die_of_sigterm() -> None:
    obey_sigterm()
    signal.raise_signal(signal.SIGTERM)


@contextlib.contextmanager
def sigterm_interrupts() -> Iterator[None]:
    """Have SIGTERM raise `KeyboardInterrupt`, so that `finally` blocks run."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
