"""Rules for reading whole files with Python, NumPy and torch. Any process.

A reader's result is a function of the file's bytes, so it is made from those, or found by them.
"""

import io
import os
import re
import zipfile
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.analysis.paths import is_path
from stoker.compiler.graph import records
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, materialise

_MODES = "rb", "r", "rt"
_MOST_BYTES = 256 << 20
_QUIET_ARRAY = re.compile(
    rb"\x93NUMPY\x01\0..\{'descr': '[<>|][biufc]\d+', 'fortran_order': \w+, 'shape': \([\d, ]*\)",
    re.DOTALL,
)
"""The header of an array of numbers. NumPy warns of some others, which a hit would not repeat."""
_USUAL_PICKLE = b"\x80\x02"
_np_load, _torch_load = np.load, torch.load


def open_(
    run: LazyRun, _function: Any, file: Any, mode: Any = "r", *rest: Any, **keywords: Any
) -> Prepared | None:
    if not is_path(file) or type(mode) is not str or mode not in _MODES:
        return None
    if len(rest) > 4 or "opener" in keywords or "closefd" in keywords:
        return None
    named = {name: materialise(value) for name, value in keywords.items()}
    return lambda: run.files.open(file, mode, *map(materialise, rest), **named)


def read(run: LazyRun, _function: Any, file: Any, /) -> Prepared | None:
    files = run.files
    if type(file) is not io.BufferedReader or type(file.raw) is not io.FileIO or file.closed:
        return None
    if files.cache is None or not file.seekable() or file.tell():
        return lambda: files.timed(file.read)
    run.deferred_steps += 1
    run.files_opened += 1
    source = files.recall(file, "bytes")
    if is_hit := source is not None and source.has_kept_bytes():
        file.seek(0, os.SEEK_END)
    else:
        source = files.read(file, "bytes")
        source.keep_bytes()
    assert source is not None
    source.count(is_hit=is_hit)
    return given(source.contents())


def _kept(source: Source | None, reader: str) -> memoryview | None:
    return None if source is None or source.cache is None else source.cache.get(source.key(reader))


def _value_of(files: Files, file: Any, reader: str, decode: Callable[[bytes], Any]) -> Any:
    if (record := _kept(source := files.recall(file, reader), reader)) is None:
        record = _kept(source := files.read(file, reader), reader)
    assert source is not None
    if record is not None:
        value = records.decode(record)
    elif (value := decode(source.contents())) is None:
        return None
    source.count(is_hit=record is not None)
    is_wanted = record is None and source.wants(len(source.contents()))
    parts = records.encode(value) if is_wanted else None
    if record is not None or (parts and source.keep(source.key(reader), parts)):
        source.remember()
    return value


def read_whole(
    run: LazyRun, path: Any, reader: str, decode: Callable[[bytes], Any], as_written: Prepared
) -> Prepared | None:
    """`reader` is all that the result depends on besides the file. `decode` may give None.

    Whatever goes wrong, the library's own function is called, and gives its own error.
    """
    files = run.files
    if not is_path(path) or torch_internals.has_modes():
        return None
    run.files_opened += 1
    if files.cache is not None or files.has_fetched(path):
        try:
            if os.path.isfile(path) and os.path.getsize(path) <= _MOST_BYTES:
                with files.open(path, "rb") as file:
                    value = _value_of(files, file, reader, decode)
                if value is not None:
                    run.deferred_steps += 1
                    return given(value)
        except Exception:
            return as_written
    return lambda: files.timed(as_written)


def load_array(
    run: LazyRun, _function: Any, file: Any, mmap_mode: Any = None, allow_pickle: Any = False
) -> Prepared | None:
    def decode(data: bytes) -> Any:
        return _np_load(io.BytesIO(data)) if _QUIET_ARRAY.match(data) else None

    if mmap_mode is not None or type(allow_pickle) is not bool or not is_path(file):
        return None
    if os.fspath(file).endswith(".npz"):  # which is read lazily
        return None
    reader = f"np.load {np.__version__}"
    return read_whole(run, file, reader, decode, lambda: _np_load(file, allow_pickle=allow_pickle))


def _is_quiet_checkpoint(data: bytes) -> bool:
    """torch warns of TorchScript and of other pickle protocols, which a hit would not repeat."""
    if not data.startswith(b"PK"):
        return data.startswith(_USUAL_PICKLE)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        with archive.open(names["data.pkl"]) as pickled:
            is_usual = pickled.read(2) == _USUAL_PICKLE
    # Without a byte order of its own, a file is read as a setting of torch says.
    return is_usual and "byteorder" in names and "constants.pkl" not in names


def load_tensors(
    run: LazyRun, _function: Any, f: Any, map_location: Any = None, **keywords: Any
) -> Prepared | None:
    def decode(data: bytes) -> Any:
        if not _is_quiet_checkpoint(data):
            return None
        # With no class allowed, a pickle runs none of the user's code.
        return _torch_load(io.BytesIO(data), map_location, weights_only=True)

    if map_location is not None and (type(map_location) is not str or map_location != "cpu"):
        return None
    if keywords.keys() - {"weights_only"} or not is_path(f) or torch_internals.loads_specially():
        return None
    if type(keywords.get("weights_only")) not in (bool, type(None)) or os.fspath(f).endswith(
        ".safetensors"
    ):
        return None
    reader = f"torch.load {torch.__version__} {map_location}"
    return read_whole(run, f, reader, decode, lambda: _torch_load(f, map_location, **keywords))
