"""What an import made that a spawned worker would have made for itself.

A fork of the clean launcher shares it instead. `unseeded` runs in the launcher, and `reseed` in
each worker.
"""

import ast
import secrets
import sys
from collections.abc import Iterable

from stoker.snapshot import generators

Name = tuple[str, str]
"""A module, and one of its globals."""


def unseeded(module: str, path: str) -> list[Name]:
    """The module's generators that the system seeded, as in `rng = default_rng()`."""
    held = {name for name, x in list(vars(sys.modules[module]).items()) if generators.is_owned(x)}
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body if held else []
    except (OSError, SyntaxError, ValueError):
        return []
    found = []
    for statement in statements:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(_, arguments, [])) | ast.AnnAssign(
                ast.Name(name), _, ast.Call(_, arguments, [])
            ) if name in held and list(map(ast.unparse, arguments)) in ([], ["None"]):
                # torch's always starts from one seed, and a function of the user's may set its own.
                called = ast.unparse(statement.value or statement).partition("(")[0]
                if called.rpartition(".")[2] in ("default_rng", "RandomState", "Random"):
                    found.append((module, name))
    return found


def reseed(names: Iterable[Name]) -> None:
    for module, name in names:
        if generators.is_owned(generator := getattr(sys.modules.get(module), name, None)):
            generators.reseed(generator, secrets.randbits(64))
