"""Checks that a device exists, and how much free memory it has. Runs in the trainer."""

from typing import Any

import torch

from stoker.system import limits

_IS_TORCH_2_7_OR_LATER = torch.__version__ >= "2.7"  # this takes a millisecond in a new worker


def check_device(given: Any) -> torch.device:
    """Return the device, or raise `ValueError` if it does not exist.

    This creates no context on the device, though counting the devices may start their driver.
    """
    try:
        device = torch.device("cuda", given) if type(given) is int else torch.device(given)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f'device must be a torch.device or a name such as "cuda:0", not {given!r}.'
        ) from error
    if device.type not in ("cpu", "meta"):
        count = getattr(getattr(torch, device.type, None), "device_count", int)()
        if (device.index or 0) >= count:
            raise ValueError(
                f"device={given!r} does not exist: torch {torch.__version__} sees {count} "
                f"{device.type} devices here. Check the driver, the build of torch and "
                "CUDA_VISIBLE_DEVICES, or name another device."
            )
    return device


def free_bytes(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return int(torch.cuda.mem_get_info(device)[0] + cached)
    return limits.free_memory() if device.type in ("cpu", "mps") else None


def built_accelerator() -> torch.device | None:
    """Return the kind of accelerator that torch was built for, without starting its driver."""
    if _IS_TORCH_2_7_OR_LATER:
        return torch.accelerator.current_accelerator()
    # Before torch 2.7, the call above counts the devices, after which no fork can use them.
    built = {
        "cuda": torch.backends.cuda.is_built(),
        "xpu": bool(getattr(torch.version, "xpu", None)),
        "mps": torch.backends.mps.is_built(),
    }
    return next((torch.device(kind) for kind, is_built in built.items() if is_built), None)
