"""The definitions of the quantisers, and of each weight format's linear."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .definition import definition

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NORMAL4 = (-21, -16, -12, -9, -7, -5, -3, -1, 1, 3, 5, 7, 9, 12, 15, 19)
_IQ4_NL = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _saturate(values: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    steps = values.round() if offset is None else (values.round() + offset.float()).round()
    return steps.nan_to_num(0).clamp(-128, 127).to(dtype)


def _largest(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Of the values and 0, for the tensor or for each row."""
    return functional.pad(x, (0, 1)).amax(-1, True) if dims else _largest(x.flatten(), [-1])[0]


def _stored(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale.to(dtype).masked_fill(scale.to(dtype) == 0, 1)


@definition
def quantize(x: Tensor, scale: Tensor, offset: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    offset = None if offset is None else offset.flatten()
    return _saturate(x.float() / scale.float().flatten(), offset, out_dtype)


@definition
def hadamard(x: Tensor, block: int) -> Tensor:
    values = x.float()
    for level in range(block.bit_length() - 1):
        a, b = values.unflatten(-1, (x.shape[-1] >> level + 1, 2, 1 << level)).unbind(-2)
        values = torch.stack((a + b, a - b), -2).flatten(-3)
    return values * (1 / math.sqrt(block))


@definition
def dynamic_quantize_symmetric(
    x: Tensor,
    dims: Sequence[int],
    scale_dtype: torch.dtype,
    out_dtype: torch.dtype,
    group_size: int | None,
    rotation: int | None,
) -> tuple[Tensor, Tensor]:
    values = hadamard(x, rotation) if rotation else x.float()
    if group_size is not None:
        values = values.unflatten(-1, (x.shape[-1] // group_size, group_size))
    limit = torch.finfo(out_dtype).max if out_dtype.is_floating_point else 127
    scale = _stored(_largest(values.abs(), dims) / limit, scale_dtype)
    q = _saturate(values / scale.float(), None, out_dtype).reshape(x.shape)
    return q, scale if group_size is None else scale.squeeze(-1)


@definition
def dynamic_quantize_asymmetric(
    x: Tensor, dims: Sequence[int], scale_dtype: torch.dtype, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor]:
    lowest = -_largest(-x.float(), dims)
    scale = _stored((_largest(x.float(), dims) - lowest) / 255, scale_dtype)
    offset = (-128 - lowest / scale.float()).round().nan_to_num(0).to(torch.int32)
    return _saturate(x.float() / scale.float(), offset, out_dtype), scale, offset


@definition
def dynamic_quantize_mxfp4(x: Tensor, group_size: int) -> tuple[Tensor, Tensor]:
    width = x.shape[-1]
    count = (width + group_size - 1) // group_size
    groups = functional.pad(x.float(), (0, count * group_size - width))
    groups = groups.unflatten(-1, (count, group_size))
    largest = groups.abs().amax(-1, keepdim=True)
    exponent = ((largest.view(torch.int32) >> 23) - 2).clamp(0).masked_fill(largest.isinf(), 254)
    sizes = groups.abs().double() * torch.exp2(127.0 - exponent.double())
    codes = groups.signbit().to(torch.uint8) * 8
    for code in range(7):  # a tie goes to the even code
        middle = (_E2M1[code] + _E2M1[code + 1]) / 2
        codes = codes + (sizes >= middle if code % 2 else sizes > middle)
    codes = codes.masked_fill(largest.isnan(), 0).flatten(-2)[..., :width]
    scale = exponent.masked_fill(largest.isnan(), 255).squeeze(-1).to(torch.uint8)
    return codes[..., ::2] + 16 * codes[..., 1::2], scale


# Linears


def _dequantise(q: Tensor, scale: Tensor | None, offset: Tensor | None = None) -> Tensor:
    """Scales and offsets are [..., groups], or broadcast to that."""

    def spread(part: Tensor) -> Tensor:
        groups = part.shape[-1] if part.dim() else 1
        return part.repeat_interleave(q.shape[-1] // groups, -1) if groups > 1 else part

    values = q.float() if offset is None else q.float() - spread(offset.float())
    return values if scale is None else values * spread(scale.float())


def _dequantise_weight(w: Tensor, scale: Tensor, offset: Tensor | None = None) -> Tensor:
    offset = None if offset is None else torch.atleast_2d(offset).T
    return _dequantise(w.T, torch.atleast_2d(scale).T, offset)


def _dequantise_mxfp4(q: Tensor, scale: Tensor, group_size: int) -> Tensor:
    codes = torch.stack((q & 15, q >> 4), -1).flatten(-2)
    exponent, half = (codes >> 1 & 3).float(), (codes & 1) * 0.5
    sizes = torch.where(exponent == 0, half, (1 + half) * torch.exp2(exponent - 1))
    values = torch.where(codes < 8, sizes, -sizes).float()
    factors = torch.exp2(scale.float() - 127).masked_fill(scale == 255, torch.nan)
    return values * factors.repeat_interleave(group_size, -1)[..., : values.shape[-1]]


def result_dtype(x: Tensor, chosen: torch.dtype | None) -> torch.dtype:
    return chosen or (x.dtype if x.element_size() > 1 else torch.bfloat16)


def _product(x: Tensor, rows: Tensor, w: Tensor, bias: Tensor | None, dtype: Any) -> Tensor:
    return functional.linear(rows, w, None if bias is None else bias.float()).to(
        result_dtype(x, dtype)
    )


@definition
def static_quant_linear(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None,
    x_scale: Tensor | None,
    x_offset: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    weight = _dequantise_weight(w, w_scale, w_offset)
    return _product(x, _dequantise(x, x_scale, x_offset), weight, bias, out_dtype)


@definition
def static_quant_linear_int4(w: Tensor, **others: Any) -> Tensor:
    """Its weight is [K/2, N], with the even k in the high nibble."""
    steps = torch.stack((w >> 4, w & 15), -2).flatten(-3, -2).to(torch.int8) - 8
    return static_quant_linear(w=steps, **others)


@definition
def fp8_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    return _product(x, _dequantise(x, x_scale), _dequantise_weight(w, w_scale), bias, out_dtype)


def _unpack(w: Tensor, bits: int) -> Tensor:
    """The codes of a weight whose columns are streams of bits, lowest first."""
    starts = torch.arange(w.shape[0] * 8 // bits, device=w.device) * bits
    words = w.int() | functional.pad(w[1:], (0, 0, 0, 1)).int() << 8
    return torch.bitwise_and(words[starts // 8] >> (starts % 8)[:, None], 2**bits - 1)


@definition
def int5_linear(w: Tensor, **others: Any) -> Tensor:
    return static_quant_linear(w=_unpack(w, 5) - 16, **others)


@definition
def int6_linear(w: Tensor, **others: Any) -> Tensor:
    return static_quant_linear(w=_unpack(w, 6) - 32, **others)


def _levels_linear(levels: Sequence[float], w: Tensor, **others: Any) -> Tensor:
    codes = _unpack(w, 4)
    values = torch.stack([codes.new_full((), each, dtype=torch.float32) for each in levels])[codes]
    return static_quant_linear(w=values, **others)


@definition
def normal4_linear(**arguments: Any) -> Tensor:
    return _levels_linear(_NORMAL4, **arguments)


@definition
def iq4_nl_linear(**arguments: Any) -> Tensor:
    return _levels_linear(_IQ4_NL, **arguments)


@definition
def fp4_linear(**arguments: Any) -> Tensor:
    return _levels_linear([*_E2M1, *(-level for level in _E2M1)], **arguments)


@definition
def mxfp4_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    group_size: int,
) -> Tensor:
    rows = x.float() if x_scale is None else _dequantise_mxfp4(x, x_scale, group_size)
    return _product(x, rows, _dequantise_mxfp4(w, w_scale, group_size), bias, out_dtype)
