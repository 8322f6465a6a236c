"""Whether a dataset's samples wait for a network, and may be read at the same time. Any process.

The proof allows only what it knows: code that assigns to nothing but its own variables, reads plain
data, and uses the functions and attributes listed here. None of those draws a random number,
changes its arguments or keeps anything, so a sample is the same on any thread and in any order.
"""

import ast
import builtins
import functools
import itertools
import sys
import types
from collections import ChainMap
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, Subset

from stoker import torch_internals
from stoker.compiler.batch.run import Lookup
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend import source
from stoker.compiler.frontend.calls import MISSING
from stoker.introspect import walk
from stoker.introspect.libraries import is_unpatched, package_of

_WAITS = {"time": "sleep", "urllib.request": "urlopen", "requests": "get"}
_FUNCTIONS = {
    "builtins": "abs bool bytearray bytes dict divmod enumerate float int isinstance len list max "
    "min range round slice sorted str sum tuple zip",
    "base64": "b64decode",
    "gzip": "decompress",
    "json": "load loads",
    "os.path": "join",
    "struct": "unpack",
    "urllib.parse": "quote urlencode urljoin",
    "urllib.request": "Request",
    "zlib": "decompress",
    "numpy": "arange array asarray frombuffer full ones zeros",
    "torch": "arange as_tensor frombuffer from_numpy full ones tensor zeros",
}
_ATTRIBUTES = {
    *("read", "readlines", "content", "text", "json", "headers", "ok", "raise_for_status"),
    *("status", "status_code", "code", "get", "items", "keys", "values"),
    *("decode", "encode", "format", "join", "lower", "replace", "split", "splitlines", "strip"),
    *("endswith", "lstrip", "rsplit", "rstrip", "startswith", "upper", "zfill"),
    *("astype", "clone", "copy", "dtype", "float", "item", "long", "shape", "size", "tolist"),
    *("flatten", "permute", "reshape", "squeeze", "transpose", "unsqueeze", "view"),
}
_TAKE_A_BODY = {"urllib.request": "urlopen Request"}
"""As their second argument. Such a request may not be repeated."""
_REFUSED_KEYWORDS = None, "data", "method", "hooks", "out", "device", "requires_grad"
_SYNTAX = (
    *(ast.Assign, ast.Assert, ast.Break, ast.Continue, ast.Expr, ast.For, ast.If, ast.Pass),
    *(ast.Raise, ast.Return, ast.Try, ast.ExceptHandler, ast.While, ast.With, ast.withitem),
    *(ast.BinOp, ast.BoolOp, ast.Call, ast.Compare, ast.Constant, ast.IfExp, ast.UnaryOp),
    *(ast.Dict, ast.List, ast.Tuple, ast.Slice, ast.Starred, ast.JoinedStr, ast.FormattedValue),
    *(ast.DictComp, ast.ListComp, ast.GeneratorExp, ast.comprehension, ast.NamedExpr),
    *(ast.Name, ast.Subscript, ast.boolop, ast.cmpop, ast.operator, ast.unaryop, ast.expr_context),
)
_VALUES = {type(None), bool, int, float, str, bytes, range, torch.dtype}
_CONTAINERS = {list, tuple, dict}
_ERRORS = "builtins", "json", "requests", "urllib"
_lookup = Lookup()


class _Unproved(Exception):
    pass


def _require(condition: object) -> None:
    if not condition:
        raise _Unproved


def _among(value: Any, table: dict[str, str]) -> bool:
    """A function that the user has put in the place of one of those is not among them."""
    places = ((sys.modules.get(x), name) for x, names in table.items() for name in names.split())
    is_listed = any(_lookup.field(module, name) is value for module, name in places)
    return is_listed and (is_unpatched(value) or package_of(value) == "requests")


def is_wait(value: Any) -> bool:
    return callable(value) and _among(value, _WAITS)


def _has_stock_clients() -> bool:
    """False after `install_opener` or `requests_cache`, whose cookies and caches link requests."""
    if (requests := sys.modules.get("requests")) is not None:
        session = requests.sessions.Session
        parts = session, session.request, session.send, requests.adapters.HTTPAdapter.send
        if any(package_of(part) != "requests" for part in parts):
            return False
    request = sys.modules.get("urllib.request")
    if request is None or request._opener is None:
        return True
    kinds = set(map(type, request._opener.handlers))
    keeping = (
        request.HTTPCookieProcessor,
        request.AbstractDigestAuthHandler,
        request.CacheFTPHandler,
    )
    return all(package_of(x) == "urllib" and not issubclass(x, keeping) for x in kinds)


def _is_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return torch_internals.is_plain(value) and not value.requires_grad and not vars(value)
    is_numpys = type(value) is np.ndarray or issubclass(type(value), np.generic)
    return is_numpys and package_of(value) == "numpy" and not value.dtype.hasobject


def _contents(container: Any, most: int | None) -> Iterator[Any]:
    parts = (container, container.values()) if type(container) is dict else (container,)
    return itertools.chain.from_iterable(itertools.islice(part, most) for part in parts)


@functools.lru_cache(64)
def _definition(code: types.CodeType) -> source.Definition:
    return source.exact_definition(code)


class _Proof:
    def __init__(self, most_items: int | None) -> None:
        self._most_items = most_items
        self._seen: set[tuple[int, int]] = set()
        self.waits = False

    def dataset(self, dataset: Any) -> None:
        kind = type(dataset)
        if kind is Subset or kind is ConcatDataset:
            _require(torch_internals.is_unpatched(kind))
            self._data(dataset.indices if kind is Subset else dataset.cumulative_sizes)
            for part in [dataset.dataset] if kind is Subset else dataset.datasets:
                self.dataset(part)
        else:
            _require(_lookup.member(kind, "__getattribute__") is object.__getattribute__)
            self._function(_lookup.member(kind, "__getitem__"), dataset)

    def field(self, owner: Any, name: str) -> None:
        member, own = _lookup.member(type(owner), name), _lookup.field(owner, name)
        if type(member) is property:
            self._function(member.fget, owner)
        elif type(member) is types.FunctionType and own is MISSING:
            self._function(member, owner)
        else:
            for found in [x for x in (member, own) if x is not MISSING] or [MISSING]:
                self.value(found.__func__ if type(found) is staticmethod else found)

    def value(self, value: Any) -> None:
        if is_wait(value):
            self.waits = True
        elif not callable(value):
            self._data(value)
        elif type(value) is type and issubclass(value, (Exception, np.number, np.bool_)):
            _require(package_of(value) in (*_ERRORS, "numpy"))
        elif not _among(value, _FUNCTIONS):
            self._function(value, None)

    def _data(self, value: Any) -> None:
        if type(value) not in _CONTAINERS:
            _require(type(value) in _VALUES or _is_array(value))
        elif not _VALUES.issuperset(map(type, _contents(value, self._most_items))):
            for item in _contents(value, self._most_items):
                self._data(item)

    def _function(self, function: Any, owner: Any) -> None:
        _require(type(function) is types.FunctionType)
        if (key := (id(function), id(owner))) not in self._seen:
            self._seen.add(key)
            self._data([function.__defaults__, function.__kwdefaults__])
            _Body(self, function, owner).check()


class _Body:
    """One function's. A method's object is used only to look up attributes."""

    def __init__(self, proof: _Proof, function: types.FunctionType, owner: Any) -> None:
        self._proof, self._owner, code = proof, owner, function.__code__
        self._node = _definition(code)
        _require(owner is None or code.co_argcount)
        self._self = None if owner is None else code.co_varnames[0]
        spaces = ChainMap(function.__globals__, vars(builtins))
        self._outer = {name: spaces[name] for name in source.names_in(code) if name in spaces}
        self._outer |= {step.key: value for step, value in walk.captured(function)}

    def check(self) -> None:
        _require(not isinstance(self._node, ast.AsyncFunctionDef))
        body = self._node.body
        for part in body if isinstance(body, list) else [body]:
            self._visit(part)

    def _named(self, node: ast.AST) -> Any:
        """What a global's name, or a path through modules, leads to."""
        if isinstance(node, ast.Name):
            return self._outer.get(node.id, MISSING)
        if (
            isinstance(node, ast.Attribute)
            and type(base := self._named(node.value)) is types.ModuleType
        ):
            _require(node.attr in vars(base))
            return vars(base)[node.attr]
        return MISSING

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Name(name) | ast.Attribute(_, name) if name.startswith("__"):
                raise _Unproved  # in a class, it stands for another name
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                raise _Unproved
            case ast.MatMult():
                raise _Unproved  # it depends on the thread's autocast
            case ast.Attribute(ast.Name(base), name) if base == self._self:
                self._proof.field(self._owner, name)
                return
            case ast.Name(name) if name == self._self:
                raise _Unproved
            case ast.Name() | ast.Attribute() if (value := self._named(node)) is not MISSING:
                self._proof.value(value)
                return
            case ast.Attribute(_, name):
                _require(name in _ATTRIBUTES)
            case ast.Call(function, [_, _, *_] | [ast.Starred()]):
                _require(not _among(self._named(function), _TAKE_A_BODY))
            case ast.keyword(name):
                _require(name not in _REFUSED_KEYWORDS)
            case _:
                _require(isinstance(node, _SYNTAX))
        for child in ast.iter_child_nodes(node):
            self._visit(child)


def suits_threads(dataset: Any, *, glance: bool = False) -> bool:
    """With `glance` it is a guess, which looks at only the first items of each container."""
    proof = _Proof(walk.SHORT if glance else None)
    try:
        proof.dataset(dataset)
        return proof.waits and _has_stock_clients() and not torch_internals.has_modes()
    except (_Unproved, Unsupported, AttributeError, RecursionError):
        return False
