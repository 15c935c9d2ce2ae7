"""Registers each fused operator of the C table: its schema, its CPU kernel and its definition."""

import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._fx.operators import OPERATORS, Operator, Parameter
from .._runtime.engine import Engine
from .._torch import has_general_kernel
from .cpu import gather_on_cpu, run_on_cpu
from .definitions import Definitions, definition_of
from .triton import try_triton

Kernel = Callable[..., Any]


class Decomposition(NamedTuple):
    """An operator in plain PyTorch, for a compiler that can fuse it with its neighbours."""

    definition: Kernel
    on_cpu: bool  # whether that is better than a call of our kernel


DECOMPOSITIONS: dict[str, Decomposition] = {}  # by the name of an operator or of its overload
_defined: dict[str, Kernel] = {}  # the latest definition of each of the user's operators

_TYPES = {
    "tensor": "Tensor", "tensor[]": "Tensor[]", "int": "SymInt", "int[]": "SymInt[]",
    "dtype": "ScalarType", "string": "str", "number": "Scalar",
}  # fmt: skip

_library = torch.library.Library("tensorweld", "FRAGMENT")


def _parameter_text(parameter: Parameter) -> str:
    kind = _TYPES.get(parameter.type, parameter.type)
    text = f"{kind}{'?' * parameter.is_nullable} {parameter.name}"
    if not parameter.fallback:
        return text
    spell = json.dumps if isinstance(parameter.default, str) else str
    return f"{text}={spell(parameter.default).removeprefix('torch.')}"


def _schema(parameters: list[Parameter], returns: str) -> str:
    texts = list(map(_parameter_text, parameters))
    if keywords := sum(each.is_keyword_only for each in parameters):
        texts.insert(-keywords, "*")
    return f"({', '.join(texts)}) -> {returns}"


def _tensors(count: int) -> str:
    return f"({', '.join(['Tensor'] * count)})"


def _with_fresh_results(definition: Kernel) -> Kernel:
    """An operator's results are contiguous, and share memory with nothing."""
    fresh = functools.partial(torch.clone, memory_format=torch.contiguous_format)

    def anywhere(*args: Any, **kwargs: Any) -> Any:
        results = definition(*args, **kwargs)
        return fresh(results) if isinstance(results, Tensor) else type(results)(map(fresh, results))

    return anywhere


def _fake_linear(operator: Operator, weight: Parameter, *args: Any, **kwargs: Any) -> Any:
    """It checks nothing, so that a mistake reaches the shape rule, which names the tensor."""
    given = operator.bind(args, kwargs)
    x, w = given["x"], given[weight.name]
    columns = w.shape[max(weight.column_axis, -w.dim())]
    dtype = given.get("out_dtype") or (x.dtype if x.element_size() > 1 else torch.bfloat16)
    return x.new_empty(*x.shape[:-1], columns, dtype=dtype)


def _fake_recurrence(operator: Operator, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    """It has no definition, since those have no loops."""
    given = operator.bind(args, kwargs)
    x, state = given["v" if "v" in given else "x"], given["state"]
    dtype = torch.float32 if "dt" in given else x.dtype
    return x.new_empty(x.shape, dtype=dtype), state.new_empty(state.shape)


def _register(operator: Operator) -> None:
    name, count, parameters = operator.name, len(operator.results), [*operator.parameters.values()]

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        results = run_on_cpu(operator, operator.bind(args, kwargs), count)
        return tuple(results) if count > 1 else results[0]

    def general(*args: Any, **kwargs: Any) -> Any:
        results = try_triton(operator, operator.bind(args, kwargs), count)
        return anywhere(*args, **kwargs) if results is None else results

    if name == "all_gather":  # the result's size does not follow from the row's arguments
        parameters.append(Parameter("size", "int", "none", True, True, 0))
    elif operator.is_collective:  # the group is required, and so is all that stands before it
        parameters = [p if p.is_keyword_only else p._replace(fallback="") for p in parameters]
    fake = anywhere = _with_fresh_results(definition_of(name))
    if operator.weight and (operator.format or operator.is_grouped):
        fake = functools.partial(_fake_linear, operator, operator.weight)
    if operator.is_recurrence:
        fake = functools.partial(_fake_recurrence, operator)
    schema = _schema(parameters, _tensors(count))
    made = torch.library.custom_op(f"tensorweld::{name}", general, mutates_args=(), schema=schema)
    made.register_fake(fake)
    made.register_kernel("cpu", gather_on_cpu if name == "all_gather" else on_cpu)
    # A graph of a grouped linear's definition would grow with the number of experts.
    if not (operator.is_collective or operator.is_grouped or operator.is_recurrence):
        is_product = operator.weight is not None or name.endswith("attention")
        DECOMPOSITIONS[name] = Decomposition(anywhere, on_cpu=not is_product)


def _register_quantising(operator: Operator) -> None:
    """A norm or SwiGLU with a quantiser. Its integers are plain, and its dtypes default to None.
    A norm's floats come only from the overload `with_norm`. `custom_op` has no overloads."""
    name, has_norm = operator.name, operator.results[-1] == "out"
    count = len(operator.results) - has_norm
    parameters = [
        each._replace(fallback="none", is_nullable=True) if each.type == "dtype" else each
        for each in operator.parameters.values()
    ]

    def kernel(compute: Callable[[dict[str, Any], int], list[Tensor]]) -> Kernel:
        def call(*args: Any, return_norm: bool | None = None, **kwargs: Any) -> Any:
            given = operator.bind(args, kwargs).items()
            chosen = {k: v for k, v in given if v is not None or operator.parameters[k].is_nullable}
            results = compute(chosen, count + bool(return_norm))
            if return_norm is not None:
                return results
            return tuple(results) if count > 1 else results[0]

        return call

    def in_pytorch(given: dict[str, Any], wanted: int) -> list[Tensor]:
        results = definition(**given)
        return [results] if isinstance(results, Tensor) else list(results[:wanted])

    def in_triton(given: dict[str, Any], wanted: int) -> list[Tensor]:
        results = try_triton(operator, given, wanted)
        if results is None:
            return [each.contiguous() for each in in_pytorch(given, wanted)]
        return list(results) if wanted > 1 else [results]

    definition, anywhere = definition_of(name), _with_fresh_results(kernel(in_pytorch))
    overloads = {name: _schema(parameters, _tensors(count))}
    if has_norm:
        switch = Parameter("return_norm", "bool", "", False, True, 0)
        # A schema may grow only at its end.
        grown = sorted(
            [*parameters, switch], key=lambda each: each.name in ("rotation", "headroom")
        )
        overloads[f"{name}.with_norm"] = _schema(grown, "Tensor[]")
    for overload, schema in overloads.items():
        _library.define(overload + schema.replace("SymInt", "int"))
        _library.impl(overload, kernel(in_triton), "CompositeExplicitAutograd")
        _library.impl(overload, kernel(functools.partial(run_on_cpu, operator)), "CPU")
        torch.library.register_fake(f"tensorweld::{overload}", anywhere, lib=_library)
        DECOMPOSITIONS[overload] = Decomposition(anywhere, on_cpu=True)


def register_defined(text: str) -> None:
    """Each custom operator that `text` defines is declared, unless it has been. Its definition then
    runs on the devices that have no kernel for it."""
    definitions = Definitions(text)
    for name in definitions.own:
        operator = definitions.signature(name)
        is_new = name not in _defined
        _defined[name] = _with_fresh_results(definitions.function(operator))
        space, _, own = name.partition(".")
        qualified = f"{space}::{own}"

        def latest(*args: Any, __name: str = name, **kwargs: Any) -> Any:
            return _defined[__name](*args, **kwargs)

        if not hasattr(getattr(torch.ops, space), own):
            schema = _schema([*operator.parameters.values()], _tensors(len(operator.results)))
            torch.library.define(qualified, schema.replace("SymInt", "int"))
            torch.library.register_fake(qualified, latest)
        if is_new and not has_general_kernel(qualified):
            torch.library.impl(qualified, "default", latest)


Engine.registrars.append(register_defined)
for _operator in filter(lambda each: each.is_fused, OPERATORS.values()):
    (_register_quantising if _operator.quantiser and _operator.plain else _register)(_operator)
