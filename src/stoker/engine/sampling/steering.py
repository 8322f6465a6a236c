"""Detecting a loop that changes a sampler which has been read far ahead. Runs in the trainer."""

import contextlib
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import BatchSampler, Dataset

from stoker.engine.sampling.builtin import is_builtin_sampler
from stoker.introspect import generators, walk
from stoker.introspect.changes import Fingerprint
from stoker.introspect.code import names_in
from stoker.introspect.exclusion import Target
from stoker.introspect.libraries import is_library

_MAX_ITEMS = 100_000  # a few milliseconds of fingerprinting
_ITEMS_PER_OBJECT = 500
_ELEMENTS_PER_ITEM = 32


def _functions(value: Any) -> Iterator[types.FunctionType]:
    if type(value) is types.FunctionType:
        yield value
    for kind in type(value).__mro__:
        for member in vars(kind).values() if not is_library(kind) else ():
            function = member.fget if type(member) is property else member
            if type(function) is types.FunctionType and function.__name__ != "__init__":
                yield function


def _inputs(sampler: Any, dataset: Any) -> tuple[dict[str, Any], list[Target]]:
    """Return the objects that the sampler's code may read, and the attributes it never names."""
    roots, names, seen = {"sampler": sampler}, set[str](), list[Any]()

    def parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
        return iter(()) if value is dataset or isinstance(value, Dataset) else walk.parts(value)

    def reads(label: str, code: types.CodeType, *spaces: dict[str, Any]) -> None:
        names.update(used := names_in(code))
        for space in spaces:
            for name in space.keys() & used.union(code.co_freevars, code.co_varnames):
                if not isinstance(space[name], (types.ModuleType, types.FunctionType, type)):
                    roots[f"{label}{name}"] = space[name]

    for _, value in walk.walk({"sampler": sampler}, parts):
        seen.append(value)
        if type(value) is types.GeneratorType and (frame := value.gi_frame) is not None:
            reads("", frame.f_code, frame.f_globals, dict(frame.f_locals))
        elif value is not dataset and not isinstance(value, Dataset):
            for function in _functions(value):
                captured = {step.key: part for step, part in walk.captured(function)}
                reads("", function.__code__, function.__globals__, captured)
            for kind in type(value).__mro__ if not is_library(type(value)) else ():
                shared = {x: vars(kind)[x] for x in vars(kind).keys() & names if x[:2] != "__"}
                roots |= {f"{kind.__name__}.{x}": y for x, y in shared.items() if not callable(y)}
    owners = [x for x in (*seen, *roots.values()) if x is not sampler and walk.is_open(type(x))]
    unread = [
        Target(owner, name, name)
        for owner in owners
        for name in walk.attributes(owner).keys() - names
        if not _is_sampler(owner)
    ]
    return {name: x for name, x in roots.items() if not _is_dataset_or_global(x, dataset)}, unread


def _is_sampler(value: Any) -> bool:
    return hasattr(type(value), "__iter__") and not isinstance(value, Dataset)


def _is_dataset_or_global(value: Any, dataset: Any) -> bool:
    return value is dataset or any(value is one for one in generators.GLOBALS.values())


def _size(value: Any) -> int:
    """Estimate the cost of fingerprinting one object without its attributes, in list items."""
    if isinstance(value, (np.ndarray, torch.Tensor)):
        return math.prod(value.shape) // _ELEMENTS_PER_ITEM
    if (base := walk.container_type(value)) is None or base.__len__(value) <= walk.SHORT:
        return _ITEMS_PER_OBJECT
    first = next(iter(dict.values(value)) if base is dict else base.__iter__(value))
    inner = walk.container_type(first)
    each = inner.__len__(first) if inner else len(walk.attributes(first))
    return int(base.__len__(value) * (1 + each))


def _is_large(roots: dict[str, Any], unread: list[Target]) -> bool:
    skipped = {(id(target.owner), walk.Step(target.attribute)) for target in unread}
    reached = walk.walk(
        roots, lambda owner: (x for x in walk.parts(owner) if (id(owner), x[0]) not in skipped)
    )
    totals = itertools.accumulate(_size(value) for _, value in reached)
    return any(total > _MAX_ITEMS for total in totals)


class SteeringWatch:
    """Warns if the sampler's inputs have changed since the sampler last ran.

    Large inputs are slow to compare, so they are watched only after the sampler's 1st, 2nd, 4th,
    8th ... run of the epoch.
    """

    def __init__(self, sampler: Any, dataset: Any, notice: Callable[[str, str], None]) -> None:
        self._sampler, self._dataset, self._notice = sampler, dataset, notice
        self._seen: Fingerprint | None = None
        self._runs = 0
        self._is_large = self._has_warned = False

    def _fingerprint(self, *, measure: bool = False) -> Fingerprint | None:
        sampler = self._sampler
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        with contextlib.suppress(Exception):  # it only serves a warning
            if is_builtin_sampler(inner):
                return Fingerprint({"sampler.batch_size": getattr(sampler, "batch_size", 0)})
            roots, unread = _inputs(sampler, self._dataset)
            if measure:
                self._is_large = _is_large(roots, unread)
            return Fingerprint(roots, unread, self._seen)
        return None

    def sampler_ran(self) -> None:
        """Record the inputs as the sampler has left them."""
        self._runs += 1
        is_skipped = self._has_warned or (self._is_large and self._runs.bit_count() > 1)
        self._seen = None if is_skipped else self._fingerprint(measure=True)

    def check(self) -> None:
        """Compare the inputs with the record, and warn of the first difference."""
        if self._seen is None or (now := self._fingerprint()) is None:
            return
        if changes := now.changes(self._seen):
            self._seen, self._has_warned = None, True
            self._notice(
                f"The loop changed {walk.spell(changes[0])} in mid-epoch, but the dynamic schedule "
                "has read the sampler up to 128 batches ahead, so those batches do not follow the "
                "change. For a sampler that the loop steers, pass an integer num_workers and no "
                "schedule.",
                "steered sampler",
            )
