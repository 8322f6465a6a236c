"""The entries that stand for Python's operators on arrays and tensors in a lazy run. Any process.

They are not in the registry's table, since an operator on other values may do anything.
"""

import ast
import operator

import torch

from stoker.compiler.registry import CHANGES_ITS_OBJECT, UNLOOPED, Effect, Guard, Op

ARITHMETIC: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and",
    ast.BitOr: "or",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
}
COMPARISONS: dict[type, str] = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
}
UNARY: dict[type, str] = {ast.USub: "neg", ast.UAdd: "pos", ast.Invert: "invert"}


def _entry(name: str, effect: Effect, *others: str) -> Op:
    """Return an operator's entry. `others` are the special methods that it may fall back on."""
    methods = [f"__{x}__" for x in (name, *others) if hasattr(torch.Tensor, f"__{x}__")]
    guard = Guard((torch.Tensor, method) for method in methods)
    return Op(f"operator.{name}", getattr(operator, f"__{name}__"), effect, guard=guard)


OPERATORS = {
    **{x: _entry(x, UNLOOPED, f"r{x}") for x in ARITHMETIC.values()},
    **{f"i{x}": _entry(f"i{x}", CHANGES_ITS_OBJECT, x, f"r{x}") for x in ARITHMETIC.values()},
    **{x: _entry(x, UNLOOPED, *COMPARISONS.values()) for x in COMPARISONS.values()},
    **{x: _entry(x, UNLOOPED) for x in (*UNARY.values(), "getitem")},
    "setitem": _entry("setitem", CHANGES_ITS_OBJECT),
    "assign": Op("operator.setitem", operator.setitem, None),  # of a proxy into a real object
}
"""The entries by the name of the special method. One gets a call only if an operand is a proxy."""
