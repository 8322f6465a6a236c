"""Decoding a whole JPEG or PNG with Pillow's codec alone. Any process.

Pillow's parsers obey global settings and give warnings, so they run only at the dataset's own line.
Its codecs do neither, and so give the same pixels whenever and on whichever thread they run.
"""

import struct
from typing import Any, NamedTuple

from PIL import Image

from stoker.kernels import png

_CHUNK = struct.Struct(">I4s")
_CHECKSUM_BYTES = 4


class Codec(NamedTuple):
    """How Pillow's parser has decided to decode a file."""

    name: str
    offset: int
    arguments: tuple[Any, ...]

    def decode(self, data: bytes, mode: str, size: tuple[int, int]) -> Image.Image:
        """Return the pixels, or raise `ValueError` if the file is damaged or cut short."""
        return Image.frombytes(mode, size, self.stream_in(data), self.name, self.arguments)

    def decode_mask(self, data: bytes, mode: str, size: tuple[int, int]) -> Image.Image | None:
        """Return the same pixels sooner, or None if the kernel does not take the file."""
        if not self.is_for_mask(mode, size, len(data)):
            return None
        rows = png.decode(self.stream_in(data), *size)
        return None if rows is None else Image.frombytes(mode, size, rows.data)

    def is_for_mask(self, mode: str, size: tuple[int, int], file_size: int) -> bool:
        has_bytes = self.name == "zip" and mode in ("L", "P") and self.arguments == (mode,)
        return has_bytes and png.is_worthwhile(*size, file_size)

    def stream_in(self, data: bytes) -> bytes:
        """Return the codec's input. Raise `ValueError` if a PNG has more to parse after that."""
        if self.name == "jpeg":
            return data
        parts: list[memoryview] = []
        at, view = self.offset - _CHUNK.size, memoryview(data)
        while at + _CHUNK.size <= len(data):
            length, kind = _CHUNK.unpack_from(data, at)
            if kind == b"IEND":
                return b"".join(parts)
            if kind != b"IDAT":
                break
            at += _CHUNK.size
            parts.append(view[at : at + length])
            at += length + _CHECKSUM_BYTES
        raise ValueError("the pixels are not the end of the file")


def codec_of(image: Any, info: dict[Any, Any]) -> Codec | None:
    """Return the codec of an image that is opened and not loaded, if one call decodes it."""
    if len(image.tile) != 1:
        return None
    name, extents, offset, arguments = image.tile[0]
    if name not in ("jpeg", "zip") or name in Image.DECODERS or extents != (0, 0, *image.size):
        return None
    if name == "jpeg":
        return None if offset else Codec(name, 0, tuple(arguments))
    return Codec(name, offset, (arguments, 1) if info.get("interlace") else (arguments,))
