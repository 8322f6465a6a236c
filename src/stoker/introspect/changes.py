"""Detects what has changed in a dataset since it was last inspected. Any process.

The comparison follows instance attributes and the items of containers, to any depth. It misses a
tensor's `.grad`, and writes that bypass the version counter of a sparse, quantized or GPU tensor.
It also ignores writes to a memmap or a shared tensor, which workers see anyway. A live worker is
replaced and never updated, because it may have kept something that it derived from the old value.
"""

import types
from collections import deque
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import Any

import numpy as np
import torch

from stoker.introspect import columns, generators, walk
from stoker.introspect.exclusion import Target
from stoker.introspect.fingerprints import (
    Same,
    atom_fingerprint,
    fingerprinter,
    has_native_state,
    is_atom,
)
from stoker.introspect.graph import Graph, GraphScan
from stoker.introspect.walk import Path, Step

MAX_PATHS = 2048
"""How many objects, nearest the roots first, get a path. A path costs far more than pickling."""

_MAX_PATH_LENGTH = 32
_GLANCE_BYTES = 1 << 20
_ITEMS, _REST = Step(..., False), Step(...)
"""Final steps that mean a path's items, and everything else under it that has no path."""


class Fingerprint:
    """A fingerprint for each path near the roots, and a `Graph` for everything beyond a path.

    `glance` is for a worker, where reading every object would copy the pages that it shares with
    the trainer. Large objects are then compared by identity and length, and generators by identity.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        excluded: Iterable[Target] = (),
        before: "Fingerprint | None" = None,
        *,
        glance: bool = False,
    ) -> None:
        self._fingerprints: dict[Path, object] = {}
        self._owners: dict[Path, Any] = {}
        wholes = self._walk(roots, excluded, glance)
        scan, earlier = GraphScan(), before._fingerprints if before else {}
        scan.seen.update(map(id, self._owners.values()))
        for path, values in wholes:
            self._fingerprints[path] = Graph(walk.spell(path), values, scan, earlier.get(path))
            scan.alive.append(values)

    def _walk(
        self, roots: Mapping[str, Any], excluded: Iterable[Target], glance: bool
    ) -> list[tuple[Path, list[Any]]]:
        """Fingerprint the objects that get their own paths, and return the rest."""
        fingerprints, skipped = (
            self._fingerprints,
            {(id(x.owner), Step(x.attribute)) for x in excluded},
        )
        needed = {*map(id, roots.values()), *(owner for owner, _ in skipped)}
        firsts: dict[int, tuple[Path, Any]] = {}
        wholes: list[tuple[Path, list[Any]]] = []
        surplus: dict[Path, dict[Path, Any]] = {}
        queue: deque[tuple[Path, Any]] = deque(((Step(k),), root) for k, root in roots.items())
        while queue:
            path, value = queue.popleft()
            if is_atom(kind := type(value)):
                fingerprints[path] = atom_fingerprint(value)
            elif (first := firsts.setdefault(id(value), (path, value))[0]) is not path:
                fingerprints[path] = first
            elif glance and (fingerprint := _glance(value, path)) is not None:
                fingerprints[path] = fingerprint
            elif not (glance or id(value) in needed or self._has_room(path, len(queue), value)):
                fingerprints[path] = None  # holds its place in the order
                surplus.setdefault(path[:2], {})[path] = value
            elif (whole := not _has_paths(value, glance)) and not _has_both(value):
                fingerprints[path] = None
                wholes.append((path, [value]))
            else:
                found = walk.parts(value, -1 if whole else walk.SHORT)
                parts = [x for x in found if (id(value), x[0]) not in skipped]
                fingerprints[path], self._owners[path] = (
                    kind if whole else _frame(value, parts),
                    value,
                )
                queue.extend(((*path, step), part) for step, part in parts)
                if whole:
                    wholes.append(((*path, _ITEMS), columns.items(value)))
        for group in surplus.values():
            steps = takewhile(lambda level: len(level) == 1, map(set, zip(*group, strict=False)))
            wholes.append(((*map(set.pop, steps), _REST), list(group.values())))
        return wholes

    def _has_room(self, path: Path, queued: int, value: Any) -> bool:
        size = len(self._fingerprints) + queued + len(walk.instance_dict(value) or ())
        return len(path) < _MAX_PATH_LENGTH and size < MAX_PATHS

    def changes(self, before: "Fingerprint") -> list[Path]:
        """Return the paths that differ, outermost first."""
        now, then = self._fingerprints, before._fingerprints
        changed = [path for path in now if path not in then or now[path] != then[path]]
        changed += [path for path in then if path not in now]
        return [path[:-1] if path[-1].key is ... else path for path in changed]


def _glance(value: Any, path: Path) -> object:
    base = walk.container_type(value)
    if base is not None and base.__len__(value) > walk.SHORT:
        return Same(value), base.__len__(value)
    if generators.is_owned(value) or columns.is_pandas(type(value)) or len(path) > _MAX_PATH_LENGTH:
        return Same(value)
    if issubclass(type(value), (np.ndarray, torch.Tensor)):
        count = value.size if isinstance(value, np.ndarray) else value.data.numel()
        return Same(value) if count * value.itemsize > _GLANCE_BYTES else None
    return None


def _has_paths(value: Any, glance: bool) -> bool:
    """Return whether `walk.parts` lists all the value's contents, each under a stable step."""
    kind, base = type(value), walk.container_type(value)
    if fingerprinter(kind) is not None:
        return glance and has_native_state(kind) and not hasattr(kind, "__next__")
    if walk.is_data(kind) or (kind in columns.VIEWS and not glance):
        return False
    if base is None or glance:
        return True
    if base in (set, frozenset) or base.__len__(value) > walk.SHORT:
        return False
    return base is not dict or all(map(is_atom, map(type, list(dict.keys(value)))))


def _has_both(value: Any) -> bool:
    """Return whether the value has attributes and items, like a dataset derived from `list`."""
    return walk.container_type(value) is not None and bool(walk.attributes(value))


def _frame(value: Any, parts: list[tuple[Step, Any]]) -> object:
    """Return the fingerprint of an object whose parts have fingerprints of their own."""
    base, kind = walk.container_type(value), type(value)
    if base is None:
        # A bound method is recreated at each use, and its parts describe it fully.
        return kind if kind is types.MethodType else (kind, Same(value))
    keys = [step.key for step, _ in parts if not step.is_attribute]
    rest = [*keys, *columns.hidden(value)] if base is dict else columns.hidden(value)
    return kind, len(keys), [atom_fingerprint(x) if is_atom(type(x)) else Same(x) for x in rest]


class ChangeDetector:
    """Detects whether persistent workers' copies of the trainer's objects are out of date."""

    def __init__(self, roots: dict[str, Any], excluded: Any) -> None:
        self._seen = Fingerprint(roots, excluded)

    def update(self, roots: dict[str, Any], excluded: Any) -> str | None:
        """Return the first attribute that has changed since the last call, if any has."""
        before = self._seen
        self._seen = Fingerprint(roots, excluded, before)
        return next(map(walk.spell, self._seen.changes(before)), None)
