"""`torch.ops.tensorweld`: the quantisers, their fusions, and the quantised linears.

As in _ops.py, these definitions in plain PyTorch serve for tracing and off the CPU.
"""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn import functional

from .fused import operator, product, rms_norm, swiglu
from .operator import DECOMPOSITIONS, Decomposition, run_on_cpu, with_fresh_results

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def _narrow(values: Tensor, offset: Tensor | None, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point:
        return values.clamp(torch.finfo(dtype).min, torch.finfo(dtype).max).to(dtype)
    steps = values.round() if offset is None else (values.round() + offset.float()).round()
    return steps.nan_to_num(0).clamp(-128, 127).to(dtype)


def _largest(x: Tensor, dims: Sequence[int]) -> Tensor:
    """Of the values and 0, for the tensor or for each row."""
    return functional.pad(x, (0, 1)).amax(-1, True) if dims else _largest(x.flatten(), [-1])[0]


def _stored(scale: Tensor, dtype: torch.dtype) -> Tensor:
    return scale.to(dtype).masked_fill(scale.to(dtype) == 0, 1)


@operator
def quantize(
    x: Tensor, scale: Tensor, offset: Tensor | None = None, out_dtype: torch.dtype = torch.int8
) -> Tensor:
    offset = None if offset is None else offset.flatten()
    return _narrow(x.float() / scale.float().flatten(), offset, out_dtype)


@operator
def dynamic_quantize_symmetric(
    x: Tensor,
    dims: Sequence[int],
    scale_dtype: torch.dtype = torch.float32,
    out_dtype: torch.dtype = torch.int8,
    *,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    values = x.float()
    if group_size is not None:
        values = values.unflatten(-1, (x.shape[-1] // group_size, group_size))
    limit = torch.finfo(out_dtype).max if out_dtype.is_floating_point else 127
    scale = _stored(_largest(values.abs(), dims) / limit, scale_dtype)
    q = _narrow(values / scale.float(), None, out_dtype).reshape(x.shape)
    return q, scale if group_size is None else scale.squeeze(-1)


@operator
def dynamic_quantize_asymmetric(
    x: Tensor,
    dims: Sequence[int],
    scale_dtype: torch.dtype = torch.float32,
    out_dtype: torch.dtype = torch.int8,
) -> tuple[Tensor, Tensor, Tensor]:
    lowest = -_largest(-x.float(), dims)
    scale = _stored((_largest(x.float(), dims) - lowest) / 255, scale_dtype)
    offset = (-128 - lowest / scale.float()).round().nan_to_num(0).to(torch.int32)
    return _narrow(x.float() / scale.float(), offset, out_dtype), scale, offset


@operator
def dynamic_quantize_mxfp4(x: Tensor, group_size: int = 32) -> tuple[Tensor, Tensor]:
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


def unpack_int4(w: Tensor) -> Tensor:
    """From [..., K/2, N] to [..., K, N]."""
    return torch.stack((w >> 4, w & 15), -2).flatten(-3, -2).to(torch.int8) - 8


def _out_dtype(x: Tensor, chosen: torch.dtype | None) -> torch.dtype:
    return chosen or (x.dtype if x.element_size() > 1 else torch.bfloat16)


def _product(x: Tensor, rows: Tensor, w: Tensor, bias: Tensor | None, dtype: Any) -> Tensor:
    return functional.linear(rows, w, None if bias is None else bias.float()).to(
        _out_dtype(x, dtype)
    )


@product
def static_quant_linear(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    weight = _dequantise_weight(w, w_scale, w_offset)
    return _product(x, _dequantise(x, x_scale, x_offset), weight, bias, out_dtype)


@product
def static_quant_linear_int4(
    x: Tensor,
    w: Tensor,
    w_scale: Tensor,
    w_offset: Tensor | None = None,
    x_scale: Tensor | None = None,
    x_offset: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    steps = unpack_int4(w)
    return static_quant_linear(x, steps, w_scale, w_offset, x_scale, x_offset, bias, out_dtype)


@product
def fp8_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _product(x, _dequantise(x, x_scale), _dequantise_weight(w, w_scale), bias, out_dtype)


@product
def mxfp4_linear(
    x: Tensor,
    w: Tensor,
    x_scale: Tensor | None,
    w_scale: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    group_size: int = 32,
) -> Tensor:
    rows = x.float() if x_scale is None else _dequantise_mxfp4(x, x_scale, group_size)
    return _product(x, rows, _dequantise_mxfp4(w, w_scale, group_size), bias, out_dtype)


def fake_linear(definition: Callable[..., Tensor], column_axis: int = -1) -> None:
    """It checks nothing, so that a mistake reaches the shape rule, which names the tensor."""
    signature = inspect.signature(definition)

    def fake(*args: Any, **kwargs: Any) -> Tensor:
        given = signature.bind(*args, **kwargs).arguments
        x, weight = list(given.values())[:2]
        columns = weight.shape[max(column_axis, -weight.dim())]
        return cast(
            Tensor, x.new_empty(*x.shape[:-1], columns, dtype=_out_dtype(x, given.get("out_dtype")))
        )

    torch.library.register_fake(f"tensorweld::{definition.__name__}", fake, allow_override=True)


fake_linear(static_quant_linear)
fake_linear(static_quant_linear_int4)
fake_linear(fp8_linear)
fake_linear(mxfp4_linear, column_axis=-2)


# Each norm, and SwiGLU, with each quantiser

_OUT_DTYPE = "ScalarType? out_dtype=None"
_DYNAMIC = f"int[] dims, ScalarType? scale_dtype=None, {_OUT_DTYPE}"

# The end of the name; the quantiser and its number of results; and its parameters: those before
# epsilon, those after it, and keywords.
_QUANTISERS: list[tuple[str, Callable[..., Any], int, str, str, str]] = [
    ("quant{}", quantize, 1, "Tensor scale, Tensor? offset", _OUT_DTYPE, ""),
    (
        "dynamic_quant{}_symmetric",
        dynamic_quantize_symmetric,
        2,
        "",
        _DYNAMIC,
        "int? group_size=None",
    ),
    ("dynamic_quant{}_asymmetric", dynamic_quantize_asymmetric, 3, "", _DYNAMIC, ""),
    ("dynamic_quant{}_mxfp4", dynamic_quantize_mxfp4, 2, "", "int group_size=32", ""),
]
_NORM_KEYWORDS = "Tensor? bias=None, bool cast_first=True, float weight_offset=0.0"

_library = torch.library.Library("tensorweld", "FRAGMENT")


def _first_stage(given: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """Takes the norm's or SwiGLU's arguments out of `given`. Returns its result and input."""
    if "gate" in given:
        gate, activation = given.pop("gate"), given.pop("activation", "silu")
        return swiglu(gate, given.pop("up"), activation=activation), gate
    total = given.pop("x") + given.pop("residual") if "residual" in given else given.pop("x")
    style = {key: given.pop(key) for key in ("cast_first", "weight_offset") if key in given}
    normed = rms_norm(total, given.pop("weight"), given.pop("eps"), **style)
    return normed + given.pop("bias") if "bias" in given else normed, total


def _define(name: str, parameters: str, quantiser: Callable[..., Any], count: int) -> None:
    """`count` results, and for a norm a second overload whose `return_norm` appends the norm."""
    is_norm, has_sum = "rms_norm" in name, "quant2" in name
    positional = [part.split()[1].split("=")[0] for part in parameters.split(", *")[0].split(", ")]

    def implement(compute: Callable[[dict[str, Any], int], list[Tensor]]) -> Callable[..., Any]:
        def call(*args: Any, return_norm: bool | None = None, **kwargs: Any) -> Any:
            given = dict(zip(positional, args, strict=False)) | kwargs
            given = {k: v for k, v in given.items() if v is not None or k in ("weight", "offset")}
            results = compute(given, count + bool(return_norm))
            if return_norm is not None:
                return results
            return tuple(results) if count > 1 else results[0]

        return call

    def in_pytorch(given: dict[str, Any], wanted: int) -> list[Tensor]:
        floats, total = _first_stage(given)
        results = quantiser(floats, **given)
        return [*([results] if count == 1 + has_sum else results), *[total] * has_sum, floats][
            :wanted
        ]

    anywhere = with_fresh_results(implement(in_pytorch))
    on_cpu = implement(lambda given, wanted: run_on_cpu(name, given, count + is_norm, wanted))
    overloads = {name: f"({parameters}) -> ({', '.join(['Tensor'] * count)})"}
    if is_norm:
        overloads[f"{name}.with_norm"] = f"({parameters}, bool return_norm) -> Tensor[]"
    for overload, schema in overloads.items():
        _library.define(overload + schema)
        _library.impl(overload, anywhere, "CompositeExplicitAutograd")
        _library.impl(overload, on_cpu, "CPU")
        torch.library.register_fake(f"tensorweld::{overload}", anywhere, lib=_library)
        DECOMPOSITIONS[overload] = Decomposition(anywhere, on_cpu=True)


def _define_fusions() -> None:
    added = "Tensor x, Tensor residual, Tensor? weight"
    stages = [
        ("rms_norm", "", "Tensor x, Tensor? weight", "float eps", _NORM_KEYWORDS),
        ("add_rms_norm", "", added, "float eps", _NORM_KEYWORDS),
        ("add_rms_norm", "2", added, "float eps", _NORM_KEYWORDS),
        ("swiglu", "", "Tensor gate, Tensor up", "", 'str activation="silu"'),
    ]
    for stem, two, operands, eps, keywords in stages:
        for ending, quantiser, count, before, after, more in _QUANTISERS:
            parameters = ", ".join(
                filter(None, [operands, before, eps, after, "*", more, keywords])
            )
            _define(f"{stem}_{ending.format(two)}", parameters, quantiser, count + len(two))


_define_fusions()
