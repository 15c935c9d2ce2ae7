"""An operator on the CPU: a call is a graph of one node."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._fx.operators import OPERATORS, Operator
from .._fx.text import constant_text, fixed_type_text, graph_text
from .._runtime.engine import Engine, Program
from .._torch import view_base


@functools.cache
def _engine(*_settings: object) -> Engine:
    """Not a shared one: a program that falls back to one of these operators holds its own."""
    return Engine({})


@functools.lru_cache(maxsize=512)
def _compile(text: str, weight_count: int, has_collectives: bool, *settings: object) -> Program:
    try:
        return Program(_engine(*settings), text, weight_count, has_collectives=has_collectives)
    except ValueError as error:  # the place in our own text would mean nothing to the caller
        raise ValueError(re.sub(r"^<graph>:\d+:\d+: ", "", str(error))) from None


def _is_weight(tensor: Tensor) -> bool:
    """A parameter or a view of one, which counts its changes with it."""
    base = view_base(tensor)
    return isinstance(tensor if base is None else base, torch.nn.Parameter)


def run_on_cpu(operator: Operator, arguments: Mapping[str, Any], wanted: int) -> list[Tensor]:
    """Returns the first `wanted` of the operator's results."""
    names = [f"result.{name}" for name in operator.results]
    return _run(f"{', '.join(names)} = {operator.name}", arguments, names[:wanted])


def gather_on_cpu(
    x: Tensor, dim: int, rank: int, rank_group: Sequence[int], *, size: int | None = None
) -> Tensor:
    """The result's type must be declared, so without `size`, the ranks add their lengths up."""
    group, shape = {"rank": rank, "rank_group": rank_group}, list(x.shape)
    if size is None:
        lengths = {"x": torch.tensor([shape[dim]], device="cpu"), "dim": 0}
        size = int(run_on_cpu(OPERATORS["all_gather"], lengths | group, 1)[0].sum())
    shape[dim] = size
    call = f"result: {fixed_type_text(x.dtype, shape)} = tensorweld.all_gather"
    return _run(call, {"x": x, "dim": dim} | group, ["result"])[0]


def _run(call: str, arguments: Mapping[str, Any], returned: Sequence[str]) -> list[Tensor]:
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    weights = [key for key, value in tensors.items() if _is_weight(value)]
    order = sorted(tensors, key=lambda key: key not in weights)
    lines = [
        f"{'param' if key in weights else 'input'} {key}: "
        + fixed_type_text(tensors[key].dtype, tensors[key].shape)
        for key in order
    ]
    given = [f"{k}={k if k in tensors else constant_text(v)}" for k, v in arguments.items()]
    lines += [f"{call}({', '.join(given)})", f"return {', '.join(returned)}"]
    settings = os.environ.get("TENSORWELD_ISA"), torch.get_num_threads()
    program = _compile(graph_text(lines), len(weights), "rank_group" in arguments, *settings)
    return program.run([tensors[key] for key in order])
