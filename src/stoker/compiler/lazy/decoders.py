"""The readers whose result a *decoder* computes from a file's bytes. Any process.

The cache has those bytes in hand after hashing them, and so has reading ahead. A decoder spares
the library a second read.
"""

import contextlib
import functools
import io
import os
import re
import zipfile
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.analysis.values import is_path
from stoker.compiler.graph.sources import Source
from stoker.compiler.lazy.readers import eager_read, source_at, take_path
from stoker.compiler.lazy.values import Prepared
from stoker.compiler.memo.arguments import Inputs, Unkeyable
from stoker.compiler.memo.calls import Frozen
from stoker.compiler.memo.settings import version_of
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracer import Tracer
from stoker.compiler.registry import OPS, Op

if TYPE_CHECKING:
    from stoker.compiler.lazy.run import LazyRun

Decode = Callable[[bytes], Any]
"""Computes a reader's result from a file's contents, or returns None to leave it to the library."""

_STORED_NAMES = {"numpy.load": "np.load"}
"""The names under which the first release stored records in `cache_dir`, where they differ."""
_QUIET_ARRAY = re.compile(
    rb"\x93NUMPY\x01\0..\{'descr': '[<>|][biufc]\d+', 'fortran_order': \w+, 'shape': \([\d, ]*\)",
    re.DOTALL,
)
"""The header of an array of numbers. NumPy warns of some others, which a hit would not repeat."""
_USUAL_PICKLE = b"\x80\x02"
_np_load, _torch_load = np.load, torch.load


class _LeftToLibrary(Exception):
    """A decoder has declined a file or failed, so the library reads it and gives its own error."""


def _decode_or_raise(decode: Decode, data: bytes) -> Any:
    with contextlib.suppress(Exception):
        if (value := decode(data)) is not None:
            return value
    raise _LeftToLibrary


def _traced(
    tracer: Tracer, site: CallSite, op: Op, function: Any, source: Source, others: Any
) -> Prepared | None:
    """Prepare a decoder's call as a traced call. `others` are the reader's other arguments."""
    try:
        text, _, _ = Inputs(takes_images=False, max_bytes=0).freeze_all(*others)
    except Unkeyable:
        return None
    recipe = " ".join(filter(None, (_STORED_NAMES.get(op.name, op.name), version_of(op), text)))
    data = Frozen(source.digest.hex(), recipe, source.contents, source.contents, source)
    return tracer.prepare(site, op, function, [data], {}, f"{source.key(recipe):032x}")


def decoded_by(
    decoder: Callable[..., Decode | None], warn: Callable[[], Any] = lambda: None
) -> Callable[..., Prepared | None]:
    """Return the lowering for a reader, given a function from its arguments to its `Decode`.

    A `Decode` must not warn. `warn` gives the warnings that each call of the reader itself would.
    """

    def lower(run: "LazyRun", reader: Any, /, *arguments: Any, **keywords: Any) -> Any:
        try:
            decode = decoder(*arguments, **keywords)
        except TypeError:  # the library has other parameters, or its own error for these
            return None
        op, others = OPS[id(reader)], ([*arguments], dict(keywords))
        if decode is None or (path := take_path(op, decoder, *others)) is None:
            return None
        eager, site = eager_read(run, op, arguments, keywords), run.starting_site(op)
        if torch_internals.has_modes():
            return None
        if not (site or run.files.has_fetched(path)) or not (source := source_at(run, path, None)):
            return eager
        function = functools.partial(_decode_or_raise, decode)
        traced = site and run.tracer and _traced(run.tracer, site, op, function, source, others)

        def read() -> Any:
            with contextlib.suppress(_LeftToLibrary):
                value = traced() if traced else function(source.contents())
                warn()
                return value
            return eager()

        return read

    return lower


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
