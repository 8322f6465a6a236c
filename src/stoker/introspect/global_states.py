"""Reads the states of NumPy's and Python's global generators quickly. Any process.

Both libraries copy 624 words one at a time, which is a quarter of a short epoch. So a state is
read again only if the generator's memory has changed since the last time.
"""

import _random
import ctypes
import functools
import random
from collections.abc import Callable
from typing import Any

import numpy as np

_HEADER_BYTES = object.__basicsize__  # the count of references, which is no part of the state
_WORDS = 624
_TWISTER = ctypes.c_uint32 * (_WORDS + 1)  # with the position
_NUMPY_FIELDS = ctypes.c_char * (np.random.RandomState.__basicsize__ - _HEADER_BYTES)
_PYTHON_FIELDS = ctypes.c_char * (_random.Random.__basicsize__ - _HEADER_BYTES)

_last: dict[Any, tuple[Any, Any]] = {}
"""The memory and the state at the last reading, by the function that gives the memory."""


def _python_memory(generator: Any) -> Any:
    return bytes(_PYTHON_FIELDS.from_address(id(generator) + _HEADER_BYTES)), generator.gauss_next


def _numpy_memory(generator: Any) -> Any:
    """Return the bytes of the object, which may hold a deviate, and of its Mersenne Twister."""
    own = _NUMPY_FIELDS.from_address(id(generator) + _HEADER_BYTES)
    twister = _TWISTER.from_address(generator._bit_generator.ctypes.state_address)
    return bytes(own), bytes(twister)


@functools.cache
def _memory_shows_changes() -> bool:
    """Return whether the installed libraries keep each part of a state in that memory."""
    ours, numpys, seen = random.Random(0), np.random.RandomState(0), set()
    words, other = [*range(_WORDS)], [*range(_WORDS - 1), 0]
    states = (words, 0, None), (other, 0, None), (words, 1, None), (words, 0, 0.0), (words, 0, 0.5)
    for key, position, deviate in states:
        ours.setstate((ours.VERSION, (*key, position), deviate))
        numpys.set_state(("MT19937", np.array(key), position, deviate is not None, deviate or 0))
        seen |= {_python_memory(ours), _numpy_memory(numpys)}
    return len(seen) == 2 * len(states)


def _remembered(generator: Any, memory_of: Callable[[Any], Any], read: Callable[[], Any]) -> Any:
    if not _memory_shows_changes():
        return read()
    memory, state = _last.get(memory_of, (None, None))
    if memory != (now := memory_of(generator)):
        state = read()
        if memory_of(generator) == now:  # another thread may have drawn meanwhile
            _last[memory_of] = now, state
    return state


def python_state(generator: random.Random) -> Any:
    """Return the same as `getstate()`."""
    return _remembered(generator, _python_memory, generator.getstate)


def numpy_state(generator: Any) -> Any:
    """Return the same as `get_state(legacy=False)`."""
    read = functools.partial(generator.get_state, legacy=False)
    if type(generator._bit_generator) is not np.random.MT19937:
        return read()
    state = _remembered(generator, _numpy_memory, read)
    return state | {"state": state["state"] | {"key": state["state"]["key"].copy()}}
