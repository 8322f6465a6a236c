"""The entries for OpenCV. Any process."""

import os
import types
from typing import Any

import cv2
import numpy as np

from stoker.compiler.lazy.readers import read_whole
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared
from stoker.compiler.registry import define, reads_file

_ENDS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG": b"IEND\xaeB`\x82"}
"""A file that is cut short is read otherwise from memory than by its name."""
_imread, _imdecode = cv2.imread, cv2.imdecode


def _read(
    run: LazyRun, _function: Any, filename: Any, flags: Any = cv2.IMREAD_COLOR
) -> Prepared | None:
    def decode(data: bytes) -> Any:
        is_whole = any(data.startswith(x) and data.endswith(y) for x, y in _ENDS.items())
        return _imdecode(np.frombuffer(data, np.uint8), flags) if is_whole else None

    # On Windows it cannot open every name, and older versions take no `Path`.
    if (
        type(flags) is not int
        or type(filename) is not str
        or (os.name == "nt" and not filename.isascii())
    ):
        return None
    reader = f"cv2.imread {cv2.__version__} {flags}"
    return read_whole(run, filename, reader, decode, lambda: _imread(filename, flags))


if type(_imread) is type(_imdecode) is types.BuiltinFunctionType:
    define(cv2, "imread", reads_file(0), lower=_read, examples="image_file")
