"""The example inputs of registry entries, and the check that runs them at first use. Any process.

The check is of an entry's effect. A kernel is compared with the library on real samples instead,
for each new combination of types and shapes, which no fixed example could cover.
"""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.columns import same
from stoker.compiler.errors import Mismatch
from stoker.compiler.registry import Op, Returns

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def inputs_for(op: Op) -> dict[str, Any]:
    """Return the values that an example may name. `x` and `y` are tensors for torch's functions.

    The tests add `text_file`, `image_file`, `sound_file` and the like, for readers.
    """
    x, y = np.arange(1, 25, dtype=np.float32).reshape(2, 3, 4)[:, ::-1].copy() % 7 + 0.5
    values: dict[str, Any] = {"np": np, "torch": torch, "i": 2, "name": "a b"}
    if (pillow := sys.modules.get("PIL.Image")) is not None and "image" in op.examples:
        values["image"] = pillow.fromarray(np.arange(144, dtype=np.uint8).reshape(6, 8, 3))
    arrays = {"x": x, "y": y}
    if "wave" in op.examples:
        arrays["wave"] = np.sin(np.arange(4096, dtype=np.float32))
    if "pixels" in op.examples:
        arrays["pixels"] = np.arange(192, dtype=np.uint8).reshape(8, 8, 3)
    if "grey" in op.examples:
        arrays["grey"] = np.arange(64, dtype=np.uint8).reshape(8, 8) % 7
    if op.name.startswith(("torch", "functional", "v2")):
        return values | {name: torch.from_numpy(array) for name, array in arrays.items()}
    return values | arrays


def argument_lists(op: Op) -> list[str]:
    """Return the text of each example's arguments."""
    return [text.strip() for text in op.examples.split(";")] if op.examples else []


def calls(op: Op, **more: Any) -> Iterator[Arguments]:
    """Yield each example as new arguments. A function may refuse some of its entry's examples."""
    for text in argument_lists(op):
        yield eval(f"_arguments({text})", inputs_for(op) | more | {"_arguments": _arguments})


def _arguments(*given: Any, **named: Any) -> Arguments:
    return given, named


def check(op: Op) -> None:
    """Turn the entry off and raise `Mismatch`, unless its effect holds on an example."""
    op.is_checked = True
    if op.examples and (fault := _fault(op)):
        op.turn_off()
        raise Mismatch(f"{op.name} of the installed library {fault}")


def _fault(op: Op) -> str | None:
    assert op.effect is not None
    for given, named in calls(op):
        again, before = copy.deepcopy((given, given))
        try:
            result = op.function(*given, **named)
        except Exception:
            continue
        kept = [at for at in range(len(given)) if at != op.effect.writes_to]
        if not all(same(given[at], before[at]) for at in kept):
            return "changes an argument"
        if op.returns is Returns.NEW and any(_shares_memory(result, x) for x in given):
            return "returns a view of an argument"
        return None if same(result, op.function(*again, **named)) else "gives varying results"
    return "takes none of its examples"


def _shares_memory(*values: Any) -> bool:
    arrays = [x.numpy() if type(x) is torch.Tensor else x for x in values]
    return all(type(x) is np.ndarray for x in arrays) and np.shares_memory(arrays[0], arrays[1])
