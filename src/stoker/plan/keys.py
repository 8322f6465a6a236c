"""How a batch is cut into pieces, and the seed of each. Any process.

Saved states rely on every value here: a change alters the augmentations of a resumed run.
"""

import functools
import operator
import struct
from typing import Any

from xxhash import xxh3_128_intdigest

MAX_PIECES = 8
COLLATE = -1
"""The piece number of the collate step."""

_NAME = struct.Struct("<QQq?Q").pack
_64_BITS = (1 << 64) - 1


def piece_count(size: int) -> int:
    return max(1, min(size, MAX_PIECES))


@functools.lru_cache(256)
def cut(size: int) -> list[tuple[int, int]]:
    """Return where each piece of a batch starts and ends."""
    count = piece_count(size)
    return [(piece * size // count, (piece + 1) * size // count) for piece in range(count)]


@functools.lru_cache(256)
def bounds(size: int) -> tuple[int, ...]:
    return (0, *(end for _, end in cut(size)))


def piece_name(base_seed: int, batch: int, piece: int, first_index: Any) -> bytes:
    """Return the bytes that a piece's seeds come from. The index sets data-parallel ranks apart."""
    try:
        return _NAME(base_seed, batch, piece, True, operator.index(first_index) & _64_BITS)
    except TypeError:
        return _NAME(base_seed, batch, piece, False, 0)


def global_keys(name: bytes) -> tuple[int, int, int]:
    """Return seeds for `random`, NumPy and torch. Given one seed, the last two would draw alike."""
    key = xxh3_128_intdigest(name)
    return key >> 64, key >> 32 & 0xFFFFFFFF, key & 0xFFFFFFFF


def owned_key(name: bytes, path: bytes) -> int:
    return xxh3_128_intdigest(name + path) >> 64


def derived_seed(base_seed: int, purpose: str, count: int) -> int:
    """Return a base seed for workers that must not repeat the draws of those before them."""
    return xxh3_128_intdigest(f"{base_seed} {purpose} {count}".encode()) >> 66
