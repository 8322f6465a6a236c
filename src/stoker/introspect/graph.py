"""A fingerprint of everything that some objects reach, with no path for each. Any process."""

import contextlib
import types
from collections import defaultdict
from collections.abc import Mapping
from itertools import chain, compress, count, repeat
from operator import is_, is_not
from typing import Any

import numpy as np
import torch
import xxhash

from stoker.introspect import walk
from stoker.introspect.columns import Column, columns, is_pandas
from stoker.introspect.fingerprints import Contents, atom_fingerprint, fingerprinter, is_atom

_BY_VALUE = {*walk.CONTAINERS, types.MethodType, bytearray, np.void}


class GraphScan:
    """The state shared by the graphs of one comparison, so that each object is read once."""

    def __init__(self) -> None:
        self.seen: set[int] = set()
        self.numbers: dict[int, int] = {}
        """A number for each array and tensor, by id.

        Holding an array would stop NumPy resizing it.
        """
        self.alive: list[Any] = []
        """Objects kept alive so that no other object takes one of those ids."""
        self.contents = Contents()
        self.unlisted: list[list[Any]] = []
        """Tuples not yet added to `seen`.

        Adding them is most of the cost for an unchanged index.
        """

    def list_tuples(self) -> None:
        while self.unlisted:
            self.seen.update(map(id, self.unlisted.pop()))


class Graph:
    """The reachable objects by class, and a copy of their references.

    The objects are found level by level, without recursion. If the references are unchanged at the
    next comparison, the same objects are reachable, so they need not be found again.
    """

    def __init__(self, name: str, tops: list[Any], scan: GraphScan, before: object) -> None:
        self._objects: dict[type, list[Any]] = {}
        self._columns: dict[type | None, list[Column]] = {None: [tops]}
        self._borders: set[int] | None = None
        """The ids of objects that other graphs have read, or None if this must be rebuilt."""
        self._fingerprints: list[object] = []
        try:
            if type(before) is Graph and before._holds(tops, scan):
                self._objects, self._columns = before._objects, before._columns
                self._borders = before._borders
                others = (many for kind, many in self._objects.items() if kind is not tuple)
                scan.seen.update(map(id, chain.from_iterable(others)))
                scan.unlisted.append(self._objects.get(tuple, []))
            else:
                self._find(tops, scan)
            for kind, many in self._objects.items():
                if (fingerprint := fingerprinter(kind)) is not None:
                    self._fingerprints.append(list(map(fingerprint, repeat(scan.contents), many)))
        except (RuntimeError, KeyError):  # another thread is changing it: that counts as a change
            self._fingerprints, self._borders = [object()], None
        self._drop_arrays(name, scan)

    def _find(self, level: list[Any], scan: GraphScan) -> None:
        seen, met_again, parts = scan.seen, set(), [level]
        while parts:
            found = defaultdict(list)
            for part in parts:
                if kinds := {kind for kind in set(map(type, part)) if not is_atom(kind)}:
                    if tuple in kinds:
                        scan.list_tuples()
                    for value in compress(part, map(kinds.__contains__, map(type, part))):
                        if (key := id(value)) in seen:
                            met_again.add(key)
                        else:
                            seen.add(key)
                            found[type(value)].append(value)
            parts = []
            for kind, many in found.items():
                read = columns(kind, many)
                parts += read
                if self._objects.setdefault(kind, many) is many:
                    self._columns[kind] = read
                else:
                    self._objects[kind] += many
                    for column, more in zip(self._columns[kind], read, strict=True):
                        column += more
        if met_again:
            met_again.difference_update(map(id, chain.from_iterable(self._objects.values())))
        self._borders = met_again

    def _drop_arrays(self, name: str, scan: GraphScan) -> None:
        kinds = list(filter(_is_array, self._objects))
        numbers, first = scan.numbers, xxhash.xxh3_128_intdigest(name.encode(errors="replace"))
        if kinds or not numbers.keys().isdisjoint(self._borders or ()):
            arrays = [value for kind in kinds for value in self._objects.pop(kind)]
            scan.alive.append((arrays, self._columns))
            numbers.update(zip(map(id, arrays), count(first)))
            self._borders = None
            self._columns = {
                kind: [_numbered(column, numbers) for column in read]
                for kind, read in self._columns.items()
            }

    def _holds(self, tops: list[Any], scan: GraphScan) -> bool:
        if self._borders and not self._borders <= scan.seen:
            scan.list_tuples()
        if self._borders is None or not self._borders <= scan.seen:
            return False
        with contextlib.suppress(TypeError):  # an object's class has changed
            return _are_identical([tops], self._columns[None]) and all(
                set(map(type, many)) == {kind}
                and _are_identical(columns(kind, many), self._columns[kind])
                for kind, many in self._objects.items()
                if kind is not tuple
            )
        return False

    def __eq__(self, other: object) -> bool:
        if type(other) is not Graph or self._fingerprints != other._fingerprints:
            return False
        if self._columns is other._columns:
            return True
        if list(self._columns) != list(other._columns):
            return False
        counterparts: dict[int, Any] = {}
        for kind, many in self._objects.items():
            if kind in _BY_VALUE or is_pandas(kind):
                counterparts.update(zip(map(id, many), other._objects.get(kind, ()), strict=False))
        return all(
            _are_identical(read, other._columns[kind], counterparts)
            for kind, read in self._columns.items()
        )


def _is_array(kind: type) -> bool:
    return issubclass(kind, (np.ndarray, torch.Tensor))


def _numbered(column: Column, numbers: dict[int, int]) -> Column:
    has_arrays = any(map(_is_array, set(map(type, column))))
    return list(map(numbers.get, map(id, column), column)) if has_arrays else column


def _are_identical(
    these: list[Column],
    those: list[Column],
    counterparts: Mapping[int, Any] = types.MappingProxyType({}),
) -> bool:
    """Compare columns by identity, allowing equal atoms and `counterparts`.

    The contents of counterparts are compared elsewhere.
    """
    for now, then in zip(these, those, strict=True):
        if len(now) != len(then):
            return False
        if all(map(is_, now, then)):
            continue
        for new, old in compress(zip(now, then, strict=True), map(is_not, now, then)):
            if (kind := type(new)) is not type(old):
                return False
            if kind is int or kind is str:
                if new != old:
                    return False
            elif counterparts.get(id(new)) is not old and not (
                is_atom(kind) and atom_fingerprint(new) == atom_fingerprint(old)
            ):
                return False
    return True
