"""`Stats`, as text, as HTML for a notebook and as a dict. Runs in the trainer."""

import dataclasses
import html
import textwrap
from dataclasses import dataclass, field
from typing import Any

from stoker.metrics import Circumstances, Metrics
from stoker.sizes import counted, format_size, printable
from stoker.sizes import format_seconds as time_
from stoker.stats.caching import gain_from_more
from stoker.stats.figures import Figures, figures_of
from stoker.stats.verdict import Cause, judge, notes_on

_WIDTH, _LABEL = 100, 12


@dataclass(frozen=True, repr=False)
class Stats(Figures):
    verdict: Cause | None = None
    """The cause of the waiting, or None if there is too little evidence."""
    evidence: str = ""
    advice: str = ""
    change: dict[str, Any] = field(default_factory=dict)
    """The loader arguments that the advice recommends, if any."""
    notes: list[str] = field(default_factory=list)
    gain: float | None = None
    """The speed-up expected from the advice, if it can be estimated."""

    @classmethod
    def of(cls, metrics: Metrics, around: Circumstances) -> "Stats":
        figures = figures_of(metrics, around)
        notes = notes_on(around)
        gain = gain_from_more(around.file_cache, metrics.epochs, around.builder)
        if around.reads_files and gain:
            notes.insert(0, gain)
        return cls(**vars(figures), **vars(judge(figures, around)), notes=notes)

    def as_dict(self) -> dict[str, Any]:
        """Return the report as plain data, for a logger or for JSON."""
        values = {one.name: getattr(self, one.name) for one in dataclasses.fields(self)}
        return values | {
            "slowest": [{"index": index, "seconds": seconds} for index, seconds in self.slowest],
            "skipped": [skip._asdict() for skip in self.skipped],
            "filled": [fill._asdict() for fill in self.filled],
            "worker_memory": {str(worker): size for worker, size in self.worker_memory.items()},
        }

    def rows(self) -> list[tuple[str, str]]:
        """Return the report as (label, text) pairs."""
        rows = [("verdict", self.verdict or "none yet"), ("evidence", self.evidence)]
        promise = f" Expect about {self.gain:.1f} times the speed." if self.gain else ""
        rows.append(("change", self.advice + promise))
        if self.batches:
            rows += [
                *self._timings(),
                ("compiled", self.compiled or "not known, as the loader no longer exists"),
            ]
        rows += self._events()
        return rows + [("note", note) for note in self.notes]

    def _timings(self) -> list[tuple[str, str]]:
        run = f"{counted(self.batches, 'batch')} in {counted(self.epochs, 'epoch')}"
        run += f", {counted(self.workers, 'worker')}"
        rows = [
            ("waiting", f"{self.waiting_share:.0%} of {time_(self.seconds)}; {run}"),
            (
                "an epoch",
                f"{time_(self.startup_seconds)} in iter(), "
                f"{time_(self.first_batch_seconds)} for the first batch",
            ),
            (
                "a sample",
                f"{time_(self.computing_seconds)} computing, {time_(self.io_seconds)} waiting on "
                f"I/O, {time_(self.core_wait_seconds)} waiting for a core",
            ),
            (
                "a batch",
                f"{time_(self.collate_seconds)} collate, {time_(self.transport_seconds)} "
                f"transport, {time_(self.device_copy_seconds)} device copy",
            ),
        ]
        if self.slowest:
            listed = (f"index {index!r} ({time_(seconds)})" for index, seconds in self.slowest[:3])
            rows.append(("slowest", ", ".join(listed)))
        if sizes := list(self.worker_memory.values()):
            shown = ", ".join(map(format_size, sizes[:8])) + (", ..." if len(sizes) > 8 else "")
            rows.append(("memory", f"{shown} a worker (PSS), {_trend(self.memory_trend)}"))
        return rows

    def _events(self) -> list[tuple[str, str]]:
        rows = []
        if self.restarts:
            rows.append(("restarts", f"{counted(self.restarts, 'dead worker')} replaced"))
        if self.replaced_for:
            rows.append(("replaced", f"the workers, because {self.replaced_for} changed"))
        if self.skipped:
            index, error = self.skipped[0]
            rows.append(
                (
                    "skipped",
                    f"{counted(len(self.skipped), 'sample')}, first index {index!r}: {error}",
                )
            )
        if reads := self.cache_hits + self.cache_misses:
            held = {"in memory": self.cache_bytes, "in cache_dir": self.cache_dir_bytes}
            parts = [f"{self.cache_hits / reads:.0%} hits in {reads:,} reads"]
            parts += [f"{format_size(size)} {where}" for where, size in held.items() if size]
            rows.append(("cache", ", ".join(parts)))
        return rows

    def __repr__(self) -> str:
        return "\n".join(
            textwrap.fill(
                printable(text),
                _WIDTH,
                initial_indent=f"{label:{_LABEL}}",
                subsequent_indent=" " * _LABEL,
            )
            for label, text in self.rows()
        )

    def _repr_html_(self) -> str:
        cell = '<{0} style="text-align:left;vertical-align:top">{1}</{0}>'.format
        rows = (cell("th", label) + cell("td", html.escape(text)) for label, text in self.rows())
        # MathJax leaves this class alone, so a dollar sign in an error stays one.
        return f'<table class="tex2jax_ignore"><tr>{"</tr><tr>".join(rows)}</tr></table>'


def _trend(rate: float) -> str:
    if abs(rate) < 50_000:
        return "steady"
    return f"{'growing' if rate > 0 else 'shrinking'} by {format_size(60 * abs(rate))} a minute"
