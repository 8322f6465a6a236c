"""Keeping BLAS, OpenMP and OpenCV to one thread under the dynamic schedule. Any process.

The engine fills this rank's cores with workers, so a worker's share is one thread. It is one
however few workers there are, because float sums depend on the thread count and the data must not.
"""

import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import Any

_VARIABLES = (
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "MKL_NUM_THREADS",
    "BLIS_NUM_THREADS",
    "VECLIB_MAXIMUM_THREADS",
    "OPENCV_FOR_THREADS_NUM",
)


def _import_threadpoolctl() -> Any:
    """Its import sets a variable that would hide a clash of OpenMP libraries from the user."""
    was_set = "KMP_DUPLICATE_LIB_OK" in os.environ
    module = importlib.import_module("threadpoolctl")
    if not was_set:
        os.environ.pop("KMP_DUPLICATE_LIB_OK", None)
    return module


_threadpoolctl = _import_threadpoolctl()


@functools.lru_cache(maxsize=1)
def _search(_modules: int) -> list[Any]:
    return list(_threadpoolctl.ThreadpoolController().lib_controllers)


def libraries() -> list[Any]:
    """Those that are loaded. A search takes milliseconds, so only an import brings a new one."""
    return _search(len(sys.modules))


def _limit_opencv() -> Callable[[], None] | None:
    opencv = sys.modules.get("cv2")
    if opencv is None or not hasattr(opencv, "getNumThreads"):
        return None
    if (before := opencv.getNumThreads()) == 1:
        return None
    # 0 runs in the calling thread. 1 would also join the pool's threads, which a fork lacks.
    opencv.setNumThreads(0)
    return functools.partial(opencv.setNumThreads, before)


def limit_libraries() -> None:
    """Best before the fork of a worker, in which OpenBLAS would start its threads to set this."""
    for library in libraries():
        if library.get_num_threads() != 1:
            library.set_num_threads(1)


def limit_worker() -> None:
    """For good, and for libraries that are imported later too."""
    limit_libraries()
    _limit_opencv()
    os.environ.update(dict.fromkeys(_VARIABLES, "1"))


class OneThread:
    """For a batch that is loaded in the trainer, whose own counts come back afterwards."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], None]] = []

    def __enter__(self) -> None:
        for library in libraries():
            if (before := library.get_num_threads()) not in (1, None):
                library.set_num_threads(1)
                self._undo.append(functools.partial(library.set_num_threads, before))
        if (undo := _limit_opencv()) is not None:
            self._undo.append(undo)

    def __exit__(self, *_exception: object) -> None:
        while self._undo:
            self._undo.pop()()
