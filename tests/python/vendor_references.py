"""What the operators of TensorCast and vllm-ascend mean, in plain PyTorch, for `check`.

They follow the vendors' descriptions, and use none of tensorweld's definitions. Each raises for
operands outside its description. MX scales are bytes here, since the IR has no E8M0.
"""

import torch
from torch.nn import functional

REFERENCES = {}


def means(*names):
    return lambda function: REFERENCES.update(dict.fromkeys(names, function)) or function


def same_floats(*tensors):
    first, *others = tensors
    assert first.is_floating_point() and first.element_size() > 1 and first.dim()
    assert all((each.dtype, each.shape) == (first.dtype, first.shape) for each in others)


# Norms and quantisers


@means("npu.npu_rms_norm")
def norm(x, gamma, epsilon=1e-6, beta=None):
    same_floats(x)
    assert all(each.shape == x.shape[-1:] for each in (gamma, beta) if each is not None)
    assert all(each.is_floating_point() for each in (gamma, beta) if each is not None)
    rstd = (x.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    y = ((x * rstd).to(x.dtype).float() * gamma.float()).to(x.dtype)
    return y if beta is None else (y.float() + beta.float()).to(x.dtype), rstd


@means("_C_ascend.npu_add_rms_norm_bias")
def add_norm(x1, x2, gamma, beta=None, epsilon=1e-6):
    same_floats(x1, x2)
    return *norm(x1 + x2, gamma, epsilon, beta), x1 + x2


means("npu.npu_add_rms_norm")(lambda x1, x2, gamma, eps=1e-6: add_norm(x1, x2, gamma, None, eps))


def saturate(values, dtype):
    if dtype == torch.int8:
        return values.round().nan_to_num(0).clamp(-128, 127).to(dtype)
    assert dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
    return values.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)


@means("tensor_cast.quantize")
def quantize(x, scale, offset, out_dtype=torch.int8):
    same_floats(x)
    steps = x.float() / scale.float().flatten()
    if offset is not None:
        steps = steps.round() + offset.float().flatten()
    return saturate(steps, out_dtype).reshape(x.shape)


@means("vllm.quantize")
def quantize_by_reciprocal(x, scale, reciprocal, offset):
    """Its caller promises that `reciprocal` is 1 / scale."""
    return quantize(x, scale, offset)


def extreme(x, dims):
    """The largest of the values and zero."""
    assert list(dims) in ([], [-1], [x.dim() - 1])
    return (x.amax(-1, keepdim=True) if dims else x.max()).clamp(min=0)


def usable(scale, dtype):
    return torch.where(scale.to(dtype) == 0, 1, scale.to(dtype))


@means("tensor_cast.dynamic_quantize_symmetric")
def symmetric(x, dims, scale_dtype=torch.float32, out_dtype=torch.int8):
    same_floats(x)
    top = 127 if out_dtype == torch.int8 else torch.finfo(out_dtype).max
    scale = usable(extreme(x.float().abs(), dims) / top, scale_dtype)
    return saturate(x.float() / scale.float(), out_dtype), scale


@means("tensor_cast.dynamic_quantize_asymmetric")
def asymmetric(x, dims, scale_dtype=torch.float32, out_dtype=torch.int8):
    same_floats(x)
    above, below = extreme(x.float(), dims), extreme(-x.float(), dims)
    scale = usable((above + below) / 255, scale_dtype)
    offset = (below / scale.float() - 128).round().nan_to_num(0).int()
    return saturate((x.float() / scale.float()).round() + offset, out_dtype), scale, offset


def by_blocks(x, size, top_exponent):
    """Each block over a power of two, and the exponents with their bias."""
    same_floats(x)
    assert size > 0
    blocks = functional.pad(x.float(), (0, -x.shape[-1] % size)).unflatten(-1, (-1, size))
    largest = blocks.abs().amax(-1, keepdim=True)
    exponent = (largest.log2().floor() - top_exponent).nan_to_num(0).clamp(-127, 127)
    scaled = (blocks / exponent.exp2()).flatten(-2)[..., : x.shape[-1]]
    return scaled, (exponent.squeeze(-1) + 127).to(torch.uint8)


@means("tensor_cast.dynamic_quantize_mxfp4")
def mxfp4(x, group_size):
    """In halves, which every value of E2M1 is a whole number of."""
    scaled, exponents = by_blocks(x, group_size, 2)
    return saturate(2 * scaled, torch.int8), exponents


@means("npu.npu_dynamic_mx_quant")
def mx_quant(x, *, round_mode="rint", dst_type=296, scale_alg=0):
    """Every format is E4M3 here, but each setting shows in the scales, so that none can be lost."""
    scaled, exponents = by_blocks(x, 32, 8)
    exponents = exponents + (len(round_mode) + dst_type + 2 * (scale_alg or 0)) % 7
    paired = functional.pad(exponents, (0, exponents.shape[-1] % 2)).unflatten(-1, (-1, 2))
    return saturate(scaled, torch.float8_e4m3fn), paired


@means("npu.npu_dynamic_quant")
def per_token(x, *, dst_type=None):
    assert dst_type in (None, 1)
    q, scale = symmetric(x, [-1])
    return q, scale.squeeze(-1)


@means("npu.npu_add_rms_norm_quant")
def add_norm_quant(x1, x2, gamma, scales1, zero_points1, beta=None, *, epsilon=1e-6):
    y, _, total = add_norm(x1, x2, gamma, beta, epsilon)
    q = quantize(y, scales1, zero_points1)
    return q, torch.zeros_like(q), total


@means("npu.npu_add_rms_norm_dynamic_quant")
def add_norm_per_token(x1, x2, gamma, *, beta=None, epsilon=1e-6, output_mask=()):
    assert list(output_mask) == [True, False]
    y, _, total = add_norm(x1, x2, gamma, beta, epsilon)
    q, scale = per_token(y)
    return q, torch.zeros_like(q), total, scale, torch.zeros_like(scale)


@means("npu.npu_rms_norm_dynamic_mx_quant")
def norm_mx(x, gamma, *, beta=None, epsilon=1e-6, **how):
    y, rstd = norm(x, gamma, epsilon, beta)
    return *mx_quant(y, **how), rstd


@means("npu.npu_add_rms_norm_dynamic_mx_quant")
def add_norm_mx(x1, x2, gamma, *, beta=None, epsilon=1e-6, **how):
    y, rstd, total = add_norm(x1, x2, gamma, beta, epsilon)
    q, scales = mx_quant(y, **how)
    return q, total, scales, rstd


def tensor_casts_norm(adds, gives_sum, quantiser, eps_at):
    def fused(x, *args):
        if adds:
            same_floats(x, args[0])
            x, args = x + args[0], args[1:]
        weight, *rest = args
        results = quantiser(norm(x, weight, rest.pop(eps_at))[0], *rest)
        return results, *[x] * gives_sum

    return fused


for stem, two in (("rms_norm", ""), ("add_rms_norm", ""), ("add_rms_norm", "2")):
    for ending, *stage in [
        (two, lambda x: x, 0),
        (f"_quant{two}", quantize, 2),
        (f"_dynamic_quant{two}_symmetric", symmetric, 0),
        (f"_dynamic_quant{two}_asymmetric", asymmetric, 0),
        (f"_dynamic_quant{two}_mxfp4", mxfp4, 0),
    ]:
        means(f"tensor_cast.{stem}{ending}")(tensor_casts_norm("add" in stem, bool(two), *stage))


@means("tensor_cast.layer_norm")
def layer_norm(x, weight, bias, eps):
    weight, bias = (each if each is None else each.float() for each in (weight, bias))
    return functional.layer_norm(x.float(), x.shape[-1:], weight, bias, eps).to(x.dtype)


@means("aten.var_mean.correction")
def var_mean(x, dim, *, correction, keepdim):
    """By its definition. PyTorch's running form gives NaN where the squares overflow."""
    assert correction == 0 and keepdim
    mean = x.mean(dim, keepdim=True)
    return (x - mean).square().mean(dim, keepdim=True), mean


@means("tensor_cast.modulated_layer_norm")
def modulated_layer_norm(x, weight, bias, scale, shift, eps):
    return layer_norm(x, weight, bias, eps) * (scale + 1) + shift


# Elementwise


@means("tensor_cast.silu")
def silu(x):
    return (x.float() / (1 + (-x.float()).exp())).to(x.dtype)


@means("tensor_cast.gelu")
def gelu(x, approximate="none"):
    wide = x.float()
    cubic = (2 / torch.pi) ** 0.5 * (wide + 0.044715 * wide**3)
    curve = cubic.tanh() if approximate == "tanh" else (wide * 0.5**0.5).erf()
    return (0.5 * wide * (1 + curve)).to(x.dtype)


@means("tensor_cast.swiglu")
def swiglu(gate, up):
    same_floats(gate, up)
    return silu(gate) * up


@means("vllm.muls_add")
def muls_add(x, y, scale):
    """Its kernel indexes flat memory."""
    same_floats(x, y)
    x, y = (each.as_strided((each.numel(),), (1,)).view(each.shape) for each in (x, y))
    return x * scale + y


# Rotary embeddings


def turn_halves(x, cos, sin):
    first, second = x.unflatten(-1, (2, -1)).unbind(-2)
    return x * cos + torch.cat((-second, first), -1) * sin


@means("tensor_cast.apply_rope_single")
def apply_rope_single(x, cos, sin, is_neox=True, transpose_output=True):
    """Tables of [S, D] go with neighbours in [B, S, heads, D], which stay in their places."""
    assert x.dim() == 4 and cos.shape == sin.shape and cos.shape[-1] == x.shape[-1]
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    if cos.dim() == 2:
        assert not is_neox and not transpose_output
        across = torch.stack((-odd, even), -1).flatten(-2)
        return (x.float() * cos[:, None] + across.float() * sin[:, None]).to(x.dtype)
    assert cos.dim() == 3
    turned = turn_halves(x if is_neox else torch.cat((even, odd), -1), cos[:, None], sin[:, None])
    return turned.transpose(1, 2) if transpose_output else turned


@means("tensor_cast.apply_rope")
def apply_rope(query, key, cos, sin, is_neox=True):
    return [apply_rope_single(each, cos, sin, is_neox) for each in (query, key)]


def turn_by_cache(heads, cache, positions):
    cos, sin = (
        half.repeat(1, 2)[:, None] for half in cache[positions].to(heads.dtype).chunk(2, -1)
    )
    width = cache.shape[-1]
    return torch.cat((turn_halves(heads[..., :width], cos, sin), heads[..., width:]), -1).flatten(1)


@means("vllm.npu_rotary_embedding")
def rotary_embedding(positions, query, key, cache, head_size, rotary_dim, is_neox_style):
    assert is_neox_style and cache.shape[1:] == (rotary_dim,) and positions.dtype == torch.int64
    assert query.shape[:-1] == key.shape[:-1] == positions.shape
    return [turn_by_cache(x.unflatten(1, (-1, head_size)), cache, positions) for x in (query, key)]


@means("vllm.qkv_rmsnorm_rope", "vllm.qkv_rmsnorm_rope_simt")
def qkv_rmsnorm_rope(
    qkv, cache, positions, q_weight, k_weight, q_size, kv_size, head, eps, q_bias=None, k_bias=None
):
    def turn(x, weight, bias):
        return turn_by_cache(
            norm(x.unflatten(1, (-1, head)), weight, eps, bias)[0], cache, positions
        )

    q, k, v = qkv.split([q_size, kv_size, kv_size], -1)
    return turn(q, q_weight, q_bias), turn(k, k_weight, k_bias), v


# Products and collectives


@means("vllm.unquantized_gemm")
def gemm(x, weight, bias=None):
    assert weight.dim() == 2 and x.dtype == weight.dtype
    product = x.float() @ weight.float().T
    return (product if bias is None else product + bias.float()).to(x.dtype)


def scaled_product(x, w, *settings):
    """It stands for each quantised linear. Their rules only pass the arguments on, so what matters
    is that every argument shows in the result, each in its own way."""
    *tensors, out_dtype = settings
    shift = sum((i + 1) * t.float().mean().tanh() for i, t in enumerate(tensors) if t is not None)
    assert w.dim() == 2 and out_dtype in (None, torch.bfloat16, torch.float16, torch.float32)
    return (x.float() @ w.float() + shift).to(out_dtype or torch.bfloat16)


@means("tensor_cast.all_reduce", "vllm.all_reduce")
def all_reduce(x, *_, ranks):
    return sum(each.float() for each in ranks.gather(x)).to(x.dtype)


def own_block(x, dim, ranks):
    assert x.shape[dim] % ranks.size == 0
    return x.chunk(ranks.size, dim)[ranks.rank]


@means("tensor_cast.reduce_scatter")
def reduce_scatter(x, dim, rank, group, *, ranks):
    assert (group.index(rank), len(group)) == (ranks.rank, ranks.size)
    return own_block(all_reduce(x, ranks=ranks), dim, ranks)


@means("tensor_cast.all_gather")
def all_gather(x, dim, rank, group, *, ranks):
    assert (group.index(rank), len(group)) == (ranks.rank, ranks.size)
    return torch.cat(ranks.gather(x), dim)


@means("vllm.reduce_scatter")
def reduce_scatter_by_name(x, dim, world_size, name, *, ranks):
    assert world_size == ranks.size
    return own_block(all_reduce(x, ranks=ranks), dim, ranks)


@means("vllm.all_gather")
def all_gather_by_name(x, dim, world_size, name, *, ranks):
    assert world_size == ranks.size
    return torch.cat(ranks.gather(x), dim)


@means("vllm.sequence_parallel_chunk_impl")
def own_rows(x, *, ranks):
    padding = x.new_zeros(-len(x) % ranks.size, *x.shape[1:])
    return own_block(torch.cat((x, padding)), 0, ranks)


@means("vllm.maybe_chunk_residual")
def maybe_chunk_residual(x, residual, *, ranks):
    """Rows of padding may hold anything, so cases that have some are left out."""
    if ranks.size == 1 and len(x) == len(residual):
        return residual
    assert len(residual) == len(x) * ranks.size
    return own_block(residual, 0, ranks)


@means("vllm.maybe_all_gather_and_maybe_unpad")
def maybe_all_gather(x, *_, ranks):
    """One rank alone acts as if another held its rows in the opposite order."""
    other = x.view(torch.uint8).flip(0).view(x.dtype) if x.element_size() == 1 else x.flip(0)
    return torch.cat(ranks.gather(x) if ranks.size > 1 else [x, other])


@means("tensor_cast.matmul_all_reduce")
def matmul_all_reduce(x, matrix, bias, rank, group, *, ranks):
    return all_reduce(gemm(x, matrix.T, bias), ranks=ranks)


def summed_product(*args, ranks):
    return all_reduce(scaled_product(*args[:-2]), ranks=ranks)


for name in ("static_quant_linear", "static_quant_linear_int4", "fp8_linear", "mxfp4_linear"):
    means(f"tensor_cast.{name}")(scaled_product)
    means(f"tensor_cast.{name}_all_reduce")(summed_product)


@means("_C_ascend.matmul_allreduce_add_rmsnorm")
def matmul_allreduce_add_norm(
    x, w, residual, gamma, group, size, rank, eps, is_transposed, gives_sum, *, ranks
):
    assert (rank, size) == (ranks.rank, ranks.size)
    summed = all_reduce(gemm(x, w if is_transposed else w.T), ranks=ranks)
    y, _, total = add_norm(summed, residual, gamma, None, eps)
    return y, total if gives_sum else torch.zeros_like(total)
