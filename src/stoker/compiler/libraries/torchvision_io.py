"""The entries for torchvision's readers. Any process."""

from typing import Any

import torch
from torchvision import io

from stoker.compiler.lazy.readers import Decode, decoded_by
from stoker.compiler.registry import define, reads_file

_decode_image = io.decode_image


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


@decoded_by
def _image(_path: Any, /, *options: Any, **named: Any) -> Decode:
    return lambda data: _decode_image(_as_tensor(data), *options, **named)


define(io, "read_image decode_image", reads_file(0), lower=_image, examples="image_file")
define(
    io, "read_file", reads_file(0), lower=decoded_by(lambda path: _as_tensor), examples="image_file"
)
