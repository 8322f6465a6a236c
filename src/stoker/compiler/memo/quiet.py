"""Telling whether a call gave a warning, which a hit would not repeat. Any process."""

import contextlib
import types
import warnings
from collections.abc import Callable, Hashable
from typing import Any

_warnings: Any = warnings


class WarningWatch:
    """Watches through a filter that matches nothing, so that every warning takes its course."""

    def __init__(self) -> None:
        self._has_warned: dict[Hashable, bool] = {}

    def call(self, site: Hashable, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the function's result, and whether no call at that site has warned so far."""
        if not self._has_warned:
            # Python shows the filters no repeat of a warning that it has printed. So it is made to
            # forget those, and after a site's first warning, its silence no longer counts.
            _warnings._filters_mutated()
        seen: list[str] = []
        entry = "ignore", types.SimpleNamespace(match=seen.append), Warning, None, 0
        filters = getattr(warnings, "_get_filters", lambda: _warnings.filters)()
        filters.insert(0, entry)
        try:
            result = function()
        finally:
            with contextlib.suppress(ValueError):  # the filters have been reset meanwhile
                filters.remove(entry)
            self._has_warned[site] = self._has_warned.get(site) or bool(seen)
        return result, not self._has_warned[site]
