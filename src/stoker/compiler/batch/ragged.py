"""Slices of one array whose length differs between samples. Any process.

Their rows are kept end to end, as a column with a sample for each row. A step that treats every
element alike then runs on that column, with the usual kernels and checks.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from stoker.compiler.batch import columns as col
from stoker.compiler.batch.columns import Column, Ragged, ragged_of
from stoker.compiler.batch.kernels import integers

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


def _bounds(bound: Any, size: int) -> list[Any] | None:
    if bound is None or type(bound) is int:
        return [bound] * size
    return None if (numbers := integers(bound)) is None else numbers.tolist()


def sliced(run: "Run", owner: Any, cut: Any) -> Column | None:
    """Return `owner[cut]` for an array or a ragged column, or None if a loop has to do that."""
    if type(cut) is not slice or cut.step is not None:
        return None
    if (source := ragged_of(owner)) is not None:
        spec, arrays = source.spec, source.pieces()
    elif type(owner) is not Column and col.has_columns(cut) and (whole := col.spec_of(owner)):
        if len(whole.shape) not in (1, 2) or not (array := col.array_of(owner)).flags.c_contiguous:
            return None
        spec, arrays = col.with_length(whole, 1), [array] * run.size
    else:
        return None
    starts, stops = _bounds(cut.start, run.size), _bounds(cut.stop, run.size)
    if starts is None or stops is None:
        return None
    pieces = [x[start:stop] for x, start, stop in zip(arrays, starts, stops, strict=True)]
    if 0 in (lengths := list(map(len, pieces))):
        return None
    col.require_small(sum(lengths) * spec.nbytes // run.size)
    run.doubt()  # other samples may be empty
    result = Column(run.size, None, Ragged(spec, np.concatenate(pieces), lengths))
    if source is not None:
        result.is_owned = owner.is_owned
        run.aliases.append([result, owner])
    return result


def by_rows(
    run: "Run",
    arguments: Any,
    keywords: dict[str, Any],
    columns: list[Column],
    call: Callable[[Any], Column | None],
) -> Column | None:
    """Compute an elementwise step, if all its columns are ragged alike. `call` gets their rows."""
    if (first := ragged_of(columns[0])) is None:
        return None
    if any(type(x) is str and x.upper() == "F" for x in (*arguments, *keywords.values())):
        return None  # one row is in both orders, and so does not show a sample's layout
    rows: dict[int, Column] = {}
    for column in columns:
        part = ragged_of(column)
        if part is None or (part.lengths, part.spec.shape) != (first.lengths, first.spec.shape):
            return None
        rows[id(column)] = Column(len(part.rows), part.spec, part.rows[:, None])
    if sum(type(x) is Column for x in arguments) != len(columns):  # some are in a container
        return None
    result = call([rows.get(id(x), x) for x in arguments])
    if result is rows[id(columns[0])]:
        return columns[0]
    if result is None or result.spec is None or result.spec.shape != first.spec.shape:
        return None
    if result.spec.kind not in col.ARRAY_TYPES:
        return None
    data = Ragged(result.spec, result.array()[:, 0], first.lengths)
    joined = Column(run.size, None, data, is_owned=result.is_owned or columns[0].is_owned)
    if not result.is_owned:
        run.aliases.append([joined, *columns])
    return joined
