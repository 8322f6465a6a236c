"""A batch's last steps, into pinned memory or onto a device. Runs in the trainer.

With workers, a thread pins or copies the next batch while the training step runs.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from stoker import torch_internals
from stoker.engine.config import RuntimeConfig
from stoker.engine.containers import map_tensors
from stoker.fetch.native_threads import libraries
from stoker.metrics import Metrics, clock
from stoker.threads import ThreadPool


class DeviceStage(Protocol):
    def submit(self, batch: Any) -> Callable[[], Any]:
        """Start on a batch, and return a function that finishes it in the trainer's thread."""

    def close(self) -> None: ...


DEPTH = 2
"""How many batches are in the stage at once: the one that is due, and the next."""


def _copying_thread(name: str) -> ThreadPool:
    """Return a thread whose copies use one core, and leave the others to the workers.

    `torch.set_num_threads` would also set the count of each thread that has yet to run a parallel
    operation, the trainer's included. OpenMP's own count is for one thread, except in Microsoft's.
    """
    # Searched here: on another thread, the search can deadlock with an import or a fork.
    runtimes = [x for x in libraries() if x.user_api == "openmp" and x.prefix != "vcomp"]

    def use_one_core() -> None:
        torch.get_num_threads()  # a thread's first call takes up the process's count
        for runtime in runtimes:
            runtime.set_num_threads(1)

    thread = ThreadPool(1, name)
    thread.submit(use_one_core)
    return thread


class Pinner:
    """Pins into torch's own pinned memory, which guards the user's non-blocking copies."""

    def __init__(self) -> None:
        self._device = torch.accelerator.current_device_index()
        self._thread = _copying_thread("stoker-pin")

    def submit(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(self._pin, batch).result

    def _pin(self, batch: Any) -> Any:
        torch.accelerator.set_device_index(self._device)
        return torch_internals.pin(batch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Return the process's one copy stream. The allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)


def _is_simple(tensor: torch.Tensor) -> bool:
    """Whether the tensor is one block of memory that `record_stream` can guard, with no gradient.

    torch implements `record_stream` for no sparse, nested or quantized tensor.
    """
    is_one_block = torch_internals.is_dense(tensor) and not torch_internals.wraps_tensors(tensor)
    return is_one_block and not tensor.requires_grad


def _can_pin(tensor: torch.Tensor) -> bool:
    """Whether pinning is safe. It refuses an expanded tensor, and may lose a subclass's state."""
    return type(tensor) is torch.Tensor and 0 not in tensor.stride()


class CudaCopier:
    """Copies on a side stream. All CUDA calls are here, so the rest runs without a GPU."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self.device = torch.device("cuda", index)
        self._stream = _side_stream(self.device)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """Begin to copy a simple CPU tensor. Any other is left to `claim`."""
        if not (tensor.is_cpu and _is_simple(tensor)):
            return tensor
        with torch.cuda.device(self.device), torch.cuda.stream(self._stream):
            locked = tensor.pin_memory() if _can_pin(tensor) else tensor
            return locked.to(self.device, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()

    def claim(self, tensor: torch.Tensor) -> torch.Tensor:
        """Hand the tensor to the trainer's stream, or copy it there. Runs in that thread."""
        if tensor.device != self.device or not _is_simple(tensor):
            return tensor.to(self.device)
        # The memory belongs to the side stream. Once the user drops the batch, the next copy could
        # take it while a kernel that is still queued on the user's stream has yet to read it.
        tensor.record_stream(torch.cuda.current_stream(self.device))
        return tensor


class DevicePrefetcher:
    """Copies a batch to a CUDA device: with `ahead` on a thread, and otherwise at its turn."""

    def __init__(self, copier: CudaCopier, metrics: Metrics, *, ahead: bool) -> None:
        self._copier, self._metrics = copier, metrics
        self._thread = _copying_thread("stoker-copy") if ahead else None

    def submit(self, batch: Any) -> Callable[[], Any]:
        if self._thread is None:
            return lambda: self._claim(self._copy(batch))
        future = self._thread.submit(self._copy, batch)
        return lambda: self._claim(future.result())

    def _copy(self, batch: Any) -> Any:
        started = clock()
        try:
            return map_tensors(batch, self._copier.copy)
        finally:
            # `batch` holds its buffers until this returns, so none is reused under a copy.
            self._copier.wait()
            self._metrics.record_device_copy(clock() - started)

    def _claim(self, batch: Any) -> Any:
        return map_tensors(batch, self._copier.claim, self._copier.device)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False, cancel_futures=True)


class _SynchronousStage:
    """Does all the work when the batch is delivered, in the trainer's thread."""

    def __init__(self, finish: Callable[[Any], Any]) -> None:
        self._finish = finish

    def submit(self, batch: Any) -> Callable[[], Any]:
        return functools.partial(self._finish, batch)

    def close(self) -> None:
        pass


def _moved(device: torch.device, metrics: Metrics, batch: Any) -> Any:
    def move(tensor: torch.Tensor) -> torch.Tensor:
        if device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError(
                f"device='mps' cannot hold the batch's {tensor.dtype} tensor. default_collate "
                "makes those from Python's and NumPy's floats: return float32 instead."
            )
        return tensor.to(device)

    started = clock()
    batch = map_tensors(batch, move, device)
    metrics.record_device_copy(clock() - started)
    return batch


def copier_for(device: torch.device) -> CudaCopier | None:
    """Return a background copier for the device, or None if the device has none."""
    return CudaCopier(device) if device.type == "cuda" else None


def stage_for(config: RuntimeConfig, metrics: Metrics, *, ahead: bool) -> DeviceStage | None:
    """Return the stage that pins or moves batches, if any. It uses a thread only with `ahead`."""
    if config.device is not None:
        if (copier := copier_for(config.device)) is not None:
            return DevicePrefetcher(copier, metrics, ahead=ahead)
        return _SynchronousStage(functools.partial(_moved, config.device, metrics))
    if config.pin:
        return Pinner() if ahead else _SynchronousStage(torch_internals.pin)
    return None
