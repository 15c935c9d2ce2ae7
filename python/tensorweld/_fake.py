"""The values in new nodes' metadata, worked out without any data."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from ._torch import FakeTensor, FakeTensorMode, OpOverload, enable_python_dispatcher, without_modes


def mode_of(nodes: list[Node]) -> FakeTensorMode:
    values = (node.meta.get("val") for node in nodes)
    return (
        next((v.fake_mode for v in values if isinstance(v, FakeTensor)), None) or FakeTensorMode()
    )


@contextmanager
def faking(mode: FakeTensorMode) -> Iterator[None]:
    """What is asked of sizes in here adds no guard to the user's graph."""
    with ExitStack() as stack:
        for context in (without_modes(), mode, torch.no_grad()):
            stack.enter_context(context)
        if mode.shape_env is not None:
            stack.enter_context(enable_python_dispatcher())
            stack.enter_context(mode.shape_env.suppress_guards())
        yield


def like(tensor: torch.Tensor) -> torch.Tensor:
    """In the current mode, and with memory of its own."""
    return torch.empty_strided(
        tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device
    )


def evaluate(mode: FakeTensorMode, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A graph's values may be real, or each of a mode of its own."""

    def adopt(value: Any) -> Any:
        is_stranger = isinstance(value, torch.Tensor) and not mode.is_our_fake(value)
        return like(value) if is_stranger else value

    with faking(mode):
        args, kwargs = map_aggregate(map_arg((args, kwargs), lambda n: n.meta["val"]), adopt)
        return target(*args, **kwargs)


def infer_value(node: Node) -> None:
    """For a node that a user's pass made without one. Where that fails, no pass looks into it."""
    if isinstance(node.target, OpOverload):
        with suppress(Exception):
            mode = mode_of(node.all_input_nodes)
            node.meta["val"] = evaluate(mode, node.target, node.args, node.kwargs)
