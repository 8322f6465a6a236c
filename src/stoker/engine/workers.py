"""The wait loop: from the sampler, through workers, to the next batch. Runs in the trainer."""

import time
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, NamedTuple

from stoker.engine import deaths
from stoker.engine.pinning import Pinner
from stoker.fetch.failure import Failure
from stoker.plan.scheduler import StaticScheduler
from stoker.pools.local import Died, LocalPool
from stoker.pools.process import WorkerProcess
from stoker.pools.protocol import Epoch, Failed, Load, Loaded, Setup, StreamEnded
from stoker.transport.codec import Parcel, pack_indices


@dataclass(frozen=True)
class Settings:
    workers: int
    prefetch: int
    in_order: bool
    timeout: float
    persistent: bool
    pin: bool


class Arrival(NamedTuple):
    """A batch that still lies in its worker's buffers."""

    process: WorkerProcess
    parcel: Parcel


class WorkerFeed:
    def __init__(self, pool: LocalPool, settings: Settings, base_seed: int) -> None:
        self.pool, self._settings = pool, settings
        self.sound = True
        """False once an error has left the workers unusable."""
        self._pinner = Pinner() if settings.pin else None
        self._epoch = 0
        self._scheduler = StaticScheduler(0, 0, True)
        self._order: Iterator[Any] = iter(())
        self._pulled = 0
        for worker in range(settings.workers):
            process = pool.add(worker)
            process.channel.post(Setup(worker, settings.workers, base_seed))
            if settings.persistent:
                process.start()

    def begin(self, order: Iterator[Any]) -> None:
        for task in self._scheduler.abandon():
            if isinstance(task.result, Arrival):
                task.result.process.buffers.discard(task.result.parcel)
        settings = self._settings
        self._scheduler = StaticScheduler(settings.workers, settings.prefetch, settings.in_order)
        self._epoch += 1
        self._order, self._pulled = order, 0
        for process in self.pool.workers.values():
            process.channel.post(Epoch(self._epoch))
        self._refill()

    @property
    def finished(self) -> bool:
        return self._scheduler.drained

    def next(self) -> Any:
        scheduler, pool = self._scheduler, self.pool
        try:
            started = time.monotonic()
            if scheduler.ready:
                self._absorb(0)
            while not scheduler.ready and not scheduler.drained:
                self._absorb(self._patience(started))
        except BaseException as error:
            self.sound = pool.waiting or isinstance(error, deaths.Timeout)
            pool.waiting = False
            raise
        if scheduler.drained:
            raise StopIteration
        task = scheduler.take()
        self._refill()
        if scheduler.drained:
            pool.return_buffers()
        match result := task.result:
            case Arrival(process, parcel):
                return process.buffers.open(parcel)
            case Failure():
                raise result.exception()
            case _:
                return result.result()

    def _patience(self, started: float) -> float | None:
        timeout = self._settings.timeout
        if not timeout:
            return None
        if (left := started + timeout - time.monotonic()) <= 0:
            raise deaths.Timeout(f"DataLoader timed out after {timeout} seconds")
        return left

    def _refill(self) -> None:
        scheduler = self._scheduler
        while scheduler.wanted:
            scheduler.wanted -= 1
            try:
                indices = next(self._order)
            except StopIteration:
                continue
            packed = pack_indices(indices)
            if task := scheduler.add(self._pulled, indices):
                self._pulled += 1
                self.pool.submit(task.worker, Load(task.number, packed))
        self.pool.flush()

    def _absorb(self, seconds: float | None) -> None:
        for process, event in self.pool.wait(seconds):
            match event:
                case Died():
                    raise deaths.explain(process)
                case Loaded(epoch, _, parcel) if epoch != self._epoch:
                    process.buffers.discard(parcel)
                case Failed(epoch) | StreamEnded(epoch) if epoch != self._epoch:
                    pass
                case Loaded(_, batch, parcel):
                    self._scheduler.finished(batch, self._arrive(Arrival(process, parcel)))
                case Failed(_, batch, failure):
                    self._scheduler.finished(batch, failure)
                case StreamEnded():
                    self._scheduler.stream_ended(process.worker)
                    self._refill()
                case _:
                    raise TypeError(f"The trainer cannot act on {event!r}")

    def _arrive(self, arrival: Arrival) -> Arrival | Future[Any]:
        if self._pinner is None:
            return arrival
        return self._pinner.submit(arrival.process.buffers.open(arrival.parcel))

    def close(self) -> None:
        self._scheduler.abandon()
        self.pool.close()
        if self._pinner is not None:
            self._pinner.close()
