"""The IR's plain operators in ATen, for the few that a fusion needs around it.

Each spelling takes a function that adds a call to the graph, the device, and the operator's
arguments in their order.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

aten = torch.ops.aten
Emit = Callable[..., Node]

_DEFAULT_OVERLOADS = (
    "neg abs floor round sqrt rsqrt exp expm1 log log1p sin cos tanh erf sigmoid silu gelu "
    "erfinv log2 log10 tan bitwise_not minimum maximum"
)
_TENSOR_OVERLOADS = "add sub mul div bitwise_and bitwise_or bitwise_xor eq ne lt le"
_ELEMENTWISE = {
    **{name: getattr(aten, name).default for name in _DEFAULT_OVERLOADS.split()},
    **{name: getattr(aten, name).Tensor for name in _TENSOR_OVERLOADS.split()},
    "pow": aten.pow.Tensor_Tensor,
}
_TAKE_NUMBERS = ("add", "sub", "mul", "div")  # as their second operand


def _cast(emit: Emit, x: Node, dtype: torch.dtype) -> Node:
    if x.meta["val"].dtype == dtype:
        return x
    return emit(torch.ops.prims.convert_element_type.default, x, dtype)


def _as_tensor(emit: Emit, device: torch.device, operand: Any) -> Any:
    if isinstance(operand, Node) and isinstance(operand.meta["val"], torch.Tensor):
        return operand
    kinds: dict[type, torch.dtype] = {float: torch.float32, bool: torch.bool}
    dtype = kinds.get(type(operand), torch.int64)
    return emit(aten.full.default, [], operand, dtype=dtype, device=device)


def _fma(emit: Emit, device: torch.device, *operands: Any) -> Node:
    dtype = next(each.meta["val"].dtype for each in operands if isinstance(each, Node))
    a, b, c = (_cast(emit, _as_tensor(emit, device, each), torch.float32) for each in operands)
    return _cast(emit, emit(aten.add.Tensor, emit(aten.mul.Tensor, a, b), c), dtype)


def _slice(emit: Emit, _: Any, x: Node, axis: int, start: Any, length: Any, step: int) -> Node:
    if type(start) is type(length) is int and start >= 0:
        return emit(aten.slice.Tensor, x, axis, start, start + length * step, step)
    return emit(
        aten.slice.Tensor, emit(aten.slice.Tensor, x, axis, start, None, step), axis, 0, length
    )


def _arange(emit: Emit, device: torch.device, start: Any, length: Any, step: Any) -> Node:
    settings = dict(dtype=torch.int64, device=device, requires_grad=False)
    return emit(torch.ops.prims.iota.default, length, start=start, step=step, **settings)


def _indices(x: Node, axis: int, indices: list[Node]) -> list[Node | None]:
    return [*[None] * (x.meta["val"].dim() + axis), *indices]


def _inverse_rms(emit: Emit, _: Any, x: Node, eps: float) -> Node:
    x = _cast(emit, x, torch.float32)
    mean = emit(aten.mean.dim, emit(aten.mul.Tensor, x, x), [-1], True)
    return emit(aten.rsqrt.default, emit(aten.add.Tensor, mean, eps))


def _matmul(emit: Emit, _: Any, a: Node, b: Node) -> Node:
    rank = a.meta["val"].dim()
    return emit({2: aten.mm, 3: aten.bmm}.get(rank, aten.matmul).default, a, b)


def _items(emit: Emit, pair: Node) -> list[Node]:
    return [emit(operator.getitem, pair, index) for index in range(2)]


def _sort(emit: Emit, _: Any, x: Node, axis: int, descending: bool) -> list[Node]:
    return _items(emit, emit(aten.sort.stable, x, stable=True, dim=axis, descending=descending))


def _topk(emit: Emit, _: Any, x: Node, axis: int, count: Any, *flags: bool) -> list[Node]:
    descending, in_order, stable = flags
    if not stable:
        return _items(emit, emit(aten.topk.default, x, count, axis, descending, in_order))
    results = _sort(emit, _, x, axis, descending)
    return [emit(aten.slice.Tensor, each, axis, 0, count) for each in results]


_SPELLINGS: dict[str, Callable[..., Node | list[Node]]] = {
    "reshape": lambda emit, _, x, shape: emit(aten.reshape.default, x, shape),
    "permute": lambda emit, _, x, order: emit(aten.permute.default, x, order),
    "expand": lambda emit, _, x, shape: emit(aten.expand.default, x, shape),
    "slice": _slice,
    "full": lambda emit, device, shape, value, dtype: emit(
        aten.full.default, shape, value, dtype=dtype, device=device
    ),
    "arange": _arange,
    "cast": lambda emit, _, x, dtype: _cast(emit, x, dtype),
    "cat": lambda emit, _, pieces, axis: emit(aten.cat.default, pieces, axis),
    "where": lambda emit, _, *operands: emit(aten.where.self, *operands),
    "gather": lambda emit, _, x, axis, indices, wrap, distinct: emit(
        aten.index.Tensor, x, _indices(x, axis, indices)
    ),
    "scatter": lambda emit, _, x, axis, index, source, wrap: emit(
        aten.index_put.default, x, _indices(x, axis, [index]), source
    ),
    "sum": lambda emit, _, x, axis: emit(aten.sum.dim_IntList, x, [axis], True),
    "mean": lambda emit, _, x, axis: emit(aten.mean.dim, x, [axis], True),
    "amax": lambda emit, _, x, axis: emit(aten.amax.default, x, [axis], True),
    "cumsum": lambda emit, _, x, axis: emit(aten.cumsum.default, x, axis),
    "softmax": lambda emit, _, x, axis: emit(aten._softmax.default, x, axis, False),
    "sort": _sort,
    "topk": _topk,
    "histogram": lambda emit, _, *arguments: _cast(
        emit, emit(aten.histc.default, *arguments), torch.int64
    ),
    "quotient": lambda emit, _, x, divisor: emit(aten.floor_divide.default, x, divisor),
    "true_positions": lambda emit, _, mask, count: emit(
        aten.squeeze.dim, emit(aten.nonzero_static.default, mask, size=count), 1
    ),
    "matmul": _matmul,
    "gelu_tanh": lambda emit, _, x: emit(aten.gelu.default, x, approximate="tanh"),
    "fma": _fma,
    "inverse_rms": _inverse_rms,
}


def spell(
    name: str, emit: Emit, device: torch.device, arguments: list[Any]
) -> Node | list[Node] | None:
    """None for a fused operator, which `torch.ops.tensorweld` has."""
    if name in _SPELLINGS:
        return _SPELLINGS[name](emit, device, *arguments)
    if name not in _ELEMENTWISE:
        return None
    operands = [
        each if position == 1 and name in _TAKE_NUMBERS else _as_tensor(emit, device, each)
        for position, each in enumerate(arguments)
    ]
    return emit(_ELEMENTWISE[name], *operands)
