"""Compressed records. Any process.

A record's last byte says how it is packed, so the users of one named cache need not agree.
"""

import importlib
from types import ModuleType
from typing import Any

from stoker.transport.codec import aligned_bytes

_PLAIN, _LZ4, _ZSTD = b"-", b"4", b"z"
_MODULES = {"lz4": "lz4.frame", "zstd": "zstandard"}
_MARKS = {"lz4": _LZ4, "zstd": _ZSTD}


def codec(method: str) -> ModuleType:
    if not isinstance(method, str) or method not in _MODULES:
        raise ValueError(f'compress must be "lz4", "zstd" or None, not {method!r}.')
    try:
        return importlib.import_module(_MODULES[method])
    except ImportError as error:
        package = _MODULES[method].partition(".")[0]
        raise ImportError(
            f'compress="{method}" needs the {package} package. Run: pip install {package}'
        ) from error


def deflate(parts: list[Any], method: str | None) -> list[Any]:
    """Return a record as it is stored: compressed, unless it does not shrink, like a JPEG."""
    if method is not None:
        plain = b"".join(parts)
        packed = codec(method).compress(plain)
        if len(packed) < len(plain):
            return [packed, _MARKS[method]]
    return [*parts, _PLAIN]


def inflate(stored: memoryview) -> memoryview:
    body, mark = stored[:-1], stored[-1:]
    if mark == _PLAIN:
        return body
    plain = codec("lz4" if mark == _LZ4 else "zstd").decompress(body)
    record = aligned_bytes(len(plain)).data
    record[:] = plain
    return record
