"""Watching a dataset's first reads for what would make its data depend on the workers.

Runs wherever the loading does.
"""

import contextlib
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.fetch.decision import KeptValue
from stoker.fetch.spec import FetchSpec, look_through
from stoker.introspect import generators, walk
from stoker.introspect.changes import Fingerprint
from stoker.introspect.fingerprints import generator_digest
from stoker.introspect.ownership import Ownership

_LAST_STEP = 40
_KEPT = {"params", "processors", "applied_config"}
_SEEDING = {"seed", "manual_seed", "set_random_state", "set_state", "setstate"}


class ProbeReport(NamedTuple):
    """What a loading process has found out about the dataset. Each sends a few, early on."""

    changing: str | None = None
    """An attribute that `__getitem__` or `collate_fn` keeps changing."""
    copied_generator: str | None = None
    stream_digest: tuple[int, str] | None = None
    """A worker, and a digest of the first samples of its stream."""
    strategy: str = ""
    """The strategy on which a runner, in any process, has reached `verdict`."""
    verdict: str = ""
    is_fault: bool = False
    materialised_at: tuple[tuple[str, int, str], ...] = ()
    """The file, line and transform of each place where the lazy strategy needed pixels."""
    kept: tuple[KeptValue, ...] = ()


def _is_scratch(roots: dict[str, Any], path: walk.Path) -> bool:
    """Whether a framework is known to change this without an effect on later samples."""
    for end in range(1, len(path)):
        with contextlib.suppress(LookupError, StopIteration, TypeError):
            kind = type(walk.follow(roots, path[:end]))
            packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
            # A transform of MONAI keeps each call's draws and flags on itself, until the next call.
            draws = not any(step.is_attribute for step in path[end + 1 :])
            theirs = str(kind.__module__).startswith("monai.transforms.")
            if draws and (theirs or ("monai" in packages and hasattr(kind, "randomize"))):
                return True
            # One of albumentations keeps its last parameters, and what it knows of the last boxes.
            name = str(path[end].key)
            if "albumentations" in packages and (name in _KEPT or name.endswith("_was_list")):
                return True
            # A tokenizer notes which warnings it has given.
            if "transformers" in packages and path[end].key == "deprecation_warnings":
                return True
    return False


def _is_shared(roots: dict[str, Any], path: walk.Path) -> bool:
    """Whether this is a buffer in shared memory, which the trainer may have written to."""
    with contextlib.suppress(Exception):  # such as for a value that is no buffer
        value = walk.follow(roots, path)
        memory = (
            value if isinstance(value, (np.ndarray, torch.Tensor)) else np.frombuffer(value, "B")
        )
        return Ownership(forked=True).of_mapping(memory) == "shared"
    return False


class StateProbe:
    """Finds state that reads keep changing. The first read may change any, as by opening a file."""

    def __init__(self, spec: FetchSpec) -> None:
        self._roots, self._owned = spec.roots(), spec.owned()
        self._last = Fingerprint(self._roots, glance=True)
        self._steps = 0
        self._reported = self.done = False

    def after(self, *, collated: bool) -> ProbeReport | None:
        """Look for changes after a piece was read or a batch collated, and report when due."""
        self._steps += 1
        if 2 < self._steps < _LAST_STEP and (self._reported or not collated):
            return None
        now = Fingerprint(self._roots, glance=True)
        changes, self._last = now.changes(self._last), now
        roots = self._roots
        lasting = (x for x in changes if not (_is_scratch(roots, x) or _is_shared(roots, x)))
        changing = next(map(walk.spell, lasting), None)
        if self._steps == 1:
            made = generators.find_used(self._roots).keys() - self._owned.keys()
            changing = min(made, default=None)
        self.done = changing is not None or self._steps >= _LAST_STEP
        if self.done or (collated and self._steps > 2):
            self._reported = True
            return ProbeReport(changing)
        return None


class GeneratorProbe:
    """Finds an owned generator that all workers got in one state, under the static schedule."""

    def __init__(self, spec: FetchSpec) -> None:
        self._spec = spec
        self._states = self._look()

    def _look(self) -> dict[str, tuple[Any, int]]:
        found = generators.find(self._spec.roots())
        return {path: (one, generator_digest(one)) for path, one in found.items()}

    def initialised(self) -> None:
        """Forget the generators that `worker_init_fn` has reseeded or replaced."""
        now = self._look() if self._states else {}
        self._states = {path: seen for path, seen in self._states.items() if now.get(path) == seen}

    def after_batch(self) -> ProbeReport | None:
        read = getattr(type(look_through(self._spec.dataset)[0]), "__getitem__", None)
        if not self._states or _SEEDING & set(
            getattr(getattr(read, "__code__", 0), "co_names", ())
        ):
            return None
        for path, (generator, state) in self._look().items():
            before, state_before = self._states.get(path, (None, 0))
            if generator is before and state != state_before:
                return ProbeReport(copied_generator=path)
        return None
