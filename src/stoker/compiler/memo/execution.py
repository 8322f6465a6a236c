"""Making a traced call for the first time, and checking that its entry told the truth.

Any process.
"""

import contextlib
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from stoker.compiler.memo import records, results
from stoker.compiler.memo.arguments import Inputs
from stoker.compiler.memo.calls import Call, Ref
from stoker.compiler.memo.keeping import cpu_clock
from stoker.compiler.memo.results import NEW, NOTHING, RELATION, SAME, SECONDS, SIZE
from stoker.compiler.memo.tracked import Memory
from stoker.compiler.registry import Op

if TYPE_CHECKING:
    from stoker.compiler.memo.tracer import Tracer

_CONTAINERS = {"builtins list", "builtins tuple", "builtins dict"}


def may_write(arguments: list[Any], inputs: Inputs) -> bool:
    """Return whether a write to the first argument can be traced. Containers stay as they are."""
    if not arguments or type(target := arguments[0]) is not Ref:
        return False
    return (
        not inputs.memories[0].is_read_only and target.value.entry[results.KIND] not in _CONTAINERS
    )


def written(call: Call, inputs: Inputs) -> list[Memory]:
    """Return the memories of which a call is the next version."""
    first = inputs.memories[0] if call.entry[RELATION] in (SAME, NOTHING) else None
    return [x for x in inputs.memories if x is first or x.root.is_handle]


def digest_of(value: Any) -> int | None:
    """Return a digest of a value's contents, or None if it has no record."""
    with contextlib.suppress(ValueError):
        description, parts = records.describe(value)
        digest = xxhash.xxh3_64()
        for part in parts or [ascii(description)]:
            digest.update(part)
        return digest.intdigest()
    return None


def _layout_of(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.strides, value.flags.writeable, records.span(value)
    is_tensor = type(value) is torch.Tensor
    return (
        is_tensor
        and records.is_plain_tensor(value)
        and (value.shape, value.stride(), records.span(value))
    )


class Attempt:
    """One run of a call. `is_checked` has it also look for changed arguments and for draws."""

    def __init__(
        self, tracer: "Tracer", call: Call, op: Op, inputs: Inputs, is_checked: bool
    ) -> None:
        self._tracer, self._call, self._op, self._inputs = tracer, call, op, inputs
        self._memories = {x.root: x for x in inputs.memories}
        self._reachable = [x.object_of(x.root) for x in inputs.memories] + inputs.copied
        self._before = self._digests() if is_checked else None
        self._seconds, self._is_quiet = 0.0, False
        self._layout = None
        if op.writes:
            inputs.memories[0].live_objects()  # before a write that may change their base's shape
            self._layout = _layout_of(self._resolve(call.arguments[0]))

    def _digests(self) -> list[int | None]:
        return [*map(digest_of, self._reachable[self._op.writes :])]

    def _resolve(self, x: Any) -> Any:
        return self._memories[x.value.root].object_of(x.value) if type(x) is Ref else x.now()

    def run(self) -> Any:
        tracer, started = self._tracer, cpu_clock()
        prepared = tracer.run.from_site(self._call.bound(self._resolve))
        if self._call.is_quiet:
            result, self._is_quiet = prepared(), True
        else:
            result, self._is_quiet = tracer.warnings.call(self._call.site, prepared)
        self._seconds = cpu_clock() - started
        return result

    def _has_lied(self) -> bool:
        tracer, site = self._tracer, self._call.site
        is_watched = tracer.keeper.is_watching and site.follows_draw is False
        has_drawn = is_watched and tracer.has_drawn(f"after {site.name}")
        return self._before != self._digests() or has_drawn

    def entry_for(self, result: Any) -> list[Any] | None:
        """Return the call's entry, or None if a hit would not do just what the call did."""
        call = self._call
        if self._before is not None and self._has_lied():
            self._tracer.run.checks.fault = f"{self._op.name} changes an argument, or draws"
        reads = self._op.reads_file or any(x.root.is_handle for x in self._inputs.memories)
        if reads and not all(x.is_unchanged() for x in call.files if x.is_unchanged):
            return None
        entry = (
            self._describe(result) if self._is_quiet and not self._tracer.run.checks.fault else None
        )
        if entry is None:
            call.site.count_failure()
        else:
            entry[SECONDS] = self._seconds
        return entry

    def _describe(self, result: Any) -> list[Any] | None:
        call, op, inputs = self._call, self._op, self._inputs
        first = call.arguments[0] if call.arguments and type(call.arguments[0]) is Ref else None
        is_first = first is not None and result is self._resolve(first)
        if op.writes or is_first:
            is_reshaped = op.writes and self._layout != _layout_of(self._resolve(first))
            if is_reshaped or not (is_first or result is None):
                return None
            return [SAME if is_first else NOTHING, 0.0, *inputs.memories[0].root.entry[SIZE:]]
        is_fresh = op.gives_new_memory and "copy" not in call.keywords
        may_view = first is not None and len(call.refs) == 1 and not inputs.copied
        how = results.relation(result, self._reachable, is_fresh=is_fresh, may_view=may_view)
        if how == NEW and (entry := results.small_entry(result)):
            return entry
        # An object that is made from constants, such as a filter, is of more use as itself.
        if how is None or (results.is_handle(type(result)) and not (call.refs or call.files)):
            return None
        return None if result is None else results.proxy_entry(how, result)
