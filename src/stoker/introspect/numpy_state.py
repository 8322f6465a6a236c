"""Reads the state of NumPy's global generator quickly while it stays the same. Any process.

`get_state` copies 624 words one at a time, which is a fifth of a short epoch. Comparing the
generator's memory with what it held at the last call is far quicker.
"""

import ctypes
import functools
from typing import Any

import numpy as np

_HEADER_BYTES = object.__basicsize__  # the count of references, which is no part of the state
_OBJECT = ctypes.c_char * (np.random.RandomState.__basicsize__ - _HEADER_BYTES)
_TWISTER = ctypes.c_uint32 * (624 + 1)  # the words and the position


def _memory(generator: Any) -> bytes:
    """Return the bytes of the object, which may hold a deviate, and of its Mersenne Twister."""
    own = _OBJECT.from_address(id(generator) + _HEADER_BYTES)
    return bytes(own) + bytes(_TWISTER.from_address(generator._bit_generator.ctypes.state_address))


@functools.cache
def _shows_changes() -> bool:
    """Return whether each part of the installed NumPy's state shows in `_memory`."""
    generator = np.random.RandomState(0)
    key = np.arange(624, dtype=np.uint32)
    other = np.where(key == 623, 0, key)
    seen = set()
    states = (key, 0, 0, 0), (other, 0, 0, 0), (key, 1, 0, 0), (key, 0, 1, 0), (key, 0, 1, 0.5)
    for state in states:
        generator.set_state(("MT19937", *state))  # type: ignore[arg-type]
        seen.add(_memory(generator))
    return len(seen) == len(states)


class StateReader:
    """Reads one `RandomState`, and remembers the last state with the memory that held it."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator
        self._last: tuple[bytes, Any] = b"", None

    def read(self) -> Any:
        """Return the same as `get_state(legacy=False)`."""
        generator = self._generator
        if type(generator._bit_generator) is not np.random.MT19937 or not _shows_changes():
            return generator.get_state(legacy=False)
        memory, state = self._last
        if memory != (now := _memory(generator)):
            state = generator.get_state(legacy=False)
            if _memory(generator) == now:  # another thread may have drawn meanwhile
                self._last = now, state
        return state | {"state": state["state"] | {"key": state["state"]["key"].copy()}}
