"""The samplers inside a sampler, and the state they carry between epochs. Runs in the trainer.

A sampler's state is its `epoch`, and any attribute that has changed since its first epoch. Numbers
are restored. A container may be as big as the dataset, so only a digest of its first items is kept,
which tells when a replay cannot be trusted.
"""

import contextlib
import functools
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

from stoker.engine.sampling.builtin import flat_samplers, is_torch_sampler
from stoker.introspect import walk
from stoker.plan.state import History

_MAX_OBJECTS = 10_000
_HEAD = 32  # items of a container that its digest covers
_NUMBERS = (int, float, bool)

_first_values: dict[int, dict[str, Any]] = {}
"""Each sampler's values before its first epoch, by id, since a sampler need not be hashable."""


def has_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and isinstance(getattr(sampler, "epoch", None), Integral)


def _is_sampler(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and bool(walk.attributes(value))


def _head(value: Any, depth: int = 2) -> Any:
    """Return a container's first items as lists of text, which are the same in any process."""
    if type(value) in (*_NUMBERS, str) or isinstance(value, np.number):
        return str(value)
    if type(value) in (np.ndarray, torch.Tensor) and value.ndim:
        with contextlib.suppress(RuntimeError):  # a sparse tensor
            return _head(value[(slice(_HEAD),) * min(2, value.ndim)].tolist())
    if not depth or (base := walk.container_type(value)) in (None, set, frozenset):
        return None
    items = dict.values(value) if base is dict else base.__iter__(value)
    return [_head(item, depth - 1) for item in list(itertools.islice(items, _HEAD))]


def _values_of(sampler: Any, dataset: Any) -> dict[str, Any]:
    """Return the sampler's numbers, and a digest of each of its containers, by name."""
    values: dict[str, Any] = {}
    # torch's samplers read only the dataset's length, which a state records anyway.
    is_torchs = is_torch_sampler(sampler)
    for name, value in (vars(sampler) if is_torchs else walk.attributes(sampler)).items():
        if type(value) in _NUMBERS and (type(value) is not float or math.isfinite(value)):
            values[name] = value
        elif value is None or (is_torchs and (value is dataset or is_torch_sampler(value))):
            continue
        elif isinstance(head := _head(value), list):
            values[name] = xxh3_64_hexdigest(repr(head).encode())
    if has_epoch(sampler):
        values["epoch"] = int(sampler.epoch)
    return values


def _by_path(values: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    return {f"{path}.{name}": x for path, own in values.items() for name, x in own.items()}


def _search(root: Any, dataset: Any) -> dict[str, Any]:
    """Return the samplers that the root holds, by path."""

    def parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
        if type(value) is types.FunctionType:
            yield from walk.captured(value)
        elif value is not dataset and not issubclass(type(value), torch.nn.Module):
            of_samplers = type(value) in (list, tuple) and any(map(_is_sampler, value[:1]))
            yield from walk.parts(value, _MAX_OBJECTS if of_samplers else walk.SHORT)

    return {
        walk.spell(path): value
        for path, value in itertools.islice(walk.walk({"sampler": root}, parts), _MAX_OBJECTS)
        if value is not dataset and _is_sampler(value) and not isinstance(value, torch.nn.Module)
    }


class SamplerTree:
    """Records and restores samplers' attributes, by paths such as `sampler.sampler.epoch`."""

    def __init__(self, root: Any, dataset: Any) -> None:
        flat = flat_samplers(root, dataset)
        self.is_flat, self._dataset = flat is not None, dataset
        self.samplers = flat or _search(root, dataset)
        """The samplers by path, outermost first."""
        self._epochs = {f"{path}.epoch" for path, x in self.samplers.items() if has_epoch(x)}
        self._first_by_sampler: dict[str, dict[str, Any]] = {}
        self._new: set[str] = set()
        """The samplers that no loader of this process has run."""
        for path, sampler in self.samplers.items():
            if (first := _first_values.get(id(sampler))) is None:
                self._new.add(path)
                first = _values_of(sampler, dataset)
                with contextlib.suppress(TypeError):  # no weak reference to it can be made
                    weakref.finalize(sampler, _first_values.pop, id(sampler), None)
                    _first_values[id(sampler)] = first
            self._first_by_sampler[path] = first
        self._opening: dict[str, Any] = {}
        self._own: set[str] = set()
        """The attributes that a replay was seen to change."""

    @functools.cached_property
    def _first(self) -> dict[str, Any]:
        return _by_path(self._first_by_sampler)

    @property
    def is_custom(self) -> bool:
        """Whether any sampler's class is from outside torch."""
        modules = [type(sampler).__module__ for sampler in self.samplers.values()]
        return not all(name.startswith("torch.utils.data.") for name in modules)

    def values(self) -> dict[str, Any]:
        return _by_path({path: _values_of(x, self._dataset) for path, x in self.samplers.items()})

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
        """Return the history that applies here. Another rank's must have begun as this rank's."""
        return {
            path: x
            for path, x in history.items()
            if not foreign or path in self._epochs or x.first == self._first.get(path)
        }

    def rewind(self, history: Mapping[str, History], foreign: bool, complete: bool) -> None:
        """Set the numbers to their values just before the saved epoch's `iter()`.

        The loop may steer the sampler through a number that changed in mid-epoch. If this program
        has restored such a number itself, it is left alone.
        """
        values = {}
        for path, x in self._shared(history, foreign).items():
            restored = path.rpartition(".")[0] in self._new and self._first.get(path) == x.latest
            if complete or path in self._epochs or not restored:
                values[path] = x.opening
        self.assign(values)

    def unrestored(self, history: Mapping[str, History], foreign: bool, begun: bool) -> str | None:
        """Return an attribute that differed from the saved run's both before and after a replay."""
        latest = self.values()
        for path, x in history.items():
            if self._is_unread(path):
                continue
            # Each rank may fill a list of its own, so only one that began alike can be compared.
            is_ranks_own = foreign and isinstance(x.opening, str) and not self._began_full(path, x)
            # A list that the saved epoch had yet to touch equals the replay's only by chance.
            is_untouched = not begun and x.latest == x.opening and self._began_full(path, x)
            ends_alike = x.latest == latest.get(path) and not is_untouched
            differs = x.opening != self._opening.get(path) and not ends_alike
            if x.first != x.opening and differs and not is_ranks_own:
                return path
        return None

    def _is_unread(self, path: str) -> bool:
        """Whether the path leads from a sampler of torch's to the dataset, as in older states."""
        owner, _, name = path.rpartition(".")
        sampler = self.samplers.get(owner)
        return is_torch_sampler(sampler) and vars(sampler).get(name) is self._dataset

    def _began_full(self, path: str, history: History) -> bool:
        empty = xxh3_64_hexdigest(b"[]")
        return history.first not in (None, empty) and history.first == self._first.get(path)

    def move_past_epoch(
        self, history: Mapping[str, History], before: Mapping[str, Any], foreign: bool
    ) -> None:
        """Restore the numbers that the training loop sets, after the replay of a whole epoch.

        The loop may have set them for the next epoch already, either in this run, which `before`
        shows, or in the saved one.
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
