"""TensorCast's and vllm-ascend's operators: the schemas that tests/stacks recorded from them, with
plain PyTorch inside. An operator that no fusion touches has no more than its schema.

Collectives act as if every rank held what this one does.
"""

import functools

import defined as quantised
import recording
import torch
import torch.nn.functional as F
from checks import rms, rotate_half

RANKS = 2
REFERENCES = {}


def reference(*names):
    def note(function):
        REFERENCES.update(dict.fromkeys(names, function))
        return function

    return note


def scattered(x, dim, rank, ranks):
    return (x * ranks).narrow(dim, x.shape[dim] // ranks * rank, x.shape[dim] // ranks)


# TensorCast


def mxfp4(x, group_size):
    """As in TensorCast, q has x's shape, and the scales have a dtype that the IR lacks."""
    groups = (x.shape[-1] + group_size - 1) // group_size
    return x.round().to(torch.int8), x.new_ones(*x.shape[:-1], groups).to(torch.float8_e8m0fnu)


def _fused_norm(quantiser, is_added, returns_sum, eps_at, *args):
    total, (weight, *rest) = args[0] + args[1] if is_added else args[0], args[1 + is_added :]
    results = quantiser(rms(total, weight, rest.pop(eps_at)).to(total.dtype), *rest)
    results = [*([results] if torch.is_tensor(results) else results), *[total] * returns_sum]
    return results[0] if len(results) == 1 else results


def _summed(linear, *args):
    return linear(*args[:-2]) * len(args[-1])


def _turn(x, cos, sin, halves=True, transposes=True):
    if cos.dim() == 2:  # the form for [B, S, heads, D]
        pairs = x.unflatten(-1, (-1, 2))
        rotated = torch.stack([-pairs[..., 1], pairs[..., 0]], -1).flatten(-2)
        return (x.float() * cos[:, None] + rotated.float() * sin[:, None]).to(x.dtype)
    x = x if halves else torch.cat([x[..., ::2], x[..., 1::2]], -1)
    turned = x * cos[:, None] + rotate_half(x) * sin[:, None]
    return turned.transpose(1, 2) if transposes else turned


def _layer_norm(x, weight, bias, eps):
    weight, bias = (None if each is None else each.float() for each in (weight, bias))
    return F.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)


_QUANTISERS = {
    "": lambda x: x,
    "_quant{}": quantised.quantize,
    "_dynamic_quant{}_symmetric": quantised.dynamic_quantize_symmetric,
    "_dynamic_quant{}_asymmetric": quantised.dynamic_quantize_asymmetric,
    "_dynamic_quant{}_mxfp4": mxfp4,
}
_LINEARS = dict(
    static_quant_linear=quantised.static_quant_linear,
    static_quant_linear_int4=quantised.static_quant_linear_int4,
    fp8_linear=quantised.fp8_linear,
    mxfp4_linear=lambda x, w, *_: (x.float() @ w.float()).half(),
    matmul=lambda x, w, bias: F.linear(x, w.t(), bias),
)
_TENSOR_CAST = dict(
    _LINEARS,
    quantize=quantised.quantize,
    dynamic_quantize_symmetric=quantised.dynamic_quantize_symmetric,
    dynamic_quantize_asymmetric=quantised.dynamic_quantize_asymmetric,
    dynamic_quantize_mxfp4=mxfp4,
    all_reduce=lambda x, _, group: x * len(group),
    reduce_scatter=lambda x, dim, rank, group: scattered(x, dim, rank, len(group)),
    all_gather=lambda x, dim, _, group: torch.cat([x] * len(group), dim),
    silu=F.silu,
    gelu=lambda x, approximate="none": F.gelu(x, approximate=approximate),
    swiglu=lambda gate, up: F.silu(gate) * up,
    layer_norm=_layer_norm,
    modulated_layer_norm=lambda x, weight, bias, scale, shift, eps: (
        _layer_norm(x, weight, bias, eps) * (1 + scale) + shift
    ),
    gated_residual_add=lambda residual, update, gate: residual + update * gate,
    apply_rope_single=_turn,
    apply_rope=lambda q, k, *rest: (_turn(q, *rest), _turn(k, *rest)),
)
for _mark in ("mark_region_begin", "mark_region_end", "copy_region"):
    _TENSOR_CAST[f"_internal_{_mark}"] = lambda x, _: x
for _name, _linear in _LINEARS.items():
    _TENSOR_CAST[f"{_name}_all_reduce"] = functools.partial(_summed, _linear)
for _stem, _two in (("rms_norm", ""), ("add_rms_norm", ""), ("add_rms_norm", "2")):
    for _ending, _quantiser in _QUANTISERS.items():
        _TENSOR_CAST[_stem + (_ending.format(_two) or _two)] = functools.partial(
            _fused_norm, _quantiser, _stem != "rms_norm", len(_two), 2 * (_ending == "_quant{}")
        )
REFERENCES.update({f"tensor_cast.{name}": each for name, each in _TENSOR_CAST.items()})

# vllm-ascend


@reference("npu.npu_rms_norm")
def rms_norm(x, weight, eps=1e-6):
    return rms(x, weight, eps), torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + eps)


@reference("_C_ascend.npu_add_rms_norm_bias")
def add_rms_norm_bias(x, residual, weight, bias=None, eps=1e-6):
    normed, statistic = rms_norm(x + residual, weight, eps)
    return normed if bias is None else normed + bias, statistic, x + residual


@reference("npu.npu_add_rms_norm_quant")
def add_rms_norm_quant(x, residual, weight, scale, offset, beta=None, *, epsilon=1e-6):
    normed, _, total = add_rms_norm_bias(x, residual, weight, beta, epsilon)
    q = quantised.quantize(normed, scale, offset)
    return q, torch.zeros_like(q), total


@reference("npu.npu_dynamic_quant")
def dynamic_quant(x, **_):
    q, scale = quantised.dynamic_quantize_symmetric(x, [-1])
    return q, scale.squeeze(-1)


@reference("npu.npu_add_rms_norm_dynamic_quant")
def add_rms_norm_dynamic_quant(x, residual, weight, *, beta=None, epsilon=1e-6, output_mask=()):
    normed, _, total = add_rms_norm_bias(x, residual, weight, beta, epsilon)
    q, scale = dynamic_quant(normed)
    return q, q.new_empty(0), total, scale, torch.zeros_like(scale)


@reference("npu.npu_dynamic_mx_quant")
def mx_quant(x, **_):
    """In e4m3, for rows of whole pairs of groups."""
    groups = x.float().unflatten(-1, (-1, 2, 32))
    exponents = (groups.abs().amax(-1).log2().floor() - 8).clamp(-127, 127)
    q = (groups / 2 ** exponents.unsqueeze(-1)).clamp(-448, 448).flatten(-3)
    return q.to(torch.float8_e4m3fn), (exponents + 127).to(torch.uint8)


@reference("npu.npu_rms_norm_dynamic_mx_quant")
def rms_norm_mx_quant(x, weight, *, beta=None, epsilon=1e-6, **_):
    normed, statistic = rms_norm(x, weight, epsilon)
    return *mx_quant(normed if beta is None else normed + beta), statistic


@reference("npu.npu_add_rms_norm_dynamic_mx_quant")
def add_rms_norm_mx_quant(x, residual, weight, **settings):
    q, scales, statistic = rms_norm_mx_quant(x + residual, weight, **settings)
    return q, x + residual, scales, statistic


def rotate_by_cache(x, cache, positions):
    cos, sin = (half.unsqueeze(-2) for half in cache.index_select(0, positions).chunk(2, -1))
    front, back = x[..., : cache.shape[-1]], x[..., cache.shape[-1] :]
    turned = front * torch.cat((cos, cos), -1) + rotate_half(front) * torch.cat((sin, sin), -1)
    return torch.cat([turned, back], -1) if back.shape[-1] else turned


@reference("vllm.npu_rotary_embedding")
def rotary_embedding(positions, q, k, cache, head, *_):
    return [
        rotate_by_cache(x.unflatten(1, (-1, head)), cache, positions).flatten(1) for x in (q, k)
    ]


@reference("vllm.qkv_rmsnorm_rope", "vllm.qkv_rmsnorm_rope_simt")
def qkv_rmsnorm_rope(
    qkv, cache, positions, q_weight, k_weight, q_size, kv_size, head, eps, q_bias=None, k_bias=None
):
    def turn(x, weight, bias):
        normed = rms(x.reshape(x.shape[0], -1, head), weight, eps)
        biased = normed if bias is None else normed + bias
        return rotate_by_cache(biased, cache, positions).flatten(1)

    q, k, v = qkv.split([q_size, kv_size, kv_size], -1)
    return turn(q, q_weight, q_bias), turn(k, k_weight, k_bias), v


@reference("_C_ascend.matmul_allreduce_add_rmsnorm")
def matmul_allreduce_add_rmsnorm(x, w, residual, gamma, _, ranks, __, eps, transposed, gathers):
    summed = (x @ (w.t() if transposed else w)) * ranks
    normed, _, total = add_rms_norm_bias(summed, residual, gamma, None, eps)
    return normed, total if gathers else torch.zeros_like(total)


@reference("vllm.muls_add")
def muls_add(x, y, scale):
    """Its kernel indexes flat memory."""
    flat_x, flat_y = (each.as_strided([each.numel()], [1]) for each in (x, y))
    return (flat_x * scale + flat_y).view(x.shape)


REFERENCES |= {
    "npu.npu_add_rms_norm": lambda x, r, w, eps=1e-6: add_rms_norm_bias(x, r, w, None, eps),
    "vllm.quantize": lambda x, scale, _, offset: quantised.quantize(x, scale, offset),
    "vllm.unquantized_gemm": F.linear,
    "vllm.all_reduce": lambda x, _: x * RANKS,
    "vllm.reduce_scatter": lambda x, dim, ranks, _: scattered(x, dim, 0, ranks),
    "vllm.all_gather": lambda x, dim, ranks, _: torch.cat([x] * ranks, dim),
    "vllm.maybe_all_gather_and_maybe_unpad": lambda x, *_: torch.cat([x] * RANKS),
    "vllm.maybe_chunk_residual": lambda x, residual: residual[: x.shape[0]],
    "vllm.sequence_parallel_chunk_impl": lambda x: x[: x.shape[0] // RANKS],
}


def _with_fresh_results(function, *args, **kwargs):
    results = function(*args, **kwargs)
    copy = functools.partial(torch.clone, memory_format=torch.contiguous_format)
    return copy(results) if torch.is_tensor(results) else tuple(map(copy, results))


_libraries = {}
for _name, _schema in recording.read("schemas")["schemas"]:
    _space, _short = _name.split(".")
    _library = _libraries.setdefault(_space, torch.library.Library(_space, "FRAGMENT"))
    _library.define(_short + _schema)
    if _name in REFERENCES:
        _kernel = functools.partial(_with_fresh_results, REFERENCES[_name])
        _library.impl(_short, _kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"{_space}::{_short}", _kernel, lib=_library)
