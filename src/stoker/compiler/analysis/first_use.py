"""Recognising, by its syntax, code that sets something up on first use. Any process."""

import ast


def names_in(*nodes: ast.AST) -> set[str]:
    """Return the variables that the nodes mention."""
    return {x.id for node in nodes for x in ast.walk(node) if isinstance(x, ast.Name)}


def _named(node: ast.expr) -> str | None:
    match node:
        case ast.Attribute(attr=name) | ast.Name(name):
            return name
        case ast.Call(ast.Name("hasattr" | "getattr"), [_, ast.Constant(str(name)), *_]):
            return name
    return None


def missing(test: ast.expr, outcome: bool = True) -> str | None:
    """Return the attribute or global that is not set up yet, if `test` has that outcome."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return missing(operand, not outcome)
        case ast.BoolOp(operator, values):
            names = [missing(value, outcome) for value in values]
            each_holds = isinstance(operator, ast.And) == outcome
            return next(filter(None, names), None) if each_holds or all(names) else None
        case ast.Compare(left, [ast.Is() | ast.IsNot() as operator], [ast.Constant(None)]):
            return _named(left) if isinstance(operator, ast.Is) == outcome else None
        case ast.Compare(left, [ast.Eq() | ast.NotEq() as operator], [ast.Call(function)]):
            differs = isinstance(operator, ast.NotEq) == outcome
            return _named(left) if differs and _named(function) == "getpid" else None
    return None if outcome else _named(test)


def guarded_by(test: ast.expr) -> set[str]:
    """Return the attributes and globals that a condition reads."""
    return {name for x in ast.walk(test) if isinstance(x, ast.expr) and (name := _named(x))}


def is_hidden(name: str, block: list[ast.stmt], other: list[ast.stmt]) -> bool:
    """Return whether the block that sets `name` up gives the same result as the other branch."""
    returns = [x for one in (*block, *other) for x in ast.walk(one) if isinstance(x, ast.Return)]
    gives_it = all(x.value is None or _named(x.value) == name for x in returns)
    return gives_it and all(isinstance(x, (ast.Return, ast.Pass)) for x in other)


def fills_by_key(statement: ast.If) -> tuple[ast.expr, ast.expr, ast.expr] | None:
    """Return the table, key and value of `if key not in table: table[key] = value`."""
    match statement:
        case ast.If(ast.Compare(key, [ast.NotIn()], [table]), [ast.Assign([target], value)], []):
            if ast.unparse(target) == f"{ast.unparse(table)}[{ast.unparse(key)}]":
                return table, key, value
    return None


def follows_from_key(key: ast.expr, value: ast.expr, varying: set[str]) -> bool:
    """Return whether the value uses the varying variables only through the key's expression."""
    if ast.dump(value) == ast.dump(key):
        return True
    if isinstance(value, ast.Name):
        return value.id not in varying
    parts = (x.value if isinstance(x, ast.keyword) else x for x in ast.iter_child_nodes(value))
    return all(follows_from_key(key, x, varying) for x in parts)  # type: ignore[arg-type]


def is_repeatable(name: str, block: list[ast.stmt]) -> bool:
    """Return whether a block that sets `name` up does so at once, from none of its own results."""
    seen: set[str | None] = set()
    for statement in block:
        nodes = list(ast.walk(statement))
        for node in nodes:
            match node:
                case ast.AugAssign():
                    return False
                case ast.Assign([target], ast.Compare() | ast.BoolOp()) if _named(target) == name:
                    return False
        places = [x for x in nodes if isinstance(x, ast.Attribute)]
        seen |= {x.attr for x in places if isinstance(x.ctx, ast.Load)}
        is_simple = isinstance(statement, ast.Assign)
        if is_simple and any(x.attr in seen for x in places if isinstance(x.ctx, ast.Store)):
            return False
    return True


def as_condition(statement: ast.Assign) -> ast.If | None:
    """Rewrite `x = x or y` as `if not x: x = y`."""
    match statement:
        case ast.Assign([target], ast.BoolOp(ast.Or(), [old, new])):
            if ast.unparse(target) == ast.unparse(old):
                return ast.If(ast.UnaryOp(ast.Not(), old), [ast.Assign([target], new)], [])
    return None
