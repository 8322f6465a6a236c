"""The effects of calls: the user's code is followed, and a library's entry is read. Any process."""

import builtins
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any

from stoker.compiler import registry
from stoker.compiler.analysis import values
from stoker.compiler.analysis.objects import Mode, Objects, kind_of
from stoker.compiler.analysis.summary import Summary
from stoker.compiler.analysis.values import (
    ARRAY,
    SCALAR,
    STATE,
    CallArguments,
    Local,
    Member,
    Some,
    Value,
    behaviours_in,
    is_state,
    union,
)
from stoker.compiler.frontend.calls import MISSING, class_member, resolve
from stoker.compiler.registry import Op, Returns
from stoker.introspect import code, walk
from stoker.introspect.libraries import is_analysed, is_library, library_base

_MAX_CALLS = {Mode.PROVE: 20_000, Mode.GLANCE: 200, Mode.PREDICT: 1000}
_MAX_SEARCHED = 4096


class Closure:
    """A function that the sample's code defines, with the frame that it reads."""

    def __init__(self, run: Callable[[CallArguments], Value]) -> None:
        self.run = run

    def __call__(self) -> None:
        """Make the object count as a function. The analysis uses `run`."""


class Calls(Objects):
    """Records the effects of calls in a summary. `frame` reads a function's body."""

    def __init__(self, summary: Summary, mode: Mode, frame: Callable[..., Any]) -> None:
        super().__init__(summary, mode)
        self._frame = frame
        self._results: dict[Any, tuple[Value, Any]] = {}

    def call(self, callee: Value, arguments: CallArguments) -> Value:
        results, site = [], self.site
        ids = [tuple(map(id, value)) for value in arguments.values()]
        for function in callee:
            key = id(function), self.version, *arguments.named, *ids
            if key not in self._results:
                if len(self._results) > _MAX_CALLS[self.mode]:
                    raise RecursionError("there are too many calls to follow")
                alive = function, arguments  # so that their ids are not reused
                self._results[key] = STATE, alive  # what a recursive call gets
                self._results[key] = self._call(function, arguments), alive
            results.append(self._results[key][0])
            self.site = site
        return union(*results)

    def _call(self, callee: Any, arguments: CallArguments) -> Value:
        kind = type(callee)
        if kind is Member:
            arguments = arguments.after((callee.owner,))
            if callee.function is None:
                return self._by_name(callee.owner, callee.name, arguments)
            return self._call(callee.function, arguments)
        if kind is Closure:
            return callee.run(arguments)  # type: ignore[no-any-return]
        if kind is Local and callee.kind is None:  # such as a partial
            return union((callee,), self._call_back([self.items((callee,)), *arguments.values()]))
        if kind is Local:
            return self.call(self.attribute((callee,), "__call__"), arguments)
        if not callable(callee):
            return self.unknown("a call of the state") if kind is Some and is_state(callee) else ()
        function, given, named = resolve(callee, (), {})
        if type(function) is types.BuiltinMethodType and id(function) not in registry.OPS:
            owner = function.__self__
            if (method := class_member(type(owner), function.__name__)) is not MISSING:
                function, given = method, (owner, *given)
        arguments = arguments.after(*((x,) for x in given))
        if named:
            arguments = arguments._replace(
                named={x: (y,) for x, y in named.items()} | {**arguments.named}
            )
        first = arguments.given[0] if arguments.given else ()
        receiver = kind_of(first[0]) if len(first) == 1 else None
        if (op := registry.find(function, receiver and library_base(receiver))) is not None:
            return self._apply(op, arguments)
        if is_analysed(function):
            return self._frame(self, function).run(arguments)  # type: ignore[no-any-return]
        if issubclass(type(function), type):
            return self._construct(function, arguments)
        return self._unknown_call(function, arguments)

    def _unknown_call(self, function: Any, arguments: CallArguments) -> Value:
        """Record that anything may happen, and go on looking for files and image steps."""
        self._call_back(arguments.values())
        return self.unknown(getattr(function, "__name__", function))

    def _construct(self, kind: type, arguments: CallArguments) -> Value:
        given, base = union(*arguments.values()), library_base(kind)
        is_known = base is not kind and base in registry.CLASSES | values.CONTAINERS
        if base is kind and (op := registry.METHODS["__call__"].get(kind)) is not None:
            names = list(inspect.signature(kind).parameters) if op.requires else []
            named = dict(zip(names, arguments.given, strict=False)) | {**arguments.named}
            is_known = not arguments.starred and self._holds(op, CallArguments(((),), named))
        if not (is_known or issubclass(base, BaseException)):
            return self._unknown_call(kind, arguments)
        made = self.new(self.site, () if base is object else given, kind)
        if is_analysed(class_member(type(kind), "__call__")):
            self.unknown(type(kind))
        if type(new := class_member(kind, "__new__")) is staticmethod and base is not tuple:
            made = union(made, self.call((new.__func__,), arguments.after((kind,))))
        if is_analysed(initialiser := class_member(kind, "__init__")):
            self.call((initialiser,), arguments.after(made))
        else:
            self.store(made, given)
        return made

    def _by_name(self, owner: Any, name: str, arguments: CallArguments) -> Value:
        """Apply the entry of every class that has a method of that name."""
        if owner is Some.SCALAR:
            self.use(union(*arguments.values()))
            return self.new(self.site)
        ops = registry.methods_named(name, len(arguments.given), owner is Some.ARRAY)
        if not ops:
            return self._unknown_call(f"the method {name}", arguments)
        return union(*(self._apply(op, arguments) for op in ops))

    def _apply(self, op: Op, arguments: CallArguments) -> Value:
        """Record the effect that an entry declares, and return the call's result."""
        effect, summary, given = op.effect, self.summary, arguments.given
        summary.steps.update(dict.fromkeys(op.steps))
        summary.has_quick_calls |= op.quick is not None
        if effect is None or not self._holds(op, arguments):
            return self._unknown_call(op.name, arguments)
        if values.has((getattr, hasattr, type), op.function) and (
            result := self._inspect(op, given)
        ):
            return result
        if effect.reads_file is not None and effect.writes_to is None:
            summary.reads_files = True
            paths = union(*given[effect.reads_file :][:1])
            if all(issubclass(type(x), (*values.PATHS,)) for x in paths):
                summary.paths.update(dict.fromkeys(map(str, paths)))
        if self.predicts:
            return self._compute(op, arguments)
        summary.waits |= effect.waits
        summary.draws |= effect.draws
        summary.is_external |= effect.is_external
        if op.inspects is not None:
            self.special(union(*given), op.inspects)
            return SCALAR
        self._record_writes(op, arguments)
        passed = arguments.values()
        results = self._call_members(given[0], passed[1:]) if effect.calls_members else ()
        passed = passed[effect.calls_members :]
        results = union(results, self.use(union(*passed)), self._call_back(passed))
        return self._result(op, arguments, passed, results)

    def _holds(self, op: Op, arguments: CallArguments) -> bool:
        """Return whether the entry's conditions on its arguments and its callees are met."""
        for name, position, allowed in op.requires:
            found = [arguments.named[x] for x in (name, "**") if arguments.named.get(x)]
            if position is not None:
                found += arguments.given[position:][:1] or [arguments.starred]
            if op.effect and op.effect.calls_members:
                spaces = (walk.instance_dict(x) or {} for x in arguments.given[0])
                found += [(space[name],) for space in spaces if name in space]
            if not all(type(x) in values.SCALARS and x in allowed for x in union(*found)):
                return False
        return self.mode is not Mode.PROVE or op.guard is None or op.guard.holds()

    def _inspect(self, op: Op, given: tuple[Value, ...]) -> Value:
        """Return the result of `type`, `getattr` or `hasattr`, which look up an attribute."""
        name = "__class__" if len(given) == 1 else self.constant(union(*given[1:2]))
        if type(name) is not str:
            return self.unknown(f"{op.name} with a name that is computed")
        found = union(self.attribute(given[0], name), *given[2:])
        return SCALAR if op.function is hasattr else found or SCALAR

    def _record_writes(self, op: Op, arguments: CallArguments) -> None:
        assert op.effect is not None
        given, position = arguments.given, op.effect.writes_to
        if position is not None:
            others = union(*(x for at, x in enumerate(arguments.values()) if at != position))
            stored = union(others, self.items(others)) if op.returns is Returns.ITEMS else ()
            self.store(given[position] if position < len(given) else others, stored)
        # An array that is passed by name, or after the inputs, may be an output.
        outputs = [*given[op.max_arguments :]]
        outputs += [arguments.starred] if op.max_arguments < registry.ANY_NUMBER else []
        outputs += arguments.named.values() if op.returns is not Returns.ITEMS else []
        self.store(tuple(x for x in union(*outputs) if _may_be_array(x)))
        if op.effect.draws:  # from a generator that may not be seeded, or into the state
            is_method = op.owner is not None and not op.effect.calls_members
            self.store(tuple(x for x in union(*given[:is_method]) if type(x) is Some))
            for generator in union(*given[:is_method]):
                self._call_overrides(generator, ())

    def _call_back(self, passed: list[Value]) -> Value:
        """Call each function among the arguments of a library's, with parts of the others."""
        everything = union(*passed)
        functions = [x for x in everything if _is_function(x)]
        if not functions or self.predicts:
            return ()
        others = tuple(x for x in everything if not values.has(tuple(functions), x))
        inputs = union(others, self.items(others), SCALAR)
        return self.call(tuple(functions), CallArguments(starred=inputs))

    def _call_members(self, owners: Value, passed: list[Value]) -> Value:
        """Run what a library's object holds. Each may get the inputs, or what another returned."""
        flowing, size = union(*passed), -1
        members = self.select([x for owner in owners for x in self._members(owner)])
        for _ in range(2):
            if size == (size := len(flowing)):
                break
            for member in members:
                if _is_function(member):
                    result = self.call((member,), CallArguments(starred=flowing))
                else:
                    result = self.subscript((member,), union(*passed))
                flowing = union(flowing, result)
            flowing = union(flowing, *(self._call_overrides(x, flowing) for x in owners))
        return flowing

    def _members(self, owner: Any) -> Value:
        if type(owner) is not Local:
            return self.unknown("the state") if type(owner) is Some else (*behaviours_in(owner),)
        held = union(*owner.parts.values())
        return tuple(filter(_is_function, union(held, self.items(held))))

    def _call_overrides(self, owner: Any, inputs: Value) -> Value:
        """Follow the methods of the user's subclass that the library's own may call."""
        kind = kind_of(owner) or object
        base, arguments = library_base(kind), CallArguments(((owner,),), starred=inputs)
        own = (x for x in code.members(kind) if x[0][:2] != "__" and hasattr(base, x[0]))
        return self.call(tuple(member for _, member in own), arguments)

    def _result(
        self, op: Op, arguments: CallArguments, passed: list[Value], results: Value
    ) -> Value:
        is_new = op.is_fresh or (op.effect and op.effect.reads_file is not None)
        returns = Returns.NEW if is_new and op.returns is Returns.VIEW else op.returns
        if any(map(values.holds_objects, union(*passed))):  # even a copy of it shares those
            return union(STATE, results)
        if returns is Returns.NEW and not arguments.named.keys() & {"copy", "out", "**"}:
            return self.new(self.site)
        if returns is Returns.STATE:
            return union(STATE, results)
        inputs = tuple(x for x in union(*passed) if not values.is_generator(x))
        if returns is Returns.ITEMS:
            held = union(self.iterate(inputs), results, *arguments.named.values())
            pairs = tuple(x for x in held if type(x) is Local and x.elements)  # as for `dict`
            made = self.new(self.site, held := union(held, self.items(pairs)))
            return made if op.effect and op.effect.writes_to is None else union(made, held)
        shared = union(*map(self._alias, inputs), results)
        return union(self.new(self.site, shared), shared)

    def _alias(self, option: Any) -> Value:
        """Return the objects that a result may be or share memory with, for one argument."""
        if values.is_immutable(type(option)) or (callable(option) and not _is_function(option)):
            return ()
        if values.is_array(option):
            return ARRAY
        kind = kind_of(option)
        is_kept = kind is None or callable(option) or not is_library(kind)
        items = () if callable(option) else self.items((option,))
        return union((option,), items) if is_kept or kind in values.CONTAINERS else STATE

    def _compute(self, op: Op, arguments: CallArguments) -> Value:
        """Run a pure function of the standard library on known text and numbers."""
        home = op.name.partition(".")[0]
        is_pythons = home in sys.stdlib_module_names or hasattr(builtins, home)
        if not is_pythons or op.effect not in (registry.PURE, registry.UNLOOPED):
            return STATE
        given = [self._known(x, op) for x in arguments.given]
        named = {name: self.constant(x) for name, x in arguments.named.items()}
        if arguments.starred or values.has((*given, *named.values()), MISSING):
            return STATE
        return self.attempt(op.function, *given, **named)

    def _known(self, value: Value, op: Op) -> Any:
        if len(value) == 1 and type(only := value[0]) is list:
            is_short = len(only) <= _MAX_SEARCHED
            if op.inspects or (is_short and values.SCALARS.issuperset(map(type, only))):
                return only
        return self.constant(value)


def _is_function(option: Any) -> bool:
    """Return whether a library that is given the object may call it."""
    if type(option) is Member:
        return option.function is not None or registry.may_be_method(option.name)
    if type(option) is Local:
        return option.kind is not None and class_member(option.kind, "__call__") is not MISSING
    return callable(option) and not (issubclass(type(option), type) and walk.is_data(option))


def _may_be_array(option: Any) -> bool:
    return kind_of(option) is None or walk.is_data(type(option))
