"""A batch's random draws, made first and in the order of eager execution. Any process.

That order is sample by sample, while a run meets one draw for all samples at a time. So a run is
given the draws of a plan, and checks that it asks for exactly those. If it asks for others, it
goes on with placeholders to find the new plan, and is then repeated.
"""

import functools
import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.batch.columns import (
    ARRAY_TYPES,
    ATOMS,
    MAX_SAMPLE_BYTES,
    Array,
    ArraySpec,
    Column,
    array_of,
    build,
    signature,
    spec_of,
    too_big,
)
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op
from stoker.fetch.seeding import PieceSeeder
from stoker.introspect import generators
from stoker.plan import keys

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_MAX_DRAWS = 64
_SCRATCH: dict[type, Callable[[], Any]] = {
    random.Random: lambda: random.Random(0),
    np.random.RandomState: lambda: np.random.RandomState(0),
    np.random.Generator: lambda: np.random.default_rng(0),
    torch.Generator: torch.Generator,
}
_GLOBAL_IDS = {id(one): at for at, one in enumerate(generators.GLOBALS.values())}
_PRIVATE = random.Random, np.random.RandomState, torch.Generator


class Draw(NamedTuple):
    key: Any
    """Compares equal for equal draws."""
    generator: Any
    make: Callable[[Any], Any]
    """Returns one sample's value, given a generator of the same class."""
    of_words: Callable[[Array], Array] | None = None
    """Converts 32-bit words to values, for a draw of torch's that takes one word for each."""
    is_optional: bool = False
    """Whether it may give None, which then also serves as its placeholder."""


class Draws:
    def __init__(self, seeder: PieceSeeder | None) -> None:
        self.plan: list[Draw] = []
        self.cursor = 0
        self.asked: list[Draw] = []
        """The draws that this run has asked for so far."""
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
            column = Column.of([self._placeholder(draw)] * size)
        else:
            column = self._columns[at] if positions is None else self._columns[at].take(positions)
        if column.values is None or column.pack() is not None:
            # Another column over the same array, which a write to it then leaves as it is.
            column = Column.over(column.array(), column.spec)
            column.memory = object()
        return column

    def _placeholder(self, draw: Draw) -> Any:
        if draw.is_optional:
            return None
        if (kind := type(draw.generator)) not in self._scratch:
            self._scratch[kind] = _SCRATCH[kind]()
        return draw.make(self._scratch[kind])

    def settle(self) -> bool:
        """Return whether the run had the right draws. If not, plan those that it asked for."""
        if not self.is_off_plan and len(self.asked) == len(self.plan):
            return True
        self.undo()
        self.plan = self.asked
        self._specs = [spec_of(self._placeholder(draw)) for draw in self.plan]
        return False

    def reset(self) -> None:
        """Begin a run that gets only placeholders."""
        self.cursor, self.is_off_plan = 0, False
        self.asked, self._columns, self._before = [], [], []

    def begin(self, number: int, indices: Sequence[Any]) -> None:
        self.reset()
        if not self.plan:
            return
        sources = {id(draw.generator): draw.generator for draw in self.plan}
        used = {key: self.in_use(generator) for key, generator in sources.items()}
        self._before = [
            (x, x.get_state() if type(x) is torch.Generator else generators.state_of(x))
            for key, x in sources.items()
            if used[key] is x
        ]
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
        """Return the generator to draw from. Where pieces are seeded, global ones stay unused."""
        if self._seeder is None or (at := _GLOBAL_IDS.get(id(generator))) is None:
            return generator
        if at not in self._private:
            self._private[at] = _PRIVATE[at]()
        return self._private[at]

    def seed(
        self, sources: Any, number: int, piece: int, first_index: Any, *, real: bool = False
    ) -> None:
        """Seed the generators for a piece: the private ones, or with `real` the global ones."""
        if self._seeder is not None:
            name = self._seeder.name(number, piece, first_index)
            for source in sources:
                if (key := self._seeder.key_for(name, source)) is not None:
                    generators.reseed(source if real else self.in_use(source), key)

    def _words(self, generator: torch.Generator, count: int) -> torch.Tensor:
        """Draw 32-bit words, two in each number. torch has no call for all the bits of one word."""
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


_ONE_WORD = 1 << 24  # torch takes two for a wider range, from a limit that depends on its version
_ONE_NUMBER = (), (1,), [1]


def _varying() -> Unsupported:
    """Return the error for arguments that are not known before the run, when draws are made."""
    return Unsupported(
        "the arguments of a random draw differ between samples",
        "draw from a fixed range, and scale the result",
    )


def copied(value: Any) -> Any:
    """Copy the lists and small arrays in a value, which may change after a draw is planned."""
    if type(value) in ARRAY_TYPES and (spec := spec_of(value)) and spec.nbytes <= MAX_SAMPLE_BYTES:
        return build(spec, array_of(value)[None])[0]
    return type(value)(map(copied, value)) if type(value) in (tuple, list) else value


def _draw(
    run: "Run", op: Op, generator: Any, call: Any, of_words: Any, *given: Any, **named: Any
) -> Any:
    if type(generator) not in _SCRATCH or any(
        map(callable, getattr(generator, "__dict__", {}).values())
    ):
        raise Unsupported(f"{op.name} draws from a generator of an unsupported kind")
    if run.is_scalar:
        return call(run.draws.in_use(generator))
    if named.keys() & {"out", "device", "pin_memory", "requires_grad"}:
        raise Unsupported(f"{op.name} is not supported with those arguments")
    key = op, id(generator), run.default_dtype, draw_key((*given, *named, *named.values()))
    run.note(op)
    if run.dry_run is not None:
        run.dry_run.draws_owned |= generators.is_owned(generator)
    column = run.draws.take(Draw(key, generator, call, of_words), run.size, run.positions)
    if column.spec is not None and column.spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    return column


def draw_key(value: Any) -> Any:
    if (kind := type(value)) in ATOMS:
        return kind, value
    if kind in (tuple, list):
        return kind, *map(draw_key, value)
    if kind is Column:
        raise _varying()
    if kind not in ARRAY_TYPES:
        return signature(value, [])
    if (spec := spec_of(value)) is None or spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    return spec, array_of(value).tobytes()


def method(run: "Run", op: Op, generator: Any, /, *given: Any, **named: Any) -> Any:
    given, named = copied(given), {name: copied(value) for name, value in named.items()}
    if op.function.__name__ in ("choice", "permutation") and not (
        given and isinstance(given[0], (int, np.integer))
    ):
        if op.function.__name__ == "permutation" or given[1:] or named or not given:
            raise Unsupported(f"{op.name} is supported only for a number, or a single item")
        items = run.call(np.asarray, given[0])
        if run.attribute(items, "ndim") != 1:
            raise Unsupported(f"{op.name} is supported only for a flat array")
        if type(count := run.call(len, items)) is Column:
            raise _varying()
        return run.getitem(items, run.call(int, method(run, op, generator, count)))
    return _draw(
        run, op, generator, lambda one: op.function(one, *given, **named), None, *given, **named
    )


def choice(run: "Run", op: Op, generator: Any, items: Any) -> Any:
    if type(count := run.call(len, items)) is Column:
        raise _varying()
    places = range(count)
    at = _draw(run, op, generator, lambda one: op.function(one, places), None, places)
    return run.getitem(items, at)


def from_torch(run: "Run", op: Op, *given: Any, generator: Any = None, **named: Any) -> Any:
    given, named = copied(given), {name: copied(value) for name, value in named.items()}
    call = functools.partial(op.function, *given, **named)
    source = torch.default_generator if generator is None else generator
    of_words = _words_converter(run, op.function, given, named)
    return _draw(run, op, source, lambda one: call(generator=one), of_words, *given, **named)


def _words_converter(run: "Run", function: Any, given: Any, named: Any) -> Any:
    if not named.keys() <= {"size"}:
        return None
    *bounds, size = (*given, *named.values()) or (None,)
    if not (type(size) in (int, tuple, list) and (size == 1 or size in _ONE_NUMBER)):
        return None
    if function.__name__ == "rand" and not bounds and run.default_dtype is torch.float32:
        return lambda words: (words & 0xFFFFFF).astype(np.float32) * np.float32(2**-24)
    is_small = set(map(type, bounds)) == {int} and 0 < bounds[-1] - sum(bounds[:-1]) <= _ONE_WORD
    if function.__name__ == "randint" and is_small:
        low = sum(bounds[:-1])
        return lambda words: words % (bounds[-1] - low) + low
    return None


def like(run: "Run", op: Op, value: Any) -> Any:
    if type(value) is not Column or value.pack() is None:
        spec = spec_of(value) if type(value) is torch.Tensor else None
    else:
        spec = value.spec
        run.rely_on_spec(value)
    if (
        spec is None
        or spec.kind is not torch.Tensor
        or spec.strides != torch.empty(spec.shape, device="meta").stride()
    ):
        raise Unsupported(f"{op.name} is supported only for a contiguous tensor")
    function = getattr(torch, op.function.__name__.removesuffix("_like"))
    return run.call(function, spec.shape, dtype=run.attribute(value, "dtype"))


def with_generator(generator: torch.Generator, function: Callable[..., Any], *given: Any) -> Any:
    """Call a function that draws from torch's global generator, with this one in its place."""
    default = torch.default_generator
    if generator is default:
        return function(*given)
    state = default.get_state()
    try:
        default.set_state(generator.get_state())
        result = function(*given)
        generator.set_state(default.get_state())
    finally:
        default.set_state(state)
    return result
