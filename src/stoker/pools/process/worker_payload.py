"""A spec, with the settings of torch that a forked worker would have inherited.

`of` runs in the trainer, and `unpack` in a worker that was not forked from it.
"""

from typing import Any

import torch

from stoker import torch_internals
from stoker.fetch.spec import FetchSpec

WorkerPayload = tuple[FetchSpec, torch.dtype, dict[Any, Any]]


def of(spec: FetchSpec) -> WorkerPayload:
    return spec, torch.get_default_dtype(), dict(torch_internals.collate_registry)


def unpack(payload: WorkerPayload) -> FetchSpec:
    spec, dtype, registry = payload
    torch.set_default_dtype(dtype)
    torch_internals.collate_registry.clear()
    torch_internals.collate_registry.update(registry)
    return spec
