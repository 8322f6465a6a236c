"""Where the epochs after a resumed one get their seeds. Runs in the trainer.

An epoch's base seed is drawn from the loader's `generator`, or else from torch's global one. The
global one belongs to the training loop, so loading a state must not move it. `UnbrokenGenerator`
works out where it would be instead. Under Lightning, a `SeedSeries` does without it.
"""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch.utils.data import DataLoader

from stoker import ranks
from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.sampling.sampler import LoaderSampler
from stoker.fetch.seeding import may_borrow_generators
from stoker.plan import keys, plain
from stoker.plan.state import EpochStart, State

_MAX_WORDS = 1 << 27  # about a second of searching
_MAX_CHUNK = 1 << 18
_MARK_WORDS = 4


def _generator_at(state: torch.Tensor) -> torch.Generator:
    generator = torch.Generator("cpu")
    generator.set_state(state)
    return generator


def _draw(generator: torch.Generator, words: int) -> bytes:
    drawn = torch.empty(words, dtype=torch.int32, device="cpu").random_(generator=generator)
    return drawn.numpy().tobytes()


def seeded_alike(generator: torch.Generator, state: torch.Tensor) -> bool:
    """Return whether the state is that of a generator with the same seed, on such a device."""
    other = torch.Generator(generator.device)
    try:
        other.set_state(state)
    except RuntimeError:
        return False
    return other.initial_seed() == generator.initial_seed()


def advance_like(
    state: torch.Tensor, before: torch.Tensor, after: torch.Tensor
) -> torch.Tensor | None:
    """Return `state` after as many draws as lead from `before` to `after`, or None if none do."""
    if torch.equal(before, after):
        return state
    leader, follower, goal = _generator_at(before), _generator_at(state), _generator_at(after)
    if leader.initial_seed() != goal.initial_seed():
        return None
    # The follower stays `_MARK_WORDS` behind the leader, at the start of the window.
    mark, window = _draw(goal, _MARK_WORDS), _draw(leader, _MARK_WORDS)
    searched, chunk = 0, 64
    while searched < _MAX_WORDS:
        window = window[-len(mark) :] + _draw(leader, chunk)
        if (place := window.find(mark)) >= 0:
            _draw(follower, place // 4)
            return follower.get_state()
        _draw(follower, chunk)
        searched, chunk = searched + chunk, min(2 * chunk, _MAX_CHUNK)
    return None


class UnbrokenGenerator:
    """The state that torch's global generator would have if the run had not been stopped.

    This is the saved state, advanced by as many draws as the program has made since it resumed. It
    is given up when the program seeds or restores the global generator itself.
    """

    _waiting: ClassVar["weakref.WeakSet[UnbrokenGenerator]"] = weakref.WeakSet()
    """The instances whose run has yet to go on."""

    def __init__(self) -> None:
        self._saved: torch.Tensor | None = None
        self._state: torch.Tensor | None = None
        self._seen = torch.get_rng_state()
        """The global generator's real state, at the moment that `_state` stands for."""

    @classmethod
    def loaded(cls, state: torch.Tensor | None) -> "UnbrokenGenerator":
        """Return the instance for a loaded state. The loaders of one checkpoint share it."""
        alike = (
            x for x in cls._waiting if x._saved is None or state is None or x._saved.equal(state)
        )
        cls._waiting.add(one := next(alike, None) or cls())
        if state is not None:
            one._saved = one._state = state
            one._seen = torch.get_rng_state()
        return one

    def go_on(self, *, is_final: bool) -> None:
        """Count draws from here on, since earlier ones belong to the program's setup.

        After a call with `is_final`, the run is under way, and all draws count.
        """
        if self._state is not None and self._saved is not None:
            now, generator = torch.get_rng_state(), torch.default_generator
            has_new_seed = not any(seeded_alike(generator, x) for x in (self._seen, self._state))
            if has_new_seed or torch.equal(now, self._saved):
                self._state = None
            if self in self._waiting:
                self._seen = now
        if is_final:
            self._waiting.discard(self)

    def _update(self) -> torch.Tensor | None:
        if self._state is not None:
            seen, self._seen = self._seen, torch.get_rng_state()
            self._state = advance_like(self._state, seen, self._seen)
        return self._state

    def state(self) -> torch.Tensor:
        return torch.get_rng_state() if (state := self._update()) is None else state

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Draw from the unbroken run's state, and advance the real generator by as much."""
        if not may_borrow_generators() or (before := self._update()) is None:
            yield
            return
        torch.set_rng_state(before)
        try:
            yield
        finally:
            after = torch.get_rng_state()
            real = advance_like(self._seen, before, after)
            # A sampler that seeds the generator would have left the real one the same way.
            self._state, self._seen = (None, after) if real is None else (after, real)
            torch.set_rng_state(self._seen)


class SeedSeries:
    """Every rank's base seed, where each epoch's follows from that of the epoch before.

    A single rank's state can then hold all the seeds, and the trainer's draws do not affect them.
    """

    def __init__(self, seeds: list[int]) -> None:
        self.seeds = seeds if len(set(seeds)) > 1 else seeds[:1]

    def seed_of(self, rank: int) -> int:
        return self.seeds[rank % len(self.seeds)]

    def advance(self) -> None:
        self.seeds = [keys.derived_seed(seed, "next epoch", 0) for seed in self.seeds]


class SeedSource:
    """Gives each epoch of a loader its seed, and carries the seeds' source through a state."""

    def __init__(self) -> None:
        self.series: SeedSeries | None = None
        """The series in use under Lightning, or after loading a state that was saved there."""
        self.unbroken = UnbrokenGenerator()
        self._last_seed: int | None = None
        self._is_reseeded = False
        """Whether the program puts the global generator in the same state for every epoch."""

    def open_epoch(self, sampling: LoaderSampler, start: EpochStart, streams: int) -> EpochRun:
        """Begin a new epoch, with the seed that it would have in an unbroken run."""
        if not start.in_blocks:
            return EpochRun.fresh(sampling, start, streams)
        seed = None
        if self.series is not None:
            self.series.advance()
            seed = self.series.seed_of(ranks.rank_and_world()[0])
        with self.unbroken.installed():
            run = EpochRun.fresh(sampling, start, streams, seed)
        self._is_reseeded, self._last_seed = start.base_seed == self._last_seed, start.base_seed
        return run

    def stamp(self, state: State, run: EpochRun) -> State:
        """Add to the state what the seeds of later epochs depend on."""
        sampling = run.sampling
        if (generator := sampling.owned.get("generator")) is None:
            if state.epoch_start.in_blocks and not self._is_reseeded:
                state.generator = plain.dumps({"torch": self.unbroken.state()})
        # While the sampler still draws from it, only a replay leaves it in the right place.
        elif (state.complete and run.queue.ended) or not sampling.shares_generator:
            state.generator = plain.dumps({"generator": generator.get_state()})
        if self.series is not None:
            state.rank_seeds = list(self.series.seeds)
        return state

    def load(self, loader: DataLoader[Any], state: State | None) -> str | None:
        """Adopt a loaded state. Return a warning if this rank's seeds are not in it."""
        self.unbroken, self.series = UnbrokenGenerator(), None
        if state is None:  # this loader had not begun, but another of the checkpoint may have
            self.unbroken = UnbrokenGenerator.loaded(None)
        if state is None or not state.epoch_start.in_blocks:
            return None
        rank, generator = ranks.rank_and_world()[0], loader.generator or torch.default_generator
        if state.rank_seeds:
            self.series = SeedSeries(state.rank_seeds)
            state.epoch_start.base_seed = self.series.seed_of(rank)
        self._is_reseeded, self._last_seed = not state.generator, state.epoch_start.base_seed
        name = "torch" if generator is torch.default_generator else "generator"
        opening = plain.loads(state.epoch_start.random).get(name)
        is_alike = state.rank == rank or (opening is not None and seeded_alike(generator, opening))
        if is_alike and name == "torch" and state.generator:
            self.unbroken = UnbrokenGenerator.loaded(plain.loads(state.generator).get(name))
        # On another number of ranks, there is no unbroken run to be equal to.
        if is_alike or state.rank_seeds or state.fit["world size"] != ranks.rank_and_world()[1]:
            return None
        return (
            f"The loaded state is rank {state.rank}'s, whose generator had another seed than this "
            "rank's has, so augmentations differ from an unbroken run's. Save each rank's own."
        )
