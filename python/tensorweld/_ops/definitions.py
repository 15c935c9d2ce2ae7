"""Running an operator's definition in PyTorch, one statement at a time.

That serves for tracing, for Inductor, and on each device that has no kernel for the operator.
"""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor

from .. import _native
from .._fx.operators import OPERATORS, Operator, Parameter
from .._fx.text import DTYPES_BY_NAME
from .primitives import FUNCTIONS, KERNELS, MAKERS, PRIMITIVES, Function

Clause = Mapping[str, Any]


def _lookup(table: Mapping[str, Function], name: str) -> Function:
    if name not in table:
        raise NotImplementedError(f"{name} has no definition that PyTorch can run")
    return table[name]


def _evaluate(expression: Any, values: Mapping[int, Any]) -> Any:
    if isinstance(expression, list):
        return [_evaluate(each, values) for each in expression]
    if not isinstance(expression, dict):
        return expression
    if "variable" in expression:
        return values[expression["variable"]]
    if "dtype" in expression:
        return DTYPES_BY_NAME[expression["dtype"]]
    if "float" in expression:
        return float(expression["float"])
    name, arguments = expression["function"], expression["arguments"]
    if name == "choose":
        return _evaluate(arguments[1 if _evaluate(arguments[0], values) else 2], values)
    if name in ("and", "or"):
        return (all if name == "and" else any)(_evaluate(each, values) for each in arguments)
    return _lookup(FUNCTIONS, name)(*_evaluate(arguments, values))


class Definitions:
    """The built-in ones and, for the operators that these lack, those of `text`."""

    def __init__(self, text: str = "[]", kernels: Mapping[str, Function] = KERNELS) -> None:
        self.own: dict[str, list[Clause]] = _by_operator(text)
        self._kernels = PRIMITIVES | dict(kernels)

    def checks(self, name: str, guard: Mapping[str, Any]) -> bool:
        """The built-in guards repeat the shape rules, and a definition takes more than those."""
        return name in self.own or bool(guard["reason"])

    def _choose(self, name: str, values: Mapping[int, Any]) -> Clause:
        clauses = self.own.get(name) or _builtin().get(name)
        if not clauses:
            raise NotImplementedError(f"{name} has no definition that PyTorch can run")
        for clause in clauses:
            if all(_evaluate(g["condition"], values) for g in clause["guards"] if g["selects"]):
                for guard in clause["guards"]:
                    if self.checks(name, guard) and not _evaluate(guard["condition"], values):
                        raise ValueError(guard["reason"] or f"{name} needs {guard['text']}")
                return clause
        conditions = (g["text"] for each in clauses for g in each["guards"] if g["selects"])
        raise ValueError(f"{name} needs {' or '.join(conditions)}")

    def call(self, name: str, arguments: Sequence[Any], device: Any = None) -> Any:
        """There is an argument for each parameter. Several results come as a tuple."""
        if name in MAKERS:
            return MAKERS[name](device, *arguments)
        if (
            name in self._kernels
            and (made := self._kernels[name](*arguments)) is not NotImplemented
        ):
            return made
        device = next((each.device for each in arguments if isinstance(each, Tensor)), device)
        values = dict(enumerate(list(e) if isinstance(e, tuple) else e for e in arguments))
        clause = self._choose(name, values)
        for statement in clause["statements"]:
            written = statement["arguments"]
            given = _evaluate(written, values)
            is_absent = statement["optional"] and any(
                value is None and text is not None
                for value, text in zip(given, written, strict=True)
            )
            is_call = statement["operator"] and not is_absent
            made = self.call(statement["operator"], given, device) if is_call else given[0]
            results = statement["results"]
            values.update(zip(results, made if len(results) > 1 else [made], strict=True))
        first, *others = (values[each] for each in clause["results"])
        return (first, *others) if others else first

    def signature(self, name: str) -> Operator:
        if name not in self.own:
            if name in OPERATORS and name in _builtin():
                return OPERATORS[name]
            raise ValueError(f"there is no definition of '{name}'")
        clause = self.own[name][0]
        parameters = {
            each["name"]: Parameter(
                each["name"], each["type"], each["default"], each["nullable"], False, 0
            )
            for each in clause["parameters"]
        }
        results = [str(each) for each in clause["results"]]
        return Operator(parameters, name, results, None, None, None, False, False, False)

    def function(self, operator: Operator) -> Callable[..., Any]:
        """It takes its arguments as the operator does."""
        parameters = operator.parameters
        defaults = {name: each.default for name, each in parameters.items() if each.fallback}

        def call(*args: Any, **kwargs: Any) -> Any:
            given = defaults | operator.bind(args, kwargs)
            return self.call(operator.name, [given[name] for name in parameters])

        return call


def _by_operator(text: str) -> dict[str, list[Clause]]:
    clauses: dict[str, list[Clause]] = {}
    for clause in json.loads(text):
        clauses.setdefault(clause["operator"], []).append(clause)
    return clauses


@functools.cache
def _builtin() -> dict[str, list[Clause]]:
    return _by_operator(_native.definitions())


def definition_of(name: str) -> Callable[..., Any]:
    """Of a row of the operator table. It gives all the results of that row."""
    if name == "all_gather":  # it has a keyword that the row lacks
        return PRIMITIVES[name]
    return Definitions().function(OPERATORS[name])
