"""What a run's watched samples keep, as `explain()` reports it. Any process."""

from typing import TYPE_CHECKING

from stoker.compiler.memo.sites import UNKNOWN, CallSite
from stoker.fetch.decision import KeptValue

if TYPE_CHECKING:
    from stoker.compiler.memo.tracer import Tracer


class KeptValues:
    """Adds up the values that are stored or found, by the line of their last step."""

    def __init__(self, tracer: "Tracer") -> None:
        self._tracer = tracer
        self._totals: dict[tuple[str, int], KeptValue] = {}

    def add(self, site: CallSite, size: int, seconds: float) -> None:
        run, (place, reason) = self._tracer.run, self._tracer.last_refusal
        stop = run.users_line()
        reason = reason if place == run.site else UNKNOWN
        if (old := self._totals.get(site.line)) is not None:
            size, seconds = size + old.size, seconds + old.seconds
        self._totals[site.line] = KeptValue(site.line, stop, reason, size, seconds)

    def means(self, samples: int) -> tuple[KeptValue, ...]:
        return tuple(
            x._replace(size=x.size // samples, seconds=x.seconds / samples)
            for x in self._totals.values()
        )
