"""Making a traced call for the first time, and checking that its entry told the truth.

Any process.
"""

import contextlib
import functools
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import xxhash

from stoker.compiler.memo import records, results
from stoker.compiler.memo.arguments import Inputs
from stoker.compiler.memo.calls import Call, Ref
from stoker.compiler.memo.keeping import cpu_clock
from stoker.compiler.memo.records import MISSING
from stoker.compiler.memo.results import NEW, NOTHING, OFFSET, SAME, SECONDS, SIZE, VIEW
from stoker.compiler.registry import Op

if TYPE_CHECKING:
    from stoker.compiler.memo.tracer import Tracer

MIN_ROW_BYTES = 64 << 10
"""A tensor of this size is worth reading from its record straight into the batch."""
_ARRAYS = {"numpy ndarray", "torch Tensor"}
_CONTAINERS = {"builtins list", "builtins tuple", "builtins dict"}
_IN_PLACE_ON_TEMPORARIES = "add sub mul truediv floordiv mod and or xor lshift rshift"
ELEMENTWISE = {f"operator.{x}" for x in _IN_PLACE_ON_TEMPORARIES.split()}
_MIN_REUSED_BYTES = 256 << 10
"""NumPy computes those operators in the memory of a temporary operand of at least this size."""


def may_write(arguments: list[Any], inputs: Inputs) -> bool:
    """Return whether a write to the first argument can be traced. Containers stay as they are."""
    if not arguments or type(target := arguments[0]) is not Ref:
        return False
    memory, kind = inputs.memories[0], target.value.entry[results.KIND]
    if memory.root.is_handle and kind not in _ARRAYS and memory.has_live_array():
        return False  # pandas would copy on writing, since the memory keeps its temporaries
    return not memory.is_read_only and kind not in _CONTAINERS


def depends_on_temporaries(call: Call, op: Op, inputs: Inputs) -> bool:
    """Return whether an operator's result has other strides if an operand is a temporary.

    Only the dataset's own expression can give those, since a traced call refers to its operands.
    """
    if op.name not in ELEMENTWISE or not inputs.has_only_arrays:
        return False
    operands = call.bound(inputs.current).args
    if any(type(x) is not np.ndarray or x.shape != operands[0].shape for x in operands):
        return False
    reusable = (x for x in operands if x.nbytes >= _MIN_REUSED_BYTES and x.flags.owndata)
    if all(x.flags.c_contiguous for x in reusable):
        return False
    return len({tuple(np.argsort(np.abs(x.strides), kind="stable")) for x in operands}) > 1


def _has_mutable_parts(items: Any, depth: int = 0) -> bool:
    """Return whether frozen arguments have a dict, or a list that is inside a container."""
    return any(
        type(x) is dict or (type(x) is list and depth) or _has_mutable_parts(x, depth + 1)
        for x in items
        if type(x) in (list, tuple, dict)
    )


def may_hold_copies(call: Call, op: Op, result: Any) -> bool:
    """Return whether a result may refer to the call's copy of one of the dataset's containers."""
    is_array = type(result) is np.ndarray
    has_items = result.dtype.hasobject if is_array else type(result) in (list, tuple, dict)
    may_pass_on = has_items and op.is_numpy and not op.writes
    return may_pass_on and _has_mutable_parts([*call.arguments, *call.keywords.values()])


def digest_of(value: Any) -> int | None:
    """Return a digest of a value's contents, or None if it has no record."""
    with contextlib.suppress(ValueError):
        description, parts = records.describe(value)
        digest = xxhash.xxh3_64()
        for part in parts or [records.to_json(description)]:
            digest.update(part)
        return digest.intdigest()
    return None


def _layout_of(value: Any) -> Any:
    if type(value) is np.ndarray:
        return value.dtype, value.shape, value.strides
    is_tensor = type(value) is torch.Tensor and records.is_plain_tensor(value)
    return is_tensor and (value.shape, value.stride(), value.data_ptr())


class Attempt:
    """Makes a call. With `is_checked`, it also looks for changed arguments and for draws."""

    def __init__(
        self, tracer: "Tracer", call: Call, op: Op, inputs: Inputs, is_checked: bool
    ) -> None:
        self._tracer, self._call, self._op, self._inputs = tracer, call, op, inputs
        self._reachable = [x.object_of(x.root) for x in inputs.memories] + inputs.copied
        self._before = self._digests() if is_checked else None
        self._seconds, self._is_quiet, self._started = 0.0, True, cpu_clock()
        self._prepared = call.bound(inputs.current)
        has_first = call.arguments and type(call.arguments[0]) is Ref
        self._first = self._prepared.args[0] if has_first else MISSING
        if op.writes:
            inputs.memories[0].live_objects()  # before a write that may change their base's shape
            self._layout = _layout_of(self._first)

    def _digests(self) -> list[int | None]:
        return [*map(digest_of, self._reachable[self._op.writes :])]

    def run(self) -> Any:
        site = self._call.site
        relayed = functools.partial(site.relay, self._prepared)
        if self._call.is_decoder:
            result = relayed()
        else:
            result, self._is_quiet = self._tracer.warnings.call(site.origin, relayed)
        self._seconds = cpu_clock() - self._started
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
            return None
        reads = self._inputs.own_sources or self._inputs.has_handles
        if reads and not call.has_same_files():
            return None
        is_repeatable = self._is_quiet and self._inputs.are_unchanged()
        entry = self._describe(result) if is_repeatable else None
        if entry is None:
            call.site.count_failure()
        else:
            entry[SECONDS] = self._seconds
        return entry

    def _describe(self, result: Any) -> list[Any] | None:
        call, op, inputs = self._call, self._op, self._inputs
        if op.writes or result is self._first:
            is_first = result is self._first
            is_reshaped = op.writes and self._layout != _layout_of(self._first)
            if is_reshaped or not (is_first or result is None):
                return None
            return [SAME if is_first else NOTHING, 0.0, *inputs.memories[0].root.entry[SIZE:]]
        if op.name == "operator.mod" and isinstance(result, (str, bytes)):
            return None  # it formats an array as NumPy's print options say
        if may_hold_copies(call, op, result):
            return None
        is_fresh = op.gives_new_memory and "copy" not in call.keywords
        may_view = self._first is not MISSING and len(call.refs) == 1 and not inputs.copied
        reachable = self._reachable
        if inputs.has_handles:  # a call reaches only the parts of a handle that it is given
            reachable = [*map(inputs.current, call.refs), *inputs.copied]
        how = results.relation(result, reachable, is_fresh=is_fresh, may_view=may_view)
        if how == NEW and (entry := results.small_entry(result)):
            return entry
        # An object that is made from constants, such as a filter, is of more use as itself.
        if how is None or (results.is_handle(type(result)) and not (call.refs or call.files)):
            return None
        entry = None if result is None else results.proxy_entry(how, result)
        if entry and how in (NEW, VIEW) and entry[SIZE] >= MIN_ROW_BYTES:
            entry[OFFSET] = results.offset_in(result, result if how == NEW else self._reachable[0])
        return entry
