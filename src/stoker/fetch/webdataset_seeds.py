"""Making a WebDataset pipeline's shuffles repeatable, so that it can be replayed. Any process.

A shuffle with no seed takes one from the clock, and the shards' shuffle gets a new one in every
program. Any seed is as good as the clock's, so stoker picks that one itself. A state keeps it, with
the stages' own seeds and epochs. A stage holds other values only while stoker is reading from it.
"""

import contextlib
import itertools
import os
import random
import secrets
import sys
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, get_worker_info

from stoker.introspect import walk
from stoker.plan import plain

_MAX_OBJECTS = 10_000
_CLOCK = "clock"  # the key of the seed that stands for the clock's
_SEED_TYPES = int, float, str
_Swap = tuple[dict[str, Any], dict[str, Any], dict[str, Any]]
"""A stage's attributes, with the values for one pass and its own."""
_installed: set["PipelineSeeds"] = set()


class _Generator(random.Random):
    """Stands in for the clock. Each copy is unpredictable again, or all would shuffle alike."""

    def __reduce__(self) -> tuple[Any, ...]:
        return random.Random, ()


class _Seed(int):
    """A seed that stands in for the clock, and is unpredictable again in each copy."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.urandom, (8,)


def _remove_all() -> None:
    """Give the stages their own values in a child that a stream forks while it is being read."""
    for seeds in [*_installed]:
        seeds.remove()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_remove_all)


def _parts(value: Any) -> Any:
    # The workers of a loader inside the pipeline would all inherit the same seeds.
    return () if issubclass(type(value), DataLoader) else walk.parts(value)


def _stages_in(dataset: Any) -> Iterator[tuple[str, str, Any]]:
    """Yield the path, kind and object of each of the library's stages that shuffles."""
    if (filters := sys.modules.get("webdataset.filters")) is None:
        return
    for path, value in itertools.islice(walk.walk({"dataset": dataset}, _parts), _MAX_OBJECTS):
        kind = type(value)
        if kind.__module__ not in ("webdataset.filters", "webdataset.shardlists"):
            continue
        if kind.__name__ in ("detshuffle", "SimpleShardList", "ResampledShards"):
            yield walk.spell(path), kind.__name__, value
        elif kind.__name__ == "FilterFunction" and value.f is getattr(filters, "_shuffle", None):
            has_positional_seed = len(value.args) > 2
            if not has_positional_seed and value.kw.get("rng") is None:
                yield walk.spell(path), "shuffle", value


class PipelineSeeds:
    """The seeds of one pass over the WebDataset pipelines that a dataset holds."""

    def __init__(self, dataset: Any, saved: str | None) -> None:
        """`saved` is the `text` of the pass to repeat, whose epochs are restored at once."""
        self._values: dict[str, Any] = plain.loads(saved) if saved else {}
        self._swaps: list[_Swap] = []
        self._swapped: list[_Swap] = []
        for path, kind, stage in _stages_in(dataset):
            if kind == "shuffle":
                self._seed_shuffle(path, stage)
            else:
                self._seed_stage(path, stage)
        self.text = plain.dumps(self._values) if self._values else None

    def _seed_shuffle(self, path: str, stage: Any) -> None:
        if (seed := stage.kw.get("seed")) is None:
            self._swap(stage, kw=stage.kw | {"rng": self._generator(path)})
        elif (saved := self._recorded(f"{path}.seed", seed)) is not seed:
            self._swap(stage, kw=stage.kw | {"seed": saved})

    def _seed_stage(self, path: str, stage: Any) -> None:
        own = vars(stage)
        if "epoch" in own:
            own["epoch"] = self._recorded(f"{path}.epoch", own["epoch"])
        if own.get("deterministic") is False and "seed" in own:
            self._swap(stage, deterministic=True, seed=_Seed(self._generator(path).getrandbits(31)))
        elif (saved := self._recorded(f"{path}.seed", own.get("seed"))) is not own.get("seed"):
            self._swap(stage, seed=saved)

    def _recorded(self, name: str, value: Any) -> Any:
        """Return the saved value if there is one, or else record this one and return it."""
        return self._values.setdefault(name, value) if type(value) in _SEED_TYPES else value

    def _generator(self, path: str) -> random.Random:
        worker = getattr(get_worker_info(), "id", 0)
        return _Generator(f"{self._recorded(_CLOCK, secrets.randbits(63))} {worker} {path}")

    def _swap(self, stage: Any, **values: Any) -> None:
        attributes = vars(stage)
        self._swaps.append((attributes, values, {name: attributes[name] for name in values}))

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Give the stages this pass's seeds, which they read when their iteration begins."""
        try:
            _installed.add(self)
            for attributes, values, own in self._swaps:
                if all(attributes.get(name) is own[name] for name in own):
                    attributes.update(values)
                    self._swapped.append((attributes, values, own))
            yield
        finally:
            self.remove()

    def remove(self) -> None:
        """Give the stages their own values again, but keep any that the user has set meanwhile."""
        while self._swapped:
            attributes, values, own = self._swapped.pop()
            attributes.update({x: own[x] for x in own if attributes.get(x) is values[x]})
        _installed.discard(self)
