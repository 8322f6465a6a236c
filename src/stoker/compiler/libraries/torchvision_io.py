"""The entries for torchvision's readers. Any process."""

from typing import Any

import torch
from torchvision import io

from stoker.compiler.lazy.readers import Decode, decoded_by
from stoker.compiler.lazy.values import kind_of
from stoker.compiler.registry import UNLOOPED, Only, Op, define, reads_file

_decode_image = io.decode_image


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


@decoded_by
def _image(_path: Any, /, *options: Any, **named: Any) -> Decode:
    return lambda data: _decode_image(_as_tensor(data), *options, **named)


def _file_or_bytes(run: Any, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    if arguments and kind_of(arguments[0]) is torch.Tensor:
        return run.tracer and run.tracer.call(_DECODING, arguments, keywords)
    return _image(run, function, *arguments, **keywords)


_DECODING = Op("torchvision.io.decode_image", _decode_image, UNLOOPED, is_fresh=True)
define(io, "read_image", reads_file(0), lower=_image, examples="image_file")
define(io, "decode_image", reads_file(0), lower=_file_or_bytes, examples="image_file")
define(io, "decode_png decode_webp", UNLOOPED, is_fresh=True)
define(io, "decode_jpeg", UNLOOPED, is_fresh=True, requires=(Only("device", 2, ("cpu",)),))
define(
    io, "read_file", reads_file(0), lower=decoded_by(lambda path: _as_tensor), examples="image_file"
)
