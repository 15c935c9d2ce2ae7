"""Graphs in TensorCast's and vllm-ascend's operators come back in those."""

import models
import pytest
import stand_ins
import torch
from checks import F32, assert_matches, check, observe, rand, rms
from rewriting import assert_sound, calls, reasons, rewrite, trace, trace_model
from tensorweld import PassManager

cast, vllm = torch.ops.tensor_cast, torch.ops.vllm
add_norm_bias = torch.ops._C_ascend.npu_add_rms_norm_bias
GROUP = [0, 1]


def fuse(dialect, function, *inputs, compile_range=None, mode="fake", **options):
    """The calls that are left, but for views, and the report."""
    manager = PassManager(dialect=dialect, **options)
    module, report = rewrite(
        function, *inputs, manager=manager, compile_range=compile_range, mode=mode
    )
    views = (
        "getitem",
        "aten.view",
        "aten.reshape",
        "aten.t",
        "aten.permute",
        "aten.sym_size",
        "mul",
    )
    return {name: count for name, count in calls(module).items() if name not in views}, report


def xrw(*leading):
    return rand(*leading or [6], 32), rand(*leading or [6], 32), rand(32)


def rows_alike(width=32):
    """The stand-ins' ranks all hold the same, so each rank's block of rows must be the same too."""
    return rand(3, width).repeat(2, 1)


@pytest.fixture(scope="module")
def qwen3():
    return models.build("qwen3", num_hidden_layers=2), models.tokens(2, 7)


@pytest.mark.parametrize(
    ("dialect", "expected"),
    [
        (
            "tensor_cast",
            {
                "tensor_cast.rms_norm": 5,
                "tensor_cast.add_rms_norm2": 3,
                "tensor_cast.add_rms_norm": 1,
            },
        ),
        ("vllm_ascend", {"_C_ascend.npu_add_rms_norm_bias": 4, "vllm.qkv_rmsnorm_rope": 2}),
    ],
)
def test_a_model_gets_what_the_dialect_can_spell(qwen3, dialect, expected):
    module, inputs = trace_model(*qwen3)
    logits, before = module(*inputs), calls(module)
    report = PassManager(dialect=dialect)(module)
    assert_sound(module)
    after = calls(module)
    assert {
        name: count
        for name, count in after.items()
        if name.partition(".")[0] not in ("aten", "prims", "getitem")
    } == expected
    assert after["aten.silu"] == before["aten.silu"] and not report.misses
    assert not {"swiglu", "rope", "linear"} & set(report.formed)
    torch.testing.assert_close(module(*inputs), logits, atol=3e-2, rtol=3e-2)
    code = module.code
    assert not PassManager(dialect=dialect)(module).formed and module.code == code


# TensorCast

QUANTISERS = {
    "quant{}": lambda x: [cast.quantize(x, torch.full((), 0.05), torch.ones(32), torch.int8)],
    "dynamic_quant{}_symmetric": lambda x: cast.dynamic_quantize_symmetric(
        x, [-1], F32, torch.int8
    ),
    "dynamic_quant{}_asymmetric": lambda x: cast.dynamic_quantize_asymmetric(
        x, [], F32, torch.int8
    ),
    "dynamic_quant{}_mxfp4": lambda x: cast.dynamic_quantize_mxfp4(x, 16),
}


@pytest.mark.parametrize("ending", QUANTISERS)
@pytest.mark.parametrize(
    ("stem", "two"), [("rms_norm", ""), ("add_rms_norm", ""), ("add_rms_norm", "2")]
)
def test_tensor_cast_norms_and_quantisers(stem, two, ending):
    def function(x, r, w):
        total = x if stem == "rms_norm" else x + r
        rows = cast.rms_norm(total, w, 1e-5).view(6, 32)
        results = [*QUANTISERS[ending](rows), *QUANTISERS[ending](rows), *[total] * len(two)]
        return [each.float() for each in results]

    left, report = fuse("tensor_cast", function, *xrw(2, 3))
    name = f"{stem}_{ending.format(two)}"
    assert {each: n for each, n in left.items() if "aten." not in each} == {
        f"tensor_cast.{name}": 1
    }
    assert report.formed[name] == 1 and not report.misses


def test_tensor_cast_takes_the_next_best_fusion():
    def function(x, r, w):
        normed = rms(x + r, w)
        return normed, normed + w, *cast.dynamic_quantize_symmetric(normed, [-1], F32, torch.int8)

    left, report = fuse("tensor_cast", function, *xrw())
    assert left == {
        "tensor_cast.add_rms_norm": 1,
        "aten.add": 1,
        "tensor_cast.dynamic_quantize_symmetric": 1,
    }
    assert "in tensor_cast, 'norm' is also" in str(report)


def test_what_a_dialect_cannot_spell_comes_back_as_it_was():
    def gemma(x, r, w):
        h = (x + r).float()
        return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6) * (1 + w.float())).to(
            x.dtype
        ) * 2 + r

    module = trace(gemma, *xrw())
    code = module.code
    assert not PassManager(dialect="tensor_cast")(module).formed and module.code == code


LINEARS = {
    "matmul": lambda x, w: x @ w.t(),
    "static_quant_linear": lambda x, w: cast.static_quant_linear(x, w.char(), w[0], *[None] * 5),
    "static_quant_linear_int4": lambda x, w: cast.static_quant_linear_int4(
        x, w[:16].char().byte(), w[0], *[None] * 5
    ),
    "fp8_linear": lambda x, w: cast.fp8_linear(
        x.to(torch.float8_e4m3fn), w.to(torch.float8_e4m3fn), w[0, 0], w[0], None, x.dtype
    ),
    "mxfp4_linear": lambda x, w: cast.mxfp4_linear(x, w, x, w, None, None),
}


@pytest.mark.parametrize("linear", LINEARS)
def test_tensor_cast_linear_and_all_reduce(linear):
    def function(x, w):
        return cast.all_reduce(LINEARS[linear](x, w).view(2, 3, 32), 1, GROUP)

    left, report = fuse("tensor_cast", function, rand(6, 32), rand(32, 32))
    assert [name for name in left if "aten." not in name] == [f"tensor_cast.{linear}_all_reduce"]
    assert report.formed == {f"{linear}_all_reduce": 1}


def tensor_cast_layers(x, r, w, m):
    for _ in range(2):
        x, r = cast.add_rms_norm2(cast.all_reduce(x @ m, 1, GROUP), r, w, 1e-6)
    return x


def test_tensor_cast_by_range():
    inputs = rows_alike(), rows_alike(), rand(32), rand(32, 32) / 8
    left, _ = fuse("tensor_cast", tensor_cast_layers, *inputs, compile_range=(600, 999))
    assert left == {"tensor_cast.matmul_all_reduce": 2, "tensor_cast.add_rms_norm2": 2}
    left, _ = fuse("tensor_cast", tensor_cast_layers, *inputs, compile_range=(1000, None))
    assert (left["tensor_cast.reduce_scatter"], left["tensor_cast.all_gather"]) == (2, 2)
    assert not any("all_reduce" in name or "tensorweld" in name for name in left)


def test_a_graph_in_a_dialect_also_runs_on_our_kernels():
    def function(x, r, w):
        return cast.dynamic_quantize_symmetric(
            cast.rms_norm(x + r, w, 1e-6), [-1], F32, torch.int8
        )[1]

    report = check(function, *xrw(), options={"dialect": "tensor_cast"})
    assert report.formed["add_rms_norm_dynamic_quant_symmetric"] == 1 and not report.fallbacks


# vllm-ascend


@pytest.mark.parametrize("bias", ["none", "inside", "after"])
def test_vllm_norm_and_quantiser(bias):
    def function(x, r, w, scale, reciprocal, offset):
        normed, _, total = add_norm_bias(x, r, w, offset if bias == "inside" else None, 1e-5)
        return vllm.quantize(
            normed + offset if bias == "after" else normed, scale, reciprocal, offset
        ), total

    scale = rand(32).abs() + 0.1
    left, report = fuse("vllm_ascend", function, *xrw(), scale, 1 / scale, rand(32))
    assert left == {"npu.npu_add_rms_norm_quant": 1} and not report.misses


def test_vllm_muls_add_and_bias():
    def function(x, r, w):
        return add_norm_bias(x * 2.5 + r, r, w)[0] + w

    assert fuse("vllm_ascend", function, *xrw())[0] == {
        "vllm.muls_add": 1,
        "_C_ascend.npu_add_rms_norm_bias": 1,
    }


@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_vllm_qkv_takes_the_cache_and_the_positions(mode):
    def function(qkv, cache, positions, q_weight, k_weight):
        return stand_ins.qkv_rmsnorm_rope(
            qkv, cache, positions, q_weight, k_weight, 64, 32, 16, 1e-6
        )

    class Heads(torch.nn.Module):
        forward = staticmethod(function)

    inputs = rand(5, 128), rand(50, 16), torch.arange(5) * 7, rand(16), rand(16)
    tokens = {0: torch.export.Dim("tokens")} if mode == "symbolic" else None
    module = torch.export.export(
        Heads(), inputs, dynamic_shapes=(tokens, None, tokens, None, None)
    ).module()
    PassManager(dialect="vllm_ascend")(module)
    (call,) = module.graph.find_nodes(op="call_function", target=vllm.qkv_rmsnorm_rope.default)
    assert [node.name for node in call.args[:3]] == ["qkv", "cache", "positions"]
    assert_matches(observe(module, inputs), observe(function, inputs))


def vllm_layers(x, r, w, m):
    for _ in range(2):
        summed = vllm.all_reduce(x @ m.t(), "tp:0")
        x, _, r = add_norm_bias(summed, vllm.maybe_chunk_residual(summed, r), w, None, 1e-6)
    return x


def layer_inputs(tokens=6):
    return rows_alike()[:tokens], rows_alike()[:tokens], rand(32), rand(32, 32) / 8


def test_vllm_collectives_by_range():
    def left(compile_range, **settings):
        return fuse(
            "vllm_ascend",
            vllm_layers,
            *layer_inputs(),
            compile_range=compile_range,
            tp=2,
            **settings,
        )[0]

    assert left((1, 512)) == {
        "aten.mm": 2, "vllm.all_reduce": 2, "vllm.maybe_chunk_residual": 2,
        "_C_ascend.npu_add_rms_norm_bias": 2,
    }  # fmt: skip
    assert left((513, 999))["_C_ascend.matmul_allreduce_add_rmsnorm"] == 2
    for mode in ("fake", "symbolic"):
        split = left((1000, None), mode=mode)
        assert (split["vllm.reduce_scatter"], split["vllm.all_gather"]) == (2, 2)
        assert split["vllm.maybe_chunk_residual"] == 1 and "aten.slice" not in split


def test_vllm_says_what_its_collectives_need():
    left, report = fuse(
        "vllm_ascend", vllm_layers, *layer_inputs(5), compile_range=(1000, None), tp=2
    )
    assert left["_C_ascend.matmul_allreduce_add_rmsnorm"] == 2
    assert "dim(x, axis) is 5" in reasons(report)["sequence_parallel"]
    left, report = fuse("vllm_ascend", vllm_layers, *layer_inputs(), compile_range=(1000, None))
    assert left["vllm.all_reduce"] == 2 and "tp" in str(report)
