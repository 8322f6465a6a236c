"""Which functions are worth rewriting. Leaving one out loses only time. Any process."""

import builtins
import sys
import types
from typing import Any

_CLOSED = {"numpy", "torch", "pandas", "PIL", "stoker"} | sys.stdlib_module_names
_OPEN = "PIL.ImageOps", "torch.utils.data.dataset"
_READERS = "torchvision.datasets.", "timm.data.dataset", "torch.utils.data.dataset"
_BUILTINS_WITH_RULES = {"isinstance", "type", "hasattr", "len", "open"}


def closed_names(code: types.CodeType, space: dict[str, Any]) -> set[str]:
    """The globals that lead to no rule, and to nothing worth following."""
    modules = {x: space[x] for x in code.co_names if type(space.get(x)) is types.ModuleType}
    closed = {
        x for x, one in modules.items() if one.__name__.partition(".")[0] in _CLOSED - {"PIL"}
    }
    built_in = {x for x in code.co_names if x not in space and hasattr(builtins, x)}
    return closed | (built_in - _BUILTINS_WITH_RULES)


def _module_of(function: types.FunctionType) -> str:
    return str(function.__globals__.get("__name__"))


def may_take_images(function: types.FunctionType) -> bool:
    module = _module_of(function)
    return module in _OPEN or module.partition(".")[0] not in _CLOSED


def may_open_images(function: types.FunctionType) -> bool:
    """The user's own code, and of installed packages what looks like part of a dataset."""
    if not may_take_images(function):
        return False
    code = function.__code__
    return (
        "-packages" not in code.co_filename
        or _module_of(function).startswith(_READERS)
        or "Dataset" in function.__qualname__
        or {"Image", "open"}.issubset(code.co_names)
    )
