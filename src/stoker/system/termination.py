"""Ending a worker on SIGTERM. Runs in the worker."""

import signal


class Terminated(BaseException):
    """SIGTERM, as an exception, so that the dataset's `finally` blocks release their locks."""


def obey_sigterm() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def die_of_sigterm() -> None:
    obey_sigterm()
    signal.raise_signal(signal.SIGTERM)
