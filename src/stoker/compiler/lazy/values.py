"""Proxies for values that have not been computed yet. Any process.

A proxy lives only in the variables, arguments and results of rewritten functions, or in a
`LazyContainer`. Once materialised, it is just another name for its value, which may then change.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar

Prepared = Callable[[], Any]
"""A call that is ready to be made. The rewritten function makes it, so that it is the caller."""

PROXIES: set[type] = set()
"""The classes of proxies."""
INVOLVED: set[type] = set()
"""The classes of proxies and of Pillow's images. A call that is given one is worth following."""
FIELDS = {"size", "width", "height", "mode", "format", "info", "shape", "ndim", "dtype", "device"}
"""The attributes that some proxy has before it is materialised."""


class Proxy:
    """Presents a value that has not been computed. A write in place rebinds it."""

    fields: ClassVar[frozenset[str]] = frozenset()
    kind: type
    """The class of its value."""
    value: Any = None
    base: "Proxy | None" = None
    """The proxy whose memory its value shares, so that materialising either does both."""

    def __init_subclass__(cls) -> None:
        PROXIES.add(cls)
        INVOLVED.add(cls)

    def compute(self) -> Any:
        raise NotImplementedError

    def parts(self) -> Iterable[Any]:
        """Return some objects, one of which is replaced by any write to the value."""
        return vars(self).values()

    def example(self) -> Any:
        """Return a real object of the value's class."""
        return materialise(self)

    def length(self) -> int | None:
        """Return what `len` would, or None if only the value can tell."""
        return None

    def own_strides(self) -> Sequence[int] | None:
        """Return the strides of a plain tensor that shares no memory, and has a `writer`."""
        return None

    def bound_method(self, name: str) -> Any:
        """Return what to call in place of the value's method of that name, or None."""
        return None

    def readable_items(self, key: Any) -> Any:
        """Return a real container that gives the same item for that key, or None."""
        return None

    def counts_as_loaded(self) -> bool:
        """Do what an image's `load()` would, and return whether that was possible."""
        return False


def given(value: Any) -> Prepared:
    """Prepare a call that just returns the value."""
    return [value].pop


def materialise(value: Any) -> Any:
    if type(value) not in PROXIES:
        return value
    if value.value is None:
        value.value = value.compute()
    return value.value


def eagerly(function: Any, arguments: Any, keywords: dict[str, Any]) -> Prepared:
    """Prepare a call on the materialised arguments."""
    named = {name: materialise(value) for name, value in keywords.items()}
    return functools.partial(function, *map(materialise, arguments), **named)


def is_pending(value: Any, kind: type[Proxy] = Proxy) -> bool:
    """Return whether the value is a proxy of that class that has not been materialised."""
    if type(value) not in PROXIES or value.value is not None or not isinstance(value, kind):
        return False
    return value.base is None or is_pending(value.base)


def kind_of(value: Any) -> type:
    return value.kind if is_pending(value) else type(materialise(value))


class LazyContainer(Proxy):
    """A tuple, list or dict that has proxies among its items."""

    def __init__(self, items: Any) -> None:
        self.items, self.kind = items, type(items)

    def length(self) -> int:
        return len(self.items)

    def compute(self) -> Any:
        stack = [self._fill()]  # containers may be nested more deeply than calls can be
        while stack:
            if (inner := next(stack[-1], None)) is None:
                stack.pop()
            else:
                stack.append(inner._fill())
        return self.value

    def _fill(self) -> "Iterator[LazyContainer]":
        """Set `value`. Yield each lazy container among the items, which must be filled first."""
        items = self.items
        if self.kind is tuple:
            items = [*items]
        else:
            self.value = items
        for key in list(keys_of(items)):
            if type(item := items[key]) is LazyContainer and item.value is None:
                yield item
            items[key] = materialise(item)
        if self.value is None:  # unless an item has led back to this tuple
            self.value = tuple(items)


def keys_of(items: Any) -> Iterable[Any]:
    return items if type(items) is dict else range(len(items))


def hold(items: Any) -> Any:
    """Wrap a new container, which nothing else refers to, if it holds a proxy."""
    values = items.values() if type(items) is dict else items
    return items if PROXIES.isdisjoint(map(type, values)) else LazyContainer(items)


def spread(value: Any) -> Any:
    """Return a value for unpacking, where each part may be a proxy."""
    if type(value) not in PROXIES:
        return value
    return (
        value.items if type(value) is LazyContainer and value.value is None else materialise(value)
    )
