"""Which of the dataset's calls are worth tracing. Any process.

A call at a closed site runs eagerly. That materialises its arguments, and so has them stored.
Nothing here can change a result.
"""

from collections.abc import Callable
from typing import Any

from stoker.compiler.memo.calls import Call

_TRIES = 8
_REPEATS = 3

RANDOM = "depends on a random draw"
POOR = "saves too little time for its cost in the cache"
VARYING = "has arguments that change from epoch to epoch"
UNKNOWN = "cannot be cached"


class CallSite:
    """The first, second or later time in a sample that one place in the code calls one function."""

    def __init__(self, name: str, line: tuple[str, int], relay: Callable[[Any], Any]) -> None:
        self.name = name
        self.relay = relay
        """Makes a call so that its warnings name the site's line."""
        self.line = line
        """The line of the user's own code that leads to it."""
        self.origin = name.partition(" ")[0], line
        """The function and the line. Sites that share those may give the very same warning."""
        self.closed_because = ""
        self.runs = self.hits = 0
        self.uses = 0
        """How many of its calls have been traced, or have been judged by `looks_constant`."""
        self.follows_draw: bool | None = None
        """Whether a sample has drawn by the time that it gets here, or None if not yet seen."""
        self.copy_limit: int | None = None
        """How many bytes of real arguments the call is slow enough to pay for, once timed."""
        self.record_size = 0
        """The size of the latest record that it led to."""
        self.votes = 0
        """The number of samples in a row in which the site has come after the best cut."""
        self.may_start = True
        """Whether a call that has no proxy among its arguments is traced."""
        self.takes_proxies = False
        self.last_gain = 0.0
        self._tries: float = _TRIES
        self._failures = 0
        self._is_per_record, self._last_records = False, 0
        self._signature: Any = None
        self._repeats = 0

    def close(self, reason: str) -> None:
        self.closed_because = self.closed_because or reason

    def count_visit(self, records: int, *, is_same_batch: bool) -> None:
        """Close a site that a batch reaches only once, since a shuffle never repeats a batch."""
        self._is_per_record |= is_same_batch
        if self._last_records > 1 and not self._is_per_record:
            self.close(VARYING)
        self._last_records = records

    def count_try(self, *, is_refused: bool = False) -> None:
        """Count a call that begins a chain. That stops if the chains keep leading to no record.

        A full cache that refuses a chain may still hold those of other samples.
        """
        self._tries -= 1 / _TRIES if is_refused else 1
        self.may_start &= self._tries > 0

    def count_failure(self) -> None:
        """Count a result that cannot be tracked or stored. The site closes if most cannot."""
        self._failures += 1
        enough = _REPEATS if self._failures >= self.runs else _TRIES
        if self._failures >= enough and 2 * self._failures > self.runs:
            self.close(UNKNOWN)

    def count_gain(self, tries: float = _TRIES) -> None:
        """Earn more tries. A gain that may be mere noise in a timing earns few."""
        self._tries = min(_TRIES, self._tries + tries)
        self.may_start |= not self.takes_proxies

    def looks_constant(self, call: Call, signature: Any) -> bool:
        """Return whether a call that follows a draw has always been the same, and often enough.

        It must also get every value of the steps before it, or it is on a random branch.
        """
        own = signature, [ref.version.site.uses - self.uses for ref in call.refs]
        if not self._repeats:
            self._signature = own
        if own != self._signature:
            self.close(RANDOM)
        self._repeats += 1
        is_constant = self._repeats >= _REPEATS and not self.closed_because
        self.uses += not is_constant
        return is_constant
