"""What an FX graph's nodes do besides computing: writes in place, aliases and streams."""

import functools
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .._torch import HigherOrderOperator, OpOverload, schema, storage_id
from .calls import by_name, written_parameters

_STREAM_NAMESPACES = ("streams", "air")  # PyTorch's, and TorchAir's
_UNDECLARED_VIEWS = ("aten::_unsafe_view", "aten::_reshape_alias", "_c10d_functional::wait_tensor")


def _is_unknown(target: Any) -> bool:
    """Such a function may do anything to its operands. torch.export's guards only look."""
    if target == "_guards_fn":
        return False
    if isinstance(target, HigherOrderOperator):
        return "mutation" in target.name()
    return not isinstance(target, OpOverload) and target is not operator.getitem


def may_write(target: Any) -> bool:
    if isinstance(target, OpOverload):
        return bool(schema(target).is_mutable) or "as_strided" in target.name()
    return _is_unknown(target)


def synchronises(target: Any) -> bool:
    namespace = getattr(target, "namespace", None)
    return namespace in _STREAM_NAMESPACES or getattr(target, "__name__", "") == "control_deps"


def stream_of(meta: dict[str, Any]) -> Any:
    custom = meta.get("custom")
    label = meta.get("stream_label")
    return custom.get("stream") if label is None and isinstance(custom, dict) else label


def _holds_tensors(node: Node) -> bool:
    value = node.meta.get("val", [])
    return isinstance(value, torch.Tensor | tuple | list)


def leaves(arguments: Any) -> list[Node]:
    found: list[Node] = []
    torch.fx.node.map_arg(arguments, found.append)
    return found


def _nodes_in(arguments: Iterable[Any]) -> list[Node]:
    return list(filter(_holds_tensors, leaves(list(arguments))))


def writes_of(node: Node) -> list[Node]:
    """The operands whose memory the node may change."""
    target = node.target
    if node.op in ("placeholder", "get_attr", "output"):
        return []
    if not isinstance(target, OpOverload):
        return _nodes_in(node.all_input_nodes) if _is_unknown(target) else []
    if not schema(target).is_mutable:
        return []
    return _nodes_in(map(by_name(target, node.args, node.kwargs).get, written_parameters(target)))


def _changes_dtype(node: Node) -> bool:
    before, after = (each.meta.get("val") for each in (node.all_input_nodes[0], node))
    return getattr(before, "dtype", None) != getattr(after, "dtype", None)


@functools.cache
def _may_alias(target: OpOverload) -> bool:
    declared = any(result.alias_info for result in schema(target).returns)
    return declared or target.name() in _UNDECLARED_VIEWS


@functools.cache
def _aliased_parameters(target: OpOverload) -> list[str]:
    return [each.name for each in schema(target).arguments if each.alias_info]


def aliases_of(node: Node) -> list[Node]:
    """The operands whose memory the node's result may lie in."""
    target = node.target
    if target is operator.getitem:
        parent = node.all_input_nodes[0]
        return [parent] if aliases_of(parent) else []
    if not isinstance(target, OpOverload):
        return writes_of(node)
    if not _may_alias(target):
        return []
    if target.name() in _UNDECLARED_VIEWS:
        return node.all_input_nodes[:1]
    if target.name().startswith("aten::to.") and _changes_dtype(node):
        return []
    return _nodes_in(map(by_name(target, node.args, node.kwargs).get, _aliased_parameters(target)))


def adds_to_temporary(node: Node) -> bool:
    """PyTorch's own norm adds its epsilon so. No other node can see that it is done in place."""
    if node.target is not torch.ops.aten.add_.Scalar:
        return False
    target = node.all_input_nodes[0]
    return (
        isinstance(target.target, OpOverload) and len(target.users) == 1 and not aliases_of(target)
    )


def exposed_memories(nodes: Sequence[Node]) -> dict[Node, list[Node]]:
    """For each node whose memory is written to, or read by its strides, all that lie in it."""
    memories: dict[Node, list[Node]] = {}
    inputs: dict[int, Node] = {}
    for node in nodes:
        memory = memories[node] = [node]
        shared = aliases_of(node)
        value = node.meta.get("val")
        is_input = node.op in ("placeholder", "get_attr")
        if is_input and isinstance(value, torch.Tensor) and value.layout == torch.strided:
            shared = [inputs.setdefault(storage_id(value), node)]
        for other in shared:
            small, large = sorted((memory, memories[other]), key=len)
            if small is not large:
                large += small
                memories.update(dict.fromkeys(small, large))
            memory = large
    exposed = [each for node in nodes for each in writes_of(node)]
    exposed += [node for node in nodes if "as_strided" in node.name]
    distinct = {id(memories[node]): memories[node] for node in exposed}
    return {member: memory for memory in distinct.values() for member in memory}
