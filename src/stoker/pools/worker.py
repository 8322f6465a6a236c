"""A worker's loop: take messages, load batches, send them. Runs in the worker."""

from collections import deque
from collections.abc import Callable
from typing import Any

from stoker import torch_internals
from stoker.fetch.failure import Failure
from stoker.fetch.fetcher import MapFetcher, StreamFetcher, fetcher_for
from stoker.fetch.job import Job
from stoker.fetch.progress import BATCH, NOTHING, POSITION, SENDING, STOP, Progress, Stopped
from stoker.fetch.seeding import seed_worker
from stoker.fetch.stacking import Stacker
from stoker.pools.protocol import Epoch, Failed, Load, Loaded, Setup, StreamEnded
from stoker.transport.buffers import BufferPool, Returned
from stoker.transport.channel import Channel
from stoker.transport.codec import freeze, unpack_indices

IDLE_SECONDS = 5.0
"""After this long without work, a worker gives back its free buffers."""

_UNSENDABLE = (
    "The batch could not be pickled for the trainer. Return tensors, arrays and plain data from "
    "the dataset and collate_fn, or set num_workers=0."
)


class Worker:
    _job: Job
    _fetcher: MapFetcher | StreamFetcher

    def __init__(self, adopt_job: Callable[[], Job], channel: Channel, progress: Progress) -> None:
        self._adopt_job, self._channel, self._progress = adopt_job, channel, progress
        self._buffers = BufferPool(channel.send)
        self._inbox: deque[Any] = deque()
        self._where = ""
        self._epoch = 0
        self._broken: Failure | None = None
        self._unready: Failure | None = None
        self._ended = False

    def run(self) -> None:
        while True:
            self._listen()
            match message := self._inbox.popleft():
                case Load():
                    self._load(message)
                case Epoch():
                    self._begin(message)
                case Setup():
                    self._set_up(message)
                case _:
                    raise TypeError(f"A worker cannot act on {message!r}")

    def _listen(self) -> None:
        channel = self._channel
        while True:
            patience = 0 if self._inbox else IDLE_SECONDS if self._buffers.has_idle else None
            if channel.wait(patience):
                for message in channel.receive():
                    if type(message) is Returned:
                        self._buffers.take_back(*message)
                    else:
                        self._inbox.append(message)
            elif patience:
                self._buffers.trim()
            if channel.ended or self._progress[STOP]:
                raise Stopped
            if self._inbox:
                return

    def _set_up(self, setup: Setup) -> None:
        self._where = f"in DataLoader worker process {setup.worker}"
        try:
            job = self._job = self._adopt_job()
            seed_worker(setup.base_seed, setup.worker)
            seed = setup.base_seed + setup.worker
            torch_internals.set_worker_info(setup.worker, setup.workers, seed, job.dataset)
            Stacker(self._buffers.empty).install()
            if job.worker_init_fn is not None:
                job.worker_init_fn(setup.worker)
        except Exception as error:
            self._broken = Failure.of(error, self._where)

    def _begin(self, epoch: Epoch) -> None:
        self._epoch, self._ended, self._unready = epoch.number, False, self._broken
        if self._unready is None:
            try:
                self._fetcher = fetcher_for(self._job, self._progress, self._buffers.empty)
            except Exception as error:
                self._unready = Failure.of(error, self._where)

    def _load(self, task: Load) -> None:
        if not self._ended:
            self._progress[BATCH] = task.batch
            self._channel.send(self._answer(task))
            self._progress[BATCH] = self._progress[POSITION] = NOTHING

    def _answer(self, task: Load) -> Loaded | Failed | StreamEnded:
        if self._unready is not None:
            return Failed(self._epoch, task.batch, self._unready)
        advice = ""
        try:
            batch = self._fetcher.fetch(unpack_indices(task.indices))
            self._progress[POSITION], advice = SENDING, _UNSENDABLE
            frozen, advice = freeze(batch), ""
            del batch
            return Loaded(self._epoch, task.batch, self._buffers.lend(frozen))
        except Exception as error:
            if self._job.stream and isinstance(error, StopIteration):
                self._ended = True
                return StreamEnded(self._epoch)
            return Failed(self._epoch, task.batch, Failure.of(error, self._where, advice))
