"""Rules for random draws. Any process."""

import functools
import random
from typing import Any

import numpy as np
import torch

from stoker.compiler.batch.arguments import ATOMS, signature
from stoker.compiler.batch.columns import MAX_SAMPLE_BYTES, Column, too_big
from stoker.compiler.batch.draws import Draw
from stoker.compiler.batch.run import Run
from stoker.compiler.batch.specs import ARRAY_TYPES, array_of, spec_of
from stoker.compiler.errors import Unsupported
from stoker.compiler.registry import Op
from stoker.introspect import generators

_STOCK = random.Random, np.random.RandomState, np.random.Generator, torch.Generator
_ONE_WORD = 1 << 24  # torch takes two for a wider range, from a limit that depends on its version
_ONE_NUMBER = (), (1,), [1]


def _varying() -> Unsupported:
    """The draws are made before the run, when such arguments are not known."""
    return Unsupported(
        "the arguments of a random draw differ between samples",
        "draw from a fixed range, and scale the result",
    )


def _kept(value: Any) -> Any:
    """With a copy of each list, which the code may change after the draw is planned."""
    return type(value)(map(_kept, value)) if type(value) in (tuple, list) else value


def _draw(
    run: Run, op: Op, generator: Any, call: Any, of_words: Any, *given: Any, **named: Any
) -> Any:
    if type(generator) not in _STOCK or any(
        map(callable, getattr(generator, "__dict__", {}).values())
    ):
        raise Unsupported(f"{op.name} draws from a generator of a kind that has no rule")
    if run.is_scalar:
        return call(run.draws.in_use(generator))
    if named.keys() & {"out", "device", "pin_memory", "requires_grad"}:
        raise Unsupported(f"{op.name} has no rule for those arguments")
    key = op, id(generator), run.default_dtype, _key((*given, *named, *named.values()))
    run.note(op)
    if run.dry_run is not None:
        run.dry_run.draws_owned |= generators.is_owned(generator)
    column = run.draws.take(Draw(key, generator, call, of_words), run.size, run.positions)
    if column.spec is not None and column.spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    return column


def _key(value: Any) -> Any:
    if (kind := type(value)) in ATOMS:
        return kind, value
    if kind in (tuple, list):
        return kind, *map(_key, value)
    if kind is Column:
        raise _varying()
    if kind not in ARRAY_TYPES:
        return signature(value, [])
    if (spec := spec_of(value)) is None or spec.nbytes > MAX_SAMPLE_BYTES:
        raise too_big()
    return spec, array_of(value).tobytes()


def method(run: Run, op: Op, generator: Any, /, *given: Any, **named: Any) -> Any:
    given, named = _kept(given), {name: _kept(value) for name, value in named.items()}
    if op.function.__name__ in ("choice", "permutation") and not (
        given and isinstance(given[0], (int, np.integer))
    ):
        if op.function.__name__ == "permutation" or given[1:] or named or not given:
            raise Unsupported(f"{op.name} has a rule only for a number, or a single item")
        items = run.call(np.asarray, given[0])
        if run.attribute(items, "ndim") != 1:
            raise Unsupported(f"{op.name} has a rule only for a flat array")
        if type(count := run.call(len, items)) is Column:
            raise _varying()
        return run.getitem(items, run.call(int, method(run, op, generator, count)))
    return _draw(
        run, op, generator, lambda one: op.function(one, *given, **named), None, *given, **named
    )


def choice(run: Run, op: Op, generator: Any, items: Any) -> Any:
    if type(count := run.call(len, items)) is Column:
        raise _varying()
    places = range(count)
    at = _draw(run, op, generator, lambda one: op.function(one, places), None, places)
    return run.getitem(items, at)


def from_torch(run: Run, op: Op, *given: Any, generator: Any = None, **named: Any) -> Any:
    given, named = _kept(given), {name: _kept(value) for name, value in named.items()}
    call = functools.partial(op.function, *given, **named)
    source = torch.default_generator if generator is None else generator
    of_words = _of_words(run, op.function, given, named)
    return _draw(run, op, source, lambda one: call(generator=one), of_words, *given, **named)


def _of_words(run: Run, function: Any, given: Any, named: Any) -> Any:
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


def like(run: Run, op: Op, value: Any) -> Any:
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
        raise Unsupported(f"{op.name} has a rule only for a contiguous tensor")
    function = getattr(torch, op.function.__name__.removesuffix("_like"))
    return run.call(function, spec.shape, dtype=run.attribute(value, "dtype"))
