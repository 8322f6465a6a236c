"""Whether the running script can be imported again without starting the training. Any process."""

import ast
import functools
import multiprocessing
import os
import sys


def importable_main() -> dict[str, str]:
    """How `multiprocessing.spawn.prepare` can import `__main__`. Empty if it must not."""
    main = sys.modules["__main__"]
    path = getattr(main, "__file__", None)
    interactive = "get_ipython" in vars(main) or hasattr(sys, "ps1")
    if interactive or not path:
        return {}
    path = os.path.join(getattr(multiprocessing.process, "ORIGINAL_DIR", None) or "", path)
    if not _has_guard(path):
        return {}
    if name := getattr(getattr(main, "__spec__", None), "name", None):
        return {"init_main_from_name": name}
    return {"init_main_from_path": os.path.normpath(path)}


@functools.cache
def _has_guard(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            statements = ast.parse(file.read()).body
    except (OSError, SyntaxError, ValueError):
        return False
    return any(
        isinstance(test, ast.Compare)
        and isinstance(test.ops[0], (ast.Eq, ast.In))
        and all(word in ast.unparse(test) for word in ("__name__", "'__main__'"))
        for statement in statements
        if isinstance(statement, ast.If)
        for test in ast.walk(statement.test)
    )
