"""Knowing what Pillow would read in a JPEG's header, without its slow parser. Any process.

The files of a dataset mostly have one of a few headers, apart from the size and the Huffman tables,
which Pillow skips. So what it has made of one such header holds for the others.
"""

import io
import struct
from typing import Any, NamedTuple

from stoker.compiler.graph.images import Size

QUIET_INFO = {"jfif", "jfif_version", "jfif_unit", "jfif_density", "dpi", "comment"}
QUIET_INFO |= {"adobe", "adobe_transform"}
"""Reading a header that has only these gives no warning."""
_FRAME, _HUFFMAN_TABLES, _SCAN = 0xFFC0, 0xFFC4, 0xFFDA
_KEPT = {_SCAN, 0xFFDB, 0xFFDD, 0xFFE0, 0xFFEE, 0xFFFE}
"""The markers of the scan, quantisation tables, restarts, JFIF, Adobe and a comment."""
_TWO_NUMBERS = struct.Struct(">HH")
_MAX_HEAD_BYTES, _MAX_KNOWN = 4096, 256

_known: dict[bytes, tuple[str, dict[Any, Any]]] = {}
"""A memo of the mode and `info` that Pillow has found for each pattern."""


class ImageHeader(NamedTuple):
    size: Size
    mode: str
    info: dict[Any, Any]
    end: int = 0
    """Where Pillow leaves a JPEG file that it has opened."""


class Head(NamedTuple):
    """The bytes of a usual header, and those of them that are neither its size nor skipped."""

    data: bytes
    pattern: bytes
    size: Size

    def recognised(self) -> ImageHeader | None:
        known = _known.get(self.pattern)
        return known and ImageHeader(self.size, *known, len(self.data))

    def learn(self, header: ImageHeader) -> None:
        """Note what Pillow has made of these bytes."""
        is_understood = (header.size, header.end) == (self.size, len(self.data))
        if is_understood and header.info.keys() <= QUIET_INFO and len(_known) < _MAX_KNOWN:
            _known[self.pattern] = header.mode, dict(header.info)


def _start_of(file: Any) -> bytes:
    if type(file) is io.BytesIO:
        return file.getvalue()[:_MAX_HEAD_BYTES]
    return file.peek() if type(file.raw) is io.FileIO and file.tell() == 0 else b""


def head_of(file: io.BufferedReader | io.BytesIO) -> Head | None:
    """Return the header of a baseline JPEG that has only usual segments. The file does not move."""
    parts: list[bytes] = []
    try:
        data, at, size = _start_of(file), 2, None
        while data.startswith(b"\xff\xd8"):
            marker, length = _TWO_NUMBERS.unpack_from(data, at)
            segment, at = data[at : at + 2 + length], at + 2 + length
            if length < 2 or at > len(data):
                break
            if marker == _FRAME and size is None:
                height, width = _TWO_NUMBERS.unpack_from(segment, 5)
                size = width, height
                parts += segment[:5], segment[9:]
            elif marker in _KEPT:
                parts.append(segment)
            elif marker != _HUFFMAN_TABLES:
                break
            if marker == _SCAN:
                return size and Head(data[:at], b"".join(parts), size)
    except (OSError, ValueError, struct.error):
        pass  # and Pillow meets the same trouble
    return None
