"""Searches a dataset and its collate function for CUDA tensors. Runs in the trainer."""

import gc
import types
from collections.abc import Iterable, Iterator
from itertools import compress
from typing import Any

import numpy as np
import torch

from stoker.introspect import code, walk
from stoker.introspect.libraries import is_library

_ENTRY_POINTS = ["__getitem__", "__getitems__", "__call__", "forward"]
_MODULE_STORES = "_parameters", "_buffers", "_modules"


def reaches_gpu(roots: Iterable[Any], *, thorough: bool) -> bool:
    """Return whether the roots hold a CUDA tensor. Only `thorough` searches long containers.

    The search goes level by level, so that a million rows take a few passes in C.
    """
    level = list(roots)
    seen: dict[int, Any] = {}
    while level:
        parts: list[Any] = []
        for kind in set(map(type, level)):
            if issubclass(kind, walk.VALUES):
                continue
            many = compress(level, map({kind}.__contains__, map(type, level)))
            # The collector does not track a tuple that holds only numbers and text.
            fresh = {id(x): x for x in (filter(gc.is_tracked, many) if kind is tuple else many)}
            values = [fresh[key] for key in fresh.keys() - seen.keys()]
            seen |= fresh
            if not issubclass(kind, torch.Tensor):
                parts += _parts(kind, values, thorough)
            elif any(tensor.is_cuda for tensor in values):
                return True
        level = parts
    return False


def _parts(kind: type, values: list[Any], thorough: bool) -> Iterable[Any]:
    if issubclass(kind, np.ndarray):
        return [x for array in values if thorough and array.dtype == object for x in array.flat]
    if kind is types.FunctionType:
        return [x for function in values for x in _used_by(function)]
    if kind is types.MethodType:
        return [x for method in values for x in _used_by(method.__func__, method.__self__)]
    if issubclass(kind, type):
        return [x for one in values for x in _attributes(one, _ENTRY_POINTS)]
    if not values or not walk.is_open(kind):
        return ()
    if not thorough and (base := walk.container_type(values[0])) is not None:
        values = [x for x in values if base.__len__(x) <= walk.SHORT]
    return [kind, *gc.get_referents(*values)]


def _used_by(function: Any, *owner: Any) -> Iterator[Any]:
    """Yield what a function refers to, narrowed to the attributes that it names.

    A collate function is often a method of an object that also holds the model.
    """
    if type(function) is not types.FunctionType or is_library(function):
        yield from owner
        return
    for value in (*owner, *(x for _, x in code.referents(function))):
        kind = type(value)
        is_users = issubclass(kind, type) or (walk.is_open(kind) and not is_library(kind))
        named = _attributes(value, code.names(function)) if is_users else []
        is_owner = any(value is x for x in owner)
        yield from named if named or (is_users and is_owner) else [value]


def _attributes(owner: Any, names: list[str]) -> list[Any]:
    """Return the owner's named attributes, and the attributes that the named methods use."""
    is_class = issubclass(type(owner), type)
    space = dict(reversed(list(code.members(owner if is_class else type(owner)))))
    space |= {} if is_class else walk.own_attributes(owner)
    for store in _MODULE_STORES if issubclass(type(owner), torch.nn.Module) else ():
        space |= space.get(store, {})
    found, wanted = [], list(names)
    for name in wanted:  # the list grows during this loop
        if name in space:
            found.append(value := space.pop(name))
            wanted += code.names(value) if type(value) is types.FunctionType else ()
    return found
