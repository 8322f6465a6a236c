"""Spells out a change of settings in the terms of whatever builds the loader. Any process."""

from collections.abc import Mapping

from stoker.sizes import format_arguments

_TORCHS = {"num_workers", "persistent_workers", "multiprocessing_context", "in_order"}
_LIBRARIES = {
    "transformers": ("TrainingArguments", {name: f"dataloader_{name}" for name in _TORCHS}),
    "timm": ("create_loader()", {name: name for name in ("num_workers", "persistent_workers")}),
    "ultralytics": ("train()", {"num_workers": "workers"}),
}
"""What takes a library's options, and its names for those of torch's that it passes on."""


def can_apply(change: Mapping[str, object], builder: str) -> bool:
    """Whether the loader's builder has a way to make this change."""
    return builder not in _LIBRARIES or change.keys() & _TORCHS <= _LIBRARIES[builder][1].keys()


def how_to_apply(change: Mapping[str, object], builder: str) -> str:
    """Return an instruction such as "pass num_workers=2 to the loader"."""
    if builder == "stoker":
        return f"pass {format_arguments(change)} to the loader"
    target, names = _LIBRARIES.get(builder) or ("the loader", {name: name for name in _TORCHS})
    ours = {name: x for name, x in change.items() if name not in _TORCHS or x == "auto"}
    theirs = {names[name]: x for name, x in change.items() if name not in ours}
    parts = [f"pass {format_arguments(theirs)} to {target}"] * bool(theirs)
    parts += [f"pass {format_arguments(ours)} to stoker.patch()"] * bool(ours)
    return ", and ".join(parts)
