"""Using a tuple, list or dict without materialising the proxies in it. Any process.

Python's own methods do the work, on the container's items. They only move items, and run none of
an item's code.
"""

import functools
import math
from typing import Any

from stoker.compiler.lazy.values import (
    PROXIES,
    LazyContainer,
    Prepared,
    Proxy,
    given,
    hold,
    is_pending,
    keys_of,
    materialise,
    spread,
)

_MIN_HEAVY_BYTES = 1 << 20
_MAX_SAMPLE_ITEMS, _MAX_SAMPLE_DEPTH = 16, 3


def is_open(value: Any, kind: type | None = None) -> bool:
    """Return whether the value is a container, of that class if given, that is still lazy."""
    return type(value) is LazyContainer and value.value is None and kind in (None, value.kind)


def lightened(value: Any, depth: int = 0) -> Any:
    """Prepare a value for a container, which may keep many for long, as a shuffle buffer does.

    A proxy that holds far more memory than its value would is materialised.
    """
    if not is_pending(value):
        return materialise(value)
    if type(value) is not LazyContainer:
        if (held := getattr(value, "held_bytes", 0)) <= _MIN_HEAVY_BYTES:
            return value
        shape = value.shape if "shape" in value.fields else value.size
        return materialise(value) if held > 8 * math.prod(shape) else value
    if len(items := value.items) <= _MAX_SAMPLE_ITEMS and depth < _MAX_SAMPLE_DEPTH:
        if value.kind is tuple:
            value.items = tuple([lightened(x, depth + 1) for x in items])
        else:
            for key in [x for x in keys_of(items) if type(items[x]) in PROXIES]:
                items[key] = lightened(items[key], depth + 1)
    return value


def unfilled(value: Any) -> Any:
    """Make a new container, which nothing else refers to, ready to take proxies."""
    return value if type(value) is LazyContainer else LazyContainer(value)


class LazyView(Proxy):
    """The `keys()`, `items()` or `values()` of a lazy dict. A real view would expose its items."""

    def __init__(self, method: Any, owner: LazyContainer) -> None:
        self.method, self.owner, self.kind = method, owner, type(method({}))

    def length(self) -> int:
        return self.owner.length()

    def compute(self) -> Any:
        return self.method(materialise(self.owner))


def view(_run: Any, method: Any, owner: Any, /) -> Prepared | None:
    return given(LazyView(method, owner)) if is_open(owner, dict) else None


def for_membership(value: Any) -> Any:
    """Return the right operand for `in`. Only a dict answers without comparing its values."""
    if type(value) is LazyView and value.method is dict.keys:
        value = value.owner
    return value.items if is_open(value, dict) else materialise(value)


def is_same(left: Any, right: Any) -> bool:
    """Return `left is right`. A container that is still lazy has no other name than its proxy."""
    if is_open(left) or is_open(right):
        return left is right
    return materialise(left) is materialise(right)


def concatenated(left: Any, right: Any) -> Any:
    """Return `left + right`, where one of them is written as a list or a tuple."""
    first, second = spread(left), spread(right)
    if type(first) is type(second):
        return hold(first + second)
    return materialise(left) + materialise(right)


class Slots:
    """The target of `owner[key] = value` and `del owner[key]`, where the value may be a proxy."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    def __setitem__(self, key: Any, value: Any) -> None:
        if is_open(self._owner) and type(key) is not slice:
            self._owner.items[key] = lightened(value)
        else:
            materialise(self._owner)[key] = materialise(value)

    def __delitem__(self, key: Any) -> None:
        del (self._owner.items if is_open(self._owner) else materialise(self._owner))[key]


def _is_worth_keeping(owner: Any, function: Any, values: tuple[Any, ...] = ()) -> bool:
    """Return whether a method's owner is a lazy container that has or gets a proxy."""
    if not is_open(owner, function.__objclass__):
        return False
    items = owner.items.values() if owner.kind is dict else owner.items
    return not (PROXIES.isdisjoint(map(type, values)) and PROXIES.isdisjoint(map(type, items)))


def add(_run: Any, function: Any, owner: Any, /, *arguments: Any) -> Prepared | None:
    """Lower `append`, `insert` or `setdefault`, whose last argument becomes an item."""
    if len(arguments) != 1 + (function is not list.append):
        return None
    if not _is_worth_keeping(owner, function, arguments[-1:]):
        return None
    keys = map(materialise, arguments[:-1])
    item = lightened(arguments[-1])
    return functools.partial(function, owner.items, *keys, item) if is_open(owner) else None


def take(_run: Any, function: Any, owner: Any, /, *arguments: Any) -> Prepared | None:
    """Lower `get`, `pop` or `clear`. A first argument is a key, and a second a default."""
    keys = [*map(materialise, arguments[:1])]
    if not _is_worth_keeping(owner, function):
        return None
    return functools.partial(function, owner.items, *keys, *arguments[1:])


def copy(_run: Any, function: Any, owner: Any, /) -> Prepared | None:
    return given(hold(owner.items.copy())) if is_open(owner, function.__objclass__) else None


def update(_run: Any, _function: Any, owner: Any, /, *others: Any, **named: Any) -> Prepared | None:
    if not is_open(owner, dict) or not all(type(x) is dict or is_open(x, dict) for x in others):
        return None
    sources = [x if type(x) is dict else x.items for x in others]
    return functools.partial(owner.items.update, *sources, **named)


def shuffle(_run: Any, function: Any, generator: Any, items: Any, /) -> Prepared | None:
    return functools.partial(function, generator, items.items) if is_open(items, list) else None
