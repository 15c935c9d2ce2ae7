"""An operator's definition is a function in plain PyTorch. It serves for tracing, for Inductor, and
on every device but the CPU. Its name and its parameters are those of the operator's row."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

from .._fx.operators import OPERATORS, Operator

Result = TypeVar("Result")

DEFINITIONS: dict[str, Callable[..., Any]] = {}


def bound(operator: Operator, function: Callable[..., Result]) -> Callable[..., Result]:
    """`function` gets every argument by name, with the row's defaults."""
    defaults = {name: each.default for name, each in operator.parameters.items() if each.fallback}

    def call(*args: Any, **kwargs: Any) -> Result:
        return function(**defaults | operator.bind(args, kwargs))

    return call


def definition(function: Callable[..., Result]) -> Callable[..., Result]:
    name = function.__name__
    DEFINITIONS[name] = functools.wraps(function)(bound(OPERATORS[name], function))
    return DEFINITIONS[name]
