"""Running a call once for each way that its samples take, and joining the results. Any process."""

import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler.arguments import ATOMS, columns_in
from stoker.compiler.columns import Column, merge
from stoker.compiler.errors import Diverged, Unsupported
from stoker.compiler.forms import Array
from stoker.compiler.objects import Internal

if TYPE_CHECKING:
    from stoker.compiler.run import Run

_MOST_SPLITS = 24


def each_way(
    run: "Run", mask: Array, call: Callable[[Any, Any], Any], arguments: Any, keywords: Any
) -> Any:
    """The call must not have changed anything before its samples parted."""
    size, outer, cursor = run.size, run.positions, run.draws.cursor
    ways = [np.flatnonzero(mask), np.flatnonzero(~mask)]
    parts = [_part(run, (arguments, keywords), way, mask) for way in ways]
    results, cursors, writes = [], set(), run.writes
    run.splits += 1
    if run.splits > _MOST_SPLITS:
        raise Unsupported("the samples of a batch go too many different ways")
    try:
        for way, (given, named) in zip(ways, parts, strict=True):
            run.size, run.positions = len(way), way if outer is None else outer[way]
            run.draws.cursor = cursor
            results.append(call(given, named))
            cursors.add(run.draws.cursor)
    finally:
        run.size, run.positions = size, outer
    run.writes = writes  # only to what the call made itself
    if len(cursors) > 1:
        raise Unsupported(
            "some samples draw more random numbers than others",
            "draw them all before the condition",
        )
    sources = list(columns_in((arguments, keywords)))
    return _joined(run, results, ways, sources)


def _part(run: "Run", value: Any, way: Array, mask: Array) -> Any:
    """Containers are copied, and the copies may not be changed."""
    kind = type(value)
    if kind is Column:
        return value.take(way)
    if isinstance(value, Internal) or kind is slice:
        raise Diverged(mask)  # it may hold columns, so a caller has to be run again
    if kind is tuple and (id(value) in run.made or len(value) < 64):
        return tuple([_part(run, item, way, mask) for item in value])
    if kind is dict and (id(value) in run.made or len(value) < 64):
        return {key: _part(run, item, way, mask) for key, item in value.items()}
    if id(value) not in run.made:
        return value
    if kind is not list:
        raise Diverged(mask)
    return [_part(run, item, way, mask) for item in value]


def _joined(run: "Run", results: list[Any], ways: list[Array], sources: list[Column]) -> Any:
    left, right = results
    kind = type(left)
    if left is right and kind is not Column:
        return left
    if isinstance(left, (tuple, list, dict)) and (id(left) in run.made or id(right) in run.made):
        keys = list(left) if kind is dict else range(len(left))
        if type(right) is not kind or keys != (list(right) if kind is dict else range(len(right))):
            raise Unsupported("the samples differ in their structure")
        items = [_joined(run, [left[key], right[key]], ways, sources) for key in keys]
        if kind is dict:
            return run.new(dict(zip(keys, items, strict=True)))
        return run.new(kind(items) if kind in (tuple, list) else tuple.__new__(kind, items))
    if kind in ATOMS and kind is type(right) and repr(left) == repr(right):
        return left
    columns = [_as_column(run, result, len(way)) for result, way in zip(results, ways, strict=True)]
    merged = merge(columns, ways)
    if all(column.memory is not None for column in columns):
        merged.memory = tuple(column.memory for column in columns)
    # One way may have passed on an argument, and two results may be views of each other.
    run.alias(merged, [*sources, *columns])
    return merged


def _as_column(run: "Run", value: Any, size: int) -> Column:
    if type(value) is Column:
        return value
    if isinstance(value, (Internal, types.MethodType)) or id(value) in run.made:
        raise Unsupported("the samples differ in their structure")
    column = Column.of([value] * size)
    column.is_real = type(value) in ATOMS
    return column
