"""What counts as a library, and whose code stoker reads. Any process."""

import functools
import importlib.machinery
import os
import sys
import sysconfig
import types
from typing import Any

from stoker.introspect import walk

_STDLIB = os.path.join(sysconfig.get_path("stdlib"), "")
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_OPAQUE = sys.stdlib_module_names | {"numpy", "torch", "pandas", "PIL", "h5py"}
"""The compiler knows these packages by their registry entries alone, and never follows them."""
_FOLLOWED = {"PIL.ImageOps", "torch.utils.data.dataset"}
_FOLLOWED |= {"torch.nn.modules.container", "torch.nn.modules.linear"}
"""The modules in those packages that are plain enough to follow all the same."""
_LIBRARIES = _OPAQUE | {
    *("scipy", "pyarrow", "lmdb", "sklearn", "stoker", "matplotlib", "ray", "requests"),
    *("torchvision", "torchaudio", "timm", "transformers", "tokenizers", "datasets"),
    *("cv2", "skimage", "imageio", "albumentations", "monai", "librosa", "soundfile"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "accelerate"),
    *("psutil", "tqdm", "rich", "click", "yaml", "omegaconf", "einops", "requests", "pytest"),
    *("huggingface_hub", "safetensors", "typing_extensions"),
    *("torch_geometric", "albucore", "pydantic", "pydantic_core", "nibabel", "av"),
    *("sympy", "networkx", "numba", "fsspec"),
}
"""The packages that are not the user's code. No search for state or generators reads them."""
_DATASETS = "torch.utils.data.dataset", "torchvision.datasets.", "timm.data.dataset"
"""The modules of libraries whose code the analysis reads as it does the user's."""


def module_of(code: Any) -> str:
    """Return the module of a function, a class, or an object's class. A module is its own."""
    kind = type(code)
    if kind is types.FunctionType:  # a wrapper can copy `__module__`, but not its globals
        return str(code.__globals__.get("__name__"))
    if issubclass(kind, types.ModuleType):
        return str(code.__name__)
    has_own = issubclass(kind, type) or kind.__name__ == "cython_function_or_method"
    return str((code if has_own else kind).__module__)


def package_of(code: Any) -> str:
    return module_of(code).partition(".")[0]


@functools.lru_cache(4096)
def _is_library_package(package: str, file: str) -> bool:
    # The user's own `datasets.py` is not the library of that name.
    installed = not file or is_installed(file) or package == "stoker"
    return package in _LIBRARIES and installed


def is_library(code: Any) -> bool:
    """Whether a function, a class or a module belongs to a library, and not to the user."""
    package = package_of(code)
    space = walk.instance_dict(sys.modules.get(package)) or {}
    return _is_library_package(package, space.get("__file__") or "")


@functools.cache
def is_followed(module: str) -> bool:
    """Whether the compiler may rewrite the functions of that module."""
    return module in _FOLLOWED or module.partition(".")[0] not in _OPAQUE


def is_unpatched(function: Any, owner: Any = None) -> bool:
    """Whether a function that was found on `owner` is a library's own, and no replacement."""
    function = function.__func__ if type(function) is types.MethodType else function
    package = package_of(function)
    is_own = package in _OPAQUE or package == "torchvision" or package == package_of(owner)
    return is_own and type(function).__module__ != "functools"


def is_analysed(function: Any) -> bool:
    """Return whether the analysis follows a function: the user's code, and libraries' datasets."""
    if type(function) is not types.FunctionType:
        return False
    if (module := module_of(function)).startswith(_DATASETS) or not is_library(function):
        return True
    is_dataset = "Dataset" in function.__qualname__ or ".readers." in module
    return is_dataset and is_followed(module) and package_of(function) != "stoker"


@walk.remembered
def library_base(kind: type) -> type:
    """Return a class or its nearest base that is a library's, or that is not written in Python."""
    return next(x for x in kind.__mro__ if is_library(x) or not _is_python_class(x))


def _is_python_class(kind: type) -> bool:
    return "__module__" in vars(kind) and not any(
        type(x) in (types.WrapperDescriptorType, types.MethodDescriptorType)
        for x in vars(kind).values()
    )


def file_of(name: str) -> str | None:
    path = (walk.instance_dict(sys.modules.get(name)) or {}).get("__file__")
    return path if isinstance(path, str) else None


def is_installed(path: str) -> bool:
    """Return whether the path lies in the standard library or a folder of installed packages."""
    return path.startswith(_STDLIB) or not _PACKAGE_FOLDERS.isdisjoint(path.split(os.sep))


def is_users(name: object) -> bool:
    """Return whether the name is the script's, or that of a module that is not installed."""
    if not isinstance(name, str) or name.partition(".")[0] == "stoker":
        return False
    return name in ("__main__", "__mp_main__") or _is_users_file(file_of(name))


@functools.cache
def _is_users_file(path: str | None) -> bool:
    return (
        path is not None
        and path.endswith(tuple(importlib.machinery.all_suffixes()))
        and os.path.dirname(path) != ""  # torch.ops claims to come from "_ops.py"
        and not is_installed(path)
    )
