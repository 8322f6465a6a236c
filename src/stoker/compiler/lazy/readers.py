"""The calls that read whole files, as traced calls. Any process.

A reader's result is a function of its file's contents. An entry with the effect `reads_file` needs
nothing more: on a miss, the library reads the file by its name. An entry with a *decoder* computes
the result from the bytes in hand, which spares a second read.
"""

import contextlib
import functools
import inspect
import io
import os
import pathlib
import re
import stat
import zipfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.analysis.values import is_path
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.values import Prepared, eagerly, given, materialise
from stoker.compiler.memo.arguments import Inputs, Unkeyable
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.memo.settings import version_of
from stoker.compiler.registry import OPS, Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

Decode = Callable[[bytes], Any]
"""Computes a reader's result from a file's contents, or returns None to leave it to the library."""

_READING_MODES = "rb", "r", "rt"
_MAX_BYTES = 256 << 20
_SMALL_BYTES = 1 << 20
_READER = "file"
_STORED_NAMES = {"numpy.load": "np.load"}
"""The names under which the first release stored records in `cache_dir`, where they differ."""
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
    if (source := files.recall(file, "bytes")) is not None and source.has_kept_bytes():
        file.seek(0, os.SEEK_END)
        source.count(is_hit=True)
    elif files.is_slow:  # from a quick disk, the cache would save nothing
        source = files.read(file, "bytes")
        source.keep_bytes()
        source.count(is_hit=False)
    else:
        return lambda: files.timed(file.read)
    run.deferred_steps += 1
    return given(source.contents())


def decoded_by(
    decoder: Callable[..., Decode | None], warn: Callable[[], Any] | None = None
) -> Callable[..., Prepared | None]:
    """Return the lowering for a reader, given a function from its arguments to its `Decode`.

    A `Decode` must not warn. `warn` gives the warnings that each call of the reader itself would.
    """

    def lower(run: "LazyRun", function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            decode = decoder(*arguments, **keywords)
        except TypeError:  # the library has other parameters, or its own error for these
            return None
        op = OPS[id(function)]
        return decode and read_file(run, op, arguments, keywords, decode, decoder, warn)

    return lower


def ending_in(endings: str, otherwise: Any = None) -> Callable[..., Prepared | None]:
    """Return the lowering for a reader of only some formats, which `endings` lists.

    Other formats may refer to further files. `otherwise` is the lowering for those, if any.
    """
    known = tuple(endings.split())

    def lower(run: "LazyRun", function: Any, /, *arguments: Any, **keywords: Any) -> Any:
        path = arguments[0] if arguments else keywords.get(_parameter_name(function, 0) or "", "")
        if is_path(path) and os.fspath(path).lower().endswith(known):
            return read_file(run, OPS[id(function)], arguments, keywords)
        return otherwise and otherwise(run, function, *arguments, **keywords)

    return lower


@functools.cache
def _parameter_name(function: Any, position: int) -> str | None:
    with contextlib.suppress(TypeError, ValueError, IndexError):
        return [*inspect.signature(function).parameters][position]
    return None


def read_file(
    run: "LazyRun",
    op: Op,
    arguments: Any,
    keywords: Any,
    decode: Any = None,
    decoder: Any = None,
    warn: Any = None,
) -> Prepared | None:
    """Prepare a call of a reader. Return None unless it names its file by a plain path."""
    assert op.effect is not None and op.effect.reads_file is not None
    position, rest, named = op.effect.reads_file, [*arguments], dict(keywords)
    name = None if position < len(rest) else _parameter_name(decoder or op.function, position)
    path = rest.pop(position) if position < len(rest) else named.pop(name, None)
    if not is_path(path):
        return None
    eager = functools.partial(_read_eagerly, run, run.site, op, arguments, keywords)
    site = None if (tracer := run.tracer) is None else tracer.site_of(op)
    site = site if site is not None and site.may_start else None
    if decode is not None and torch_internals.has_modes():
        return None
    if decode is not None and (site is not None or run.files.has_fetched(path)):
        return _decoding(run, site, op, path, (rest, named), decode, eager, warn)
    if tracer is None or site is None or decode is not None or not op.allows(arguments, keywords):
        return eager
    if (file := named_file(run, path, room=site.record_size)) is None:
        return eager
    if name is None:
        rest.insert(position, file)
    else:
        named[name] = file
    return tracer.prepare(site, op, op.function, rest, named) or eager


def _read_eagerly(run: "LazyRun", site: Any, op: Op, arguments: Any, keywords: Any) -> Any:
    run.site = site
    return run.files.timed(run.from_site(eagerly(op.function, arguments, keywords)))


def _source_at(run: "LazyRun", path: Any, room: int | None) -> Source | None:
    """Identify a regular file of moderate size. A big one is read only if `room` is free."""
    files = run.files
    try:
        status = os.stat(name := os.fspath(path))
        if not stat.S_ISREG(status.st_mode) or not 0 < status.st_size <= _MAX_BYTES:
            return None
        if not files.is_slow and (source := files.recall_by_name(name, status, _READER)):
            return source
        with files.open(name, "rb", 0) as file:
            source = files.recall(file, _READER) if files.is_slow else None
            if source is not None and source.hold_open(file):
                return source
            is_small = room is None or status.st_size <= _SMALL_BYTES
            is_wanted = is_small or (files.cache is not None and files.cache.wants(room or 0))
            return files.read(file, _READER) if is_wanted else None
    except (OSError, ValueError):
        return None


def named_file(run: "LazyRun", path: Any, room: int = 0) -> Frozen | None:
    """Return the argument for a file that a library reads by its name, or None if it has no key."""
    if (source := _source_at(run, path, room)) is None:
        return None

    def later() -> Any:
        if source.is_at(path):
            return path
        # The dataset has replaced or deleted the file since its line.
        copy = pathlib.Path(run.files.scratch_folder(), os.path.basename(path))
        copy.write_bytes(source.contents())
        return type(path)(copy)

    text = f"file({source.digest.hex()} {type(path).__name__} {os.fspath(path)!r})"
    return Frozen(text, "", lambda: path, later, source, functools.partial(source.is_at, path))


class _LeftToLibrary(Exception):
    """A decoder has declined a file or failed, so the library reads it and gives its own error."""


def _decode_or_raise(decode: Decode, data: bytes) -> Any:
    with contextlib.suppress(Exception):
        if (value := decode(data)) is not None:
            return value
    raise _LeftToLibrary


def _decoding(
    run: "LazyRun",
    site: Any,
    op: Op,
    path: Any,
    others: Any,
    decode: Decode,
    eager: Prepared,
    warn: Any,
) -> Prepared:
    """Prepare a call of a reader's decoder, which is traced if there is a site."""
    if (source := _source_at(run, path, None)) is None:
        return eager
    function, prepared = functools.partial(_decode_or_raise, decode), None
    if site is not None and run.tracer is not None:
        with contextlib.suppress(Unkeyable):
            text, _, _ = Inputs(takes_images=False, max_bytes=0).freeze_all(*others)
            name = _STORED_NAMES.get(op.name, op.name)
            recipe = " ".join(filter(None, (name, version_of(op), text)))
            key = f"{source.key(recipe):032x}"
            data = Frozen(source.digest.hex(), recipe, source.contents, source.contents, source)
            prepared = run.tracer.prepare(site, op, function, [data], {}, key)

    def read() -> Any:
        with contextlib.suppress(_LeftToLibrary):
            value = prepared() if prepared else function(source.contents())
            if warn is not None:
                warn()
            return value
        return eager()

    return read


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
