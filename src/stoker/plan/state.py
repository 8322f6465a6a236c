"""The stored format of a loader's state. Runs in the trainer.

A state is a dict of text, numbers, lists and dicts, so it loads with `weights_only=True` and as
JSON. Keys that other code adds at the top level are ignored.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

FORMAT = 1


class Bookmark(NamedTuple):
    """A place in a sampler or a stream: load `state` if there is one, then pass over batches."""

    state: str | None = None
    since: int = 0
    ended: bool = False
    random: str | None = None
    """For a stream that is replayed: the generators' states at its start."""


@dataclass
class Opening:
    """What it takes to call `iter()` on the sampler again with the same result."""

    random: str
    """The generators' states from just before `iter()`."""
    sampler_epoch: int | None
    draws_seed: bool
    iterates_twice: bool
    in_blocks: bool
    base_seed: int = 0
    iterations: int = 1
    """How many `iter()` calls this base seed has served."""


@dataclass
class State:
    opening: Opening
    fit: dict[str, Any]
    """What must be the same in the loader that goes on in mid-epoch."""
    rank: int
    delivered: int
    """Every batch below this number has been delivered."""
    also_delivered: list[int]
    complete: bool
    sampler: Bookmark
    witness: str | None = None
    """A digest of the indices of batch `delivered - 1`, to check a replay against."""
    streams: list[Bookmark] = field(default_factory=list)
    next_stream: int = 0
    donor: str | None = None
    """The indices that would fill an emptied batch."""


def _digest(epoch: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(epoch, sort_keys=True).encode())


def to_dict(state: State | None) -> dict[str, Any]:
    epoch = state and vars(state) | {
        "opening": vars(state.opening).copy(),
        "fit": dict(state.fit),
        "sampler": list(state.sampler),
        "streams": [list(bookmark) for bookmark in state.streams],
    }
    return {"stoker_format": FORMAT, "epoch": epoch, "digest": _digest(epoch)}


def from_dict(stored: object) -> State | None:
    """None stands for a loader that had not begun."""
    if not isinstance(stored, Mapping) or type(stored.get("stoker_format")) is not int:
        raise ValueError(
            "This is not a state of a stoker loader. Pass what its state_dict() returned; "
            "torchdata's states cannot be loaded. The loader is unchanged."
        )
    if stored["stoker_format"] != FORMAT:
        raise ValueError(
            f"This state has format {stored['stoker_format']}, and this stoker reads format "
            f"{FORMAT}. Upgrade stoker to load it. The loader is unchanged."
        )
    try:
        epoch = stored["epoch"]
        if _digest(epoch) != stored["digest"]:
            raise ValueError("its digest does not match")
        if epoch is None:
            return None
        parts: dict[str, Any] = {
            "opening": Opening(**epoch["opening"]),
            "sampler": Bookmark(*epoch["sampler"]),
            "streams": [Bookmark(*bookmark) for bookmark in epoch["streams"]],
            "fit": dict(epoch["fit"]),
            "also_delivered": list(epoch["also_delivered"]),
        }
        return State(**dict(epoch) | parts)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(
            f"This loader state is damaged ({error!r}). Load an earlier checkpoint, or leave the "
            "loader's state out to start the epoch afresh. The loader is unchanged."
        ) from None


def misfit(saved: Mapping[str, Any], present: Mapping[str, Any]) -> str | None:
    for name, value in present.items():
        if saved.get(name) != value:
            return f"its {name} is {saved.get(name)}, and this loader's is {value}"
    return None
