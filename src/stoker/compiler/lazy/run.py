"""The context of a lazy run, whose methods the rewritten functions call. Any process.

Each call is lowered, or followed into a rewritten function, or made on materialised arguments.
"""

import functools
import io
import types
from operator import getitem, setitem
from threading import get_ident
from typing import Any, NamedTuple

import numpy as np
import torch

from stoker.compiler.errors import is_from_binding
from stoker.compiler.frontend.calls import DIRECT, class_member, resolve
from stoker.compiler.graph.checks import KernelChecks
from stoker.compiler.lazy import containers, iteration, readers, scope
from stoker.compiler.lazy.files import Files
from stoker.compiler.lazy.following import ROOT, Follower
from stoker.compiler.lazy.operators import OPERATORS
from stoker.compiler.lazy.rewrite import Site
from stoker.compiler.lazy.values import (
    INVOLVED,
    PROXIES,
    LazyContainer,
    Prepared,
    given,
    hold,
    is_pending,
    materialise,
    spread,
)
from stoker.compiler.memo.sites import CallSite
from stoker.compiler.memo.tracer import CallSites, Tracer
from stoker.compiler.memo.tracked import Tracked
from stoker.compiler.registry import OPS, Op, Returns

_INTEGERS = {int, np.int32, np.int64}
_BOUND_TO_REAL: dict[str, tuple[Any, Any]] = {
    "read": (io.BufferedReader, io.BufferedReader.read),
    "copy_": (torch.Tensor, torch.Tensor.copy_),
}
"""The methods of real objects that may be lowered, with their classes."""
_CONVERSIONS = {"astype", "float", "double", "to", "type", "div", "copy"}
"""The methods that may make floats from real bytes, or rearrange those."""
_HEAP_TYPE = 1 << 9
_Function, _Method, _partial = types.FunctionType, types.MethodType, functools.partial
_Builtin = types.BuiltinMethodType


class LazyRun(Follower):
    """All the state of one strategy's lazy samples. Rewritten functions and lowerings get it.

    The counts steer the strategy's choices, and never the data.
    """

    hold, unfilled, slots = staticmethod(hold), staticmethod(containers.unfilled), containers.Slots
    lightened = staticmethod(containers.lightened)
    for_membership = staticmethod(containers.for_membership)
    concatenated = staticmethod(containers.concatenated)
    is_same, generated = staticmethod(containers.is_same), staticmethod(iteration.generated)
    looped, delegated = iteration.looped, iteration.delegated

    render_threads = 1
    """The number of threads on which `torch.stack` may render its tensors."""

    def __init__(self, files: Files, sites: CallSites | None = None) -> None:
        super().__init__()
        self.files, self.keeper = files, files.keeper
        self.checks = KernelChecks()
        self.tracer = (
            None
            if self.keeper is None
            else Tracer(self, self.keeper, {} if sites is None else sites)
        )
        self.deferred_steps = 0
        self.deferred_values = 0
        """How many pixels those steps read, and how many elements they write to tensors."""
        self.tallies: dict[Site, Any] = {}
        """How the conversions of bytes at each place have fared."""
        self._stack: list[Any] = []
        self.pop = self._stack.pop

    @property
    def steps(self) -> int:
        """How many steps have been deferred, or served by the cache or by reading ahead."""
        gains = 0 if self.tracer is None else self.tracer.librarian.gains
        return self.deferred_steps + self.files.fetches_taken + gains

    @property
    def one_offs(self) -> int:
        """How often slow work was done that will not be repeated."""
        return self._one_offs + self.checks.count

    def starting_site(self, op: Op) -> CallSite | None:
        """Return the current site of a call that has no proxy, if that call may be traced."""
        site = None if self.tracer is None else self.tracer.site_of(op)
        return site if site is not None and site.may_start else None

    def begin_batch(self) -> None:
        if self.tracer is not None:
            self.tracer.begin_batch()

    def begin_sample(self) -> None:
        self._thread = get_ident()
        if self.tracer is not None:
            self.tracer.begin_sample()

    def end_samples(self) -> None:
        """Store what the samples so far have left for the cache."""
        if self.tracer is not None:
            self.tracer.librarian.end_sample()

    def sample(self, dataset: Any, index: Any) -> Any:
        """Return `dataset[index]`, which may be a proxy."""
        self.begin_sample()
        sample = self.item(ROOT, dataset, index)()
        self.site = ROOT
        return sample

    def enter(self, function: Any, *arguments: Any) -> Any:
        """Return `function(*arguments)`. The arguments and the result may be proxies."""
        self._thread = get_ident()
        result = self.call(ROOT, function, *arguments)()
        self.site = ROOT
        return result

    def call(self, site: Site, function: Any, /, *arguments: Any, **keywords: Any) -> Prepared:
        """Prepare a call whose arguments, and whose result, may be proxies."""
        self.site = site
        if type(function) is _Method:  # the usual case, which spares a call of `resolve`
            function, arguments = function.__func__, (function.__self__, *arguments)
        if type(function) not in DIRECT:
            function, arguments, keywords = resolve(function, arguments, keywords)
        is_involved = not INVOLVED.isdisjoint(map(type, arguments))
        if keywords and not is_involved:
            is_involved = not INVOLVED.isdisjoint(map(type, keywords.values()))
        op = OPS.get(id(function))
        if op and op.quick and not is_involved and (made := self._quickly(op, arguments, keywords)):
            return made
        if op and self.stream_thread is not None:
            is_involved = is_involved or function in iteration.FUNCTIONS
        may_lower = op and (is_involved or self.tracer or op.reads_file)
        if op and may_lower and (prepared := self._lower(op, arguments, keywords, is_involved)):
            if not (caller := self._callees[site[0]]).pays and op.returns is not Returns.ITEMS:
                caller.credit()
            return prepared
        if op and op.tabulate and (prepared := self._tabulate(op, arguments, keywords)):
            return prepared
        if type(function) is _Function and not (op and scope.is_one_step(op)):
            if (prepared := self._follow(function, arguments, keywords, is_involved)) is not None:
                return prepared
        elif not callable(function):
            return function  # type: ignore[no-any-return]
        if is_involved:
            arguments = (*map(materialise, arguments),)
            keywords = {name: materialise(value) for name, value in keywords.items()}
            if op and op.quick and (prepared := self._quickly(op, arguments, keywords)):
                return prepared
        return _partial(function, *arguments, **keywords)

    def _quickly(self, op: Op, arguments: Any, keywords: Any) -> Prepared | None:
        """Make a call on real values in the entry's quicker way, or return None."""
        if (result := self._try(op.quick, op, arguments, keywords)) is None:
            return None
        self._callees[self.site[0]].credit()
        return given(result)

    def _lower(self, op: Op, arguments: Any, keywords: Any, is_involved: bool) -> Prepared | None:
        """Prepare a call with the entry's lowering, or else as a traced call, or return None."""
        if self.stream_thread is not None and self.stream_thread != get_ident():
            return None
        if op.lower is None and op.reads_file:
            return readers.read_file(self, op, arguments, keywords)
        is_offered = op.lower is not None and (
            is_involved or op.reads_file or op.lowers_real_values
        )
        if is_offered and (prepared := self._offer(op, arguments, keywords)):
            return prepared
        if self.tracer is None or not op.is_traceable:
            return None
        has_tracked = Tracked in map(
            type, (*arguments, *keywords.values()) if keywords else arguments
        )
        if is_involved and not has_tracked and scope.leads_to_images(op.function):
            return None
        if (prepared := self.tracer.call(op, arguments, keywords)) or not has_tracked:
            return prepared
        # A lowering may have a use for the real value, as for an image that is resized at random.
        arguments = [materialise(x) if type(x) is Tracked else x for x in arguments]
        return self._offer(op, arguments, keywords) if is_offered else None

    def _tabulate(self, op: Op, arguments: Any, keywords: Any) -> Prepared | None:
        if self.stream_thread not in (None, get_ident()) or self.checks.fault is not None:
            return None
        return self._try(op.tabulate, op, arguments, keywords)  # type: ignore[no-any-return]

    def _offer(self, op: Op, arguments: Any, keywords: Any) -> Prepared | None:
        return self._try(op.lower, op, arguments, keywords)  # type: ignore[no-any-return]

    def _try(self, handler: Any, op: Op, arguments: Any, keywords: Any) -> Any:
        """Call one of an entry's handlers, or return None if it does not take those arguments."""
        try:
            return handler(self, op.function, *arguments, **keywords)
        except TypeError as error:
            if not is_from_binding(error):
                raise
        return None

    def materialise(self, site: Site, value: Any) -> Any:
        if type(value) not in PROXIES:
            return value
        self.site = site
        return materialise(value)

    def spread(self, site: Site, value: Any) -> Any:
        self.site = site
        if type(value) is Tracked and value.value is None and value.kind is tuple:
            return [self.item(site, value, at)() for at in range(value.length() or 0)]
        return spread(value)

    def unpacked(self, site: Site, pattern: Any, value: Any) -> Any:
        if type(value) is Tracked and value.value is None and value.kind is tuple:
            value = hold(tuple(self.spread(site, value)))
        return iteration.unpacked(pattern, value)

    def is_instance(self, site: Site, function: Any, value: Any, kinds: Any) -> Any:
        """Make the commonest call by a shorter route."""
        if function is isinstance and type(value) not in PROXIES:
            return isinstance(value, kinds)
        return materialise(self.call(site, function, value, kinds)())

    def method(self, site: Site, owner: Any, name: str) -> Any:
        """Look up a method that goes straight to `call`, so that it may be bound to a proxy."""
        if is_pending(owner):
            if (own := owner.bound_method(name)) is not None:
                return own
            op = OPS.get(id(getattr(owner.kind, name, None)))
            if op is not None and op.owner is not None and scope.may_be_lazy(op):
                return _Method(op.function, owner)
        kind, function = _BOUND_TO_REAL.get(name, (None, None))
        if type(owner) is kind and getattr(kind, name) is function and name not in vars(owner):
            return _Method(function, owner)
        bound = getattr(owner := self.materialise(site, owner), name)
        if name in _CONVERSIONS and type(bound) is _Builtin and scope.is_bytes(owner):
            is_own = bound.__self__ is owner and bound.__name__ == name
            return _Method(getattr(type(owner), name), owner) if is_own else bound
        return bound

    def load(self, site: Site, owner: Any) -> Prepared:
        """Prepare `owner.load()` as a statement. Its result would give access to the pixels."""
        if is_pending(owner) and owner.counts_as_loaded():
            return given(None)
        return self.call(site, self.materialise(site, owner).load)

    def field(self, site: Site, owner: Any, name: str) -> Any:
        if type(owner) not in PROXIES or (name in owner.fields and is_pending(owner)):
            return getattr(owner, name)
        self.site = site
        op = OPS.get(id(getattr(owner.kind, name, None))) if is_pending(owner) else None
        if op and op.owner is None and (prepared := self._lower(op, (owner,), {}, True)):
            return prepared()
        return getattr(materialise(owner), name)

    def manager(self, site: Site, value: Any) -> Any:
        if is_pending(value, Tracked) and id(getattr(value.kind, "__exit__", None)) in OPS:
            return _TracedManager(self, site, value)
        is_usable = is_pending(value) and hasattr(value, "__enter__")
        return value if is_usable else self.materialise(site, value)

    def _lower_operator(self, site: Site, name: str, *operands: Any) -> Prepared | None:
        """Prepare an operator that has a proxy among its operands, or return None."""
        self.site = site
        op = OPERATORS[name]
        if op.lower is not None and (prepared := op.lower(self, op.function, *operands)):
            return prepared  # type: ignore[no-any-return]
        tracer = None if op.effect is None else self.tracer
        if tracer is not None and (prepared := tracer.call(op, operands, {})):
            return prepared
        return self._tabulate(op, operands, {}) if op.tabulate else None

    def operates(self, site: Site, name: str, *operands: Any) -> bool:
        """Put a prepared call on the stack and return True, or else put the real operands there."""
        is_scaling = name == "truediv" and type(operands[0]) in scope.ARRAY_KINDS
        if (is_scaling and scope.is_bytes(operands[0])) or not PROXIES.isdisjoint(
            map(type, operands)
        ):
            if (prepared := self._lower_operator(site, name, *operands)) is not None:
                self._stack.append(prepared)
                return True
            operands = (*map(materialise, operands),)
        self._stack += operands[::-1]
        return False

    def update(self, site: Site, name: str, old: Any, other: Any) -> Prepared:
        """Prepare the operator of an augmented assignment."""
        is_lazy = type(old) in PROXIES or type(other) in PROXIES
        if is_lazy and (prepared := self._lower_operator(site, name, old, other)):
            return prepared
        return _partial(OPERATORS[name].function, materialise(old), materialise(other))

    def item(self, site: Site, owner: Any, key: Any) -> Prepared:
        if type(owner) in PROXIES or type(key) in PROXIES:
            if (items := _items_of(owner, key)) is not None:
                return _partial(getitem, items, key)
            if type(key) is str and (items := owner.readable_items(key)) is not None:
                return _partial(getitem, items, key)
            if prepared := self._lower_operator(site, "getitem", owner, key):
                return prepared
            owner, key = materialise(owner), materialise(key)
        if type(owner).__flags__ & _HEAP_TYPE:
            self.site, method = site, class_member(type(owner), "__getitem__")
            if type(method) is _Function and (
                prepared := self._follow(method, (owner, key), {}, False)
            ):
                return prepared
        return _partial(getitem, owner, key)

    def store(self, site: Site, value: Any, owner: Any, key: Any) -> Prepared:
        if (items := _items_of(owner, key)) is not None:
            return _partial(setitem, items, key, containers.lightened(value))
        self.site = site
        name = "setitem" if type(owner) in PROXIES else "assign" if type(value) in PROXIES else ""
        if name and (prepared := self._lower_operator(site, name, owner, key, value)):
            return prepared
        return _partial(setitem, materialise(owner), materialise(key), materialise(value))


class _TracedManager(NamedTuple):
    """Enters and exits a handle, such as an open archive, by traced calls."""

    run: LazyRun
    site: Site
    handle: Tracked

    def _call(self, name: str, *arguments: Any) -> Any:
        method = self.run.method(self.site, self.handle, name)
        return self.run.call(self.site, method, *arguments)()

    def __enter__(self) -> Any:
        return self._call("__enter__")

    def __exit__(self, *error: Any) -> Any:
        return materialise(self._call("__exit__", *error))


def _items_of(owner: Any, key: Any) -> Any:
    """Return the items of a pending container, if that key can be used on them directly."""
    is_open = type(owner) is LazyContainer and owner.value is None
    is_open = is_open and type(key) not in PROXIES
    return owner.items if is_open and (owner.kind is dict or type(key) in _INTEGERS) else None
