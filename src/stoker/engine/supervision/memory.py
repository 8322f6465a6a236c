"""Warning before memory runs out. Runs in the trainer."""

from stoker.engine.context import LoaderContext
from stoker.introspect.weight import biggest_collection
from stoker.metrics import Metrics, clock
from stoker.sizes import format_size
from stoker.system import limits

EVERY_SECONDS = 1.0
_LOW = 0.1
_WARNING_SECONDS = 30.0


class MemoryWatch:
    def __init__(self, context: LoaderContext) -> None:
        self._context = context
        self.due_at = clock() + EVERY_SECONDS
        self._last: tuple[float, int] | None = None

    def look(self, workers: int, in_flight: int) -> None:
        now, (limit, free) = clock(), limits.memory()
        # A steep fall is as bad as a low level: the next look may come too late.
        falling = (self._last[1] - free) / (now - self._last[0]) if self._last else 0.0
        low = free < _LOW * limit or (free < 3 * _LOW * limit and free < falling * _WARNING_SECONDS)
        self._last, self.due_at = (now, free), now + EVERY_SECONDS
        metrics = self._context.metrics
        ours = in_flight + workers * metrics.worker_growth
        if low and ours > free / 4:
            self._context.notices.add(
                f"Memory is running out: {format_size(free)} of {format_size(limit)} are left"
                f"{breakdown(metrics, in_flight)}. For batches, lower prefetch_factor or "
                f"prefetch_bytes. Workers grow when they keep samples, or read {self._copied()}.",
                once="memory",
            )

    def _copied(self) -> str:
        spec = self._context.checkpoint.spec
        if spec is None or (found := biggest_collection(spec.dataset)) is None:
            return "big lists or frames of Python objects (wrap those in stoker.share())"
        return f"{found[0]}, with {format_size(found[1])} of objects (wrap it in stoker.share())"


def breakdown(metrics: Metrics, in_flight: int) -> str:
    """Return a clause that says how much memory the batches and the workers hold."""
    text = f"; batches in flight hold {format_size(in_flight)}"
    if metrics.memory:
        sizes = [
            (worker, history[-1].private) for worker, history in sorted(metrics.memory.items())
        ]
        grown = ", ".join(f"worker {worker} by {format_size(size)}" for worker, size in sizes[:8])
        text += f", and at their last report the workers had grown: {grown}"
    return text
