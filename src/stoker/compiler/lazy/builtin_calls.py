"""Lowerings of Python's built-in functions, and of a call of a torch module. Any process."""

import abc
from typing import Any

import torch

from stoker import torch_internals
from stoker.compiler.lazy.run import LazyRun
from stoker.compiler.lazy.values import Prepared, given, is_pending
from stoker.compiler.registry import OPS

_PLAIN_CHECKS = type.__instancecheck__, abc.ABCMeta.__instancecheck__


def _goes_by_class(kinds: Any) -> bool:
    if type(kinds) is tuple:
        return all(map(_goes_by_class, kinds))
    return isinstance(kinds, type) and type(kinds).__instancecheck__ in _PLAIN_CHECKS


def isinstance_(_run: LazyRun, _function: Any, value: Any, kinds: Any, /) -> Prepared | None:
    is_known = is_pending(value) and (type(kinds) is type or _goes_by_class(kinds))
    return given(issubclass(value.kind, kinds)) if is_known else None


def type_(_run: LazyRun, _function: Any, value: Any, /) -> Prepared | None:
    return given(value.kind) if is_pending(value) else None


def hasattr_(_run: LazyRun, _function: Any, value: Any, name: Any, /) -> Prepared | None:
    if is_pending(value) and type(name) is str:
        is_there = name in value.fields or id(getattr(value.kind, name, None)) in OPS
        return given(True) if is_there else None
    return None


def len_(_run: LazyRun, _function: Any, value: Any, /) -> Prepared | None:
    length = value.length() if is_pending(value) else None
    return None if length is None else given(length)


def call_module(
    run: LazyRun, _function: Any, module: Any, /, *arguments: Any, **keywords: Any
) -> Prepared | None:
    is_plain = isinstance(module, torch.nn.Module) and torch_internals.only_forwards(module)
    return run.call(run.site, module.forward, *arguments, **keywords) if is_plain else None
