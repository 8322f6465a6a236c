"""The iterator that `iter(loader)` returns. Runs in the trainer."""

import dataclasses
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stoker import pools, torch_internals
from stoker.engine.config import RuntimeConfig, spec_of
from stoker.engine.context import LoaderContext
from stoker.engine.executors.auto import AutoExecutor
from stoker.engine.executors.inline import InlineExecutor, holds_gpu_tensors
from stoker.engine.executors.interface import Executor
from stoker.engine.executors.pool import PoolExecutor
from stoker.engine.sampling import resume, shuffles
from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.sampling.index_queue import witness
from stoker.engine.sampling.sampler import LoaderSampler
from stoker.engine.sampling.steering import SteeringWatch
from stoker.engine.supervision.skips import SkipLog
from stoker.fetch.seeding import may_borrow_generators
from stoker.fetch.stream import ReplayMismatch
from stoker.introspect import exclusion
from stoker.introspect.changes import ChangeDetector
from stoker.metrics import clock
from stoker.options import Options
from stoker.pipeline import is_gathered
from stoker.plan import keys
from stoker.plan.state import EpochStart, Misfit
from stoker.pools.interface import WorkerHandle
from stoker.system import forks
from stoker.torch_internals import untraced
from stoker.warn import warn_user


class LoaderIterator(torch_internals.BaseIterator):
    """Opens each epoch, chooses an executor for it, and delivers that executor's batches.

    Nothing that the iterator owns refers back to it, so its workers end with its last reference.
    """

    def __init__(self, loader: DataLoader[Any], options: Options, context: LoaderContext) -> None:
        self._options, self._context = options, context
        self._spec = spec_of(loader, options, context.profile.decision)
        self._config = RuntimeConfig.of(loader, options)
        self._executor: Executor | None = None
        self._detector: ChangeDetector | None = None
        self._run: EpochRun | None = None
        self._workers: list[WorkerHandle] = []
        self._closed_message = ""
        self._restart_from: DataLoader[Any] | None = None
        self._reset(loader, first_iter=True)

    @untraced
    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        started, context = clock(), self._context
        context.resources.await_dismissed()
        context.metrics.record_epoch()
        context.profile.decision.begin_epoch(loader.dataset, loader.collate_fn)
        self._index_sampler = torch_internals.index_sampler(loader)
        self._reported_length = torch_internals.reported_length(loader)
        self._num_yielded, self._closed_message, self._returned_at = 0, "", 0.0
        self._undelivered: list[Any] = []
        run = self._run = context.checkpoint.run = self._open_epoch(loader)
        context.numbering.note_iter(run, context.notices.add)
        self._may_be_exhausted = (
            run.resumed and self._spec.stream and not context.numbering.is_driving
        )
        self._restart_from = loader if self._may_be_exhausted or run.unchecked else None
        if self._spec.dynamic:
            run.queue.watch = SteeringWatch(
                self._index_sampler, self._spec.dataset, context.notices.add
            )
            run.queue.watch.sampler_ran()
        try:
            self._follow_changes(loader, first_iter)
            self._begin(run)
        except BaseException:
            self.close("could not begin its epoch")
            raise
        context.metrics.record_start(started, clock())
        context.notices.warn()

    def _open_epoch(self, loader: DataLoader[Any]) -> EpochRun:
        spec, config, context = self._spec, self._config, self._context
        streams = max(1, config.workers) if spec.stream else 0
        before = self._run.epoch_start if self._run else None
        state, context.checkpoint.loaded = context.checkpoint.loaded, None
        if state is not None:
            context.seeds.unbroken.go_on(is_final=state.complete)
            if config.persistent:
                before = state.epoch_start
            if not state.complete and (run := self._resume(loader, state, streams)):
                return run
        latest = context.checkpoint.run
        sampling = LoaderSampler.of(loader, latest.sampling if latest else None)
        sampling.as_arrays = (config.auto or not config.workers) and is_gathered(spec)
        epoch_start = EpochStart(
            random="",
            sampler_epoch=sampling.epoch,
            draws_seed=before is None or spec.dynamic,
            iterates_twice=before is None and config.workers > 0 and not spec.dynamic,
            in_blocks=spec.dynamic,
        )
        if before is not None and not spec.dynamic:
            epoch_start.base_seed, epoch_start.iterations = before.base_seed, before.iterations + 1
        return context.seeds.open_epoch(sampling, epoch_start, streams)

    def _resume(self, loader: DataLoader[Any], state: Any, streams: int) -> EpochRun | None:
        try:
            run = resume.resume(loader, state, streams, self._context.numbering.is_driving)
        except Misfit as reason:
            self._context.notices.add(
                f"The loaded state does not fit: {reason}. The epoch starts afresh."
            )
            return None
        if notice := resume.stream_notice(loader, state):
            self._context.notices.add(notice)
        return run

    def _follow_changes(self, loader: DataLoader[Any], first_iter: bool) -> None:
        """Make this epoch's spec, and end the workers if their dataset is out of date."""
        if self._executor is not None and not (self._config.workers and self._config.tracks):
            return
        if not first_iter:
            self._spec = spec_of(loader, self._options, self._context.profile.decision)
        if self._spec.dynamic:
            self._spec = self._spec.salted()
        if cache := self._context.caching.cache_for(self._spec, self._options, loader.num_workers):
            self._spec = dataclasses.replace(self._spec, cache=cache)
        if isinstance(self._executor, AutoExecutor) and not self._executor.suits_next_epoch():
            self._shutdown_workers()
        if self._executor is None or self._detector is None:
            self._detector = None
            return
        started = clock()
        if (stale := self._detector.update(*self._watched())) is None:
            self._context.metrics.record_scan(clock() - started)
        else:
            self._context.metrics.record_replacement(stale)
            self._shutdown_workers()

    def _watched(self) -> tuple[dict[str, Any], Any]:
        return self._spec.roots(), exclusion.targets(self._spec.dataset, self._spec.exclude)

    def _adopt(self, executor: Executor) -> Executor:
        self._executor, self._workers = executor, executor.handles
        self._close_executor = weakref.finalize(self, _close, executor)
        if self._config.workers:
            forks.register(self)
        return executor

    def _begin(self, run: EpochRun) -> None:
        spec, config, context = self._spec, self._config, self._context
        context.checkpoint.spec, context.checkpoint.config = spec, config
        if (executor := self._executor) is None:
            if (iterations := run.epoch_start.iterations) > 1:
                run.worker_seed = keys.derived_seed(run.worker_seed, "epoch", iterations)
            if config.auto:
                executor = self._adopt(AutoExecutor(spec, config, context, run))
            elif config.workers:
                executor = self._adopt(PoolExecutor(spec, config, context, config.workers))
            else:
                executor = self._adopt(InlineExecutor(spec, config, context))
            # An iterator that is not persistent is only reset by code that keeps it, as timm does.
            if not (config.tracks and config.persistent) or self._inline() is not None:
                self._detector = None
            elif self._detector is None:
                self._detector = ChangeDetector(*self._watched())
        skips = self._skips = SkipLog(spec, run, context) if spec.skips else None
        executor.begin(run, skips)

    def _inline(self) -> InlineExecutor | None:
        executor = (
            self._executor.inline if isinstance(self._executor, AutoExecutor) else self._executor
        )
        return executor if isinstance(executor, InlineExecutor) else None

    def _leave_generators_alone(self, inline: InlineExecutor) -> None:
        """Move loading to a worker, since seeding on this thread would disturb the loop's draws."""
        if holds_gpu_tensors(self._spec):
            return inline.draw_unseeded()
        assert self._run is not None
        self._shutdown_workers()
        spec = dataclasses.replace(self._spec, worker_init_fn=None)
        self._config = self._config.with_one_worker()
        executor = self._adopt(PoolExecutor(spec, self._config, self._context, 1))
        return executor.begin(self._run, self._skips)

    @untraced
    def _next_index(self) -> Any:
        """Skip and return the next indices that no worker has, as code for torch expects."""
        assert self._run is not None
        number, indices = self._run.queue.draw()
        self._run.queue.deliver(number, indices)
        is_own_array = shuffles.applies(self._index_sampler) and type(indices) is np.ndarray
        return indices.tolist() if is_own_array else indices

    @untraced
    def __next__(self) -> Any:
        if torch_internals.profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#stoker.__next__"):
                return self._next()
        return self._next()

    def _next(self) -> Any:
        if self._undelivered:
            return self._undelivered.pop()
        inline = self._inline() if self._spec.dynamic else None
        if inline is not None and inline.borrows_generators and not may_borrow_generators():
            self._leave_generators_alone(inline)
        if (executor := self._executor) is None:
            raise (
                RuntimeError(self._closed_message) if self._closed_message else self._end_of_epoch()
            )
        started, context = clock(), self._context
        stepped, batch = started - self._returned_at if self._num_yielded else 0.0, _NOTHING_LEFT
        try:
            batch = executor.next()
        except StopIteration:
            # The state was taken after a stream's last batch, which could not be known then.
            if not self._may_be_exhausted:
                self._restart_from = None
        except ReplayMismatch:
            context.notices.add(resume.REPLAY_MISMATCH)
        except Exception:
            context.notices.warn()
            raise
        finally:
            if not executor.sound:
                self.close("lost its workers to an earlier error")
            elif executor.finished and self._may_end_workers(batch):
                self._shutdown_workers()
            self._returned_at = clock()
            context.metrics.record_wait(
                started, self._returned_at, stepped, batch is not _NOTHING_LEFT
            )
        if batch is _NOTHING_LEFT:
            if self._restart_from is not None:
                return self._start_over()
            context.notices.warn()
            raise self._end_of_epoch()
        if self._restart_from is not None and not (self._run and self._run.unchecked):
            self._restart_from = None  # a persistent loader and its iterator would form a cycle
        if self._spec.cache is not None:
            context.caching.record_batch(self._returned_at - started, stepped)
        self._num_yielded += 1
        if self._num_yielded == 1:
            self._note_first_batch(self._returned_at - started)
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            self._warn_of_length()
        transform = self._options.device_transform
        batch = batch if transform is None else transform(batch)
        if context.notices.pending:
            self._undelivered = [batch]  # in case the warning is raised as an error
            context.notices.warn()
            self._undelivered = []
        return batch

    def _end_of_epoch(self) -> StopIteration:
        """Return `StopIteration` once dismissed workers have exited, so their output is on disk."""
        self._context.resources.await_dismissed()
        return StopIteration()

    def _may_end_workers(self, last: Any) -> bool:
        """Whether workers may end now. The producer of a CUDA tensor must outlive its use."""
        is_in_use = last is not _NOTHING_LEFT and torch.cuda.is_initialized()
        return not (self._config.persistent or is_in_use)

    def _start_over(self) -> Any:
        """Return the first batch of a new epoch, in place of a resumed one that cannot go on."""
        loader = self._restart_from
        assert loader is not None
        if not self._config.persistent:
            self._shutdown_workers()
            self._run = None
        self._reset(loader)
        return self._next()

    def _note_first_batch(self, seconds: float) -> None:
        run, seen, self._may_be_exhausted = self._run, None, False
        if run and run.resumed:
            # The program may restore the generator after iter().
            self._context.seeds.unbroken.go_on(is_final=True)
        is_shuffled = run and getattr(run.sampling.dated, "shuffle", run.sampling.dated is not None)
        if run and is_shuffled and run.queue.delivered:
            first = witness(run.queue.last_indices, self._spec.batched)
            seen = first and f"{run.epoch_start.sampler_epoch} {first}"
        other_thread = threading.current_thread() is not threading.main_thread()
        self._context.metrics.record_first_batch(seconds, other_thread, seen)

    def _warn_of_length(self) -> None:
        # Programs filter this warning by its text, so it keeps torch's opening words.
        text = (
            f"Length of IterableDataset {self._spec.dataset} was reported to be "
            f"{self._reported_length}, but {self._num_yielded} samples have been fetched."
        )
        if self._config.workers:
            text += (
                " For multiprocessing data-loading, this usually means that every worker yields "
                "the whole stream instead of its share: see get_worker_info()."
            )
        warn_user(text)

    def settle(self) -> None:
        """Bring the metrics up to date with what the trainer has loaded itself."""
        if (inline := self._inline()) is not None:
            inline.settle()

    def live_workers(self) -> list[WorkerHandle]:
        """Return the running workers on this machine, whose process ids are meaningful here."""
        is_local = pools.traits_of(remote=self._config.remote).shares_memory
        return list(self._workers) if self._executor is not None and is_local else []

    @untraced
    def close(self, reason: str = "was closed") -> None:
        """End the workers. A later `next()` raises, so that no epoch is cut short silently."""
        if self._executor is not None and not self._executor.finished:
            self._closed_message = (
                f"This iterator {reason}. Call iter() on the loader for a new epoch."
            )
        self._shutdown_workers()

    def disown(self) -> None:
        """Forget the parent's workers in a forked child. Its next `iter()` starts new ones."""
        if self._executor is not None and self._config.workers:
            self._executor, self._workers = None, []
            self._closed_message = (
                "This iterator's workers are the parent process's. Call iter() here."
            )

    @untraced
    def _shutdown_workers(self) -> None:
        if self._executor is not None:
            self._executor = None
            self._close_executor()


@untraced
def _close(executor: Executor) -> None:
    """Close the executor. As a finalizer, this can run in the middle of compiled code."""
    executor.close()


_NOTHING_LEFT = object()
