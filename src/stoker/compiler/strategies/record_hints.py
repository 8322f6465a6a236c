"""Guessing what a stream or a `__getitems__` does, from the names in its code. Any process.

A generator that has been rewritten stays so for its whole pass. So only code that names a library
of images or sounds is tried. No correctness rests on a guess.
"""

import itertools
import sys
import types
from typing import Any, NamedTuple

from stoker.compiler import registry
from stoker.introspect import code, generators
from stoker.introspect.libraries import is_library, package_of

_FUSED = {"PIL", "torchvision", "timm"}
_CACHED = {"cv2", "albumentations", "skimage", "imageio", "nibabel", "monai", "av", "decord"}
_CACHED |= {"soundfile", "librosa", "torchaudio"}
_DECODERS = {"datasets.Image": "PIL", "webdataset.ImageHandler": "PIL"}
_DECODERS |= {"datasets.Audio": "soundfile"}  # in its third version
_ENCODERS = {"save", "imencode", "encode_jpeg", "encode_png"}
_MAX_OBJECTS = 2000


class RecordHints(NamedTuple):
    image_steps: tuple[str, ...] = ()
    """The steps that may be fused."""
    has_media: bool = False
    """Whether some step may be fused or cached."""
    encodes: bool = False
    """Whether the code seems to make image files itself, which may never recur."""


def _decoder_of(value: Any) -> str | None:
    """Return the package with which a library's decoder reads its records."""
    return _DECODERS.get(f"{package_of(type(value))}.{type(value).__name__}")


def _names(value: Any) -> set[str]:
    """Return a value's package. For a user's function, add its names and their packages."""
    if type(value) is not types.FunctionType or is_library(value):
        return {_decoder_of(value) or package_of(value)}
    names = code.names_in(value.__code__)
    named = [value.__globals__[x] for x in names if x in value.__globals__]
    return {*map(package_of, named), *(x.partition(".")[0] for x in names)}


def _reached(roots: dict[str, Any]) -> list[Any]:
    return [value for _, value in itertools.islice(generators.reached(roots), _MAX_OBJECTS)]


def holds_decoder(dataset: Any) -> bool:
    """Return whether a dataset seems to hold a Hugging Face table of images or sounds."""
    return "datasets" in sys.modules and any(map(_decoder_of, _reached({"dataset": dataset})))


def _transform_steps(values: list[Any]) -> list[str]:
    registry.load()
    tables = [registry.METHODS.get(name, {}) for name in ("forward", "__call__")]
    ops = [table[type(x)] for x in values for table in tables if type(x) in table]
    return [step for op in ops for step in op.steps]


def guess(roots: dict[str, Any]) -> RecordHints:
    reached = _reached(roots)
    names = set().union(*map(_names, reached))
    steps = ["open", *_transform_steps(reached)] if names & _FUSED else []
    has_media = bool(steps or names & _CACHED)
    return RecordHints(tuple(dict.fromkeys(steps)), has_media, bool(names & _ENCODERS))
