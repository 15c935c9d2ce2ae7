"""Calls of operators that the IR knows by name alone.

A custom operator has one spelling, however it was called or wrapped: every argument of its schema,
by name, and as results what it returns and then the new values of what it writes to.
"""

import functools
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .._torch import OpOverload, pytree, schema, without_modes
from .text import DTYPES_BY_NAME

Arguments = Sequence[tuple[str | None, Any]]  # each with its keyword, if it has one

DEFAULT = ".default"  # ends the keyword of an argument that is at its default
UNSEEN = "torch.ops."  # starts the name of a call that no pass may look into

WRAPPERS = ("auto_functionalized", "auto_functionalized_v2")
_IMPORTED = ("aten", "prims", "tensorweld", "_c10d_functional")


def is_custom(target: object) -> bool:
    return isinstance(target, OpOverload) and target.namespace not in _IMPORTED


class Parameter(NamedTuple):
    """Of an operator's schema, which is slow to read."""

    kind: str
    is_float: bool
    is_string: bool
    is_positional: bool
    has_default: bool
    default: Any


@functools.cache
def parameters_of(operator: OpOverload) -> dict[str, Parameter]:
    return {
        each.name: Parameter(
            str(each.real_type),
            isinstance(each.type, torch.FloatType),
            isinstance(each.type, torch.StringType),
            not each.kwarg_only,
            each.has_default_value(),
            _decode_enum(str(each.real_type), each.default_value),
        )
        for each in schema(operator).arguments
    }


@functools.cache
def written_parameters(operator: OpOverload) -> list[str]:
    parameters = schema(operator).arguments
    return [each.name for each in parameters if each.alias_info and each.alias_info.is_write]


def by_name(operator: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    return dict(zip(parameters_of(operator), args, strict=False), **kwargs)


def _without_bases(operator: OpOverload, kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """None where the operator writes to views or lists, which have no results of their own."""
    given = dict(kwargs)
    bases = enumerate(given.pop("_all_bases"))
    for name in written_parameters(operator):
        index = given.pop(f"_{name}_base_index", -1)
        expected, given[name] = (None, None) if index is None else next(bases, (-2, None))
        if index != expected:
            return None
    return given if given.keys() <= parameters_of(operator).keys() else None


def custom_call(node: Node) -> tuple[OpOverload, Arguments] | None:
    """The custom operator that the node calls, with its arguments in their one spelling."""
    operator: Any = node.target
    given: Mapping[str, Any] | None = node.kwargs
    if is_custom(operator):
        given = by_name(operator, node.args, node.kwargs)
    elif getattr(operator, "__name__", None) in WRAPPERS and is_custom(node.args[0]):
        operator = node.args[0]
        if "_all_bases" in node.kwargs:
            given = _without_bases(operator, dict(node.kwargs))
    else:
        return None
    if given is None:
        return None
    arguments = []
    for name, parameter in parameters_of(operator).items():
        value = given.get(name, parameter.default)
        if type(value) is not Node:
            value = list(value) if isinstance(value, tuple) else value
            value = float(value) if parameter.is_float and type(value) is int else value
            name += DEFAULT * (parameter.has_default and value == parameter.default)
        arguments.append((name, value))
    return operator, arguments


# From the IR back to PyTorch


def find_operator(name: str) -> OpOverload | None:
    space, packet, overload, *_ = [*name.removeprefix(UNSEEN).split("."), "default", "default"]
    found = getattr(getattr(getattr(torch.ops, space, None), packet, None), overload, None)
    return found if isinstance(found, OpOverload) else None


def require_operator(name: str) -> OpOverload:
    found = find_operator(name)
    if found is None:
        raise ValueError(f"a rule calls {name}, but torch.ops has no such operator")
    return found


def decode(argument: Any, other: Callable[[dict[str, Any]], Any]) -> Any:
    """An argument from its JSON. `other` gives tensors and symbolic sizes."""
    if isinstance(argument, list):
        return [decode(each, other) for each in argument]
    if not isinstance(argument, dict):
        return argument
    if "float" in argument:
        return float(argument["float"])
    return DTYPES_BY_NAME[argument["dtype"]] if argument.keys() == {"dtype"} else other(argument)


def _decode_enum(kind: str, value: Any) -> Any:
    """A schema gives a dtype by its number, and the IR names a device or a layout in a string."""
    if type(value) is int and "ScalarType" in kind:
        return _dtype_of(value)
    if isinstance(value, str) and "Device" in kind:
        return torch.device(value)
    if isinstance(value, str) and value.startswith("torch.") and "str" not in kind:
        return getattr(torch, value.removeprefix("torch."))
    return value


@functools.cache
def _dtype_of(number: int) -> torch.dtype:
    with without_modes():
        return torch.ops.aten.empty.memory_format([0], dtype=number, device="meta").dtype  # type: ignore[no-any-return]


def bind(operator: OpOverload, arguments: Arguments) -> dict[str, Any]:
    """By their parameters' names, in the schema's order."""
    parameters = parameters_of(operator)
    positional = [name for name, each in parameters.items() if each.is_positional]
    given = {}
    for position, (keyword, value) in enumerate(arguments):
        if keyword is None and position >= len(positional):
            raise ValueError(f"a rule gives too many arguments to {schema(operator)}")
        name = positional[position] if keyword is None else keyword.removesuffix(DEFAULT)
        if name not in parameters:
            raise ValueError(f"a rule gives the argument '{name}' to {schema(operator)}")
        given[name] = _decode_enum(parameters[name].kind, value)
    return {name: given[name] for name in parameters if name in given}


def split(operator: OpOverload, given: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """As a trace would have them: positional where they can be, and no keyword at its default."""
    args: list[Any] = []
    kwargs = {}
    for position, (name, parameter) in enumerate(parameters_of(operator).items()):
        if name not in given:
            continue
        if parameter.is_positional and position == len(args):
            args.append(given[name])
        elif not (parameter.has_default and _is_same(given[name], parameter.default)):
            kwargs[name] = given[name]
    return tuple(args), kwargs


def _is_same(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def call_functionally(
    operator: OpOverload, arguments: Arguments, function: Callable[..., Any] | None = None
) -> list[torch.Tensor]:
    """Leaves the arguments as they are. `function` stands in for the operator."""
    given = bind(operator, arguments)
    written = [name for name in written_parameters(operator) if name in given]
    for name in written:
        given[name] = pytree.tree_map_only(torch.Tensor, torch.clone, given[name])
    args, kwargs = split(operator, given)
    returned = (function or operator)(*args, **kwargs)
    aliases = [result.alias_info for result in schema(operator).returns]
    in_place = any(alias and alias.is_write for alias in aliases)
    results = [returned, *(given[name] for name in written if not in_place)]
    return [each for each in pytree.tree_leaves(results) if isinstance(each, torch.Tensor)]


def lent_arguments(text: str, operands: Sequence[torch.Tensor], sizes: Iterable[int]) -> Arguments:
    """Those of a tw_foreign_call. `sizes` has the value of each of its integers."""
    integers = iter(sizes)

    def fill(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(fill, argument))
        if type(argument) is int or (isinstance(argument, dict) and "size" in argument):
            return next(integers)
        return decode(argument, lambda tensor: operands[tensor["operand"]])

    return [(keyword, fill(argument)) for keyword, argument in json.loads(text)]
