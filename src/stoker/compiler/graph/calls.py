"""The primitive that runs a library's own function, and the check that a call gave no warning.

Any process.
"""

import contextlib
import enum
import locale
import sys
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from stoker.compiler.graph.nodes import Node, Primitive
from stoker.compiler.registry import Op

_ATOMS = {int, float, bool, str, bytes, type(None), torch.dtype, torch.device}
_PLAIN_TYPES = {int, float, bool, complex, str, *np.sctypeDict.values()}
_STORED_NAMES = {"numpy.load": "np.load"}
"""The names under which the first release stored records in `cache_dir`, where they differ."""
_warnings: Any = warnings


@dataclass(frozen=True)
class Call(Primitive):
    """A function of the registry, applied to the node's input or file and to constant arguments."""

    name: str
    version: str
    arguments: str
    settings: str
    """Anything else that the result, an error or a warning may depend on."""
    function: Any = field(compare=False)
    """Computes the result from the input's value, or from the file's contents.

    It is None for a reader that has to be given the file's name.
    """

    def apply(self, node: Node, *inputs: Any) -> Any:
        if node.source is not None and not inputs:
            return self.function(node.source.contents())
        return self.function(*inputs)


def typed_text(value: Any) -> str:
    """Describe a constant with its type. Raise `ValueError` for a value with other state."""
    kind = type(value)
    if kind in _ATOMS or (kind is type and value in _PLAIN_TYPES):
        return repr(value)  # which tells 1 from 1.0, and 0.0 from -0.0
    if kind is list or kind is tuple:
        return f"{kind.__name__}({', '.join(map(typed_text, value))})"
    if kind is dict:
        return f"dict{typed_text([*value.items()])}"
    if issubclass(kind, enum.Enum):
        return f"{kind.__module__}.{kind.__qualname__}({typed_text(value.value)})"
    if issubclass(kind, np.dtype) and value.kind in "biufc" and value.metadata is None:
        return f"dtype({value.str})"
    if kind in _PLAIN_TYPES and issubclass(kind, np.number):
        return f"{kind.__name__}({value.tobytes().hex()})"
    raise ValueError("it is not a constant")


def call_of(
    op: Op, arguments: Any, keywords: dict[str, Any], settings: str, function: Callable[..., Any]
) -> Call | None:
    """Return the primitive for a call, or None if an argument or the version cannot be keyed."""
    package = op.name.partition(".")[0]
    if package in sys.stdlib_module_names:
        version: Any = sys.version
    elif (version := getattr(sys.modules.get(package), "__version__", None)) is None:
        return None
    try:
        texts = [
            *map(typed_text, arguments),
            *(f"{x}={typed_text(y)}" for x, y in keywords.items()),
        ]
    except (ValueError, RecursionError):
        return None
    name = _STORED_NAMES.get(op.name, op.name)
    return Call(name, str(version), ", ".join(texts), settings, function)


def common_settings() -> str:
    """Describe the settings that any function of arrays, tensors or text may read."""
    return f"{np.geterr()} {torch.get_default_dtype()} {locale.getpreferredencoding(False)}"


class WarningWatch:
    """Tells whether calls are quiet, since a result that is reused would repeat no warning.

    It watches through a filter that matches nothing, so that every warning takes its usual course.
    """

    def __init__(self) -> None:
        self._has_warned: dict[Op, bool] = {}

    def call(self, op: Op, function: Callable[[], Any]) -> tuple[Any, bool]:
        """Return the function's result, and whether no call of the op has warned so far."""
        if not self._has_warned:
            # Python shows the filters no repeat of a warning that it has printed. So it is made to
            # forget those, and after an op's first warning, its silence no longer counts.
            _warnings._filters_mutated()
        seen: list[str] = []
        entry = "ignore", types.SimpleNamespace(match=seen.append), Warning, None, 0
        filters = getattr(warnings, "_get_filters", lambda: _warnings.filters)()
        filters.insert(0, entry)
        try:
            result = function()
        finally:
            with contextlib.suppress(ValueError):  # the filters have been reset meanwhile
                filters.remove(entry)
            self._has_warned[op] = self._has_warned.get(op) or bool(seen)
        reports_otherwise = not {"call", "log", "print"}.isdisjoint(np.geterr().values())
        return result, not (self._has_warned[op] or reports_otherwise)
