"""Arrays and tensors as records: a line of JSON that describes them, and then their bytes.

Any process.
"""

import json
from typing import Any

import numpy as np
import torch

from stoker import torch_internals

_ATOMS = {int, float, str, bool, type(None)}
_SEQUENCES = {"list": list, "tuple": tuple}


def _described(value: Any, parts: list[Any], seen: set[int]) -> Any:
    """Describe a value in JSON, or raise `ValueError` if it would not come back exactly."""
    kind = type(value)
    if kind is float and value != value:
        raise ValueError("JSON keeps neither the sign nor the payload of a NaN")
    if kind in _ATOMS:
        return value
    is_tensor = kind is torch.Tensor and torch_internals.is_plain(value) and value.numel()
    address = value.untyped_storage().data_ptr() if is_tensor else id(value)
    if address in seen:
        raise ValueError("two of its parts are one")
    seen.add(address)
    if kind is list or kind is tuple:
        return [kind.__name__, [_described(x, parts, seen) for x in value]]
    if kind is dict and _ATOMS.issuperset(map(type, value)):
        return ["dict", [[key, _described(x, parts, seen)] for key, x in value.items()]]
    if kind is np.ndarray and value.dtype.kind in "biufc" and value.flags.forc and value.size:
        order: Any = "C" if value.flags.c_contiguous else "F"
        if not value.flags.writeable or value.strides != np.empty_like(value, order=order).strides:
            raise ValueError("its flags or strides are unusual")
        parts.append(value.reshape(-1, order=order).view(np.uint8).data)
        return ["array", [value.dtype.str, value.shape, order, value.flags.owndata]]
    if is_tensor and not (vars(value) or value.requires_grad or value.is_conj() or value.is_neg()):
        storage = torch.empty(0, dtype=torch.uint8, device="cpu").set_(value.untyped_storage())
        parts.append(storage.clone().numpy().data)
        layout = value.storage_offset(), value.shape, value.stride()
        kind_and_size = str(value.dtype).removeprefix("torch."), len(storage)
        return ["tensor", [*kind_and_size, value.untyped_storage().resizable(), *layout]]
    raise ValueError("it is not plain")


def encode(value: Any) -> list[Any] | None:
    """Return the parts of a value's record, or None if it has none."""
    parts: list[Any] = []
    try:
        text = json.dumps(_described(value, parts, set()), ensure_ascii=False)
        return [text.encode(errors="surrogatepass") + b"\n", *parts]
    except (ValueError, RecursionError):
        return None


class _RecordReader:
    def __init__(self, data: memoryview) -> None:
        self._bytes = np.frombuffer(data, np.uint8)

    def _fill(self, target: np.ndarray[Any, Any]) -> None:
        target[:], self._bytes = self._bytes[: len(target)], self._bytes[len(target) :]

    def value(self, description: Any) -> Any:
        if type(description) is not list:
            return description
        kind, details = description
        if kind in _SEQUENCES:
            return _SEQUENCES[kind](map(self.value, details))
        if kind == "dict":
            return {key: self.value(x) for key, x in details}
        if kind == "array":
            array = np.empty(details[1], details[0], details[2])
            self._fill(array.reshape(-1, order=details[2]).view(np.uint8))
            return array if details[3] else array.view()
        dtype, size, is_resizable, *layout = details
        storage = torch.empty(size, dtype=torch.uint8, device="cpu")
        if is_resizable:  # which it no longer is after `numpy()`
            self._fill(copy := np.empty(size, np.uint8))
            storage.copy_(torch.from_numpy(copy))
        else:
            self._fill(storage.numpy())
        return torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(
            storage.untyped_storage(), *layout
        )


def decode(record: memoryview) -> Any:
    """Return a record's value, in memory of its own."""
    end = 256
    while (length := bytes(record[:end]).find(b"\n")) < 0 and end < len(record):
        end *= 16
    return _RecordReader(record[length + 1 :]).value(json.loads(bytes(record[:length])))
