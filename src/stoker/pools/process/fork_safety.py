"""Whether a fork of this process would lack threads or drivers. Runs in the fork server."""

import multiprocessing
import os
import sys
import threading
import time
import warnings

import torch

from stoker.system import host, processes

_BACKENDS = ("cuda", "xpu", "mps", "mtia")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # in a fork, jemalloc does their work in the caller
_TRIAL_SECONDS = 10
_LEAVING_SECONDS = 0.2
_BAD_FORK = 3

_DRIVER = "an import touched a GPU driver (torch.cuda.is_available() and device_count() do)"


def obstacle() -> str | None:
    """Why a fork would differ from a fresh interpreter, if it would."""
    if others := [one for one in threading.enumerate() if one is not threading.current_thread()]:
        return f"an import left the thread {others[0].name!r} running"
    if torch.cuda.is_initialized() or host.has_gpu_open():
        return _DRIVER
    # A pool that survives a fork, such as OpenBLAS's, does so by ending its threads before it.
    if (code := _trial_fork()) != 0:
        return _DRIVER if code == _BAD_FORK else "a trial fork failed"
    deadline = time.monotonic() + _LEAVING_SECONDS
    while _native_threads() > 0:
        if time.monotonic() > deadline:
            return "an import left native threads running (a big tensor operation starts OpenMP's)"
        time.sleep(0.005)  # a thread stays listed for a moment after it was joined
    return None


def _native_threads() -> int:
    harmless = sum(name in _HARMLESS_THREADS for name in host.thread_names())
    return processes.thread_count() - harmless - 1


def _trial_fork() -> int | None:
    trial = multiprocessing.get_context("fork").Process(target=_report_bad_fork)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads
            trial.start()
    except OSError:
        return None
    trial.join(_TRIAL_SECONDS)
    code = trial.exitcode
    trial.kill()
    trial.join()
    trial.close()
    return code


def _report_bad_fork() -> None:
    """torch says only in the child that a driver was started."""
    backends = (sys.modules.get(f"torch.{name}") for name in _BACKENDS)
    is_bad = any(getattr(backend, "_is_in_bad_fork", bool)() for backend in backends)
    os._exit(_BAD_FORK if is_bad else 0)
