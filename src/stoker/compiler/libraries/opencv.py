"""The entries for OpenCV. Any process."""

import functools
import types
from typing import Any

import cv2
import numpy as np
import xxhash

from stoker.compiler.lazy.decoders import Decode, decoded_by
from stoker.compiler.lazy.readers import ending_in
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared
from stoker.compiler.lowerings import opencv as lowering
from stoker.compiler.memo.settings import add_setting, add_versions
from stoker.compiler.registry import (
    CHANGES_ITS_OBJECT,
    UNLOOPED,
    Only,
    Returns,
    define,
    reads_file,
)

_ENDS = {b"\xff\xd8\xff": b"\xff\xd9", b"\x89PNG": b"IEND\xaeB`\x82"}
"""A file that is cut short is read otherwise from memory than by its name."""
_imdecode = cv2.imdecode


@decoded_by
def _imread(filename: Any, flags: Any = cv2.IMREAD_COLOR) -> Decode | None:
    def decode(data: bytes) -> Any:
        is_whole = any(data.startswith(x) and data.endswith(y) for x, y in _ENDS.items())
        return _imdecode(np.frombuffer(data, np.uint8), flags) if is_whole else None

    return decode if lowering.is_usual_name(filename) else None


_read_any = ending_in(".bmp .tif .tiff .webp .pgm .ppm .pfm .jp2 .exr .hdr", _imread)


def _read(run: LazyRun, function: Any, /, *arguments: Any, **keywords: Any) -> Prepared | None:
    is_usual = (len(arguments), *keywords) in ((1,), (2,), (1, "flags"))
    mask = lowering.read_mask(run, *arguments, **keywords) if is_usual else None
    return mask or _read_any(run, function, *arguments, **keywords)


@functools.cache
def _build() -> str:
    """Describe the codecs and the instruction sets, which differ among builds of one version."""
    return xxhash.xxh3_64_hexdigest(
        f"{cv2.getBuildInformation()}{cv2.getCPUFeaturesLine()}".encode()
    )


def _define(names: str, output: int, examples: str = "", outputs: str = "dst") -> None:
    """Add functions whose outputs begin at that position. A flag there by mistake is ignored."""
    harmless = None, *range(8)
    absent = tuple(Only(x, at, harmless) for at, x in enumerate(outputs.split(), output))
    define(cv2, names, UNLOOPED, returns=Returns.NEW, requires=absent, examples=examples)


add_versions("cv2", _build)
add_setting(cv2.useOptimized, cv2.setUseOptimized)
add_setting(cv2.ipp.useIPP, cv2.ipp.setUseIPP)
add_setting(cv2.ipp.useIPP_NotExact, cv2.ipp.setUseIPP_NotExact)
add_setting(cv2.getNumThreads, cv2.setNumThreads)

if type(cv2.imread) is type(_imdecode) is types.BuiltinFunctionType:
    _FLAGS = (Only("flags", 1, (*range(-1, 512),)),)  # an array there is an output
    define(cv2, "imread", reads_file(0), lower=_read, requires=_FLAGS, examples="image_file")
define(cv2, "imdecode imencode", UNLOOPED, returns=Returns.NEW, max_arguments=2)

_define("equalizeHist transpose bitwise_not convertScaleAbs pyrDown pyrUp", 1, "grey")
_define("merge", 1, "[grey, grey]")
_define("split", 1, "pixels", "mv")
_define("cvtColor flip rotate applyColorMap", 2, "pixels, 0")
_define("resize blur", 2, "pixels, (2, 2)")
_define("medianBlur Laplacian", 2, "grey, 5")
_define("add subtract multiply divide absdiff bitwise_and bitwise_or bitwise_xor", 2, "grey, grey")
_define("erode dilate", 2, "grey, grey[:3, :3]")
_define("LUT", 2, "grey, np.arange(256, dtype='u1')")
_define("GaussianBlur", 3, "x, (3, 3), 0")
_define("warpAffine", 3, "x, np.eye(3)[:2], (2, 2)")
_define("warpPerspective", 3, "x, np.eye(3), (2, 2)")
_define("filter2D morphologyEx", 3, "grey, 0, grey[:3, :3]")
_define("inRange distanceTransform", 3, "grey, 1, 3")
_define("undistort", 3, "grey, np.eye(3), np.zeros(4)")
_define("Canny", 3, "grey, 1, 3", "edges")
_define("threshold bilateralFilter Sobel", 4, "grey, 5, 1, 1")
_define("remap", 4, "grey, x, y, 1")
_define("addWeighted", 5, "x, 1, y, 1, 0")
_define("copyMakeBorder", 6, "grey, 1, 1, 1, 1, 0")
_define("adaptiveThreshold", 6, "grey, 255, 0, 0, 3, 0")
_define("findContours", 3, "grey, 0, 1", "contours hierarchy")
_define("connectedComponents", 1, "grey", "labels")
_define("connectedComponentsWithStats", 1, "grey", "labels stats centroids")
_define("normalize", 1, "x, None")
_define("calcOpticalFlowFarneback", 2, outputs="flow")
define(cv2, "boundingRect countNonZero mean minMaxLoc moments", UNLOOPED, examples="grey")
define(cv2, "contourArea minAreaRect", UNLOOPED, examples="x.reshape(-1, 2)")
define(cv2, "getStructuringElement", UNLOOPED, examples="0, (3, 3)")
define(cv2, "getRotationMatrix2D", UNLOOPED, examples="(0, 0), 30, 1")
_DRAWING = "circle drawContours ellipse fillConvexPoly fillPoly line polylines putText rectangle"
define(cv2, _DRAWING, CHANGES_ITS_OBJECT)
