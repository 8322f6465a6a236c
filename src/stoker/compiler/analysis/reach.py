"""Which image steps a dataset's code seems to reach, found without running any. Any process.

It follows names, so it can be wrong both ways. It decides only whether deferring is tried.
"""

import contextlib
import functools
import itertools
import sys
import types
from collections.abc import Iterator
from typing import Any

from stoker.compiler.batch.run import Lookup
from stoker.compiler.frontend.calls import MISSING
from stoker.compiler.frontend.source import names_in
from stoker.compiler.lazy import scope

_MOST_VISITS = 2000
_MOST_ITEMS = 32
_SKIPPED = {int, float, str, bytes, bool, type(None)}
_READING = [{"open", "read"}, {"open", "load"}, {"imread"}, {"read_image"}, {"read_file"}]
_READING += [{"decode_image"}, *({module, "load"} for module in ("np", "numpy", "torch"))]
_STEPS = {
    "open": "open",
    "convert": "convert",
    "pad": "pad",
    "crop": "crop center_crop resized_crop",
    "resize": "resize resized_crop",
    "flip": "transpose hflip vflip horizontal_flip vertical_flip",
    **{name: name for name in ("brightness", "contrast", "saturation", "hue")},
    "to tensor": "to_tensor pil_to_tensor to_image",
    "normalise": "normalize",
}
"""With the names of the functions that show each."""
_lookup = Lookup()


def _is_library(function: types.FunctionType) -> bool:
    return str(function.__globals__.get("__name__")).startswith(("torchvision.", "timm."))


def _used_by(function: types.FunctionType, owner: Any) -> Iterator[tuple[Any, Any]]:
    """What it names, each with the object whose method it would be."""
    names = list(dict.fromkeys(names_in(function.__code__)))
    if "Image" in names and "open" in names:  # also where the function itself imports it
        yield getattr(sys.modules.get("PIL.Image"), "open", None), None
    for name in names if owner is not None else ():
        yield _lookup.field(owner, name), None
        yield from ((vars(base).get(name), owner) for base in type(owner).__mro__)
    for value in map(function.__globals__.get, names):
        if type(value) is types.ModuleType:
            for inner in map(vars(value).get, names):
                is_module = type(inner) is types.ModuleType
                yield from (
                    (x, None) for x in (map(vars(inner).get, names) if is_module else [inner])
                )
        else:
            yield value, None
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is empty
            yield cell.cell_contents, owner


def _next_from(value: Any, owner: Any, enters_transforms: bool) -> Iterator[tuple[Any, Any]]:
    kind = type(value)
    if kind is types.FunctionType:
        if scope.may_open_images(value) or (enters_transforms and _is_library(value)):
            yield from _used_by(value, owner)
    elif kind is types.MethodType:
        yield value.__func__, value.__self__
    elif kind is staticmethod or kind is classmethod:
        yield value.__func__, owner
    elif kind is functools.partial:
        yield value.func, None
    elif kind in (list, tuple, dict):
        if len(value) <= _MOST_ITEMS:
            yield from ((x, None) for x in (value.values() if kind is dict else value))
    elif not issubclass(kind, (type, types.ModuleType)):
        for name in "__getitem__", "__call__", "forward":
            yield _lookup.member(kind, name), value


def reached(dataset: Any, enters_transforms: bool) -> Iterator[Any]:
    """Nearest first."""
    queue, seen = [(dataset, None)], set()
    for value, owner in itertools.islice(queue, _MOST_VISITS):
        yield value
        for pair in _next_from(value, owner, enters_transforms):
            key = id(pair[0]), id(pair[1])
            if type(pair[0]) not in _SKIPPED and pair[0] is not MISSING and key not in seen:
                seen.add(key)
                queue.append(pair)


def opens_images(dataset: Any) -> bool:
    """It is quick, since it looks into no library's transforms."""
    function = getattr(sys.modules.get("PIL.Image"), "open", MISSING)
    return any(value is function for value in reached(dataset, False))


def reads_files(dataset: Any) -> bool:
    functions = (x for x in reached(dataset, False) if type(x) is types.FunctionType)
    uses = ({*x.__code__.co_names} for x in functions if scope.may_open_images(x))
    return any(words <= names for names in uses for words in _READING) or opens_images(dataset)


def may_apply(dataset: Any) -> bool:
    return "torchvision" in sys.modules or reads_files(dataset)


def steps_of(dataset: Any) -> list[str]:
    """None, unless an image is opened or becomes a tensor."""
    opens = opens_images(dataset)
    names = {"open"} if opens else set()
    for value in reached(dataset, True):
        if type(value) is not types.FunctionType:
            continue
        if opens and scope.may_open_images(value):
            names.update(value.__code__.co_names)
        elif _is_library(value):
            names.add(value.__name__.removeprefix("adjust_"))
    steps = [step for step, words in _STEPS.items() if names.intersection(words.split())]
    return steps if opens or "to tensor" in steps else []
