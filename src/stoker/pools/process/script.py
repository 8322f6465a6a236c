"""The running script, as a spawned worker will import it. Runs in the trainer."""

import ast
import functools
import multiprocessing
import os
import symtable
import sys
from typing import NamedTuple


class Script(NamedTuple):
    """How a worker imports the script. The default is a notebook or unguarded script: no import."""

    how: dict[str, str] = {}  # noqa: RUF012
    """The argument with which `multiprocessing.spawn.prepare` imports the script."""
    statements: tuple[ast.stmt, ...] = ()
    """The top level, without what is under `if __name__ == "__main__":`."""
    names: frozenset[str] = frozenset()
    """The globals that those statements define."""


def current() -> Script:
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    name = getattr(getattr(main, "__spec__", None), "name", None) or ""
    interactive = "get_ipython" in vars(main) or hasattr(sys, "ps1")
    # multiprocessing never imports a package's __main__.py.
    if interactive or not path or name.rpartition(".")[2] == "__main__":
        return Script()
    folder = getattr(multiprocessing.process, "ORIGINAL_DIR", None) or ""
    return _read(os.path.normpath(os.path.join(folder, path)), name)


@functools.cache
def _read(path: str, name: str) -> Script:
    try:
        with open(path, "rb") as file:
            body = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return Script()
    guards = [x for x in body if isinstance(x, ast.If) and _tests_for_main(x.test)]
    if not guards:
        return Script()
    for guard in guards:
        at = body.index(guard)
        body[at : at + 1] = guard.orelse
    symbols = symtable.symtable("\n".join(map(ast.unparse, body)), path, "exec").get_symbols()
    names = frozenset(x.get_name() for x in symbols if x.is_assigned() or x.is_imported())
    how = {"init_main_from_name": name} if name else {"init_main_from_path": path}
    return Script(how, tuple(body), names)


def _tests_for_main(condition: ast.expr) -> bool:
    return any(
        isinstance(test, ast.Compare)
        and isinstance(test.ops[0], (ast.Eq, ast.In))
        and all(word in ast.unparse(test) for word in ("__name__", "'__main__'"))
        for test in ast.walk(condition)
    )
