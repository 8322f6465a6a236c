"""Pacing the dynamic schedule by the size and the cost of a batch. Runs in the trainer."""

import math

_RELAY_SECONDS = 0.0005
_RELAY_BYTES_PER_SECOND = 600e6  # a write to fresh pages, and mapping them in the owner
_LONG_WAIT_SECONDS = 0.01

_QUEUE_SECONDS = 0.016
_QUEUE_BYTES = 4 << 20
_MAX_QUEUED = 32
_MAX_IN_FLIGHT = 128  # the sampler is read this far ahead whatever the depth
_MIN_FOR_SLEEP = 4


def steal_after(batch_seconds: float | None, batch_bytes: int, pieces: int) -> float:
    """Return how long the trainer should wait before idle workers are asked to help.

    The wait is 0 where a piece costs more to load than to relay, or nothing is known yet. Otherwise
    help comes only when the batch turns out to be far slower than usual.
    """
    relay = _RELAY_SECONDS * pieces + batch_bytes / _RELAY_BYTES_PER_SECOND
    if batch_seconds is None or batch_seconds > relay:
        return 0.0
    return _LONG_WAIT_SECONDS + 2 * relay


def depth_for(batch_seconds: float, batch_bytes: int, workers: int, budget: int) -> int:
    """Return how many quick, small batches a worker may have in flight, or 0 if not yet known."""
    if not (batch_seconds and batch_bytes and workers):
        return 0
    fitting = min(_QUEUE_BYTES, budget // workers) // batch_bytes
    lasting = math.ceil(_QUEUE_SECONDS / batch_seconds)
    return min(lasting, fitting, _MAX_QUEUED, _MAX_IN_FLIGHT // workers)


def sleep_for(batch_seconds: float, shortest_queue: int) -> float:
    """Return how long a waiting trainer may sleep without any worker running out of work.

    Waking costs the trainer, and the worker whose core it takes, more than a small batch's
    messages do. So it takes in several at once.
    """
    if shortest_queue < _MIN_FOR_SLEEP:
        return 0.0
    return min(_QUEUE_SECONDS, shortest_queue * batch_seconds) / 2
