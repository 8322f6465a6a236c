"""The entries for torchvision's readers. Any process."""

from typing import Any

import torch
import torchvision
from torchvision import io

from stoker.compiler.lazy.readers import read_whole
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared
from stoker.compiler.registry import define, reads_file

_decode_image, _read_file = io.decode_image, io.read_file


def _as_tensor(data: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8).clone()


def _image(
    run: LazyRun,
    function: Any,
    path: Any,
    /,
    mode: Any = io.ImageReadMode.UNCHANGED,
    apply_exif_orientation: Any = False,
) -> Prepared | None:
    if type(mode) not in (str, io.ImageReadMode) or type(apply_exif_orientation) is not bool:
        return None
    options = mode, apply_exif_orientation
    return read_whole(
        run,
        path,
        f"decode_image {torchvision.__version__} {options}",
        lambda data: _decode_image(_as_tensor(data), *options),
        lambda: function(path, *options),
    )


def _file(run: LazyRun, _function: Any, path: Any) -> Prepared | None:
    return read_whole(run, path, "read_file", _as_tensor, lambda: _read_file(path))


define(io, "read_image decode_image", reads_file(0), lower=_image, examples="image_file")
define(io, "read_file", reads_file(0), lower=_file, examples="image_file")
