"""The values in new nodes' metadata, worked out without any data."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from .._torch import (
    FakeTensor,
    FakeTensorMode,
    OpOverload,
    enable_python_dispatcher,
    pytree,
    size_hint,
    sizes_key,
    tensor_metadata,
    without_fake_errors,
    without_modes,
)
from . import effects


def mode_of(values: Iterable[Any]) -> FakeTensorMode:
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


def fresh(tensor: FakeTensor) -> FakeTensor:
    """As `like`, without the mode's slow dispatch. No mode may be active."""
    meta = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")  # the least SymPy
    if sizes_key(meta.stride()) != sizes_key(tensor.stride()):
        meta = meta.new_empty_strided(tensor.shape, tensor.stride())
    return FakeTensor(tensor.fake_mode, meta, tensor.device)


def evaluate(mode: FakeTensorMode, target: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """A graph's values may be real, or each of a mode of its own."""

    def adopt(value: Any) -> Any:
        is_stranger = isinstance(value, torch.Tensor) and not mode.is_our_fake(value)
        return like(value) if is_stranger else value

    with faking(mode):
        args, kwargs = map_aggregate(map_arg((args, kwargs), lambda n: n.meta["val"]), adopt)
        return target(*args, **kwargs)


def _value_of(node: Node) -> Any:
    """What the node gives for its operands' present values. None where that cannot be told."""
    if node.target is operator.getitem or isinstance(node.target, OpOverload):
        with suppress(Exception), without_fake_errors():
            operands = [each.meta["val"] for each in node.all_input_nodes]
            return evaluate(
                mode_of(pytree.tree_leaves(operands)), node.target, node.args, node.kwargs
            )
    return None


def infer_value(node: Node) -> None:
    """For a node that a user's pass made without one. Where that fails, no pass looks into it."""
    if (value := _value_of(node)) is not None:
        node.meta["val"] = value


def _contradicts(old: Any, new: Any) -> bool:
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return any(map(_contradicts, old, new))
    if not (isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor)):
        return False
    hints = (list(map(size_hint, each.shape)) for each in (old, new))
    return (old.dtype, old.dim()) != (new.dtype, new.dim()) or any(
        None not in pair and pair[0] != pair[1] for pair in zip(*hints, strict=True)
    )


def _correct(node: Node) -> bool:
    if node.meta.get("unbacked_bindings") or (
        node.target is not operator.getitem and effects.may_write(node.target)
    ):
        return False
    value = _value_of(node)
    if not _contradicts(node.meta.get("val"), value):
        return False
    node.meta["val"] = value
    if "tensor_meta" in node.meta and isinstance(value, torch.Tensor):
        node.meta["tensor_meta"] = tensor_metadata(value)
    return True


def refresh(graph: Graph, suspects: list[list[Node]]) -> bool:
    """A pass that rewires a node often leaves its old value. This corrects those of the suspects,
    whose groups are alike, and of all that follows from them. Returns whether any was stale."""
    pending: set[Node] = set()
    for first, *others in suspects:
        if _correct(first):
            pending.update(first.users, others)
    was_stale = bool(pending)
    for node in graph.nodes if pending else ():
        if node in pending and _correct(node):
            pending.update(node.users)
    return was_stale
