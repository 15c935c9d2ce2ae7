"""What the operators of `torch.ops.tensorweld` share: a call on the CPU is a graph of one node."""

import functools
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._fx.text import HEADER, constant_text, type_text
from .._runtime.engine import Engine, Program
from .._torch import view_base


class Decomposition(NamedTuple):
    """An operator in plain PyTorch, for a compiler that can fuse it with its neighbours."""

    definition: Callable[..., Any]
    on_cpu: bool  # whether that is better than a call of our kernel


DECOMPOSITIONS: dict[str, Decomposition] = {}  # by the name of an operator or of its overload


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


def _argument_text(name: str, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(constant_text, value))}]"
    return name if isinstance(value, Tensor) else constant_text(value)


def run_on_cpu(name: str, arguments: Mapping[str, Any], results: int, wanted: int) -> list[Tensor]:
    """Returns the first `wanted` of the operator's results."""
    names = [f"result.{index}" for index in range(results)]
    return _run(f"{', '.join(names)} = {name}", arguments, names[:wanted])


def run_declared(
    name: str, arguments: Mapping[str, Any], dtype: torch.dtype, shape: Sequence[int]
) -> Tensor:
    """For an operator whose result's type does not follow from its arguments."""
    declared = type_text(dtype, [str(size) for size in shape])
    return _run(f"result: {declared} = tensorweld.{name}", arguments, ["result"])[0]


def _run(call: str, arguments: Mapping[str, Any], returned: Sequence[str]) -> list[Tensor]:
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    weights = [key for key, value in tensors.items() if _is_weight(value)]
    order = sorted(tensors, key=lambda key: key not in weights)
    lines = [
        f"{'param' if key in weights else 'input'} {key}: "
        + type_text(tensors[key].dtype, [str(size) for size in tensors[key].shape])
        for key in order
    ]
    given = ", ".join(f"{key}={_argument_text(key, value)}" for key, value in arguments.items())
    lines += [f"{call}({given})", f"return {', '.join(returned)}"]
    text = "\n".join([HEADER, "graph {", *lines, "}"])
    settings = os.environ.get("TENSORWELD_ISA"), torch.get_num_threads()
    program = _compile(text, len(weights), "rank_group" in arguments, *settings)
    return program.run([tensors[key] for key in order])


def with_fresh_results(definition: Callable[..., Any]) -> Callable[..., Any]:
    """An operator's results are contiguous, and share memory with nothing."""
    fresh = functools.partial(torch.clone, memory_format=torch.contiguous_format)

    @functools.wraps(definition)
    def anywhere(*args: Any, **kwargs: Any) -> Any:
        results = definition(*args, **kwargs)
        return fresh(results) if isinstance(results, Tensor) else type(results)(map(fresh, results))

    return anywhere
