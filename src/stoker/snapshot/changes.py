"""What has changed in a dataset since it was last looked at. Any process."""

from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from stoker.snapshot import generators, walk
from stoker.snapshot.exclusion import Target
from stoker.snapshot.marks import Same, Value, content_mark, items_mark
from stoker.snapshot.walk import Path, Step

_PLAIN = {type(None), bool, int, float, str}
_GLANCE_BYTES = 1 << 20


class Patch(NamedTuple):
    """An attribute that was rebound to a plain scalar, which a live worker can follow."""

    path: Path
    value: Any

    def apply(self, roots: Mapping[str, Any]) -> None:
        try:
            owner = walk.follow(roots, self.path[:-1])
        except (LookupError, AttributeError, StopIteration):
            return  # the worker has replaced that part with its own
        walk.rebind(owner, self.path[-1].key, self.value)


class Fingerprint:
    """A mark for each path from the roots.

    A `glance` is for a worker, where reading every object would copy the pages that it shares with
    the trainer: big things count by identity and length, and generators by identity.
    """

    def __init__(
        self,
        roots: Mapping[str, Any],
        excluded: Iterable[Target] = (),
        before: "Fingerprint | None" = None,
        *,
        glance: bool = False,
    ) -> None:
        self._marks: dict[Path, object] = {}
        self._scalars: dict[Path, Any] = {}
        earlier = before._marks if before else {}
        skipped = {(id(target.owner), Step(target.attribute)) for target in excluded}
        first_paths: dict[int, tuple[Path, Any]] = {}
        queue: deque[tuple[Path, Any]] = deque(((Step(k),), root) for k, root in roots.items())
        while queue:
            path, value = queue.popleft()
            kind = type(value)
            if kind in _PLAIN or issubclass(kind, (np.number, np.bool_)):
                self._marks[path], self._scalars[path] = Value.of(value), value
            elif (first := first_paths.setdefault(id(value), (path, value))[0]) is not path:
                self._marks[path] = content_mark(value) if issubclass(kind, walk.VALUES) else first
            elif (glance and (mark := _glance(value)) is not None) or (
                mark := content_mark(value, earlier.get(path))
            ) is not None:
                self._marks[path] = mark
            else:
                self._marks[path] = _frame(value, earlier.get(path))
                queue.extend(
                    ((*path, step), part)
                    for step, part in walk.parts(value)
                    if (id(value), step) not in skipped
                )

    def changes(self, before: "Fingerprint") -> list[Path]:
        """The paths that differ, outermost first."""
        now, then = self._marks, before._marks
        changed = [path for path in now if path not in then or now[path] != then[path]]
        return changed + [path for path in then if path not in now]

    def patch(self, path: Path, before: "Fingerprint") -> Patch | None:
        """The change at `path` as a patch, if it is one."""
        was_scalar = path in before._scalars or path not in before._marks
        travels = len(path) > 1 and all(type(step.key) in _PLAIN for step in path)
        if type(self._scalars.get(path)) is str and self._has_blank_beside(path):
            return None
        if path in self._scalars and was_scalar and travels and path[-1].is_attribute:
            return Patch(path, self._scalars[path])
        return None

    def _has_blank_beside(self, path: Path) -> bool:
        """An attribute that is None here may be a file that a worker has opened by the old name."""
        return any(x is None and other[:-1] == path[:-1] for other, x in self._scalars.items())


def _glance(value: Any) -> object:
    base = walk.container_type(value)
    if base is not None and base.__len__(value) > walk.SHORT:
        return Same(value), base.__len__(value)
    if generators.is_owned(value) or type(value).__module__.startswith("pandas"):
        return Same(value)
    big = hasattr(type(value), "__array__") and getattr(value, "nbytes", 0) > _GLANCE_BYTES
    return Same(value) if big else None


def _frame(value: Any, before: object) -> object:
    """The mark of something whose parts have marks of their own."""
    base, kind = walk.container_type(value), type(value)
    if base is None:
        # A bound method is made anew at each use, and its parts say all there is.
        return kind if kind.__name__ == "method" else Same(value)
    if base.__len__(value) <= walk.SHORT:
        return kind, [Value.of(key) for key in dict.keys(value)] if base is dict else len(value)
    columns: list[Any] = (
        [dict.keys(value), dict.values(value)] if base is dict else [base.__iter__(value)]
    )
    earlier = dict(enumerate(before[1:])) if isinstance(before, tuple) else {}
    lists: list[Any] = [value] if kind is list else [[*column] for column in columns]
    return kind, *(items_mark(items, earlier.get(at)) for at, items in enumerate(lists))
