"""Calls of each row-wise operator, for the interpreter, the compiler and a GPU."""

import torch
from tensorweld._fx.operators import OPERATORS

GEMMA = {"cast_first": False, "weight_offset": 1.0}
FP8 = torch.float8_e4m3fn


def values(*shape, dtype, seed=[0]):  # noqa: B006
    """Eighths up to 4. Their sums, and those of their squares, are exact in any order."""
    seed[0] += 1
    generator = torch.Generator().manual_seed(seed[0])
    return (torch.randint(-32, 33, shape, generator=generator) / 8).to(dtype)


def cases(dtype, leading=(2, 3), width=192):
    """Each has an operator's name, its arguments and its keywords. `width` is a multiple of 64."""

    def rows(*inner):
        return values(*leading, *inner, dtype=dtype)

    def vector(length=width):
        return (values(length, dtype=torch.float32) * 0.37).to(dtype)

    x, y, w, b = rows(width), rows(width), vector(), vector()
    tables, size = (rows(width) * 0.3, rows(width) * 0.3), width // 8
    scale, offset = vector().float().abs() + 0.01, values(width, dtype=torch.int8)
    quantisers = {
        "_quant{}": lambda eps: ((scale, offset, *eps), {}),
        "_dynamic_quant{}_symmetric": lambda eps: ((*eps, [-1]), {"group_size": 32}),
        "_dynamic_quant{}_asymmetric": lambda eps: ((*eps, [-1]), {}),
        "_dynamic_quant{}_mxfp4": lambda eps: ((*eps, 32), {}),
    }
    stages = [
        ("rms_norm", "", (x, w), (1e-6,), {"bias": b}),
        ("add_rms_norm", "", (x, y, None), (1e-6,), {}),
        ("add_rms_norm", "2", (x, y, w), (1e-5,), GEMMA),
        ("swiglu", "", (x, y), (), {}),
    ]
    fused = [
        (stem + ending.format(two), (*operands, *more(eps)[0]), keywords | more(eps)[1])
        for stem, two, operands, eps, keywords in stages
        for ending, more in quantisers.items()
    ]
    return [
        ("rms_norm", (x, w, 1e-6), {}),
        ("add_rms_norm", (x, y, w.float(), 1e-5), GEMMA),
        ("add_rms_norm2", (x, y, None, 1e-5), {}),
        ("add_rms_norm_bias", (x, y, w, b, 1e-5), {}),
        ("layer_norm", (x, w, b, 1e-5), {}),
        ("add_layer_norm", (x, y, None, b, 1e-5), {}),
        ("add_layer_norm2", (x, y, w, None, 1e-5), {}),
        ("rope", (x, *tables), {}),
        ("rope", (x, *(each[-1, ..., :10] for each in tables)), {"interleaved": True}),
        ("swiglu", (x, y), {}),
        ("swiglu", (x, y), {"activation": "gelu"}),
        ("swiglu", (x, y), {"activation": "gelu_tanh"}),
        ("muls_add", (x, y, 0.22), {}),
        ("gated_rms_norm", (x, y, w, 1e-6), {}),
        ("clamped_swiglu", (x, y, 3.0, 1.702), {}),
        ("stepwise_gelu", (x,), {}),
        ("qkv_rmsnorm_rope", (x, vector(size), None, rows(size), rows(size), 4, 2, 1e-6), GEMMA),
        (
            "qkv_rmsnorm_rope",
            (x, vector(size), vector(size), rows(1, 8), rows(1, 8), 6, 1, 1e-6, vector(size)),
            {"interleaved": True},
        ),
        ("hadamard", (x, 64), {}),
        ("quantize", (x, scale[0], offset[0]), {}),
        ("quantize", (x, scale, None, FP8), {}),
        ("dynamic_quantize_symmetric", (x, [-1], dtype), {}),
        ("dynamic_quantize_symmetric", (x, [-1], torch.float32, torch.float8_e5m2), {}),
        ("dynamic_quantize_symmetric", (x, [-1]), {"group_size": 64, "rotation": 64}),
        ("dynamic_quantize_asymmetric", (x, [-1]), {}),
        ("dynamic_quantize_mxfp4", (x[..., :-10], 32), {}),
        *fused,
    ]


def is_exact(name):
    """The others take exp or erf, or sum what is left after a mean."""
    return not any(part in name for part in ("swiglu", "gelu", "gated", "layer_norm"))


def results_of(name):
    """How many `torch.ops` gives."""
    row = OPERATORS[name]
    return len(row.results) - bool(row.quantiser and row.results[-1] == "out")
