"""`per_worker`: a handle that each process opens for itself. Any process."""

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from stoker.data.decorated import rename_if_replaced
from stoker.system import forks
from stoker.transport.packing import exported

T = TypeVar("T")

_inherited: list[object] = []
"""The parent's handles, which a forked child neither uses nor drops.

Dropping a handle would close it, which can roll back the parent's transaction or write its buffered
data a second time.
"""


def per_worker(factory: Callable[[], T]) -> "PerWorker[T]":
    """Return a function that gives this process's own `factory()`, opened on first use.

    Call it wherever you need the handle: one that you store crosses a fork like any other object.
    A worker's handle is never closed, so flush or commit what you write there. The threads of a
    process share one handle, so SQLite may need `check_same_thread=False`. Under spawn, torch's own
    loader needs a factory that can be pickled, such as `functools.partial(h5py.File, path, "r")`.
    """
    if not callable(factory):
        raise TypeError(
            f"per_worker() takes a function that opens the handle, not a {type(factory).__name__}. "
            "Write, for example, per_worker(functools.partial(h5py.File, path))."
        )
    return PerWorker(factory)


class PerWorker(Generic[T]):
    """The result of `per_worker`. The threads of a process share one handle."""

    def __init__(self, factory: Callable[[], T]) -> None:
        self._factory = factory
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._opened: tuple[T] | None = None
        self._lock = threading.RLock()
        forks.register(self)

    def __call__(self) -> T:
        if (opened := self._opened) is None:
            with self._lock:
                opened = self._opened = self._opened or (self._open(),)
        return opened[0]

    def _open(self) -> T:
        try:
            return self._factory()
        except Exception as error:
            # LMDB will not open a path while an inherited environment for it is alive. Its
            # objects know when they are in a fork, and then leave the parent's state alone.
            if not (_is_lmdb(error) and "already open" in str(error) and _inherited):
                raise
        _inherited[:] = [handle for handle in _inherited if not _holds_lmdb(handle)]
        gc.collect()
        return self._factory()

    def close(self) -> None:
        """Close this process's handle, if it has one. The next call opens another."""
        with self._lock:
            opened, self._opened = self._opened, None
        if opened and callable(close := getattr(opened[0], "close", None)):
            close()

    def disown(self) -> None:
        _inherited.extend(self._opened or ())
        self._start_afresh()

    def __reduce__(self) -> tuple[Any, ...]:
        rename_if_replaced(self._factory, self, "_factory")
        # Pickle the factory as state, since it may be a method of the dataset that holds us.
        return PerWorker, (None,), {"_factory": _picklable(self._factory)}

    def __repr__(self) -> str:
        return f"per_worker({self._factory!r})"

    def _stoker_parts(self) -> tuple[str, ...]:
        return ()


def _picklable(factory: Callable[[], Any]) -> Callable[[], Any]:
    """Adapt the factory for torch's loader, whose pickler cannot find a type like `lmdb.open`."""
    if type(factory) is functools.partial and (export := exported(factory.func)):
        return functools.partial(export, *factory.args, **factory.keywords)
    return exported(factory) or factory


def _is_lmdb(value: object) -> bool:
    kind = type(value)
    return kind.__module__.partition(".")[0] == "lmdb" or (
        kind.__module__ == "builtins" and kind.__name__ in ("Environment", "Transaction", "Cursor")
    )


def _holds_lmdb(handle: object, depth: int = 3) -> bool:
    """Return whether the handle is an LMDB object, or a small wrapper around one."""
    if _is_lmdb(handle):
        return True
    parts = gc.get_referents(handle) if depth and not isinstance(handle, type) else ()
    return any(_holds_lmdb(part, depth - 1) for part in parts)
