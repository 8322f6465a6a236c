"""What a loader remembers from one iterator to the next. Runs in the trainer.

Each part has one writer. Others read it, and add to the metrics and notices through their methods.
"""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from stoker.engine.caching import Caching
from stoker.engine.config import RuntimeConfig
from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.sampling.numbering import Numbering
from stoker.engine.sampling.seed_source import SeedSource
from stoker.fetch.decision import Decision
from stoker.fetch.interface import Traits
from stoker.fetch.spec import FetchSpec
from stoker.metrics import Metrics, MetricsSnapshot
from stoker.plan.state import State
from stoker.plan.tuner import Tuner
from stoker.pools import Resources
from stoker.warn import StokerWarning, warn_user


@dataclass
class Checkpoint:
    """The latest epoch, or the state that the next one resumes from. Written by the iterator."""

    run: EpochRun | None = None
    spec: FetchSpec | None = None
    config: RuntimeConfig | None = None
    loaded: State | None = None

    def load(self, state: State | None) -> None:
        self.loaded, self.run = state, None


@dataclass
class Profile:
    """What has been learnt about the loading. Written by the executors."""

    traits: Traits = field(default_factory=Traits)
    batch_bytes: int = 0
    cluster_cores: float | None = None
    """The rank's share of the cores, as it was when workers were last started on a cluster."""
    tuner: Tuner | None = None
    threads: int = 1
    """Each worker's share of the reads in flight that the tuner has asked for."""
    epoch_mark: MetricsSnapshot | None = None
    """The metrics when the latest epoch began."""
    probed_after: int | None = None
    """How often workers had been replaced for a change, when one last watched its first reads."""
    keeps_state: bool = False
    """Whether a worker found that one sample may rely on another."""
    unproved: bool = False
    """Whether the dataset looked fit for loading in the trainer, but the proof failed."""
    off_gpu: bool = False
    """Whether a search of the whole dataset has found no CUDA tensor."""
    unsendable: bool = False
    """Whether the samples were found not to pickle, so that they cannot be stolen."""
    decision: Decision = field(default_factory=Decision)
    stream_digests: dict[int, str] = field(default_factory=dict)


class Notices:
    """Warnings, queued so that one that is raised as an error cannot interrupt the engine."""

    def __init__(self) -> None:
        self.pending: list[str] = []
        self.said: set[str] = set()

    def add(self, text: str, once: str | None = None) -> None:
        if once not in self.said:
            self.pending.append(text)
            if once is not None:
                self.said.add(once)

    def warn(self) -> None:
        while self.pending:
            warn_user(self.pending.pop(0), StokerWarning)


class LoaderContext:
    """A loader's lasting state. It holds its iterators weakly, so it keeps no worker alive."""

    def __init__(self) -> None:
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.checkpoint, self.profile, self.resources = Checkpoint(), Profile(), Resources()
        self.metrics, self.notices = Metrics(), Notices()
        self.caching, self.numbering, self.seeds = Caching(), Numbering(), SeedSource()
        self.builder = "stoker"
        """What made the loader, as `Circumstances.builder` has it."""
        self.on_end: Callable[[LoaderContext], object] | None = None

    def __del__(self, _is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if self.on_end is not None and not _is_finalizing():
            self.on_end(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as None, so that a pickled or copied loader starts with a new context."""
        return type(None), ()
