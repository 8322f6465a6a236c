"""Copying batches into pinned memory. Runs in the trainer, on the engine's only thread."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from stoker import torch_internals


class Pinner:
    """Pins into torch's own pinned memory, which guards the user's non-blocking copies."""

    depth = 2
    """How many batches are made ready before their turn."""

    def __init__(self) -> None:
        device = torch.accelerator.current_device_index()
        self._thread = ThreadPoolExecutor(1, "stoker-pin", _prepare_thread, (device,))

    def submit(self, batch: Any) -> Callable[[], Any]:
        """Begin on a batch. Calling the result finishes it."""
        return self._thread.submit(torch_internals.pin, batch).result

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)


def _prepare_thread(device: int) -> None:
    torch.set_num_threads(1)
    torch.accelerator.set_device_index(device)
