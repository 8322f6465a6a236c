"""Classes and functions that a worker received by value go back to the trainer as tokens.

A class sent back by value would overwrite the trainer's own. Runs on both sides.
"""

import weakref
from collections.abc import Iterable
from typing import Any

_issued: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
adopted: dict[int, tuple[int, Any]] = {}
"""A worker's token for each such object, keyed by the object's id."""


def issue(values: Iterable[Any]) -> list[tuple[int, Any]]:
    pairs = [(id(value), value) for value in values]
    _issued.update(pairs)
    return pairs


def adopt(pairs: Iterable[tuple[int, Any]]) -> None:
    adopted.update({id(value): (token, value) for token, value in pairs})


def redeem(token: int) -> Any:
    """Return a token's object. Called in the trainer, or in another worker of the same spec."""
    for known, value in adopted.values():
        if known == token:
            return value
    return _issued[token]
