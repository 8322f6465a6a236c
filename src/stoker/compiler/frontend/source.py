"""The syntax tree of a function that is running. Any process."""

import __future__

import ast
import contextlib
import copy
import functools
import inspect
import itertools
import keyword
import linecache
import operator
import re
import sys
import tokenize
import types
import warnings
from collections.abc import Iterable
from typing import Any

from stoker.compiler.errors import Unsupported

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _compile(source: Any, file: str, flags: int) -> Any:
    """Compile without repeating the warnings that Python gave when the text was imported."""
    # `catch_warnings` would swap all filters under other threads. This one hides nothing of theirs,
    # since only the compiler gives a file's path as the module of a warning.
    silence = "ignore", None, Warning, re.compile(re.escape(file.removesuffix(".py")) + "$"), 0
    filters: Any = warnings.filters
    filters.insert(0, silence)
    try:
        return compile(source, file, "exec", flags, dont_inherit=True)
    finally:
        with contextlib.suppress(ValueError):  # another thread has reset the filters
            filters.remove(silence)


def _parse(text: str) -> ast.Module:
    return _compile(text, "<source>", ast.PyCF_ONLY_AST)  # type: ignore[no-any-return]


@functools.lru_cache(64)
def _lambdas_by_line(text: str) -> dict[int, list[Definition]]:
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(_parse(text)):
        if isinstance(node, ast.Lambda):
            found.setdefault(node.lineno, []).append(node)
    return found


@functools.lru_cache(1024)
def shared_definition(code: types.CodeType) -> Definition:
    """Return the same as `exact_definition`, in a tree that no caller may change."""
    return exact_definition(code)


def exact_definition(code: types.CodeType) -> Definition:
    """Return a new tree that compiles to exactly that code, or raise `Unsupported`."""
    lines = linecache.getlines(code.co_filename)
    with contextlib.suppress(SyntaxError, ValueError, tokenize.TokenError):
        for node in _candidates(code, lines):
            if any(
                _is_same(_compiled(node, code, names), code) for names in _imported("".join(lines))
            ):
                return node
    if not lines:
        raise Unsupported("its source cannot be found", "define it in a file or a notebook")
    raise Unsupported("its source differs from the code that is running", "import it afresh")


def _candidates(code: types.CodeType, lines: list[str]) -> list[Definition]:
    if code.co_name == "<lambda>":
        return copy.deepcopy(_lambdas_by_line("".join(lines)).get(code.co_firstlineno, []))
    # Only its own lines are parsed, since a library's whole file takes tens of milliseconds.
    text = "".join(inspect.getblock(lines[code.co_firstlineno - 1 :]))
    is_indented = text[:1].isspace()
    tree = _parse("\n" * (code.co_firstlineno - 1 - is_indented) + "if 1:\n" * is_indented + text)
    return [*itertools.islice((x for x in ast.walk(tree) if isinstance(x, Definition)), 1)]


@functools.lru_cache(16)
def _imported(text: str) -> list[set[str]]:
    """Return guesses at the names that a module imports. Calls on those compile differently."""
    found = re.findall(r"\n([ \t]*)(?:from \S+ )?import (\([^)]*\)|.*)", f"\n{text}")

    def names(lists: Iterable[str]) -> set[str]:
        parts = (x.split() for one in lists for x in re.sub(r"#.*|[()]", "", one).split(","))
        return {words[-1].partition(".")[0] for words in parts if words}

    return [names(x for _, x in found), names(x for indent, x in found if not indent), set()]


def compile_like(node: Definition, code: types.CodeType) -> types.CodeType:
    """Compile a definition with the closure and the private names that `code` has."""
    return _compiled(node, code, set())


def _compiled(node: Definition, code: types.CodeType, imported: set[str]) -> types.CodeType:
    private = (re.fullmatch(r"_([^_]\w*?)__\w*[^_]_?", name) for name in code.co_names)
    owner = next((match[1] for match in private if match), "_")
    free = ", ".join(name for name in code.co_freevars if name != "__class__")
    names = (x for x in imported if x.isidentifier() and not keyword.iskeyword(x))
    imports = "".join(f"import {name}\n" for name in names)
    module: Any = ast.parse(f"{imports}def outer({free}):\n class {owner}: pass")
    statement = ast.copy_location(ast.Expr(node), node) if isinstance(node, ast.Lambda) else node
    module.body[-1].body[0].body = [statement]
    flags = code.co_flags & __future__.annotations.compiler_flag
    found: types.CodeType = _compile(module, code.co_filename, flags)
    for _ in range(3):  # defaults and decorators come before the function itself
        found = [one for one in found.co_consts if isinstance(one, types.CodeType)][-1]
    return found


def _is_same(left: Any, right: Any) -> bool:
    if type(left) is not type(right):
        return False
    if isinstance(left, types.CodeType):
        return _is_same(_ESSENCE(left), _ESSENCE(right))
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(_is_same, left, right))
    if isinstance(left, str) and ".<locals>." in left:  # Python 3.10's name of an inner function
        return bool(left.rpartition(".")[2] == right.rpartition(".")[2])
    return bool(left == right and (isinstance(left, frozenset) or repr(left) == repr(right)))


_ESSENCE = operator.attrgetter(
    *(f"co_{name}" for name in ("code", "consts", "names", "varnames", "freevars", "cellvars")),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount"),
    *(["co_exceptiontable"] if sys.version_info >= (3, 11) else []),
)
