"""Rewriting a function so that each of its operations goes through a run. Any process.

`self.x[i] + 1` becomes `run.operate("add", run.getitem(run.attribute(self, "x"), i), 1)`. Loops,
names, closures and line numbers stay Python's own.
"""

import ast
import functools
import types
from itertools import chain
from typing import Any

from stoker.compiler.errors import Unsupported
from stoker.compiler.frontend.source import Definition, exact_definition

RUN = "_stoker_run"

_OPERATORS = {"Mult": "mul", "Div": "truediv", "MatMult": "matmul", "USub": "neg", "UAdd": "pos"}
_OPERATORS |= {"BitXor": "xor", "BitAnd": "and_", "BitOr": "or_", "NotEq": "ne", "LtE": "le"}
_OPERATORS |= {"GtE": "ge", "Is": "is_", "IsNot": "is_not", "NotIn": "not in"}
"""The names in `operator` that are not simply the node's name in lower case."""
_STATEMENTS = {ast.With: "with", ast.Delete: "del", ast.ClassDef: "class", ast.Match: "match"}
_STATEMENTS |= {ast.Import: "import", ast.ImportFrom: "import"}
_NEVER = {ast.Global: "global", ast.Nonlocal: "nonlocal", ast.Yield: "yield", ast.Await: "await"}
_NEVER |= {ast.YieldFrom: "yield", ast.AsyncFunctionDef: "async"}
_STEPS = ast.Call, ast.Subscript, ast.BinOp, ast.Compare


def _name(operator: ast.AST) -> str:
    return _OPERATORS.get(name := type(operator).__name__, name.lower())


def _of_run(name: str) -> ast.expr:
    return ast.Attribute(ast.Name(RUN, ast.Load()), name, ast.Load())


def _ask(method: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    nodes = [x if isinstance(x, ast.expr) else ast.Constant(x) for x in arguments]
    return ast.Call(_of_run(method), nodes, [*keywords])


def _later(node: ast.expr) -> ast.expr:
    if any(isinstance(part, ast.NamedExpr) for part in ast.walk(node)):
        raise Unsupported("it has := in a condition's later part", "assign before the condition")
    return ast.Lambda(ast.arguments([], [], None, [], [], None, []), node)


def _pattern(target: ast.expr) -> Any:
    """Return the nesting of an assignment's target: None for a name, "*" for a starred one."""
    if isinstance(target, (ast.Tuple, ast.List)):
        return tuple(map(_pattern, target.elts))
    return "*" if isinstance(target, ast.Starred) else None


class _BatchRewriter(ast.NodeTransformer):
    def __init__(self, code: types.CodeType) -> None:
        self._code, self._line = code, 0

    def visit(self, node: ast.AST) -> Any:
        if word := _NEVER.get(type(node)):
            raise Unsupported(f"it uses the {word} statement")
        if word := _STATEMENTS.get(type(node)):
            # The statement stays, unreached, since it may make a name local.
            refusal = ast.Expr(_ask("refuse", f"it uses the {word} statement"))
            return [ast.copy_location(refusal, node), node]
        line = node.lineno if isinstance(node, _STEPS) and node.lineno != self._line else 0
        self._line = line or self._line
        new = super().visit(node)
        if line and isinstance(new, ast.Call):  # so that `explain()` can name a step's line
            lines = ast.Attribute(_of_run("lines"), "append", ast.Load())
            place: Any = self._code.co_filename, line
            mark = ast.Call(lines, [ast.Constant(place)], [])
            new = ast.BoolOp(ast.Or(), [mark, ast.copy_location(new, node)])
        if new is not node and isinstance(new, (ast.expr, ast.stmt)):
            ast.copy_location(new, node)
        return new

    def _each(self, nodes: list[Any]) -> list[Any]:
        visited = [self.visit(node) for node in nodes]
        return [x for one in visited for x in (one if isinstance(one, list) else [one])]

    def function(self, node: Definition) -> None:
        arguments = node.args
        for one in ast.walk(arguments):
            if isinstance(one, ast.arg):
                one.annotation = None
        if isinstance(node, ast.Lambda):
            node.body = self.visit(node.body)
            return
        packs = [one.arg for one in (arguments.vararg, arguments.kwarg) if one is not None]
        made = [ast.Expr(_ask("new", ast.Name(name, ast.Load()))) for name in packs]
        node.body, node.returns = [*made, *self._each(node.body)], None

    def _local(self, node: Definition) -> None:
        node.args.defaults = self._each(node.args.defaults)
        node.args.kw_defaults = [one and self.visit(one) for one in node.args.kw_defaults]
        self.function(node)

    def visit_Lambda(self, node: ast.Lambda) -> Any:
        self._local(node)
        return _ask("local", node)

    def visit_FunctionDef(self, node: ast.FunctionDef) -> Any:
        if node.decorator_list:
            raise Unsupported("it defines a decorated function")
        self._local(node)
        node.decorator_list = [_of_run("local")]
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if node.id.startswith("__") and not node.id.endswith("__"):
            raise Unsupported(f"it has the private name {node.id}")
        return node

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        name = node.attr
        if not isinstance(node.ctx, ast.Load):
            refusal = _ask("refuse", f"it sets the attribute {name}", "use a local variable")
            return ast.Attribute(refusal, name, node.ctx)
        if name.startswith("__") and not name.endswith("__"):
            mangled = [x for x in self._code.co_names if x.endswith(name)]
            if len(mangled) != 1:
                raise Unsupported(f"it has the private name {name}")
            name = mangled[0]
        return _ask("attribute", self.visit(node.value), name)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        value, key = self.visit(node.value), self.visit(node.slice)
        if isinstance(node.ctx, ast.Load):
            return _ask("getitem", value, key)
        return ast.Subscript(_ask("target", value), key, node.ctx)

    def visit_Slice(self, node: ast.Slice) -> Any:
        return _ask("slice", *(x and self.visit(x) for x in (node.lower, node.upper, node.step)))

    def visit_Call(self, node: ast.Call) -> Any:
        arguments, code = self._each(node.args), self._code
        is_super = isinstance(node.func, ast.Name) and node.func.id == "super"
        if is_super and not arguments and "__class__" in code.co_freevars and code.co_argcount:
            arguments = [ast.Name(name, ast.Load()) for name in ("__class__", code.co_varnames[0])]
        return _ask("call", self.visit(node.func), *arguments, keywords=self._each(node.keywords))

    def visit_keyword(self, node: ast.keyword) -> Any:
        value = self.visit(node.value)
        node.value = value if node.arg else _ask("mapping", value)
        return node

    def visit_Starred(self, node: ast.Starred) -> Any:
        value = self.visit(node.value)
        node.value = _ask("iterate", value) if isinstance(node.ctx, ast.Load) else value
        return node

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return _ask("operate", _name(node.op), *self._each([node.left, node.right]))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.operand, ast.Constant):
            return node
        if isinstance(node.op, ast.Not):
            return ast.UnaryOp(node.op, self._test(node.operand))
        return _ask("operate", _name(node.op), self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        left, right, *rest = self._each([node.left, *node.comparators])
        names = list(map(_name, node.ops))
        if not rest:
            return _ask("operate", names[0], left, right)
        return _ask("chain", tuple(names), left, right, *map(_later, rest))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        first, *rest = self._each(node.values)
        return _ask("short_circuit", isinstance(node.op, ast.Or), first, *map(_later, rest))

    def _test(self, node: ast.expr) -> ast.expr:
        if isinstance(node, ast.BoolOp):
            return ast.copy_location(ast.BoolOp(node.op, list(map(self._test, node.values))), node)
        return ast.copy_location(_ask("truth", self.visit(node)), node)

    def _conditional(self, node: Any) -> Any:
        test, node.test = self._test(node.test), ast.Constant(None)
        self.generic_visit(node)
        node.test = test
        return node

    visit_If = visit_IfExp = visit_While = visit_Assert = _conditional

    def visit_JoinedStr(self, node: ast.JoinedStr) -> Any:
        return _ask("join", *self._each(node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        spec = self.visit(node.format_spec) if node.format_spec else ""
        return _ask("format", self.visit(node.value), node.conversion, spec)

    def _display(self, node: Any) -> Any:
        self.generic_visit(node)
        return node if isinstance(getattr(node, "ctx", None), ast.Store) else _ask("new", node)

    visit_Tuple = visit_List = visit_ListComp = _display

    def visit_Dict(self, node: ast.Dict) -> Any:
        pairs = zip(node.keys, self._each(node.values), strict=True)
        node.values = [value if key else _ask("mapping", value) for key, value in pairs]
        node.keys = [key and _ask("key", self.visit(key)) for key in node.keys]
        return _ask("new", node)

    def visit_DictComp(self, node: ast.DictComp) -> Any:
        self.generic_visit(node)
        node.key = _ask("key", node.key)
        return _ask("new", node)

    def visit_Set(self, node: ast.Set) -> Any:
        return _ask("set", ast.List(self._each(node.elts), ast.Load()))

    def visit_SetComp(self, node: ast.SetComp) -> Any:
        self.generic_visit(node)
        return _ask("set", ast.ListComp(node.elt, node.generators))

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> Any:
        return _ask("lazy", self.generic_visit(node))

    def _loop(self, node: Any) -> Any:
        if "*" in str(pattern := _pattern(node.target)):
            raise Unsupported("a loop has a starred target")
        tests, node.ifs = list(map(self._test, getattr(node, "ifs", ()))), []
        self.generic_visit(node)
        node.iter, node.ifs = _ask("iterate", node.iter, pattern), tests
        return node

    visit_For = visit_comprehension = _loop

    def visit_Assign(self, node: ast.Assign) -> Any:
        patterns = list(map(_pattern, node.targets))
        parts = chain.from_iterable(map(ast.walk, node.targets))
        starred = [x.value for x in parts if isinstance(x, ast.Starred)]
        names = [ast.Name(x.id, ast.Load()) for x in starred if isinstance(x, ast.Name)]
        if (len(patterns) > 1 and any(patterns)) or len(names) < len(starred):
            raise Unsupported("it unpacks into several targets at once")
        self.generic_visit(node)
        if patterns[0] is not None:
            node.value = _ask("unpack", node.value, patterns[0])
        return [node, *(ast.Expr(_ask("new", name)) for name in names)]

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return node if isinstance(node.target, ast.Name) else ast.Pass()
        return ast.Assign([self.visit(node.target)], self.visit(node.value))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target, name, value = node.target, _name(node.op), self.visit(node.value)
        if isinstance(target, ast.Name):
            before = ast.Name(self.visit(target).id, ast.Load())
            return ast.Assign([target], _ask("augment", name, before, value))
        if isinstance(target, ast.Subscript):
            place = self._each([target.value, target.slice])
            return ast.Expr(_ask("augment_item", name, *place, _later(value)))
        return ast.Assign([self.visit(target)], ast.Constant(None))  # which is refused

    def visit_Raise(self, node: ast.Raise) -> Any:
        self.generic_visit(node)
        node.exc = _ask("raised", node.exc)
        return node

    def visit_Try(self, node: Any) -> Any:
        """Replace the handlers with a refusal, so that a batch with an error runs eagerly."""
        refusal = ast.Expr(_ask("refuse", "it handles an error"))
        handler = ast.ExceptHandler(_ask("handled"), None, [refusal])
        body = [ast.Expr(_ask("doubt")), *self._each(node.body)]
        return ast.Try(body, [handler], self._each(node.orelse), self._each(node.finalbody))

    visit_TryStar = visit_Try


@functools.lru_cache(1024)
def _rewritten(code: types.CodeType, _file: str) -> types.CodeType | tuple[str, str]:
    try:
        node = exact_definition(code)
        node.args.defaults, node.args.kw_defaults = [], [None] * len(node.args.kwonlyargs)
        if isinstance(node, ast.Lambda):
            body: list[ast.stmt] = [ast.copy_location(ast.Return(node.body), node)]
            node = ast.copy_location(ast.FunctionDef("lambda", node.args, body, []), node)
        if isinstance(node, ast.AsyncFunctionDef):
            raise Unsupported("it is async")
        _BatchRewriter(code).function(node)
    except Unsupported as refusal:
        return refusal.reason, refusal.cure
    node.name, node.decorator_list = "_stoker_function", []
    node.args.posonlyargs.insert(0, ast.arg(RUN))
    module = ast.parse(f"def outer({', '.join(code.co_freevars)}): pass")
    module.body[0].body = [node]  # type: ignore[attr-defined]
    ast.fix_missing_locations(module)
    outer = _code_in(compile(module, code.co_filename, "exec", dont_inherit=True))
    return _code_in(outer).replace(co_name=code.co_name)


def _code_in(code: types.CodeType) -> types.CodeType:
    return next(one for one in code.co_consts if isinstance(one, types.CodeType))


def rewritten(code: types.CodeType) -> types.CodeType:
    """Return code that takes the run first, and uses the original's globals and cells."""
    if isinstance(result := _rewritten(code, code.co_filename), tuple):
        raise Unsupported(f"{code.co_name} cannot be followed: {result[0]}", result[1])
    return result
