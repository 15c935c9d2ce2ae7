"""The definitions of the operators on floats."""

import torch
from torch import Tensor
from torch.nn import functional

from .._torch import safe_softmax
from .definition import definition


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    return torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps)


@definition
def rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, cast_first: bool, weight_offset: float
) -> Tensor:
    normed = x.float() * inverse_rms(x, eps)
    if weight is None:
        return normed.to(x.dtype)
    factor = weight.float() + weight_offset if weight_offset else weight.float()
    return (factor * (normed.to(x.dtype) if cast_first else normed)).to(x.dtype)


@definition
def layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)


@definition
def rope(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    width = cos.shape[-1]
    turned, kept = x[..., :width], x[..., width:]
    if interleaved:
        rotated = torch.stack((-turned[..., 1::2], turned[..., ::2]), -1).flatten(-2)
    else:
        rotated = torch.cat((-turned[..., width // 2 :], turned[..., : width // 2]), -1)
    return torch.cat((turned * cos + rotated * sin, kept), -1)


@definition
def swiglu(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    if activation == "silu":
        return functional.silu(gate) * up
    if activation in ("gelu", "gelu_tanh"):
        return functional.gelu(gate, approximate="none" if activation == "gelu" else "tanh") * up
    raise ValueError(f'swiglu: the activation is "{activation}", not silu, gelu or gelu_tanh')


@definition
def muls_add(x: Tensor, y: Tensor, scale: float) -> Tensor:
    return x * scale + y


@definition
def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return functional.linear(x, weight, bias)


@definition
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    scale: float | None,
    softcap: float | None,
    safe: bool,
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


@definition
def qkv_rmsnorm_rope(
    qkv: Tensor,
    q_weight: Tensor | None,
    k_weight: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    q_heads: int,
    kv_heads: int,
    eps: float,
    q_bias: Tensor | None,
    k_bias: Tensor | None,
    cast_first: bool,
    weight_offset: float,
    interleaved: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    if cos.dim() <= qkv.dim():
        cos, sin = cos.unsqueeze(-2), sin.unsqueeze(-2)

    def norm_and_turn(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
        x = rms_norm(x, weight, eps, cast_first=cast_first, weight_offset=weight_offset)
        return rope(x if bias is None else x + bias, cos, sin, interleaved=interleaved)

    heads = qkv.unflatten(-1, (q_heads + 2 * kv_heads, qkv.shape[-1] // (q_heads + 2 * kv_heads)))
    q, k, v = heads.split([q_heads, kv_heads, kv_heads], -2)
    return norm_and_turn(q, q_weight, q_bias), norm_and_turn(k, k_weight, k_bias), v
