"""Which files a sample will open, worked out without running the user's code. Any process.

It evaluates the source itself, as far as that only looks things up and joins text. Everything else
is unknown, and is passed over. The answer is a guess, which is only ever read ahead.
"""

import ast
import bisect
import operator
import os
import pathlib
import types
from typing import Any

from stoker.compiler.batch.run import Lookup
from stoker.compiler.frontend.calls import MISSING
from stoker.compiler.frontend.source import Definition, definitions
from stoker.compiler.lazy import scope
from stoker.introspect.libraries import package_of

READERS = {"open", "imread", "read_image", "read_file", "decode_image", "load"}
_PATHS = {str, pathlib.PosixPath, pathlib.WindowsPath}
_TEXT = {*_PATHS, bytes, int, float, bool, slice, type(None)}
_CONTAINERS = {list, tuple, dict, range}
_PURE = {str, int, len, abs, min, max, divmod, pathlib.Path, os.fspath, bisect.bisect_right}
_PURE |= {getattr(os.path, x) for x in ("join", "basename", "dirname", "splitext", "abspath")}
_METHODS = {"format", "replace", "strip", "rstrip", "lstrip", "split", "rsplit", "zfill", "lower"}
_METHODS |= {"upper", "join", "decode"}
_PATH_METHODS = {"joinpath", "with_suffix", "with_name", "as_posix"}
_OPERATORS: dict[type, Any] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Div: operator.truediv,
}
_OPERATORS |= {ast.Mod: operator.mod, ast.FloorDiv: operator.floordiv, ast.Lt: operator.lt}
_OPERATORS |= {ast.Gt: operator.gt, ast.Eq: operator.eq, ast.GtE: operator.ge}
_MOST_DEPTH, _MOST_CALLS = 12, 64
UNKNOWN: Any = MISSING
_lookup = Lookup()


def is_path(value: Any) -> bool:
    return type(value) in _PATHS


def _is_table(value: Any) -> bool:
    """Whether looking into it runs a library's code at most."""
    kind = type(value)
    is_shared = kind.__module__ in ("stoker.data.share", "stoker.data.frames")
    return is_shared or package_of(kind) in ("numpy", "pandas")


def _is_plain(value: Any) -> bool:
    kind = type(value)
    if kind is tuple:
        return all(map(_is_plain, value))
    return kind in _TEXT or (package_of(kind) == "numpy" and getattr(value, "ndim", 1) == 0)


def _is_own_method(method: Any) -> bool:
    function = method.__func__ if type(method) is types.MethodType else None
    return type(function) is types.FunctionType and scope.may_open_images(function)


class _Evaluation:
    def __init__(self) -> None:
        self.found: dict[str, None] = {}
        self._calls = self._depth = 0

    def call(self, function: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        if _is_own_method(function):
            function, arguments = function.__func__, [function.__self__, *arguments]
        is_own = type(function) is types.FunctionType and scope.may_open_images(function)
        if is_own and self._calls < _MOST_CALLS and self._depth < _MOST_DEPTH:
            self._calls, self._depth = self._calls + 1, self._depth + 1
            try:
                return _Frame(self, function).run(arguments, keywords)
            finally:
                self._depth -= 1
        if keywords or not _is_pure(function):
            return UNKNOWN
        first, *rest = arguments or [0]
        looks_only = function is len or function is bisect.bisect_right
        is_safe = _is_plain(first) or (
            looks_only and type(first) is list and _is_plain(tuple(first[:1]))
        )
        return function(*arguments) if is_safe and all(map(_is_plain, rest)) else UNKNOWN

    def item(self, owner: Any, key: Any) -> Any:
        if type(owner) in _CONTAINERS or type(owner) is str or _is_table(owner):
            return owner[key] if _is_plain(key) else UNKNOWN
        return self.call(_lookup.member(type(owner), "__getitem__"), [owner, key], {})

    def attribute(self, owner: Any, name: str) -> Any:
        if type(owner) in _TEXT or _is_table(owner):
            return getattr(owner, name)
        if (value := _lookup.field(owner, name)) is not MISSING:
            return value
        return self.bound(_lookup.member(type(owner), name), owner)

    def bound(self, member: Any, owner: Any) -> Any:
        if type(member) is types.FunctionType:
            return types.MethodType(member, owner)
        if type(member) is property:
            return self.call(member.fget, [owner], {})
        return member.__func__ if type(member) is staticmethod else member


def _is_pure(function: Any) -> bool:
    if type(function) in (types.BuiltinMethodType, types.MethodType):
        owner, name = function.__self__, getattr(function, "__name__", "")
        if isinstance(owner, (str, bytes)):
            return _is_plain(owner) and name in _METHODS
        if is_path(owner):
            return name in _PATH_METHODS
    return any(function is one for one in _PURE)


class _Frame:
    def __init__(self, evaluation: _Evaluation, function: types.FunctionType) -> None:
        self._all, self._function = evaluation, function
        self._names: dict[str, Any] = dict.fromkeys(function.__code__.co_varnames, UNKNOWN)
        self._result = self._self = UNKNOWN

    def run(self, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        code, nodes = self._function.__code__, definitions(self._function)
        self._names |= dict(zip(code.co_varnames[: code.co_argcount], arguments, strict=False))
        self._names |= keywords
        self._self = arguments[0] if arguments else UNKNOWN
        if len(nodes) != 1:
            return UNKNOWN
        node: Definition = nodes[0]
        if isinstance(node, ast.Lambda):
            return self.value(node.body)
        self._block(node.body)
        return self._result

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Whether it has surely returned."""
        return any(map(self._statement, statements))

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Return(value):
                self._result = value and self.value(value)
                return True
            case ast.Assign([target, *_], value) | ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self.value(value))
            case ast.AugAssign(ast.Name(name) as target, operation, value):
                self._assign(target, self.value(ast.BinOp(ast.Name(name), operation, value)))
            case ast.Expr(value):
                self.value(value)
            case ast.With(items, body):
                for item in items:
                    self.value(item.context_expr)
                return self._block(body)
            case ast.Try(body):
                return self._block(body)
            case ast.For(_, _, body) | ast.While(_, body):
                self._block(body)
            case ast.If(test, body, orelse):
                truth = self.value(test)
                if type(truth) in _TEXT:
                    return self._block(body if truth else orelse)
                self._block(body)
                self._block(orelse)
        return False

    def _assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._names[target.id] = value
        elif isinstance(target, (ast.Tuple, ast.List)):
            fits = type(value) in (tuple, list) or (
                _is_table(value) and getattr(value, "ndim", 0) == 1
            )
            parts = [*value] if fits and len(value) == len(target.elts) else []
            for at, part in enumerate(target.elts):
                self._assign(part, parts[at] if parts else UNKNOWN)

    def value(self, node: ast.expr) -> Any:
        try:
            return self._value(node)
        except Exception:
            return UNKNOWN

    def _value(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self._names[name] if name in self._names else self._outer(name)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                bases = type(self._self).__mro__
                later = bases[bases.index(self._outer("__class__")) + 1 :]
                return self._all.bound(
                    next(vars(x)[name] for x in later if name in vars(x)), self._self
                )
            case ast.Attribute(owner, name):
                return self._all.attribute(self.value(owner), name)
            case ast.Subscript(owner, key):
                return self._all.item(self.value(owner), self.value(key))
            case ast.Call():
                return self._call(node)
            case ast.Tuple(items) | ast.List(items):
                return tuple(map(self.value, items))
            case ast.Dict(_, values):
                return [*map(self.value, values)] and UNKNOWN
            case ast.Slice(lower, upper, step):
                bounds = tuple(x and self.value(x) for x in (lower, upper, step))
                return slice(*bounds) if _is_plain(bounds) else UNKNOWN
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return -number
            case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
                operands = self.value(left), self.value(right)
                return _OPERATORS[type(operation)](*operands) if _is_plain(operands) else UNKNOWN
            case ast.JoinedStr(parts):
                return "".join(map(self.value, parts))
            case ast.FormattedValue(value, -1, spec):
                known = self.value(value)
                return (
                    format(known, self.value(spec) if spec else "") if _is_plain(known) else UNKNOWN
                )
        return UNKNOWN

    def _outer(self, name: str) -> Any:
        function: Any = self._function
        if name in (free := function.__code__.co_freevars):
            return function.__closure__[free.index(name)].cell_contents
        return function.__globals__.get(name, function.__builtins__.get(name, UNKNOWN))

    def _call(self, node: ast.Call) -> Any:
        function, arguments = self.value(node.func), [*map(self.value, node.args)]
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        reads = name in READERS and arguments and not _is_own_method(function)
        if reads and isinstance(path := arguments[0], (str, pathlib.Path)) and _is_plain(path):
            self._all.found[str(path)] = None
        keywords = {x.arg: self.value(x.value) for x in node.keywords if x.arg}
        return self._all.call(function, arguments, keywords)


def predict(dataset: Any, index: Any) -> list[str]:
    evaluation = _Evaluation()
    try:
        evaluation.item(dataset, index)
    except Exception:
        return []
    return list(evaluation.found)
