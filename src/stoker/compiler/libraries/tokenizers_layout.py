"""Seeing in microseconds that a tokenizer has another vocabulary. Any process.

The library has no call for that, so this reads the native model's memory. It does so only in the
releases whose layout is known. In those, a handle begins with its model's address, and the
vocabulary changes only with that address, or by training, which replaces its hash table.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import tokenizers

KNOWN_RELEASES = "0.21.", "0.22.", "0.23."
"""Add a release only after checking its layout, and running the tokenizers' tests with it."""
_MODEL_WORDS = 32
"""A native model takes more machine words than this, and has a table of its vocabulary in them."""
_TABLE_WORDS = 5
"""Rust's table has the buckets' address, their mask, the room left, the size and a random seed."""


def _address_of(model: Any) -> int:
    """Return the address of the native model. Each `tokenizer.model` is a new handle to that."""
    return ctypes.c_size_t.from_address(id(model) + object.__basicsize__).value


def quick_stamp(model: Any, size: int) -> Callable[[Any], Any] | None:
    """Return a function of a tokenizer's current model, whose result changes with the vocabulary.

    `size` is that of this model's vocabulary. Return None if the layout is not known.
    """
    if not tokenizers.__version__.startswith(KNOWN_RELEASES):
        return None
    words: Any = (ctypes.c_size_t * _MODEL_WORDS).from_address(_address_of(model))
    words.owner = model  # so that its memory stays, and no other model gets its address
    for at in range(_MODEL_WORDS - _TABLE_WORDS + 1):
        mask, room, count = words[at + 1 : at + 4]
        if count == size and mask & (mask + 1) == 0 and room + size == (mask + 1) * 7 // 8:
            break
    else:
        return None
    return lambda current: (_address_of(current), words[at : at + _TABLE_WORDS])
