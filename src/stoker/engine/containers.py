"""Replacing the tensors of a batch, whatever holds them. Runs in the trainer.

The garbage collector says what refers to what, so no class can hide a tensor from the search. Only
the objects that lead to a tensor are copied, and a pickler does that, since it knows the built-in
containers and handles cycles. The batch itself may be the dataset's own, and is never changed.
"""

import gc
import io
import operator
import pickle
import sys
import types
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

from stoker.introspect import walk

Function = Callable[[torch.Tensor], torch.Tensor]

_SCALARS = frozenset({type(None), bool, int, float, str, bytes})
_RUNNING_CODE = types.FrameType, types.GeneratorType, types.CoroutineType, types.TracebackType
_DEFINITIONS = type, types.FunctionType, types.BuiltinFunctionType
_VIEWS: dict[type, Callable[[Any], Any]] = {
    types.MappingProxyType: types.MappingProxyType,
    **{
        type(view(mapping)): view
        for view in map(operator.methodcaller, ("keys", "values", "items"))
        for mapping in (dict[Any, Any](), OrderedDict[Any, Any]())
    },
}
"""The views of a mapping, which pickle refuses, and how to make each."""
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9  # of a class's `__flags__`


def map_tensors(batch: Any, function: Function, device: torch.device | None = None) -> Any:
    """Return the batch with each tensor replaced by `function(tensor)`.

    `device` is where the results are, for a container that records it.
    """
    kind, items = type(batch), batch.values() if type(batch) is dict else batch
    if kind is torch.Tensor:
        return function(batch)
    if kind in (list, tuple, dict) and all(type(item) is torch.Tensor for item in items):
        results = {key: function(x) for key, x in {id(x): x for x in items}.items()}
        replaced = [results[id(item)] for item in items]
        return dict(zip(batch, replaced, strict=True)) if kind is dict else kind(replaced)
    return _BatchPickler(function, device, _bystanders(batch)).copy(batch)


def _is_tensordict(kind: type) -> bool:
    """Whether the class is a `TensorDict` or a `tensorclass`, which records its own device."""
    library = sys.modules.get("tensordict")
    return library is not None and bool(library.is_tensor_collection(kind))


def _referents(value: Any) -> Iterable[Any]:
    kind = type(value)
    if issubclass(kind, np.ndarray):
        return np.ndarray.tolist(np.ndarray.ravel(value)) if value.dtype.hasobject else ()
    return gc.get_referents(value) if walk.is_open(kind) and kind not in _RUNNING_CODE else ()


def _bystanders(batch: Any) -> dict[int, Any]:
    """Return the objects in the batch that lead to no tensor, by their ids."""
    found, holders, unread, reached = {id(batch): batch}, defaultdict(list), [batch], []
    while unread:
        value = unread.pop()
        kind = type(value)
        if issubclass(kind, torch.Tensor) or _is_tensordict(kind):
            reached.append(id(value))
            continue
        if kind is weakref.ref:  # a link back to a parent must lead to the parent's copy
            holders[id(value())].append(id(value))
        for part in _referents(value):
            if type(part) not in _SCALARS:
                holders[id(part)].append(id(value))
                if id(part) not in found:
                    found[id(part)] = part
                    unread.append(part)
    while reached:
        if (key := reached.pop()) in found:
            del found[key]
            reached += holders[key]
    return found


@walk.remembered
def _has_only_attributes(kind: type) -> bool:
    """Whether the class and its bases are written in Python, so that attributes are its state."""
    return all(
        base.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE
        and not isinstance(vars(base).get("__new__"), types.BuiltinFunctionType)
        for base in kind.__mro__[:-1]
    )


def _set_attributes(owner: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        walk.rebind(owner, name, value)


class _BatchPickler(pickle.Pickler):
    """Copies one batch. Tensors and uncopied objects bypass the pickle in a list."""

    def __init__(self, function: Function, device: torch.device | None, kept: dict[int, Any]):
        self._file = io.BytesIO()
        super().__init__(self._file, 4)
        self._function, self._device, self._kept = function, device, kept
        self._places: dict[int, tuple[int, Any]] = {}  # each holds its object, to keep the id
        self._outside: list[Any] = []

    def copy(self, batch: Any) -> Any:
        self.dump(batch)
        self._file.seek(0)
        return _BatchUnpickler(self._file, self._outside).load()

    def persistent_id(self, value: Any) -> int | None:
        if (kind := type(value)) in _SCALARS:
            return None
        if id(value) not in self._places:
            if id(value) in self._kept or issubclass(kind, _DEFINITIONS):
                result = value
            elif issubclass(kind, torch.Tensor):
                result = self._function(value)
            elif _is_tensordict(kind):
                result = value.apply(self._function, device=self._device, filter_empty=False)
            else:
                return None
            self._places[id(value)] = len(self._outside), value
            self._outside.append(result)
        return self._places[id(value)][0]

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if _has_only_attributes(kind):  # its own `__reduce__` could drop or disguise some
            attributes = walk.own_attributes(value)
            return object.__new__, (kind,), attributes, None, None, _set_attributes
        if kind is weakref.ref:
            return kind, (value(),)
        if kind is types.MethodType:
            return kind, (value.__func__, value.__self__)
        if kind in _VIEWS:
            return _VIEWS[kind], (gc.get_referents(value)[0],)
        if issubclass(kind, PackedSequence):
            self._kept[id(value.batch_sizes)] = value.batch_sizes  # they belong on the CPU
        return NotImplemented


class _BatchUnpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, outside: list[Any]) -> None:
        super().__init__(file)
        self._outside = outside

    def persistent_load(self, place: int) -> Any:
        return self._outside[place]
