"""The conditions on sizes under which a trace holds, as nested lists that JSON can store."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

Guard = Any  # an integer, ["size", index], or an operation's name and its operands

_OPERATIONS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add, "Mul": operator.mul, "Pow": operator.pow, "Min": min, "Max": max,
    "FloorDiv": operator.floordiv, "CleanDiv": operator.floordiv, "Mod": operator.mod,
    "PythonMod": operator.mod, "And": operator.and_, "Or": operator.or_,
    "Equality": operator.eq, "Unequality": operator.ne, "LessThan": operator.le,
    "GreaterThan": operator.ge, "StrictLessThan": operator.lt, "StrictGreaterThan": operator.gt,
}  # fmt: skip


def size_is(index: int, size: int) -> Guard:
    return ["Equality", ["size", index], size]


def size_is_not(index: int, size: int) -> Guard:
    return ["Unequality", ["size", index], size]


def _from_sympy(formula: Any, symbols: Sequence[Any]) -> Guard:
    if formula.is_Integer:
        return int(formula)
    if formula in symbols:
        return ["size", symbols.index(formula)]
    if type(formula).__name__ not in _OPERATIONS:
        raise LookupError(formula)
    return [type(formula).__name__, *(_from_sympy(part, symbols) for part in formula.args)]


def guards_of(formulas: Sequence[Any], symbols: Sequence[Any], sizes: Sequence[int]) -> list[Guard]:
    """A formula that cannot be written so holds its symbols to the sizes that were traced."""
    fixed = {symbol for symbol in symbols if symbol.is_Integer}
    guards = []
    for formula in formulas:
        try:
            guards.append(_from_sympy(formula, symbols))
        except LookupError:
            fixed |= formula.free_symbols
    return guards + [size_is(i, sizes[i]) for i, symbol in enumerate(symbols) if symbol in fixed]


def _value(guard: Guard, sizes: Sequence[int]) -> Any:
    if isinstance(guard, int):
        return guard
    name, *operands = guard
    if name == "size":
        return sizes[operands[0]]
    return functools.reduce(_OPERATIONS[name], (_value(each, sizes) for each in operands))


def all_hold(guards: Sequence[Guard], sizes: Sequence[int]) -> bool:
    try:
        return all(_value(guard, sizes) for guard in guards)
    except ZeroDivisionError:
        return False
