"""A batch's last steps, into pinned memory or onto a device. Runs in the trainer.

They are made ready on the engine's only thread, while the training step before runs.
"""

import copy
import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

import torch
from torch.nn.utils.rnn import PackedSequence

from stoker import torch_internals
from stoker.engine.config import RuntimeConfig
from stoker.introspect import walk
from stoker.metrics import Metrics, clock


class Stage(Protocol):
    def submit(self, batch: Any) -> Callable[[], Any]:
        """Begin on a batch. Calling the result, in the trainer's thread, finishes it."""

    def close(self) -> None: ...


DEPTH = 2
"""How many batches are begun before their turn is over: the one that is due, and the next."""


class Pinner:
    """Pins into torch's own pinned memory, which guards the user's non-blocking copies."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "stoker-pin", _prepare_pinning, (device,))

    def submit(self, batch: Any) -> Callable[[], Any]:
        return self._thread.submit(torch_internals.pin, batch).result

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _use_one_core() -> None:
    torch.set_num_threads(1)


def _prepare_pinning(device: int) -> None:
    _use_one_core()
    torch.accelerator.set_device_index(device)


def map_tensors(batch: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy of the batch's containers, of whatever class, around other tensors."""
    if type(batch) is list and all(type(item) is torch.Tensor for item in batch):
        return [function(item) for item in batch]
    replacements: dict[int, Any] = {}
    for _, value in walk.walk({"batch": batch}, functools.partial(walk.parts, longest=None)):
        if id(value) in replacements:
            continue
        if isinstance(value, torch.Tensor):
            replacements[id(value)] = function(value)
        elif isinstance(value, PackedSequence):
            replacements[id(value.batch_sizes)] = value.batch_sizes  # they belong on the CPU
        elif next(walk.parts(value, None), None) is None:
            replacements[id(value)] = value
    return copy.deepcopy(batch, replacements)


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for the process, since the allocator reuses a block only on its own stream."""
    return torch.cuda.Stream(device)


def can_pin(tensor: torch.Tensor) -> bool:
    """`pin_memory` refuses an expanded tensor, and may lose a subclass's attributes."""
    is_dense = type(tensor) is torch.Tensor and torch_internals.is_dense(tensor)
    return is_dense and 0 not in tensor.stride()


class CudaCopier:
    """A side stream. Everything that touches CUDA is here, so the rest runs without a GPU."""

    def __init__(self, device: torch.device) -> None:
        index = torch.cuda.current_device() if device.index is None else device.index
        self._device = torch.device("cuda", index)
        self._stream = _side_stream(self._device)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_cpu:
            return tensor  # see `claim`
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            locked = tensor.pin_memory() if can_pin(tensor) else tensor
            return locked.to(self._device, non_blocking=True)

    def wait(self) -> None:
        self._stream.synchronize()

    def claim(self, tensor: torch.Tensor) -> torch.Tensor:
        """In the trainer's thread, whose stream also orders a tensor that was on a GPU already."""
        if not tensor.is_cuda:
            return tensor
        if tensor.device != self._device:
            return tensor.to(self._device)
        # The memory belongs to the side stream. Once the user drops the batch, the next copy could
        # take it while a kernel that is still queued on the user's stream has yet to read it.
        stream = torch.cuda.current_stream(self._device)
        for part in torch_internals.dense_parts(tensor):
            part.record_stream(stream)
        return tensor


class PlainCopier:
    """Any other device: the copy is made at delivery, in the trainer's thread."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor

    def wait(self) -> None:
        pass

    def claim(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._device.type == "mps" and tensor.dtype in (torch.float64, torch.complex128):
            raise TypeError(
                f"device='mps' cannot hold the batch's {tensor.dtype} tensor. default_collate "
                "makes those from Python's and NumPy's floats: return float32 instead."
            )
        return tensor.to(self._device)


class DevicePrefetcher:
    def __init__(self, copier: CudaCopier | PlainCopier, metrics: Metrics, *, ahead: bool) -> None:
        self._copier, self._metrics = copier, metrics
        self._thread = ThreadPoolExecutor(1, "stoker-copy", _use_one_core) if ahead else None

    def submit(self, batch: Any) -> Callable[[], Any]:
        if self._thread is None:
            return lambda: self._claim(self._copy(batch))
        future: Future[Any] = self._thread.submit(self._copy, batch)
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
        return map_tensors(batch, self._copier.claim)

    def close(self) -> None:
        if self._thread is not None:
            self._thread.shutdown(wait=False, cancel_futures=True)


class _PinNow:
    def submit(self, batch: Any) -> Callable[[], Any]:
        return functools.partial(torch_internals.pin, batch)

    def close(self) -> None:
        pass


def copier_for(device: torch.device) -> CudaCopier | PlainCopier:
    return CudaCopier(device) if device.type == "cuda" else PlainCopier(device)


def stage_for(config: RuntimeConfig, metrics: Metrics, *, ahead: bool) -> Stage | None:
    """Without `ahead`, batches are loaded at their turn, so there is nothing for a thread to do."""
    if config.device is not None:
        return DevicePrefetcher(copier_for(config.device), metrics, ahead=ahead)
    if config.pin:
        return Pinner() if ahead else _PinNow()
    return None
