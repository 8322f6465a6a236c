"""Lists what many objects of one class refer to, without a Python call for each. Any process.

Each column is copied by one call into C, during which no other thread can resize a container.
"""

import gc
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import chain, repeat
from typing import Any

import numpy as np

from stoker.introspect import walk

Column = list[Any]
Reader = Callable[[list[Any]], list[Column]]
VIEWS: tuple[type, ...] = (types.BuiltinMethodType, types.MappingProxyType)
VIEWS += type({}.keys()), type({}.values()), type({}.items())
"""Types that are views of another object, which only the garbage collector can find for them all.
"""

_flat = chain.from_iterable


def is_pandas(kind: type) -> bool:
    return any(str(base.__module__).partition(".")[0] == "pandas" for base in kind.__mro__)


def memmap_under(array: Any) -> np.memmap[Any, Any] | None:
    """Return the memmap whose file holds this array's values, or None."""
    while isinstance(array.base, np.ndarray):
        array = array.base
    mapped = isinstance(array, np.memmap) and array.base is not None and array.mode != "c"
    return array if mapped else None


def _dicts(dicts: Iterable[Any]) -> list[Column]:
    dicts = list(dicts)
    keys, values = _flat(map(dict.keys, dicts)), _flat(map(dict.values, dicts))
    return [list(map(dict.__len__, dicts)), list(keys), list(values)]


def _items(base: Any) -> Reader:
    return lambda many: [list(map(base.__len__, many)), list(_flat(map(base.__iter__, many)))]


def _member(base: type, name: str) -> Reader:
    return lambda many: [list(map(getattr(base, name).__get__, many))]


def _objects_in(arrays: list[Any]) -> list[Column]:
    return [list(_flat(np.asarray(x).ravel().tolist() for x in arrays if x.dtype.hasobject))]


_HIDDEN: dict[type, Reader] = {
    OrderedDict: lambda many: [list(_flat(map(OrderedDict.__iter__, many)))],
    defaultdict: _member(defaultdict, "default_factory"),
    deque: _member(deque, "maxlen"),
}
_VISIBLE: dict[Any, Reader] = {
    **{base: _items(base) for base in walk.CONTAINERS},
    dict: _dicts,
    np.ndarray: _objects_in,
    np.void: _objects_in,
    **dict.fromkeys(VIEWS, lambda many: [gc.get_referents(*many)]),
}


def hidden(value: Any) -> Column:
    """Return what a container holds besides the items and attributes that `walk.parts` lists."""
    readers = (read for base, read in _HIDDEN.items() if issubclass(type(value), base))
    try:
        return [part for read in readers for part in read([value])[0]]
    except (RuntimeError, KeyError):  # another thread is changing it; this equals nothing
        return [object()]


def items(value: Any) -> Column:
    """Return everything that a container holds besides its attributes."""
    return [*_flat(_VISIBLE[walk.container_type(value)]([value])), *hidden(value)]


@walk.remembered
def _readers(kind: type) -> list[Reader]:
    both = *_VISIBLE.items(), *_HIDDEN.items()
    found = [read for base, read in both if issubclass(kind, base)]
    if walk.is_data(kind):
        if kind.__dictoffset__ or walk.slots(kind):
            found.append(lambda many: _dicts(map(walk.own_attributes, many)))
    elif not walk.is_open(kind) or is_pandas(kind):
        pass
    elif walk.slots(kind) or kind in walk.CALLS or hasattr(kind, "_stoker_parts"):
        found.append(lambda many: _dicts(map(walk.attributes, many)))
    elif kind.__dictoffset__:
        found.append(_instance_dicts)
    return found


def _instance_dicts(many: list[Any]) -> list[Column]:
    try:
        return _dicts(map(object.__getattribute__, many, repeat("__dict__")))
    except (AttributeError, TypeError):
        return _dicts(map(walk.own_attributes, many))


def columns(kind: type, many: list[Any]) -> list[Column]:
    """Return the objects' references as columns.

    Concatenating the columns of two lists gives the columns of the concatenated list.
    """
    return [column for read in _readers(kind) for column in read(many)]
