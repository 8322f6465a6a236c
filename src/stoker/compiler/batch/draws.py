"""A batch's random draws, made first and in the order of eager execution. Any process.

That order is sample by sample, while a run meets one draw for all samples at a time. So a run is
given the draws of a plan, and checks that it asks for exactly those. If it asks for others, it
goes on with placeholders to find the new plan, and is then repeated.
"""

import random
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.batch import columns as col
from stoker.compiler.batch.columns import ARRAY_TYPES, Array, Column, array_of, spec_of
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op
from stoker.fetch.seeding import PieceSeeder
from stoker.introspect import generators
from stoker.plan import keys

if TYPE_CHECKING:
    from stoker.compiler.batch.run import Run


GENERATORS = random.Random, np.random.RandomState, np.random.Generator
_MAX_DRAWS = 64
_ONE_WORD = 1 << 24  # torch takes two for a wider range, from a limit that depends on its version
_ONE_NUMBER = 1, (), (1,), [1]
_SCRATCH: dict[type, Callable[[], Any]] = {
    random.Random: lambda: random.Random(0),
    np.random.RandomState: lambda: np.random.RandomState(0),
    np.random.Generator: lambda: np.random.default_rng(0),
    torch.Generator: torch.Generator,
}
_GLOBAL_IDS = set(map(id, generators.GLOBALS.values()))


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
        self._specs: list[Any] = []
        self._columns: list[Column] = []
        self._private: dict[type, Any] = {}
        self._scratch: dict[type, Any] = {}
        self._before: list[tuple[Any, Any]] = []

    def take(self, draw: Draw, size: int, positions: Array | None) -> Column:
        at, self.cursor = self.cursor, self.cursor + 1
        if at == len(self.asked):
            self.asked.append(draw)
        elif self.asked[at].key != draw.key:
            reason = "samples draw different random numbers"
            raise Unsupported(reason, "draw them all before the condition")
        self.is_off_plan |= at >= len(self._columns) or self.plan[at].key != draw.key
        if self.is_off_plan:
            if at >= _MAX_DRAWS:
                raise Unsupported("a sample makes too many draws", "draw them as one array")
            column = Column.of([self._placeholder(draw)] * size)
        else:
            column = self._columns[at] if positions is None else self._columns[at].take(positions)
        if column.pack() is None:
            return column
        # Another column over the same array, which a write to it then leaves as it is.
        return Column(size, column.spec, column.array(), is_owned=True)

    def _placeholder(self, draw: Draw) -> Any:
        scratch = _generator_like(draw.generator, self._scratch)
        return None if draw.is_optional else draw.make(scratch)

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
        for one in (x for key, x in sources.items() if used[key] is x):
            state = one.get_state() if type(one) is torch.Generator else generators.state_of(one)
            self._before.append((one, state))
        makers = [(draw.make, used[id(draw.generator)]) for draw in self.plan]
        converters = [draw.of_words for draw in self.plan if draw.of_words is not None]
        is_bulk = len(used) == 1 and len(converters) == len(makers) and all(self._specs)
        spans = [(0, len(indices))] if self._seeder is None else keys.cut(len(indices))
        parts: list[Any] = []
        for piece, (start, stop) in enumerate(spans):
            self.seed(sources.values(), number, piece, indices[start])
            if is_bulk:
                parts.append(_words(makers[0][1], (stop - start) * len(makers)))
            else:
                parts += [[make(one) for make, one in makers] for _ in range(start, stop)]
        if is_bulk:
            words = np.concatenate(parts, dtype=np.int64).reshape(len(indices), -1).T
            for convert, own, spec in zip(converters, words, self._specs, strict=True):
                self._columns.append(Column(len(own), spec, convert(own).reshape(-1, *spec.shape)))
        else:
            self._columns = [Column.of(list(values)) for values in zip(*parts, strict=True)]

    def in_use(self, generator: Any) -> Any:
        """Return the generator to draw from. Where pieces are seeded, global ones stay unused."""
        if self._seeder is None or id(generator) not in _GLOBAL_IDS:
            return generator
        return _generator_like(generator, self._private)

    def seed(
        self, sources: Any, number: int, piece: int, first_index: Any, *, real: bool = False
    ) -> None:
        """Seed the generators for a piece: the private ones, or with `real` the global ones."""
        if self._seeder is not None:
            name = self._seeder.name(number, piece, first_index)
            for source in sources:
                if (key := self._seeder.key_for(name, source)) is not None:
                    generators.reseed(source if real else self.in_use(source), key)

    def undo(self) -> None:
        """Put the generators back as they were at `begin`."""
        for generator, state in self._before:
            generators.restore(generator, state)


def _generator_like(generator: Any, kept: dict[type, Any]) -> Any:
    if (kind := type(generator)) not in kept:
        kept[kind] = _SCRATCH[kind]()
    return kept[kind]


def _words(generator: torch.Generator, count: int) -> Array:
    """Draw 32-bit words, two in each number. torch has no call for all the bits of one word."""
    state = generator.get_state() if count % 2 else None
    pairs = torch.empty((count + 1) // 2, dtype=torch.int64)
    pairs.random_(-(1 << 63), None, generator=generator)
    if state is not None:
        generator.set_state(state)
        torch.empty(count, dtype=torch.int32).random_(generator=generator)
    return pairs.numpy().astype(">i8").view(">u4")[:count]


def draw_key(value: Any) -> Any:
    """Return a value that compares equal for equal arguments of a draw."""
    if (kind := type(value)) in (tuple, list):
        return kind, *map(draw_key, value)
    if kind is Column:  # draws are made before the run
        reason = "the arguments of a random draw differ between samples"
        raise Unsupported(reason, "draw from a fixed range, and scale the result")
    if kind not in ARRAY_TYPES:
        return col.signature(value, [])
    if (spec := spec_of(value)) is None:
        raise col.unsupported("a draw from that kind of array")
    col.require_small(spec.nbytes)
    return spec, array_of(value).tobytes()


def copied(value: Any) -> Any:
    """Copy the lists and arrays in a value, which may change after a draw is planned."""
    if type(value) in ARRAY_TYPES and (spec := spec_of(value)):
        return col.build(spec, array_of(value)[None])[0]
    return type(value)(map(copied, value)) if type(value) in (tuple, list) else value


def _draw(run: "Run", op: Op, generator: Any, call: Any, given: Any, named: Any) -> Any:
    """Return each sample's `call(generator, *given, **named)`."""
    fields = getattr(generator, "__dict__", {}).values()
    if type(generator) not in _SCRATCH or any(map(callable, fields)):
        raise Unsupported(f"{op.name} draws from a generator of an unsupported kind")
    if run.is_scalar:
        return call(run.draws.in_use(generator), *given, **named)
    if named.keys() & {"out", "device", "pin_memory", "requires_grad"}:
        raise Unsupported(f"{op.name} is not supported with those arguments")
    key = op, id(generator), run.default_dtype, draw_key((*given, *named, *named.values()))
    given, named = copied(given), {name: copied(value) for name, value in named.items()}
    of_words = _words_converter(run, op.name, given, named)
    run.note(op)
    if run.dry_run is not None:
        run.dry_run.draws_owned |= generators.is_owned(generator)
    draw = Draw(key, generator, lambda one: call(one, *given, **named), of_words)
    return run.draws.take(draw, run.size, run.positions)


def method(run: "Run", op: Op, generator: Any, /, *given: Any, **named: Any) -> Any:
    name, is_count = op.function.__name__, given and isinstance(given[0], (int, np.integer))
    if is_count or name not in ("choice", "permutation"):
        return _draw(run, op, generator, op.function, given, named)
    if name == "permutation" or len(given) != 1 or named:
        raise Unsupported(f"{op.name} is supported only for a number, or a single item")
    if run.attribute(items := run.call(np.asarray, *given), "ndim") != 1:
        raise Unsupported(f"{op.name} is supported only for a flat array")
    at = _draw(run, op, generator, op.function, (run.call(len, items),), {})
    return run.getitem(items, run.call(int, at))


def choice(run: "Run", op: Op, generator: Any, items: Any) -> Any:
    places = run.call(range, run.call(len, items))
    return run.getitem(items, _draw(run, op, generator, op.function, (places,), {}))


def from_torch(run: "Run", op: Op, *given: Any, generator: Any = None, **named: Any) -> Any:
    def call(source: torch.Generator, *given: Any, **named: Any) -> Any:
        return op.function(*given, generator=source, **named)

    source = torch.default_generator if generator is None else generator
    return _draw(run, op, source, call, given, named)


def _words_converter(run: "Run", name: str, given: Any, named: Any) -> Any:
    *bounds, size = (*given, *named.values()) or (None,)
    if named.keys() - {"size"} or type(size) not in (int, tuple, list) or size not in _ONE_NUMBER:
        return None
    if name == "torch.rand" and not bounds and run.default_dtype is torch.float32:
        return lambda words: (words & 0xFFFFFF).astype(np.float32) * np.float32(2**-24)
    if name == "torch.randint" and set(map(type, bounds)) == {int}:
        low, high = [0, *bounds][-2:]
        return (lambda words: words % (high - low) + low) if 0 < high - low <= _ONE_WORD else None
    return None


def like(run: "Run", op: Op, value: Any) -> Any:
    spec = value.pack() if type(value) is Column else spec_of(value)
    is_tensor = spec is not None and spec.kind is torch.Tensor
    if not (spec and is_tensor and spec.strides == torch.empty(spec.shape, device="meta").stride()):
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
