"""The calls that read whole files, as traced calls. Any process.

A reader's result is a function of its file's contents. An entry with the effect `reads_file` needs
nothing more: on a miss, the library reads the file by its name.
"""

import contextlib
import functools
import inspect
import io
import os
import pathlib
import stat
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from stoker.compiler.analysis.values import is_path
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.values import Prepared, eagerly, given, materialise
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.registry import OPS, Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

_READING_MODES = "rb", "r", "rt"
_MAX_BYTES = 256 << 20
_SMALL_BYTES = 1 << 20
_READER = "file"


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


def _path_key(op: Op, function: Any, arguments: Any) -> Any:
    """Return the position of the argument that names the file, or else its keyword."""
    assert op.effect is not None and op.effect.reads_file is not None
    position = op.effect.reads_file
    return position if position < len(arguments) else _parameter_name(function, position)


def take_path(op: Op, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Remove the argument that names the file, and return it if it is a plain path."""
    key = _path_key(op, function, arguments)
    path = arguments.pop(key) if type(key) is int else keywords.pop(key, None)
    return path if is_path(path) else None


def read_file(run: "LazyRun", op: Op, arguments: Any, keywords: Any) -> Prepared | None:
    """Prepare a call of a reader. Return None unless it names its file by a plain path."""
    rest, named = [*arguments], dict(keywords)
    if (path := take_path(op, op.function, rest, named)) is None:
        return None
    eager, site = eager_read(run, op, arguments, keywords), run.starting_site(op)
    if run.tracer is None or site is None or not op.allows(arguments, keywords):
        return eager
    if (file := named_file(run, path, room=site.record_size)) is None:
        return eager
    if type(key := _path_key(op, op.function, arguments)) is int:
        rest.insert(key, file)
    else:
        named[key] = file
    return run.tracer.prepare(site, op, op.function, rest, named) or eager


def eager_read(run: "LazyRun", op: Op, arguments: Any, keywords: Any) -> Prepared:
    """Prepare the reader's own call, whose time counts as the storage's."""
    site = run.site

    def read() -> Any:
        run.site = site
        return run.files.timed(run.from_site(eagerly(op.function, arguments, keywords)))

    return read


def source_at(run: "LazyRun", path: Any, room: int | None) -> Source | None:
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
    if (source := source_at(run, path, room)) is None:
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
