"""Every private name of torch and Python that stoker relies on. Any process."""

import contextlib
import ctypes
import functools
import multiprocessing.process
import multiprocessing.resource_tracker
import multiprocessing.spawn
import os
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.reduction import ForkingPickler
from typing import Any, TypeVar, cast

import torch
from torch._utils import KeyErrorMessage
from torch.utils.data import DataLoader, IterDataPipe, MapDataPipe, dataloader
from torch.utils.data._utils import collate, pin_memory, worker

Function = TypeVar("Function", bound=Callable[..., Any])

BaseIterator = dataloader._BaseDataLoaderIter
collate_module: Any = collate
collate_registry: dict[Any, Callable[..., Any]] = collate.default_collate_fn_map
collate_tensors: Callable[..., torch.Tensor] = collate.collate_tensor_fn
collate_by: Callable[..., Any] = collate.collate
pin: Callable[[Any], Any] = pin_memory.pin_memory
profiling: Callable[[], bool] = torch._C._autograd._profiler_enabled
unquoted_key: Callable[[str], str] = KeyErrorMessage
process_reducers: dict[type, Callable[[Any], Any]] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]
_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"
OWN_HOOKS = *_HOOKS, "_compiled_call_impl", "_call_impl"
GLOBAL_HOOKS = tuple(f"_global{name}" for name in _HOOKS)


def _module_call() -> object:
    """Return the method that runs a module's hooks, or a unique object if they cannot be found."""
    missing, own, module = object(), vars(torch.nn.Module()), vars(torch.nn.modules.module)
    has_hooks = own.keys() >= set(_HOOKS) and module.keys() >= set(GLOBAL_HOOKS)
    return getattr(torch.nn.Module, "_call_impl", missing) if has_hooks else missing


module_call = _module_call()


def untraced(function: Function) -> Function:
    """Keep `torch.compile` from tracing the function and everything that it calls.

    `torch.compiler.disable` does the same, but imports Dynamo, which takes over a second, and adds
    a wrapper to each call. A mark on the code object costs neither.
    """
    try:
        frames: Any = torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    except (AttributeError, TypeError):  # torch 2.6 cannot mark the callees
        return _disabled_once_dynamo_is_imported(function)
    vars(function)["_torchdynamo_disable"] = True  # so that a traced caller does not inline it
    return function


def _disabled_once_dynamo_is_imported(function: Function) -> Function:
    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        chosen = torch.compiler.disable(function) if "torch._dynamo" in sys.modules else function
        return chosen(*arguments, **keywords)

    return cast(Function, call)


def only_forwards(module: torch.nn.Module) -> bool:
    """Return whether calling the module does nothing but call its `forward`."""
    return getattr(type(module), "_call_impl", None) is module_call and not (
        any(map(vars(module).get, OWN_HOOKS))
        or any(map(vars(torch.nn.modules.module).get, GLOBAL_HOOKS))
    )


def index_sampler(loader: DataLoader[Any]) -> Iterable[Any]:
    return loader._index_sampler  # type: ignore[no-any-return]


def is_batched(loader: DataLoader[Any]) -> bool:
    return bool(loader._auto_collation)


def is_stream(loader: DataLoader[Any]) -> bool:
    return loader._dataset_kind == dataloader._DatasetKind.Iterable


def is_datapipe(dataset: object) -> bool:
    return isinstance(dataset, (IterDataPipe, MapDataPipe))


def is_unpatched(kind: type) -> bool:
    """Return whether each method of one of torch's classes is the one that its module defined."""
    space = vars(sys.modules[kind.__module__])
    methods = (getattr(kind, name, None) for name in ("__getitem__", "__getitems__", "__len__"))
    return all(getattr(method, "__globals__", None) is space for method in filter(None, methods))


def has_unpatched_collate() -> bool:
    """Return whether `default_collate` treats plain data as torch's own entries do."""
    return has_unpatched_entries() and collate_registry.get(torch.Tensor) is collate_tensors


def has_unpatched_entries() -> bool:
    """Return the same as `has_unpatched_collate`, ignoring the entry for tensors."""
    entries = [x for x in collate_registry.items() if x[0] is not torch.Tensor]
    return _are_collates_own(collate.collate, *entries)


@functools.lru_cache(8)
def _are_collates_own(function: Any, *entries: tuple[Any, Any]) -> bool:
    # Importing tensordict adds entries for its own classes, which no plain value matches.
    others = [
        entry
        for kind, entry in entries
        if not getattr(kind, "__module__", "").startswith("tensordict.")
    ]
    return all(getattr(x, "__globals__", None) is vars(collate) for x in (function, *others))


_MODE_READERS = "_len_torch_function_stack", "_len_torch_dispatch_stack", "_get_default_device"
MODE_READERS = [getattr(torch._C, name, object) for name in _MODE_READERS]
NO_MODES = [0, 0, "cpu"]
"""What `MODE_READERS` return while no mode is on. One that torch has renamed never does."""


def has_modes() -> bool:
    """Return whether this thread has a mode that sees, and may change, each tensor operation.

    A default device is such a mode. The older `set_default_tensor_type` is not, but counts too.
    """
    return [read() for read in MODE_READERS] != NO_MODES


def function_modes() -> list[Any]:
    """Return this thread's torch function modes, outermost first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(at) for at in range(count)] if count else []


def set_function_modes(modes: Iterable[Any]) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


@contextlib.contextmanager
def without_modes() -> Iterator[None]:
    """Run tensor operations as if no function, dispatch or inference mode were on."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch.inference_mode(False),
    ):
        yield


def kernel_settings() -> list[tuple[Callable[[], Any], Callable[[Any], Any]]]:
    """Return a getter and a setter for each setting that chooses among the CPU's kernels."""
    core: Any = torch._C
    settings = [(core._get_mkldnn_enabled, core._set_mkldnn_enabled)]
    if not hasattr(core, "_get_fp32_precision_getter"):
        return [*settings, (core._get_float32_matmul_precision, core._set_float32_matmul_precision)]
    pair = core._get_fp32_precision_getter, core._set_fp32_precision_setter
    for step in "matmul", "conv":
        settings.append(
            (functools.partial(pair[0], "mkldnn", step), functools.partial(pair[1], "mkldnn", step))
        )
    return settings


def uses_ipc_memory() -> bool:
    """Return whether a tensor here uses GPU memory that another process has allocated."""
    # `rebuild_cuda_tensor` lists such storages by (handle, offset). No other key has that form.
    opened = list(torch.multiprocessing.reductions.shared_cache.items())
    return any(type(x) is tuple and type(x[0]) is bytes and not y.expired() for x, y in opened)


def loads_specially() -> bool:
    """Return whether `torch.load` has non-default settings, such as more classes or `mmap`."""
    config = sys.modules.get("torch.utils.serialization.config")  # torch 2.6 has none
    is_forced = any(f"TORCH_FORCE_{x}WEIGHTS_ONLY_LOAD" in os.environ for x in ("", "NO_"))
    classes = (x[0] if type(x) is tuple else x for x in torch.serialization.get_safe_globals())
    packages = {str(getattr(x, "__module__", "")).partition(".")[0] for x in classes}
    has_more = not sys.stdlib_module_names.issuperset(packages - {"torch", "torchvision"})
    return is_forced or has_more or bool(config and config.load.mmap)


def reported_length(loader: DataLoader[Any]) -> int | None:
    """Return the length that an iterable dataset reported, if `len(loader)` has been called."""
    return loader._IterableDataset_len_called


def numpy_seed(base_seed: int, worker_id: int) -> list[int]:
    return worker._generate_state(base_seed, worker_id)  # type: ignore[no-any-return]


def set_worker_info(worker_id: int, count: int, seed: int, dataset: Any) -> None:
    info = worker.WorkerInfo(id=worker_id, num_workers=count, seed=seed, dataset=dataset)
    worker._worker_info = info


def clear_worker_info() -> None:
    worker._worker_info = None


def untyped(storage: torch.TypedStorage) -> torch.UntypedStorage:
    return storage._untyped_storage


def typed(storage: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def is_dense(tensor: torch.Tensor) -> bool:
    """Return whether a storage, offset, shape and strides fully describe the tensor's values."""
    return tensor.layout is torch.strided and not tensor.is_nested and not tensor.is_quantized


def is_plain(tensor: torch.Tensor) -> bool:
    return tensor.is_cpu and is_dense(tensor)


def is_flat(tensor: torch.Tensor) -> bool:
    """Return whether copying a plain tensor's bytes is enough to copy the tensor."""
    return tensor.is_contiguous() and not (
        tensor.requires_grad or tensor.is_conj() or tensor.is_neg()
    )


def version(tensor: torch.Tensor) -> int:
    """Return how often the tensor was changed in place, as far as autograd knows."""
    return 0 if tensor.is_inference() else tensor._version


def wraps_tensors(tensor: torch.Tensor) -> bool:
    """Return whether the tensor's class runs its own operations, and so may have no memory."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def owns_storage_alone(tensor: torch.Tensor) -> bool:
    """Return whether no other tensor, and no NumPy array, can reach the tensor's memory."""
    if not hasattr(torch._C, "_storage_Use_Count"):  # torch 2.6 has it only when built for CUDA
        return False
    storage = tensor.untyped_storage()
    users = torch._C._storage_Use_Count(storage._cdata)  # the tensor, and the object above
    return users == 2 and tensor._use_count() == 1 and storage.resizable()  # type: ignore[attr-defined]


def _references(samples: list[Any], key: Any) -> tuple[int, int]:
    whole = sys.getrefcount(samples[-1])
    return whole, whole if key is None else sys.getrefcount(samples[-1][key])


def _counts_when_alone() -> tuple[int, int] | None:
    """Return the reference counts of an unshared sample, which differ between Python versions.

    Return None if the counts would not reveal another holder.
    """
    field = object()
    sample = [object()]
    alone, held = _references([[object()]], 0), _references([sample], 0)
    return alone if alone[0] < held[0] and alone[1] < _references([[field]], 0)[1] else None


_ALONE = _counts_when_alone()


def is_unreferenced(samples: list[Any], key: Any) -> bool:
    """Return whether only the list holds its last sample, and only that sample its field `key`."""
    return _references(samples, key) == _ALONE


def dense_parts(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the dense tensors that hold a tensor's memory."""
    if tensor.layout is torch.sparse_coo:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if tensor.layout is torch.jagged:
        jagged: Any = tensor
        return [x for x in (jagged.offsets(), jagged.lengths(), jagged.values()) if x is not None]
    return [tensor.values()] if tensor.is_nested else [tensor]


def shared_name(storage: torch.UntypedStorage) -> tuple[bytes, bytes, int]:
    return storage._share_filename_cpu_()  # type: ignore[no-any-return]


def open_shared_name(manager: bytes, name: bytes, size: int) -> torch.UntypedStorage:
    """Open a shared storage without taking a reference, and keep it from being finalized."""
    storage = torch.UntypedStorage._new_shared_filename_cpu(manager, name, size)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(storage))
    return storage._shared_decref()  # type: ignore[return-value]


def shared_descriptor(storage: torch.UntypedStorage) -> tuple[int, int]:
    return storage._share_fd_cpu_()  # type: ignore[no-any-return]


def open_shared_descriptor(descriptor: int, size: int) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_fd_cpu(descriptor, size)  # type: ignore[attr-defined,no-any-return]


def interpreter_flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def use_tracker(descriptor: int) -> None:
    multiprocessing.resource_tracker._resource_tracker._fd = descriptor  # type: ignore[attr-defined]


@contextlib.contextmanager
def importing_main() -> Iterator[None]:
    """Make multiprocessing refuse to start processes from the script's top level."""
    state = vars(multiprocessing.current_process())
    state["_inheriting"] = True
    try:
        yield
    finally:
        del state["_inheriting"]


def is_importing_main() -> bool:
    return "_inheriting" in vars(multiprocessing.current_process())


def allow_children() -> None:
    """Let a bare fork start processes, even if it came from a daemon that has some of its own."""
    multiprocessing.current_process()._config.pop("daemon", None)  # type: ignore[attr-defined]
    multiprocessing.process._children = set()  # type: ignore[attr-defined]


def keep_finalizers_from_forks() -> None:
    """Keep the existing `weakref.finalize` calls from running when a fork of this process exits."""
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False


_spawning = threading.Lock()


def spawn_apart(process: Any, *, imports_main: bool) -> None:
    """Start a spawned process that multiprocessing does not track, so the caller must end it.

    Without `imports_main`, the child does not import the script, which may have no `__main__`
    guard. multiprocessing offers no option for that.
    """
    thread = threading.get_ident()

    def prepare(name: str) -> dict[str, Any]:
        data = original(name)
        if not imports_main and threading.get_ident() == thread:
            return {key: x for key, x in data.items() if not key.startswith("init_main")}
        return data

    with _spawning:
        original = multiprocessing.spawn.get_preparation_data
        multiprocessing.spawn.get_preparation_data = prepare
        try:
            process._popen = process._Popen(process)
        finally:
            multiprocessing.spawn.get_preparation_data = original
    process._sentinel = process._popen.sentinel
    del process._target, process._args, process._kwargs
