"""`num_workers="auto"`: measuring for the tuner, and following it. Runs in the trainer."""

import dataclasses
import math
from typing import Any

import torch

from stoker import pools, ranks
from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.executors.inline import InlineExecutor, holds_gpu_tensors
from stoker.engine.executors.pool import PoolExecutor
from stoker.engine.sampling.epoch import EpochRun, length
from stoker.engine.supervision.skips import SkipLog
from stoker.fetch.ambient import Ambient
from stoker.fetch.overlapping import MAX_THREADS
from stoker.fetch.spec import FetchSpec
from stoker.introspect.ownership import Ownership
from stoker.metrics import Totals, clock
from stoker.pipeline import initialises_workers, is_gathered, private_copy, traits_of
from stoker.plan.tuner import MAX_READS, MAX_WORKERS, Reading, Tuner
from stoker.pools.interface import WorkerHandle
from stoker.system import limits

_FIRST_SECONDS, _LONGEST_SECONDS = 0.015, 1.0
_SHORT_EPOCH_SECONDS = 0.25
_START_SECONDS = 0.01  # what one more worker adds to an epoch that starts its own
_MIN_WORKER_BYTES = 16 << 20
_ACTORS_A_CORE = 4  # each holds torch in memory, on a node whose free memory is not known


class AutoExecutor:
    """Loads through workers, or in the trainer where that is proved to give the same.

    The trainer reads a copy of the dataset, which only `iter()` can take. So loading moves there
    with a new executor, between epochs. It moves out at any time, to workers that read that copy.

    The tuner counts reads in flight. Each read gets a worker, unless there are many and threads are
    proved safe. So storage meets the same gradual rise in load either way.
    """

    def __init__(
        self, spec: FetchSpec, config: RuntimeConfig, context: LoaderContext, run: EpochRun
    ) -> None:
        self._spec, self._config, self._context = spec, config, context
        self._cores = pools.share_of_cores(remote=config.remote)
        self._is_local = pools.traits_of(remote=config.remote).shares_memory
        self._ambient = Ambient.of_worker(forked=config.fork)
        self._inline: InlineExecutor | None = None
        self._workers: PoolExecutor | None = None
        self.handles: list[WorkerHandle] = []
        self._interval, self._due_at = _FIRST_SECONDS, 0.0
        self._step, self._has_read = 0.0, False
        self._work_since = context.metrics.snapshot()
        first = next(run.queue.peek(), ())
        self._batch_size = (length(first) if spec.batched else 1) or 1
        traits = context.profile.traits = traits_of(spec)
        needs_workers = (
            initialises_workers(spec) or config.timeout or spec.exclude or not self._is_local
        )
        self._may_inline = (
            not needs_workers and not context.profile.unproved and traits.needs_worker is False
        )
        self._is_fixed = self._may_inline and is_gathered(spec)
        # Workers that are not told of changes keep the first epoch's dataset, which no copy has.
        self._may_inline &= self._is_fixed or config.tracks or not config.persistent
        if context.profile.tuner is None:
            context.profile.tuner = Tuner(
                self._cores, 0 if self._may_inline and traits.vectorized else None
            )
        self._tuner = context.profile.tuner
        self._review_epoch()
        self._choose_place()

    def _choose_place(self) -> None:
        spec, config, context = self._spec, self._config, self._context
        wanted, started = self._may_inline and (self._is_fixed or not self._tuner.count), clock()
        if wanted and (private := self._private_copy()) is not None:
            context.metrics.record_scan(clock() - started)
            self._spec, self._tuner.count = private, 0
            # The copy draws no random numbers, so it is read unseeded and on any thread.
            self._inline = InlineExecutor(
                dataclasses.replace(private, dynamic=False), config, context, self._ambient
            )
        elif config.fork and self._holds_gpu_tensors():
            self._inline, self._is_fixed = InlineExecutor(spec, config, context), True
            context.notices.add(
                "The dataset or collate_fn holds CUDA tensors, which a forked worker cannot use, "
                "so batches are loaded in the trainer, as with num_workers=0: __getitem__ runs on "
                'the dataset itself, not on a copy. Pass multiprocessing_context="spawn" to load '
                "them in workers.",
                once="cuda tensors",
            )
        else:
            context.profile.unproved |= wanted
            self._may_inline, self._is_fixed = self._may_inline and not wanted, False
            if not self._tuner.count:
                self._tuner.leave_trainer()
        self.began_in_trainer = self._inline is not None

    def _private_copy(self) -> FetchSpec | None:
        room = limits.free_memory() // 8 // ranks.local_ranks()
        with self._ambient.applied():
            return private_copy(self._spec, room, Ownership(forked=self._config.fork))

    def _holds_gpu_tensors(self) -> bool:
        """Search for CUDA tensors. Long containers are slow, so they are searched only once."""
        profile = self._context.profile
        holds = holds_gpu_tensors(self._spec, thorough=not profile.off_gpu)
        profile.off_gpu = not holds and torch.cuda.is_initialized()
        return holds

    @property
    def sound(self) -> bool:
        return self._workers is None or self._workers.sound

    @property
    def finished(self) -> bool:
        return self._workers is not None and self._workers.finished

    def suits_next_epoch(self) -> bool:
        """Whether this executor can go on: neither its epoch nor the next reads a dataset copy."""
        self._review_epoch()
        return not self.began_in_trainer and (self._tuner.count > 0 or not self._may_inline)

    def begin(self, run: EpochRun, skips: SkipLog | None) -> None:
        self._run, self._skips = run, skips
        if not self._has_read:  # or epochs that have become shorter than it would never be read
            self._interval = max(_FIRST_SECONDS, self._interval / 2)
        self._has_read = False
        self._batches = length(run.sampling.sampler)
        goes_on = self._workers is not None
        if self._inline is not None:
            self._inline.begin(run, skips)
        elif self._workers is None:
            self._start_workers()
        else:
            if not self._tuner.count:
                self._tuner.leave_trainer()
            self._context.profile.traits = traits_of(self._spec)
            self._workers.group.count = self._worker_count()
            self._workers.begin(run, skips)
        # A worker with little to do reports seldom, so its work must count across short epochs.
        self._restart_reading(keeps_work=goes_on)

    def _review_epoch(self) -> None:
        """Give the tuner the last epoch as a whole, since a short one ends before any reading."""
        profile, now = self._context.profile, self._context.metrics.snapshot()
        before, profile.epoch_mark = profile.epoch_mark, now
        if before is None or not self._tuner.count or not (batches := now.batches - before.batches):
            return
        work, waited = now.work.since(before.work), now.waited - before.waited
        if work.samples and work.busy and waited < _SHORT_EPOCH_SECONDS:
            self._step = (now.stepped - before.stepped) / batches
            reading = self._per_batch(work, 0.0, waited / batches)
            self._tuner.enter_trainer(dataclasses.replace(reading, may_inline=self._may_inline))

    def _per_batch(self, work: Totals, seconds: float, waiting: float) -> Reading:
        scale = self._batch_size / work.samples
        return Reading(
            seconds=seconds,
            step=self._step,
            waiting=waiting,
            load=work.busy * scale,
            cpu=max(work.cpu * scale, 1e-9),
            queued=work.queued * scale,
            transport=work.send * scale,
            batch_size=self._batch_size,
        )

    @property
    def _max_threads(self) -> int:
        is_threaded = self._is_local and self._context.profile.traits.threaded
        return min(MAX_THREADS, self._batch_size) if is_threaded else 1

    def _worker_count(self) -> int:
        profile = self._context.profile
        workers = math.ceil(self._tuner.count / profile.threads)
        if profile.threads > self._max_threads:  # the dataset has changed
            self._tuner.count, profile.threads = workers, 1
        return workers

    def _start_workers(self) -> None:
        self.close()
        count = self._worker_count()
        with self._ambient.applied():
            self._workers = PoolExecutor(self._spec, self._config, self._context, count)
        self._workers.handles = self._workers.group.handles = self.handles
        self._workers.begin(self._run, self._skips)

    def next(self) -> Any:
        if not self._is_fixed:
            self._tune()
        if self._inline is not None:
            return self._inline.next()
        assert self._workers is not None
        return self._workers.next(self._tune)

    def _restart_reading(self, *, keeps_work: bool = False) -> None:
        self._since = self._context.metrics.snapshot()
        if not keeps_work:
            self._work_since = self._since
        self._due_at = self._since.time + self._interval
        self._settled = self._workers is None or self._workers.group.all_started

    def _tune(self) -> None:
        workers, count = self._workers, self._tuner.count
        if not self._settled:
            # While workers are being forked, everything is slower than it will be.
            if workers is not None and workers.group.all_started:
                self._restart_reading()
            return
        if clock() < self._due_at or (workers is not None) != (count > 0):
            return  # a move that the tuner has asked for waits for the next epoch
        if (reading := self._reading(workers.group.count if workers else 0)) is None:
            return
        if not self._tuner.observe(reading) and not self._may_inline:
            self._tuner.leave_trainer()
        changed, self._has_read = self._tuner.count != count, True
        self._interval = _FIRST_SECONDS if changed else min(_LONGEST_SECONDS, 1.5 * self._interval)
        if count == 0 or self._tuner.count == 0:
            self._interval = max(self._interval, 4 * _FIRST_SECONDS)
        if workers is not None and self._tuner.count and changed:
            threads = math.ceil(self._tuner.count * self._max_threads / reading.room)
            self._context.profile.threads = min(threads, self._max_threads)
            workers.resize(self._worker_count())
        self._restart_reading()

    def _reading(self, count: int) -> Reading | None:
        metrics, since = self._context.metrics, self._since
        work = metrics.warm_work_since(self._work_since)
        seconds, batches = clock() - since.time, metrics.batches - since.batches
        if work.reports < max(1, count // 4) or not work.samples or not work.busy:
            return None
        stepped = metrics.stepped - since.stepped
        if batches:
            self._step = stepped / batches
        elif count == 0:
            return None
        reading = self._per_batch(work, seconds, max(0.0, seconds - stepped) / max(1, batches))
        steady = batches >= 4 * max(1, count)
        return dataclasses.replace(
            reading,
            steady=steady,
            room=self._room(count, reading.load) * self._max_threads,
            may_inline=(steady or self._step > reading.load) and self._may_inline,
        )

    def _room(self, count: int, load: float) -> int:
        """Return how many workers memory, the system's limits and the epoch's length allow."""
        metrics, config = self._context.metrics, self._config
        each = max(_MIN_WORKER_BYTES, metrics.worker_growth if self._is_local else 0)
        each += (config.prefetch + 1) * self._context.profile.batch_bytes
        limit, free = limits.memory()
        spare = (free - 0.1 * limit) / 2 / ranks.local_ranks()
        bounds = [MAX_WORKERS, count + spare / each, limits.max_workers() / 2]
        if self._is_local:
            tasks = limits.spare_tasks(limits.cgroups("pids")) / 2 / ranks.local_ranks()
            bounds.append(count + tasks / (1 + self._max_threads))
        if not self._is_local:
            bounds.append(_ACTORS_A_CORE * self._cores)
        if (threads := self._max_threads) > 1:
            bounds.append(max(self._cores, MAX_READS / threads))
        if self._batches is not None:
            is_shared = self._spec.splits and self._batch_size > 3 and threads == 1
            bounds.append(self._batches * (4 if is_shared else 1))
            if not config.persistent:
                bounds.append(math.sqrt(self._batches * load / _START_SECONDS) + 1)
        return max(1, math.floor(min(bounds)))

    @property
    def inline(self) -> InlineExecutor | None:
        return self._inline

    def close(self) -> None:
        for executor in (self._inline, self._workers):
            if executor is not None:
                executor.close()
        self._inline = self._workers = None
