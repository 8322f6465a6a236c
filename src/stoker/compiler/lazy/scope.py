"""Which functions are worth rewriting. Leaving one out loses only time. Any process."""

import builtins
import types
from typing import Any

from stoker.introspect.libraries import is_followed, module_of, package_of

_READERS = "torchvision.datasets.", "timm.data.dataset", "torch.utils.data.dataset"
_BUILTINS_WITH_RULES = {"isinstance", "type", "hasattr", "len", "open"}


def _is_closed(code: Any) -> bool:
    return not is_followed(module_of(code)) or package_of(code) == "stoker"


def closed_names(code: types.CodeType, space: dict[str, Any]) -> set[str]:
    """The globals that lead to no rule, and to nothing worth following."""
    modules = {x: space[x] for x in code.co_names if type(space.get(x)) is types.ModuleType}
    opaque = (x for x, one in modules.items() if package_of(one) != "PIL" and _is_closed(one))
    closed = set(opaque)
    built_in = {x for x in code.co_names if x not in space and hasattr(builtins, x)}
    return closed | (built_in - _BUILTINS_WITH_RULES)


def may_take_images(function: types.FunctionType) -> bool:
    return not _is_closed(function)


def may_open_images(function: types.FunctionType) -> bool:
    """The user's own code, and of installed packages what looks like part of a dataset."""
    if not may_take_images(function):
        return False
    code = function.__code__
    return (
        "-packages" not in code.co_filename
        or module_of(function).startswith(_READERS)
        or "Dataset" in function.__qualname__
        or {"Image", "open"}.issubset(code.co_names)
    )
