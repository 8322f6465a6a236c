"""Recognising, by its syntax, code that opens something on first use. Any process."""

import ast

OPENERS = {"open", "File", "ZipFile", "TarFile", "ParquetFile", "connect", "memmap", "mmap"}


def called_name(node: ast.AST) -> str:
    function = getattr(node, "func", None)
    return getattr(function, "attr", None) or getattr(function, "id", "")


def _named(node: ast.expr) -> str | None:
    match node:
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
        case ast.Call(ast.Name("hasattr" | "getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return None


def missing(test: ast.expr, outcome: bool = True) -> str | None:
    """The attribute or global that is not set up in this process, if `test` has that outcome."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return missing(operand, not outcome)
        case ast.BoolOp(operator, values):
            names = [missing(value, outcome) for value in values]
            each_holds = isinstance(operator, ast.And) == outcome
            return next(filter(None, names), None) if each_holds or all(names) else None
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            return _named(left) if isinstance(operator, ast.Is) == outcome else None
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [right]):
            differs = isinstance(operator, ast.NotEq) == outcome
            return _named(left) if differs and called_name(right) == "getpid" else None
    return None if outcome else _named(test)


def opens_by_key(statement: ast.If) -> ast.expr | None:
    """The call in `if key not in handles: handles[key] = open(...)`."""
    match statement:
        case ast.If(
            ast.Compare(key, [ast.NotIn()], [table]), [ast.Assign([target], ast.Call() as call)], []
        ) if ast.unparse(target) == f"{ast.unparse(table)}[{ast.unparse(key)}]":
            return call if called_name(call) in OPENERS else None
    return None


def as_condition(statement: ast.Assign) -> ast.If | None:
    """`x = x or y` as `if not x: x = y`."""
    match statement:
        case ast.Assign([target], ast.BoolOp(ast.Or(), [old, new])):
            if ast.unparse(target) == ast.unparse(old):
                return ast.If(ast.UnaryOp(ast.Not(), old), [ast.Assign([target], new)], [])
    return None
