"""Plain forms for values whose parts may be shared, such as a tensor's metadata. Any process.

A record holds a tree. So each mutable part is written where it first occurs, and later occurrences
refer to it by its number. The arrays and other leaves are listed apart, for the record to store.
"""

import enum
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

_ATOMS = {int, str, bool, type(None)}
_LEAVES = np.ndarray, torch.Tensor


class Flattener:
    """`classes` has the enums and the subclasses of `Tensor` that may occur, by name.

    A number that is the `id` of one of the `objects` is stored as that object's position.
    """

    def __init__(self, classes: Mapping[str, type], objects: list[Any]) -> None:
        self._classes = classes
        self._positions = {id(x): at for at, x in enumerate(objects)}
        self._numbers: dict[int, int] = {}
        self._leaves: list[Any] = []

    def flatten(self, value: Any) -> tuple[str, list[Any]]:
        """Return the plain form. Encoding it raises `ValueError` if a leaf has no record."""
        try:
            return json.dumps(self._node(value), separators=(",", ":")), self._leaves
        except RecursionError:
            raise ValueError("it is nested too deeply") from None

    def _leaf(self, value: Any) -> list[Any]:
        self._leaves.append(value)
        return ["leaf", len(self._leaves) - 1]

    def _node(self, value: Any) -> Any:
        kind = type(value)
        if kind is int and value in self._positions:
            return ["id", self._positions[value]]
        if kind in _ATOMS and (kind is not str or value.isascii()):
            return value
        if kind is tuple:
            return ["tuple", *map(self._node, value)]
        is_known = self._classes.get(kind.__name__) is kind
        if is_known and isinstance(value, enum.Enum):
            return ["enum", kind.__name__, value.name]
        if not (is_known or kind in (list, dict, *_LEAVES)):
            return self._leaf(value)
        if id(value) in self._numbers:
            return ["same", self._numbers[id(value)]]
        if kind is list:
            node = ["list", *map(self._node, value)]
        elif kind is dict:
            node = ["dict", *map(self._node, (x for pair in value.items() for x in pair))]
        elif is_known:
            data = self._leaf(value.as_subclass(torch.Tensor))
            node = ["tensor", kind.__name__, data, self._node(vars(value))]
        else:
            node = ["array", self._leaf(value)]
        self._numbers[id(value)] = len(self._numbers)
        return node


def rebuild(plain: tuple[str, list[Any]], classes: Mapping[str, Any], objects: list[Any]) -> Any:
    """Return the value that a `Flattener` with the same classes and like objects was given."""
    text, leaves = plain
    shared: list[Any] = []

    def build(node: Any) -> Any:
        if type(node) is not list:
            return node
        tag, *parts = node
        match tag, [*map(build, parts)]:
            case "leaf", [at]:
                return leaves[at]
            case "enum", [kind, name]:
                return classes[kind][name]
            case "id", [at]:
                return id(objects[at])
            case "same", [at]:
                return shared[at]
            case "tuple", items:
                return tuple(items)
            case ("list", value) | ("array", [value]):
                shared.append(value)
            case "dict", items:
                shared.append(dict(zip(items[::2], items[1::2], strict=True)))
            case "tensor", [kind, data, attributes]:
                shared.append(data.as_subclass(classes[kind]))
                shared[-1].__dict__ = attributes
        return shared[-1]

    return build(json.loads(text))
