"""Hashes an index or a call's arguments to a key that is the same in every process."""

import enum
import io
import os
import pickle
from typing import Any

import numpy as np
import torch
import xxhash

from stoker.storage.encoding import Packer


def key_of(value: object) -> int:
    return xxhash.xxh3_128_intdigest(b"%d" % value if type(value) is int else _spell(value))


def key_of_call(arguments: tuple[Any, ...], options: dict[str, Any]) -> int:
    if len(arguments) == 1 and not options:
        return key_of(arguments[0])
    return xxhash.xxh3_128_intdigest(b"call" + _spell((arguments, sorted(options.items()))))


def _spell(value: Any) -> bytes:
    """Return bytes that differ for different values. NumPy integers count as ints, paths as str."""
    if isinstance(value, os.PathLike) and "://" not in str(value):
        value = os.fspath(value)
    if isinstance(value, torch.Tensor) and not value.dim() and type(value.item()) is int:
        value = value.item()
    if isinstance(value, (np.integer, np.str_)) and not isinstance(value, np.timedelta64):
        value = value.item()
    if type(value) is str:
        return b"s" + value.encode(errors="surrogatepass")
    if type(value) is int:
        return b"%d" % value
    if isinstance(value, (int, str)):
        # Members of two enumerations may be equal, and mean different things.
        bare = int(value) if isinstance(value, int) else str.__str__(value)
        state = None if isinstance(value, enum.Enum) else getattr(value, "__dict__", None)
        module = type(value).__module__.replace("__mp_main__", "__main__")
        return b"<" + _spell((module, type(value).__qualname__, bare, state))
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
