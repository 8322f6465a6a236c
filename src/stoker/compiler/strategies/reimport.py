"""Whether a spawned worker would see a value as the trainer does. Runs in the trainer.

Such a worker imports the user's modules afresh, and unpickles the dataset. So it misses what the
program has assigned to globals and classes since, and it runs their pickling hooks.
"""

import ast
import contextlib
import functools
import linecache
import sys
import types
from typing import Any

from stoker.compiler.frontend.calls import MISSING, class_member
from stoker.introspect.libraries import is_library, module_of

_HOOKS = "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__"
_CODE = types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type, property
_CODE += staticmethod, classmethod, types.MemberDescriptorType, types.WrapperDescriptorType  # type: ignore[assignment]


def pickles_plainly(value: Any) -> bool:
    """Whether none of the user's code takes part in pickling the object."""
    hooks = (class_member(type(value), name) for name in _HOOKS)
    return all(type(hook) is not types.FunctionType or is_library(hook) for hook in hooks)


def is_as_imported(owner: Any, name: str, value: Any) -> bool:
    """Whether a new import gives that name the same value in the module or class of `owner`.

    That is so for a definition, and for a literal that the module's source assigns only once.
    """
    file = getattr(sys.modules.get(module_of(owner)), "__file__", None)
    if value is MISSING or file is None or is_library(owner):  # a notebook's code goes by value
        return True
    with contextlib.suppress(SyntaxError, ValueError):
        nodes = _nodes("".join(linecache.getlines(file)))
        stores = [x for x in nodes if _stores(x, name)]
        if isinstance(value, _CODE) or (callable(value) and is_library(value) and not stores):
            return not stores
        for node in nodes:
            if isinstance(node, ast.Assign) and node.targets == stores:
                return repr(ast.literal_eval(node.value)) == repr(value)
    return False


@functools.lru_cache(16)
def _nodes(text: str) -> list[ast.AST]:
    return [
        x for x in ast.walk(ast.parse(text)) if isinstance(x, (ast.Assign, ast.Name, ast.Attribute))
    ]


def _stores(node: ast.AST, name: str) -> bool:
    match node:
        case ast.Name(found, ast.Store()) | ast.Attribute(_, found, ast.Store()):
            return found == name
    return False
