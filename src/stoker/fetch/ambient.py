"""The settings of a thread that can change what a dataset computes. Runs in the trainer.

A worker keeps those that it started with, while the training loop changes its own at will. So the
trainer goes back to a worker's for each batch that it loads itself.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker import torch_internals

_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
_SMALLEST_NORMAL = sys.float_info.min


class Ambient(NamedTuple):
    default_dtype: torch.dtype
    grad: bool
    autocast: torch.dtype | None
    flushes_denormals: bool
    numpy_errors: dict[str, Any]
    modes: list[Any]
    """torch's function modes, such as a default device."""

    @classmethod
    def current(cls) -> "Ambient":
        return cls(
            torch.get_default_dtype(),
            torch.is_grad_enabled(),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            _SMALLEST_NORMAL / 2 == 0,
            dict(np.geterr()),
            torch_internals.function_modes(),
        )

    @classmethod
    def of_worker(cls, *, forked: bool) -> "Ambient":
        """Return the settings of a worker that starts now. A spawned one gets only the dtype."""
        if forked:
            return cls.current()
        return cls(torch.get_default_dtype(), True, None, False, _NUMPY_ERRORS, [])

    def applied(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which this thread has these settings."""
        before = self.current()
        return contextlib.nullcontext() if before == self else self._instead_of(before)

    @contextlib.contextmanager
    def _instead_of(self, before: "Ambient") -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            change: Any
            for change, old, new in (
                (torch_internals.set_function_modes, before.modes, self.modes),
                (torch.set_default_dtype, before.default_dtype, self.default_dtype),
                (torch.set_grad_enabled, before.grad, self.grad),
                (torch.set_flush_denormal, before.flushes_denormals, self.flushes_denormals),
            ):
                if old != new:
                    undo.callback(change, old)
                    change(new)
            if before.autocast != self.autocast:
                undo.enter_context(torch.autocast("cpu", self.autocast, self.autocast is not None))
            undo.enter_context(np.errstate(**self.numpy_errors))
            yield
