"""Questions about the nodes of a functional ATen graph, whose values are in their metadata."""

import operator
import os
import re
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.fx import Node

from .. import _native
from .._torch import FakeTensor, OpOverload, has_symbolic_layout, schema, size_hint
from .operators import OPERATORS
from .text import DTYPE_CODES, MAX_RANK, expression

PLAIN_TYPES = (FakeTensor, torch.Tensor, torch.nn.Parameter)
SIZE_TYPES = (int, torch.SymInt)

_FRAME = re.compile(r'File "(.*)", line (\d+)')
_LIBRARIES = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, _native.__file__))


def value(node: Node) -> Any:
    return node.meta.get("val")


def values_of(node: Node) -> Sequence[Any]:
    """One for each result."""
    found = node.meta.get("val")
    return found if isinstance(found, tuple | list) else [found]


def tensors_of(node: Node) -> list[torch.Tensor]:
    return [each for each in values_of(node) if isinstance(each, torch.Tensor)]


def is_plain(tensor: object) -> bool:
    """Whether it is nothing but strided memory of a known dtype on the CPU."""
    return (
        type(tensor) in PLAIN_TYPES
        and isinstance(tensor, torch.Tensor)
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and tensor.dtype in DTYPE_CODES
        and tensor.dim() <= MAX_RANK
        and not (tensor.is_conj() or tensor.is_neg())
    )


def parent(node: Node) -> Node:
    first = node.args[0]
    assert isinstance(first, Node)
    return first


def is_item(node: Node) -> bool:
    return node.target is operator.getitem


def is_store(node: Node) -> bool:
    return node.target is torch.ops.aten.copy_.default and parent(node).op == "placeholder"


def is_wrapped_float(node: Node) -> bool:
    """Whether an input is what Dynamo makes of a Python float that it does not specialise."""
    tensor = value(node)
    wrapped = is_plain(tensor) and tensor.dtype == torch.float64 and tensor.dim() == 0
    return wrapped and not any(map(is_store, node.users))


def symbols_of(values: Iterable[Any]) -> set[Any]:
    """Those in sizes, and in the shapes of tensors."""
    sizes = (size for each in values for size in getattr(each, "shape", [each]))
    return {symbol for size in sizes for symbol in getattr(expression(size), "free_symbols", ())}


def divided_symbols(node: Node) -> set[Any]:
    """The symbols of widths that the node splits into halves, heads or groups. Whether they divide
    evenly, as fusions need, shows only in their values."""
    is_ours = isinstance(node.target, OpOverload) and node.target.namespace == "tensorweld"
    ours = OPERATORS.get(str(node.target).split(".")[1]) if is_ours else None
    if ours and (ours.quantiser or ours.format or "kv_heads" in ours.parameters):
        given = [value(each) for each in node.all_input_nodes]
        return symbols_of(given) - symbols_of(given[0].shape[:-1])
    widths = [tensor.shape[-1] for tensor in tensors_of(node) if tensor.dim()]
    return symbols_of(width for width in widths if "//" in str(expression(width)))


def mutates(node: Node) -> bool:
    """Other than by storing to an input, as a functional graph does at its end."""
    is_mutable = isinstance(node.target, OpOverload) and schema(node.target).is_mutable
    return is_mutable and not is_store(node)


def is_view(node: Node) -> bool:
    if is_item(node):
        return is_view(parent(node))
    return isinstance(node.target, OpOverload) and node.target.is_view


def base_of(node: Node) -> Node:
    """The node whose memory this one's result lies in."""
    while is_view(node) or is_store(node):
        node = parent(node)
    return node


def has_effect(node: Node) -> bool:
    tags = node.target.tags if isinstance(node.target, OpOverload) else []
    return torch.Tag.nondeterministic_seeded in tags or not node.users


def operator_name(node: Node) -> str:
    """Such as "aten.add.Tensor". A mutating custom operator is named through its wrapper."""
    if isinstance(node.target, OpOverload):
        return str(node.target)
    inner = [arg for arg in node.args if isinstance(arg, OpOverload)]
    if inner and inner[0].namespace not in ("aten", "prims", "tensorweld"):
        return str(inner[0])
    return "higher_order." + re.sub(r"\W", "_", getattr(node.target, "__name__", "call"))


def source_of(node: Node) -> str | None:
    """The innermost line of the user's code that led to the node."""
    for path, line in reversed(_FRAME.findall(node.meta.get("stack_trace") or "")):
        if not path.startswith(_LIBRARIES):
            return f"{path}:{line}"
    return None


def example(size: int | torch.SymInt) -> int:
    """A typical value, without adding a guard."""
    hint = size if type(size) is int else size_hint(size)
    return 2 if hint is None else max(hint, 0)


def dense_order(tensor: torch.Tensor) -> list[int] | None:
    """The axes as they lie in memory, outermost first. None if there are gaps or overlaps."""
    sizes, strides = list(map(example, tensor.shape)), list(map(example, tensor.stride()))
    for key in (None, lambda axis: -strides[axis]):  # row-major, where that fits too
        order, expected = sorted(range(len(sizes)), key=key), 1
        for axis in reversed(order):
            if sizes[axis] > 1 and strides[axis] != expected:
                break
            expected *= max(sizes[axis], 1)
        else:
            return order
    return None


def is_contiguous(tensor: torch.Tensor) -> bool:
    """Asking a tensor of symbolic sizes could add a guard."""
    if not has_symbolic_layout(tensor):
        return tensor.is_contiguous()
    return dense_order(tensor) == list(range(tensor.dim()))
