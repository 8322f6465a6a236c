"""Which kernels have been compared with the installed library, and the outcome. Any process.

The comparisons catch an unusual build. The proof of a kernel is the business of the tests.
"""

from collections.abc import Callable
from typing import Any

_verdicts: dict[str, bool] = {}
"""A memo of the comparisons, each of which a process makes only once."""


class KernelChecks:
    """Makes each comparison that this process has not made yet, and holds the first fault."""

    def __init__(self) -> None:
        self.count = 0
        self.fault: str | None = None
        """A difference from the installed Pillow. Nothing is deferred after one."""
        for name in [*_verdicts]:
            self.passes(name, bool, None)

    def is_made(self, name: str) -> bool:
        return name in _verdicts

    def passes(self, name: str, compare: Callable[[Any], bool], subject: Any) -> bool:
        """Return whether no fault is known, having called `compare(subject)` if `name` is new."""
        if name not in _verdicts:
            self.count += 1
            _verdicts[name] = compare(subject)
        if not _verdicts[name]:
            self.fault = f"{name} gives other values than the installed library does"
        return self.fault is None
