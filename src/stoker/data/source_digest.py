"""A digest of a source's code and parameters, which is the same in every process. Any process.

The user's own functions and classes are identified by their bytecode and everything that it names.
Those of a library are identified by their names and the library's file. Other objects are
identified by what they would pickle.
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
from stoker.introspect.libraries import is_installed

_ATOMS = {type(None), type(...), bool, int, float, complex, str, bytes, range}
_WITHOUT_DATA = type(threading.Lock()), type(threading.RLock()), logging.Logger
_BOOKKEEPING = {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "_abc_impl"}
_BOOKKEEPING |= {"__annotations__", "__orig_bases__", "__parameters__", "__firstlineno__"}
_BOOKKEEPING |= {"__dataclass_fields__", "__dataclass_params__", "__static_attributes__"}
_BOOKKEEPING |= {"__annotate_func__", "__annotations_cache__"}
_BY_NAME = types.BuiltinFunctionType, types.MemberDescriptorType, types.GetSetDescriptorType
_ATTRIBUTE_LOADS = "LOAD_ATTR", "LOAD_METHOD"
_FILLERS = "EXTENDED_ARG", "PUSH_NULL"
_CHUNK = 4096


class Opaque(Exception):
    """The source holds something whose contents cannot be seen. The message names it."""


@functools.cache
def _library(name: str) -> str | None:
    """Return what identifies an installed module, and None for one of the user's own."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(name), "__file__", None)
    top = getattr(sys.modules.get(package), "__file__", None)
    is_built_in = top is None and package in sys.stdlib_module_names
    if package in ("__main__", "__mp_main__"):
        return None
    if not (package == "stoker" or is_built_in or is_installed(file or top or "")):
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


def _own_files(package: str) -> list[Path]:
    """Return the source files of a top-level module or package, unless it is installed."""
    with contextlib.suppress(ImportError, ValueError):
        spec = importlib.util.find_spec(package)
        if spec and spec.has_location and spec.origin and not is_installed(spec.origin):
            folders = spec.submodule_search_locations or ()
            files = [x for folder in folders for x in sorted(Path(folder).rglob("*.py"))]
            return files or [Path(spec.origin)]
    return []


def _environment_read_by(steps: list[dis.Instruction]) -> object:
    """Return the environment variable that the code reads by a literal name, or else all."""
    literals = [x.argval for x in itertools.takewhile(lambda x: x.opname == "LOAD_CONST", steps)]
    use = steps[len(literals)].opname
    is_whole_key = "CALL" in use or (len(literals) == 1 and use.startswith("BINARY"))
    if literals and type(literals[0]) is str and is_whole_key:
        return os.environ.get(literals[0])
    return tuple(sorted(os.environ.items()))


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
        elif kind is frozenset or kind is set:  # a set's order differs between processes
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
            self._add_module(value)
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
        for code in codes:
            steps = [x for x in dis.get_instructions(code) if x.opname not in _FILLERS]
            for at, step in enumerate(steps):
                if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval != "__name__":
                    self._add_global(space, step.argval, steps[at + 1 :])
                elif step.opname == "IMPORT_NAME":
                    self._add_import(step.argval, steps[at - 2].argval, space)

    def _add_global(self, space: dict[str, Any], name: str, after: list[dis.Instruction]) -> None:
        """Add a global, or the attribute of a module that the next instructions take from it."""
        if name in ("globals", "eval", "exec") and name not in space:
            raise Opaque(f"a function that uses {name}")
        value = space.get(name)
        while isinstance(value, types.ModuleType) and after[0].opname in _ATTRIBUTE_LOADS:
            if value not in (os, sys) and _library(value.__name__) is not None:
                break
            value, after = vars(value).get(after[0].argval, value), after[1:]
        if value is os.environ or value is os.getenv:
            value = _environment_read_by(after[1:] if after[0].argval == "get" else after)
        is_stream = any(value is x for x in (sys.stdout, sys.stderr))
        self.add(None if is_stream else value)

    def _add_import(self, name: str, level: int, space: dict[str, Any]) -> None:
        """Add a user's module that a function imports, and that may not be loaded yet."""
        try:
            name = importlib.util.resolve_name("." * level + name, space.get("__package__"))
        except ImportError:
            return
        self.add(tuple(map(Path.read_bytes, _own_files(name.partition(".")[0]))))
        if name in sys.modules and _library(name) is None:
            self.add(sys.modules[name])

    def _add_module(self, module: types.ModuleType) -> None:
        if (library := _library(module.__name__)) is not None:
            self._write(library)
        else:
            self.add(tuple(x for x in list(vars(module).items()) if not x[0].startswith("__")))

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
        if _library(str(kind.__module__)) is None:  # a `__getstate__` may leave out an open file
            self.add(walk.own_attributes(value))


def _parts_of(value: Any) -> tuple[Any, ...] | None:
    """Return the parts of an object whose pickle would not reveal them, or else None."""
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
    """Return a 128-bit digest of the code and parameters, or raise `Opaque` if that is unknown."""
    digest = _Digest({})
    try:
        digest.add((sys.version, os.getcwd(), source))
    except RecursionError:
        raise Opaque("objects that are nested too deeply") from None
    except (OSError, RuntimeError, ValueError, TypeError) as error:
        raise Opaque(f"something unreadable ({error})") from error
    return digest.hash.intdigest()
