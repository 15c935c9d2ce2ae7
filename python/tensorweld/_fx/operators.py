"""The C library's table of operators: their parameters, results and traits."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import _native
from .text import DTYPES_BY_NAME

_CONSTANTS = {"none": None, **DTYPES_BY_NAME}  # the others are spelt as in JSON


class Parameter(NamedTuple):
    """A tw_parameter_info."""

    name: str
    type: str
    fallback: str
    is_nullable: bool
    is_keyword_only: bool
    column_axis: int

    @property
    def default(self) -> Any:
        text = self.fallback
        return _CONSTANTS[text] if text in _CONSTANTS else json.loads(text)


@dataclass(frozen=True)
class Operator:
    """A tw_operator_info."""

    parameters: Mapping[str, Parameter]
    name: str
    results: Sequence[str]
    format: str | None
    plain: str | None
    quantiser: str | None
    is_fused: bool
    is_collective: bool
    is_grouped: bool

    @property
    def weight(self) -> Parameter | None:
        """Of a linear."""
        return next((each for each in self.parameters.values() if each.column_axis), None)

    @property
    def is_recurrence(self) -> bool:
        return "state" in self.results

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(self.parameters, args, strict=False), **kwargs)


OPERATORS = {
    fields[0]: Operator({each[0]: Parameter(*each) for each in parameters}, *fields)
    for parameters, *fields in _native.operators()
}

# By the weight's format, which is None for floats, and by whether it is grouped.
LINEARS = {
    (each.format, each.is_grouped): each
    for each in OPERATORS.values()
    if each.weight and not each.is_collective
}
