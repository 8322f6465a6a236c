"""The dataset as a worker got it, to tell whether a patch is safe there. Runs in the worker."""

import contextlib
import io
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from stoker.introspect import walk
from stoker.introspect.changes import MOST_PATHS, Patch
from stoker.introspect.fingerprints import Same, is_atom
from stoker.introspect.walk import Step

_ABSENT = object()
_HANDLES = {"h5py", "lmdb", "mmap", "sqlite3", "tarfile", "zipfile"}


def _parts(value: Any) -> dict[Step, Any]:
    """Arrays by class: no patch passes through one, and NumPy cannot resize one that is kept."""
    return {
        step: type(part) if walk.is_data(type(part)) and not is_atom(type(part)) else part
        for step, part in walk.parts(value)
    }


class Baseline:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self._roots, self._init_wrote = roots, False
        self._held: dict[int, tuple[Any, dict[Step, Any]]] = {}
        queue, room = deque(roots.values()), 2 * MOST_PATHS
        while queue and room > 0:
            if id(value := queue.popleft()) not in self._held and walk.is_open(type(value)):
                parts = _parts(value)
                self._held[id(value)] = value, parts
                queue.extend(parts.values())
                room -= len(parts)

    @contextlib.contextmanager
    def initialising(self) -> Iterator[None]:
        """What `worker_init_fn` writes may follow from any attribute, so it rules out patches."""
        before = self._outline()
        yield
        self._init_wrote = self._outline() != before

    def _outline(self) -> list[object]:
        values = [value for value, _ in self._held.values()]
        lengths = [base.__len__(x) for x in values if (base := walk.container_type(x))]
        return [*lengths, *(Same(part) for x in values for _, part in walk.parts(x))]

    def apply(self, patches: Iterable[Patch]) -> str | None:
        """Returns the first path at which that is not safe, if there is one."""
        now = {key: _parts(value) for key, (value, _) in self._held.items()}
        moved = {
            id(part)
            for key, (_, parts) in self._held.items()
            for step, part in parts.items()
            if now[key].get(step) is not part
        }
        for patch in patches:
            way, last = self._way(patch), patch.path[-1]
            if self._init_wrote or not way or not moved.isdisjoint(map(id, way)):
                return walk.spell(patch.path)
            owner, parts = self._held[id(way[-1])]
            written = now[id(owner)].get(last, _ABSENT) is not parts.get(last, _ABSENT)
            if written or any(self._has_derived(x, now[id(x)], patch) for x in way):
                return walk.spell(patch.path)
            walk.rebind(owner, last.key, patch.value)
            parts[last] = now[id(owner)][last] = patch.value
        return None

    def _way(self, patch: Patch) -> list[Any]:
        """The objects that its path passed through at the start, if all were noted."""
        way = [self._roots.get(patch.path[0].key)]
        for step in patch.path[1:-1]:
            way.append(self._held.get(id(way[-1]), (None, {}))[1].get(step))
        return way if id(way[-1]) in self._held else []

    def _has_derived(self, value: Any, now: dict[Step, Any], patch: Patch) -> bool:
        """Whether it has filled in a blank attribute, as one does on first use.

        An open file or connection is taken to follow from text only.
        """
        then = self._held[id(value)][1]
        for step, part in now.items():
            old = then.get(step)
            filled = step.is_attribute and (old is None or old is False) and part is not old
            if filled and (type(patch.value) is str or not _is_handle(part)):
                return True
        return False


def _is_handle(value: Any) -> bool:
    package = str(type(value).__module__).partition(".")[0]
    return value is np.memmap or issubclass(type(value), io.IOBase) or package in _HANDLES
