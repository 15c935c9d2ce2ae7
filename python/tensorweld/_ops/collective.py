"""The collectives that are primitives, among the processes of `torch.distributed`."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .._torch import FakeTensor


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


def all_reduce(x: Tensor, rank: int, rank_group: Sequence[int]) -> Tensor:
    first, *others = _parts(x, rank, rank_group)
    return sum(others, first.float()).to(x.dtype)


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
