"""A batch's random draws, made first and in the order of the code as written. Any process.

That order is sample by sample, while a run meets one draw for all samples at a time. So a run is
given the draws of a plan, and checks that it asks for just those. If it asks for others, it goes on
with made-up values to find the new plan, and is then run again.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.batch.columns import Column
from stoker.compiler.batch.specs import Array, ArraySpec, spec_of
from stoker.compiler.errors import Unsupported
from stoker.fetch.seeding import PieceSeeder
from stoker.introspect import generators
from stoker.plan import keys

_GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_MAX_DRAWS = 64
_SCRATCH: dict[type, Callable[[], Any]] = {
    random.Random: lambda: random.Random(0),
    np.random.RandomState: lambda: np.random.RandomState(0),
    np.random.Generator: lambda: np.random.default_rng(0),
    torch.Generator: torch.Generator,
}
_GLOBAL_IDS = {id(one): at for at, one in enumerate(generators.GLOBALS.values())}
_PRIVATE = random.Random, np.random.RandomState, torch.Generator


def generator_behind(method: Any) -> tuple[Any, Any] | None:
    """The function and the generator of a method that is written in C, such as `random.random`."""
    owner = method.__self__
    return (
        (getattr(type(owner), method.__name__, None), owner) if type(owner) in _GENERATORS else None
    )


class Draw(NamedTuple):
    key: Any
    """Equal for equal draws."""
    generator: Any
    make: Callable[[Any], Any]
    """One sample's value, from a generator like that one."""
    of_words: Callable[[Array], Array] | None = None
    """For a draw of torch's that takes one 32-bit word for one number, the words' numbers."""


class Draws:
    def __init__(self, seeder: PieceSeeder | None) -> None:
        self.plan: list[Draw] = []
        self.cursor = 0
        self.asked: list[Draw] = []
        """What this run has asked for so far."""
        self.is_off_plan = False
        self._seeder = seeder
        self._specs: list[ArraySpec | None] = []
        self._columns: list[Column] = []
        self._private: dict[int, Any] = {}
        self._scratch: dict[type, Any] = {}
        self._before: list[tuple[Any, Any]] = []

    def take(self, draw: Draw, size: int, positions: Array | None) -> Column:
        at, self.cursor = self.cursor, self.cursor + 1
        if at == len(self.asked):
            self.asked.append(draw)
        elif self.asked[at].key != draw.key:
            raise Unsupported(
                "samples draw different random numbers", "draw them all before the condition"
            )
        self.is_off_plan |= at >= len(self._columns) or self.plan[at].key != draw.key
        if self.is_off_plan:
            if at >= _MAX_DRAWS:
                raise Unsupported("a sample makes too many draws", "draw them as one array")
            column = Column.of([self._made_up(draw)] * size)
        else:
            column = self._columns[at] if positions is None else self._columns[at].take(positions)
        if column.values is None or column.pack() is not None:
            # Another column over the same array, which a write to it then leaves as it is.
            column = Column.over(column.array(), column.spec)
            column.memory = object()
        return column

    def _made_up(self, draw: Draw) -> Any:
        if (kind := type(draw.generator)) not in self._scratch:
            self._scratch[kind] = _SCRATCH[kind]()
        return draw.make(self._scratch[kind])

    def settle(self) -> bool:
        """Whether the run had the right draws. If not, the plan is now what it asked for."""
        if not self.is_off_plan and len(self.asked) == len(self.plan):
            return True
        self.undo()
        self.plan = self.asked
        self._specs = [spec_of(self._made_up(draw)) for draw in self.plan]
        return False

    def reset(self) -> None:
        """Begin a run that gets only made-up values."""
        self.cursor, self.is_off_plan = 0, False
        self.asked, self._columns, self._before = [], [], []

    def begin(self, number: int, indices: Sequence[Any]) -> None:
        self.reset()
        if not self.plan:
            return
        sources = {id(draw.generator): draw.generator for draw in self.plan}
        used = {key: self.in_use(generator) for key, generator in sources.items()}
        self._before = [(x, generators.state_of(x)) for key, x in sources.items() if used[key] is x]
        spans = [(0, len(indices))] if self._seeder is None else keys.cut(len(indices))
        is_bulk = len(used) == 1 and all(draw.of_words for draw in self.plan) and all(self._specs)
        parts: list[Any] = []
        for piece, (start, stop) in enumerate(spans):
            self.seed(sources.values(), number, piece, indices[start])
            if is_bulk:
                parts.append(
                    self._words(next(iter(used.values())), (stop - start) * len(self.plan))
                )
            else:
                makers = [(draw.make, used[id(draw.generator)]) for draw in self.plan]
                parts += [[make(one) for make, one in makers] for _ in range(start, stop)]
        if is_bulk:
            self._columns = self._of_words(parts, spans, len(indices))
        else:
            self._columns = [Column.of(list(values)) for values in zip(*parts, strict=True)]

    def in_use(self, generator: Any) -> Any:
        """Where each piece is seeded, the global generators are left alone and others stand in."""
        if self._seeder is None or (at := _GLOBAL_IDS.get(id(generator))) is None:
            return generator
        if at not in self._private:
            self._private[at] = _PRIVATE[at]()
        return self._private[at]

    def seed(
        self, sources: Any, number: int, piece: int, first_index: Any, *, real: bool = False
    ) -> None:
        """With `real`, the global generators themselves."""
        if self._seeder is not None:
            name = self._seeder.name(number, piece, first_index)
            for source in sources:
                if (key := self._seeder.key_for(name, source)) is not None:
                    generators.reseed(source if real else self.in_use(source), key)

    def _words(self, generator: torch.Generator, count: int) -> torch.Tensor:
        """Its next words, two in each number. torch has no call for all 32 bits of one."""
        state = generator.get_state() if count % 2 else None
        pairs = torch.empty((count + 1) // 2, dtype=torch.int64)
        pairs.random_(-(1 << 63), None, generator=generator)
        if state is not None:
            generator.set_state(state)
            torch.empty(count, dtype=torch.int32).random_(generator=generator)
        return pairs

    def _of_words(self, parts: list[torch.Tensor], spans: Any, size: int) -> list[Column]:
        pairs = (torch.cat(parts) if parts[1:] else parts[0]).numpy()
        words, count = pairs.astype(">i8").view(">u4").astype(np.int64), len(self.plan)
        if len(words) > size * count:
            ends = np.cumsum([2 * len(part) for part in parts])
            words = np.delete(
                words, ends[[(stop - start) * count % 2 == 1 for start, stop in spans]] - 1
            )
        return [
            Column.over(draw.of_words(words[at::count]).reshape(size, *spec.shape), spec)
            for at, (draw, spec) in enumerate(zip(self.plan, self._specs, strict=True))
            if spec is not None and draw.of_words is not None
        ]

    def undo(self) -> None:
        """Put the generators back as they were at `begin`."""
        for generator, state in self._before:
            generators.restore(generator, state)
