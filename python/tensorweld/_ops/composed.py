"""The definitions of operators that are made of stages.

An operator's traits and parameters show which stages it has. As in the C library, each stage finds
its arguments and gives its results by their names.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._fx.operators import OPERATORS, Operator
from . import quantised  # noqa: F401  (for its definitions)
from .collective import all_reduce
from .definition import DEFINITIONS, bound
from .fused import inverse_rms, linear

Arguments = dict[str, Any]


def _stage(name: str | None, given: Arguments) -> Any:
    if name not in DEFINITIONS:
        raise NotImplementedError(f"tensorweld::{name} has no definition in PyTorch")
    return DEFINITIONS[name](**{k: given[k] for k in OPERATORS[name].parameters if k in given})


def _norm(x: Tensor, given: Arguments) -> Any:
    if "cast_first" not in given:
        return _stage("layer_norm", given | {"x": x})
    normed = _stage("rms_norm", given | {"x": x})
    return normed if given.get("bias") is None else normed + given["bias"]


def _in_stages(operator: Operator, **given: Any) -> Any:
    results = {}
    if "mat1" in given:
        x = linear(given["mat1"], given["mat2"].t(), given.pop("bias"))
    elif operator.weight:
        x = _stage(operator.plain, given)
    else:
        x = _stage("swiglu", given) if "gate" in given else given["x"]
    if operator.is_collective:
        x = all_reduce(x, given["rank"], given["rank_group"])
    if "residual" in given:
        x = results["sum"] = x + given["residual"]
    if "inverse_rms" in operator.results:
        results["inverse_rms"] = inverse_rms(x, given["eps"])
    x = results["out"] = _norm(x, given) if "eps" in given else x
    if operator.quantiser:
        made = _stage(operator.quantiser, given | {"x": x})
        names = OPERATORS[operator.quantiser].results
        results |= zip(names, [made] if torch.is_tensor(made) else made, strict=True)
    first, *others = (results[name] for name in operator.results)
    return (first, *others) if others else first


def _by_group(operator: Operator, ends: Tensor, **given: Any) -> Tensor:
    """Each group's weight meets every row, so that no shape depends on the data."""
    stacks = [name for name, each in operator.parameters.items() if each.column_axis]
    result = None
    for group in reversed(range(ends.shape[0])):
        own = {name: given[name][group] for name in stacks if given[name] is not None}
        product = _stage(operator.plain, given | own)
        within = torch.arange(product.shape[0], device=ends.device) < ends[group]
        result = torch.where(within[:, None], product, 0 if result is None else result)
    if result is None:
        raise ValueError("ends is empty, so there is no group")
    return result


def definition_of(name: str) -> Callable[..., Any]:
    """It gives all the results of the operator's row, or raises NotImplementedError."""
    operator = OPERATORS[name]
    has_stages = operator.quantiser or operator.is_collective or "residual" in operator.parameters
    if name in DEFINITIONS or not (has_stages or operator.is_grouped):
        return DEFINITIONS.get(name, lambda *_, **__: _stage(name, {}))
    return bound(operator, functools.partial(_in_stages if has_stages else _by_group, operator))
