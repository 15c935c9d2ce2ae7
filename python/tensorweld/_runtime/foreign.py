"""Running in PyTorch the operators that the C library hands back in the middle of a run."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Node
from torch.fx.node import map_aggregate

from .._fx import calls, nodes
from .._fx.distributed import is_functional_collective
from .._fx.text import DTYPES

if TYPE_CHECKING:
    from .._native import LentTensor


def borrow(lent: "LentTensor") -> torch.Tensor:
    memory, code, shape, strides, _ = lent
    if not memory.nbytes:
        return torch.empty(shape, dtype=DTYPES[code], device="cpu")
    return torch.frombuffer(memory, dtype=DTYPES[code]).as_strided(shape, strides)


def _operand(lent: "LentTensor", traced: torch.Tensor, may_keep: bool) -> torch.Tensor:
    """An operand as eager PyTorch would have laid it out, which some operators depend on. One that
    the operator may keep must not lie in our working memory."""
    tensor = borrow(lent)
    order = nodes.dense_order(traced)
    if order is not None and not tensor.permute(order).is_contiguous():
        return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype).copy_(tensor)
    return tensor.clone() if may_keep and lent[-1] < 0 else tensor


def _compute(node: Node, operands: Sequence["LentTensor"], integers: Sequence[int]) -> list[Any]:
    """Operands and integers come in the order in which the node's arguments were written."""
    tensors, numbers = iter(operands), iter(integers)
    is_aten = getattr(node.target, "namespace", None) == "aten"

    def fill(argument: Any) -> Any:
        value = nodes.value(argument) if isinstance(argument, Node) else argument
        if isinstance(value, torch.Tensor):
            operand = _operand(next(tensors), value, may_keep=not is_aten)
            # A view of gapped memory may not exist in our layout, but always does of a plain copy.
            gapped = nodes.is_view(node) and nodes.dense_order(value) is None
            return operand.contiguous() if gapped else operand
        is_integer = isinstance(value, int | torch.SymInt) and not isinstance(value, bool)
        return next(numbers) if is_integer else argument

    if custom := calls.custom_call(node):
        operator, given = custom
        return calls.call_functionally(operator, [(k, map_aggregate(a, fill)) for k, a in given])
    assert callable(node.target)
    args, kwargs = map_aggregate((node.args, node.kwargs), fill)
    returned = node.target(*args, **kwargs)
    values = returned if isinstance(returned, tuple | list) else [returned]
    traced = nodes.values_of(node)
    if is_functional_collective(node):  # its own wait will see only our copy
        values = [torch.ops._c10d_functional.wait_tensor(value) for value in values]
    return [value for value, shown in zip(values, traced, strict=True) if shown is not None]


def run_foreign(
    call: Node | tuple[str, str],
    operands: Sequence["LentTensor"],
    integers: Sequence[int],
    results: Sequence["LentTensor"],
) -> None:
    """A call that a rule made has no node, but its operator's name and its arguments."""
    if isinstance(call, Node):
        name, promiser = nodes.operator_name(call), "its fake implementation"
        computed = _compute(call, operands, integers)
    else:
        name, promiser = call[0], "the rule that calls it"
        tensors = [borrow(lent).clone(memory_format=torch.contiguous_format) for lent in operands]
        arguments = calls.lent_arguments(call[1], tensors, integers)
        computed = calls.call_functionally(calls.require_operator(name), arguments)
    for lent, value in zip(results, computed, strict=True):
        target = borrow(lent)
        if (value.dtype, value.shape) != (target.dtype, target.shape):
            raise RuntimeError(
                f"{name} returned {value.dtype} {list(value.shape)}, but "
                f"{promiser} promised {target.dtype} {list(target.shape)}"
            )
        target.copy_(value)
