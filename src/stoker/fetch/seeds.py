"""Which seed the user gave a generator, and which generators are alike. Any process.

A generator that the system seeded follows the epoch's seed alone. So does one with a NumPy seed of
96 bits or more, which looks the same.
"""

import functools
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from stoker.introspect.fingerprints import generator_digest
from stoker.introspect.generators import bit_generator_of, state_of
from stoker.plan import plain

_SYSTEM_ENTROPY = 1 << 96  # NumPy takes 128 bits, which are smaller than this once in 4 billion
_MT_WORDS = 624


def leaders(owned: Mapping[str, Any]) -> dict[str, str]:
    """Map each path to the first path whose generator is in the same state."""
    first: dict[int, str] = {}
    return {path: first.setdefault(generator_digest(one), path) for path, one in owned.items()}


def salt(generator: Any) -> int:
    """Return a 64-bit digest of the user's seed, or 0 if the seed is 0 or was not given."""
    seed = _seed_of(generator)
    if seed is None or seed in _zero_seeds():
        return 0
    return xxh3_64_intdigest(seed.encode())


@functools.cache
def _zero_seeds() -> set[str | None]:
    seeded = random.Random(0), np.random.RandomState(0), np.random.default_rng(0)
    return set(map(_seed_of, (*seeded, torch.Generator().manual_seed(0), torch.Generator())))


def _seed_of(generator: Any) -> str | None:
    """Return the seed, or the state if the seed is not kept, or None if the system chose it."""
    if isinstance(generator, torch.Generator):
        return f"torch {generator.initial_seed()}"
    if isinstance(generator, random.Random):
        state = generator.getstate()
        return None if _has_system_key(state) else repr(state)
    bits = bit_generator_of(generator)
    if isinstance(sequence := bits.seed_seq, np.random.SeedSequence):
        now, fresh = bits.state["state"], type(bits)(sequence).state["state"]
        # PCG's increment comes from the seed, and no draw changes it.
        if now["inc"] == fresh["inc"] if "inc" in now else plain.dumps(now) == plain.dumps(fresh):
            entropy = np.asarray(sequence.entropy, object).tolist()
            if type(entropy) is int and entropy >= _SYSTEM_ENTROPY:
                return None
            return repr((entropy, [int(key) for key in sequence.spawn_key]))
    return plain.dumps(state_of(generator))


def _has_system_key(state: Any) -> bool:
    """Whether the state is that of a `Random()` which has not drawn yet.

    The Mersenne Twister mixes its key into the state in two passes, and repeats a short key to fill
    it. Undoing both shows the key: the system's has 624 different words, and a seed has a few.
    """
    match state:
        case (3, (0x80000000, *words, position), _) if position == _MT_WORDS:
            final = np.array([0, *words], np.uint32)
        case _:
            return False

    def mixed(words: Any, factor: int) -> Any:
        return np.roll(words ^ words >> np.uint32(30), 1) * np.uint32(factor)

    first = (final + np.arange(_MT_WORDS, dtype=np.uint32)) ^ mixed(final, 1566083941)
    start = state_of(np.random.RandomState(19650218))["state"]["key"]
    key = first - (start ^ mixed(first, 1664525))
    return len(set(key.tolist())) > _MT_WORDS - 8
