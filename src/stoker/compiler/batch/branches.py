"""Running a call once for each way that its samples take, and joining the results. Any process."""

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler.batch.arguments import ATOMS
from stoker.compiler.batch.columns import Column, merge
from stoker.compiler.batch.objects import BatchProxy
from stoker.compiler.batch.specs import Array
from stoker.compiler.errors import Diverged, Mismatch, Unsupported

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run

_MAX_SPLITS = 24
_VIEWS: tuple[type, ...] = type({}.keys()), type({}.values()), type({}.items())


def each_branch(
    run: "Run", mask: Array, call: Callable[[Any, Any], Any], arguments: Any, keywords: Any
) -> Any:
    """The call must not have changed anything before its samples parted."""
    size, outer, cursor = run.size, run.positions, run.draws.cursor
    require_whole(len(mask), size)
    ways = [np.flatnonzero(mask), np.flatnonzero(~mask)]
    given = [*arguments, *keywords.values()]
    if any(_may_hold_columns(run, value) for value in given):
        raise Diverged(mask)  # so that the call which made it is run again instead
    results, cursors, writes = [], set(), run.writes
    run.splits += 1
    if run.splits > _MAX_SPLITS:
        raise Unsupported("the samples of a batch go too many different ways")
    try:
        for way in ways:
            part = [x.take(way) if type(x) is Column else x for x in given]
            named = dict(zip(keywords, part[len(arguments) :], strict=True))
            run.size, run.positions = len(way), way if outer is None else outer[way]
            run.draws.cursor = cursor
            results.append(call(part[: len(arguments)], named))
            cursors.add(run.draws.cursor)
    except Diverged as inner:
        # Its mask is for the samples of one way, and the caller has them all.
        raise Diverged(np.isin(np.arange(size), way[inner.mask])) from None
    finally:
        run.size, run.positions = size, outer
    run.writes = writes  # only to what the call made itself
    if len(cursors) > 1:
        raise Unsupported(
            "some samples draw more random numbers than others",
            "draw them all before the condition",
        )
    sources = [value for value in given if type(value) is Column]
    joined = _joined(run, results, ways, sources, set())
    if type(joined) is Column and all(type(x) is Column and x.memory for x in results):
        joined.memory = object()
    return joined


def require_whole(count: int, size: int) -> None:
    if count != size:
        raise Mismatch(f"a step was for {count} samples instead of {size}")


def _may_hold_columns(run: "Run", value: Any) -> bool:
    if type(value) is types.MethodType:
        return _may_hold_columns(run, value.__self__)
    return id(value) in run.made or isinstance(value, (BatchProxy, slice, *_VIEWS))


def _joined(
    run: "Run", results: list[Any], ways: list[Array], sources: list[Column], seen: set[int]
) -> Any:
    """A container that either way has made is new, and nothing but the result holds it."""
    left, right = results
    kind = type(left)
    if left is right and kind is not Column:
        return left
    if id(left) in run.made and id(right) in run.made and isinstance(left, (tuple, list, dict)):
        if type(right) is not kind or _keys(left) != _keys(right) or {id(left), id(right)} & seen:
            raise Unsupported("the samples differ in their structure")
        seen |= {id(left), id(right)}
        items = [_joined(run, [left[x], right[x]], ways, sources, seen) for x in _keys(left)]
        if kind is dict:
            return run.new(dict(zip(left, items, strict=True)))
        return run.new(kind(items) if kind in (tuple, list) else tuple.__new__(kind, items))
    if kind in ATOMS and kind is type(right) and repr(left) == repr(right):
        return left
    columns = [_as_column(run, result, len(way)) for result, way in zip(results, ways, strict=True)]
    merged = merge(columns, ways)
    # One way may have passed on an argument, and two results may be views of each other.
    run.alias(merged, [*sources, *columns])
    return merged


def _keys(container: Any) -> list[Any]:
    return list(container if type(container) is dict else range(len(container)))


def _as_column(run: "Run", value: Any, size: int) -> Column:
    if type(value) is Column:
        require_whole(value.size, size)
        return value
    if _may_hold_columns(run, value):
        raise Unsupported("the samples differ in their structure")
    column = Column.of([value] * size)
    column.is_original = type(value) in ATOMS
    return column
