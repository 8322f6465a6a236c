"""The actors that a loader keeps on the cluster between epochs. Runs in the trainer."""

import functools
import itertools
import os
from collections import Counter
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from stoker.metrics import clock
from stoker.pools.process.launcher import FINISH_SECONDS
from stoker.pools.ray import connection
from stoker.pools.ray.actor import THREADS, StokerWorker
from stoker.system import forks
from stoker.transport.receiving import ReceiveBuffers
from stoker.transport.shipping import RemotePayload

_AVOID_SECONDS = 60.0  # Ray goes on listing a dead node until its health checks have failed
_JOINING_SECONDS = 3.0  # Ray lists a new node shortly before it can place anything there
_CLOSE_SECONDS = FINISH_SECONDS + 3


@functools.cache
def _actor_class() -> Any:
    # No CPU is reserved, as none is for a local worker. Reservations would leave a second loader,
    # or the replacements for a lost node, waiting for ever on a full cluster.
    return ray.remote(num_cpus=0, max_concurrency=THREADS)(StokerWorker)


class Actor:
    """A handle on an actor. Ray ends the actor once this is dropped and its calls have returned."""

    def __init__(self, node: str) -> None:
        self.node = node
        self.proxy = 0
        self.has_served = False
        self.ending: Any = None
        """A Ray reference that is ready once the actor's last worker has exited."""
        # The affinity is not soft, since Ray would then put an actor that asks for no CPU on the
        # trainer's node.
        place = NodeAffinitySchedulingStrategy(node, soft=False)
        self.handle = _actor_class().options(scheduling_strategy=place).remote()

    def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the current proxy, and return a reference to the result at once."""
        return self.handle.call.remote(self.proxy, method, *arguments)


class ActorPool:
    """A loader's actors, its spec in the object store, and its recycled memory for batches."""

    def __init__(self) -> None:
        self.identity = connection.connect()
        self.buffers = ReceiveBuffers()
        self._actors: list[Actor] = []
        self._idle: list[Actor] = []  # finalizers append, from any thread
        self._cores: dict[str, float] = {}
        self._avoided: dict[str, float] = {}
        self._refusing_since: dict[str, float] = {}
        self._stored: tuple[bytes, Any] = b"", None
        self._proxies = itertools.count(1)
        self._inherited = False
        forks.register(self)

    @property
    def is_usable(self) -> bool:
        return not self._inherited and connection.is_current(self.identity)

    def store(self, payload: RemotePayload) -> Any:
        """Put the spec in the object store, unless it is unchanged, and return its reference."""
        if (digest := payload.digest()) != self._stored[0]:
            self._stored = digest, ray.put(payload)
        return self._stored[1]

    def take(self) -> Actor:
        if self._idle:
            idle = list(self._idle)
            busy = Counter(actor.node for actor in self._actors if actor not in idle)
            actor = min(idle, key=lambda one: (busy[one.node] + 0.5) / self._cores.get(one.node, 1))
            self._idle.remove(actor)
        else:
            actor = Actor(self._emptiest_node())
            self._actors.append(actor)
        actor.proxy = next(self._proxies)
        return actor

    def _emptiest_node(self) -> str:
        cores = self._cores = connection.cores_by_node()
        taken = Counter(actor.node for actor in self._actors)
        # Break ties by process id, so that the ranks of a job do not all start on one node.
        return min(
            cores,
            key=lambda node: (
                self._avoided.get(node, 0) > clock(),
                (taken[node] + 0.5) / cores[node],
                hash((node, os.getpid())),
            ),
        )

    def give_back(self, actor: Actor) -> None:
        """End the actor's worker without waiting, and mark the actor as idle."""
        if actor in self._actors and self.is_usable:
            actor.ending, actor.has_served = actor.call("end"), True
            self._idle.append(actor)

    def write_off(self, actor: Actor, *, placed: bool) -> None:
        node, now = actor.node, clock()
        if placed or now > self._refusing_since.setdefault(node, now) + _JOINING_SECONDS:
            self._avoided[node] = now + _AVOID_SECONDS
        self._actors.remove(actor)
        ray.kill(actor.handle)  # the actor may be alive, and merely unreachable

    def await_endings(self) -> None:
        """Wait until the workers of the idle actors have exited."""
        endings = [actor.ending for actor in self._actors if actor.ending is not None]
        if endings and self.is_usable:
            ray.wait(endings, num_returns=len(endings), timeout=_CLOSE_SECONDS)
        for actor in self._actors:
            actor.ending = None

    def close(self) -> None:
        self.await_endings()
        actors, self._actors, self._stored = self._actors, [], (b"", None)
        self._idle.clear()
        self.buffers.close()
        if actors and self.is_usable:
            for actor in actors:
                ray.kill(actor.handle)

    def disown(self) -> None:
        self._inherited = True
