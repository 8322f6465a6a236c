"""The library calls whose effects are known. Any other call may keep state. Any process."""

import collections
import inspect
import random
import types
from typing import Any

import numpy as np
import torch
from torch.utils.data import ConcatDataset, StackDataset, Subset, TensorDataset

from stoker.introspect import walk
from stoker.introspect.libraries import is_library


def _names(text: str) -> set[str]:
    return set(text.split())


CHANGE_THEIR_OBJECT = _names(
    """append appendleft extend extendleft insert add update setdefault pop popleft popitem remove
    discard clear move_to_end sort reverse fill thumbnail paste __setitem__ __delitem__"""
)
CHANGE_AN_ARGUMENT = _names(
    "next setattr delattr shuffle copyto rectangle circle line fillPoly polylines putText"
)
MAKE_CONTAINERS = _names(
    "list tuple dict set sorted reversed enumerate zip iter copy items values keys islice filter"
)
MAKE_NEW = _names(
    """deepcopy clone astype tensor array stack cat concatenate tolist item len int float str range
    join format zeros ones full open load loads imread read_image decode_image decode convert"""
)
DRAWS = _names(
    """random rand randn randint randrange integers uniform normal gauss standard_normal beta choice
    choices sample permutation randperm rand_like randn_like default_rng RandomState Random"""
)
TAKE_NO_STREAM = _names("array asarray tensor as_tensor from_numpy int float str __getitem__")
"""These read no file or iterator that they are given."""

ALL = 1000
"""The number of inputs of a function that takes no output."""

_INPUTS = {
    **dict.fromkeys(_names("sum mean std max min any all argmax argmin round abs sqrt exp log"), 1),
    **dict.fromkeys(_names("stack concatenate cvtColor flip"), 1),
    **dict.fromkeys(_names("resize dot matmul take"), 2),
    "clip": 3,
}
"""These only read so many arguments, counting a method's object. A later array is an output."""

_ONLY_READ = (
    MAKE_CONTAINERS
    | MAKE_NEW
    | DRAWS
    | _INPUTS.keys()
    | TAKE_NO_STREAM
    | _names(
        """bool bytes callable divmod hasattr isinstance map print repr slice type __init__ __len__
        sleep getpid get_worker_info floor ceil bisect_left bisect_right
        Path basename dirname exists splitext with_suffix read_bytes read_text
        count index get encode endswith startswith lower upper replace split rsplit strip lstrip
        rstrip zfill splitlines
        arange linspace empty zeros_like ones_like frombuffer ascontiguousarray expand_dims pad
        where roll moveaxis swapaxes transpose permute reshape view flatten ravel squeeze unsqueeze
        repeat contiguous detach numpy to long double half size dim numel clamp div mul sub
        Tensor FloatTensor LongTensor to_numpy
        fromarray crop rotate imdecode default_loader pil_loader to_tensor BytesIO File ZipFile"""
    )
)
_DATA = (np.ndarray, torch.Tensor, random.Random, np.random.RandomState, np.random.Generator)
_DATASETS = ConcatDataset, StackDataset, Subset, TensorDataset
_TRANSFORMS = "torchvision.transforms.", "timm.data.transforms.", "timm.data.auto_augment."
_STATELESS_MODULES = (
    *_TRANSFORMS,
    "torchvision.datasets.vision.",
    "torchvision.datasets.folder.",
    "torchvision.datasets.mnist.",
    "torchvision.datasets.cifar.",
    "pandas.core.",
    "h5py._hl.",
    "PIL.Image.",
    "stoker.data.share.",
    "stoker.data.cache.",
)
_MODULES = torch.nn.Module, torch.nn.Identity, torch.nn.Sequential
_PLAIN = {object, collections.OrderedDict, *walk.CONTAINERS, *_DATASETS, *_MODULES}


def keeps_nothing(owner: Any) -> bool:
    """Whether the library's part of an object is unchanged by indexing, calling or reading it."""
    kind = owner if isinstance(owner, type) else type(owner)
    base = next(x for x in kind.__mro__ if is_library(x) or not _is_python_class(x))
    if walk.own_attributes(owner).get("inplace") is True:
        return False
    is_listed = f"{base.__module__}.".startswith(_STATELESS_MODULES)
    return is_listed or base in _PLAIN or issubclass(base, (*_DATA, *walk.VALUES))


def _is_python_class(kind: type) -> bool:
    return "__module__" in vars(kind) and any(
        type(x) is types.FunctionType or name in ("__dict__", "__slots__")
        for name, x in vars(kind).items()
    )


def inputs_of(function: Any, name: str) -> int | None:
    """How many leading arguments a function only reads, or None if its effects are unknown.

    `function` is None where only the name of a method is known.
    """
    if isinstance(function, np.ufunc):
        return function.nin
    if isinstance(function, type) and issubclass(function, (BaseException, np.number, np.bool_)):
        return ALL
    if f"{getattr(function, '__module__', '')}.".startswith(_TRANSFORMS):
        if "inplace" not in inspect.signature(function).parameters:
            return ALL
        return None if isinstance(function, type) else 0
    if name not in _ONLY_READ or not (function is None or _is_from_library(function)):
        return None
    is_python = getattr(function, "__module__", None) in ("builtins", "math")
    return ALL if is_python else _INPUTS.get(name, ALL)


def _is_from_library(function: Any) -> bool:
    if inspect.isbuiltin(function) or not hasattr(function, "__module__"):
        # OpenCV's functions name no module, and neither do methods, whose object is judged instead.
        module = getattr(function, "__module__", None)
        return module is None or is_library(types.ModuleType(module))
    return function.__module__ is None or is_library(function)
