"""What a dataset's code may do, found from its source without running it. Any process.

One abstract interpreter follows the user's code, and takes the effect of each library call from the
registry. A call with no entry may do anything.
"""

import ast
import itertools
import types
from typing import Any, NamedTuple

from stoker.compiler import registry
from stoker.compiler.analysis.calls import Calls
from stoker.compiler.analysis.interpreter import Frame
from stoker.compiler.analysis.objects import Mode
from stoker.compiler.analysis.summary import Summary
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend import source
from stoker.introspect import generators
from stoker.introspect.libraries import is_library

_MAX_OBJECTS = 1000


class Hints(NamedTuple):
    """What a dataset's code seems to do. No correctness may rest on this."""

    reads_files: bool
    waits: bool
    image_steps: list[str]
    """The steps that the lazy mode may fuse, if an image is opened or becomes a tensor."""
    has_quick_calls: bool
    """Whether it calls a function that the lazy mode may compute sooner, such as `torch.tensor`."""


def _read(dataset: Any, mode: Mode, index: Any = None) -> Summary:
    registry.load()
    calls = Calls(summary := Summary(dataset), mode, Frame)
    try:
        key = (index,) if mode is Mode.PREDICT else calls.new(dataset)
        calls.use(calls.subscript((dataset,), key))
    except Unsupported:
        summary.unknown = summary.unknown or ["code that cannot be read"]
    except Exception as error:  # such as the recursion limit
        summary.unknown.append(f"the rest, after {error!r}")
    return summary


def analyse(dataset: Any) -> Summary:
    """Return what reading any sample may do."""
    return _read(dataset, Mode.PROVE)


def hints_of(dataset: Any) -> Hints:
    """Return which strategies are worth trying, from only a few datasets of each class."""
    summary = _read(dataset, Mode.GLANCE)
    has_images = summary.steps.keys() & {"open", "to tensor"}
    steps = list(summary.steps) if has_images else []
    return Hints(summary.reads_files, summary.waits, steps, summary.has_quick_calls)


def is_stateless(dataset: Any) -> bool:
    """Return whether any worker may read any sample."""
    return analyse(dataset).is_stateless


def suits_threads(dataset: Any, *, glance: bool = False) -> bool:
    """Return whether samples wait, and may be read at the same time."""
    return analyse(dataset).suits_threads(glance=glance)


def predict_paths(dataset: Any, index: Any) -> list[str]:
    """Return the files that one sample will probably read. They are only ever read ahead."""
    return list(_read(dataset, Mode.PREDICT, index).paths)


def ignores_identity(collate_fn: Any) -> bool:
    """Return whether a collate function cannot tell a sample from another worker's copy of it."""
    reached = [*itertools.islice(generators.reached({"collate_fn": collate_fn}), _MAX_OBJECTS)]
    functions = (x for _, x in reached if type(x) is types.FunctionType and not is_library(x))
    nodes = (node for x in functions for node in ast.walk(source.shared_definition(x.__code__)))
    try:
        return len(reached) < _MAX_OBJECTS and not any(map(_asks_identity, nodes))
    except Unsupported:
        return False


def _asks_identity(node: ast.AST) -> bool:
    match node:
        case ast.Compare(_, [_], [ast.Constant(None | True | False)]):
            return False
        case ast.Compare(_, operators):
            return any(isinstance(x, (ast.Is, ast.IsNot)) for x in operators)
        case ast.Name(name) | ast.Attribute(_, name):
            return name in ("id", "is_", "is_not", "data_ptr", "shares_memory")
    return False
