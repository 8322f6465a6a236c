"""The abstract interpreter, which reads the body of a function without running it. Any process."""

import ast
import builtins
import operator
import sys
import types
from collections.abc import Callable
from typing import Any

from stoker.compiler.analysis import first_use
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
    """Reads one call of a function. `parent` is the frame that defined an inner function."""

    def __init__(
        self, calls: Calls, function: types.FunctionType, parent: "Frame | None" = None
    ) -> None:
        self._calls, self._function, self._parent = calls, function, parent
        self._captured = {step.key: value for step, value in walk.captured(function)}
        self._locals: dict[str, Value] = {}
        self._history: list[tuple[str, Value]] = []
        """Every assignment so far, for the places that a jump or an exception may reach."""
        self._outer: set[str] = set()
        self._written: set[str] = set()
        """The names that the latest first-use block has set."""
        self._self = ""
        self._jumps = 0
        self._is_captured = False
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

        def run(arguments: CallArguments) -> Value:
            frame = Frame(self._calls, self._function, self)
            return frame._enter(node, arguments, defaults, keyword_only)

        # Frames whose variables agree share a closure, or a loop could make new ones without end.
        seen = (x for value in (*self._locals.values(), *defaults) for x in (*value, MISSING))
        made = self._calls.intern(Closure(run), node, *(x for x in seen if type(x) is not Closure))
        made[0].run, self._is_captured = run, True
        return made

    def _block(self, statements: list[ast.stmt]) -> bool:
        """Read the statements, and return whether they surely leave the function."""
        for at, statement in enumerate(statements):
            if self._statement(statement):
                return True
            match statement:
                case ast.If(test, [ast.Return()] as other, []):
                    name = None if self._varies(test) else first_use.missing(test, False)
                    return self._set_up(name, statements[at + 1 :], other)
        return False

    def _merge(self, others: Any) -> None:
        for name, value in others:
            self._locals[name] = union(self._locals.get(name, ()), value)
        self._calls.rebindings += self._is_captured

    def _loop(self, body: Callable[[], object]) -> None:
        """Read a loop's body until another pass could show nothing new."""
        calls = self._calls
        for _ in range(_MAX_PASSES):
            before, version, jumps = dict(self._locals), calls.version, self._jumps
            start, ready = len(self._history), calls.ready
            body()
            calls.ready = ready
            self._merge([*before.items(), *(self._history[start:] if self._jumps > jumps else ())])
            is_same = all(len(x) == len(before.get(name, ())) for name, x in self._locals.items())
            if calls.predicts or (is_same and calls.version == version):
                return
        calls.unknown("a loop that keeps making new kinds of values")

    def _varies(self, *nodes: ast.AST) -> set[str]:
        """Return the variables among the nodes that may depend on the index."""
        used = {x for x in first_use.names_in(*nodes) if self._frame_of(x)}
        owners = self._locals.get(self._self, ())
        is_fixed = all(is_state(x) and type(x) is not Some for x in owners)
        return used - {self._self} if is_fixed else used

    def _set_up(self, name: str | None, block: list[ast.stmt], other: list[ast.stmt]) -> bool:
        """Read a block that runs while `name` is missing. It may write, if it also sets that.

        `other` runs in its place later on. A sample must not show which of the two has run.
        """
        calls = self._calls
        is_nested = calls.predicts or calls.setting_up is not None
        if name is None or is_nested or self._varies(*block):
            return self._block(block)
        written = calls.setting_up = set()
        leaves = self._block(block)
        calls.setting_up = None
        if written:
            is_set = "" not in written and self._mangled(name) in written
            is_set = is_set and first_use.is_repeatable(name, block)
            calls.summary.writes |= not (is_set and first_use.is_hidden(name, block, other))
            calls.summary.set_up |= written
            self._written |= written
        return leaves

    def _fill(self, table: ast.expr, key: ast.expr, value: ast.expr) -> None:
        """Read a statement that sets up one item of a table, such as an open shard."""
        calls, tables = self._calls, self._value(table)
        self._value(key)
        outer, calls.setting_up = calls.setting_up, set()
        item = self._value(value)
        calls.summary.writes |= bool(calls.setting_up)
        calls.setting_up = outer
        is_library_object = all(type(x) is Some or kind_of(x) is None for x in item)
        calls.summary.set_up.update(id(x) for x in tables if type(x) is dict and is_library_object)
        calls.store(tuple(x for x in tables if id(x) not in calls.summary.set_up), item)

    def _if(self, node: ast.If) -> bool:
        if fill := first_use.fills_by_key(node):
            table, key, value = fill
            reads_table = first_use.guarded_by(table) - {self._self} & first_use.guarded_by(value)
            if not reads_table and first_use.follows_from_key(key, value, self._varies(value)):
                self._fill(table, key, value)
                return False
        calls, ready = self._calls, self._calls.ready
        pending = calls.summary.set_up - ready
        if_true, if_false = first_use.missing(node.test), first_use.missing(node.test, False)
        if self._varies(node.test):  # then only some samples would set it up
            if_true = if_false = None
        if name := if_true or if_false:
            calls.ready = ready | set(map(self._mangled, first_use.guarded_by(node.test)))
        truth, calls.ready = self._test(node.test), ready | {self._mangled(name or "")}
        if truth is not None:
            return self._block(node.body if truth else node.orelse)
        before, ready, self._written = dict(self._locals), calls.ready, set()
        leaves = self._set_up(if_true, node.body, node.orelse)
        after, self._locals, calls.ready = self._locals, before, ready
        other_leaves = self._set_up(if_false, node.orelse, node.body)
        calls.ready = ready | self._written if name else ready
        # Any other test of the name would tell whether an earlier sample has set it up.
        is_guard = self._written or (leaves and name == if_false) or calls.setting_up is not None
        calls.summary.writes |= name in pending and not is_guard
        self._merge(() if leaves else after.items())
        return leaves and other_leaves

    def _test(self, node: ast.expr) -> bool | None:
        """Read a condition, and return its outcome if a prediction knows it."""
        calls, value = self._calls, self._value(node)
        if calls.predicts:
            return None if (known := calls.constant(value)) is MISSING else bool(known)
        calls.special(value, "__bool__")
        calls.special(value, "__len__")
        return None

    def _statement(self, node: ast.stmt) -> bool:
        calls = self._calls
        match node:
            case ast.Assign() if condition := first_use.as_condition(node):
                return self._if(condition)
            case ast.Assign(targets, value):
                result = self._value(value)
                for target in targets:
                    self._assign(target, result)
            case ast.Return(value):
                self._returned = union(self._value(value) if value else (), self._returned)
                return True
            case ast.If():
                return self._if(node)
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
                self._for(target, self._value(items), body)
                self._loop(lambda: self._block(otherwise))
            case ast.While(test, body, otherwise):
                self._loop(lambda: (self._test(test), self._block(body)))
                self._loop(lambda: self._block(otherwise))
            case ast.With(items, body):
                start = len(self._history)
                managers = union(*map(self._enter_context, items))
                leaves = self._block(body)
                if any(map(kind_of, managers)):  # one of the user's may swallow an exception
                    self._merge(self._history[start:])
                    return False
                return leaves
            case ast.Try(body, handlers, otherwise, final):
                self._history += self._locals.items() if handlers or final else ()
                start = len(self._history) - len(self._locals)
                self._block([*body, *otherwise])
                for block in () if calls.predicts else (*(x.body for x in handlers), final):
                    if block:
                        self._merge(self._history[start:])
                        self._locals |= {x.name: calls.new(x) for x in handlers if x.name}
                        self._loop(lambda block=block: self._block(block))  # type: ignore[misc]
            case ast.Global(names) | ast.Nonlocal(names):
                self._outer.update(names)
            case ast.Import() | ast.ImportFrom():
                self._import(node)
            case ast.FunctionDef(name, decorator_list=[]):
                self._assign(ast.Name(name), self._closure(node))
            case ast.Expr(value):
                self._value(value)
            case ast.Assert() | ast.Raise():
                calls.use(union(*self._parts(node)))
                return isinstance(node, ast.Raise)
            case ast.Break() | ast.Continue():
                self._jumps += 1
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                calls.unknown(f"a statement of the kind {type(node).__name__}")
                parts = (getattr(x, "body", []) for x in (node, *getattr(node, "cases", ())))
                self._block([statement for part in parts for statement in part])
        return False

    def _for(self, target: ast.expr, iterable: Value, body: list[ast.stmt]) -> None:
        def one_pass() -> None:
            self._assign(target, self._calls.iterate(iterable))
            self._block(body)

        self._loop(one_pass)

    def _enter_context(self, item: ast.withitem) -> Value:
        calls, managers = self._calls, self._value(item.context_expr)
        entered = [x for x in managers if kind_of(x) is None]
        calls.store(tuple(entered))  # leaving the block closes it
        for manager in filter(kind_of, managers):
            entered += calls.method(manager, "__enter__")
            calls.method(manager, "__exit__", SCALAR, SCALAR, SCALAR)
        if item.optional_vars is not None:
            self._assign(item.optional_vars, union(entered))
        return managers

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

    def _frame_of(self, name: str) -> "Frame | None":
        return self if name in self._locals else self._parent and self._parent._frame_of(name)

    def _assign(self, target: ast.expr, value: Value) -> None:
        calls = self._calls
        match target:
            case ast.Name(name) if name in self._outer:
                if (frame := self._frame_of(name)) is None:
                    calls.store(STATE, value, name)
                else:
                    calls.unknown(f"an assignment to the nonlocal {name}")
                    frame._merge([(name, value)])
            case ast.Name(name):
                self._locals[name] = value
                self._history.append((name, value))
                self._calls.rebindings += self._is_captured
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
        if (frame := self._frame_of(name)) is not None:
            return frame._locals[name]
        spaces = self._captured, self._function.__globals__, vars(builtins)
        found = next(((space[name],) for space in spaces if name in space), STATE)
        return (
            union(found, self._calls.handle(name)) if name in self._calls.summary.set_up else found
        )

    def _value(self, node: ast.expr) -> Value:
        calls = self._calls
        match node:
            case ast.Name(name):
                return self._name(name)
            case ast.Constant(constant):
                return (constant,)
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
                truth = self._test(test)
                branches = [body, otherwise] if truth is None else [body if truth else otherwise]
                return union(*map(self._value, branches))
            case ast.BoolOp(_, parts):
                calls.special(either := union(*map(self._value, parts)), "__bool__")
                calls.special(either, "__len__")
                return either
            case ast.NamedExpr(ast.Name(name), value):
                self._merge([(name, result := self._value(value))])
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
        if isinstance(node, ast.GeneratorExp) and self._rebinds_after(node):
            calls.unknown("a generator expression whose variables change before it runs")

        def body() -> None:
            for loop in loops:
                self._assign(loop.target, calls.iterate(self._value(loop.iter)))
                for test in loop.ifs:
                    self._test(test)
            calls.new(node, union(*self._parts(node)))

        self._loop(body)
        own = first_use.names_in(*(x.target for x in loops))
        self._locals = {x: y for x, y in self._locals.items() if x not in own}
        self._locals |= {name: before[name] for name in own & before.keys()}
        return calls.new_display(node, ())

    def _rebinds_after(self, node: ast.GeneratorExp) -> bool:
        """Return whether a later line assigns to a variable that the expression reads lazily."""
        own = first_use.names_in(*(loop.target for loop in node.generators))
        lazy = [node.elt, *(x for loop in node.generators for x in loop.ifs), *node.generators[1:]]
        names = first_use.names_in(*lazy) - own
        return any(
            isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store) and x.id in names
            for x in ast.walk(source.shared_definition(self._function.__code__))
            if getattr(x, "lineno", 0) > (node.end_lineno or 0)
        )

    def _operate(self, node: ast.AST, operation: ast.AST, operands: list[Value]) -> Value:
        calls, kind = self._calls, type(operation)
        if calls.predicts:
            known = tuple(map(calls.constant, operands))
            is_known = kind in _COMPUTED and not has(known, MISSING)
            return calls.attempt(_COMPUTED[kind], *known) if is_known else STATE
        if kind is ast.Is or kind is ast.IsNot:
            return SCALAR
        results = calls.use(everything := union(*operands), consumes=kind not in _COMPUTED)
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
