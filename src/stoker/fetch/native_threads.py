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
    """Import threadpoolctl without its variable that hides a clash of OpenMP libraries."""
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
    """Return the loaded thread pools. The slow search is repeated only after an import."""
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
    """Limit the loaded libraries, best before a fork: OpenBLAS starts its threads to do so."""
    for library in libraries():
        if library.get_num_threads() != 1:
            library.set_num_threads(1)


def limit_worker() -> None:
    """Limit this process for good, including libraries that are imported later."""
    limit_libraries()
    _limit_opencv()
    os.environ.update(dict.fromkeys(_VARIABLES, "1"))


class OneThread:
    """Limits the libraries while the trainer loads a batch, and restores them afterwards."""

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
