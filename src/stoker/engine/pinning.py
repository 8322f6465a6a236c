"""Copying batches into pinned memory. Runs in the trainer, and owns the engine's only thread."""

import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch.utils.data import DataLoader

from stoker import torch_internals


def wants_pinning(loader: DataLoader[Any]) -> bool:
    """Whether `pin_memory` is set and possible. Warns where torch does."""
    if not loader.pin_memory:
        return False
    if loader.pin_memory_device:
        warnings.warn(
            f"pin_memory_device is deprecated, so {loader.pin_memory_device!r} is ignored and "
            "memory is pinned for the current accelerator.",
            stacklevel=5,
        )
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is None or not torch.accelerator.is_available():
        reason = "no accelerator is found"
    elif accelerator.type == "mps":
        reason = "not supported on MPS"
    else:
        return True
    warnings.warn(f"'pin_memory' argument is set as true but {reason}: not pinning.", stacklevel=5)
    return False


class Pinner:
    """Pins into torch's own pinned memory, which guards the user's non-blocking copies."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "stoker-pin", _prepare_thread, (device,))

    def submit(self, batch: Any) -> Future[Any]:
        return self._thread.submit(torch_internals.pin, batch)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _prepare_thread(device: int) -> None:
    torch.set_num_threads(1)
    torch.accelerator.set_device_index(device)
