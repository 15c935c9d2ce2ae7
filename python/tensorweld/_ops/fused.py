"""`torch.ops.tensorweld`: the fused operators.

Each function below is an operator's schema and its definition in plain PyTorch, which serves for
tracing and on every device but the CPU.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from .._torch import safe_softmax
from .operator import DECOMPOSITIONS, Decomposition, run_on_cpu, with_fresh_results

Definition = TypeVar("Definition", bound=Callable[..., Any])


def opaque(definition: Definition) -> Definition:
    """Registers an operator whose schema is its definition's signature, and that stays a call."""
    name, signature = definition.__name__, inspect.signature(definition)
    count = len(getattr(signature.return_annotation, "__args__", [Tensor]))

    def on_cpu(*args: Any, **kwargs: Any) -> Any:
        results = run_on_cpu(name, signature.bind(*args, **kwargs).arguments, count, count)
        return tuple(results) if count > 1 else results[0]

    anywhere = with_fresh_results(definition)
    registered = torch.library.custom_op(f"tensorweld::{name}", anywhere, mutates_args=())
    registered.register_fake(anywhere)
    registered.register_kernel("cpu", on_cpu)
    return definition


def operator(definition: Definition, on_cpu: bool = True) -> Definition:
    """Registers one that decomposes for Inductor."""
    DECOMPOSITIONS[definition.__name__] = Decomposition(with_fresh_results(definition), on_cpu)
    return opaque(definition)


def product(definition: Definition) -> Definition:
    """Registers one that decomposes only where we have no kernel."""
    return operator(definition, on_cpu=False)


def _inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


@operator
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> Tensor:
    normed = x.float() * _inverse_rms(x, eps)
    if weight is None:
        return normed.to(x.dtype)
    factor = weight.float() + weight_offset if weight_offset else weight.float()
    return (factor * (normed.to(x.dtype) if cast_first else normed)).to(x.dtype)


@operator
def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> Tensor:
    return rms_norm(x + residual, weight, eps, cast_first=cast_first, weight_offset=weight_offset)


@operator
def add_rms_norm2(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return rms_norm(total, weight, eps, cast_first=cast_first, weight_offset=weight_offset), total


@operator
def add_rms_norm_bias(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float,
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    total = x + residual
    normed = rms_norm(total, weight, eps, cast_first=cast_first, weight_offset=weight_offset)
    return normed if bias is None else normed + bias, _inverse_rms(total, eps), total


@operator
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)


@operator
def add_layer_norm(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    return layer_norm(x + residual, weight, bias, eps)


@operator
def add_layer_norm2(
    x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor]:
    total = x + residual
    return layer_norm(total, weight, bias, eps), total


@operator
def rope(x: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> Tensor:
    width = cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    if interleaved:
        rotated = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
    else:
        rotated = torch.cat((-turned[..., width // 2 :], turned[..., : width // 2]), -1)
    return torch.cat((turned * cos + rotated * sin, kept), -1)


@operator
def swiglu(gate: Tensor, up: Tensor, *, activation: str = "silu") -> Tensor:
    if activation == "silu":
        return functional.silu(gate) * up
    if activation in ("gelu", "gelu_tanh"):
        return functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    raise ValueError(f'swiglu: the activation is "{activation}", not silu, gelu or gelu_tanh')


@operator
def muls_add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    return x * scale + y


@product
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return functional.linear(x, weight, bias)


@product
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    safe: bool = True,
) -> Tensor:
    plain = softcap is None and safe
    if causal and not (plain and mask is None):  # PyTorch takes only one of the two
        past = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        hidden = -torch.inf if mask is not None and mask.is_floating_point() else False
        mask, causal = past if mask is None else torch.where(past, mask, hidden), False
    if plain:
        return functional.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=True
        )
    k, v = (each.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -torch.inf)
    weights = safe_softmax(scores, -1) if safe else scores.softmax(-1)
    return (weights @ v).to(q.dtype)


@operator
def qkv_rmsnorm_rope(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    kv_heads: int,
    eps: float,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    *,
    cast_first: bool = True,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    if cos.dim() <= qkv.dim():
        cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)

    def norm_and_turn(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        x = rms_norm(x, weight, eps, cast_first=cast_first, weight_offset=weight_offset)
        return rope(x if bias is None else x + bias, cos, sin, interleaved=interleaved)

    heads = qkv.unflatten(-1, (q_heads + 2 * kv_heads, qkv.shape[-1] // (q_heads + 2 * kv_heads)))
    q, k, v = heads.split([q_heads, kv_heads, kv_heads], -2)
    return norm_and_turn(q, q_weight, q_bias), norm_and_turn(k, k_weight, k_bias), v
