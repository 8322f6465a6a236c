"""Detects a cached source that draws random numbers. Any process.

Outside the main thread, only draws from `random` and torch are seen.
"""

import contextlib
import random
import sys
import threading
from collections.abc import Iterator
from typing import Any

import torch

from stoker.introspect import generators
from stoker.introspect.fingerprints import generator_digest

_READS_WATCHED = 8
_TORCH_DRAWS = frozenset(
    {"bernoulli", "multinomial", "normal", "poisson", "randperm", "rand", "randn", "randint"}
    | {"rand_like", "randn_like", "randint_like", "bernoulli_", "normal_", "random_", "uniform_"}
)


class Watch:
    """Watches the first few reads of a source in each process."""

    def __init__(self) -> None:
        self._left, self._threaded = _READS_WATCHED, False

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, ()

    def is_due(self) -> bool:
        self._left = max(self._left - 1, -1)
        return self._left >= 0

    @contextlib.contextmanager
    def draws(self, source: object) -> Iterator[set[str]]:
        """Yield a set that, after the block, names the generators that the block drew from."""
        self._threaded |= threading.current_thread() is not threading.main_thread()
        drawn: set[str] = set()
        if self._threaded:
            with _calls_in_this_thread(drawn):
                yield drawn
            return
        before = _states(source)
        yield drawn
        if not self._threaded:
            after = _states(source)
            drawn.update(name for name in before if before[name] != after.get(name, before[name]))


def _states(source: object) -> dict[str, int]:
    owned = generators.find({"source": source})
    named = {f"its attribute {path.removeprefix('source.')}": one for path, one in owned.items()}
    found = generators.with_globals(named)
    found["numpy.random"] = found.pop("numpy")
    return {name: generator_digest(generator) for name, generator in found.items()}


@contextlib.contextmanager
def _calls_in_this_thread(drawn: set[str]) -> Iterator[None]:
    """Detect draws by profiling calls, since other threads change the same generator states.

    NumPy's calls are not reported to a profile function, so they are missed.
    """
    if sys.getprofile() is not None:
        yield
        return
    shared = random.random.__self__  # type: ignore[attr-defined]

    def on_event(_frame: object, event: str, function: Any) -> None:
        if event != "c_call":
            return
        owner = getattr(function, "__self__", None)
        if owner is shared:
            drawn.add("random")
        elif function.__name__ in _TORCH_DRAWS and (
            isinstance(owner, torch.Tensor) or function is getattr(torch, function.__name__, None)
        ):
            drawn.add("torch")

    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(None)
