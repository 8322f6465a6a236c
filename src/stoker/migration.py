"""Lets stored pickles open although the names in them have moved. Any process.

A pickle refers to a class or function by its module and name. Importing stoker registers a small
module under each former path, which holds the current objects under their former names.
"""

import sys
import types

from stoker import base, metrics
from stoker.compiler import explain
from stoker.storage import encoding, home

_FORMER_MODULES: dict[str, dict[str, object]] = {
    "stoker.engined": {"EnginedLoader": base.BaseLoader},
    "stoker.engine.counters": {"Fill": metrics.Fill, "Skip": metrics.Skip},
    "stoker.compiler.survey": {"Explanation": explain.Explanation, "Obstacle": explain.Obstacle},
    "stoker.data.home": {"Request": home.Request, "find_home": home.find_home},
    "stoker.data.packing": {
        "script_class": encoding.script_class,
        "tensor_over": encoding.tensor_over,
    },
}


def register_former_modules() -> None:
    """Make each former module importable."""
    for path, names in _FORMER_MODULES.items():
        vars(sys.modules.setdefault(path, types.ModuleType(path))).update(names)
