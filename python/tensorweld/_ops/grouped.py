"""`torch.ops.tensorweld`: the linears of experts, with a weight for each group of rows.

As in _ops.py, these definitions in plain PyTorch serve off the CPU. They do not decompose for
Inductor, whose graph would grow with the number of experts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import fused, quantised
from .fused import opaque
from .quantised import fake_linear


def _by_group(
    linear: Callable[..., Tensor],
    ends: Tensor,
    rows: dict[str, Tensor | None],
    stacks: dict[str, Tensor | None],
    **settings: Any,
) -> Tensor:
    """Each group's weight meets every row, so that no shape depends on the data."""
    result = None
    for group in reversed(range(ends.shape[0])):
        own = {name: None if stack is None else stack[group] for name, stack in stacks.items()}
        product = linear(**rows, **own, **settings)
        within = torch.arange(product.shape[0], device=ends.device) < ends[group]
        result = torch.where(within[:, None], product, 0 if result is None else result)
    if result is None:
        raise ValueError("ends is empty, so there is no group")
    return result


@opaque
def grouped_linear(x: Tensor, weight: Tensor, ends: Tensor) -> Tensor:
    return _by_group(fused.linear, ends, {"x": x}, {"weight": weight})


@opaque
def grouped_static_quant_linear(
    x: Tensor,
    w: Tensor,
    ends: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rows = {"x": x, "x_scale": x_scale, "x_offset": x_offset}
    stacks = {"w": w, "w_scale": w_scale, "w_offset": w_offset}
    return _by_group(quantised.static_quant_linear, ends, rows, stacks, out_dtype=out_dtype)


@opaque
def grouped_static_quant_linear_int4(
    x: Tensor,
    w: Tensor,
    ends: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    steps = quantised.unpack_int4(w)
    return grouped_static_quant_linear(
        x, steps, ends, w_scale, w_offset, x_scale, x_offset, out_dtype
    )


@opaque
def grouped_fp8_linear(
    x: Tensor,
    w: Tensor,
    ends: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rows, linear = {"x": x, "x_scale": x_scale}, quantised.fp8_linear
    return _by_group(linear, ends, rows, {"w": w, "w_scale": w_scale}, out_dtype=out_dtype)


@opaque
def grouped_mxfp4_linear(
    x: Tensor,
    w: Tensor,
    ends: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    group_size: int = 32,
) -> Tensor:
    rows, linear = {"x": x, "x_scale": x_scale}, quantised.mxfp4_linear
    stacks: dict[str, Tensor | None] = {"w": w, "w_scale": w_scale}
    return _by_group(linear, ends, rows, stacks, out_dtype=out_dtype, group_size=group_size)


fake_linear(grouped_linear, column_axis=-2)
fake_linear(grouped_static_quant_linear)
fake_linear(grouped_static_quant_linear_int4)
fake_linear(grouped_fp8_linear)
fake_linear(grouped_mxfp4_linear, column_axis=-2)
