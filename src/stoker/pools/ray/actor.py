"""The Ray actor, which gives each call to the proxy that it names. Runs in the actor."""

import threading
from typing import Any

from stoker.pools.ray.proxy import WorkerProxy

RECEIVES = 4
"""Calls for news that a trainer keeps open, and so the most batches on their way from one actor."""

THREADS = 2 * RECEIVES + 6
"""Enough for the waiting calls of two proxies, with some left for the calls that release them."""


class StokerWorker:
    """Ray's dashboard and logs show this name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._number, self._proxy = 0, WorkerProxy()

    def call(self, proxy: int, method: str, *arguments: Any) -> Any:
        """Whichever call for a new proxy comes first ends the one before. Late calls do nothing."""
        with self._lock:
            ended = None
            if proxy > self._number:
                ended, self._number, self._proxy = self._proxy, proxy, WorkerProxy()
            current = self._proxy if proxy == self._number else None
        if ended is not None:
            ended.end(wait=False)
        return None if current is None else getattr(current, method)(*arguments)
