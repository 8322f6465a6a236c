"""Rewriting a function so that its variables, arguments and result may be proxies. Any process.

`return f(x), not y` becomes `return run.hold((run.call(f, x)(), not run.materialise(y)))`. An
expression is *loose* where its value may be a proxy, and *strict* everywhere else, which is the
default. The rewritten function keeps its globals, closure, order of evaluation and line numbers.
"""

import ast
import inspect
import sys
import types
from typing import Any

from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.source import Definition, compile_like, exact_definition
from stoker.compiler.lazy import scope
from stoker.compiler.lazy.operators import ARITHMETIC, COMPARISONS, UNARY
from stoker.compiler.lazy.rewrite_flow import OUTLET_PARAMETER, RUN_PARAMETER, FlowRewriter
from stoker.compiler.lazy.rewrite_flow import run_call as _help
from stoker.compiler.lazy.values import FIELDS
from stoker.compiler.registry import PROPERTY_NAMES

Site = tuple[int, int, int]
"""The id of a function's original code, a line in it, and a number that tells its steps apart."""

_SEES_VARIABLES = {"locals", "vars", "dir", "eval", "exec", "breakpoint", "set_trace"}
_SEES_VARIABLES |= {"_getframe", "currentframe", "f_locals", "evaluate"}
_SUSPENDS = inspect.CO_COROUTINE | inspect.CO_ITERABLE_COROUTINE | inspect.CO_ASYNC_GENERATOR
_LEFT_ALONE = ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.Match
_STEPS = ast.Name, ast.Call, ast.Subscript, ast.Attribute, ast.BinOp, ast.UnaryOp, ast.Compare
_OWNER, _KEY = "__lazy_owner__", "__lazy_key__"
_NEVER_PROXIES = {"self", "cls"}  # which saves a check at each use
_WITHOUT_SITE = {"hold", "pop", "generated", "slots", "lightened"}
_WITHOUT_SITE |= {"for_membership", "is_same", "unfilled", "concatenated"}


def _made(prepared: ast.expr, node: ast.AST) -> ast.expr:
    """Return the expression that makes a prepared call, at the node's line."""
    return ast.copy_location(ast.Call(ast.copy_location(prepared, node), [], []), node)


def _rebind(name: str, helper: str) -> ast.stmt:
    return ast.Assign([ast.Name(name, ast.Store())], _help(helper, ast.Name(name, ast.Load())))


def _outer_names(node: ast.AST) -> set[str]:
    """Return the names in a part that is left alone, but for a function's own parameters."""
    names = {x.id for x in ast.walk(node) if isinstance(x, ast.Name)}
    if isinstance(node, ast.FunctionDef) and not (node.decorator_list or node.returns):
        in_signature = {x.id for x in ast.walk(node.args) if isinstance(x, ast.Name)}
        names -= {x.arg for x in node.args.args} - in_signature
    return names


def _resizes_in_place(node: ast.AST) -> bool:
    """Return whether a statement may be an array's `resize`, which counts references to it."""
    match node:
        case ast.Expr(ast.Call(ast.Attribute(_, "resize"))):
            return True
    return False


def _loose_names(node: Definition, code: types.CodeType) -> set[str]:
    """Return the variables that only this function's own rewritten lines can reach."""
    names, shared = {*code.co_varnames, *code.co_cellvars}, {*code.co_freevars, *_NEVER_PROXIES}
    for part in ast.walk(node):
        if isinstance(part, ast.ClassDef):
            raise Unsupported("it defines a class")
        if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            names.add(part.id)
        elif isinstance(part, (ast.Global, ast.Nonlocal)):
            shared.update(part.names)
        elif _resizes_in_place(part):
            shared.update(_outer_names(part.value.func))  # type: ignore[attr-defined]
        elif isinstance(part, _LEFT_ALONE) and part is not node:
            shared.update(_outer_names(part))
    return {name for name in names - shared if "__" not in name}  # the others may be mangled


class _Rewriter(FlowRewriter):
    """Rewrites statements. For an expression, `visit` returns the strict form."""

    def __init__(self, names: set[str], code: types.CodeType, space: dict[str, Any]) -> None:
        self._names, self._globals = names, space
        self._locals = {*names, *code.co_varnames, *code.co_cellvars, *code.co_freevars}
        self._is_in_generator = bool(code.co_flags & inspect.CO_GENERATOR)

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, _LEFT_ALONE):
            return node
        if isinstance(node, _STEPS):
            if isinstance(getattr(node, "ctx", None), (ast.Store, ast.Del)):
                return self.generic_visit(node)
            new, may_be_lazy = self._either(node)
            return ast.copy_location(_help("materialise", new), node) if may_be_lazy else new
        return super().visit(node)

    def _either(self, node: ast.expr) -> tuple[ast.expr, bool]:
        rewrite = getattr(self, f"_loose_{type(node).__name__}", None)
        new, may_be_lazy = rewrite(node) if rewrite else (self.visit(node), False)
        return ast.copy_location(new, node), may_be_lazy

    def _spread(self, node: ast.expr) -> ast.expr:
        return self._through("spread", node)

    def _is_loose(self, target: ast.AST | None) -> bool:
        return isinstance(target, ast.Name) and target.id in self._names

    def _loose_Name(self, node: ast.Name) -> tuple[ast.expr, bool]:
        return node, node.id in self._names

    def _loose_Starred(self, node: ast.Starred) -> tuple[ast.expr, bool]:
        return ast.Starred(self._spread(node.value), ast.Load()), True

    def _loose_Call(self, node: ast.Call) -> tuple[Any, bool]:
        function = root = node.func
        names: list[str] = []
        while isinstance(root, ast.Attribute):
            names.insert(0, root.attr)
            root = root.value
        is_global = isinstance(root, ast.Name) and root.id not in self._locals
        is_bare = not (node.args or node.keywords)
        if is_global and scope.is_plain_call(self._globals, [root.id, *names], is_bare):  # type: ignore[attr-defined]
            return self.generic_visit(node), False
        match node:
            case ast.Call(ast.Name("isinstance"), [ast.Name() as value, kinds], []) if (
                not isinstance(kinds, ast.Starred)
            ):
                return _help("is_instance", self.visit(function), value, self.visit(kinds)), False
        if isinstance(function, ast.Attribute) and not function.attr.startswith("__"):
            function = self._member("method", function)[0]
        else:
            function = self.visit(function)
        keywords = [
            ast.keyword(x.arg, self.loose(x.value) if x.arg else self._spread(x.value))
            for x in node.keywords
        ]
        prepared = _help("call", function, *map(self.loose, node.args), keywords=keywords)
        return _made(prepared, node), True

    def _member(self, helper: str, node: ast.Attribute) -> tuple[ast.expr, bool]:
        owner, may_be_lazy = self._either(node.value)
        if may_be_lazy:
            return ast.copy_location(_help(helper, owner, ast.Constant(node.attr)), node), True
        return ast.copy_location(ast.Attribute(owner, node.attr, ast.Load()), node), False

    def _loose_Attribute(self, node: ast.Attribute) -> tuple[Any, bool]:
        if node.attr in FIELDS or node.attr in PROPERTY_NAMES:
            return self._member("field", node)
        return self.generic_visit(node), False

    def _loose_Subscript(self, node: ast.Subscript) -> tuple[Any, bool]:
        return _made(_help("item", self.loose(node.value), self.loose(node.slice)), node), True

    def _operator(
        self, node: ast.expr, name: str | None, operands: list[ast.expr], native: Any
    ) -> tuple[Any, bool]:
        """Rewrite an operator. `native` builds its usual expression from that of each operand.

        Real operands go through the run's stack and then to the operator itself, since NumPy
        reuses the memory of a temporary only if it sees no other reference to it.
        """
        if name is None or self._is_in_generator:
            return self.generic_visit(node), False
        parts = [self._either(x) for x in operands]
        if not any(may_be_lazy for _, may_be_lazy in parts):
            return native(*(part for part, _ in parts)), False
        test = _help("operates", ast.Constant(name), *(part for part, _ in parts))
        usual = ast.copy_location(native(*(_help("pop") for _ in parts)), node)
        return ast.IfExp(test, _made(_help("pop"), node), usual), True

    def _loose_BinOp(self, node: ast.BinOp) -> tuple[Any, bool]:
        name, operands = ARITHMETIC[type(node.op)], [node.left, node.right]
        if name == "add" and any(isinstance(x, (ast.List, ast.Tuple)) for x in operands):
            return _help("concatenated", *map(self.loose, operands)), True
        return self._operator(node, name, operands, lambda x, y: ast.BinOp(x, node.op, y))

    def _loose_UnaryOp(self, node: ast.UnaryOp) -> tuple[Any, bool]:
        name = UNARY.get(type(node.op))
        return self._operator(node, name, [node.operand], lambda x: ast.UnaryOp(node.op, x))

    def _loose_Compare(self, node: ast.Compare) -> tuple[Any, bool]:
        if (new := self._identity_or_membership(node)) is not None:
            return new, False
        name = COMPARISONS.get(type(node.ops[0])) if len(node.ops) == 1 else None
        operands = [node.left, *node.comparators]
        return self._operator(node, name, operands, lambda x, y: ast.Compare(x, node.ops, [y]))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        # Another thread may run it, and so must not use the run's stack.
        before, self._is_in_generator = self._is_in_generator, True
        self.generic_visit(node)
        self._is_in_generator = before
        return node

    def _loose_GeneratorExp(self, node: ast.GeneratorExp) -> tuple[ast.expr, bool]:
        item, node.elt = node.elt, ast.Constant(None)
        before, self._is_in_generator = self._is_in_generator, True
        self.generic_visit(node)
        node.elt, may_be_lazy = self._either(item)
        self._is_in_generator = before
        return (_help("generated", node), True) if may_be_lazy else (node, False)

    def _loose_IfExp(self, node: ast.IfExp) -> tuple[ast.expr, bool]:
        (body, first), (orelse, second) = self._either(node.body), self._either(node.orelse)
        return ast.IfExp(self._condition(node.test), body, orelse), first or second

    def _held(self, node: ast.expr, may_hold: bool) -> tuple[ast.expr, bool]:
        return (_help("hold", node), True) if may_hold else (node, False)

    def _loose_Tuple(self, node: ast.Tuple | ast.List) -> tuple[ast.expr, bool]:
        items = [self._either(x) for x in node.elts]
        node.elts = [item for item, _ in items]
        return self._held(node, any(may_be_lazy for _, may_be_lazy in items))

    _loose_List = _loose_Tuple

    def _loose_Dict(self, node: ast.Dict) -> tuple[ast.expr, bool]:
        pairs = list(zip(node.keys, node.values, strict=True))
        node.keys = [key and self.visit(key) for key, _ in pairs]
        node.values = [self.loose(value) if key else self._spread(value) for key, value in pairs]
        return self._held(node, bool(pairs))

    def _loose_ListComp(self, node: ast.ListComp) -> tuple[ast.expr, bool]:
        node.generators = [self.visit(x) for x in node.generators]
        node.elt, may_hold = self._either(node.elt)
        node.elt = _help("lightened", node.elt) if may_hold else node.elt
        return self._held(node, may_hold)

    def _loose_DictComp(self, node: ast.DictComp) -> tuple[ast.expr, bool]:
        node.generators = [self.visit(x) for x in node.generators]
        node.key, (node.value, may_hold) = self.visit(node.key), self._either(node.value)
        return self._held(node, may_hold)

    def visit_Return(self, node: ast.Return | ast.Expr) -> ast.AST:
        if self._is_in_generator and isinstance(node, ast.Return):
            return self.generic_visit(node)  # its value may go to any code
        node.value = node.value and self.loose(node.value)
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if _resizes_in_place(node):
            self.generic_visit(node.value)
            return node
        match node.value:
            case ast.Call(ast.Attribute(owner, "load"), [], []):
                return ast.copy_location(
                    ast.Expr(ast.Call(_help("load", self.loose(owner)), [], [])), node
                )
        return self.visit_Return(node)

    def _assigned(self, node: ast.expr) -> ast.expr:
        """Rewrite a variable's value. A list or dict that may get proxies later is made lazy."""
        match node:
            case ast.List([]) | ast.Dict([]):
                return ast.copy_location(_help("unfilled", node), node)
            case ast.Dict() | ast.DictComp() if self._is_in_generator:
                return ast.copy_location(_help("unfilled", self.loose(node)), node)
        return self.loose(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        target = node.targets[0] if len(node.targets) == 1 else None
        if self._is_loose(target):
            node.value = self._assigned(node.value)
        elif isinstance(target, (ast.Tuple, ast.List)):
            return self._unpacking(node)
        elif isinstance(target, ast.Subscript):
            parts = self.loose(node.value), self.loose(target.value), self.loose(target.slice)
            return ast.copy_location(ast.Expr(_made(_help("store", *parts), target)), node)
        else:
            return self.generic_visit(node)
        return node

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        rewrite = self._assigned if self._is_loose(node.target) else self.visit
        node.target, node.value = self.visit(node.target), node.value and rewrite(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        def updated(old: ast.expr) -> ast.expr:
            name = ast.Constant(f"i{ARITHMETIC[type(node.op)]}")
            return _made(_help("update", name, old, self.loose(node.value)), node)

        match node.target:
            case ast.Name(name) if name in self._names:
                lines: list[ast.stmt] = [
                    ast.Assign([node.target], updated(ast.Name(name, ast.Load())))
                ]
            case ast.Subscript(owner, key):
                place = [ast.Name(x, ast.Load()) for x in (_OWNER, _KEY)]
                new = updated(_made(_help("item", *place), node))
                lines = [
                    ast.Assign([ast.Name(_OWNER, ast.Store())], self.loose(owner)),
                    ast.Assign([ast.Name(_KEY, ast.Store())], self.loose(key)),
                    ast.Expr(_made(_help("store", new, *place), node)),
                    ast.Delete([ast.Name(x, ast.Del()) for x in (_OWNER, _KEY)]),
                ]
            case _:
                return self.generic_visit(node)
        return [ast.copy_location(line, node) for line in lines]

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        if node.optional_vars is None or self._is_loose(node.optional_vars):
            manager = _help("manager", self.loose(node.context_expr))
            node.context_expr = ast.copy_location(manager, node.context_expr)
            return node
        return self.generic_visit(node)


def _prologue(parameters: ast.arguments, names: set[str]) -> list[ast.stmt]:
    single = [*parameters.posonlyargs, *parameters.args, *parameters.kwonlyargs]
    packs = [x.arg for x in (parameters.vararg, parameters.kwarg) if x is not None]
    strict = [name for name in (*(x.arg for x in single), *packs) if name not in names]
    return [*(_rebind(x, "hold") for x in packs), *(_rebind(x, "materialise") for x in strict)]


def _add_sites(definition: ast.AST, code: types.CodeType) -> None:
    """Give each call of the run its `Site` as the first argument."""
    for number, node in enumerate(ast.walk(definition)):
        match node:
            case ast.Call(ast.Attribute(ast.Name(name), helper)) if name == RUN_PARAMETER:
                site: Any = id(code), node.lineno, number
                if helper not in _WITHOUT_SITE:
                    node.args.insert(0, ast.copy_location(ast.Constant(site), node))


def _renamed(code: types.CodeType, names: tuple[str, str]) -> types.CodeType:
    """Restore the qualified names of a function and of those inside it."""
    if sys.version_info >= (3, 11):
        code = code.replace(co_qualname=code.co_qualname.replace(*names, 1))
    constants = (_renamed(x, names) if type(x) is types.CodeType else x for x in code.co_consts)
    return code.replace(co_consts=tuple(constants))


def rewritten(code: types.CodeType, space: dict[str, Any]) -> types.CodeType:
    """Rewrite code that has the globals `space`, or raise `Unsupported` if it must run as it is."""
    asks_pandas = "query" in code.co_names and any(
        "@" in x for x in code.co_consts if type(x) is str
    )
    if code.co_flags & _SUSPENDS or asks_pandas or not _SEES_VARIABLES.isdisjoint(code.co_names):
        raise Unsupported("it is a coroutine, or can look at its own variables")
    node = exact_definition(code)
    names = _loose_names(node, code)
    body: Any = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
    block: Any = _Rewriter(names, code, space).generic_visit(ast.Module(body, []))
    definition: Any = ast.parse("def definition(): pass").body[0]
    definition.args, definition.body = node.args, _prologue(node.args, names) + block.body
    for name in [RUN_PARAMETER, *[OUTLET_PARAMETER] * bool(code.co_flags & inspect.CO_GENERATOR)]:
        definition.args.kwonlyargs.append(ast.arg(name))
        definition.args.kw_defaults.append(None)
    _add_sites(ast.fix_missing_locations(ast.copy_location(definition, node)), code)
    new = compile_like(definition, code)
    if new.co_freevars != code.co_freevars:
        raise Unsupported("its closure cannot be shared")
    titles = getattr(new, "co_qualname", ""), getattr(code, "co_qualname", "")
    return _renamed(new, titles).replace(co_name=code.co_name)
