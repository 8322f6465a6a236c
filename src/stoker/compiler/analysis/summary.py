"""What reading a sample may do, and the questions that this answers. Any process."""

import dataclasses
from typing import Any

import torch

from stoker import torch_internals
from stoker.compiler.analysis.values import is_plain
from stoker.introspect import generators, walk


@dataclasses.dataclass
class Summary:
    """The effects of every branch of `__getitem__`, and of all the code that it may call."""

    dataset: Any
    unknown: list[str] = dataclasses.field(default_factory=list)
    """The steps that may do anything, such as calls with no entry. A proof ends at the first."""
    writes: bool = False
    """Whether it changes state, even if only on first use."""
    draws: bool = False
    waits: bool = False
    reads_files: bool = False
    is_external: bool = False
    """Whether it depends on something outside the program, as `Effect.is_external` defines."""
    has_quick_calls: bool = False
    steps: dict[str, None] = dataclasses.field(default_factory=dict)
    """The image steps that it reaches, in order."""
    paths: dict[str, None] = dataclasses.field(default_factory=dict)
    """The files that it reads, where their names are known."""
    data: dict[int, Any] = dataclasses.field(default_factory=dict)
    """The objects of the state that it computes with, by id."""

    @property
    def is_stateless(self) -> bool:
        """Whether a sample leaves nothing behind for the next, so that any worker may read it."""
        if self.unknown or self.writes:
            return False
        used = {key for key, value in self.data.items() if generators.is_owned(value)}
        seeded = generators.find_used({"dataset": self.dataset}).values() if used else ()
        return used <= set(map(id, seeded))

    @property
    def only_reads(self) -> bool:
        """Whether no sample can change a file or wait for a change, so files may be read early."""
        return not (self.unknown or self.writes or self.waits)

    def suits_threads(self, *, glance: bool = False) -> bool:
        """Return whether samples wait, and are the same on any thread and in any order.

        With `glance`, only the first items of each container are checked, so it is a guess.
        """
        has_effects = self.unknown or self.writes or self.draws
        if has_effects or self.reads_files or self.is_external or not self.waits:
            return False
        if torch_internals.has_modes() or torch.is_autocast_enabled("cpu"):
            return False  # these hold for one thread only
        return all(is_plain(x, walk.SHORT if glance else None) for x in self.data.values())
