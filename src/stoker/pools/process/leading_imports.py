"""Finds the libraries that a spawned worker imports before any of the user's code has an effect.

Importing those ahead, in the same order, is what the worker would have done first anyway. A later
import may depend on what the user's code did before it, such as setting a seed or replacing a
function, so the worker makes that one itself. Runs in the trainer, and only reads source.
"""

import ast
import functools
import importlib.util
import itertools
import os
import sys
from collections.abc import Iterable
from typing import NamedTuple

from stoker.introspect.libraries import file_of, is_library

# Calls and decorators that only build a value, by the last part of their name.
_BUILDERS = {"Path", "abspath", "dirname", "join", "realpath", "resolve", "getLogger"}
_BUILDERS |= {"TypeVar", "dataclass", "field", "namedtuple", "dict", "list", "range", "tuple"}
_BUILDERS |= {"abstractmethod", "classmethod", "property", "setter", "staticmethod"}
_BUILDERS |= {"cache", "cached_property", "contextmanager", "lru_cache", "no_grad", "partial"}
# These are harmless, because a worker starts with the trainer's path, which already has the edits.
_PATH_EDITS = {"sys.path.append", "sys.path.insert"}


class Library(NamedTuple):
    """An import of an installed module, as in `from module import names`."""

    module: str
    names: tuple[str, ...] = ()


class _Acts(Exception):
    """Raised at a statement that may have an effect which a library's import could observe."""


def find(script: Iterable[ast.stmt], named: Iterable[str]) -> list[Library]:
    """Return the leading imports of the script, and then of the modules named in the pickle."""
    walk = _Walk()
    try:
        walk.run(script, "__main__")
        for module in named:
            walk.enter(module)
    except _Acts:
        pass
    return list(dict.fromkeys(walk.libraries))


class _Walk:
    def __init__(self) -> None:
        self.libraries: list[Library] = []
        self._entered = {"__main__"}

    def enter(self, module: str, names: tuple[str, ...] = ()) -> None:
        if module not in sys.modules:  # an optional import that failed here too
            return
        packages = itertools.accumulate(module.split("."), "{}.{}".format)
        if is_library(sys.modules[module]):
            self.libraries.append(Library(module, names))
            return
        # Any other installed package may be the user's own, and is followed like the script.
        for name in filter(file_of, [*packages, *(f"{module}.{x}" for x in names)]):
            if name not in self._entered:
                self._entered.add(name)
                self.run(_statements_of(name), name)

    def run(self, statements: Iterable[ast.stmt], module: str) -> None:
        for statement in statements:
            match statement:
                case ast.Import(aliases):
                    for alias in aliases:
                        self.enter(alias.name)
                case ast.ImportFrom(source, aliases, level):
                    package = getattr(sys.modules[module], "__package__", None)
                    if level and not package:
                        raise _Acts
                    name = importlib.util.resolve_name("." * level + (source or ""), package)
                    self.enter(name, tuple(alias.name for alias in aliases))
                case ast.Try(body, handlers, [], []):
                    self.run(body, module)
                    _require_inert(line for handler in handlers for line in handler.body)
                case ast.If(ast.Name("TYPE_CHECKING") | ast.Attribute(attr="TYPE_CHECKING")):
                    self.run(statement.orelse, module)
                case _:
                    _require_inert([statement])


def _statements_of(module: str) -> list[ast.stmt]:
    path = file_of(module) or ""
    try:
        return _parse(path, os.stat(path).st_mtime_ns)
    except (OSError, SyntaxError, ValueError) as error:  # for example, a compiled module
        raise _Acts from error


@functools.lru_cache(1024)
def _parse(path: str, _changed_at: int) -> list[ast.stmt]:
    with open(path, "rb") as file:
        return ast.parse(file.read()).body


def _require_inert(statements: Iterable[ast.stmt]) -> None:
    if not all(map(_is_inert, statements)):
        raise _Acts


@functools.lru_cache(4096)
def _is_inert(statement: ast.stmt) -> bool:
    """Return whether the statement only binds a name to a value."""
    match statement:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return _only_builds([statement.args], statement.decorator_list)
        case ast.ClassDef(bases=bases, keywords=[], body=body):
            return _only_builds(bases, statement.decorator_list) and all(map(_is_inert, body))
        case ast.Assign([ast.Name()]) | ast.AnnAssign(ast.Name()) | ast.Pass():
            return _only_builds([statement])
        case ast.Expr(ast.Call(function, arguments)) if ast.unparse(function) in _PATH_EDITS:
            return _only_builds(arguments)
        case ast.Assign([ast.Subscript(owner, ast.Constant(str(key)))], ast.Constant(value)):
            return ast.unparse(owner) == "os.environ" and os.environ.get(key) == value
        case ast.Expr(value):
            return _only_builds([value])
    return False


def _only_builds(nodes: Iterable[ast.AST], decorators: Iterable[ast.expr] = ()) -> bool:
    parts = (part for node in (*nodes, *decorators) for part in ast.walk(node))
    called = [part.func for part in parts if isinstance(part, ast.Call)]
    called += [one for one in decorators if not isinstance(one, ast.Call)]
    return all(ast.unparse(one).rpartition(".")[2] in _BUILDERS for one in called)
