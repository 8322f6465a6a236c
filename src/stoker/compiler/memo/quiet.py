"""Telling whether a call gave a warning, which a hit would not repeat. Any process."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

_warnings: Any = warnings
_filters = getattr(warnings, "_get_filters", lambda: _warnings.filters)


class _Listener:
    """Stands in a filter where the pattern for a message would."""

    def __init__(self, match: Callable[[str], None]) -> None:
        self.match = match


class WarningWatch:
    """Watches through a filter that matches nothing, so that every warning takes its course."""

    def __init__(self) -> None:
        self._has_warned: dict[Hashable, bool] = {}
        self._seen: list[str] = []
        self._entry = "ignore", _Listener(self._seen.append), Warning, None, 0

    def call(self, site: Hashable, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the function's result, and whether no call at that site has warned so far."""
        if not self._has_warned:
            # Python shows the filters no repeat of a warning that it has printed. So it is made to
            # forget those, and after a site's first warning, its silence no longer counts.
            _warnings._filters_mutated()
        seen, entry = self._seen, self._entry
        count, filters = len(seen), _filters()
        filters.insert(0, entry)
        try:
            result = function()
        finally:
            if entry in filters:  # unless they have been reset meanwhile
                filters.remove(entry)
            self._has_warned[site] = self._has_warned.get(site) or len(seen) > count
            del seen[count:]
        return result, not self._has_warned[site]
