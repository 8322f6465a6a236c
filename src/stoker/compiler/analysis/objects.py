"""Attributes, items and operators of abstract values. Any process."""

import abc
import enum
import operator
import sys
import types
from typing import Any

import numpy as np
import torch

from stoker.compiler import registry
from stoker.compiler.analysis import values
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
    is_state,
    union,
)
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.calls import MISSING, class_member
from stoker.introspect import code, walk
from stoker.introspect.libraries import is_analysed, library_base

_MAX_GLANCED = 16
_NOT_DATA = Some, Member, types.ModuleType
_NOT_OPERATORS = {"__init__", "__new__", "__init_subclass__", "__setattr__", "__setstate__"}
_NOT_OPERATORS |= {"__call__", "__getstate__", "__post_init__", "__del__"}


class Mode(enum.Enum):
    PROVE = "every branch, for any index"
    GLANCE = "the same, for only a few objects of each class"
    PREDICT = "one index, computing what is known and checking nothing"


def kind_of(option: Any) -> type | None:
    """Return an option's class, if that is known."""
    kind = type(option)
    return option.kind if kind is Local else None if kind is Some or kind is Member else kind


class Objects(abc.ABC):
    """The state of one analysis, and the operations on its values other than calls."""

    def __init__(self, summary: Summary, mode: Mode) -> None:
        self.summary, self.mode, self.predicts = summary, mode, mode is Mode.PREDICT
        self.version = 0
        """Counts the changes to local objects, so that a loop can be read until nothing changes."""
        self.site: Any = None
        """The call that is being read, which stands for the objects that it creates."""
        self._interned: dict[Any, Any] = {}
        self._items: dict[int, Value] = {}
        self._assigned: dict[str, Value] = {}
        """What was stored in attributes of the state, such as a reader made on first use."""

    @abc.abstractmethod
    def call(self, callee: Value, arguments: CallArguments) -> Value:
        """Record the effects of a call, and return its result."""

    def unknown(self, what: Any) -> Value:
        """Record a step that may do anything. That ends a proof, and a guess goes on."""
        self.summary.unknown.append(what if type(what) is str else object.__repr__(what))
        if self.mode is Mode.PROVE:
            raise Unsupported("it may do anything")
        return STATE

    def intern(self, option: Any, *key: Any) -> Value:
        """Return the first option that was made for those objects, so that values stay finite."""
        return (self._interned.setdefault(tuple(map(id, key)), (option, key))[0],)

    def new(self, site: Any, items: Value = (), kind: type | None = None) -> Value:
        """Return the local object that an expression creates, holding those items."""
        made = self.intern(Local(kind), site, kind)
        self.store(made, items)
        return made

    def new_display(self, site: Any, items: Value) -> Value:
        (made := self.new(site, items))[0].is_display = True
        return made

    def new_tuple(self, site: Any, elements: list[Value]) -> Value:
        made = Local(None, {"": union(*elements)}, True, tuple(elements))
        return self.intern(made, site, *(x for value in elements for x in (*value, MISSING)))

    def store(self, target: Value, value: Value = (), name: str = "") -> None:
        """Record a write to an object, which may put a value in an attribute or among its items."""
        for owner in (x.owner if type(x) is Member else x for x in target):
            if type(owner) is Local:
                before = owner.parts.get(name, ())
                if len(after := union(before, value)) > len(before):
                    owner.parts[name], self.version = after, self.version + 1
            elif is_state(owner):
                self.summary.writes = True
                self._assigned[name] = union(self._assigned.get(name, ()), value)

    def attribute(self, value: Value, name: str) -> Value:
        found = [self._attribute(owner, name) for owner in value]
        return union(*found, self._assigned.get(name, ()))

    def _attribute(self, owner: Any, name: str) -> Value:
        if (kind := kind_of(owner)) is None:
            return STATE if name == "__class__" else self._member(owner, name)
        if name == "__class__" or name == "__dict__":
            return (kind,) if name == "__class__" else self.unknown(name)
        if self.predicts and _is_table(owner):
            return self.attempt(getattr, owner, name)
        if type(class_member(kind, "__getattribute__")) is types.FunctionType:
            self.method(owner, "__getattribute__", SCALAR)
        member = class_member(owner if issubclass(kind, type) else kind, name)
        if type(owner) is Local:
            own = union(owner.parts.get(name, ()), owner.parts.get("", ()))
            return own if member is MISSING else union(own, self.bind(member, owner))
        space = walk.own_attributes(owner) if walk.slots(kind) else walk.instance_dict(owner) or {}
        if name in space and type(member) is not property and not issubclass(kind, type):
            return (space[name],)
        if member is not MISSING:
            return self.bind(member, owner)
        if issubclass(kind, torch.nn.Module):
            tables = (space.get(x, {}) for x in ("_modules", "_buffers", "_parameters"))
            return tuple(x[name] for x in tables if name in x) or STATE
        if values.is_immutable(kind) or kind in values.CONTAINERS:
            return ()
        self.summary.data[id(owner)] = owner  # a later line, or another thread, may set it
        return self.method(owner, "__getattr__", (name,)) or STATE

    def _member(self, owner: Any, name: str) -> Value:
        """Return an attribute of an object whose class is not known."""
        owner = owner.owner if type(owner) is Member else owner
        return self.intern(Member(owner, name), owner, sys.intern(name))

    def _view(self, owner: Any) -> Value:
        """Return an item or a part of an object. A part of a local one has no place of its own."""
        if is_state(owner):
            return ARRAY if owner is Some.ARRAY else STATE
        items = self._items_of(owner)
        return items if type(owner) is Local and owner.is_display else union((owner,), items)

    def bind(self, member: Any, owner: Any) -> Value:
        """Return what a member of a class gives when it is looked up on an object."""
        kind, is_class = type(member), issubclass(type(owner), type)
        if kind is staticmethod:
            return (member.__func__,)
        if kind is classmethod:
            member, owner = member.__func__, owner if is_class else kind_of(owner)
        elif is_class or not hasattr(kind, "__get__"):
            return (member,)
        if callable(member):
            return self.intern(Member(owner, "", member), owner, member)
        getter = member.fget if kind is property else getattr(member, "func", None)
        if is_analysed(getter):
            result = self.call((getter,), CallArguments(((owner,),)))
            if kind is not property:  # such as a `cached_property`, which stores its result
                self.unknown(member)
            return result
        if is_analysed(class_member(kind, "__get__")) or not self._is_known(owner):
            return self.unknown(member)
        self.use((owner,))
        return self.new(member) if values.is_immutable(type(owner)) else self._view(owner)

    def _is_known(self, option: Any) -> bool:
        """Return whether the library's part of an object is data, or a class with entries."""
        base = library_base(kind_of(option) or object)
        return walk.is_data(base) or base in values.CONTAINERS or base in registry.CLASSES

    def attempt(self, function: Any, /, *arguments: Any, **keywords: Any) -> Value:
        """Run a pure library function, for a prediction."""
        try:
            return (function(*arguments, **keywords),)
        except Exception:
            return STATE

    def method(self, owner: Any, name: str, *arguments: Value) -> Value:
        """Call a special method of an object, if its class has one."""
        member = class_member(kind_of(owner) or object, name)
        found = () if member is MISSING else self.bind(member, owner)
        return self.call(found, CallArguments(arguments))

    def special(self, value: Value, name: str, *arguments: Value) -> Value:
        """Call a special method, where that is the user's."""
        owners = (x for x in value if (k := kind_of(x)) and is_analysed(class_member(k, name)))
        return union(*(self.method(owner, name, *arguments) for owner in owners))

    def items(self, value: Value) -> Value:
        """Return what the objects may contain, without running their methods."""
        return union(*map(self._items_of, value))

    def _items_of(self, owner: Any) -> Value:
        if (kind := type(owner)) is Local:
            return owner.parts.get("", ())  # type: ignore[no-any-return]
        if callable(owner) and not walk.container_type(owner):
            return ()
        if kind is Member:
            return () if owner.function else self._view(owner.owner)
        if owner is Some.ARRAY or not is_state(owner):
            return ARRAY if owner is Some.ARRAY else SCALAR
        if self.predicts or kind is Some:
            return STATE
        if id(owner) not in self._items:
            self._items[id(owner)] = self._find_items(owner)
        return self._items[id(owner)]

    def _find_items(self, owner: Any) -> Value:
        if (base := walk.container_type(owner)) is None:
            self.summary.data[id(owner)] = owner
            return ARRAY if values.is_array(owner) else STATE
        first = list(values.contents(owner, walk.SHORT))
        if any(map(values.has_behaviour, first)):
            return self.select(list(values.contents(owner, None)))
        self.summary.data[id(owner)] = owner
        is_short = base.__len__(owner) <= walk.SHORT
        if is_short and values.SCALARS.issuperset(map(type, first)):
            return SCALAR
        # Plain data needs no following, and a long container is judged by its first items.
        others = [x for x in first if type(x) not in values.SCALARS]
        objects = [x for x in others if not values.is_plain(x, walk.SHORT)]
        return union(objects if is_short else {type(x): x for x in objects}.values(), STATE)

    def select(self, objects: list[Any]) -> Value:
        """Return the objects to follow. Of many, a glance takes one of each class."""
        if self.mode is Mode.PROVE or len(objects) <= _MAX_GLANCED:
            return union(objects)
        return tuple(dict(zip(map(type, objects), objects, strict=True)).values())

    def subscript(self, value: Value, key: Value) -> Value:
        return union(*(self._subscript(owner, key) for owner in value))

    def _subscript(self, owner: Any, key: Value) -> Value:
        kind, index = kind_of(owner), self.constant(key)
        if kind is not None and is_analysed(class_member(kind, "__getitem__")):
            return self.method(owner, "__getitem__", key)
        self.use(key)
        if type(owner) is Local:
            if owner.elements and type(index) is int and index in range(len(owner.elements)):
                return owner.elements[index]
            return self._view(owner)
        if kind is None:
            return self._items_of(owner)
        if self.predicts and (kind in values.CONTAINERS or _is_table(owner)):
            return STATE if index is MISSING else self.attempt(operator.getitem, owner, index)
        is_container = library_base(kind) in values.CONTAINERS and not hasattr(kind, "__missing__")
        if is_container or walk.is_data(library_base(kind)):
            return self._items_of(owner)
        return self.method(owner, "__getitem__", key)

    def constant(self, value: Value) -> Any:
        """Return the one immutable object that a value is, or `MISSING`."""
        if len(value) != 1:
            return MISSING
        if type(only := value[0]) is Local and only.elements is not None:
            parts = tuple(map(self.constant, only.elements))
            return MISSING if values.has(parts, MISSING) else parts
        return only if values.is_immutable(type(only)) else MISSING

    def known_items(self, value: Value) -> list[Value]:
        """Return the items of a short sequence, if a prediction knows them."""
        match value if self.predicts else ():
            case [Local(elements=tuple(elements))]:
                return list(elements)
            case [items] if type(items) in (list, tuple, range) and not items[walk.SHORT :]:
                return [(item,) for item in items]
        return []

    def iterate(self, value: Value) -> Value:
        """Return the items that a loop gets. Iterating over a file or an iterator moves it on."""
        found = []
        for owner in value:
            if (kind := kind_of(owner)) and library_base(kind) is not kind:
                found.append(self.items(self.special((owner,), "__iter__")))
                found.append(self.special((owner,), "__next__"))
                found.append(self.special((owner,), "__getitem__", SCALAR))
            self._use(owner)
            found.append(self._view(owner) if type(owner) is Local else self._items_of(owner))
        return union(*found)

    def use(self, value: Value) -> Value:
        """Record that an operator or a library computes with a value and with all that it holds.

        Return what the user's special methods among them may return.
        """
        seen, results = {id(x) for x in value}, []
        for option in (queue := [] if self.predicts else list(value)):
            if not values.is_immutable(type(option)):
                self._use(option)
                for name in _operators(kind_of(option) or object):
                    results.append(self.method(option, name, value))
                if type(option) is Local or walk.container_type(option):
                    queue += (items := [x for x in self._items_of(option) if id(x) not in seen])
                    seen.update(map(id, items))
        return union(*results)

    def _use(self, option: Any) -> None:
        kind = type(option)
        if hasattr(kind, "__next__"):
            self.store((option,))
        elif is_state(option) and not (callable(option) or issubclass(kind, _NOT_DATA)):
            self.summary.data[id(option)] = option
            if not (self._is_known(option) or values.is_generator(option)):
                self.unknown(option)


def _is_table(value: Any) -> bool:
    """Return whether a prediction may look into an object, which is quick and has no effect."""
    op = registry.METHODS.get("__getitem__", {}).get(kind := type(value))
    is_data = values.is_immutable(kind) or kind is np.ndarray or kind is np.void
    return is_data or (op is not None and op.effect is registry.UNLOOPED)


def _operators(kind: type) -> list[str]:
    """Return the user's special methods that an operator or a library may call."""
    members = () if library_base(kind) is kind else code.members(kind)
    names = (name for name, member in members if callable(member))
    return [x for x in names if x[:2] == x[-2:] == "__" and x not in _NOT_OPERATORS]
