"""The entries for torchvision's readers. Any process.

Since version 0.29, each of them warns that it is deprecated, and so does each that it calls. So
the cache decodes with the operator below them, and gives those warnings at the dataset's line.
"""

import functools
from typing import Any

import torch
from torchvision import io

from stoker.compiler.lazy.decoders import Decode, decoded_by
from stoker.compiler.lazy.values import kind_of
from stoker.compiler.registry import UNLOOPED, Only, Op, define, reads_file

_UNCHANGED = io.ImageReadMode.UNCHANGED


def _warn(times: int) -> None:
    for _ in range(times if hasattr(io.image, "_warn_deprecated") else 0):
        io.image._warn_deprecated()


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _decoded(data: Any, mode: Any, apply_exif_orientation: Any) -> Any:
    mode = io.ImageReadMode[mode.upper()] if isinstance(mode, str) else mode
    return torch.ops.image.decode_image(data, mode.value, apply_exif_orientation)


def _image(_path: Any, /, mode: Any = _UNCHANGED, apply_exif_orientation: Any = False) -> Decode:
    return lambda data: _decoded(_as_tensor(data), mode, apply_exif_orientation)


def _file_or_bytes(
    run: Any,
    function: Any,
    source: Any,
    /,
    mode: Any = _UNCHANGED,
    apply_exif_orientation: Any = False,
) -> Any:
    arguments = source, mode, apply_exif_orientation
    if kind_of(source) is not torch.Tensor:
        return _decode_file(run, function, *arguments)
    prepared = run.tracer and run.tracer.call(_DECODING, arguments, {})

    def decode() -> Any:
        _warn(1)
        return prepared()

    return prepared and decode


_DECODING = Op("torchvision.io.decode_image", _decoded, UNLOOPED, is_fresh=True)
_read_file = decoded_by(lambda path: _as_tensor, functools.partial(_warn, 1))
_decode_file = decoded_by(_image, functools.partial(_warn, 2))
_read_image = decoded_by(_image, functools.partial(_warn, 3))
define(io, "read_file", reads_file(0), lower=_read_file, examples="image_file")
define(io, "read_image", reads_file(0), lower=_read_image, examples="image_file")
define(io, "decode_image", reads_file(0), lower=_file_or_bytes, examples="image_file")
define(io, "decode_png decode_webp", UNLOOPED, is_fresh=True)
define(io, "decode_jpeg", UNLOOPED, is_fresh=True, requires=(Only("device", 2, ("cpu",)),))
