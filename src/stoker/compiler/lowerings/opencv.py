"""The lowering of `cv2.imread` for masks, which a kernel decodes sooner. Any process."""

import io
import os
import stat
from typing import Any

import cv2
import numpy as np

from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import given
from stoker.kernels import pixels, png
from stoker.kernels.pixels import Array

_MASK_FLAGS = cv2.IMREAD_UNCHANGED, cv2.IMREAD_GRAYSCALE, cv2.IMREAD_COLOR
_HAS_OWN_LIMITS = any(name.startswith("OPENCV_IO_MAX") for name in os.environ)
_imdecode, _imencode = cv2.imdecode, cv2.imencode


def is_usual_name(filename: Any) -> bool:
    """OpenCV cannot open every name on Windows, and older versions take no `Path`."""
    return type(filename) is str and (os.name != "nt" or filename.isascii())


def _mask_in(file: bytes, flags: int) -> Array | None:
    """Return what OpenCV makes of a file, if that is a grey PNG which the kernel takes."""
    if (size := png.grey_size(file[: png.HEAD_BYTES], len(file))) is None:
        return None
    if (stream := png.bare_stream(file)) is None or (mask := png.decode(stream, *size)) is None:
        return None
    is_colour = flags == cv2.IMREAD_COLOR
    return pixels.repacked(pixels.widened(mask[..., None]), 3) if is_colour else mask


def _masks_agree(_: None) -> bool:
    file = _imencode(".png", (np.indices((200, 200)).sum(0) // 9).astype(np.uint8))[1]
    pairs = [(_mask_in(file.tobytes(), flags), _imdecode(file, flags)) for flags in _MASK_FLAGS]
    return all(ours is None or np.array_equal(ours, theirs) for ours, theirs in pairs)


def _mask_file(name: str) -> bytes:
    """Return the contents of a file whose header is that of a mask, and else nothing."""
    try:
        if not stat.S_ISREG((status := os.stat(name)).st_mode):
            return b""
        with io.FileIO(name) as file:
            head = file.read(png.HEAD_BYTES)
            return head + file.readall() if png.grey_size(head, status.st_size) else b""
    except (OSError, ValueError):
        return b""


def read_mask(run: LazyRun, filename: Any, flags: Any = cv2.IMREAD_COLOR) -> Any:
    """Lower `imread` for a mask that neither the cache nor reading ahead would serve."""
    if not is_usual_name(filename) or not filename.endswith(".png"):
        return None
    if run.tracer is not None or run.files.has_fetched(filename):
        return None
    if type(flags) is not int or flags not in _MASK_FLAGS or _HAS_OWN_LIMITS:
        return None
    mask = _mask_in(run.files.timed(lambda: _mask_file(filename)), flags)
    if mask is None or not run.checks.passes("decoding a mask for OpenCV", _masks_agree, None):
        return None
    run.deferred_steps += 1
    return given(mask)
