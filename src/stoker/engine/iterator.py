"""What `iter(loader)` returns. Runs in the trainer."""

import dataclasses
import threading
import weakref
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stoker import torch_internals
from stoker.compiler.gather import can_gather
from stoker.engine.config import Settings, job_of
from stoker.engine.context import Ledger
from stoker.engine.executors.auto import AutoFeed
from stoker.engine.executors.inline import InlineFeed, holds_gpu_tensors
from stoker.engine.executors.pool import WorkerFeed
from stoker.engine.sampling import resume, shuffles
from stoker.engine.sampling.epoch import EpochRun, witness
from stoker.engine.sampling.sampler import Sampling
from stoker.engine.sampling.steering import SteeringWatch
from stoker.engine.supervision.skips import SkipBook
from stoker.engine.tracker import Tracker
from stoker.fetch.meter import clock
from stoker.fetch.seeding import may_borrow_generators
from stoker.introspect.changes import Patch
from stoker.options import Options
from stoker.plan import keys
from stoker.plan.state import Opening
from stoker.pools.interface import Member
from stoker.pools.process.session import finish_stopped
from stoker.system import forks
from stoker.warn import warn_user


class LoaderIterator(torch_internals.BaseIterator):
    """Nothing that it owns refers back to it, so its workers end with its last reference."""

    def __init__(self, loader: DataLoader[Any], options: Options, ledger: Ledger) -> None:
        self._options, self._ledger = options, ledger
        self._job = job_of(loader, options)
        self._settings = Settings.of(loader, options)
        self._feed: InlineFeed | WorkerFeed | AutoFeed | None = None
        self._tracker: Tracker | None = None
        self._run: EpochRun | None = None
        self._workers: list[Member] = []
        self._refusal = ""
        self._restart_from: DataLoader[Any] | None = None
        forks.register(self)
        self._reset(loader, first_iter=True)

    def _reset(self, loader: DataLoader[Any], first_iter: bool = False) -> None:
        started, ledger = clock(), self._ledger
        finish_stopped()
        ledger.counters.epochs += 1
        self._index_sampler = torch_internals.index_sampler(loader)
        self._reported_length = torch_internals.reported_length(loader)
        self._num_yielded, self._refusal, self._returned_at = 0, "", 0.0
        self._kept_back: list[Any] = []
        run = self._run = ledger.run = self._open_epoch(loader)
        self._restart_from = loader if run.resumed and run.streams else None
        if self._job.dynamic:
            run.order.watch = SteeringWatch(self._index_sampler, self._job.dataset, ledger.notice)
            run.order.watch.sampler_ran()
        try:
            self._begin(run, self._follow_changes(loader))
        except BaseException:
            self.close("could not begin its epoch")
            raise
        ledger.counters.starting += clock() - started
        ledger.counters.add_wait(started, clock())
        ledger.warn()

    def _open_epoch(self, loader: DataLoader[Any]) -> EpochRun:
        job, settings, ledger = self._job, self._settings, self._ledger
        streams = max(1, settings.workers) if job.stream else 0
        before = self._run.opening if self._run else None
        state, ledger.loaded = ledger.loaded, None
        if state is not None:
            if settings.persistent:
                before = state.opening
            if not state.complete and (run := self._resume(loader, state, streams)):
                return run
        in_trainer = settings.auto or not settings.workers
        sampling = Sampling(loader, as_arrays=in_trainer and can_gather(job))
        opening = Opening(
            random="",
            sampler_epoch=sampling.epoch,
            draws_seed=before is None or job.dynamic,
            iterates_twice=before is None and settings.workers > 0 and not job.dynamic,
            in_blocks=job.dynamic,
        )
        if before is not None and not job.dynamic:
            opening.base_seed, opening.iterations = before.base_seed, before.iterations + 1
        return EpochRun.fresh(sampling, opening, streams)

    def _resume(self, loader: DataLoader[Any], state: Any, streams: int) -> EpochRun | None:
        try:
            run = resume.resume(loader, state, streams)
        except resume.Misfit as reason:
            self._ledger.notice(
                f"The loaded state does not fit: {reason}. The epoch starts afresh."
            )
            return None
        if replayed := sum(mark.since for mark in state.streams if mark.state is None):
            self._ledger.notice(
                f"To resume, {replayed} batches of the IterableDataset are read again and thrown "
                "away. Give it state_dict and load_state_dict methods to go on at once."
            )
        return run

    def _follow_changes(self, loader: DataLoader[Any]) -> list[Patch]:
        """Ends the workers if they cannot be brought up to date."""
        if self._feed is not None and not (self._settings.workers and self._settings.tracks):
            return []
        self._job = job_of(loader, self._options).salted()
        if isinstance(self._feed, AutoFeed) and not self._feed.suits_next_epoch():
            self._shutdown_workers()
        if self._feed is None or self._tracker is None:
            self._tracker = None
            return []
        patches, stale = self._tracker.update(self._job)
        if stale is not None:
            self._ledger.counters.replaced_for, self._ledger.probed = stale, False
            self._shutdown_workers()
        return patches

    def _begin(self, run: EpochRun, patches: list[Patch]) -> None:
        job, settings, ledger = self._job, self._settings, self._ledger
        ledger.job, ledger.settings = job, settings
        if self._feed is None:
            if (iterations := run.opening.iterations) > 1:
                run.worker_seed = keys.derived_seed(run.worker_seed, "epoch", iterations)
            if settings.auto:
                self._feed = AutoFeed(job, settings, ledger, run)
                self._workers = self._feed.members
            elif settings.workers:
                self._feed = WorkerFeed(job, settings, ledger, settings.workers)
                self._workers = self._feed.team.members
            else:
                self._feed = InlineFeed(job, settings, ledger)
            self._close_feed = weakref.finalize(self, self._feed.close)
            # An iterator that is not persistent is only reset by code that keeps it, as timm does.
            if not (settings.tracks and settings.persistent) or self._inline() is not None:
                self._tracker = None
            elif self._tracker is None:
                self._tracker = Tracker(job)
        skips = self._skips = SkipBook(job, run, ledger) if job.skips else None
        if isinstance(self._feed, InlineFeed):
            self._feed.begin(run, skips)
        else:
            self._feed.begin(run, skips, patches)

    def _inline(self) -> InlineFeed | None:
        feed = self._feed.inline if isinstance(self._feed, AutoFeed) else self._feed
        return feed if isinstance(feed, InlineFeed) else None

    def _leave_generators_alone(self, inline: InlineFeed) -> None:
        """Seeding on this thread would disturb the training loop's draws, so a worker does it."""
        if holds_gpu_tensors(self._job):
            return inline.draw_unseeded()
        assert self._run is not None
        self._shutdown_workers()
        job = dataclasses.replace(self._job, worker_init_fn=None)
        self._settings = self._settings.with_one_worker()
        self._feed = WorkerFeed(job, self._settings, self._ledger, 1)
        self._close_feed = weakref.finalize(self, self._feed.close)
        self._workers = self._feed.team.members
        return self._feed.begin(self._run, self._skips)

    def _next_index(self) -> Any:
        """Pass over the next indices that no worker has yet, as code written for torch expects."""
        assert self._run is not None
        number, indices = self._run.order.draw()
        self._run.order.deliver(number, indices)
        is_own_array = shuffles.applies(self._index_sampler) and type(indices) is np.ndarray
        return indices.tolist() if is_own_array else indices

    def __next__(self) -> Any:
        if torch_internals.profiling():
            with torch.profiler.record_function("enumerate(DataLoader)#stoker.__next__"):
                return self._next()
        return self._next()

    def _next(self) -> Any:
        if self._kept_back:
            return self._kept_back.pop()
        inline = self._inline() if self._job.dynamic else None
        if inline is not None and inline.borrows_generators and not may_borrow_generators():
            self._leave_generators_alone(inline)
        if (feed := self._feed) is None:
            raise RuntimeError(self._refusal) if self._refusal else StopIteration
        started, ledger = clock(), self._ledger
        counters = ledger.counters
        if self._num_yielded:
            counters.stepped += started - self._returned_at
        try:
            batch = feed.next()
        except StopIteration:
            if (loader := self._restart_from) is None:
                ledger.warn()
                raise
            batch = _NOTHING_LEFT
        except Exception:
            ledger.warn()
            raise
        finally:
            if not feed.sound:
                self.close("lost its workers to an earlier error")
            elif feed.finished and not self._settings.persistent:
                self._shutdown_workers()
            self._returned_at = clock()
            counters.add_wait(started, self._returned_at)
        if batch is _NOTHING_LEFT:
            return self._start_over(loader)
        counters.batches += 1
        self._num_yielded += 1
        if self._num_yielded == 1:
            self._note_first_batch(self._returned_at - started)
        if self._reported_length is not None and self._num_yielded > self._reported_length:
            self._warn_of_length()
        transform = self._options.device_transform
        batch = batch if transform is None else transform(batch)
        if ledger.notices:
            self._kept_back = [batch]  # in case the warning is raised as an error
            ledger.warn()
            self._kept_back = []
        return batch

    def _start_over(self, loader: Any) -> Any:
        """The state was taken after a stream's last batch, which could not be known then."""
        if not self._settings.persistent:
            self._shutdown_workers()
            self._run = None
        self._reset(loader)
        return self._next()

    def _note_first_batch(self, seconds: float) -> None:
        counters, run = self._ledger.counters, self._run
        self._restart_from = None
        counters.first_batches += seconds
        counters.other_thread |= threading.current_thread() is not threading.main_thread()
        if run and getattr(run.sampling.dated, "shuffle", run.sampling.dated is not None):
            first = (
                witness(run.order.last_indices, self._job.batched) if run.order.delivered else None
            )
            seen = first and f"{run.opening.sampler_epoch} {first}"
            counters.repeated_order = seen is not None and seen == counters.first_witness
            counters.first_witness = seen

    def _warn_of_length(self) -> None:
        # Programs filter this warning by its text, so it keeps torch's opening words.
        text = (
            f"Length of IterableDataset {self._job.dataset} was reported to be "
            f"{self._reported_length}, but {self._num_yielded} samples have been fetched."
        )
        if self._settings.workers:
            text += (
                " For multiprocessing data-loading, this usually means that every worker yields "
                "the whole stream instead of its share: see get_worker_info()."
            )
        warn_user(text)

    def settle(self) -> None:
        """Bring the counters up to date with what the trainer has loaded itself."""
        if isinstance(self._feed, (InlineFeed, AutoFeed)):
            self._feed.settle()

    def live_workers(self) -> list[Member]:
        """Those on this machine, where their process ids mean something."""
        return [] if self._feed is None or self._settings.remote else list(self._workers)

    def close(self, reason: str = "was closed") -> None:
        """End the workers. Going on would cut the epoch short in silence, so that then raises."""
        if self._feed is not None and not self._feed.finished:
            self._refusal = f"This iterator {reason}. Call iter() on the loader for a new epoch."
        self._shutdown_workers()

    def disown(self) -> None:
        """In a forked child, whose next `iter()` gets workers of its own."""
        if self._feed is not None and self._settings.workers:
            self._feed, self._workers = None, []
            self._refusal = "This iterator's workers are the parent process's. Call iter() here."

    def _shutdown_workers(self) -> None:
        if self._feed is not None:
            self._feed = None
            self._close_feed()


_NOTHING_LEFT = object()
