"""The registry: all that stoker knows about each library function. Any process.

An entry is for one function object, so a subclass's method or a replaced function has none.
"""

import builtins
import enum
import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from stoker.introspect.libraries import is_library, is_unpatched, package_of

_unloaded = {
    "builtins": "python",
    "itertools": "iteration",
    "numpy": "numpy",
    "torch": "torch",
    "torch.nn": "byte_arrays",
    "pandas": "pandas",
    "pandas.io.parsers": "pandas_io",
    "stoker.data.frames": "shared_frames",
    "stoker.data.cache": "wrappers",
    "requests": "requests",
    "h5py": "h5py",
    "cv2": "opencv",
    "scipy": "scipy",
    "soundfile": "soundfile",
    "librosa": "librosa",
    "torchaudio": "torchaudio",
    "skimage": "skimage",
    "imageio": "imageio",
    "nibabel": "nibabel",
    "PIL.Image": "pillow",
    "torchvision.io": "torchvision_io",
    "torchvision.transforms.functional": "torchvision",
    "torchvision.transforms.v2": "torchvision_v2",
    "timm.data": "timm",
    "datasets": "datasets",
    "transformers.tokenization_utils_base": "transformers",
    "transformers.feature_extraction_utils": "transformers_features",
    "tokenizers": "tokenizers",
    "webdataset": "webdataset",
    "albumentations": "albumentations",
    "monai.transforms": "monai",
}
"""The module in `libraries/` for each library, until the user's program has imported that."""
_awaited: dict[str, list[Callable[[Any], object]]] = {}
"""The calls of `define` that wait for a submodule to be imported, by its name."""


@dataclass(frozen=True, eq=False)
class Effect:
    """What a call does besides computing its result. There is one object for each effect."""

    reads_file: int | None = None
    """The position of the argument that names the only file that it reads."""
    writes_to: int | None = None
    """The position of the only argument that it changes."""
    draws: bool = False
    waits: bool = False
    is_external: bool = False
    """Whether it depends on something outside the program, such as the clock, or prints."""
    calls_members: bool = False
    """Whether it runs the functions and datasets that its object holds, or a subclass's methods."""


PURE, DRAWS, WAITS = Effect(), Effect(draws=True), Effect(waits=True)
EXTERNAL = Effect(is_external=True)
UNLOOPED = Effect()
"""A pure function of objects that a vectorised run cannot hold, and so never loops over."""
CHANGES_ITS_OBJECT = Effect(writes_to=0)
"""The same as `writes_to(0)`, for such objects."""
ADVANCES = Effect(writes_to=0)
"""A method that changes an object such as an open file, and that returns something else."""
TRANSFORMS = Effect(draws=True, calls_members=True)
ANY_NUMBER = 99


class Returns(enum.Enum):
    """How a result is related to the arguments."""

    VIEW = "it may be an argument or one of its items, or share memory with those"
    NEW = "it shares nothing with them, unless `copy=` or `out=` is passed"
    ITEMS = "it is a new container or iterator of their items, or the call stores those"
    STATE = "it shares memory with something that outlives the call"


class Only(NamedTuple):
    """An argument, or an attribute of the object, that must be absent or have one of the values."""

    name: str
    position: int | None
    values: tuple[Any, ...] = (None, False)


@functools.cache
def reads_file(position: int) -> Effect:
    return Effect(reads_file=position)


@functools.cache
def writes_to(position: int) -> Effect:
    return Effect(writes_to=position)


_TRACEABLE = {PURE, UNLOOPED, CHANGES_ITS_OBJECT, ADVANCES, writes_to(0)}
_UNTRACED_KEYWORDS = {"out", "dst", "pin_memory", "names"}
_SIMPLE = {type(None), bool, int, float, str}
_ABSENT = object()


class Guard:
    """Tells whether attributes of modules and classes still are the library's own functions."""

    def __init__(self, places: Iterable[tuple[Any, str]]) -> None:
        pairs = list(places)
        self.owners, self.names = [x for x, _ in pairs], [x for _, x in pairs]
        self._nothing = [None] * len(pairs)
        self._seen: list[Any] | None = None

    def holds(self) -> bool:
        now = list(map(getattr, self.owners, self.names, self._nothing))
        if now != self._seen:
            if not all(map(is_unpatched, now, self.owners)):
                return False
            self._seen = now
        return True


@dataclass(eq=False)
class Op:
    """An entry: all that stoker knows about a library function."""

    name: str
    function: Any
    effect: Effect | None = PURE
    """The effect, or None if it is not known, in which case the function may do anything."""
    examples: str = ""
    """Argument lists with `;` between them, over the names that `examples.py` defines."""
    kernel: Callable[..., Any] | None = None
    """Computes a whole batch's values from the result's spec and the arguments, or returns None."""
    batched: Callable[..., Any] | None = None
    """Replaces the call in a vectorised run, and gets the run and this entry first.

    Without it, a function that is pure, or that writes to its first argument, uses its kernel, or
    else is called in a loop.
    """
    lower: Callable[..., Any] | None = None
    """Replaces the call in a lazy run, and gets the run and the function first.

    It returns None, having done nothing, to have the function called after all.
    """
    quick: Callable[..., Any] | None = None
    """Computes the result from real arguments in a lazy run, and gets what `lower` gets.

    It has no side effect, and returns None to have the function called after all.
    """
    tabulate: Callable[..., Any] | None = None
    """Like `lower`, for real bytes and the floats made from them. The cache gets the call first."""
    is_fresh: bool = False
    """Whether the result is always in new memory."""
    takes_lists: bool = False
    """Whether the kernel takes a list of numbers as an array."""
    max_arguments: int = ANY_NUMBER
    """How many arguments may be passed by position. The next would be written to, as `out` is."""
    guard: Guard | None = None
    """The functions that it calls in turn."""
    returns: Returns = Returns.VIEW
    """What the analysis may assume of the result. `is_fresh` and `reads_file` imply `NEW`."""
    requires: tuple[Only, ...] = ()
    """The conditions under which `effect` holds."""
    inspects: str | None = None
    """The one special method that it calls, or "", if it reads no argument's contents."""
    steps: tuple[str, ...] = ()
    """The image steps that it performs, as `explain()` names them."""
    owner: type | None = None
    """The class of which it is a method."""
    is_checked: bool = False
    """Whether its examples have been tried against the installed library in this process."""
    lowers_real_values: bool = False
    """Whether `lower` is also called without a proxy or an image, while there is a cache."""

    @functools.cached_property
    def package(self) -> str:
        return self.name.partition(".")[0]

    @functools.cached_property
    def is_builtin(self) -> bool:
        """Whether it is part of Python."""
        return self.package in sys.stdlib_module_names or self.package in vars(builtins)

    @functools.cached_property
    def is_numpy(self) -> bool:
        """Whether only NumPy's code runs if it gets nothing but arrays and constants."""
        return self.name.startswith(("numpy.", "operator."))

    @functools.cached_property
    def reads_file(self) -> bool:
        return self.effect is not None and self.effect.reads_file is not None

    @functools.cached_property
    def writes(self) -> bool:
        """Whether it is called to change its first argument."""
        effect = self.effect
        return effect is not None and effect is not ADVANCES and effect.writes_to == 0

    @functools.cached_property
    def gives_new_memory(self) -> bool:
        return self.is_fresh or self.returns is Returns.NEW or self.reads_file

    @functools.cached_property
    def copies_images(self) -> bool:
        """Whether its result never refers to an image that it gets."""
        return self.gives_new_memory or self.name.startswith("numpy.")

    @functools.cached_property
    def is_traceable(self) -> bool:
        """Whether the cache may skip it. Most of Python's own functions are too quick for that."""
        if self.effect not in _TRACEABLE or self.returns is Returns.STATE:
            return False
        is_method = self.owner is not None and self.owner.__module__ != "builtins"
        return not self.is_builtin or self.is_fresh or is_method

    def turn_off(self) -> None:
        """Forget all that the entry says, so that its function may do anything."""
        self.effect = self.kernel = self.batched = self.lower = self.tabulate = None
        self.is_traceable = self.reads_file = False

    def allows(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> bool:
        """Return whether the effect holds for a call whose arguments may be proxies."""
        if len(arguments) > self.max_arguments or not _UNTRACED_KEYWORDS.isdisjoint(keywords):
            return False
        for name, position, values in self.requires:
            is_given = position is not None and position < len(arguments)
            value = arguments[position or 0] if is_given else keywords.get(name, _ABSENT)
            if value is not _ABSENT and not (type(value) in _SIMPLE and value in values):
                return False
        return True


OPS: dict[int, Op] = {}
"""The entries, by the id of the function."""
METHODS: dict[str, dict[type, Op]] = {}
"""The entries of methods, by name and class."""
PROPERTY_NAMES: set[str] = set()
"""The names of the properties that have entries."""
CLASSES: set[type] = set()
"""The classes that have entries. Their operators and properties have no effects."""
_BY_CLASS: dict[tuple[type, int], Op] = {}
LOWERING_GUARDS: list[Guard] = []
"""The functions that those with a `lower` would have called."""
FAILED_LIBRARIES: dict[str, str] = {}
"""The libraries whose entries could not be loaded, each with the error."""


def define(owner: Any, names: str, effect: Effect | None = PURE, **details: Any) -> list[Op]:
    """Add an entry for each of those functions that the installed module or class has."""
    prefix = getattr(owner, "__name__", "").lstrip("_")
    if isinstance(owner, type) and owner.__module__ != "builtins":
        prefix = f"{package_of(owner)}.{prefix}"
    ops = []
    for name in names.split():
        if (function := getattr(owner, name, None)) is not None and is_unpatched(function, owner):
            op = Op(f"{prefix}.{name}".removeprefix("builtins."), function, effect, **details)
            if isinstance(function, np.ufunc):
                op.max_arguments = function.nin
            ops.append(op)
            OPS[id(function)] = op
            if inspect.isdatadescriptor(function):
                op.function = cast(Any, function).__get__
                PROPERTY_NAMES.add(name)
            elif isinstance(owner, type):
                op.owner = owner
                METHODS.setdefault(name, {}).setdefault(owner, op)
    return ops


def when_imported(module: str, add_entries: Callable[[Any], object]) -> None:
    """Have a function called with a submodule, once the user's program has imported that."""
    _awaited.setdefault(module, []).append(add_entries)


def define_later(module: str, names: str, effect: Effect = UNLOOPED, **details: Any) -> None:
    """Add entries for a submodule's functions, once the user's program has imported it."""
    when_imported(module, lambda owner: define(owner, names, effect, **details))


def define_methods(kinds: Iterable[Any], names: str, effect: Effect | None, **details: Any) -> None:
    """Add entries that only the analysis reads, for those methods of exactly those classes.

    A method that classes inherit can so have another effect for each. None stands for a class that
    the installed library lacks.
    """
    for kind in filter(None, kinds):
        CLASSES.add(kind)
        for name in names.split():
            function = inspect.getattr_static(kind, name, None)
            if function is not None and is_library(function):
                label = f"{package_of(kind)}.{kind.__name__}.{name}"
                op = Op(label, function, effect, owner=kind, **details)
                METHODS.setdefault(name, {})[kind] = _BY_CLASS[kind, id(function)] = op


def find(function: Any, kind: type | None) -> Op | None:
    """Return the entry for a call whose first argument is of that class."""
    return (_BY_CLASS.get((kind, id(function))) if kind else None) or OPS.get(id(function))


def methods_named(name: str, arguments: int, of_arrays: bool) -> list[Op]:
    """Return the entries that a method of an unknown class may have, given so many arguments."""

    def fits(kind: type, op: Op) -> bool:
        code = getattr(op.function, "__code__", None)
        takes_them = not code or code.co_flags & inspect.CO_VARARGS or arguments <= code.co_argcount
        return bool(takes_them) and (not of_arrays or package_of(kind) in ("numpy", "torch"))

    return [op for kind, op in METHODS.get(name, {}).items() if fits(kind, op)]


def may_be_method(name: str) -> bool:
    """Return whether a class with entries has a method of that name."""
    return name in METHODS or any(inspect.isroutine(getattr(x, name, None)) for x in CLASSES)


def add_lowering(owner: Any, names: str, lower: Callable[..., Any], role: str = "lower") -> None:
    """Give existing entries a `lower`, or a `tabulate`, for another library's values."""
    for name in names.split():
        if (op := OPS.get(id(getattr(owner, name, None)))) is not None:
            setattr(op, role, lower)


def load() -> None:
    """Load the entries of each library in use. One whose internals have changed gets none."""
    for library, module in [x for x in _unloaded.copy().items() if x[0] in sys.modules]:
        before, lowerings = dict(OPS), [op.lower for op in OPS.values()]
        guards = len(LOWERING_GUARDS)
        try:
            importlib.import_module(f"stoker.compiler.libraries.{module}")
        except Exception as error:
            FAILED_LIBRARIES[library] = f"{type(error).__name__}: {error}"
            OPS.clear()
            OPS.update(before)
            for op, lower in zip(before.values(), lowerings, strict=True):
                op.lower = lower
            del LOWERING_GUARDS[guards:]
        _unloaded.pop(library, None)
    for module in _awaited.copy().keys() & sys.modules.keys():
        for add in _awaited.pop(module, ()):
            add(sys.modules[module])


def lowerings_hold() -> bool:
    """Whether no function that a lowering stands for has been replaced."""
    load()
    return all(guard.holds() for guard in LOWERING_GUARDS)
