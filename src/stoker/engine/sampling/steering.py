"""Noticing a loop that steers a sampler which has been read far ahead. Runs in the trainer."""

import contextlib
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, Dataset

from stoker.compiler.analysis import aliases
from stoker.introspect import generators, walk
from stoker.introspect.changes import Fingerprint
from stoker.introspect.exclusion import Target
from stoker.metrics import clock

_FREE_SECONDS = 0.005  # a comparison this cheap is never left out
_MAX_SHARE = 0.02  # of the time that may go into dearer ones


def _functions(value: Any) -> Iterator[types.FunctionType]:
    if type(value) is types.FunctionType:
        yield value
    for kind in type(value).__mro__:
        for member in vars(kind).values() if not aliases.is_library(kind) else ():
            function = member.fget if type(member) is property else member
            if type(function) is types.FunctionType and function.__name__ != "__init__":
                yield function


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if type(x) is types.CodeType)
    return set(code.co_names).union(*inner)


def _inputs(sampler: Any, dataset: Any) -> tuple[dict[str, Any], list[Target]]:
    """What the sampler's code may read, and within that the attributes which it never names."""
    roots, names, seen = {"sampler": sampler}, set[str](), list[Any]()

    def parts(value: Any) -> Iterator[tuple[walk.Step, Any]]:
        return iter(()) if value is dataset or isinstance(value, Dataset) else walk.parts(value)

    def reads(label: str, code: types.CodeType, *spaces: dict[str, Any]) -> None:
        names.update(used := _names(code))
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
            for kind in type(value).__mro__ if not aliases.is_library(type(value)) else ():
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


class SteeringWatch:
    """Compares what the sampler reads with what it was when the sampler last ran."""

    def __init__(self, sampler: Any, dataset: Any, notice: Callable[[str, str], None]) -> None:
        self._sampler, self._dataset, self._notice = sampler, dataset, notice
        self._seen: Fingerprint | None = None
        self._next_at = 0.0

    def _look(self) -> Fingerprint | None:
        started, sampler, found = clock(), self._sampler, None
        inner = sampler.sampler if type(sampler) is BatchSampler else sampler
        with contextlib.suppress(Exception):  # it only serves a warning
            if is_builtin_sampler(inner):
                found = Fingerprint({"sampler.batch_size": getattr(sampler, "batch_size", 0)})
            else:
                found = Fingerprint(*_inputs(sampler, self._dataset), self._seen)
        if (seconds := clock() - started) > _FREE_SECONDS:
            self._next_at = clock() + seconds / _MAX_SHARE
        return found

    def sampler_ran(self) -> None:
        self._seen = self._look() if clock() >= self._next_at else None

    def check(self) -> None:
        if self._seen is None or (now := self._look()) is None:
            return
        if changes := now.changes(self._seen):
            self._seen, self._next_at = None, float("inf")
            self._notice(
                f"The loop changed {walk.spell(changes[0])} in mid-epoch, but the dynamic schedule "
                "has read the sampler up to 128 batches ahead, so those batches do not follow the "
                "change. For a sampler that the loop steers, pass an integer num_workers and no "
                "schedule.",
                "steered sampler",
            )


def is_builtin_sampler(sampler: Any) -> bool:
    """Whether it is of a class that settles an epoch's order without the user's code."""
    return type(sampler) is range or (
        aliases.is_library(type(sampler))
        and type(sampler).__name__ in _BUILTIN_SAMPLERS
        and type(sampler).__module__.startswith(("torch.", "stoker."))
    )


_BUILTIN_SAMPLERS = {"SequentialSampler", "RandomSampler", "DistributedSampler", "ChunkSampler"}
_BUILTIN_SAMPLERS |= {"WeightedRandomSampler", "SubsetRandomSampler"}
