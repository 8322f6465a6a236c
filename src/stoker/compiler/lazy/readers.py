"""Reading whole files through the cache. Any process.

A reader's result is a function of its file's contents, so it is a `Call` node over those. An entry
with the effect `reads_file` needs nothing more: on a miss, the library reads the file by its name.
An entry with a *decoder* computes the result from the bytes in hand, which spares two more reads.
"""

import contextlib
import functools
import inspect
import io
import os
import pathlib
import re
import zipfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.analysis.values import is_path
from stoker.compiler.graph import calls, records
from stoker.compiler.graph.nodes import Node, ValueSpec, leaf
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.values import Prepared, given, materialise
from stoker.compiler.registry import OPS, Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

Decode = Callable[[bytes], Any]
"""Computes a reader's result from a file's contents, or returns None to leave it to the library."""

_READING_MODES = "rb", "r", "rt"
_MAX_BYTES = 256 << 20
_MAX_UNUSED_BYTES = 1 << 20
"""A reader that returns only a small part of a bigger file is not worth reading all of it for."""
_ANY_VALUE = ValueSpec(object)
_QUIET_ARRAY = re.compile(
    rb"\x93NUMPY\x01\0..\{'descr': '[<>|][biufc]\d+', 'fortran_order': \w+, 'shape': \([\d, ]*\)",
    re.DOTALL,
)
"""The header of an array of numbers. NumPy warns of some others, which a hit would not repeat."""
_USUAL_PICKLE = b"\x80\x02"
_np_load, _torch_load = np.load, torch.load


def open_(
    run: "LazyRun", _function: Any, file: Any, mode: Any = "r", *rest: Any, **keywords: Any
) -> Prepared | None:
    if not is_path(file) or type(mode) is not str or mode not in _READING_MODES:
        return None
    if len(rest) > 4 or "opener" in keywords or "closefd" in keywords:
        return None
    named = {name: materialise(value) for name, value in keywords.items()}
    return lambda: run.files.open(file, mode, *map(materialise, rest), **named)


def read(run: "LazyRun", _function: Any, file: Any, /) -> Prepared | None:
    files = run.files
    if type(file) is not io.BufferedReader or type(file.raw) is not io.FileIO or file.closed:
        return None
    if files.cache is None or not file.seekable() or file.tell():
        return lambda: files.timed(file.read)
    run.deferred_steps += 1
    source = files.recall(file, "bytes")
    if is_hit := source is not None and source.has_kept_bytes():
        file.seek(0, os.SEEK_END)
    else:
        source = files.read(file, "bytes")
        source.keep_bytes()
    assert source is not None
    source.count(is_hit=is_hit)
    return given(source.contents())


def decoded_by(decoder: Callable[..., Decode | None]) -> Callable[..., Prepared | None]:
    """Return the lowering for a reader, given a function from its arguments to its `Decode`."""

    def lower(run: "LazyRun", function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            decode = decoder(*arguments, **keywords)
        except TypeError:  # the library has other parameters, or its own error for these
            return None
        return decode and read_file(run, OPS[id(function)], arguments, keywords, decode, decoder)

    return lower


@functools.cache
def _parameter_name(function: Any, position: int) -> str | None:
    with contextlib.suppress(TypeError, ValueError, IndexError):
        return [*inspect.signature(function).parameters][position]
    return None


def read_file(
    run: "LazyRun", op: Op, arguments: Any, keywords: Any, decode: Any = None, decoder: Any = None
) -> Prepared | None:
    """Prepare a call of a reader. Return None unless it names its file by a plain path."""
    assert op.effect is not None and op.effect.reads_file is not None
    files, rest, named = run.files, [*arguments], dict(keywords)
    if (position := op.effect.reads_file) < len(rest):
        path = rest.pop(position)
    else:
        path = named.pop(_parameter_name(decoder or op.function, position), None)
    if not is_path(path) or torch_internals.has_modes() or (op.requires and decode is None):
        return None
    named_all = {name: materialise(value) for name, value in keywords.items()}
    eager = functools.partial(op.function, *map(materialise, arguments), **named_all)
    if (files.cache is not None or files.has_fetched(path)) and op not in run.uncached_readers:
        # A library may choose a format by the name's ending, and may take only one type of path.
        settings = (
            "" if decode else f"{type(path).__name__} {_ending(path)} {calls.common_settings()}"
        )
        if (call := calls.call_of(op, rest, named, settings, decode)) is not None:
            return functools.partial(_read_through_cache, run, op, call, path, eager)
    return functools.partial(files.timed, run.from_site(eager))


def _ending(path: Any) -> str:
    return ascii(pathlib.PurePath(path).suffixes[-2:])


def _look_up(run: "LazyRun", call: calls.Call, path: Any) -> tuple[Node, Source, Any]:
    """Return the call's node, its file and its record, which is None on a miss."""
    if not os.path.isfile(path) or os.path.getsize(path) > _MAX_BYTES:
        raise OSError("only a regular file of moderate size is cached")
    files, record = run.files, None
    with files.open(path, "rb") as file:
        for find in files.recall, files.read:
            if (source := find(file, call.name)) is not None:
                node = leaf(call, _ANY_VALUE, source)
                if files.cache is not None and (record := files.cache.get(node.key())) is not None:
                    break
    assert source is not None
    return node, source, record


def _read_through_cache(run: "LazyRun", op: Op, call: calls.Call, path: Any, eager: Any) -> Any:
    """Return a reader's result. After any trouble, the library reads and gives its own error."""
    node = value = None
    with contextlib.suppress(Exception):
        found, source, record = _look_up(run, call, path)
        if record is not None:
            value = records.decode(record)
            run.deferred_steps += 1
            source.count(is_hit=True)
            source.remember()
            return value
        node, value = found, call.function and found.by_library()
    if node is None or (value is None and (call.function is not None or source.cache is None)):
        return run.from_site(eager)()
    run.deferred_steps += 1
    source.count(is_hit=False)
    if value is None:
        return _read_by_name(run, op, node, path, run.from_site(eager))
    parts = records.encode(value) if source.wants(len(source.contents())) else None
    if parts and source.keep(node.key(), parts):
        source.remember()
    return value


def _read_by_name(run: "LazyRun", op: Op, node: Node, path: Any, eager: Prepared) -> Any:
    """Have the library read the file, and store its result if a hit would be just the same."""
    value, is_quiet = run.warnings.call(op, eager)
    assert node.source is not None
    contents = node.source.contents()
    if not is_quiet or not node.source.wants(len(contents)):
        return value
    parts = records.encode(value)
    if parts is None or len(contents) > _MAX_UNUSED_BYTES + 16 * sum(map(len, parts)):
        run.uncached_readers.add(op)
        return value
    with contextlib.suppress(OSError):
        is_unchanged = pathlib.Path(path).read_bytes() == contents
        if is_unchanged and os.fsencode(os.path.basename(path)) not in parts[0]:
            node.source.keep_unless_varying(f"{op.name} at {run.site[1]}", node.recipe(), parts)
    return value


@decoded_by
def load_array(file: Any, mmap_mode: Any = None, allow_pickle: Any = False) -> Decode | None:
    if mmap_mode is not None or not is_path(file) or os.fspath(file).endswith(".npz"):
        return None  # these are read lazily
    return lambda data: _np_load(io.BytesIO(data)) if _QUIET_ARRAY.match(data) else None


def _is_quiet_checkpoint(data: bytes) -> bool:
    """Return whether torch loads it without a warning, such as that for another pickle protocol."""
    if not data.startswith(b"PK"):
        return data.startswith(_USUAL_PICKLE)
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        names = {name.partition("/")[2]: name for name in archive.namelist()}
        with archive.open(names["data.pkl"]) as pickled:
            is_usual = pickled.read(2) == _USUAL_PICKLE
    # Without a byte order of its own, a file is read as a setting of torch says.
    return is_usual and "byteorder" in names and "constants.pkl" not in names


@decoded_by
def load_tensors(f: Any, map_location: Any = None, *, weights_only: Any = None) -> Decode | None:
    def decode(data: bytes) -> Any:
        if not _is_quiet_checkpoint(data):
            return None
        # With no class allowed, a pickle runs none of the user's code.
        return _torch_load(io.BytesIO(data), map_location, weights_only=True)

    is_on_cpu = map_location is None or (type(map_location) is str and map_location == "cpu")
    if not is_on_cpu or not is_path(f) or os.fspath(f).endswith(".safetensors"):
        return None
    is_plain = type(weights_only) in (bool, type(None)) and not torch_internals.loads_specially()
    return decode if is_plain else None
