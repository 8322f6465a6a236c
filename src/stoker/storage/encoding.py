"""A sample as bytes that any process can load, any number of times. Any process."""

import functools
import io
import operator
import pickle
import struct
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from stoker.system.memory import bytes_at
from stoker.torch_internals import is_plain
from stoker.transport import tensors
from stoker.transport.codec import aligned
from stoker.transport.tensors import Layout

_SCRIPT = ("__main__", "__mp_main__")
_COUNT = struct.Struct("=Q")


class Packer(pickle.Pickler):
    """Pickles only a view's own elements, and arrays and tensors in a form that loads quickly."""

    def __init__(
        self, file: io.BytesIO, set_aside: Callable[[pickle.PickleBuffer], None] | None = None
    ) -> None:
        super().__init__(file, 5, buffer_callback=set_aside)
        self.script_classes: set[type] = set()

    def reducer_override(self, value: Any) -> Any:
        if type(value) is np.ndarray:
            return _reduce_array(value)
        if isinstance(value, torch.Tensor):
            return _reduce_tensor(value)
        if (
            isinstance(value, type)
            and value.__module__ in _SCRIPT
            and "<locals>" not in value.__qualname__
        ):
            self.script_classes.add(value)
            return script_class, (value.__qualname__,)
        return NotImplemented


def _reduce_array(array: np.ndarray[Any, Any]) -> Any:
    if array.dtype.kind not in "biufc" or not array.size or array.flags.fnc:
        return NotImplemented
    elements = pickle.PickleBuffer((array if array.flags.c_contiguous else array.copy()).data)
    return np.ndarray, (array.shape, array.dtype.str, elements)


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    if not is_plain(tensor):
        return NotImplemented
    if type(tensor) is not torch.Tensor or vars(tensor) or not tensor.numel():
        if tensor.untyped_storage().nbytes() <= tensor.nbytes:
            return NotImplemented
        compact = tensor.as_subclass(torch.Tensor).detach().clone().as_subclass(type(tensor))
        vars(compact).update(vars(tensor))
        return compact.requires_grad_(tensor.requires_grad).__reduce_ex__(5)
    grad = tensor.requires_grad
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        tensor = tensor.detach().clone()
    # The pickler holds the buffer, the buffer its array, and the array the tensor.
    elements = np.frombuffer(bytes_at(tensor.data_ptr(), tensor.nbytes), np.uint8).view(_Elements)
    elements.owner = tensor
    layout = tensors.layout_of(tensor, 0, tensor.nbytes, grad)
    return tensor_over, (pickle.PickleBuffer(elements.data), layout)


class _Elements(np.ndarray[Any, Any]):
    owner: torch.Tensor


def tensor_over(memory: Any, layout: Layout) -> torch.Tensor:
    if (tensor := tensors.filling(memory, 0, layout)) is not None:
        return tensor
    return tensors.laid_out(tensors.storage_over(memory, 0, len(memory)), layout)


def script_class(name: str) -> type:
    try:
        return operator.attrgetter(name)(sys.modules["__main__"])  # type: ignore[no-any-return]
    except AttributeError:
        return _class_sent_by_value(name)


@functools.cache
def _class_sent_by_value(name: str) -> type:
    """Find a notebook's class, which reaches a clean worker in a pickle and in no module."""
    pending, seen = [object], set()
    while pending:
        kind = pending.pop()
        if kind.__qualname__ == name and kind.__module__ in _SCRIPT:
            return kind
        if id(kind) not in seen:
            seen.add(id(kind))
            pending += reversed(type.__subclasses__(kind))
    raise pickle.UnpicklingError(
        f"A stored sample needs the class {name}, which this process's script does not define. "
        "Define it at the top level of a module that every process can import."
    )


def pack(sample: object) -> list[Any]:
    """Return a record's parts, to be laid end to end: sizes, a pickle, and aligned buffers."""
    file = io.BytesIO()
    buffers: list[pickle.PickleBuffer] = []
    Packer(file, buffers.append).dump(sample)
    pickled, views = file.getvalue(), [buffer.raw() for buffer in buffers]
    sizes = struct.pack(f"={len(views) + 2}Q", len(views) + 1, len(pickled), *map(len, views))
    parts: list[Any] = [sizes + pickled]
    end = len(parts[0])
    for view in views:
        parts += bytes(aligned(end) - end), view
        end = aligned(end) + len(view)
    return parts


def unpack(record: memoryview) -> Any:
    """Return the sample, whose arrays and tensors use the record's memory from now on."""
    (count,) = _COUNT.unpack_from(record)
    pickle_size, *sizes = struct.unpack_from(f"={count}Q", record, _COUNT.size)
    start = (count + 1) * _COUNT.size
    end = start + pickle_size
    pickled, buffers = record[start:end], []
    for size in sizes:
        start = aligned(end)
        end = start + size
        buffers.append(record[start:end])
    return pickle.loads(pickled, buffers=buffers)
