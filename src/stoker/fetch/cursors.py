"""Taking and restoring the state of a sampler or a stream that keeps its own. Any process."""

from collections.abc import Callable
from typing import Any

from stoker.metrics import clock
from stoker.plan import plain

_MAX_SHARE = 0.02  # of the time that may go into taking states
_FREE_SECONDS = 100e-6  # a state this cheap is taken for every batch


def is_stateful(value: Any) -> bool:
    return all(callable(getattr(value, name, None)) for name in ("state_dict", "load_state_dict"))


class StateKeeper:
    """Takes a source's state as each batch is drawn, since the source runs ahead of the user."""

    def __init__(self, source: Any, *, trusted: bool = True) -> None:
        """No state is taken from a source that is not `trusted`."""
        self._source = source
        self.holders = {"source": source} if trusted and is_stateful(source) else {}
        self._next_at = 0.0
        self._cost = 0.0

    def iterate(self, state: str | None, begin: Callable[[Any], Any] = iter) -> Any:
        """Return `begin(source)`, resumed from a state that `take` returned."""
        states = plain.loads(state) if state else {}
        if "source" in states:
            self._source.load_state_dict(states["source"])
        iterator = begin(self._source)
        if iterator is not self._source and is_stateful(iterator):
            self.holders["iterator"] = iterator
            if "iterator" in states:
                iterator.load_state_dict(states["iterator"])
        return iterator

    def take(self) -> str | None:
        """Return the state, or None if it is not due or not plain data. A replay covers the gap."""
        if not self.holders or (started := clock()) < self._next_at:
            return None
        try:
            state = plain.dumps({name: one.state_dict() for name, one in self.holders.items()})
        except Exception:
            self.holders.clear()
            return None
        # The cheaper of the last two, so that one slow call does not bring a long gap.
        now = clock()
        cost, self._cost = min(self._cost, now - started), now - started
        self._next_at = 0.0 if cost < _FREE_SECONDS else now + cost / _MAX_SHARE
        return state

    @property
    def leaves_gaps(self) -> bool:
        """Whether the batches after the latest state may go without one."""
        return self._next_at > 0

    def charge(self, seconds: float) -> None:
        """Count other work as part of the latest state's cost."""
        self._next_at += seconds / _MAX_SHARE
