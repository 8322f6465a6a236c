"""A digest of a source's code and parameters, which is the same in every process. Any process.

The user's own functions and classes count by their bytecode and by all that it names. A library's
count by their names and the library's file. Other objects count by what they would pickle.
"""

import contextlib
import copyreg
import dis
import functools
import importlib.util
import io
import itertools
import logging
import os
import sys
import sysconfig
import threading
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from stoker import torch_internals
from stoker.introspect import walk

_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_WITHOUT_DATA = type(threading.Lock()), type(threading.RLock()), logging.Logger
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__annotations__", "__orig_bases__", "__parameters__", "__firstlineno__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__static_attributes__"}
_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__"}
_BY_NAME = types.BuiltinFunctionType, types.MemberDescriptorType, types.GetSetDescriptorType
_CHUNK = 4096


class Opaque(Exception):
    """The source holds something whose contents cannot be seen. The message names it."""


def _is_installed(file: str) -> bool:
    return "-packages" in file or file.startswith(sysconfig.get_path("stdlib"))


@functools.cache
def _library(name: str) -> str | None:
    """Return what identifies an installed module, and None for one of the user's own."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None)
    top = getattr(sys.modules.get(package), "__file__", None)
    is_built_in = top is None and package in sys.stdlib_module_names
    if package in ("__main__", "__mp_main__"):
        return None
    if not (package == "stoker" or is_built_in or _is_installed(file or top or "")):
        return None
    with contextlib.suppress(OSError, TypeError):
        status = os.stat(file)  # type: ignore[arg-type]
        return f"{name} {file} {status.st_size} {status.st_mtime_ns}"
    return name


def _codes(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from _codes(constant)


def _imported_files(code: types.CodeType) -> Iterator[bytes]:
    """Yield the text of the user's modules that a function imports, which may not be loaded yet."""
    for instruction in dis.get_instructions(code):
        if instruction.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError, ValueError, OSError):
                spec = importlib.util.find_spec(instruction.argval.partition(".")[0])
                if spec and spec.has_location and spec.origin and not _is_installed(spec.origin):
                    folders = spec.submodule_search_locations or ()
                    files = [x for folder in folders for x in sorted(Path(folder).rglob("*.py"))]
                    yield from map(Path.read_bytes, files or [Path(spec.origin)])


def _is_flat(items: Any) -> bool:
    """Return whether the items are atoms, or tuples and lists of atoms, whose `repr` is exact."""
    kinds = set(map(type, items))
    if kinds <= {tuple, list}:
        kinds = set(map(type, itertools.chain.from_iterable(items)))
    return kinds <= _ATOMS


class _Digest:
    def __init__(self, seen: dict[int, tuple[int, Any]]) -> None:
        self.hash, self._seen = xxhash.xxh3_128(), seen

    def _write(self, text: str) -> None:
        self.hash.update(f"{len(text)}:{text}".encode(errors="surrogatepass"))

    def add(self, value: Any) -> None:
        kind = type(value)
        if kind in _ATOMS:
            self._write(repr(value))
        elif kind is tuple:
            self._add_items("tuple", value)
        elif kind is frozenset or kind is set:  # whose order differs between processes
            self._write(f"set {sorted(map(self._digest_apart, value))}")
        elif id(value) in self._seen:
            self._write(f"object {self._seen[id(value)][0]}")
        elif isinstance(value, (np.generic, np.dtype, torch.dtype, torch.device, os.PathLike)):
            self._add_reduced(value)
        else:
            self._seen[id(value)] = len(self._seen), value
            self._add_object(value)

    def _digest_apart(self, value: Any) -> str:
        if type(value) in _ATOMS:
            return repr(value)
        (apart := _Digest(dict(self._seen))).add(value)
        return apart.hash.hexdigest()

    def _add_items(self, label: str, items: Any) -> None:
        self._write(f"{label} {len(items)}")
        for start in range(0, len(items), _CHUNK):
            if _is_flat(chunk := items[start : start + _CHUNK]):
                self._write(repr(chunk))
            else:
                for item in chunk:
                    self.add(item)

    def _add_object(self, value: Any) -> None:
        kind = type(value)
        if kind is list:
            self._add_items("list", value)
        elif kind is dict or kind is types.MappingProxyType:
            self._add_items("dict", list(value.items()))
        elif kind is types.FunctionType:
            self._add_function(value)
        elif kind is types.CodeType:
            names = value.co_names, value.co_varnames, value.co_freevars
            handlers = getattr(value, "co_exceptiontable", b"")
            self.add((value.co_code, value.co_consts, names, handlers))
        elif isinstance(value, type):
            self._add_class(value)
        elif isinstance(value, types.ModuleType):
            self._add_module(value, None)
        elif kind is np.ndarray or kind is np.memmap:
            self._add_array(value)
        elif isinstance(value, torch.Tensor) and torch_internals.is_dense(value):
            flat = value.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
            flat = flat.clone(memory_format=torch.contiguous_format).reshape(-1)
            self.add((kind, str(value.dtype), (*value.shape,), vars(value)))
            self.hash.update(flat.view(torch.uint8).numpy().data)
        elif (parts := _parts_of(value)) is not None:
            self.add((kind, parts))
        else:
            self._add_reduced(value)

    def _add_function(self, function: types.FunctionType) -> None:
        captured = tuple(value for _, value in walk.captured(function))
        self.add((function.__defaults__, function.__kwdefaults__, captured))
        space, codes = function.__globals__, list(_codes(function.__code__))
        if (library := _library(str(space.get("__name__")))) is not None:
            self._write(f"{library} {function.__code__.co_name} {function.__code__.co_firstlineno}")
            return
        self.add((function.__code__, tuple(vars(function).items())))
        names = list(dict.fromkeys(name for code in codes for name in code.co_names))
        steps = [step for code in codes for step in dis.get_instructions(code)]
        used = {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
        if not used.isdisjoint(("globals", "eval", "exec")):
            raise Opaque(f"the function {function.__qualname__}, with its use of eval or globals")
        self._add_named(space, [x for x in names if x in used and x != "__name__"], names)
        self.add(tuple(data for code in codes for data in _imported_files(code)))
        if "environ" in names or "getenv" in names:
            texts = [x for code in codes for x in code.co_consts if type(x) is str]
            self.add(tuple(os.environ.get(text) for text in texts if text.isidentifier()))

    def _add_named(self, space: dict[str, Any], wanted: list[str], names: list[str]) -> None:
        """Add those variables. Of a module among them, add the attributes that are in `names`."""
        for name in wanted:
            if name in space:
                self._write(name)
                if isinstance(value := space[name], types.ModuleType):
                    self._add_module(value, None if {"getattr", "vars"} & {*names} else names)
                else:
                    self.add(value)

    def _add_module(self, module: types.ModuleType, names: list[str] | None) -> None:
        if (library := _library(module.__name__)) is not None:
            self._write(library)
            return
        wanted = [x for x in vars(module) if not x.startswith("__")] if names is None else names
        inner = [x for x in wanted if isinstance(vars(module).get(x), types.ModuleType)]
        self._add_named(vars(module), [x for x in wanted if x not in inner], [])
        for name in inner:
            if names is None:
                self.add(vars(module)[name])
            else:
                self._add_module(vars(module)[name], [x for x in names if x != name])

    def _add_class(self, kind: type) -> None:
        self._write(kind.__qualname__)
        if (library := _library(str(kind.__module__))) is not None:
            self._write(library)
        else:
            members = sorted(x for x in vars(kind) if x not in _BOOKKEEPING)
            self.add((kind.__bases__, tuple((x, vars(kind)[x]) for x in members)))

    def _add_array(self, array: np.ndarray[Any, Any]) -> None:
        self._write(f"array {array.dtype!r} {array.shape}")
        whole = array
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if isinstance(whole, np.memmap) and whole.filename and whole.mode != "c":
            offset = whole.offset + array.ctypes.data - whole.ctypes.data
            self.add((os.fspath(whole.filename), offset, array.strides))
        elif array.dtype.hasobject:
            self.add(array.tolist())
        elif array.nbytes:
            self.hash.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def _add_reduced(self, value: Any) -> None:
        kind = type(value)
        try:
            reduce = copyreg.dispatch_table.get(kind)
            reduced = reduce(value) if reduce else value.__reduce_ex__(4)
        except Exception as error:
            raise Opaque(f"a {kind.__module__}.{kind.__qualname__}") from error
        if isinstance(reduced, str):
            self.add((kind, reduced, getattr(value, "__wrapped__", None)))
        else:
            self.add((kind, *(tuple(x) if isinstance(x, Iterator) else x for x in reduced)))


def _parts_of(value: Any) -> tuple[Any, ...] | None:
    """Return what an object consists of, if its pickle would not tell."""
    kind = type(value)
    if kind is types.MethodType:
        return value.__func__, value.__self__
    if kind is staticmethod or kind is classmethod:
        return (value.__func__,)
    if kind is property:
        return value.fget, value.fset
    if kind is functools.cached_property:
        return (value.func,)
    if kind in _BY_NAME:
        return value.__qualname__, getattr(value, "__self__", None)
    if isinstance(value, _WITHOUT_DATA):
        return ()
    if isinstance(value, io.IOBase) and isinstance(name := getattr(value, "name", None), str):
        return os.path.abspath(name), str(getattr(value, "mode", ""))
    if (named := getattr(kind, "_stoker_parts", None)) is not None and (names := named(value)):
        return tuple(getattr(value, x) for x in names)
    return None


def digest_of(source: object) -> int:
    """Return 128 bits that differ if code or parameters do. Raise `Opaque` if that is unknown."""
    digest = _Digest({})
    try:
        digest.add((sys.version, source))
    except RecursionError:
        raise Opaque("objects that are nested too deeply") from None
    except (RuntimeError, ValueError, TypeError) as error:
        raise Opaque(f"something unreadable ({error})") from error
    return digest.hash.intdigest()
