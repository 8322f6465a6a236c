"""The samplers inside a sampler, and what they carry from epoch to epoch. Runs in the trainer.

That is their `epoch`, and any attribute that has changed since their first epoch. A number is
restored. A container may be as big as the dataset, so only a digest of its start is kept, which
tells when a replay cannot be trusted.
"""

import contextlib
import itertools
import math
import types
import weakref
from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_hexdigest

from stoker.introspect import walk
from stoker.plan.state import History

_MAX_OBJECTS = 10_000
_HEAD = 32  # items of a container that its digest covers
_NUMBERS = (int, float, bool)

_first_values: dict[int, dict[str, Any]] = {}
"""By a sampler's id, since it may outlive its loaders and need not be hashable."""


def has_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), Integral)


def _is_sampler(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and bool(walk.attributes(value))


def _head(value: Any, depth: int = 2) -> Any:
    """The start of a container, in a form that another process would share."""
    if type(value) in (*_NUMBERS, str) or isinstance(value, np.number):
        return str(value)
    if type(value) in (np.ndarray, torch.Tensor) and value.ndim:
        with contextlib.suppress(RuntimeError):  # a sparse tensor
            return _head(value[(slice(_HEAD),) * min(2, value.ndim)].tolist())
    if not depth or (base := walk.container_type(value)) in (None, set, frozenset):
        return None
    items = dict.values(value) if base is dict else base.__iter__(value)
    return [_head(item, depth - 1) for item in list(itertools.islice(items, _HEAD))]


def _values_of(sampler: Any) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in walk.attributes(sampler).items():
        if type(value) in _NUMBERS and (type(value) is not float or math.isfinite(value)):
            values[name] = value
        elif isinstance(head := _head(value), list):
            values[name] = xxh3_64_hexdigest(repr(head).encode())
    return values | ({"epoch": int(sampler.epoch)} if has_epoch(sampler) else {})


class SamplerTree:
    """Attributes go by paths such as `sampler.sampler.epoch`."""

    def __init__(self, root: Any, dataset: Any) -> None:
        def parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
            if type(value) is types.FunctionType:
                yield from walk.captured(value)
            elif value is not dataset and not issubclass(type(value), torch.nn.Module):
                of_samplers = type(value) in (list, tuple) and any(map(_is_sampler, value[:1]))
                yield from walk.parts(value, _MAX_OBJECTS if of_samplers else walk.SHORT)

        reached = itertools.islice(walk.walk({"sampler": root}, parts), _MAX_OBJECTS)
        self.samplers = {
            walk.spell(path): value
            for path, value in reached
            if value is not dataset
            and _is_sampler(value)
            and not isinstance(value, torch.nn.Module)
        }
        """The outer ones first."""
        modules = [type(sampler).__module__ for sampler in self.samplers.values()]
        self.is_custom = not all(name.startswith("torch.utils.data.") for name in modules)
        self._epochs = {f"{path}.epoch" for path, x in self.samplers.items() if has_epoch(x)}
        self._first: dict[str, Any] = {}
        self._new: set[str] = set()
        """The samplers that no loader of this process has run."""
        for path, sampler in self.samplers.items():
            if (first := _first_values.get(id(sampler))) is None:
                self._new.add(path)
                first = _values_of(sampler)
                with contextlib.suppress(TypeError):  # no weak reference to it can be made
                    weakref.finalize(sampler, _first_values.pop, id(sampler), None)
                    _first_values[id(sampler)] = first
            self._first |= {f"{path}.{name}": value for name, value in first.items()}
        self._opening: dict[str, Any] = {}
        self._own: set[str] = set()
        """The attributes that a replay was seen to change."""

    def values(self) -> dict[str, Any]:
        return {
            f"{path}.{name}": value
            for path, sampler in self.samplers.items()
            for name, value in _values_of(sampler).items()
        }

    def note_opening(self) -> None:
        self._opening = self.values()

    def note_progress(self) -> None:
        self._own |= {path for path, x in self.values().items() if x != self._opening.get(path)}

    def history(self) -> dict[str, History]:
        latest = self.values()
        every = {
            path: History(self._first.get(path), self._opening.get(path), latest.get(path))
            for path in self._opening | latest
        }
        return {path: x for path, x in every.items() if path in self._epochs or len(set(x)) > 1}

    def has_moved(self, history: Mapping[str, History]) -> bool:
        return any(path not in self._epochs for path in history)

    def assign(self, values: Mapping[str, Any]) -> None:
        """Set the numbers. The epochs come first, since `set_epoch` may change the others."""
        for epochs in True, False:
            for path, value in values.items():
                owner, _, name = path.rpartition(".")
                sampler = self.samplers.get(owner)
                if sampler is None or type(value) not in _NUMBERS:
                    continue
                if epochs and path in self._epochs and sampler.epoch != value:
                    sampler.set_epoch(value)
                elif not epochs and path not in self._epochs:
                    walk.rebind(sampler, name, value)

    def _shared(self, history: Mapping[str, History], foreign: bool) -> dict[str, History]:
        """Another rank's value counts here only if it began as this rank's did."""
        return {
            path: x
            for path, x in history.items()
            if not foreign or path in self._epochs or x.first == self._first.get(path)
        }

    def rewind(self, history: Mapping[str, History], foreign: bool, complete: bool) -> None:
        """To just before the saved epoch's `iter()`.

        A number that changed in mid-epoch may be one by which the loop steers. If this program has
        restored it, it stays.
        """
        values = {}
        for path, x in self._shared(history, foreign).items():
            restored = path.rpartition(".")[0] in self._new and self._first.get(path) == x.latest
            if complete or path in self._epochs or not restored:
                values[path] = x.opening
        self.assign(values)

    def unrestored(self, history: Mapping[str, History], foreign: bool, begun: bool) -> str | None:
        """After a replay, an attribute that was not as in the saved run either before or after."""
        latest = self.values()
        for path, x in history.items():
            # Each rank fills a list of its own, so of another rank's only a shared one tells.
            is_ranks_own = foreign and isinstance(x.opening, str) and not self._began_full(path, x)
            # A list that the saved epoch had yet to touch equals the replay's only by chance.
            is_untouched = not begun and x.latest == x.opening and self._began_full(path, x)
            ends_alike = x.latest == latest.get(path) and not is_untouched
            differs = x.opening != self._opening.get(path) and not ends_alike
            if x.first != x.opening and differs and not is_ranks_own:
                return path
        return None

    def _began_full(self, path: str, history: History) -> bool:
        empty = xxh3_64_hexdigest(b"[]")
        return history.first not in (None, empty) and history.first == self._first.get(path)

    def move_past_epoch(
        self, history: Mapping[str, History], before: Mapping[str, Any], foreign: bool
    ) -> None:
        """After the replay of a whole epoch, set what the loop sets, and the sampler does not.

        The loop may have set it for the next epoch already: in this run, which `before` shows, or
        in the saved one.
        """
        self.note_progress()
        saved, values = self._shared(history, foreign), {}
        for path, value in self.values().items():
            if path in self._own:
                continue
            was, x = before.get(path), saved.get(path)
            if path in self._epochs:
                values[path] = max(value, was or 0, (x and x.latest) or 0)
            elif x is not None:
                values[path] = x.latest if was == x.first else was
        self.assign(values)
