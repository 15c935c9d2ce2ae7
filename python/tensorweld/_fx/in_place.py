"""Writes in place that need no functionalising, which makes a trace several times slower.

A tracer has later readers of a tensor take it from the node that wrote to it. So where no view of
it is read afterwards, that node can simply be its functional variant.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch import TorchDispatchMode, is_view, schema
from . import nodes

_SIMPLE = (
    "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor clamp_.default masked_fill_.Scalar "
    "index_put_.default scatter_.src scatter_.value"
)
_FUNCTIONAL = {
    getattr(getattr(torch.ops.aten, name), form): getattr(getattr(torch.ops.aten, name[:-1]), form)
    for name, form in (each.split(".") for each in _SIMPLE.split())
}


class NeedsFunctionalising(Exception):
    """A write in place is not simple."""


class OnlySimpleWrites(TorchDispatchMode):
    """Stops a trace early, at a write that `make_functional` would refuse anyway."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema(func).is_mutable and (func not in _FUNCTIONAL or is_view(args[0])):
            raise NeedsFunctionalising
        return func(*args, **kwargs or {})


def _is_read_from(node: Node, writer: Node) -> bool:
    """Whether its memory is, other than as what `writer` overwrites."""
    return any(
        (user > writer and not str(user.target).startswith("aten.sym_"))
        or (nodes.is_view(user) and _is_read_from(user, writer))
        for user in node.users
    )


def _keeps_dtype(writer: Node) -> bool:
    """The functional variant's result would take a wider operand's dtype."""
    own = nodes.value(writer).dtype
    others = [each.dtype for node in writer.all_input_nodes for each in nodes.tensors_of(node)]
    indexes = "index_put" in str(writer.target) or "scatter" in str(writer.target)
    return indexes or all(dtype in (own, torch.bool) for dtype in others)


def make_functional(graph: Graph) -> None:
    for node in filter(nodes.mutates, graph.nodes):
        target = nodes.parent(node)
        is_own = target.op == "call_function" and not nodes.is_view(target)
        if not (is_own and _keeps_dtype(node)) or _is_read_from(target, node):
            raise NeedsFunctionalising
        node.target = _FUNCTIONAL[node.target]
