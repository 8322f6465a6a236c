"""Diagnoses why the loop waits, and recommends a change. These functions have no side effects."""

import math
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from stoker.metrics import Circumstances
from stoker.sizes import counted, format_arguments, format_seconds, format_size
from stoker.stats.figures import Figures
from stoker.stats.wording import can_apply, how_to_apply

Cause = Literal["model", "cpu", "io", "stragglers", "startup", "transport", "memory"]

MIN_BATCHES = 6
_OTHER_DRAWS = "Random draws will differ from torch's."
WAITING = 0.08
"""The share of its time that a loop may wait while the model still counts as the limit."""
_COPIES_BYTES = 256 << 20
_SLOW_FORK_SECONDS = 0.025
_START_SECONDS = 0.015
_LAUNCH_SECONDS = 0.04  # what an epoch pays for having workers at all, with their first batches
_CORES_BESIDE = 0.3
_MOVING_SECONDS = 0.001  # an allowance for sending a batch, while no worker has measured that
_KEPT = 0.7  # the share of a possible saving that is promised, since a change has its own costs


@dataclass(frozen=True)
class Verdict:
    verdict: Cause | None
    """The cause of the waiting, or None if there is too little evidence."""
    evidence: str
    advice: str
    change: dict[str, Any] = field(default_factory=dict)
    """The loader arguments that the advice recommends, if any."""
    gain: float | None = None


class _Case:
    def __init__(self, figures: Figures, around: Circumstances) -> None:
        f = self.f = figures
        self.c = around
        self.waited = f.waiting_share * f.seconds
        self.step = (f.seconds - self.waited) / f.batches
        self.read = (f.computing_seconds + f.io_seconds) * f.batch_size
        self.load = self.read + f.collate_seconds
        self.cores = max(1, round(around.cores))
        self.waits_on_io = f.io_seconds > f.computing_seconds
        # Workers are forked one after another, so the waiting goes on after the first batch.
        later = max(0, min(f.workers, f.batches // max(1, f.epochs)) - 1)
        self.later_forks = later * max(0.0, f.fork_seconds - self.step) if around.fork else 0.0
        self.start = f.startup_seconds + f.first_batch_seconds + self.later_forks
        self.starts = (self.start - self.load) * f.epochs > self.waited / 2
        self.share = f"The loop waits {f.waiting_share:.0%} of the time"

    def how(self, **change: Any) -> str:
        return how_to_apply(change, self.c.builder)

    def setting(self, cause: Cause, evidence: str, rest: str, **change: Any) -> Verdict:
        if not can_apply(change, self.c.builder):
            advice = f"{format_arguments(change)} would help, but {self.c.builder} cannot set it."
            return Verdict(cause, evidence, advice)
        how = self.how(**change)
        return Verdict(cause, evidence, how[0].upper() + how[1:] + rest, change)

    def no_workers(self, cause: Cause, evidence: str) -> Verdict:
        kept = {"persistent_workers": False} if self.c.persistent else {}
        rest = ", with no prefetch_factor, timeout or multiprocessing_context."
        return self.setting(cause, evidence, rest, num_workers=0, **kept)

    def promising(self, verdict: Verdict, batch_seconds: float) -> Verdict:
        """Add the expected gain to a verdict, if a batch and its step took `batch_seconds`."""
        now = self.f.seconds / self.f.batches
        gain = now / (now - _KEPT * (now - max(self.step, batch_seconds)))
        return replace(verdict, gain=gain if gain >= 1.1 and verdict.change else None)

    def with_workers(self, count: int) -> float:
        """Estimate the seconds per batch with `count` workers, including their start-up."""
        f = self.f
        moving = f.transport_seconds if f.workers else _MOVING_SECONDS
        computing = f.computing_seconds * f.batch_size + f.collate_seconds + moving
        start = count * _START_SECONDS + (0 if f.workers else _LAUNCH_SECONDS)
        starting = 0 if self.c.persistent else start * f.epochs / f.batches
        first = self.load * f.epochs / f.batches
        paces = (self.load + moving) / count, (computing + self.step) / self.cores
        return max(*paces, self.step + moving / 2) + starting + first

    def without(self, seconds: float) -> float:
        """Estimate the seconds per batch if each epoch but the first were `seconds` shorter."""
        return (self.f.seconds - seconds * max(1, self.f.epochs - 1)) / self.f.batches

    def memory(self) -> Verdict | None:
        f, c = self.f, self.c
        growth = c.worker_growth - (c.prefetch + 3) * f.batch_bytes
        total = growth * f.workers * c.ranks
        evidence = f"Each worker has grown by {format_size(growth)}, {format_size(total)} in all"
        if c.big_list and c.big_list[1] > growth / 4 and total > _COPIES_BYTES:
            path, size = c.big_list
            return Verdict(
                "memory",
                f"{evidence}. Reading {path} ({format_size(size)} of Python objects) copies it "
                "into every worker.",
                f"Before making the loader, set {path} = stoker.share({path}).",
            )
        if total > 0.25 * c.memory_limit:
            advice = ", and look for samples or handles that the dataset keeps."
            return self.setting(
                "memory", f"{evidence}.", advice, num_workers=max(1, f.workers // 2)
            )
        return None

    def model(self) -> Verdict | None:
        if self.f.waiting_share >= WAITING:
            return None
        evidence = f"{self.share}; a step takes {format_seconds(self.step)}."
        return Verdict("model", evidence, "The loader keeps up. Speed up the training step.")

    def too_many(self) -> Verdict | None:
        f, c = self.f, self.c
        if (
            f.workers <= 2 * self.cores
            or self.waits_on_io
            or (self.starts and self.with_workers(self.cores) > self.step + self.load)
            or f.core_wait_seconds < f.computing_seconds / 2
        ):
            return None
        ranks = f" (its share among {c.ranks} ranks)" if c.ranks > 1 else ""
        evidence = (
            f"{self.share}. {f.workers} workers compete for {c.cores:.3g} cores{ranks}: a sample "
            f"computes for {format_seconds(f.computing_seconds)} and waits "
            f"{format_seconds(f.core_wait_seconds)} for a core."
        )
        verdict = self.setting("cpu", evidence, ".", num_workers=self.cores)
        return self.promising(verdict, self.with_workers(self.cores))

    def needs_no_workers(self) -> Verdict | None:
        f = self.f
        if not f.workers or self.waits_on_io or self.c.auto or self.load > self.waited / f.batches:
            return None
        if not self.starts and f.transport_seconds < self.load / 3:
            return None
        evidence = (
            f"{self.share}: {format_seconds(self.waited / f.batches)} a batch, though loading one "
            f"takes only {format_seconds(self.load)}. This data needs no workers."
        )
        verdict = self.no_workers("startup" if self.starts else "transport", evidence)
        return self.promising(verdict, self.step + self.load)

    def slow_iter(self) -> Verdict | None:
        """Blame the work on the whole dataset that `iter()` does in every epoch."""
        f, c = self.f, self.c
        if f.epochs < 2 or c.scan_seconds * f.epochs < self.waited / 3:
            return None
        evidence = f"{self.share}. Each iter() takes {format_seconds(c.scan_seconds)} to"
        if f.workers:
            evidence += " compare the dataset with what it was."
            rest = ", unless you change the dataset between epochs."
            verdict = self.setting("startup", evidence, rest, track_changes=False)
        else:
            verdict = self.no_workers("startup", f'{evidence} copy the dataset for "auto".')
        return self.promising(verdict, self.without(c.scan_seconds))

    def startup(self) -> Verdict | None:
        f, c = self.f, self.c
        if not f.workers or self.start * f.epochs < self.waited / 2:
            return None
        evidence = (
            f"{self.share}, mostly at the start of an epoch: {format_seconds(f.startup_seconds)} "
            f"in iter() and {format_seconds(f.first_batch_seconds)} for the first batch."
        )
        if self.load > self.start / 2:
            if c.dynamic or c.stream:
                return None
            rest = f", so that all workers share the first batch. {_OTHER_DRAWS}"
            sharing = min(f.workers, 8, f.workers if self.waits_on_io else self.cores)
            # A worker reads the first piece alone, and each of the others has to be started.
            saved = self.load * (1 - 2 / sharing) - sharing * _START_SECONDS
            saved *= f.batches < f.workers * f.epochs
            verdict = self.setting("startup", evidence, rest, schedule="dynamic")
            return self.promising(verdict, self.without(saved))
        if c.fork and f.fork_seconds > _SLOW_FORK_SECONDS:
            evidence += (
                f" This process is big, so each fork takes {format_seconds(f.fork_seconds)}."
            )
            rest = ", and call stoker.warm() early."
            verdict = self.setting("startup", evidence, rest, multiprocessing_context="forkserver")
            saved = self.start - self.load - f.workers * _START_SECONDS
            return self.promising(verdict, self.without(saved))
        if not c.persistent and f.epochs > 1:
            verdict = self.setting("startup", evidence, ".", persistent_workers=True)
            return self.promising(verdict, self.without(self.start - self.load))
        advice = "This is paid once." if c.fork else "Call stoker.warm() early in the program."
        return Verdict("startup", evidence, advice)

    def stragglers(self) -> Verdict | None:
        f, c = self.f, self.c
        if f.workers < 2 or not f.slowest or f.slowest[0][1] < 4 * f.sample_seconds:
            return None
        busy = f.samples * f.sample_seconds + f.batches * f.collate_seconds
        if (used := busy / (f.workers * f.seconds)) > 0.6 or f.slowest[0][1] < 0.005:
            return None
        index, seconds = f.slowest[0]
        evidence = (
            f"{self.share}, while the workers are idle {1 - used:.0%} of it. The sample at index "
            f"{index!r} takes {format_seconds(seconds)}, and the average one "
            f"{format_seconds(f.sample_seconds)}."
        )
        if c.dynamic or c.stream or seconds > self.read:
            rest = ", so that other batches can pass a slow one. Their order will vary."
            schedule = {} if c.dynamic or c.stream else {"schedule": "dynamic"}
            verdict = self.setting("stragglers", evidence, rest, in_order=False, **schedule)
        else:
            rest = f", so that idle workers share a slow batch. {_OTHER_DRAWS}"
            verdict = self.setting("stragglers", evidence, rest, schedule="dynamic")
        return self.promising(
            verdict, self.with_workers(f.workers) + seconds * f.epochs / f.batches
        )

    def transport(self) -> Verdict | None:
        f = self.f
        if (moving := f.transport_seconds + f.device_copy_seconds) < self.load:
            return None
        evidence = (
            f"{self.share}. Moving a batch of {format_size(f.batch_bytes)} takes "
            f"{format_seconds(moving)}, and loading it {format_seconds(self.load)}."
        )
        advice = (
            "Send less: return uint8 and convert it in device_transform=, and return a few big "
            "tensors in place of many Python objects."
        )
        return Verdict("transport", evidence, advice)

    def io(self) -> Verdict | None:
        f, c = self.f, self.c
        if not self.waits_on_io:
            return None
        evidence = (
            f"{self.share}. A sample waits {format_seconds(f.io_seconds)} on I/O, and computes "
            f"for {format_seconds(f.computing_seconds)}."
        )
        # If readers queue for one device, a read takes its best time multiplied by their number.
        queue = f.io_seconds / c.fastest_sample / f.workers if c.fastest_sample and f.workers else 0
        if c.saturated or (f.workers >= 3 and 0.5 < queue < 1.5):
            evidence += (
                " More workers were tried, and delivered no more."
                if c.saturated
                else f" The quickest took {format_seconds(c.fastest_sample)}, so the workers "
                "most likely queue for one disk, and more would not help."
            )
            advice = (
                "Read less: dataset = stoker.cache(dataset) reads each sample once, with any "
                "random step as its transform=, and stoker.ChunkSampler keeps reads in order."
            )
            if c.reads_files:
                how = self.how(cache_bytes="auto")
                advice = f"Read less: {how}, or cache_dir=, to keep what each file gives."
            return Verdict("io", evidence, advice)
        filling = round(self.cores * (1 + f.io_seconds / max(f.computing_seconds, 1e-9)))
        if f.workers * c.threads >= filling:
            return None  # enough reads overlap to keep the cores busy
        if c.auto:
            rest = ", if __getitem__ may run on several threads at once."
            return self.setting("io", evidence, rest, threads=8 * c.threads)
        return self._more_workers(
            "io", f"{evidence} Too few reads are in flight.", min(64, filling)
        )

    def library_threads(self) -> Verdict | None:
        """Keep a library's threads from competing in workers. The gain cannot be estimated."""
        f, c = self.f, self.c
        if c.cores_beside < _CORES_BESIDE or c.threads > 1 or c.dynamic or c.stream:
            return None
        evidence = (
            f"{self.share}. A sample computes for {format_seconds(f.computing_seconds)}, while "
            f"other threads, most likely a library's, use {c.cores_beside:.1f} cores beside it."
        )
        rest = f", so that each worker has one such thread. {_OTHER_DRAWS}"
        more = {"num_workers": self.cores} if f.workers < self.cores else {}
        return self.setting("cpu", evidence, rest, **more, schedule="dynamic")

    def cpu(self) -> Verdict:
        f = self.f
        evidence = f"{self.share}. A sample computes for {format_seconds(f.computing_seconds)}"
        if f.workers < self.cores and f.core_wait_seconds > f.computing_seconds / 3:
            waiting = format_seconds(f.core_wait_seconds)
            evidence += f", and waits {waiting} for a core, since other programs keep them busy."
        elif f.workers < self.cores and self.cores > 1 and self.load > 0.001:
            evidence += (
                f", and with {counted(f.workers, 'worker')} some of {self.cores} cores are idle."
            )
            more = self._more_workers("cpu", evidence, self.cores)
            if self.c.stream or (more.gain and not self.c.auto):
                return more
            evidence += " More workers would cost as much as they save." * (not self.c.auto)
        elif f.workers:
            evidence += f", and the workers keep all {self.cores} cores busy."
        else:
            evidence += ", in the trainer itself."
        lines = "explain()" if self.c.builder == "stoker" else "`stoker run --profile`"
        advice = f"Make a sample cheaper: {lines} shows what each line costs. "
        if self.c.file_cache is None and (self.c.may_cache or self.c.reads_files):
            advice += f"To keep its fixed steps, {self.how(cache_bytes='auto')}. "
        advice += "`stoker doctor` measures what the settings gain."
        return Verdict("cpu", evidence, advice)

    def _more_workers(self, cause: Cause, evidence: str, most: int) -> Verdict:
        needed = math.ceil(1.25 * self.load / max(self.step, 1e-6))
        if not self.c.persistent:  # every epoch pays for starting them
            work = self.load * self.f.batches / max(1, self.f.epochs)
            most = min(most, math.ceil(math.sqrt(work / _START_SECONDS)))
        count = max(self.f.workers + 1, min(most, needed))
        if self.c.stream:
            rest = ". Each worker must yield its own share of the stream: see get_worker_info()."
            return self.setting(cause, evidence, rest, num_workers=count)
        rest = f". To have it picked, {self.how(num_workers='auto')}."
        verdict = self.setting(cause, evidence, rest, num_workers=count)
        return self.promising(verdict, self.with_workers(count))


def judge(figures: Figures, around: Circumstances) -> Verdict:
    if around.other_thread:
        return Verdict(
            None,
            "Too little evidence: next() is called from a thread other than the main one, most "
            "likely a prefetcher, so its waiting is not the training loop's.",
            "Iterate over the loader in the training loop itself; it prefetches already.",
        )
    if figures.batches < MIN_BATCHES or not figures.samples:
        evidence = f"Too little evidence: {counted(figures.batches, 'batch')} so far."
        return Verdict(None, evidence, "Ask again after a few dozen batches.")
    case = _Case(figures, around)
    first = case.memory, case.model, case.too_many, case.needs_no_workers, case.slow_iter
    later = case.startup, case.stragglers, case.transport, case.io, case.library_threads
    verdicts = (check() for check in (*first, *later))
    return _heeding_warnings(next(filter(None, verdicts), None) or case.cpu(), figures, around)


def _heeding_warnings(verdict: Verdict, figures: Figures, around: Circumstances) -> Verdict:
    change = verdict.change
    adds_workers = change.get("num_workers", 0) > figures.workers
    reorders = adds_workers or not change.keys().isdisjoint(("schedule", "threads", "in_order"))
    against = {
        "memory": (adds_workers, "that memory is running out"),
        "same stream": (adds_workers, "that every worker reads the whole stream"),
        "copied generator": (adds_workers, "that all workers draw the same numbers"),
        "cuda tensors": (adds_workers, "that the dataset holds CUDA tensors"),
        "changing": (reorders, "that loading changes the dataset"),
    }
    for kind, (conflicts, text) in against.items():
        if conflicts and kind in around.warnings:
            advice = f"First act on the warning {text}. A faster setting would make that worse."
            return Verdict(verdict.verdict, verdict.evidence, advice)
    return verdict


def notes_on(around: Circumstances) -> list[str]:
    notes = []
    if around.repeated_order:
        notes.append(
            "The last two epochs began in the same order. Call sampler.set_epoch(epoch) first."
        )
    notes.append(
        "This measures the host's waiting. A GPU may still be busy with queued work meanwhile."
    )
    if around.world > 1:
        notes.append(
            "Under DDP, waiting for a slower rank counts as the model's time, so another rank may "
            "be the cause. Look at each rank's report."
        )
    return notes
