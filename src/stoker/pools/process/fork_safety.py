"""Checks whether a fork of this process would differ from a new one. Runs in the fork server."""

import multiprocessing
import os
import sys
import time
import warnings

from stoker.system import host, processes

_BACKENDS = ("cuda", "xpu", "mps", "mtia")
_HARMLESS_THREADS = ("jemalloc_bg_thd",)  # in a fork, jemalloc does their work in the caller
_TRIAL_SECONDS = 10
_LEAVING_SECONDS = 0.2
_BAD_FORK = 3


class ForkSafety:
    """Compares the process with its state when this object was created."""

    def __init__(self) -> None:
        self._descriptors, self._mappings = host.open_descriptors(), _shared_mappings()

    def obstacle(self) -> str | None:
        """Return why forking is unsafe, as a phrase that follows "the import", or None if safe."""
        if left := host.open_descriptors().items() - self._descriptors.items():
            return f"leaves {min(left)[1]} open"
        if _shared_mappings() - self._mappings:
            return "maps shared memory"
        if processes.has_children():
            return "leaves a process running"
        # A thread pool that is safe to fork, such as OpenBLAS's, ends its threads before a fork.
        if (code := _trial_fork()) != 0:
            return "touches a GPU driver" if code == _BAD_FORK else "makes a trial fork fail"
        deadline = time.monotonic() + _LEAVING_SECONDS
        while _native_threads() > 0:
            if time.monotonic() > deadline:
                return "leaves native threads running"
            time.sleep(0.005)  # a thread stays listed for a moment after it was joined
        return None


def _shared_mappings() -> set[int]:
    return {region.start for region in host.regions() if region.access == "rw-s"}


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
    """Exit with a code that says whether a GPU driver was started. torch only tells a child."""
    backends = (sys.modules.get(f"torch.{name}") for name in _BACKENDS)
    is_bad = any(getattr(backend, "_is_in_bad_fork", bool)() for backend in backends)
    os._exit(_BAD_FORK if is_bad or host.has_gpu_open() else 0)
