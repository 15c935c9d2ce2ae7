"""`torch.ops.tensorweld`: the collectives, among the processes of `torch.distributed`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import FakeTensor
from . import quantised
from .fused import add_rms_norm2, opaque
from .operator import run_declared, run_on_cpu, with_fresh_results


@functools.cache
def _process_group(ranks: tuple[int, ...]) -> Any:
    if ranks == tuple(range(dist.get_world_size())):
        return dist.group.WORLD
    return dist.new_group(list(ranks), use_local_synchronization=True)


def _position(rank: int, rank_group: Sequence[int]) -> int:
    if rank not in rank_group:
        raise ValueError(f"rank {rank} is not in rank_group, {list(rank_group)}")
    return list(rank_group).index(rank)


def _parts(x: Tensor, rank: int, rank_group: Sequence[int]) -> list[Tensor]:
    """Every rank's `x`, in the group's order."""
    _position(rank, rank_group)
    if isinstance(x, FakeTensor) or x.is_meta or len(rank_group) == 1:
        return [x] * len(rank_group)
    ranks = tuple(sorted(rank_group))
    parts = [torch.empty_like(x, memory_format=torch.contiguous_format) for _ in ranks]
    dist.all_gather(parts, x.contiguous(), _process_group(ranks))
    return [parts[ranks.index(each)] for each in rank_group]


def _block(size: int, count: int, index: int) -> tuple[int, int]:
    """The start and the length of a rank's block."""
    start = size // count * index + torch.sym_min(size % count, index)
    return start, (size + count - 1 - index) // count


@opaque
def all_reduce(x: Tensor, rank: int, rank_group: Sequence[int]) -> Tensor:
    first, *others = _parts(x, rank, rank_group)
    return sum(others, first.float()).to(x.dtype)


@opaque
def reduce_scatter(x: Tensor, dim: int, rank: int, rank_group: Sequence[int]) -> Tensor:
    start, length = _block(x.shape[dim], len(rank_group), _position(rank, rank_group))
    total = all_reduce(x, rank, rank_group)
    return total.index_select(dim, torch.arange(length, device=x.device) + start)


def all_gather(
    x: Tensor, dim: int, rank: int, rank_group: Sequence[int], *, size: int | None = None
) -> Tensor:
    """`size` is the result's along `dim`. A trace without it takes the blocks to be even."""
    count = len(rank_group)
    shape = list(x.shape)
    if isinstance(x, FakeTensor) or x.is_meta:
        shape[dim] = shape[dim] * count if size is None else size
        return x.new_empty(shape)
    lengths = [int(n) for n in _parts(torch.tensor(shape[dim], device=x.device), rank, rank_group)]
    shape[dim] = max(lengths) - shape[dim]
    padded = _parts(torch.cat((x, x.new_zeros(shape)), dim), rank, rank_group)
    return torch.cat([each.narrow(dim, 0, n) for each, n in zip(padded, lengths, strict=True)], dim)


def _gather_on_cpu(
    x: Tensor, dim: int, rank: int, rank_group: Sequence[int], *, size: int | None = None
) -> Tensor:
    group = {"rank": rank, "rank_group": rank_group}
    shape = list(x.shape)
    if size is None:
        length = torch.tensor([shape[dim]], device="cpu")
        size = int(run_on_cpu("all_gather", {"x": length, "dim": 0} | group, 1, 1)[0].sum())
    shape[dim] = size
    return run_declared("all_gather", {"x": x, "dim": dim} | group, x.dtype, shape)


_gather = torch.library.custom_op("tensorweld::all_gather", all_gather, mutates_args=())
_gather.register_fake(with_fresh_results(all_gather))
_gather.register_kernel("cpu", _gather_on_cpu)


@opaque
def all_reduce_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    rank: int,
    rank_group: Sequence[int],
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    style: dict[str, Any] = {"cast_first": cast_first, "weight_offset": weight_offset}
    return add_rms_norm2(all_reduce(x, rank, rank_group), residual, weight, eps, **style)


def _product(mat1: Tensor, mat2: Tensor, bias: Tensor | None) -> Tensor:
    return torch.nn.functional.linear(mat1, mat2.t(), bias)


@opaque
def matmul_all_reduce(
    mat1: Tensor, mat2: Tensor, bias: Tensor | None, rank: int, rank_group: Sequence[int]
) -> Tensor:
    return all_reduce(_product(mat1, mat2, bias), rank, rank_group)


@opaque
def matmul_all_reduce_add_rms_norm(
    mat1: Tensor,
    mat2: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    rank: int,
    rank_group: Sequence[int],
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    style: dict[str, Any] = {"cast_first": cast_first, "weight_offset": weight_offset}
    partial = _product(mat1, mat2, bias)
    return all_reduce_add_rms_norm(partial, residual, weight, eps, rank, rank_group, **style)


def _register_summed(linear: Any) -> None:
    """The linear's positional arguments, none of them optional now, and then the group's."""
    signature = inspect.signature(linear)
    own = list(signature.parameters.values())
    group = list(inspect.signature(all_reduce).parameters.values())[1:]
    positional = [
        each.replace(default=each.empty) for each in own if each.kind != each.KEYWORD_ONLY
    ]

    def summed(*args: Any, **kwargs: Any) -> Tensor:
        *operands, rank, rank_group = args
        return all_reduce(linear(*operands, **kwargs), rank, rank_group)

    summed.__name__ = f"{linear.__name__}_all_reduce"
    parameters = [*positional, *group, *own[len(positional) :]]
    vars(summed)["__signature__"] = signature.replace(parameters=parameters)
    opaque(summed)


for _name in ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear"):
    _register_summed(getattr(quantised, _name))
