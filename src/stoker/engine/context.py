"""What a loader remembers from one iterator to the next. Runs in the trainer."""

import weakref
from typing import TYPE_CHECKING, Any

from stoker.engine.config import RuntimeConfig
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.spec import FetchSpec
from stoker.metrics import Metrics, Totals
from stoker.plan.state import State
from stoker.plan.tuner import Tuner
from stoker.warn import StokerWarning, warn_user

if TYPE_CHECKING:
    from stoker.pools.ray.actor_pool import ActorPool


class LoaderContext:
    """It holds iterators weakly and they hold it, so that neither keeps workers alive."""

    def __init__(self) -> None:
        self.iterators: weakref.WeakSet[Any] = weakref.WeakSet()
        self.metrics = Metrics()
        self.run: EpochRun | None = None
        """The latest epoch."""
        self.loaded: State | None = None
        """A state that the next `iter()` goes on from."""
        self.spec: FetchSpec | None = None
        self.config: RuntimeConfig | None = None
        self.batch_bytes = 0
        self.cluster_cores: float | None = None
        """This rank's share, as it was when workers were last started on a cluster."""
        self.tuner: Tuner | None = None
        self.actor_pool: ActorPool | None = None
        """What it keeps on a cluster between epochs."""
        self.epoch_mark: tuple[int, float, float, Totals] | None = None
        """The batches, waiting, stepping and work so far when the latest epoch began."""
        self.probed = False
        """Whether a worker has watched its first reads."""
        self.keeps_state = False
        """Whether reading was seen to change the dataset."""
        self.unproved = False
        """Whether it looked fit for loading in the trainer, and on a full look was not."""
        self.unsendable = False
        """Whether its samples were found not to pickle, so that workers cannot share a batch."""
        self.openings: dict[int, str] = {}
        """By worker, a digest of the first samples of its stream."""
        self.notices: list[str] = []
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled or copied loader starts without one."""
        return type(None), ()

    def notice(self, text: str, once: str | None = None) -> None:
        """Queue a warning. One raised as an error must not interrupt the engine's bookkeeping."""
        if once not in self._said:
            self.notices.append(text)
            if once is not None:
                self._said.add(once)

    def warn(self) -> None:
        while self.notices:
            warn_user(self.notices.pop(0), StokerWarning)
