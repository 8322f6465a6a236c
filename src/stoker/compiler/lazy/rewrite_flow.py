"""The part of the lazy rewriter for loops, generators, unpacking and conditions. Any process."""

import ast
from typing import Any

from stoker.compiler.lazy.iteration import Pattern

RUN_PARAMETER = "__lazy_run__"
"""The keyword-only parameter through which a rewritten function gets its `LazyRun`."""
OUTLET_PARAMETER = "__lazy_outlet__"
"""The parameter through which a rewritten generator function gets its `Outlet`."""


def run_call(name: str, *arguments: Any, keywords: Any = ()) -> ast.Call:
    """Return a call of that method of the run."""
    helper = ast.Attribute(ast.Name(RUN_PARAMETER, ast.Load()), name, ast.Load())
    return ast.Call(helper, [*arguments], [*keywords])


class FlowRewriter(ast.NodeTransformer):
    """Lets proxies pass through the constructs that only move values."""

    def _either(self, node: ast.expr) -> tuple[ast.expr, bool]:
        """Return the loose form, and whether it may give a proxy."""
        raise NotImplementedError

    def _is_loose(self, target: ast.AST | None) -> bool:
        raise NotImplementedError

    def loose(self, node: ast.expr) -> ast.expr:
        return self._either(node)[0]

    def _through(self, helper: str, node: ast.expr) -> ast.expr:
        """Return the loose form, passed through a method of the run if it may give a proxy."""
        new, may_be_lazy = self._either(node)
        return ast.copy_location(run_call(helper, new), node) if may_be_lazy else new

    def _target(self, node: ast.expr) -> Pattern:
        """Rewrite the target of an assignment in place, and return its pattern."""
        if isinstance(node, ast.Subscript):
            slots = ast.copy_location(run_call("slots", self.loose(node.value)), node)
            node.value, node.slice = slots, self.visit(node.slice)
            return True
        if isinstance(node, (ast.Tuple, ast.List)) and ast.Starred not in map(type, node.elts):
            return tuple([self._target(x) for x in node.elts])
        self.visit(node)
        return self._is_loose(node)

    def _unpacking(self, node: ast.Assign) -> ast.AST:
        pattern: Any = self._target(node.targets[0])
        unpacked = run_call("unpacked", ast.Constant(pattern), self.loose(node.value))
        node.value = ast.copy_location(unpacked, node.value)
        return node

    def visit_Delete(self, node: ast.Delete) -> ast.AST:
        for target in node.targets:
            self._target(target)
        return node

    def _loop(self, node: ast.For | ast.comprehension) -> None:
        """Rewrite the rest of a loop, and then its target and what it iterates over."""
        target, items = node.target, node.iter
        node.target = node.iter = ast.Constant(None)
        self.generic_visit(node)
        pattern: Any = self._target(target)
        looped = run_call("looped", self.loose(items), ast.Constant(pattern))
        node.target, node.iter = target, ast.copy_location(looped, items)

    def visit_For(self, node: ast.For) -> ast.AST:
        self._loop(node)
        return node

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        if node.is_async:
            return self.generic_visit(node)
        self._loop(node)
        return node

    def visit_Yield(self, node: ast.Yield) -> ast.AST:
        if node.value is not None:
            passed = ast.Attribute(ast.Name(OUTLET_PARAMETER, ast.Load()), "passed", ast.Load())
            node.value = ast.copy_location(ast.Call(passed, [self.loose(node.value)], []), node)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        outlet = ast.Name(OUTLET_PARAMETER, ast.Load())
        node.value = ast.copy_location(run_call("delegated", outlet, self.loose(node.value)), node)
        return node

    def _condition(self, node: ast.expr) -> ast.expr:
        """Rewrite an expression of which only the truth is used."""
        if isinstance(node, ast.BoolOp):
            node.values = [self._condition(x) for x in node.values]
        elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            node.operand = self._condition(node.operand)
        else:
            return self._through("spread", node)
        return node

    def visit_If(self, node: ast.If | ast.While) -> ast.AST:
        test, node.test = node.test, ast.Constant(None)
        self.generic_visit(node)
        node.test = self._condition(test)
        return node

    visit_While = visit_If

    def _identity_or_membership(self, node: ast.Compare) -> ast.expr | None:
        """Rewrite `is`, `in` or their negations, or return None for another comparison."""
        match node:
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant(None)]):
                node.left = self.loose(left)
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [right]):
                node.left = run_call("is_same", self.loose(left), self.loose(right))
                node.comparators = [ast.Constant(True)]
            case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
                node.left = self.visit(left)
                node.comparators = [self._through("for_membership", right)]
            case _:
                return None
        return node
