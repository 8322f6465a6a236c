"""Builds one loader's part of a report, as plain data. Runs in the trainer."""

from typing import Any

from stoker.engine.context import LoaderContext
from stoker.engine.observations import observe
from stoker.metrics import TRAINER
from stoker.stats.report import Stats


def summarise(name: str, context: LoaderContext) -> dict[str, Any]:
    stats, metrics = Stats.of(*observe(context)), context.metrics
    # Only the latest spans are kept, so the timeline starts where both work and waits are complete.
    kept = [[span[-2] for span in spans] for spans in (metrics.spans, metrics.waits) if spans]
    full = [min(starts) for starts in kept if len(starts) == metrics.spans.maxlen]
    zero = max(full) if full else min(map(min, kept), default=0.0)
    lanes: dict[str, list[list[float]]] = {"trainer waits": []}
    rows = [("trainer waits", start, end) for start, end in metrics.waits]
    for worker, start, end in sorted(metrics.spans):
        rows.append(("trainer loads" if worker == TRAINER else f"worker {worker}", start, end))
    for lane, start, end in rows:
        if start >= zero:
            lanes.setdefault(lane, []).append([round(start - zero, 5), round(end - zero, 5)])
    first = min((history[0].time for history in metrics.memory.values()), default=0.0)
    able = [
        [count, max(1, count) * work.samples / work.busy]
        for count, work in sorted(metrics.by_count.items())
        if work.busy
    ]
    return {
        "name": name,
        "stats": stats.as_dict(),
        "rows": stats.rows(),
        "timeline": lanes,
        "memory": {
            f"worker {worker}": [[usage.time - min(first, zero), usage.pss] for usage in history]
            for worker, history in sorted(metrics.memory.items())
        },
        "throughput": {"what the workers could deliver": able},
    }
