"""The stored format of a loader's state. Runs in the trainer.

A state is a dict of text, numbers, lists and dicts, so it loads with `weights_only=True` and as
JSON. Keys that other code adds at the top level are ignored. Every later release reads
format 1, whose keys are:

- `stoker_format`: 1.
- `epoch`: the seed, the generators' states before `iter()`, what was delivered, the sampler's and
  the streams' own states, and digests of the streams' batches. None before the first epoch.
- `digest`: a hash of `epoch`.

These optional keys each have a version and a digest of their own:

- `sampler_history`: the samplers' epochs, and their attributes that have changed.
- `loop`: the epoch that `epochs()` yields first.
- `seeds`: the state of the generator that later epochs' seeds come from, and under Lightning each
  rank's seed.
- `progress`: how the epoch is and was divided among ranks, how many batches the streams have
  delivered, and WebDataset's seeds.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xxhash import xxh3_64_hexdigest

FORMAT = 1
_HISTORY_VERSION = 1
"""The version of the optional key `sampler_history`. A reader ignores a later version."""
_LOOP_VERSION = 1
"""The version of the optional key `loop`."""
_SEEDS_VERSION = 1
"""The version of the optional key `seeds`."""
_PROGRESS_VERSION = 1
"""The version of the optional key `progress`."""


class Misfit(Exception):
    """A state cannot be resumed in this loader. The message gives the reason."""


class Cursor(NamedTuple):
    """A position in a sampler or a stream: load `state` if any, then skip `since` batches."""

    state: str | None = None
    since: int = 0
    ended: bool = False
    random: str | None = None
    """A stream's generator states before the skipped batches."""
    witness: str | None = None
    """A digest of a stream's skipped batches."""
    seeds: str | None = None
    """The seeds with which a WebDataset pipeline shuffled the skipped batches."""

    @property
    def is_replayed(self) -> bool:
        """Whether a stream gets here by being read again from its start."""
        return self.since > 0 and not self.state


class History(NamedTuple):
    """A sampler attribute over time. A value is a number, a container's digest, or None."""

    first: Any
    """The value before any epoch."""
    opening: Any
    """The value just before this epoch's `iter()`."""
    latest: Any
    """The value when the state was taken."""


class Division(NamedTuple):
    """How an epoch, or the rest of it, is divided among ranks. The fields' names are stored."""

    replicas: int
    rank: int
    batch_size: int
    drop_last: bool
    remainder: str | None
    """What the sampler does where samples do not divide evenly, as `ChunkSampler` names it."""
    in_order: bool
    delivered: int = 0
    """How many batches each rank had delivered when this division ended."""
    witness: str | None = None
    """A digest of the indices of the last of those batches, on `rank`."""


@dataclass
class EpochStart:
    """The facts needed to call `iter()` on the sampler again with the same result."""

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
    epoch_start: EpochStart
    fit: dict[str, Any]
    """The facts that a loader must match to resume in mid-epoch."""
    rank: int
    delivered: int
    """Every batch below this number has been delivered."""
    also_delivered: list[int]
    complete: bool
    sampler: Cursor
    witness: str | None = None
    """A digest of the indices of batch `delivered - 1`, to check a replay against."""
    streams: list[Cursor] = field(default_factory=list)
    next_stream: int = 0
    donor: str | None = None
    """The indices that would fill an emptied batch."""
    history: dict[str, History] = field(default_factory=dict)
    """The samplers' epochs and their attributes that have changed, by path."""
    generator: str | None = None
    """The state of the generator that base seeds are drawn from, when this state was taken."""
    rank_seeds: list[int] = field(default_factory=list)
    """Each rank's base seed for this epoch under Lightning, or a single one if all are equal."""
    division: Division | None = None
    """How the sampler divides the epoch, if other ranks' shares can be worked out."""
    earlier: list[Division] = field(default_factory=list)
    """The divisions that this epoch had before. `delivered` counts batches of what they left."""
    stream_batches: int = 0
    """How many batches the streams have delivered in this epoch. Older states have 0."""


def _digest(epoch: Any) -> str:
    return xxh3_64_hexdigest(json.dumps(epoch, sort_keys=True).encode())


def _write(state: State) -> dict[str, Any]:
    """Return the stored form. Its keys and list orders are the format, and must not change."""

    def cursor(one: Cursor) -> list[Any]:
        return [one.state, one.since, one.ended, one.random]

    witnesses = [one.witness for one in state.streams]
    return ({"stream_witnesses": witnesses} if any(witnesses) else {}) | {
        "opening": {
            "random": state.epoch_start.random,
            "sampler_epoch": state.epoch_start.sampler_epoch,
            "draws_seed": state.epoch_start.draws_seed,
            "iterates_twice": state.epoch_start.iterates_twice,
            "in_blocks": state.epoch_start.in_blocks,
            "base_seed": state.epoch_start.base_seed,
            "iterations": state.epoch_start.iterations,
        },
        "fit": dict(state.fit),
        "rank": state.rank,
        "delivered": state.delivered,
        "also_delivered": list(state.also_delivered),
        "complete": state.complete,
        "sampler": cursor(state.sampler),
        "witness": state.witness,
        "streams": [cursor(one) for one in state.streams],
        "next_stream": state.next_stream,
        "donor": state.donor,
    }


def _read(epoch: Mapping[str, Any], history: Mapping[str, Any], seeds: Mapping[str, Any]) -> State:
    def cursor(state: str | None, since: int, ended: bool, random: str | None = None) -> Cursor:
        return Cursor(state=state, since=since, ended=ended, random=random)

    opening, streams = epoch["opening"], [cursor(*items) for items in epoch["streams"]]
    witnesses = epoch.get("stream_witnesses", [None] * len(streams))
    return State(
        epoch_start=EpochStart(
            random=opening["random"],
            sampler_epoch=opening["sampler_epoch"],
            draws_seed=opening["draws_seed"],
            iterates_twice=opening["iterates_twice"],
            in_blocks=opening["in_blocks"],
            base_seed=opening["base_seed"],
            iterations=opening["iterations"],
        ),
        fit=dict(epoch["fit"]),
        rank=epoch["rank"],
        delivered=epoch["delivered"],
        also_delivered=list(epoch["also_delivered"]),
        complete=epoch["complete"],
        sampler=cursor(*epoch["sampler"]),
        witness=epoch["witness"],
        streams=[one._replace(witness=x) for one, x in zip(streams, witnesses, strict=True)],
        next_stream=epoch["next_stream"],
        donor=epoch.get("donor"),
        history={
            path: History(first=first, opening=at_opening, latest=latest)
            for path, (first, at_opening, latest) in history.items()
        },
        generator=seeds.get("generator"),
        rank_seeds=list(seeds.get("ranks", ())),
    )


def _write_progress(state: State) -> dict[str, Any]:
    return {
        "division": state.division and state.division._asdict(),
        "earlier": [one._asdict() for one in state.earlier],
        "stream_batches": state.stream_batches,
        "stream_seeds": {str(at): one.seeds for at, one in enumerate(state.streams) if one.seeds},
    }


def _read_progress(state: State, progress: Mapping[str, Any]) -> None:
    if division := progress.get("division"):
        state.division = Division(**division)
    state.earlier = [Division(**one) for one in progress.get("earlier", ())]
    state.stream_batches = progress.get("stream_batches", 0)
    seeds = progress.get("stream_seeds", {})
    state.streams = [one._replace(seeds=seeds.get(str(at))) for at, one in enumerate(state.streams)]


def to_dict(state: State | None, number: int | None = None) -> dict[str, Any]:
    """Return the dict that users store. `number` is the epoch that `loader.epochs` resumes at."""
    epoch = state and _write(state)
    stored = {"stoker_format": FORMAT, "epoch": epoch, "digest": _digest(epoch)}
    if state and state.history:
        values = {path: [x.first, x.opening, x.latest] for path, x in state.history.items()}
        part = {"version": _HISTORY_VERSION, "attributes": values, "digest": _digest(values)}
        stored["sampler_history"] = part
    if state and (state.generator or state.rank_seeds):
        seeds = {"generator": state.generator, "ranks": list(state.rank_seeds)}
        stored["seeds"] = {"version": _SEEDS_VERSION, "sources": seeds, "digest": _digest(seeds)}
    if state and any((progress := _write_progress(state)).values()):
        part = {"version": _PROGRESS_VERSION, "facts": progress, "digest": _digest(progress)}
        stored["progress"] = part
    if number is not None:
        stored["loop"] = {"version": _LOOP_VERSION, "epoch": number, "digest": _digest(number)}
    return stored


def _verified(stored: Mapping[str, Any], key: str) -> Any:
    if _digest(stored[key]) != stored["digest"]:
        raise ValueError("its digest does not match")
    return stored[key]


def _optional(stored: Mapping[str, Any], name: str, version: int, key: str) -> Any:
    """Return an optional part's contents, which are empty if it is absent or of a later version."""
    part = stored.get(name)
    return _verified(part, key) if isinstance(part, Mapping) and part["version"] == version else {}


def number_in(stored: Mapping[str, Any]) -> int | None:
    """Return the epoch number in a state that `from_dict` has accepted, if it has one."""
    part = stored.get("loop")
    is_ours = isinstance(part, Mapping) and part.get("version") == _LOOP_VERSION
    return int(_verified(stored["loop"], "epoch")) if is_ours else None


def from_dict(stored: object) -> State | None:
    """Read a stored state. Return None for the state of a loader that had not begun."""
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
        number_in(stored)
        if (epoch := _verified(stored, "epoch")) is None:
            return None
        history = _optional(stored, "sampler_history", _HISTORY_VERSION, "attributes")
        state = _read(epoch, history, _optional(stored, "seeds", _SEEDS_VERSION, "sources"))
        _read_progress(state, _optional(stored, "progress", _PROGRESS_VERSION, "facts"))
        return state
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
