"""Which arguments a library's function can be given without running the user's code."""

import enum
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.specs import (
    ARRAY_TYPES,
    ARRAYS,
    NUMBERS,
    NUMPY_SCALARS,
    array_of,
    is_ordinary,
    spec_of,
)
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import OPS, PURE
from stoker.introspect.libraries import is_unpatched

ATOMS: set[type] = {
    *NUMBERS,
    *NUMPY_SCALARS,
    *(type(np.dtype(kind)) for kind in NUMPY_SCALARS),
    *(str, bytes, range, types.NoneType, types.EllipsisType, np.str_),
    *(torch.Size, torch.dtype, torch.memory_format),
}
"""Types whose values cannot change."""


def name_of(value: Any) -> str:
    named = (
        value
        if isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
        else type(value)
    )
    if isinstance(value, np.ufunc) or (named is not value and "method" in type(value).__name__):
        return str(getattr(value, "__qualname__", value.__name__)).replace("TensorBase", "Tensor")
    module = (getattr(named, "__module__", None) or "builtins").lstrip("_")
    return (
        f"{module}.{named.__qualname__}".removeprefix("builtins.")
        .removeprefix("main__.")
        .replace("._VariableFunctionsClass", "")
    )


def is_constant(value: Any) -> bool:
    kind = type(value)
    if kind is torch.device:
        return bool(value.type == "cpu")
    is_name = isinstance(value, (type, enum.Enum)) and is_unpatched(value)
    return kind in ATOMS or is_name or (id(value) in OPS and OPS[id(value)].effect is PURE)


def require_plain(values: Any) -> None:
    """For real values, in a list or the like."""
    if set(map(type, values)) <= ATOMS:
        return
    for value in values:
        kind = type(value)
        if kind is list or kind is tuple:
            require_plain(value)
        elif kind is dict:
            require_plain([*value, *value.values()])
        elif kind not in ATOMS and not _is_plain_array(value) and not is_constant(value):
            raise Unsupported(
                f"a step is given a {name_of(kind)}, which has no rules",
                "keep the data in arrays, tensors, frames or plain lists",
            )


def _is_plain_array(value: Any) -> bool:
    kind = type(value)
    if kind in ARRAYS:
        return not value.dtype.hasobject
    if kind is torch.Tensor:
        return is_ordinary(value)
    return kind in ARRAY_TYPES and spec_of(value) is not None


def signature(value: Any, columns: list[Column]) -> Any:
    """What in an argument decides a result's form, but for its columns, which are listed."""
    kind = type(value)
    if kind is Column:
        columns.append(value)
        return Column
    if kind in ATOMS:
        return kind, value
    if kind is slice:
        return kind, signature((value.start, value.stop, value.step), columns)
    if kind is tuple or kind is list:
        if ATOMS.issuperset(kinds := tuple(map(type, value))):
            return kind, kinds, tuple(value)
        return kind, *[signature(item, columns) for item in value]
    if kind is dict:
        return kind, signature(list(value.items()), columns)
    if kind in ARRAY_TYPES and (spec := spec_of(value)) is not None:
        # A small array can stand for sizes or axes.
        return spec, array_of(value).tobytes() if spec.nbytes <= 64 else None
    require_plain([value])
    return value if is_constant(value) else object()


def columns_in(value: Any) -> Iterator[Column]:
    if type(value) is Column:
        yield value
    elif type(value) is slice:
        yield from columns_in((value.start, value.stop, value.step))
    elif isinstance(value, (list, tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            yield from columns_in(item)


def per_sample(value: Any, size: int, samples_of: Any) -> list[Any]:
    """The argument as each sample has it. A container is built again if it holds a column."""
    kind = type(value)
    if kind is Column:
        return list(samples_of(value))
    if kind is slice:
        parts = per_sample((value.start, value.stop, value.step), size, samples_of)
        return [slice(*part) for part in parts]
    if kind not in (tuple, list, dict) or next(columns_in(value), None) is None:
        return [value] * size
    items = [per_sample(x, size, samples_of) for x in (value.values() if kind is dict else value)]
    rows = zip(*items, strict=True)
    return (
        [dict(zip(value, x, strict=True)) for x in rows] if kind is dict else list(map(kind, rows))
    )
