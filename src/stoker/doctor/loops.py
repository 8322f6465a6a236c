"""Times the script's own step between the batches of a loop. Runs in the script."""

import collections
import contextlib
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from stoker.doctor.estimate import StepCost
from stoker.doctor.measuring import bytes_in
from stoker.engine.sampling.epoch import length
from stoker.frameworks.patching import TorchLoader
from stoker.metrics import clock
from stoker.system import host

_MIN_STOCK, _MAX_STOCK, _STOCK_BYTES = 3, 30, 1 << 30
_MIN_JUDGED_SECONDS = 0.1
"""A single interruption would make the machine look busy in a shorter time."""


def _now() -> StepCost:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return StepCost(clock(), time.process_time())


class TimedLoop:
    """Stands in for a loader's iterator, and calls `stop` once the step has been timed.

    A loop that trains gets a few more batches from memory, so that no worker competes with its
    step. It never gets an epoch's last batch, after which scripts validate and save.
    """

    def __init__(
        self,
        loader: TorchLoader[Any],
        batches: Iterator[Any],
        seconds: float,
        stop: Callable[["TimedLoop"], NoReturn],
    ) -> None:
        self.loader, self._batches, self._seconds, self._stop = loader, batches, seconds, stop
        self.began, self.count, self.trains = time.time(), 0, False
        self._steps: list[StepCost] = []
        self._forward: list[float] = []
        self._handed_at: StepCost | None = None
        self._stock: collections.deque[Any] | None = None
        self._thread, self._spent = 0, 0.0
        self._stocked_at = self._queued_at = 0.0
        self.queued_share = 0.0
        """The share of the timed steps that was spent waiting for a core."""

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_batches"), name)

    def __len__(self) -> int:
        return len(self._batches)  # type: ignore[arg-type]

    def __iter__(self) -> "TimedLoop":
        return self

    @property
    def handed_at(self) -> float:
        """When the loop got the batch that it is working on, or 0 if it has none."""
        return 0.0 if self._handed_at is None else self._handed_at.seconds

    def on_backward(self) -> None:
        self.trains = True
        if self._thread != threading.get_ident():  # a prefetcher does not wait for the step
            self._steps.clear()
            self._stop(self)
        if self.handed_at and len(self._forward) <= len(self._steps):
            self._forward.append(_now().seconds - self.handed_at)

    def __next__(self) -> Any:
        now, handed_at, self._handed_at = _now(), self._handed_at, None
        if handed_at is not None:
            self._steps.append(StepCost(now.seconds - handed_at.seconds, now.cpu - handed_at.cpu))
            self._spent += self._steps[-1].seconds
        if self._stock is not None:
            queued = host.seconds_queued() - self._queued_at
            self.queued_share = queued / max(now.seconds - self._stocked_at, _MIN_JUDGED_SECONDS)
        elif self.trains:
            del self._steps[:-1]  # earlier ones were a framework's reading ahead
            self._stock, self._spent = self._take_stock(), 0.0
            self._stocked_at, self._queued_at = clock(), host.seconds_queued()
        if self._spent > self._seconds or (self._stock is not None and not self._stock):
            self._stop(self)
        started = clock()
        batch = next(self._batches) if self._stock is None else self._stock.popleft()
        self._spent += clock() - started
        self.count, self._thread, self._handed_at = self.count + 1, threading.get_ident(), _now()
        return batch

    def _take_stock(self) -> collections.deque[Any]:
        stock, deadline, size = collections.deque[Any](), clock() + self._seconds / 2, 0
        left = (length(self.loader) or self.count + _MAX_STOCK + 1) - self.count
        with contextlib.suppress(StopIteration):
            while len(stock) < min(left, _MAX_STOCK + 1):
                stock.append(next(self._batches))
                size += bytes_in(stock[-1])
                if len(stock) > _MIN_STOCK and (clock() > deadline or size > _STOCK_BYTES):
                    break
        if stock:
            stock.pop()
        self.close_workers()
        return stock

    def close_workers(self) -> None:
        if shut_down := getattr(self._batches, "_shutdown_workers", None):
            shut_down()

    @property
    def step(self) -> StepCost | None:
        """The mean step, without the first third, which warms up."""
        steps = self._steps[(len(self._steps) + 1) // 3 :]
        return StepCost(*map(statistics.fmean, zip(*steps, strict=True))) if steps else None

    @property
    def warm_up_seconds(self) -> float:
        step = self.step or StepCost()
        return max(0.0, sum(x.seconds - step.seconds for x in self._steps))

    @property
    def forward_share(self) -> float:
        """The share of a step before its backward pass, which is what validation runs."""
        if (step := self.step) is None or not self._forward:
            return 1.0
        return min(1.0, statistics.median(self._forward) / step.seconds)
