"""From the ways in which checkpoints pack integers and group columns to the operators' way."""

import math

import torch
from torch import Tensor

from .tensors import INTEGERS, Tensors


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def unpack_words(words: Tensor, bits: int) -> Tensor:
    """Signed values from rows of int32 that hold them lowest first, plus half their range."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(1).view(torch.int8) - 8


def pack_values(values: Tensor, bits: int) -> Tensor:
    """Rows of signed values, as the weight formats `int8` and `int4` hold them."""
    if bits == 8:
        return values.contiguous()
    nibbles = (values + 8).view(torch.uint8)
    return (nibbles[:, 0::2] << 4 | nibbles[:, 1::2]).contiguous()


def in_equal_groups(per_group: Tensor, group_size: int, columns: int) -> Tensor:
    """The operators have no short last group, so all groups are cut to a size that divides it."""
    size = math.gcd(group_size, columns)
    if size < group_size < columns:
        per_group = per_group.repeat_interleave(group_size // size, -1)[..., : columns // size]
    return per_group.contiguous()


def take_order(tensors: Tensors, name: str, columns: int, group_size: int) -> Tensor | None:
    """From each column's group, the order of columns that brings each group together. None if they
    are in it already."""
    groups, order = tensors.take(name, [columns], INTEGERS).long().sort(stable=True)
    places = torch.arange(columns)
    if not torch.equal(groups, places // group_size):
        raise tensors.error(name, f"does not divide {columns} columns into groups of {group_size}")
    return None if torch.equal(order, places) else order
