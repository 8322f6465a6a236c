"""An index, or a function's arguments, as a number that every process agrees on. Any process."""

import io
import numbers
import os
import pickle
from typing import Any

import torch
import xxhash

from stoker.data.packing import Packer


def key_of(value: object) -> int:
    return xxhash.xxh3_128_intdigest(b"%d" % value if type(value) is int else _spell(value))


def key_of_call(arguments: tuple[Any, ...], options: dict[str, Any]) -> int:
    if len(arguments) == 1 and not options:
        return key_of(arguments[0])
    return xxhash.xxh3_128_intdigest(b"call" + _spell((arguments, sorted(options.items()))))


def _spell(value: Any) -> bytes:
    """Bytes that differ for different values. An integer's type, or a path's, makes no change."""
    if isinstance(value, os.PathLike) and "://" not in str(value):
        value = os.fspath(value)
    if isinstance(value, str):
        return b"s" + value.encode(errors="surrogatepass")
    if isinstance(value, torch.Tensor) and not value.dim():
        value = value.item()
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return b"%d" % int(value)
    if type(value) in (tuple, list):
        items = b"".join(b"%d:%b" % (len(item), item) for item in map(_spell, value))
        return (b"(" if type(value) is tuple else b"[") + items
    file = io.BytesIO()
    packer = Packer(file)
    packer.fast = True  # with a memo, the bytes depend on which parts are the same object
    try:
        packer.dump(value)
    except (pickle.PicklingError, AttributeError, TypeError, ValueError) as error:
        raise TypeError(
            f"A cache cannot use a {type(value).__name__} as a key: {error}. "
            "Pass numbers, strings, paths, or tuples of those."
        ) from error
    return file.getvalue()
