"""Finds where a script makes its loaders, and spells out the edit for a setting."""

import ast
import difflib
import inspect
import linecache
import os
from typing import Any, NamedTuple

from stoker.frameworks.patching import TorchLoader
from stoker.introspect.libraries import is_users
from stoker.loader import DataLoader
from stoker.sizes import format_arguments

_WORKERS_POSITION = 5


class LoaderCall(NamedTuple):
    """A line of the user's that calls torch's or stoker's own class."""

    file: str
    line: int


def call_that_makes(loader: TorchLoader[Any]) -> LoaderCall | None:
    """Return the call that is making this loader, unless a library or a subclass is."""
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        is_wrapper = any(frame.f_locals.get(name) is loader for name in ("self", "obj"))
        if not (is_wrapper or module.startswith(("stoker.", "torch._dynamo."))):
            is_plain = is_users(module) and type(loader) in (TorchLoader, DataLoader)
            return LoaderCall(frame.f_code.co_filename, frame.f_lineno) if is_plain else None
        frame = frame.f_back
    return None


def _find(tree: ast.Module, line: int) -> ast.Call | None:
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and node.lineno <= line <= (node.end_lineno or 0)
        and ast.unparse(node.func).rpartition(".")[2] == "DataLoader"
    ]
    return found[0] if len(found) == 1 else None


def _replacements(node: ast.Call, options: dict[str, Any]) -> list[tuple[Any, str, bool]] | None:
    """Return each node that changes, its new text, and whether that follows the old one."""
    named = {keyword.arg: keyword.value for keyword in node.keywords}
    is_hidden = None in named or any(isinstance(x, ast.Starred) for x in node.args)
    if len(node.args) > _WORKERS_POSITION:
        named["num_workers"] = node.args[_WORKERS_POSITION]
    added = {name: value for name, value in options.items() if name not in named}
    given: list[ast.expr | ast.keyword] = [*node.args, *node.keywords]
    last = max(given, key=lambda x: (x.lineno, x.col_offset), default=None)
    # A generator's own brackets may be the call's.
    if last is None or isinstance(last, ast.GeneratorExp) or (is_hidden and "num_workers" in added):
        return None
    changes: list[tuple[Any, str, bool]] = [(node.func, "stoker.DataLoader", False)]
    for name in options.keys() & named.keys():
        changes.append((named[name], format_arguments({"": options[name]})[1:], False))
    return changes + [(last, f", {format_arguments(added)}", True)] * bool(added)


def _with_import(lines: list[str], tree: ast.Module, first_call: int) -> list[str]:
    """Return the lines with `import stoker` below the last import that precedes a call's line."""
    before = [node for node in tree.body if (node.end_lineno or 0) < first_call]
    imports = [node for node in before if isinstance(node, (ast.Import, ast.ImportFrom))]
    if any(ast.unparse(node) == "import stoker" for node in imports):
        return lines
    if imports:
        at = imports[-1].end_lineno or 0
    else:  # the imports are nested, so it goes above the statement that holds the call
        holder = tree.body[len(before)]
        at = min(x.lineno for x in (holder, *getattr(holder, "decorator_list", ()))) - 1
    return [*lines[:at], "import stoker\n", *lines[at:]]


def _edited(file: str, calls: dict[int, dict[str, Any]]) -> list[str] | None:
    """Return a file's lines after the edit, given each call's line and options, or None."""
    old, changes = linecache.getlines(file), []
    tree = ast.parse("".join(old))
    for number, options in calls.items():
        if (node := _find(tree, number)) is None or not (own := _replacements(node, options)):
            return None
        changes += own
    new = [line.encode() for line in old]  # columns count bytes
    changes.sort(key=lambda x: (x[0].end_lineno, x[0].end_col_offset, x[2]), reverse=True)
    for part, text, follows in changes:
        if part.lineno != part.end_lineno and not follows:
            return None
        line, end = new[part.end_lineno - 1], part.end_col_offset
        start = end if follows else part.col_offset
        new[part.end_lineno - 1] = line[:start] + text.encode() + line[end:]
    edited = _with_import([line.decode() for line in new], tree, min(calls))
    ast.parse("".join(edited))  # the last argument may be in brackets of its own
    return edited


def _diff(file: str, calls: dict[int, dict[str, Any]]) -> list[str] | None:
    """Return a file's edit as a unified diff, or None if one of its calls cannot be edited."""
    try:
        new = _edited(file, calls)
    except SyntaxError:
        return None
    if new is None:
        return None
    name = os.path.abspath(file).removeprefix(os.path.join(os.getcwd(), ""))
    lines = difflib.unified_diff(linecache.getlines(file), new, name, name, n=1)
    return [line.rstrip("\n") for line in lines]


def edit_for(
    calls: list[tuple[LoaderCall | None, dict[str, Any]]], options: dict[str, Any]
) -> list[str]:
    """Return the edit as lines of text, given each loader's call and its own options.

    Where a call cannot be edited, as when a library makes it, one patch with `options` serves all.
    """
    by_file: dict[str, dict[int, dict[str, Any]]] = {}
    for call, own in calls:
        if call is not None:
            by_file.setdefault(call.file, {}).setdefault(call.line, own)
    diffs = [_diff(file, own) for file, own in by_file.items()]
    if None in diffs or any(call is None for call, _ in calls):
        return [
            "Add this to the script, below its imports:",
            "+ import stoker",
            f"+ stoker.patch({format_arguments(options)})",
        ]
    return [line for diff in diffs for line in diff or ()]
