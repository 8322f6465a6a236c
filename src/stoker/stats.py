"""What `loader.stats()` returns. Runs in the trainer."""

from dataclasses import dataclass

from stoker.engine.counters import Counters, Fill, Skip


@dataclass(frozen=True)
class Stats:
    workers: int
    restarts: int
    skipped: list[Skip]
    filled: list[Fill]
    replaced_for: str | None

    @classmethod
    def of(cls, counters: Counters) -> "Stats":
        return cls(
            counters.workers,
            counters.restarts,
            list(counters.skipped),
            list(counters.filled),
            counters.replaced_for,
        )
