"""Decoding a PNG file that has one byte a pixel and long runs, such as a mask. Any process."""

import struct

import numpy as np
from zlib_ng import zlib_ng

from stoker.kernels.pixels import Array, native

_SIGNATURE, _END = b"\x89PNG\r\n\x1a\n", b"\0\0\0\0IEND\xaeB`\x82"
_CHUNK = struct.Struct(">I4s")
_HEAD = struct.Struct(">16sII5s")
_START, _GREY = _SIGNATURE + _CHUNK.pack(13, b"IHDR"), b"\x08\0\0\0\0"
"""How a file begins, and how its header ends if it has 8 bits of grey and is not interlaced."""
HEAD_BYTES = _HEAD.size
_USUAL_WINDOW = b"\x78"
"""How a zlib stream begins if it has the biggest window. Libraries differ on a smaller one."""
_MIN_PIXELS, _MAX_SIDE = 1 << 15, 1 << 13
_MIN_RATIO = 4
"""A file that is compressed less has few runs, and the libraries decode it as quickly."""


def is_worthwhile(width: int, height: int, file_size: int) -> bool:
    is_big = width * height >= max(_MIN_PIXELS, _MIN_RATIO * file_size)
    return is_big and max(width, height) <= _MAX_SIDE and native is not None


def grey_size(head: bytes, file_size: int) -> tuple[int, int] | None:
    """Return the width and height of a grey file that is worthwhile, from its `HEAD_BYTES`."""
    start, width, height, kind = _HEAD.unpack_from(head.ljust(HEAD_BYTES))
    is_grey = start == _START and kind == _GREY
    return (width, height) if is_grey and is_worthwhile(width, height, file_size) else None


def bare_stream(file: bytes) -> bytes | None:
    """Return the compressed pixels, if only those follow the header, with the right checksums."""
    parts: list[bytes] = []
    at = len(_SIGNATURE)
    while at < len(file) - len(_END):
        length, kind = _CHUNK.unpack_from(file, at)
        start, at = at + _CHUNK.size, at + _CHUNK.size + length + 4
        data = file[start : start + length]
        is_right = file[at - 4 : at] == zlib_ng.crc32(kind + data).to_bytes(4, "big")
        if not (is_right and data and kind == (b"IDAT" if parts else b"IHDR")):
            return None
        parts.append(data)
    return b"".join(parts[1:]) if file[at:] == _END else None


def decode(stream: bytes, width: int, height: int) -> Array | None:
    """Return the rows of bytes, or None if the compressed pixels are unusual or damaged."""
    inflater, target = zlib_ng.decompressobj(), np.empty((height, width), np.uint8)
    try:
        rows = inflater.decompress(stream, height * (1 + width) + 1)
    except zlib_ng.error:  # type: ignore[misc]  # its stub declares an instance
        return None
    is_whole = stream.startswith(_USUAL_WINDOW) and inflater.eof and not inflater.unused_data
    return target if is_whole and native.png_unfilter(rows, target[..., None]) else None
