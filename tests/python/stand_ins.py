"""TensorCast's and vllm-ascend's operators, with their schemas and with plain PyTorch inside.

Collectives act as if every rank held what this one does.
"""

import tensorweld._quantised_ops as quantised
import torch
from checks import rms, rotate_half

_libraries = {}
RANKS = 2


def define(name, schema, function):
    space, short = name.split(".")
    library = _libraries.setdefault(space, torch.library.Library(space, "FRAGMENT"))

    def fresh(*args, **kwargs):
        results = function(*args, **kwargs)
        copy = lambda result: result.clone(memory_format=torch.contiguous_format)  # noqa: E731
        return copy(results) if torch.is_tensor(results) else tuple(map(copy, results))

    library.define(short + schema)
    library.impl(short, fresh, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{space}::{short}", fresh, lib=library)


def returns(count):
    return f" -> ({', '.join(['Tensor'] * count)})"


def scattered(x, dim, rank, ranks):
    return (x * ranks).narrow(dim, x.shape[dim] // ranks * rank, x.shape[dim] // ranks)


# TensorCast


def mxfp4(x, group_size):
    """As in TensorCast, q has x's shape, and the scales have a dtype that the IR lacks."""
    groups = (x.shape[-1] + group_size - 1) // group_size
    return x.round().to(torch.int8), x.new_ones(groups).to(torch.float8_e8m0fnu)


_STATIC = "Tensor quant_scale, Tensor? quant_offset"
_INT8 = "ScalarType? out_dtype=None"
_DYNAMIC = f"int[] dims, ScalarType scale_dtype=float, {_INT8}"
define("tensor_cast.quantize", f"(Tensor x, {_STATIC}, {_INT8}) -> Tensor", quantised.quantize)
define("tensor_cast.dynamic_quantize_mxfp4", f"(Tensor x, int group_size){returns(2)}", mxfp4)
for _kind, _count in (("symmetric", 2), ("asymmetric", 3)):
    _name = f"dynamic_quantize_{_kind}"
    define(
        f"tensor_cast.{_name}",
        f"(Tensor x, {_DYNAMIC}){returns(_count)}",
        getattr(quantised, _name),
    )


def _define_norm(stem, two):
    added = stem != "rms_norm"
    operands = "Tensor x, " + "Tensor residual, " * added + "Tensor weight"

    def fuse(quantiser, eps_at):
        def fused(*args):
            total, (weight, *rest) = args[0] + args[1] if added else args[0], args[1 + added :]
            results = quantiser(rms(total, weight, rest.pop(eps_at)), *rest)
            results = [results] if torch.is_tensor(results) else list(results)
            return (*results, total) if two else results[0] if len(results) == 1 else results

        return fused

    for ending, parameters, quantiser, count in [
        (two, "float eps", lambda x: x, 1),
        (f"_quant{two}", f"{_STATIC}, float eps, {_INT8}", quantised.quantize, 1),
        (
            f"_dynamic_quant{two}_symmetric",
            f"float eps, {_DYNAMIC}",
            quantised.dynamic_quantize_symmetric,
            2,
        ),
        (
            f"_dynamic_quant{two}_asymmetric",
            f"float eps, {_DYNAMIC}",
            quantised.dynamic_quantize_asymmetric,
            3,
        ),
        (f"_dynamic_quant{two}_mxfp4", "float eps, int group_size", mxfp4, 2),
    ]:
        schema = f"({operands}, {parameters}){returns(count + len(two))}"
        define(f"tensor_cast.{stem}{ending}", schema, fuse(quantiser, 2 * (_STATIC in parameters)))


for _form in (("rms_norm", ""), ("add_rms_norm", ""), ("add_rms_norm", "2")):
    _define_norm(*_form)

_GROUP = "int rank, int[] rank_group"
define(
    "tensor_cast.all_reduce", f"(Tensor x, {_GROUP}) -> Tensor", lambda x, _, group: x * len(group)
)
define(
    "tensor_cast.reduce_scatter",
    f"(Tensor x, int dim, {_GROUP}) -> Tensor",
    lambda x, dim, rank, group: scattered(x, dim, rank, len(group)),
)
define(
    "tensor_cast.all_gather",
    f"(Tensor x, int dim, {_GROUP}) -> Tensor",
    lambda x, dim, _, group: torch.cat([x] * len(group), dim),
)


def _define_linear(name, parameters, function):
    if name != "matmul":
        define(f"tensor_cast.{name}", f"({parameters}) -> Tensor", function)
    summed = lambda *args: function(*args[:-2]) * len(args[-1])  # noqa: E731
    define(f"tensor_cast.{name}_all_reduce", f"({parameters}, {_GROUP}) -> Tensor", summed)


_ENDING = "Tensor? bias, ScalarType? out_dtype"
_OFFSETS = "Tensor? w_offset, Tensor? x_scale, Tensor? x_offset"
_INTEGER = f"Tensor x, Tensor w, Tensor w_scale, {_OFFSETS}, {_ENDING}"
_FLOAT = f"Tensor x, Tensor w, Tensor x_scale, Tensor w_scale, {_ENDING}"
_define_linear(
    "matmul",
    "Tensor mat1, Tensor mat2, Tensor? bias",
    lambda x, w, b: torch.nn.functional.linear(x, w.t(), b),
)
_define_linear("static_quant_linear", _INTEGER, quantised.static_quant_linear)
_define_linear("static_quant_linear_int4", _INTEGER, quantised.static_quant_linear_int4)
_define_linear("fp8_linear", _FLOAT, quantised.fp8_linear)
_define_linear("mxfp4_linear", _FLOAT, lambda x, w, *_: (x.float() @ w.float()).half())

# vllm-ascend


def add_rms_norm_bias(x, residual, weight, bias=None, eps=1e-6):
    total = x + residual
    normed = rms(total, weight, eps)
    statistic = torch.rsqrt(total.float().pow(2).mean(-1, keepdim=True) + eps)
    return normed if bias is None else normed + bias, statistic, total


def add_rms_norm_quant(x, residual, weight, scale, offset, *, epsilon=1e-6, beta=None):
    normed, _, total = add_rms_norm_bias(x, residual, weight, beta, epsilon)
    return quantised.quantize(normed, scale, offset), x.new_empty(0), total


def rotate_by_cache(x, cache, positions):
    cos, sin = (half.unsqueeze(-2) for half in cache.index_select(0, positions).chunk(2, -1))
    return x * torch.cat((cos, cos), -1) + rotate_half(x) * torch.cat((sin, sin), -1)


def qkv_rmsnorm_rope(
    qkv, cache, positions, q_weight, k_weight, q_size, kv_size, head, eps, q_bias=None, k_bias=None
):
    def turn(x, weight, bias):
        normed = rms(x.reshape(x.shape[0], -1, head), weight, eps)
        return rotate_by_cache(normed if bias is None else normed + bias, cache, positions).flatten(
            1
        )

    q, k, v = qkv.split([q_size, kv_size, kv_size], -1)
    return turn(q, q_weight, q_bias), turn(k, k_weight, k_bias), v


def matmul_allreduce_add_rmsnorm(
    x, w, residual, gamma, name, ranks, rank, eps, transposed, gathers
):
    normed, _, total = add_rms_norm_bias(
        (x @ (w.t() if transposed else w)) * ranks, residual, gamma, None, eps
    )
    return normed, total if gathers else torch.zeros_like(total)


_NORMED = "Tensor x1, Tensor x2, Tensor gamma"
_BLOCKS = "(Tensor tensor, int dim, int world_size, str group_name) -> Tensor"
define(
    "_C_ascend.npu_add_rms_norm_bias",
    f"({_NORMED}, Tensor? beta=None, float epsilon=1e-6){returns(3)}",
    add_rms_norm_bias,
)
define(
    "npu.npu_add_rms_norm_quant",
    f"({_NORMED}, Tensor scales1, Tensor? zero_points1, *, "
    f"float epsilon=1e-6, Tensor? beta=None){returns(3)}",
    add_rms_norm_quant,
)
define(
    "vllm.muls_add",
    "(Tensor x, Tensor y, float scale) -> Tensor",
    lambda x, y, scale: x * scale + y,
)
define(
    "vllm.quantize",
    "(Tensor x, Tensor scale, Tensor scale_reciprocal, Tensor offset) -> Tensor",
    lambda x, scale, _, offset: quantised.quantize(x, scale, offset),
)
define(
    "vllm.qkv_rmsnorm_rope",
    "(Tensor input, Tensor cos_sin_cache, Tensor positions, Tensor q_weight, Tensor k_weight, "
    "int q_hidden_size, int kv_hidden_size, int head_dim, float eps, Tensor? q_bias=None, "
    f"Tensor? k_bias=None){returns(3)}",
    qkv_rmsnorm_rope,
)
define(
    "_C_ascend.matmul_allreduce_add_rmsnorm",
    "(Tensor x, Tensor weight, Tensor residual, Tensor gamma, str group_name, int world_size, "
    f"int rank, float eps, bool transpose_weight, bool gather_sum){returns(2)}",
    matmul_allreduce_add_rmsnorm,
)
define("vllm.all_reduce", "(Tensor tensor, str group_name) -> Tensor", lambda x, _: x * RANKS)
define("vllm.reduce_scatter", _BLOCKS, lambda x, dim, ranks, _: scattered(x, dim, 0, ranks))
define("vllm.all_gather", _BLOCKS, lambda x, dim, ranks, _: torch.cat([x] * ranks, dim))
define(
    "vllm.maybe_chunk_residual",
    "(Tensor x, Tensor residual) -> Tensor",
    lambda x, residual: residual[: x.shape[0]],
)
