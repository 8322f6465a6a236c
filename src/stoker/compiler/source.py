"""The syntax tree of a function that is running. Any process."""

import ast
import functools
import linecache
import types

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


@functools.lru_cache(64)
def _by_first_line(text: str) -> dict[int, list[Definition]]:
    found: dict[int, list[Definition]] = {}
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, Definition):
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            found.setdefault(first, []).append(node)
    return found


def _could_be(node: Definition, code: types.CodeType) -> bool:
    """The file may have been edited since it was imported."""
    words = {x for part in ast.walk(node) for _, x in ast.iter_fields(part) if type(x) is str}
    private = tuple(word for word in words if word.startswith("__"))
    return getattr(node, "name", "<lambda>") == code.co_name and all(
        name in words or name.endswith(private) for name in code.co_names
    )


@functools.lru_cache(1024)
def _definitions(code: types.CodeType, file: str) -> list[Definition]:
    try:
        nodes = _by_first_line("".join(linecache.getlines(file))).get(code.co_firstlineno, [])
    except (SyntaxError, ValueError):
        return []
    return [node for node in nodes if _could_be(node, code)]


def definitions(function: types.FunctionType) -> list[Definition]:
    """Empty where there is no source. Lambdas that share a line may not be told apart."""
    return _definitions(function.__code__, function.__code__.co_filename)
