"""Finds where a script makes its loaders, and spells out the edit for a setting."""

import ast
import inspect
import linecache
import os
from collections.abc import Iterator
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


def _find(call: LoaderCall) -> ast.Call | None:
    try:
        tree = ast.parse("".join(linecache.getlines(call.file)))
    except SyntaxError:
        return None
    found = [
        node
        for node in ast.walk(tree)
        if isinstance(node, ast.Call)
        and node.lineno <= call.line <= (node.end_lineno or 0)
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


def _diff(call: LoaderCall, options: dict[str, Any]) -> list[str] | None:
    """Return the lines of a call before and after the edit, or None if it cannot be edited."""
    if (node := _find(call)) is None or (changes := _replacements(node, options)) is None:
        return None
    old = linecache.getlines(call.file)
    new = [line.encode() for line in old]  # columns count bytes
    changes.sort(key=lambda x: (x[0].end_lineno, x[0].end_col_offset, x[2]), reverse=True)
    for part, text, follows in changes:
        if part.lineno != part.end_lineno and not follows:
            return None
        line, end = new[part.end_lineno - 1], part.end_col_offset
        start = end if follows else part.col_offset
        new[part.end_lineno - 1] = line[:start] + text.encode() + line[end:]
    edited = [line.decode() for line in new]
    try:  # the last argument may be in brackets of its own
        ast.parse("".join(edited))
    except SyntaxError:
        return None
    return [*_changed_lines(call.file, old, edited)]


def _changed_lines(file: str, old: list[str], new: list[str]) -> Iterator[str]:
    for number, (before, after) in enumerate(zip(old, new, strict=True), 1):
        if before != after:
            yield from (f"{_short(file)}:{number}", f"- {before.strip()}", f"+ {after.strip()}")


def _short(file: str) -> str:
    inside = os.path.join(os.getcwd(), "")
    return file.removeprefix(inside)


def edit_for(
    calls: list[tuple[LoaderCall | None, dict[str, Any]]], options: dict[str, Any]
) -> list[str]:
    """Return the edit as lines of text, given each loader's call and its own options.

    Where a call cannot be edited, as when a library makes it, one patch with `options` serves all.
    """
    merged: dict[LoaderCall | None, dict[str, Any]] = {}
    for call, own in calls:
        merged.setdefault(call, own)
    diffs = [call and _diff(call, own) for call, own in merged.items()]
    if any(diff is None for diff in diffs):
        return [
            "Add this to the script, below its imports:",
            "+ import stoker",
            f"+ stoker.patch({format_arguments(options)})",
        ]
    files = ", ".join(dict.fromkeys(_short(call.file) for call in merged if call))
    return [f"Add `import stoker` to {files}, and change:", *(x for y in diffs for x in y or ())]
