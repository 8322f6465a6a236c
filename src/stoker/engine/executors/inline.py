"""Loading in the trainer itself, at 0 workers."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch

from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.device import stage_for
from stoker.engine.executors import probes
from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.supervision.skips import SkipLog
from stoker.fetch.ambient import Ambient
from stoker.fetch.interface import Batch, Emptied, Pipeline, Task, name_samples
from stoker.fetch.native_threads import OneThread
from stoker.fetch.probe import StateProbe
from stoker.fetch.progress import POSITION, unwatched
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Stacker
from stoker.introspect import generators
from stoker.introspect.gpu_tensors import reaches_gpu
from stoker.metrics import TRAINER, Meter
from stoker.pipeline import build_pipeline, build_stream, is_gathered
from stoker.pools.interface import WorkerHandle
from stoker.system import host


def holds_gpu_tensors(spec: FetchSpec, *, thorough: bool = True) -> bool:
    return torch.cuda.is_initialized() and reaches_gpu(spec.roots().values(), thorough=thorough)


class InlineExecutor:
    sound = True
    _pipeline: Pipeline

    def __init__(
        self,
        spec: FetchSpec,
        config: RuntimeConfig,
        context: LoaderContext,
        ambient: Ambient | None = None,
    ) -> None:
        """`ambient` has the settings of the workers that this executor replaces."""
        self._spec, self._context, self._workers_ambient = spec, context, ambient
        self.borrows_generators = False
        self._stage = stage_for(config, context.metrics, ahead=False)
        self._progress = unwatched()
        self._parks_meter = not config.auto  # the tuner needs early reports from every epoch
        parked = context.metrics.take_meter() if self._parks_meter else None
        self._meter = parked or Meter(host.seconds_queued, whole_process=False)
        self.handles: list[WorkerHandle] = []
        self._probe: StateProbe | None = None
        self._timing = self._meter.needs_clocks
        self.finished = False

    def begin(self, run: EpochRun, skips: SkipLog | None) -> None:
        spec, self._run, self._skips = self._spec, run, skips
        self._close_pipeline()
        self.finished = False
        self._context.metrics.record_workers(0)
        report = functools.partial(probes.take_in, context=self._context)
        if spec.stream:
            start = run.streams[0]
            # A replay runs under the saved random states, and then the trainer has its own back.
            with generators.Preserved(generators.GLOBALS.values() if start.random else ()):
                stream = self._pipeline = build_stream(
                    spec, start, self._progress, self._meter, report, just_seeded=False
                )
                if start.since:
                    stream.catch_up(len(next(run.queue.peek())) if spec.batched else 1)
            self._load = InlineExecutor._load_stream  # not bound, which would make a cycle
            return
        self._pipeline = build_pipeline(
            spec, run.epoch_start.base_seed, self._progress, self._meter, report
        )
        self._load = InlineExecutor._load_map
        self.borrows_generators = spec.dynamic and not is_gathered(spec)
        self._ambient = self._workers_ambient
        if self._ambient is not None and is_gathered(spec):
            self._ambient = None
        if self.borrows_generators:
            self._ambient = self._ambient or Ambient.current()
            self._kept = generators.Preserved(generators.with_globals(spec.owned()).values())
            if self._context.metrics.batches == 0:
                self._probe = StateProbe(spec)

    def draw_unseeded(self) -> None:
        """Continue as torch does at 0 workers, drawing from the trainer's own generators."""
        self._spec = dataclasses.replace(self._spec, dynamic=False)
        self.begin(self._run, self._skips)

    def next(self) -> Any:
        try:
            number, indices = self._run.queue.draw()
        except StopIteration:
            self.finished = True
            raise
        meter = self._meter
        # The system's clocks are too slow for every cheap batch, so one in each report reads them.
        if self._timing:
            meter.resume()
        try:
            batch = self._load(self, number, indices)
        except Exception:
            self._run.queue.deliver(number, indices)
            raise
        self._run.queue.deliver(number, indices)
        if self._timing:
            meter.pause()
        self._timing = meter.due
        if self._timing:
            self._context.metrics.record_work(TRAINER, meter.report())
        return batch if self._stage is None else self._stage.submit(batch)()

    def _load_stream(self, number: int, indices: Any) -> Any:
        try:
            batch = self._pipeline.run(Task(number, indices), None)
        except StopIteration:
            self.finished = self._run.finished = True
            raise
        except Exception:
            self._run.stream_advanced(0, None)
            raise
        self._run.stream_advanced(0, batch.cursor)
        return batch.value

    def _load_map(self, number: int, indices: Any) -> Any:
        while True:
            task = Task(number, indices)
            try:
                if self._ambient is None:
                    batch = self._pipeline.run(task, None)
                else:
                    with self._ambient.applied():
                        batch = (
                            self._run_apart(task)
                            if self.borrows_generators
                            else self._pipeline.run(task, None)
                        )
            except Emptied as emptied:
                assert self._skips is not None
                indices = self._skips.substitutes(number, indices, emptied.skips, ())
                continue
            except Exception as error:
                with contextlib.suppress(Exception):
                    samples = name_samples(indices, self._spec.batched, self._progress[POSITION])
                    error.__notes__ = [
                        *getattr(error, "__notes__", ()),
                        f"It happened on {samples}.",
                    ]
                raise
            if self._skips is not None:
                self._skips.loaded(number, indices, batch.skips)
                self._skips.check()
            return batch.value

    def _run_apart(self, task: Task) -> Batch:
        """Load a batch as a worker would, leaving no trace on the trainer's generators."""
        threads, stacker = torch.get_num_threads(), Stacker(lambda *_: None, promotes=True)
        if threads != 1:
            torch.set_num_threads(1)  # float sums depend on it
        try:
            with stacker, self._kept, OneThread():
                batch = self._pipeline.run(task, None)
        finally:
            if threads != 1:
                torch.set_num_threads(threads)
        if self._probe is not None:
            if (found := self._probe.after(collated=True)) and found.changing:
                probes.take_in(found, self._context)
            self._probe = None if self._probe.done else self._probe
        return batch

    def settle(self) -> None:
        if self._meter.samples:
            self._context.metrics.record_work(TRAINER, self._meter.report())

    def close(self) -> None:
        self._close_pipeline()
        if self._parks_meter:
            self._context.metrics.park_meter(self._meter)
        else:
            self.settle()

    def _close_pipeline(self) -> None:
        if hasattr(self, "_pipeline"):
            self._pipeline.close()
