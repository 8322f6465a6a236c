"""Whether a dataset's code only reads and computes, and so cannot change a file. Any process.

Reading such a dataset's files early is the same as running it sooner. The analysis of
`interpreter.py` follows the user's code, and here every call that leaves it must be a listed one.
"""

import ast
import io
import pathlib
import sys
import types
from typing import Any

import numpy as np
import torch

from stoker.compiler.analysis import interpreter
from stoker.compiler.analysis.aliases import Value
from stoker.compiler.analysis.calls import Calls, Keywords, Writes
from stoker.compiler.frontend import source
from stoker.introspect import generators

_MODULES = (
    *("torchvision.transforms", "torchvision.tv_tensors", "torchvision.datasets.folder"),
    *(
        "torchvision.datasets.vision",
        "timm.data",
        "torch.utils.data.dataset",
        "torch.nn.functional",
    ),
    *("PIL.ImageOps", "PIL.ImageEnhance", "PIL.ImageFilter", "stoker.data.share"),
    *("math", "random", "_random", "numpy.random", "posixpath", "ntpath", "genericpath"),
)
"""Every function and class in these is allowed."""
_PACKAGES = {"builtins", "io", "_io", "json", "pathlib", "numpy", "torch", "torchvision"}
_PACKAGES |= {"pandas", "PIL", "cv2"}
"""In these, and for methods of objects whose class is not known, only `_NAMES` are allowed."""
_SAVING = {"save", "savez", "savez_compressed", "savetxt", "tofile", "dump", "memmap", "from_file"}
_NAMES = {
    name
    for owner in (np, np.ndarray, np.random.Generator, torch, torch.Tensor, str, bytes, list, dict)
    for name in dir(owner)
    if not name.startswith("_")
} - {*_SAVING, *dir(pathlib.Path), *dir(io.FileIO)}
_NAMES |= {
    *("bool", "bytes", "dict", "enumerate", "hasattr", "isinstance", "len", "list", "map", "range"),
    *("reversed", "set", "slice", "sorted", "str", "tuple", "type", "zip", "__getitem__"),
    *("open", "read", "readline", "readlines", "seek", "close", "BytesIO", "loads"),
    *("Path", "joinpath", "with_name", "with_suffix", "exists", "read_bytes", "read_text"),
    *("convert", "crop", "rotate", "fromarray", "getbands", "getexif", "enhance", "to_numpy"),
    *("iloc", "loc", "iat", "at", "values", "__len__"),
    *("imread", "imdecode", "cvtColor", "read_image", "decode_image", "read_file"),
}


def _module_of(function: Any) -> str:
    if type(function) is types.FunctionType:
        return str(function.__globals__.get("__name__"))
    if getattr(sys.modules.get("cv2"), getattr(function, "__name__", ""), None) is function:
        return "cv2"  # its functions name no module
    owner = getattr(function, "__objclass__", None) or getattr(function, "__self__", None)
    return str(getattr(function, "__module__", None) or getattr(owner, "__module__", "builtins"))


class _ReadingCalls(Calls):
    _is_allowed = False
    """True while the next `by_name` is for a function of one of `_MODULES`."""

    def _library(
        self, function: Any, receiver: Any, name: str, given: list[Value], keywords: Keywords
    ) -> Value:
        owner = receiver if isinstance(receiver, torch.nn.Module) else function
        module = _module_of(owner)
        is_allowed = any(f"{module}.".startswith(f"{x}.") for x in _MODULES)
        if not is_allowed and module.partition(".")[0] not in _PACKAGES:
            raise Writes
        self._is_allowed = is_allowed
        return super()._library(function, receiver, name, given, keywords)

    def by_name(
        self,
        name: str,
        given: list[Value],
        keywords: Keywords,
        is_method: bool,
        function: Any = None,
    ) -> Value:
        is_allowed, self._is_allowed = self._is_allowed, False
        is_text = name == "replace" and len(given) > 2  # `Path.replace` takes one argument
        if not (is_allowed or is_text or name in _NAMES):
            raise Writes
        return super().by_name(name, given, keywords, is_method, function)

    def _note_writes(self, *_call: Any) -> None:
        """Accept what a listed call changes in memory, which is no file."""


def _may_open_to_write(call: ast.Call) -> bool:
    """A path's own `open` takes the mode first, and the function takes it second."""
    if getattr(call.func, "id", getattr(call.func, "attr", None)) != "open":
        return False
    is_method = isinstance(call.func, ast.Attribute) and ast.unparse(call.func) != "Image.open"
    modes = call.args[0 if is_method else 1 :]
    modes += [x.value for x in call.keywords if x.arg in ("mode", None)]
    return not all(isinstance(x, ast.Constant) and x.value in ("r", "rb", "rt") for x in modes)


def _run(
    calls: Calls, function: types.FunctionType, given: list[Value], keywords: Keywords
) -> Value:
    nodes = (x for definition in source.definitions(function) for x in ast.walk(definition))
    if any(isinstance(x, ast.Call) and _may_open_to_write(x) for x in nodes):
        raise Writes
    return interpreter._run(calls, function, given, keywords)


def only_reads(dataset: Any) -> bool:
    """Return whether `__getitem__` is proved to have no effect outside its own result."""
    try:
        seeded = generators.find_used({"dataset": dataset}).values()
        _ReadingCalls(_run, lazy := set[str](), seeded).read(dataset)
    except Exception:  # besides `Writes`, such as the recursion limit
        return False
    return not lazy
