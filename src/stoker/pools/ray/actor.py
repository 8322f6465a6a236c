"""The Ray actor, which forwards each call to the `WorkerProxy` that it names. Runs in the actor."""

import threading
from typing import Any

from stoker.pools.ray.proxy import WorkerProxy

RECEIVES = 4
"""How many `receive` calls a trainer keeps pending, which limits one actor's batches in transit."""

THREADS = 2 * RECEIVES + 6
"""Enough threads for two proxies' blocked calls, and for the calls that unblock them."""


class StokerWorker:
    """The actor class. Ray's dashboard and logs show this name."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._number, self._proxy = 0, WorkerProxy()

    def call(self, proxy: int, method: str, *arguments: Any) -> Any:
        """Call a method of a proxy.

        A new proxy's first call ends the old one; late calls do nothing.
        """
        with self._lock:
            ended = None
            if proxy > self._number:
                ended, self._number, self._proxy = self._proxy, proxy, WorkerProxy()
            current = self._proxy if proxy == self._number else None
        if ended is not None:
            ended.end(wait=False)
        return None if current is None else getattr(current, method)(*arguments)
