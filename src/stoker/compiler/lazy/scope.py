"""Which functions and calls are worth rewriting. Leaving one out loses only time. Any process."""

import builtins
import math
import types
from typing import Any

import numpy as np
import torch

from stoker.compiler.lazy.values import is_pending, materialise
from stoker.compiler.registry import OPS, UNLOOPED, Op
from stoker.introspect.libraries import is_followed, is_installed, module_of, package_of

_DATASET_MODULES = "torchvision.datasets.", "timm.data.dataset", "torch.utils.data.dataset"
ROUTES: dict[str, tuple[str, ...]] = {}
"""The prefixes of the qualified names of functions that lead to a library's decoders, by module."""
ARRAY_KINDS: set[type] = {np.ndarray, torch.Tensor}
"""The classes of arrays and tensors whose conversion from bytes may be deferred."""
_BYTES = {torch.uint8, np.dtype(np.uint8)}
MIN_BYTES = 75_000
"""A smaller array is converted sooner than its steps are deferred."""


def is_bytes(value: Any, factor: int = 1) -> bool:
    """Return whether a value, real or not, is an array or tensor of `factor * MIN_BYTES` bytes."""
    if is_pending(value):
        is_array = value.kind in ARRAY_KINDS and value.fields >= {"shape", "dtype"}
    else:
        is_array = type(value := materialise(value)) in ARRAY_KINDS
        is_array = is_array and not getattr(value, "is_nested", False)
    return is_array and value.dtype in _BYTES and math.prod(value.shape) >= factor * MIN_BYTES


def _is_opaque(code: Any) -> bool:
    return not is_followed(module_of(code)) or package_of(code) == "stoker"


def is_rewritable(function: Any) -> bool:
    return type(function) is types.FunctionType and not _is_opaque(function)


def leads_to_images(function: Any) -> bool:
    """Return whether a function is better followed, since it may call Pillow's lowered methods."""
    return is_rewritable(function) and package_of(function) in ("PIL", "torchvision", "timm")


def is_one_step(op: Op) -> bool:
    """Return whether a function is skipped whole or not at all, since its parts would not pay."""
    return op.effect is UNLOOPED and op.lower is None and not leads_to_images(op.function)


def may_be_lazy(op: Op | None) -> bool:
    """Return whether an entry has a lowering, or can be traced."""
    if op is None:
        return False
    return bool(op.lower or op.quick or op.tabulate or op.reads_file or op.is_traceable)


def is_plain_call(space: dict[str, Any], names: list[str], is_bare: bool) -> bool:
    """Return whether a dotted global name leads to a function that has to get real arguments.

    `is_bare` says that the call has none.
    """
    first, *rest = names
    if first not in space:
        target = vars(builtins).get(first)
    elif type(target := space[first]) is not types.ModuleType or not _is_opaque(target):
        return False
    for name in rest:
        target = vars(target).get(name) if isinstance(target, types.ModuleType) else None
    if target is None or is_rewritable(target):
        return False
    return is_bare or not may_be_lazy(OPS.get(id(target)))


def may_take_images(function: types.FunctionType) -> bool:
    return not _is_opaque(function)


def may_open_images(function: types.FunctionType) -> bool:
    """Return whether it is the user's code, or looks like part of an installed dataset."""
    if not may_take_images(function):
        return False
    code = function.__code__
    return (
        not is_installed(code.co_filename)
        or module_of(function).startswith(_DATASET_MODULES)
        or function.__qualname__.startswith(ROUTES.get(module_of(function), ()))
        or "Dataset" in function.__qualname__
        or {"Image", "open"}.issubset(code.co_names)
        or not {"imread", "imdecode"}.isdisjoint(code.co_names)
    )
