"""Values as records: a line of JSON that describes one, and then the bytes of its arrays.

Any process. A value comes back with its types, strides and flags, and loading it runs no code that
the record names.
"""

import ctypes
import json
import struct
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals
from stoker.compiler.graph.sources import RecordCache

MISSING: Any = object()
_ATOMS = {int, float, str, bool, type(None)}
_SEQUENCES = {"list": list, "tuple": tuple}
_ENCODER, _DECODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")), json.JSONDecoder()
_HEAD_BYTES = 4096
_AnyMemory = ctypes.c_char * (sys.maxsize // 2)  # a type for each size would be slow to make
_MAX_SPREAD = 4
"""A view is stored with the gaps between its items, unless that takes so many times its size."""


class Format(NamedTuple):
    """How a library's class is stored: as a value that has a record, and from which it is built."""

    name: str
    to_plain: Callable[[Any], Any]
    """Raises `ValueError` for a value that would not come back exactly."""
    from_plain: Callable[[Any], Any]


_FORMATS: dict[type, Format] = {}
_FORMATS_BY_NAME: dict[str, Format] = {}


def add_format(kind: type, name: str, to_plain: Any, from_plain: Any) -> None:
    """Let records hold exactly that class. A change to the plain form needs a new name."""
    _FORMATS[kind] = _FORMATS_BY_NAME[name] = Format(name, to_plain, from_plain)


def has_format(kind: type) -> bool:
    return kind in (np.ndarray, torch.Tensor, list, tuple, dict, str, bytes) or kind in _FORMATS


def plain_dtype(dtype: np.dtype[Any]) -> str:
    """Return a dtype's name, or raise `ValueError` if that gives another, as for `longlong`."""
    if dtype.kind not in "biufcSU" or dtype.metadata or np.dtype(dtype.str).type is not dtype.type:
        raise ValueError("its dtype is unusual")
    return dtype.str


add_format(torch.Size, "torch.Size", list, torch.Size)
add_format(torch.dtype, "torch.dtype", lambda x: str(x).partition(".")[2], vars(torch).__getitem__)


def is_plain_tensor(tensor: torch.Tensor) -> bool:
    """Return whether a tensor's bytes, dtype, shape and strides are all that there is to it."""
    has_flags = tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    return torch_internals.is_plain(tensor) and not (has_flags or vars(tensor))


def span(value: Any) -> range:
    """Return the addresses from the first to the last byte of an array or a tensor."""
    if type(value) is np.ndarray:
        start, size, strides = value.__array_interface__["data"][0], value.itemsize, value.strides
    else:
        start, size = value.data_ptr(), value.element_size()
        strides = tuple(size * x for x in value.stride())
    reaches = [(length - 1) * x for length, x in zip(value.shape, strides, strict=True)]
    first = start + sum(x for x in reaches if x < 0)
    return range(0) if 0 in value.shape else range(first, first + sum(map(abs, reaches)) + size)


def bytes_at(address: int, size: int, owner: Any) -> memoryview:
    """Return a view of raw memory that keeps the memory's owner alive."""
    memory: Any = _AnyMemory.from_address(address)
    memory.owner = owner
    return memoryview(memory).cast("B")[:size]


class _Describer:
    def __init__(self) -> None:
        self.parts: list[Any] = []
        self._seen: dict[int, Any] = {}
        self._spans: list[range] = []

    def _add_memory(self, value: Any) -> range:
        addresses = span(value)
        if len(addresses) > _MAX_SPREAD * value.nbytes + _HEAD_BYTES:
            raise ValueError("it is a sparse view")
        if any(x.start < addresses.stop and addresses.start < x.stop for x in self._spans):
            raise ValueError("two of its parts share memory")
        self._spans.append(addresses)
        self.parts.append(bytes_at(addresses.start, len(addresses), value) if addresses else b"")
        return addresses

    def _array(self, array: np.ndarray[Any, Any]) -> Any:
        addresses, flags = self._add_memory(array), array.flags
        layout = plain_dtype(array.dtype), array.shape
        if not flags.aligned:
            raise ValueError("it is not aligned")
        offset = array.__array_interface__["data"][0] - addresses.start if addresses else 0
        owns_data = flags.owndata and not offset and len(addresses) == array.nbytes
        details = array.strides, offset, len(addresses), owns_data, flags.writeable
        return ["strided", [*layout, *details]]

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not is_plain_tensor(tensor):
            raise ValueError("it is not a plain tensor")
        layout = str(tensor.dtype).partition(".")[2], tensor.shape, tensor.stride()
        size, is_resizable = len(self._add_memory(tensor)), tensor.untyped_storage().resizable()
        return ["dense", [*layout, size, is_resizable]]

    def describe(self, value: Any) -> Any:
        kind = type(value)
        if kind is float and value != value:  # JSON keeps neither its sign nor its payload
            return ["float", struct.pack("<d", value).hex()]
        if kind in _ATOMS:
            return value
        if kind is bytes:
            self.parts.append(value)
            return ["bytes", len(value)]
        if isinstance(value, np.generic) and kind is value.dtype.type:
            return ["scalar", [plain_dtype(value.dtype), value.tobytes().hex()]]
        if kind is tuple:
            return ["tuple", self._items(value)]
        if kind not in (torch.Size, torch.dtype) and id(value) in self._seen:
            raise ValueError("two of its parts are one")
        self._seen[id(value)] = value
        if kind is list:
            return ["list", self._items(value)]
        if kind is dict:
            return ["dict", [[*map(self.describe, pair)] for pair in value.items()]]
        if kind is np.ndarray:
            return self._array(value)
        if kind is torch.Tensor:
            return self._tensor(value)
        if (known := _FORMATS.get(kind)) is None:
            raise ValueError(f"a {kind.__name__} cannot be stored")
        return [known.name, self.describe(known.to_plain(value))]

    def _items(self, items: Any) -> list[Any]:
        return [*items] if {int, str}.issuperset(map(type, items)) else [*map(self.describe, items)]


def describe(value: Any) -> tuple[Any, list[Any]]:
    """Return a value's description and views of its bytes. Raise `ValueError` if it has none."""
    describer = _Describer()
    try:
        return describer.describe(value), describer.parts
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def to_json(description: Any) -> bytes:
    # As escapes, two lone surrogates would come back as one character.
    return _ENCODER.encode(description).encode(errors="surrogatepass")


def from_json(text: Any) -> Any:
    return _DECODER.raw_decode(str(text, "utf-8", "surrogatepass"))[0]


def encode(value: Any) -> list[Any]:
    """Return the parts of a value's record. Raise `ValueError` if it has none."""
    description, parts = describe(value)
    return [to_json(description) + b"\n", *parts]


class _Builder:
    """Builds a value in memory of its own. `rest` reads what lies beyond the bytes in hand."""

    def __init__(self, data: Any, start: int, rest: Any = None) -> None:
        self._data, self._at, self._rest = data, start, rest

    def _fill(self, target: memoryview) -> None:
        start, self._at = self._at, self._at + len(target)
        if self._at <= len(self._data):
            target[:] = self._data[start : self._at]
        elif not self._rest(start, target):
            raise LookupError("the record has gone")

    def build(self, description: Any) -> Any:
        if type(description) is not list:
            return description
        kind, details = description
        if kind in _SEQUENCES:
            has_parts = list in map(type, details)
            return _SEQUENCES[kind](map(self.build, details) if has_parts else details)
        if (method := _METHODS.get(kind)) is not None:
            return method(self, details)
        return _FORMATS_BY_NAME[kind].from_plain(self.build(details))

    def _dict(self, pairs: Any) -> Any:
        return {self.build(key): self.build(value) for key, value in pairs}

    def _float(self, digits: str) -> Any:
        return struct.unpack("<d", bytes.fromhex(digits))[0]

    def _scalar(self, details: Any) -> Any:
        dtype = np.dtype(details[0])  # that of an empty string has no size
        return (
            np.frombuffer(bytes.fromhex(details[1]), dtype)[0] if dtype.itemsize else dtype.type()
        )

    def _bytes(self, size: int) -> bytes:
        self._fill(data := memoryview(bytearray(size)))
        return bytes(data)

    def _strided(self, details: Any) -> Any:
        dtype, shape, strides, offset, size, owns_data, is_writeable = details
        if owns_data:
            array = np.ndarray(shape, dtype, strides=strides)
            self._fill(array.ravel("K").view(np.uint8).data)
        else:
            self._fill((memory := np.empty(size, np.uint8)).data)
            array = np.ndarray(shape, dtype, memory, offset, strides)
        if not is_writeable:
            array.flags.writeable = False
        return array

    def _dense(self, details: Any) -> Any:
        dtype, shape, strides, size, is_resizable = details
        tensor = torch.empty_strided(shape, strides, dtype=getattr(torch, dtype), device="cpu")
        if size > tensor.untyped_storage().nbytes():
            raise LookupError("the record does not fit its description")
        if size:
            self._fill(bytes_at(tensor.data_ptr(), size, tensor))
        if not is_resizable:
            (tensor.view(torch.int16) if dtype == "bfloat16" else tensor).numpy()  # as it then is
        return tensor

    # The first release wrote these two forms to `cache_dir`.

    def _array(self, details: Any) -> Any:
        dtype, shape, order, owns_data = details
        like = np.empty(shape, dtype, order)
        return self._strided([dtype, shape, like.strides, 0, like.nbytes, owns_data, True])

    def _tensor(self, details: Any) -> Any:
        dtype, size, is_resizable, *layout = details
        storage = self._dense(["uint8", [size], [1], size, is_resizable]).untyped_storage()
        return torch.empty(0, dtype=getattr(torch, dtype), device="cpu").set_(storage, *layout)


_KINDS = "dict", "float", "scalar", "bytes", "strided", "dense", "array", "tensor"
_METHODS = {kind: getattr(_Builder, f"_{kind}") for kind in _KINDS}


def build(description: Any, data: bytes) -> Any:
    """Return the value that has that description and those bytes."""
    return _Builder(data, 0).build(description)


def _parsed(record: memoryview) -> tuple[Any, int]:
    """Return a record's description and where its bytes begin, or `MISSING` if it is cut short."""
    end = _HEAD_BYTES
    while (length := (head := bytes(record[:end])).find(b"\n")) < 0 and end < len(record):
        end *= 16
    if length < 0:
        return MISSING, 0
    return from_json(head[:length]), length + 1


def decode(record: Any) -> Any:
    """Return the value of a whole record."""
    description, start = _parsed(record := memoryview(record))
    return _Builder(record, start).build(description)


def load(cache: RecordCache, key: int) -> Any:
    """Return the value that is stored under a key, or `MISSING`. Its arrays are copied once."""
    if (record := cache.head(key, _HEAD_BYTES)) is None:
        return MISSING
    description, start = _parsed(record)
    try:
        if description is MISSING:
            return MISSING if (record := cache.get(key)) is None else decode(record)
        builder = _Builder(record, start, lambda at, target: cache.read_into(key, at, target))
        return builder.build(description)
    except LookupError:
        return MISSING


def load_small(cache: RecordCache, key: int) -> Any:
    """Return what `load` would, with one read and a second copy."""
    if (record := cache.head(key, sys.maxsize)) is None:
        return MISSING
    data = bytes(record)
    return data.partition(b"\n")[2] if data.startswith(b'["bytes",') else decode(data)


def load_bytes(cache: RecordCache, key: int, offset: int, target: memoryview) -> bool:
    """Fill the target from the bytes after a record's description, and return whether it could."""
    if (record := cache.head(key, _HEAD_BYTES)) is None:
        return False
    if not (start := bytes(record[:_HEAD_BYTES]).find(b"\n") + 1):
        return False
    if len(part := record[start + offset :][: len(target)]) < len(target):
        return cache.read_into(key, start + offset, target)
    target[:] = part
    return True
