"""Ends a spawned worker, or a fork of the fork server in the same way. Runs in the worker."""

import atexit
import contextlib
import gc
import io
import os
import types
from typing import Any, NoReturn

from stoker import torch_internals
from stoker.system import forks, host, processes
from stoker.system.connections import is_socket

_FILES = io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.TextIOWrapper
_FILES += io.BytesIO, io.StringIO  # type: ignore[assignment]


def end(code: int) -> NoReturn:
    """Run the exit handlers, and finalize the interpreter if that would do anything.

    Finalizing an interpreter that has imported torch takes a quarter of a second. Its only visible
    effects come from `__del__` methods, and from libraries that close their files.
    """
    atexit._run_exitfuncs()
    release_dataset()
    forks.flush_output()
    if not all(map(_needs_no_finalizer, _finalizable())) or host.writes_to_files():
        gc.unfreeze()
        processes.finalize_and_exit(code)
    host.flush_c_streams()
    os._exit(code)


def release_dataset() -> None:
    """Drop the dataset by its reference count, and flush the files that remain open.

    The garbage collector would finalize files in any order, and a buffer loses its data if the file
    under it is closed first.
    """
    gc.collect()  # collect stoker's own cycles while the worker info still holds the dataset
    torch_internals.clear_worker_info()
    for file in [one for one in gc.get_objects() if type(one) in _FILES]:
        with contextlib.suppress(OSError, ValueError):  # the file is closed
            file.flush()


def _finalizable() -> list[Any]:
    """Return the objects created since the fork that have a `__del__`, except stoker's own."""
    objects = gc.get_objects()  # the fork server's own are frozen, and so not listed
    kinds = {
        kind
        for kind in set(map(type, objects))
        if any("__del__" in vars(base) for base in kind.__mro__)
        and not str(kind.__module__).startswith("stoker.")
    }
    return [one for one in objects if type(one) in kinds]


def _needs_no_finalizer(value: object) -> bool:
    """Return whether the system's clean-up at exit does all that finalizing the object would."""
    is_spent = isinstance(value, types.GeneratorType) and value.gi_frame is None
    return is_spent or type(value) in _FILES or is_socket(type(value))
