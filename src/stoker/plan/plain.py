"""A sampler's or a dataset's own state as JSON text, so that loading it runs no code."""

import base64
import json
from collections import OrderedDict, deque
from typing import Any

import numpy as np
import torch

_SEQUENCES: dict[str, Any] = {kind.__name__: kind for kind in (tuple, set, frozenset, deque)}


def dumps(value: Any) -> str:
    """Encode numbers, text, arrays, tensors and containers. Anything else raises `TypeError`."""
    return json.dumps(_encode(value), separators=(",", ":"))


def loads(text: str) -> Any:
    return json.loads(text, object_hook=_decode)


def _text(data: bytes) -> str:
    return base64.b64encode(data).decode()


def _encode(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind is list or kind in _SEQUENCES.values():
        whole_numbers = set(map(type, value)) <= {int}
        items = list(value) if whole_numbers else [_encode(item) for item in value]
        if kind is deque:
            return {"deque": items, "most": value.maxlen}
        return items if kind is list else {kind.__name__: items}
    if kind in (dict, OrderedDict):
        return {kind.__name__: [[_encode(key), _encode(item)] for key, item in value.items()]}
    if kind is bytes:
        return {"bytes": _text(value)}
    if kind is torch.Tensor:
        return {"tensor": _encode(value.detach().numpy())}
    if (kind is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biufcSUmM":
        fields = [value.dtype.str, list(value.shape), _text(value.tobytes())]
        return {"array" if kind is np.ndarray else "scalar": fields}
    raise TypeError(f"{kind.__name__} is not plain data")


def _decode(entry: dict[str, Any]) -> Any:
    name, content = next(iter(entry.items()))
    match name:
        case "dict":
            return dict(content)
        case "OrderedDict":
            return OrderedDict(content)
        case "deque":
            return deque(content, entry["most"])
        case "bytes":
            return base64.b64decode(content)
        case "tensor":
            return torch.from_numpy(content)
        case "array" | "scalar":
            dtype, shape, data = content
            array = np.frombuffer(base64.b64decode(data), dtype).reshape(shape).copy()
            return array if name == "array" else array[()]
    return _SEQUENCES[name](content)
