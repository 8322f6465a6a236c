"""The entries for OpenCV. Any process."""

import os
import types
from typing import Any

import cv2
import numpy as np

from stoker.compiler.lazy.readers import Decode, decoded_by
from stoker.compiler.registry import CHANGES_ITS_OBJECT, UNLOOPED, Returns, define, reads_file

_ENDS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG": b"IEND\xaeB`\x82"}
"""A file that is cut short is read otherwise from memory than by its name."""
_imdecode = cv2.imdecode


@decoded_by
def _imread(filename: Any, flags: Any = cv2.IMREAD_COLOR) -> Decode | None:
    def decode(data: bytes) -> Any:
        is_whole = any(data.startswith(x) and data.endswith(y) for x, y in _ENDS.items())
        return _imdecode(np.frombuffer(data, np.uint8), flags) if is_whole else None

    # On Windows it cannot open every name, and older versions take no `Path`.
    return decode if type(filename) is str and (os.name != "nt" or filename.isascii()) else None


if type(cv2.imread) is type(_imdecode) is types.BuiltinFunctionType:
    define(cv2, "imread", reads_file(0), lower=_imread, examples="image_file")

# An array after the inputs is an output.
_NEW: dict[str, Any] = {"effect": UNLOOPED, "returns": Returns.NEW}
_SECOND = "x, 0; x, (2, 2); x, 8; x[0].astype('u1'), 0"
define(cv2, "cvtColor flip resize rotate", **_NEW, max_arguments=2, examples=_SECOND)
define(cv2, "imdecode", **_NEW, max_arguments=2)
_THIRD = "x, (3, 3), 0; x, np.eye(3)[:2], (2, 2); x, np.eye(3), (2, 2)"
define(cv2, "GaussianBlur warpAffine warpPerspective", **_NEW, max_arguments=3, examples=_THIRD)
define(cv2, "circle fillPoly line polylines putText rectangle", CHANGES_ITS_OBJECT)
