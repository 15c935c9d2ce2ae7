"""Working out the IR's symbolic sizes, whose text is nearly Python's."""

import ast
import operator
from collections.abc import Callable
from typing import Any

import torch

_OPERATORS: dict[Any, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod,
    "min": torch.sym_min, "max": torch.sym_max,
}  # fmt: skip


def _directly(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    return function(a, b)


def symbols_in(text: str) -> set[str]:
    tree = ast.parse(text, mode="eval")
    called = {id(each.func) for each in ast.walk(tree) if isinstance(each, ast.Call)}
    return {n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and id(n) not in called}


def work_out(text: str, symbol: Callable[[str], Any], apply: Callable[..., Any] = _directly) -> Any:
    """`apply` takes a function of two sizes, and those."""

    def combine(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
        return function(a, b) if type(a) is type(b) is int else apply(function, a, b)

    def block(whole: Any, index: int, count: int) -> Any:
        """As tw_block_of divides an axis."""
        longer = combine(operator.add, whole, count - 1 - index)
        return combine(operator.floordiv, longer, count)

    def walk(part: ast.expr) -> Any:
        match part:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return symbol(name)
            case ast.UnaryOp(_, operand):
                return combine(operator.sub, 0, walk(operand))
            case ast.BinOp(left, op, right):
                return combine(_OPERATORS[type(op)], walk(left), walk(right))
            case ast.Call(ast.Name("block"), args):
                return block(*map(walk, args))
            case ast.Call(ast.Name(name), args):
                return combine(_OPERATORS[name], *map(walk, args))
        raise ValueError(f"'{text}' is no size")

    return walk(ast.parse(text, mode="eval").body)
