"""The strategy that runs the user's collate function with quicker conversions. Any process."""

import functools
import itertools
import types
from collections.abc import Callable
from typing import Any

from stoker.compiler import registry
from stoker.compiler.lazy.collating import LazyCollate
from stoker.fetch.interface import Samples, Task
from stoker.fetch.map_style import Filled
from stoker.fetch.probe import ProbeReport
from stoker.fetch.runner import BatchStrategy, Declined, Differs
from stoker.fetch.spec import FetchSpec
from stoker.fetch.stacking import Allocator
from stoker.introspect import code, generators
from stoker.introspect.libraries import is_library

_MAX_OBJECTS = 200
_WATCHED_BATCHES = 2


def _names_quick_calls(collate_fn: Any) -> bool:
    registry.load()
    quick = {op.name.rpartition(".")[2] for op in registry.OPS.values() if op.quick}
    reached = itertools.islice(generators.reached({"collate_fn": collate_fn}), _MAX_OBJECTS)
    functions = (x for _, x in reached if type(x) is types.FunctionType and not is_library(x))
    return any(not quick.isdisjoint(code.names_in(x.__code__)) for x in functions)


def applies(spec: FetchSpec) -> bool:
    """Return whether the collate function seems to make tensors from lists. This is a hint."""
    if not spec.compiles or not spec.batched or spec.decision.rejects(UserCollateStrategy.name):
        return False
    is_plain_library = type(spec.collate_fn) is types.FunctionType and is_library(spec.collate_fn)
    return not is_plain_library and spec.decision.hint(
        "collate", lambda: _names_quick_calls(spec.collate_fn)
    )


class UserCollateStrategy(BatchStrategy):
    """The strategy of a `CollateRunner`. The function runs once, when the batch is finished."""

    name = "user's collate"
    is_timed = True

    def __init__(self, spec: FetchSpec, report: Callable[[ProbeReport], None]) -> None:
        self._decision, self._report = spec.decision, report
        self._collate, self._batches = LazyCollate(spec.collate_fn), 0

    def accepts(self, indices: Any) -> bool:
        return type(indices) is list and bool(indices) and not self._decision.rejects(self.name)

    def load(self, task: Task, allocator: Allocator | None) -> Samples:
        run = self._collate.run
        if run.checks.fault is not None:
            raise Differs(run.checks.fault)
        if self._batches == _WATCHED_BATCHES and not run.steps:
            reason = "its first batches made no tensor from a long list"
            self._decision.record(self.name, reason)
            self._report(ProbeReport(strategy=self.name, verdict=reason))
            raise Declined
        self._batches += 1
        return Samples(Filled(functools.partial(self._collate, task.indices)), ())
