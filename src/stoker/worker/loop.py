"""A worker under the static schedule: it loads its tasks in the order given. Runs in the worker."""

import functools
import itertools
from collections import deque
from collections.abc import Callable
from typing import Any

from stoker import torch_internals
from stoker.fetch import native_threads
from stoker.fetch.map_style import Emptied, MapFetcher
from stoker.fetch.meter import Meter, clock
from stoker.fetch.probe import GeneratorProbe, ProbeReport
from stoker.fetch.progress import BATCH, NOTHING, POSITION, SENDING, STOP, Progress, Stopped
from stoker.fetch.seeding import seed_worker
from stoker.fetch.spec import FetchSpec, Request, name_samples
from stoker.fetch.stacking import Stacker
from stoker.fetch.stream import StreamFetcher
from stoker.fetch.stream_digest import StreamOpening
from stoker.introspect import walk
from stoker.introspect.patching import Baseline
from stoker.introspect.weight import weigh
from stoker.plan.state import Cursor
from stoker.transport.buffers import BufferPool, Returned
from stoker.transport.channel import Channel
from stoker.transport.codec import serialize, size_of, unpack_indices
from stoker.worker.failure import Failure, advice_for
from stoker.worker.footprint import Footprint
from stoker.worker.protocol import (
    AllSkipped,
    Epoch,
    Failed,
    Load,
    Loaded,
    Patched,
    Proceed,
    Setup,
    StreamEnded,
    TooBig,
)

IDLE_SECONDS = 5.0
"""After this long without work, a worker gives back its free buffers."""

_UNSENDABLE = (
    "The batch could not be pickled for the trainer. Return tensors, arrays and plain data from "
    "the dataset and collate_fn, or set num_workers=0."
)


class Worker:
    _spec: FetchSpec

    def __init__(self, setup: Setup, channel: Channel, progress: Progress) -> None:
        self._setup, self._channel, self._progress = setup, channel, progress
        self._where = f"in DataLoader worker process {setup.worker}"
        self._buffers = BufferPool(channel.send)
        self._stacker = Stacker(self._buffers.empty, promotes=setup.dynamic)
        self._footprint = Footprint(setup.worker)
        self._meter = Meter(whole_process=True)
        self._inbox: deque[Any] = deque()
        self._fetcher: MapFetcher | StreamFetcher | None = None
        self._broken: Failure | None = None
        self._unready: Failure | None = None
        self._baseline = Baseline({})
        self._generator_probe: GeneratorProbe | None = None
        self._opening = StreamOpening() if setup.probes and setup.workers > 1 else None
        self._epoch = self._newest_epoch = self._last_size = 0
        self._ended = False

    def prepare(self, adopt_spec: Callable[[], FetchSpec]) -> None:
        setup = self._setup
        try:
            spec = self._spec = adopt_spec()
            for path, value, _ in setup.patches:
                walk.rebind(walk.follow(spec.roots(), path[:-1]), path[-1].key, value)
            if setup.follows:
                self._baseline = Baseline(spec.roots())
            if spec.dynamic:
                native_threads.limit_worker()
            seed_worker(setup.base_seed, setup.worker)
            seed = setup.base_seed + setup.worker
            torch_internals.set_worker_info(setup.worker, setup.workers, seed, spec.dataset)
            self._stacker.install()
            if setup.probes and not spec.dynamic and not spec.stream:
                self._generator_probe = GeneratorProbe(spec)
            if spec.worker_init_fn is not None:
                with self._baseline.initialising():
                    spec.worker_init_fn(setup.worker)
                if self._generator_probe is not None:
                    self._generator_probe.initialised()
        except Exception as error:
            self._broken = Failure.of(error, self._where, advice_for(error))
        self._progress[POSITION] = NOTHING

    def run(self) -> None:
        while True:
            self._listen(wait=not self._inbox)
            match message := self._inbox.popleft():
                case Load():
                    self._load(message)
                case Epoch():
                    self._begin(message)
                case Proceed():
                    pass  # its task was waited for and is done, or belongs to an earlier epoch
                case _:
                    raise TypeError(f"A worker cannot act on {message!r}")

    def _listen(self, *, wait: bool) -> None:
        """Read into the inbox. With `wait`, until there is something new in it."""
        channel, before = self._channel, len(self._inbox)
        while True:
            patience = 0 if not wait else IDLE_SECONDS if self._buffers.has_idle else None
            if channel.wait(patience):
                self.take(channel.receive())
            elif patience:
                self._buffers.trim()
            if channel.ended or self._progress[STOP]:
                raise Stopped
            if not wait or len(self._inbox) > before:
                return

    def take(self, messages: list[Any]) -> None:
        for message in messages:
            if type(message) is Returned:
                self._buffers.take_back(*message)
                continue
            if type(message) is Epoch:
                self._newest_epoch = message.number
            self._inbox.append(message)

    def _begin(self, epoch: Epoch) -> None:
        self._epoch, self._ended, self._unready = epoch.number, False, self._broken
        self._last_size = self._last_size or epoch.batch_bytes
        if self._fetcher is not None:
            self._fetcher.close()
        if epoch.patches:
            self._channel.send(Patched(epoch.number, self._baseline.apply(epoch.patches)))
        if self._unready is None:
            try:
                self._fetcher = self._new_fetcher(epoch)
            except Exception as error:
                self._unready = Failure.of(error, self._where, advice_for(error))

    def _new_fetcher(self, epoch: Epoch) -> MapFetcher | StreamFetcher:
        spec, progress, meter = self._spec, self._progress, self._meter
        if spec.stream:
            fresh = self._fetcher is None
            fetcher = StreamFetcher(spec, Cursor(*epoch.start), progress, meter, just_seeded=fresh)
            fetcher.opening = self._opening
            return fetcher
        return MapFetcher(spec, epoch.base_seed, progress, meter, self._stacker)

    def _load(self, task: Load) -> None:
        if not self._ended:
            self._answer(task, functools.partial(self._fetch, task))
            if self._generator_probe is not None:
                if report := self._generator_probe.after_batch():
                    self._channel.send(report)
                self._generator_probe = None

    def _fetch(self, task: Load, request: Request) -> Any:
        fetcher: Any = self._fetcher
        reader = fetcher if self._spec.stream else fetcher.reader
        reader.after_first = None
        if task.allowance and self._last_size:
            self._hold_back(task, self._last_size)
        elif task.allowance and self._spec.batched:
            count = len(request.indices)
            reader.after_first = lambda sample: self._hold_back(task, count * weigh(sample))
        if not self._spec.stream and reader.is_concurrent:
            later = itertools.takewhile(
                lambda x: type(x) is Load and x.batch > task.batch, self._inbox
            )
            reader.anticipate(itertools.chain([request], map(request_for, later)))
        return fetcher.fetch(request)

    def _hold_back(self, task: Load, size: int) -> None:
        """Wait for room, if a batch of that size would break the memory bound."""
        if size > task.allowance and self._epoch == self._newest_epoch:
            self._channel.send(TooBig(self._epoch, task.batch, size))
            while self._epoch == self._newest_epoch and not any(
                (type(message) is Proceed and message.batch == task.batch)
                # A batch that is due and had to be sent again waits behind this one.
                or (type(message) is Load and message.batch < task.batch)
                for message in self._inbox
            ):
                self._listen(wait=True)

    def _answer(self, task: Load, load: Callable[[Request], Any]) -> None:
        self._progress[BATCH], self._progress[POSITION] = task.batch, NOTHING
        self._meter.resume()
        if self._unready is not None:
            self._channel.post(Failed(self._epoch, task.batch, self._unready))
        elif answer := self._outcome(task, load):
            self._report_opening()
            self._channel.post(answer)
        self._wind_up()

    def _report_opening(self) -> None:
        if self._opening is not None and self._opening.done:
            if digest := self._opening.digest():
                self._channel.post(ProbeReport(opening=(self._setup.worker, digest)))
            self._opening = None

    def _wind_up(self) -> None:
        """Send the answer that was posted, with whatever reports are due."""
        if self._meter.due:
            self._channel.post(self._meter.report())
        self._channel.flush(block=True)
        self._progress[BATCH] = self._progress[POSITION] = NOTHING
        if clock() > self._footprint.due_at and (usage := self._footprint.measure()):
            self._channel.post(usage)

    def _outcome(self, task: Load, load: Callable[[Request], Any]) -> tuple[Any, ...] | None:
        fetcher: Any = self._fetcher
        request, advice = None, ""
        try:
            batch = load(request := request_for(task))
            if self._epoch != self._newest_epoch:
                return None
            self._progress[POSITION], advice, started = SENDING, _UNSENDABLE, clock()
            serialized, advice = serialize(batch), ""
            del batch
            self._last_size = size_of(serialized)
            if not self._spec.stream:
                fetcher.leaves_with(blob.address for blob in serialized.blobs)
            batch = self._buffers.lend(serialized)
            self._meter.send += clock() - started
            note = fetcher.cursor() if self._spec.stream else fetcher.skips
            return Loaded(self._epoch, task.batch, batch, self._last_size, note)
        except Emptied:
            return AllSkipped(self._epoch, task.batch, fetcher.skips)
        except Exception as error:
            if self._spec.stream and isinstance(error, StopIteration):
                self._ended = True
                return StreamEnded(self._epoch)
            advice = advice or advice_for(error)
            if request is not None and not self._spec.stream:
                samples = name_samples(
                    request.indices, self._spec.batched, self._progress[POSITION]
                )
                advice = f"It happened on {samples}. {advice}".strip()
            return Failed(self._epoch, task.batch, Failure.of(error, self._where, advice))


def request_for(task: Load) -> Request:
    return Request(task.batch, unpack_indices(task.indices), task.avoid, task.singly)
