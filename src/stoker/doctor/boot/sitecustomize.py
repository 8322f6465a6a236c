"""The commands put this folder on PYTHONPATH, so this runs in the script and in its children.

This module imports only the standard library. stoker is imported only after the script has imported
torch itself, since a script may set environment variables first.
"""

import atexit
import importlib
import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_WATCH, _DOCTOR = "stoker.doctor.watch", "stoker.doctor.training"


class _AfterImport:
    """An import hook that starts watching loaders once torch or stoker has been imported."""

    def __init__(self, orders: dict[str, Any]) -> None:
        self._orders = orders

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name not in ("torch", "stoker"):
            return None
        others = [finder for finder in sys.meta_path if not isinstance(finder, _AfterImport)]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_watch(module: ModuleType) -> None:
                del loader.exec_module
                execute(module)
                # If stoker is importing torch, wait until stoker's own import has finished.
                if name == "stoker" or "stoker" not in sys.modules:
                    self._watch()

            loader.exec_module = execute_and_watch
        return spec

    def _watch(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            if importlib.util.find_spec("stoker"):  # a child may be another environment's Python
                module = _DOCTOR if "budget" in self._orders else _WATCH
                importlib.import_module(module).start(self._orders)


def _finish(orders: dict[str, Any]) -> None:
    if os.getpid() != orders["root"]:
        return
    if _WATCH in sys.modules:
        sys.modules[_WATCH].finish(orders)
        return
    import subprocess

    sys.stdout.flush()
    program = f"import json, sys, {_WATCH} as watch; watch.finish(json.loads(sys.argv[1]))"
    environment = {name: value for name, value in os.environ.items() if name != "STOKER_RUN"}
    command = [sys.executable, "-c", program, json.dumps(orders)]
    if code := subprocess.run(command, env=environment, check=False).returncode:
        os._exit(code)


def _start() -> None:
    here = os.path.dirname(__file__)
    if text := os.environ.get("STOKER_RUN"):
        orders = {"root": os.getpid()} | json.loads(text)
        os.environ["STOKER_RUN"] = json.dumps(orders)
        sys.meta_path.insert(0, _AfterImport(orders))
        if "budget" in orders:
            importlib.import_module("stoker_journal").start(orders["folder"])
        else:
            atexit.register(_finish, orders)
    sys.path[:] = [entry for entry in sys.path if entry != here]
    # The environment may have a sitecustomize of its own, which this one has hidden.
    ours = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__):
        importlib.import_module(__name__)
    sys.modules.setdefault(__name__, ours)


_start()
