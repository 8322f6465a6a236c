"""Whether reading one sample can leave something behind for the next. Any process.

This reads the source of `__getitem__` and of all the user's code that it may call, with every
branch taken, and runs none of it. Whatever it cannot follow counts as a write, and so does a
library call that `known.py` does not list.
"""

import ast
import builtins
import sys
import types
from typing import Any

from stoker.compiler.analysis import aliases, first_use
from stoker.compiler.analysis.aliases import (
    ANY_STATE,
    NEW,
    UNKNOWN,
    Instance,
    Value,
    either,
    holding,
)
from stoker.compiler.analysis.calls import Calls, Keywords, Writes, is_code
from stoker.compiler.analysis.known import CHANGE_THEIR_OBJECT
from stoker.compiler.frontend import source
from stoker.introspect import generators, walk

_MOST_OBJECTS = 1000


def is_stateless(dataset: Any) -> bool:
    """Whether its code writes to nothing that lasts, but for what it sets up on first use."""
    lazy: set[str] = set()
    try:
        seeded = generators.find_used({"dataset": dataset}).values()
        while True:
            known = len(lazy)
            Calls(_run, lazy, seeded).read(dataset)
            if len(lazy) == known:
                return True
    except Exception:  # besides `Writes`, such as the recursion limit
        return False


def ignores_identity(collate_fn: Any) -> bool:
    """Whether a collate function cannot tell a sample from the copy that another worker sends."""
    for count, (_, value) in enumerate(generators.reached({"collate_fn": collate_fn})):
        if count > _MOST_OBJECTS:
            return False
        if type(value) is types.FunctionType and not aliases.is_library(value):
            trees = source.definitions(value)
            if not trees or any(_asks_identity(x) for tree in trees for x in ast.walk(tree)):
                return False
    return True


def _asks_identity(node: ast.AST) -> bool:
    match node:
        case ast.Compare(_, [_], [ast.Constant(None | True | False)]):
            return False
        case ast.Compare(_, operators):
            return any(isinstance(x, (ast.Is, ast.IsNot)) for x in operators)
        case ast.Name(name) | ast.Attribute(_, name):
            return name in ("id", "is_", "is_not", "data_ptr", "shares_memory")
    return False


def _run(
    calls: Calls, function: types.FunctionType, given: list[Value], keywords: Keywords
) -> Value:
    if not (definitions := source.definitions(function)):
        raise Writes
    return either(*(_Frame(calls, function).run(x, given, keywords) for x in definitions))


class _Frame:
    """One call of one function. A variable's value is all that it may have been given so far."""

    def __init__(self, calls: Calls, function: types.FunctionType) -> None:
        self._calls, self._function = calls, function
        self._captured = {step.key: value for step, value in walk.captured(function)}
        self._locals: dict[str, Value] = {}
        self._outer: set[str] = set()
        self._returned = NEW

    def run(self, node: source.Definition, given: list[Value], keywords: Keywords) -> Value:
        function, spec = self._function, node.args
        names = [argument.arg for argument in (*spec.posonlyargs, *spec.args)]
        defaults = dict(zip(names[::-1], (function.__defaults__ or ())[::-1], strict=False))
        defaults |= function.__kwdefaults__ or {}
        for name in names + [argument.arg for argument in spec.kwonlyargs]:
            unnamed = either(aliases.of(defaults.get(name)), keywords.get(None, NEW))
            self._locals[name] = keywords.get(name, unnamed)
        self._locals.update(zip(names, given, strict=False))
        for rest in filter(None, (spec.vararg, spec.kwarg)):
            self._locals[rest.arg] = holding(*given[len(names) :], *keywords.values())
        self._self = names[0] if names else ""
        return self._body(node)

    def _body(self, node: source.Definition) -> Value:
        if isinstance(node, ast.Lambda):
            return self._value(node.body)
        self._block(node.body)
        return self._returned

    def _block(self, statements: list[ast.stmt]) -> None:
        for at, statement in enumerate(statements):
            match statement:
                case ast.If(test, [ast.Return()], []) if name := first_use.missing(test, False):
                    self._statement(statement)
                    self._set_up(name, statements[at + 1 :])
                    return
            self._statement(statement)

    def _maybe(self, statements: list[ast.stmt], times: int = 1) -> None:
        for _ in range(times):
            before = dict(self._locals)
            self._block(statements)
            for name, value in before.items():
                self._locals[name] = either(value, self._locals[name])

    def _set_up(self, name: str | None, statements: list[ast.stmt]) -> None:
        """A block that runs while `name` is missing. It may write if it ends that, for good."""
        calls = self._calls
        used = {getattr(x, "id", None) for one in statements for x in ast.walk(one)}
        varies = used & self._locals.keys() - {self._self}
        is_index = self._self in used and not self._locals[self._self].is_state
        if name is None or varies or is_index or calls.setting_up is not None:
            self._maybe(statements)
            return
        written = calls.setting_up = set()
        self._maybe(statements)
        calls.setting_up = None
        if written and self._mangled(name) not in written:
            raise Writes
        calls.lazy |= written

    def _statement(self, node: ast.stmt) -> None:
        calls = self._calls
        match node:
            case ast.Assign() if condition := first_use.as_condition(node):
                self._statement(condition)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.AnnAssign(target, _, value) if value is not None:
                self._assign(target, self._value(value))
            case ast.AugAssign(target, _, value):
                calls.write(before := self._value(target))
                self._assign(target, either(before, _merged(self._value(value))))
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, NEW)
            case ast.If(ast.Compare(_, _, [table])) if call := first_use.opens_by_key(node):
                outer, calls.setting_up = calls.setting_up, set()
                self._value(call)
                calls.setting_up = outer
                calls.lazy.add(self._mangled(ast.unparse(table).rpartition(".")[2]))
            case ast.If(test, body, otherwise):
                self._value(test)
                self._set_up(first_use.missing(test), body)
                self._set_up(first_use.missing(test, False), otherwise)
            case ast.For(target, items, body, otherwise) | ast.AsyncFor(
                target, items, body, otherwise
            ):
                self._assign(target, calls.iterate(self._value(items)))
                self._maybe(body, 3)
                self._maybe(otherwise)
            case ast.While(test, body, otherwise):
                self._maybe([ast.Expr(test), *body], 3)
                self._maybe(otherwise)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                for item in items:
                    manager = self._value(item.context_expr)
                    entered = either(manager, calls.special(manager, "__enter__"))
                    calls.special(manager, "__exit__")
                    if item.optional_vars is not None:
                        self._assign(item.optional_vars, entered)
                self._block(body)
            case ast.Try(body, handlers, otherwise, final):
                for part in (*([x] for x in body), *(x.body for x in handlers), otherwise, final):
                    self._maybe(part)
            case ast.Return(value) if value is not None:
                self._returned = either(self._returned, self._value(value))
            case ast.Global(names) | ast.Nonlocal(names):
                self._outer.update(set(names) - self._locals.keys())
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._locals[node.name] = self._nested(node)
            case ast.Expr() | ast.Assert() | ast.Raise():
                self._parts(node)
            case ast.Pass() | ast.Break() | ast.Continue() | ast.Return() | ast.AnnAssign():
                pass
            case _:
                raise Writes

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                found = sys.modules.get(alias.name if alias.asname else name, UNKNOWN)
            else:
                module = sys.modules.get(node.module or "") if not node.level else None
                found = getattr(module, "__dict__", {}).get(alias.name, UNKNOWN)
            self._locals[name] = aliases.of(found)

    def _nested(self, node: source.Definition) -> Value:
        """Read where it is defined, as if it were called there with any state."""
        before, returned = dict(self._locals), self._returned
        self._locals |= {x.arg: ANY_STATE for x in ast.walk(node.args) if isinstance(x, ast.arg)}
        self._body(node)
        self._locals, self._returned = before, returned
        return NEW

    def _assign(self, target: ast.expr, value: Value) -> None:
        calls = self._calls
        match target:
            case ast.Name(name) if name in self._outer:
                calls.write(ANY_STATE, name, value)
            case ast.Name(name):
                self._locals[name] = value
            case ast.Attribute(owner, name):
                calls.write(self._value(owner), self._mangled(name), value)
                self._put_into(owner, value)
            case ast.Subscript(owner, key):
                self._value(key)
                calls.write(self._value(owner), "", value)
                self._put_into(owner, value)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._assign(part, calls.iterate(value))
            case ast.Starred(part):
                self._assign(part, holding(value))

    def _put_into(self, container: ast.expr, value: Value) -> None:
        while isinstance(container, (ast.Attribute, ast.Subscript)):
            container = container.value
        if isinstance(container, ast.Name) and container.id in self._locals:
            self._locals[container.id] = either(self._locals[container.id], holding(value))

    def _mangled(self, name: str) -> str:
        private = name.startswith("__") and not name.endswith("__")
        return next((x for x in self._function.__code__.co_names if private and name in x), name)

    def _parts(self, node: ast.AST) -> list[Value]:
        return [self._value(x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]

    def _value(self, node: ast.expr) -> Value:
        calls = self._calls
        match node:
            case ast.Name(name) if name in self._locals:
                return self._locals[name]
            case ast.Name(name):
                spaces = self._captured, self._function.__globals__, vars(builtins)
                found = next((space[name] for space in spaces if name in space), UNKNOWN)
                return aliases.of(found, UNKNOWN if name in calls.lazy else None)
            case ast.Attribute(ast.Call(ast.Name("super")), name):
                return self._inherited(name)
            case ast.Attribute(owner, name):
                return calls.attribute(self._value(owner), self._mangled(name))
            case ast.Subscript(owner, key):
                whole, index = self._value(owner), self._value(key)
                item = either(aliases.item_of(whole), calls.special(whole, "__getitem__", [index]))
                return either(item, _merged(whole)) if isinstance(key, ast.Slice) else item
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr(target, value):
                self._assign(target, result := self._value(value))
                return result
            case ast.Lambda():
                return self._nested(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                before = dict(self._locals)
                for loop in node.generators:
                    self._assign(loop.target, calls.iterate(self._value(loop.iter)))
                    self._parts(ast.Tuple(loop.ifs))
                result = holding(*self._parts(node))
                self._locals |= before
                return result
            case ast.Starred(items):
                return calls.iterate(self._value(items))
            case ast.Yield() | ast.YieldFrom():
                self._returned = either(self._returned, holding(*self._parts(node)))
                return NEW
            case ast.BoolOp() | ast.IfExp() | ast.Await():
                return either(*self._parts(node))
            case ast.List() | ast.Tuple() | ast.Set() | ast.Dict():
                return holding(*self._parts(node))
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                self._parts(node)
                return NEW
        calls.operand(either(*(operands := self._parts(node))))
        return either(*map(_merged, operands)) if isinstance(node, ast.BinOp) else NEW

    def _inherited(self, name: str) -> Value:
        whole, found = self._locals[self._self], []
        for owner in whole.may_be:
            bases = (owner.kind if type(owner) is Instance else type(owner)).__mro__
            later = bases[bases.index(self._captured["__class__"]) + 1 :]
            entry = next(vars(base)[name] for base in later if name in vars(base))
            found.append(self._calls.bind(entry, owner, whole))
        return either(*found)

    def _call(self, node: ast.Call) -> Value:
        calls, name = self._calls, first_use.called_name(node)
        given: list[Value] = []
        keywords: Keywords = {}
        for argument in node.args:
            if isinstance(argument, ast.Starred) or keywords:
                keywords[None] = either(keywords.get(None, NEW), self._value(argument))
            else:
                given.append(self._value(argument))
        for keyword in node.keywords:
            value = self._value(keyword.value)
            value = value if keyword.arg else calls.iterate(value)
            keywords[keyword.arg] = either(keywords.get(keyword.arg, NEW), value)
        match node:
            case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(attribute)), *_]):
                return either(calls.attribute(given[0], attribute), *given[2:])
            case ast.Call(ast.Name("type"), [_]):
                return calls.attribute(Value(given[0].may_be), "__class__")
            case ast.Call(ast.Attribute(owner)) if first_use.called_name(owner) != "super":
                whole = self._value(owner)
                if name in CHANGE_THEIR_OBJECT:
                    self._put_into(owner, holding(*given, *keywords.values()))
                known = Value(tuple(x for x in whole.may_be if x is not UNKNOWN))
                methods = Value(calls.attribute(known, self._mangled(name)).may_be, whole.may_hold)
                result = calls.call(methods, name, given, keywords)
                if known.may_be and len(known.may_be) == len(whole.may_be):
                    return result
                rest = Value(tuple(x for x in whole.may_be if x is UNKNOWN), whole.may_hold)
                return either(result, calls.by_name(name, [rest, *given], keywords, True))
        callee = self._value(node.func)
        if callee.may_be:
            return calls.call(callee, name, given, keywords)
        # Made by this code, from what it holds: a local function, a partial or a pipeline.
        held = [aliases.of(x) for x in callee.may_hold if is_code(x)]
        result = calls.by_name("", [*given, *held], keywords, False)
        return either(result, ANY_STATE if isinstance(node.func, ast.Name) else NEW)


def _merged(value: Value) -> Value:
    """The operand of arithmetic or a slice, whose items a new list may have."""
    lists = Value(tuple(x for x in value.may_be if walk.container_type(x)), value.may_hold)
    return holding(aliases.item_of(lists))
