"""Writes in place that need no functionalising, which makes a trace several times slower.

A tracer has later readers of a tensor take it from the node that wrote to it. So where no view of
it is read afterwards, that node can simply be its functional variant. A copy into a slice
becomes a scatter, as functionalising would make it.
"""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch import TorchDispatchMode, is_view, schema
from . import nodes

aten = torch.ops.aten

_SIMPLE = (
    "add_.Tensor sub_.Tensor mul_.Tensor div_.Tensor clamp_.default masked_fill_.Scalar "
    "index_put_.default scatter_.src scatter_.value index_add_.default"
)
_FUNCTIONAL = {
    getattr(getattr(aten, name), form): getattr(getattr(aten, name[:-1]), form)
    for name, form in (each.split(".") for each in _SIMPLE.split())
}


class NeedsFunctionalising(Exception):
    """A write in place is not simple."""


class OnlySimpleWrites(TorchDispatchMode):
    """Stops a trace early, at a write that `make_functional` would refuse anyway."""

    _latest_slice: Any = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if schema(func).is_mutable:
            fills_slice = func is aten.copy_.default and args[0] is self._latest_slice
            if not fills_slice and (func not in _FUNCTIONAL or is_view(args[0])):
                raise NeedsFunctionalising
        result = func(*args, **kwargs or {})
        if func is aten.slice.Tensor and not is_view(args[0]):
            self._latest_slice = result
        return result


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
    indexes = "index_" in str(writer.target) or "scatter" in str(writer.target)
    return indexes or all(dtype in (own, torch.bool) for dtype in others)


def _is_own(node: Node) -> bool:
    return node.op == "call_function" and not nodes.is_view(node)


def _scatter_slice(writer: Node) -> None:
    part = nodes.parent(writer)
    if part.target is not aten.slice.Tensor or writer.users:
        raise NeedsFunctionalising
    whole = nodes.parent(part)
    earlier = (each for each in whole.users if each < writer and nodes.is_view(each))
    if not _is_own(whole) or any(_is_read_from(each, writer) for each in earlier):
        raise NeedsFunctionalising
    writer.target = aten.copy.default
    with writer.graph.inserting_after(writer):
        arguments = (whole, writer, *part.args[1:])
        filled = writer.graph.call_function(aten.slice_scatter.default, arguments, part.kwargs)
    filled.meta = writer.meta | {"val": nodes.value(whole)}
    whole.replace_all_uses_with(filled, lambda user: user > filled)


def make_functional(graph: Graph) -> None:
    for node in filter(nodes.mutates, graph.nodes):
        if node.target is aten.copy_.default:
            _scatter_slice(node)
            continue
        target = nodes.parent(node)
        if not (_is_own(target) and _keeps_dtype(node)) or _is_read_from(target, node):
            raise NeedsFunctionalising
        node.target = _FUNCTIONAL[node.target]
