"""The epoch numbers that `loader.epochs` yields, across a resume. Runs in the trainer."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from stoker import torch_internals
from stoker.engine.sampling.epoch import EpochRun
from stoker.engine.sampling.sampler_tree import SamplerTree
from stoker.plan.state import State
from stoker.warn import StokerWarning, warn_user


class Numbering:
    """Drives `loader.epochs`, and records the epoch number in states."""

    def __init__(self) -> None:
        self._next: int | None = 0
        """The current epoch, or else the next one. None if a loaded state has no number."""
        self._is_pending = False
        """Whether `_next` is a loaded state's, and no loop has resumed from it yet."""
        self._is_used = False
        self._begun_in: int | None = None
        """The epoch of the latest iterator or loaded state."""
        self._run: EpochRun | None = None
        self._is_loaded = False
        """Whether a state was loaded in this epoch, as to roll back, and has yet to be used."""
        self.is_driving = False
        self._was_listed = False
        """Whether the latest loop gave its numbers with no `iter()` between them."""
        self._resumed: EpochRun | None = None
        """An iterator outside the loop that has used up a state from inside it."""

    def _known(self) -> int:
        if self._next is None:
            raise ValueError(
                "The loaded state has no epoch number, since it was not saved inside "
                "loader.epochs(). Resume this run with range(saved_epoch, n)."
            )
        return self._next

    def epochs(self, loader: DataLoader[Any], count: int) -> Iterator[int]:
        self._known()
        self._is_used, resumed, self._resumed = True, self._resumed, None
        if resumed is not None and not resumed.finished:
            warn_user(
                "The loaded state was used up by an iter() outside loader.epochs(), as by a look "
                "at one batch, so the run does not go on where it stopped. Call load_state_dict() "
                "after that iter().",
                StokerWarning,
            )
        return self._numbers(loader, count)

    def _numbers(self, loader: DataLoader[Any], count: int) -> Iterator[int]:
        if not self._is_pending:
            self._next, self._begun_in = 0, None
        elif self._known() == count and self._begun_in is None:
            self._is_pending = False  # the state is from this loop's end
        try:
            while (epoch := self._known()) < count:
                _set_epoch(loader, epoch)
                self.is_driving, self._is_loaded = True, False
                yield epoch
                self._was_listed = self._run is None and not self._is_loaded
                self._next = self._known() + (not self._is_loaded)
        finally:
            self.is_driving = False
            if self._begun_in == self._next and self._run is not None and self._run.finished:
                self._next = self._known() + 1

    def note_iter(self, run: EpochRun, warn: Callable[[str], None]) -> None:
        if self._was_listed and not self.is_driving:
            self._is_used = False
            warn(
                "loader.epochs() was run to its end before any batch was read, as by list(), so "
                "set_epoch is not called between epochs and states have no epoch number. Loop over "
                "it directly. For a progress bar, use tqdm(loader.epochs(n), total=n)."
            )
        if self._is_loaded and self._is_used and not self.is_driving:
            self._resumed = run
        self._was_listed = False
        self._is_pending &= not self.is_driving
        self._begun_in = self._next if self.is_driving else None
        self._run, self._is_loaded = run if self.is_driving else None, False

    def stamp(self, state: State | None) -> tuple[State | None, int | None]:
        """Return the state to store, and the epoch that a resumed run is to begin with."""
        if not self._is_used or self._next is None:
            return state, None
        if state is None:
            return None, self._next
        if self._begun_in == self._next:
            return state, self._next + state.complete
        # The loop has moved on, so whatever that iterator left unread is not wanted.
        return dataclasses.replace(state, complete=True), self._next

    def load(self, state: State | None, number: int | None) -> None:
        self._is_used, self._was_listed, self._resumed = number is not None, False, None
        if number is None and state is None:
            number = 0
        elif number is None and state and state.epoch_start.sampler_epoch is not None:
            number = state.epoch_start.sampler_epoch + state.complete
        self._next, self._run, self._is_loaded = number, None, True
        self._is_pending = True
        self._begun_in = None if state is None or state.complete else number


def _set_epoch(loader: DataLoader[Any], epoch: int) -> None:
    """Call `set_epoch` on the outermost sampler that has it, which tells those inside it."""
    streams = [loader.dataset] * torch_internals.is_stream(loader)
    outer = loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None), loader.sampler
    inner = SamplerTree(torch_internals.index_sampler(loader), loader.dataset).samplers.values()
    sampler: Any = next((x for x in (*streams, *outer, *inner) if hasattr(x, "set_epoch")), None)
    if sampler is not None:
        sampler.set_epoch(epoch)
