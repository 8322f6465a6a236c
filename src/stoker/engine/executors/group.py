"""The workers of one iterator: starting, briefing and replacing them. Runs in the trainer."""

from stoker import pools
from stoker.engine.config import RuntimeConfig
from stoker.engine.context import LoaderContext
from stoker.engine.sampling.epoch import EpochRun
from stoker.fetch.progress import THREADS
from stoker.fetch.spec import FetchSpec
from stoker.plan import keys
from stoker.plan.state import Cursor
from stoker.pools.interface import Pool, WorkerHandle
from stoker.worker.protocol import Epoch, Setup

SLOW_FORK_SECONDS = 0.5


class WorkerGroup:
    """Keeps a pool at the wanted worker count, and tells each worker its seeds and epoch."""

    def __init__(
        self, spec: FetchSpec, config: RuntimeConfig, context: LoaderContext, count: int
    ) -> None:
        self._spec, self._config, self._context = spec, config, context
        self.count = count
        self.pool = self._open_pool()
        self.epoch = 0
        self.streams: list[Cursor] = []
        """The position of each worker's stream after the last batch that arrived from it."""
        self.handles: list[WorkerHandle] = []
        self._seed = self._base_seed = 0

    def _open_pool(self) -> Pool:
        config, context = self._config, self._context
        pool = pools.open_pool(
            self._spec, context.resources, self.count, remote=config.remote, fork=config.fork
        )
        if not pool.traits.shares_memory:
            context.profile.cluster_cores = pools.share_of_cores(remote=config.remote)
        context.metrics.record_fork(seconds := pool.fork_seconds)
        if seconds > SLOW_FORK_SECONDS:
            context.notices.add(
                f"Forking this process took {seconds:.1f} s, because it holds much memory, and "
                "exclude= cannot speed that up. Pass multiprocessing_context='forkserver': its "
                "workers start equally fast whatever the trainer holds.",
                once="slow fork",
            )
        return pool

    @property
    def is_probed(self) -> bool:
        """Whether a worker has watched the first reads of the dataset as it is now."""
        return self._context.profile.probed_after == self._context.metrics.replacements

    def begin(self, run: EpochRun) -> None:
        self.epoch += 1
        self.streams, self._base_seed = list(run.streams), run.epoch_start.base_seed
        if self.epoch == 1:
            self._seed = run.worker_seed
        for process in self.pool.workers.values():
            self.pool.submit(process.worker, self._epoch_message(process.worker))
        self.resize(self.count, eager=self._config.persistent)

    def _epoch_message(self, worker: int) -> Epoch:
        start = self.streams[worker] if self.streams else Cursor()
        return Epoch(self.epoch, self._base_seed, start, self._context.profile.batch_bytes)

    def resize(self, count: int, *, eager: bool = True) -> None:
        """Add the missing workers. Workers past `count` stay until they are dismissed."""
        self.count = count
        self._context.metrics.record_workers(count)
        for worker in range(count):
            if worker not in self.pool.workers:
                self._add(worker, self._seed, eager=eager)
        self._allow_threads()

    def _allow_threads(self) -> None:
        for process in self.handles:
            process.status_page.progress[THREADS] = self._context.profile.threads

    def _add(self, worker: int, seed: int, *, eager: bool) -> None:
        process, dynamic = self.pool.add(worker), self._spec.dynamic
        # Only a second worker shows that a generator or a stream was copied.
        probing = (0,) if dynamic else (0, 1) if self._spec.stream else (1,)
        unknown = not self.is_probed if dynamic else self._context.metrics.epochs <= 1
        probes = unknown and worker in probing
        process.post(Setup(worker, max(self.count, worker + 1), seed, dynamic, probes))
        briefing = self._epoch_message(worker)
        if eager:
            self.pool.submit(worker, briefing)
        else:
            process.post(briefing)
        self._list_handles()

    def remove(self, process: WorkerHandle) -> None:
        self.pool.remove(process)
        self._list_handles()

    def replace(self, process: WorkerHandle) -> None:
        self.pool.remove(process)
        self._context.metrics.record_restart()
        # Under the static schedule the old seed would repeat the dead worker's augmentations.
        fresh = keys.derived_seed(self._seed, "restart", self._context.metrics.restarts)
        same = self._spec.dynamic or (self._spec.stream and self.streams[process.worker].since)
        self._add(process.worker, self._seed if same else fresh, eager=True)
        self._allow_threads()

    def _list_handles(self) -> None:
        self.handles[:] = [process for _, process in sorted(self.pool.workers.items())]

    @property
    def all_started(self) -> bool:
        return not any(process.is_starting for process in self.handles)
