"""The abstract interpreter, which reads the body of a function without running it. Any process.

An assignment that surely runs replaces a variable's value. Any other adds to it, so branches, jumps
and exceptions need no bookkeeping.
"""

import ast
import builtins
import contextlib
import operator
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from stoker.compiler.analysis.calls import Calls, Closure
from stoker.compiler.analysis.objects import kind_of
from stoker.compiler.analysis.values import (
    SCALAR,
    STATE,
    CallArguments,
    Local,
    Some,
    Value,
    has,
    is_array,
    is_state,
    union,
)
from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend import source
from stoker.compiler.frontend.calls import MISSING, class_member
from stoker.introspect import walk

_MAX_PASSES = 8
_OPERATORS = """Add add, Sub sub, Mult mul, Mod mod, Div truediv, FloorDiv floordiv, USub neg,
    Lt lt, LtE le, Gt gt, GtE ge, Eq eq, NotEq ne, Not not_, Is is_, IsNot is_not"""
_COMPUTED: dict[type, Callable[..., Any]] = {
    **{getattr(ast, x): getattr(operator, y) for x, y in map(str.split, _OPERATORS.split(","))},
    ast.Slice: slice,
    ast.FormattedValue: format,
    ast.JoinedStr: lambda *parts: "".join(parts),
}
"""The operators that a prediction computes."""


class Frame:
    """Reads one call of a function. `enclosing` has the variables that an inner one captures."""

    def __init__(
        self, calls: Calls, function: types.FunctionType, enclosing: dict[str, Value] | None = None
    ) -> None:
        self._calls, self._function = calls, function
        self._locals = {step.key: (value,) for step, value in walk.captured(function)}
        self._locals |= enclosing or {}
        self._read_later: set[str] = set()
        """The variables of inner functions and generator expressions, which may run at any time."""
        self._surely_runs = True
        self._self = ""
        self._returned: Value = ()

    def run(self, arguments: CallArguments) -> Value:
        """Record the effects of calling the function, and return its result."""
        function = self._function
        try:
            node = source.shared_definition(function.__code__)
        except Unsupported:
            return self._calls.unknown(f"{function.__qualname__}, which has no source")
        keyword_only = {x: (y,) for x, y in (function.__kwdefaults__ or {}).items()}
        return self._enter(
            node, arguments, [(x,) for x in function.__defaults__ or ()], keyword_only
        )

    def _enter(
        self,
        node: source.Definition,
        arguments: CallArguments,
        defaults: list[Value],
        keyword_only: dict[str, Value],
    ) -> Value:
        spec, (given, named, starred) = node.args, arguments
        names = [x.arg for x in (*spec.posonlyargs, *spec.args)]
        fallback = dict(zip(names[::-1], defaults[::-1], strict=False)) | keyword_only
        for at, name in enumerate([*names, *(x.arg for x in spec.kwonlyargs)]):
            unplaced = starred if at < len(names) else ()
            unnamed = union(fallback.get(name, ()), unplaced, named.get("**", ()))
            self._locals[name] = named.get(name, unnamed)
        self._locals.update(zip(names, given, strict=False))
        if spec.vararg is not None:
            rest = list(given[len(names) :])
            made = self._calls.new_display(spec, union(*rest, starred)) if starred else None
            self._locals[spec.vararg.arg] = made or self._calls.new_tuple(spec, rest)
        if spec.kwarg is not None:
            self._locals[spec.kwarg.arg] = self._calls.new_display(
                spec.kwarg, union(*named.values())
            )
        self._self = names[0] if names else ""
        if isinstance(node, ast.Lambda):
            return self._value(node.body)
        self._block(node.body)
        return self._returned

    def _closure(self, node: source.Definition) -> Value:
        defaults = [self._value(x) for x in node.args.defaults]
        pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
        keyword_only = {name.arg: self._value(x) for name, x in pairs if x is not None}

        names = _names_in(node) - {x.arg for x in node.args.args}
        self._read_later |= names
        enclosing = {name: value for name, value in self._locals.items() if name in names}

        def run(arguments: CallArguments) -> Value:
            frame = Frame(self._calls, self._function, enclosing)
            return frame._enter(node, arguments, defaults, keyword_only)

        # Frames whose variables agree share a closure, or a loop could make new ones without end.
        held = *enclosing.values(), *defaults, *keyword_only.values()
        options = (x for value in held for x in (*value, MISSING))
        return self._calls.intern(Closure(run), node, *options)

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Read the statements, and return whether they surely leave the function."""
        return any(map(self._statement, statements))

    @contextlib.contextmanager
    def _uncertain(self) -> Iterator[None]:
        """Mark code that may not run, or may stop at any line."""
        outer, self._surely_runs = self._surely_runs, False
        yield
        self._surely_runs = outer

    def _loop(self, body: Callable[[], object]) -> None:
        """Read a loop's body until another pass could show nothing new."""
        calls = self._calls
        for _ in range(_MAX_PASSES):
            before = sum(map(len, self._locals.values())), calls.version
            with self._uncertain():
                body()
            if calls.predicts or before == (sum(map(len, self._locals.values())), calls.version):
                return
        calls.unknown("a loop that keeps making new kinds of values")

    def _for(self, target: ast.expr, iterable: ast.expr, body: Callable[[], object]) -> None:
        """Read a loop over an iterable. A prediction reads it once for each item that it knows."""
        calls, items = self._calls, self._value(iterable)
        if not (known := calls.known_items(items)):
            self._loop(lambda: (self._assign(target, calls.iterate(items)), body()))  # type: ignore[func-returns-value]
        for item in known:
            self._assign(target, item)
            body()

    def _truth(self, value: Value) -> bool | None:
        """Record that a value is tested, and return the outcome if a prediction knows it."""
        calls = self._calls
        if calls.predicts:
            return None if (known := calls.constant(value)) is MISSING else bool(known)
        calls.special(value, "__bool__")
        calls.special(value, "__len__")
        return None

    def _statement(self, node: ast.stmt) -> bool:
        calls = self._calls
        match node:
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.Return(value):
                self._returned = union(self._value(value) if value else (), self._returned)
                return True
            case ast.If(test, body, otherwise):
                if (truth := self._truth(self._value(test))) is not None:
                    return self._block(body if truth else otherwise)
                with self._uncertain():
                    self._block(body)
                    self._block(otherwise)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign(target, self._value(value))
            case ast.AugAssign(target, operation, value):
                before, other = self._value(target), self._value(value)
                calls.store(before, self._joined(operation, other))
                result = self._operate(node, operation, [before, other])
                changed = (x for x in before if is_state(x) or type(x) is Local)
                self._assign(target, union(result, changed))
            case ast.Delete(targets):
                for target in targets:
                    self._assign(target, ())
            case ast.For(target, items, body, otherwise):
                self._for(target, items, lambda: self._block(body))
                self._loop(lambda: self._block(otherwise))
            case ast.While(test, body, otherwise):
                self._loop(lambda: (self._truth(self._value(test)), self._block(body)))
                self._loop(lambda: self._block(otherwise))
            case ast.With(items, body):
                with self._uncertain():  # a manager may swallow an exception
                    for item in items:
                        self._enter_context(item)
                    self._block(body)
            case ast.Try(body, _, otherwise, final) if calls.predicts:
                return self._block([*body, *otherwise, *final])
            case ast.Try(body, handlers, otherwise, final):
                with self._uncertain():
                    for handler in (x for x in handlers if x.name):
                        self._assign(ast.Name(handler.name or ""), calls.new(handler))
                    for block in body, otherwise, *(x.body for x in handlers), final:
                        self._block(block)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef(name, decorator_list=[]):
                self._assign(ast.Name(name), self._closure(node))
            case ast.Expr(value):
                self._value(value)
            case ast.Assert() | ast.Raise():
                calls.use(union(*self._parts(node)))
                return isinstance(node, ast.Raise)
            case ast.Pass() | ast.Break() | ast.Continue() | ast.AnnAssign():
                pass
            case _:
                calls.unknown(f"a statement of the kind {type(node).__name__}")
                parts = (getattr(x, "body", []) for x in (node, *getattr(node, "cases", ())))
                self._block([statement for part in parts for statement in part])
        return False

    def _enter_context(self, item: ast.withitem) -> None:
        calls, managers = self._calls, self._value(item.context_expr)
        entered = [x for x in managers if kind_of(x) is None]
        calls.store(tuple(entered))  # leaving the block closes it
        for manager in filter(kind_of, managers):
            entered += calls.method(manager, "__enter__")
            calls.method(manager, "__exit__", SCALAR, SCALAR, SCALAR)
        if item.optional_vars is not None:
            self._assign(item.optional_vars, union(entered))

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        for alias in node.names:
            name = alias.asname or alias.name.partition(".")[0]
            if isinstance(node, ast.Import):
                found = (
                    sys.modules.get(alias.name)
                    and sys.modules[alias.name if alias.asname else name]
                )
            else:
                module = None if node.level else sys.modules.get(node.module or "")
                found = getattr(module, "__dict__", {}).get(alias.name)
            value = self._calls.unknown(f"importing {alias.name}") if found is None else (found,)
            self._assign(ast.Name(name), value)

    def _assign(self, target: ast.expr, value: Value) -> None:
        calls = self._calls
        match target:
            case ast.Name(name):
                before = self._locals.get(name, ())
                either = union(before, value)
                if name in self._read_later and len(either) > len(before):
                    calls.unknown(f"an assignment to {name}, which deferred code may read")
                self._locals[name] = value if self._surely_runs or calls.predicts else either
            case ast.Attribute(owner, name):
                calls.store(owners := self._value(owner), value, name := self._mangled(name))
                calls.special(owners, "__setattr__", SCALAR, value)
                for kind in map(kind_of, owners):
                    member = class_member(kind or object, name)
                    is_slot = type(member) is types.MemberDescriptorType
                    if kind is None or (hasattr(type(member), "__set__") and not is_slot):
                        calls.unknown(f"the setter of {name}")
            case ast.Subscript(owner, key):
                calls.use(index := self._value(key))
                stored = union(value, calls.items(value)) if type(key) is ast.Slice else value
                calls.store(owners := self._value(owner), stored)
                calls.special(owners, "__setitem__", index, value)
                calls.special(owners, "__delitem__", index)
            case ast.Tuple(parts) | ast.List(parts):
                has_star = any(isinstance(x, ast.Starred) for x in parts)
                for at, part in enumerate(parts):
                    self._assign(part, self._unpack(value, None if has_star else at))
            case ast.Starred(part):
                self._assign(part, calls.new(target, value))

    def _unpack(self, value: Value, at: int | None) -> Value:
        calls = self._calls
        is_tuple = all(type(x) is Local and x.elements is not None for x in value)
        is_sequence = calls.predicts and not any(hasattr(type(x), "keys") for x in value)
        if at is not None and (is_tuple or is_sequence):
            return calls.subscript(value, (at,))
        return calls.iterate(value)

    def _mangled(self, name: str) -> str:
        if not name.startswith("__") or name.endswith("__"):
            return name
        return next((x for x in self._function.__code__.co_names if x.endswith(name)), name)

    def _parts(self, node: ast.AST) -> list[Value]:
        return [self._value(x) for x in ast.iter_child_nodes(node) if isinstance(x, ast.expr)]

    def _name(self, name: str) -> Value:
        if name in self._locals:
            return self._locals[name]
        spaces = self._function.__globals__, vars(builtins)
        return next(((space[name],) for space in spaces if name in space), STATE)

    def _value(self, node: ast.expr) -> Value:
        calls = self._calls
        match node:
            case ast.Name(name):
                return self._name(name)
            case ast.Constant(constant):
                return (constant,)
            case ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
                return (-number,)
            case ast.Attribute(ast.Call(ast.Name("super"), given), name):
                return self._inherited(name, *map(self._value, given))
            case ast.Attribute(owner, name):
                return calls.attribute(self._value(owner), self._mangled(name))
            case ast.Call():
                return self._call(node)
            case ast.Subscript(owner, key):
                item = calls.subscript(self._value(owner), self._value(key))
                is_copy = isinstance(key, ast.Slice) and not calls.predicts
                return union(item, calls.new(node, item)) if is_copy else item
            case ast.Tuple(parts) | ast.List(parts):
                is_fixed = isinstance(node, ast.Tuple) or calls.predicts
                if is_fixed and not any(isinstance(x, ast.Starred) for x in parts):
                    return calls.new_tuple(node, self._parts(node))
                return calls.new_display(node, union(*self._parts(node)))
            case ast.Set() | ast.Dict():
                pairs = zip(getattr(node, "keys", ()), getattr(node, "values", ()), strict=True)
                merged = [calls.iterate(self._value(x)) for key, x in pairs if key is None]
                calls.use(union(*map(self._value, filter(None, getattr(node, "keys", ())))))
                return calls.new_display(node, union(*self._parts(node), *merged))
            case ast.BinOp(op=operation) | ast.UnaryOp(operation) | ast.Compare(_, [operation]):
                return self._operate(node, operation, self._parts(node))
            case ast.Slice(lower, upper, step):
                bounds = [self._value(x) if x else (None,) for x in (lower, upper, step)]
                return self._operate(node, node, bounds)
            case ast.IfExp(test, body, otherwise):
                truth = self._truth(self._value(test))
                branches = [body, otherwise] if truth is None else [body if truth else otherwise]
                return union(*map(self._value, branches))
            case ast.BoolOp(_, parts):
                self._truth(either := union(*map(self._value, parts)))
                return either
            case ast.NamedExpr(target, value):
                with self._uncertain():
                    self._assign(target, result := self._value(value))
                return result
            case ast.Lambda():
                return self._closure(node)
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp() | ast.DictComp():
                return self._comprehension(node, node.generators)
            case ast.Starred(items):
                return calls.iterate(self._value(items))
            case ast.Yield() | ast.YieldFrom():
                yielded = union(*self._parts(node))
                yielded = calls.iterate(yielded) if type(node) is ast.YieldFrom else yielded
                self._returned = union(self._returned, calls.new_display(node, yielded))
                return SCALAR
            case ast.Await(value):
                return self._value(value)
        return self._operate(node, node, self._parts(node))

    def _comprehension(self, node: ast.expr, loops: list[ast.comprehension]) -> Value:
        calls, before = self._calls, dict(self._locals)

        def read(depth: int) -> None:
            """Read what is inside that many of the loops."""
            for test in loops[depth - 1].ifs if depth else ():
                self._truth(self._value(test))
            if depth == len(loops):
                calls.new(node, union(*self._parts(node)))
            else:
                self._for(loops[depth].target, loops[depth].iter, lambda: read(depth + 1))

        read(0)
        own = _names_in(*(x.target for x in loops))
        self._locals = {x: y for x, y in self._locals.items() if x not in own}
        self._locals |= {name: before[name] for name in own & before.keys()}
        if isinstance(node, ast.GeneratorExp):
            self._read_later |= _names_in(node.elt, *loops[0].ifs, *loops[1:]) - own
        return calls.new_display(node, ())

    def _operate(self, node: ast.AST, operation: ast.AST, operands: list[Value]) -> Value:
        calls, kind = self._calls, type(operation)
        if calls.predicts:
            known = tuple(map(calls.constant, operands))
            is_known = kind in _COMPUTED and not has(known, MISSING)
            return calls.attempt(_COMPUTED[kind], *known) if is_known else STATE
        if kind is ast.Is or kind is ast.IsNot:
            return SCALAR
        results = calls.use(everything := union(*operands))
        calls.summary.is_external |= kind is ast.MatMult  # it depends on the thread's settings
        same = everything if kind is ast.UAdd else ()  # `+tensor` is that tensor
        return union(calls.new(node, self._joined(operation, everything)), results, same)

    def _joined(self, operation: ast.AST, operands: Value) -> Value:
        """Return the items that an operator passes on, if its operands are lists or dicts."""
        if type(operation) not in (ast.Add, ast.Mult, ast.BitOr):
            return ()
        others = [x for x in operands if x is not Some.ARRAY and not is_array(x)]
        opaque = (x for x in others if type(x) is Local and not x.is_display)
        return union(self._calls.items(tuple(others)), opaque)

    def _inherited(self, name: str, after: Value = (), owners: Value = ()) -> Value:
        """Return an attribute of `super()`."""
        found = []
        for owner in owners or self._name(self._self):
            bases = (owner if issubclass(type(owner), type) else kind_of(owner) or object).__mro__
            later = bases[bases.index((after or self._name("__class__"))[0]) + 1 :]
            found.append(
                self._calls.bind(next(vars(x)[name] for x in later if name in vars(x)), owner)
            )
        return union(*found)

    def _call(self, node: ast.Call) -> Value:
        calls, callee = self._calls, self._value(node.func)
        given: list[Value] = []
        starred: list[Value] = []
        for argument in node.args:
            if not isinstance(argument, ast.Starred):
                (starred or given).append(self._value(argument))
                continue
            match value := self._value(argument.value):
                case [Local(elements=tuple(elements))] if not starred:
                    given += elements
                case _:
                    starred.append(calls.iterate(value))
        named: dict[str, Value] = {}
        for keyword in node.keywords:
            value, name = self._value(keyword.value), keyword.arg or "**"
            named[name] = union(named.get(name, ()), value if keyword.arg else calls.iterate(value))
        calls.site = node
        return calls.call(callee, CallArguments(tuple(given), named, union(*starred)))


def _names_in(*nodes: ast.AST) -> set[str]:
    """Return the variables that the nodes mention."""
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}
