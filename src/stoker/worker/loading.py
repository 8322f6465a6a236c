"""A worker's copy of the dataset: making it ready, and its pipeline. Runs in the worker."""

import contextlib
from collections.abc import Callable
from typing import Any

from stoker import torch_internals
from stoker.fetch import native_threads
from stoker.fetch.interface import Pipeline
from stoker.fetch.probe import GeneratorProbe, ProbeReport, StateProbe
from stoker.fetch.progress import Progress
from stoker.fetch.seeding import seed_worker
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Stacker
from stoker.fetch.stream_digest import StreamDigest
from stoker.metrics import Meter
from stoker.pipeline import build_pipeline, build_stream, is_gathered, traits_of
from stoker.plan.state import Cursor
from stoker.worker.failure import Failure, advice_for
from stoker.worker.protocol import Epoch, Setup


class Loading:
    """Prepares a worker's dataset, and builds its pipeline for each epoch."""

    spec: FetchSpec

    def __init__(self, setup: Setup, send: Callable[[Any], None]) -> None:
        self.where = f"in DataLoader worker process {setup.worker}"
        self.pipeline: Pipeline | None = None
        self.failure: Failure | None = None
        """The error with which every task of this epoch is answered, if any."""
        self.may_steal = True
        self.is_probing = False
        self._setup, self._send = setup, send
        self._broken: Failure | None = None
        self._probes, self._is_fresh = setup.probes, True
        self._state_probe: StateProbe | None = None
        self._generator_probe: GeneratorProbe | None = None
        self._digest: StreamDigest | None = None

    def prepare(self, adopt_spec: Callable[[], FetchSpec], stacker: Stacker) -> None:
        setup = self._setup
        try:
            spec = self.spec = adopt_spec()
            if spec.dynamic:
                native_threads.limit_worker()
            seed_worker(setup.base_seed, setup.worker)
            seed = setup.base_seed + setup.worker
            torch_internals.set_worker_info(setup.worker, setup.workers, seed, spec.dataset)
            stacker.install()
            if setup.probes and spec.stream and setup.workers > 1:
                self._digest = StreamDigest()
            elif setup.probes and not spec.dynamic and not spec.stream:
                self._generator_probe = GeneratorProbe(spec)
            if spec.worker_init_fn is not None:
                self._initialise(spec.worker_init_fn)
            spec.decision.walked = None  # the dataset may have changed since the trainer's search
        except Exception as error:
            self._broken = Failure.of(error, self.where, advice_for(error))

    def _initialise(self, worker_init_fn: Callable[[int], None]) -> None:
        worker_init_fn(self._setup.worker)
        self.spec.decision.hints.clear()
        if self._generator_probe is not None:
            self._generator_probe.initialised()
        if self.spec.splits:
            # The trainer analysed the dataset before `worker_init_fn` could change it.
            traits = traits_of(self.spec)
            self.may_steal = bool(traits.stateless)
            self._send(traits)

    def begin(self, epoch: Epoch, progress: Progress, meter: Meter) -> None:
        self.failure, earlier, self.pipeline = self._broken, self.pipeline, None
        if earlier is not None:
            earlier.close()
        if self.failure is not None:
            return
        spec = self.spec
        if earlier is not None:  # the first epoch was begun in the trainer
            spec.decision.begin_epoch(spec.dataset, spec.collate_fn)
        try:
            if spec.stream:
                start, just_seeded = Cursor(*epoch.start), self._is_fresh
                stream = build_stream(
                    spec, start, progress, meter, self._send, just_seeded=just_seeded
                )
                stream.digest, self.pipeline, self._is_fresh = self._digest, stream, False
            else:
                self.pipeline = build_pipeline(
                    spec, epoch.base_seed, progress, meter, self._send, is_cold=earlier is None
                )
        except Exception as error:
            self.failure = Failure.of(error, self.where, advice_for(error))
            return
        self._state_probe = None
        if self._probes and spec.dynamic and not is_gathered(spec):
            with contextlib.suppress(Exception):
                self._state_probe = StateProbe(spec)
        self.is_probing = bool(self._state_probe or self._generator_probe or self._digest)

    def probe(self, *, collated: bool) -> None:
        """Run the probes after a piece was read or a batch collated, and send their reports."""
        if (probe := self._state_probe) is not None:
            with contextlib.suppress(Exception):
                if report := probe.after(collated=collated):
                    self._send(report)
            if probe.done:
                self._state_probe, self._probes = None, False
        if collated and self._generator_probe is not None:
            if report := self._generator_probe.after_batch():
                self._send(report)
            self._generator_probe = None
        if self._digest is not None and self._digest.done:
            if digest := self._digest.digest():
                self._send(ProbeReport(stream_digest=(self._setup.worker, digest)))
            self._digest = None
        self.is_probing = bool(self._state_probe or self._generator_probe or self._digest)
