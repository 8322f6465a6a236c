"""Iterating over proxies: loops, generators, and Python's iterator functions. Any process.

A *loose iterator* may give proxies, so only rewritten code advances one. A rewritten generator is
an ordinary object that any code may hold. It yields a proxy only while rewritten code advances it.
"""

import functools
import itertools
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from threading import get_ident
from typing import TYPE_CHECKING, Any

from stoker.compiler.frontend.calls import MISSING, class_member, resolve
from stoker.compiler.lazy import scope
from stoker.compiler.lazy.containers import LazyView, is_open, lightened
from stoker.compiler.lazy.values import (
    PROXIES,
    LazyContainer,
    Prepared,
    Proxy,
    given,
    hold,
    is_pending,
    materialise,
)

if TYPE_CHECKING:
    from stoker.compiler.lazy.rewrite import Site
    from stoker.compiler.lazy.run import LazyRun

Pattern = bool | tuple["Pattern", ...]
"""The shape of an assignment's target. True stands for a name that may hold a proxy."""

FUNCTIONS = {iter, next, enumerate, zip, map, itertools.islice, itertools.chain}
"""The functions that may get proxies out of an argument that is not a proxy."""
_Function, _Generator = types.FunctionType, types.GeneratorType


class Outlet:
    """Decides whether one rewritten generator may yield a proxy."""

    taker: int | None = None
    """The thread on which rewritten code is advancing the generator."""
    delegator: "Outlet | None" = None
    """The outlet of the generator that yields from this one."""

    def passed(self, value: Any) -> Any:
        """Return what the generator yields for that value."""
        if type(value) not in PROXIES or self.taker == get_ident():
            return value
        return materialise(value) if self.delegator is None else self.delegator.passed(value)

    def take(self, generator: Any) -> Any:
        self.taker = get_ident()
        try:
            return next(generator)
        finally:
            self.taker = None


_outlets: weakref.WeakKeyDictionary[Any, Outlet] = weakref.WeakKeyDictionary()


class _Stepper:
    """An iterator that calls a function for each item. `yield from` finds the other methods."""

    def __init__(self, step: Callable[[], Any], iterator: Any) -> None:
        self._step, self._iterator = step, iterator

    def __iter__(self) -> "_Stepper":
        return self

    def __next__(self) -> Any:
        return self._step()

    def __getattr__(self, name: str) -> Any:
        if name not in ("send", "throw", "close"):
            raise AttributeError(name)
        return getattr(self._iterator, name)


class LazyIterator(Proxy):
    """An iterator of that class, whose `items` are a loose iterator.

    Other code gets the `generator`, or else what `real` gives: an iterator of Python's own class,
    which advances together with `items`.
    """

    def __init__(
        self, kind: type, items: Iterator[Any], generator: Any = None, real: Prepared | None = None
    ) -> None:
        self.kind, self.items, self.generator, self._real = kind, items, generator, real

    def compute(self) -> Any:
        return self.generator if self._real is None else self._real()


def _filled(owner: LazyContainer, iterator: Iterator[Any]) -> Iterator[Any]:
    """Return the iterator over a list or a dict, with that container materialised in place."""
    materialise(owner)
    return iterator


def generated(items: Iterator[Any]) -> LazyIterator:
    """Wrap a generator expression that may give proxies."""
    outlet = Outlet()
    return start(given(outlet.passed(item) for item in items), outlet)


def start(call: Prepared, outlet: Outlet) -> LazyIterator:
    """Call a rewritten generator function that has been given this outlet."""
    generator = call()
    _outlets[generator] = outlet
    steps = _Stepper(functools.partial(outlet.take, generator), generator)
    return LazyIterator(_Generator, steps, generator)


def _is_loose(run: "LazyRun", value: Any, method: str = "__iter__") -> bool:
    """Return whether iterating over the value may give proxies."""
    kind = type(value)
    if kind in PROXIES:
        return kind is LazyIterator or kind is LazyView or is_open(value)
    if run.stream_thread is None:
        return False
    if kind is _Generator:
        return value in _outlets
    function = class_member(kind, method)
    return type(function) is _Function and scope.may_open_images(function)


def _iterator_of_container(container: Any) -> Any:
    if container.kind is dict:
        return iter(container.items)
    owner = container if container.kind is list else LazyContainer([*container.items])
    kind, items = type(iter(container.items)), iter(owner.items)
    return LazyIterator(kind, items, real=functools.partial(_filled, owner, items))


def _iterator_of_view(view: LazyView) -> Any:
    items = iter(view.method(view.owner.items))
    if view.method is dict.keys:
        return items
    loose = map(hold, items) if view.method is dict.items else items
    return LazyIterator(type(items), loose, real=functools.partial(_filled, view.owner, items))


def iterator_of(run: "LazyRun", value: Any) -> Any:
    """Return `iter(value)`, which may be a proxy."""
    if type(value) is LazyIterator:
        return value
    if type(value) is LazyView:
        return _iterator_of_view(value)
    if is_open(value):
        return _iterator_of_container(value)
    value = materialise(value)
    if type(method := class_member(type(value), "__iter__")) is not _Function:
        return iter(value)
    if type(iterator := run.call(run.site, method, value)()) is LazyIterator:
        return iterator
    if class_member(kind := type(iterator := materialise(iterator)), "__next__") is MISSING:
        raise TypeError(f"iter() returned non-iterator of type '{kind.__name__}'")
    return iterator


def advancing(run: "LazyRun", iterator: Any) -> Iterator[Any]:
    """Return a loose iterator that advances this iterator, without calling its `__iter__`."""
    kind, site = type(iterator), run.site
    if kind is LazyIterator:
        return iterator.items  # type: ignore[no-any-return]
    if kind is _Generator and (outlet := _outlets.get(iterator)) is not None:
        return _Stepper(functools.partial(outlet.take, iterator), iterator)
    if type(method := class_member(kind, "__next__")) is _Function:
        return _Stepper(lambda: run.call(site, method, iterator)(), iterator)
    return _for_a_builtin(iterator)  # type: ignore[no-any-return]


def one_by_one(iterator: Any) -> Any:
    """Return an iterator that gives no proxies, and computes no item before its turn."""
    if type(iterator) is not LazyIterator:
        return materialise(iterator)
    return map(materialise, iterator.items) if iterator.generator is None else iterator.generator


def _for_a_builtin(iterator: Any) -> Any:
    """Return the real iterator, or a wrapper if its own `__iter__` would be called again."""
    method = class_member(type(iterator := materialise(iterator)), "__iter__")
    is_builtin = type(method) is types.WrapperDescriptorType
    return iterator if is_builtin else _Stepper(functools.partial(next, iterator), iterator)


def _combined(kind: type, items: Iterator[Any], remake: Any, iterators: list[Any]) -> Prepared:
    """Prepare a call that returns an iterator with no state but that of the given ones."""
    return given(LazyIterator(kind, items, real=lambda: remake(*map(_for_a_builtin, iterators))))


def _loose(run: "LazyRun", value: Any) -> Iterator[Any]:
    return advancing(run, iterator_of(run, value))


def unpacked(pattern: Pattern, value: Any) -> Any:
    """Return what to assign to a target of that shape, so that only its loose names get proxies."""
    if pattern is True or type(value) not in PROXIES:
        return value
    if pattern and is_open(value) and value.kind is not dict and len(value.items) == len(pattern):
        return [*map(unpacked, pattern, value.items)]
    if pattern and type(value) is LazyIterator:
        return map(unpacked, (*pattern, False), value.items)  # Python asks for one more
    return materialise(value)


def looped(run: "LazyRun", site: "Site", value: Any, pattern: Pattern) -> Any:
    """Return what a loop iterates over, given the shape of its target."""
    run.site = site
    if not _is_loose(run, value):
        return materialise(value)
    items = _loose(run, value)
    return items if pattern is True else map(functools.partial(unpacked, pattern), items)


def delegated(run: "LazyRun", site: "Site", outlet: Outlet, value: Any) -> Any:
    """Return the operand of `yield from` in the generator that has this outlet."""
    run.site = site
    if not _is_loose(run, value):
        return materialise(value)
    iterator = iterator_of(run, value)
    generator = iterator.generator if type(iterator) is LazyIterator else iterator
    if type(generator) is _Generator:
        if (inner := _outlets.get(generator)) is not None and inner is not outlet:
            inner.delegator = outlet
        return generator
    items = advancing(run, iterator)
    return _Stepper(lambda: outlet.passed(next(items)), one_by_one(iterator))


def iter_(run: "LazyRun", _function: Any, value: Any, /) -> Prepared | None:
    return functools.partial(iterator_of, run, value) if _is_loose(run, value) else None


def next_(run: "LazyRun", _function: Any, iterator: Any, /, *default: Any) -> Prepared | None:
    is_other_proxy = type(iterator) in PROXIES and type(iterator) is not LazyIterator
    if is_other_proxy or not _is_loose(run, iterator, "__next__"):
        return None
    return functools.partial(next, advancing(run, iterator), *default)


def zip_(run: "LazyRun", _function: Any, /, *values: Any, strict: Any = False) -> Prepared | None:
    if not any(_is_loose(run, x) for x in values):
        return None
    iterators = [iterator_of(run, x) for x in values]
    make = functools.partial(zip, strict=bool(materialise(strict)))
    items = make(*[advancing(run, x) for x in iterators])
    return _combined(zip, map(hold, items), make, iterators)


class _Numbered:
    """The loose items of an `enumerate`. A real one takes over the count, once there is one."""

    def __init__(self, items: Iterator[Any], iterator: Any, number: int) -> None:
        self._items, self._iterator, self._number = items, iterator, number
        self._real: Iterator[Any] | None = None

    def step(self) -> Any:
        if self._real is not None:
            return next(self._real)
        item = next(self._items)
        self._number += 1
        return hold((self._number - 1, item))

    def real(self) -> Iterator[Any]:
        self._real = enumerate(_for_a_builtin(self._iterator), self._number)
        return self._real


def enumerate_(run: "LazyRun", _function: Any, value: Any, /, start: Any = 0) -> Prepared | None:
    if type(start) is not int or not _is_loose(run, value):
        return None
    iterator = iterator_of(run, value)
    pairs = _Numbered(advancing(run, iterator), iterator, start)
    return given(LazyIterator(enumerate, _Stepper(pairs.step, None), real=pairs.real))


class _Sliced:
    """The loose items of an `islice`. A real one takes over the rest, once there is one."""

    def __init__(self, items: Iterator[Any], iterator: Any, bounds: tuple[Any, ...]) -> None:
        self._items, self._iterator = itertools.islice(items, *bounds), iterator
        self._rest = range(sys.maxsize)[slice(*bounds)]
        """The positions of the items to come, from where the iterator is now."""

    def step(self) -> Any:
        rest, self._rest = self._rest, range(0)  # any exception ends an `islice`
        item = next(self._items)
        stop = max(0, rest.stop - rest.start - 1)
        self._rest = range(min(rest.step - 1, stop), stop, rest.step)
        return item

    def real(self) -> Iterator[Any]:
        rest, source = self._rest, _for_a_builtin(self._iterator)
        self._items = itertools.islice(source, rest.start, rest.stop, rest.step)
        return self._items


def islice(run: "LazyRun", function: Any, value: Any, /, *bounds: Any) -> Prepared | None:
    if not _is_loose(run, value) or not {int, type(None)}.issuperset(map(type, bounds)):
        return None
    iterator = iterator_of(run, value)
    part = _Sliced(advancing(run, iterator), iterator, bounds)
    return given(LazyIterator(function, _Stepper(part.step, None), real=part.real))


def chain(run: "LazyRun", function: Any, /, *values: Any) -> Prepared | None:
    if not any(_is_loose(run, x) for x in values):
        return None
    items = itertools.chain.from_iterable(map(functools.partial(_loose, run), values))
    real = functools.partial(function, map(materialise, items))
    return given(LazyIterator(function, items, real=real))


def map_(run: "LazyRun", _function: Any, step: Any, /, *values: Any) -> Prepared | None:
    if not values or type(step) in PROXIES:
        return None
    target, site = resolve(step, (), {})[0], run.site
    is_followed = run.stream_thread is not None and type(target) is _Function
    may_open = is_followed and scope.may_open_images(target)
    if not may_open and not any(_is_loose(run, x) for x in values):
        return None
    iterators = [iterator_of(run, x) for x in values]
    sources = [advancing(run, x) for x in iterators]
    results = map(lambda *items: run.call(site, step, *items)(), *sources)
    return _combined(map, results, functools.partial(map, step), iterators)


def collect(run: "LazyRun", kind: Any, value: Any, /) -> Prepared | None:
    """Lower `list` or `tuple`."""
    if kind is tuple and is_open(value, tuple):
        return given(value)
    if not is_pending(value) or not _is_loose(run, value):
        return None
    return lambda: hold(kind(map(lightened, _loose(run, value))))


def dict_(run: "LazyRun", _function: Any, source: Any = (), /, **named: Any) -> Prepared | None:
    if is_open(source, dict):
        source = source.items
    elif is_pending(source):
        source = looped(run, run.site, source, (False, True))
    return lambda: hold(dict(materialise(source), **named))


def extend(run: "LazyRun", _function: Any, owner: Any, value: Any, /) -> Prepared | None:
    if not is_open(owner, list) or not is_pending(value) or value is owner:
        return None
    items = looped(run, run.site, value, True)

    def add_all() -> None:
        for item in items:  # whose code may materialise the list
            owner.items.append(lightened(item) if is_open(owner) else materialise(item))

    return add_all
