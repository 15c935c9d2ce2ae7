"""Graphs in TensorCast's and vllm-ascend's operators come back in those."""

import sys
from types import SimpleNamespace

import pytest
import recording
import stand_ins
import torch
import torch.nn.functional as F
from ascend_model import Layers
from checks import F32, assert_matches, check, observe, rand, rms, rotate_half
from rewriting import assert_sound, calls, reasons, rewrite, trace, trace_model
from tensorweld import PassManager, _fx
from torch._inductor.decomposition import select_decomp_table

cast, vllm, npu = torch.ops.tensor_cast, torch.ops.vllm, torch.ops.npu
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


def vendors(left):
    return {
        name: n for name, n in left.items() if not name.startswith(("aten.", "prims.", "getitem"))
    }


def xrw(*leading):
    return rand(*leading or [6], 32), rand(*leading or [6], 32), rand(32)


def rows_alike(width=32):
    """The stand-ins' ranks all hold the same, so each rank's block of rows must be the same too."""
    return rand(3, width).repeat(2, 1)


@pytest.fixture(scope="module")
def qwen3():
    pytest.importorskip("transformers")
    import models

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
                "tensor_cast.apply_rope_single": 4,
                "tensor_cast.swiglu": 2,
            },
        ),
        (
            "vllm_ascend",
            {
                "_C_ascend.npu_add_rms_norm_bias": 4,
                "vllm.qkv_rmsnorm_rope": 2,
                "npu.npu_rms_norm": 1,
            },
        ),
    ],
)
def test_a_model_gets_what_the_dialect_can_spell(qwen3, dialect, expected):
    module, inputs = trace_model(*qwen3)
    logits = module(*inputs)
    report = PassManager(dialect=dialect)(module)
    assert_sound(module)
    after = calls(module)
    assert {
        name: count
        for name, count in after.items()
        if name.partition(".")[0] not in ("aten", "prims", "getitem")
    } == expected
    assert not report.misses and "linear" not in report.formed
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


def tanh_gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608028654 * (x + 0.044715 * x.pow(3))))


def layer_norm(x):
    return F.layer_norm(x.float(), (32,)).to(x.dtype)


ACTIVATIONS = [
    ("swiglu", lambda x, y: y * F.silu(x)),
    ("swiglu", lambda x, y: (x.float() * x.float().sigmoid()).to(x.dtype) * y),
    ("silu", lambda x, y: F.silu(x)),
    ("silu", lambda x, y: x * x.sigmoid()),
    ("silu", lambda x, y: F.silu(x) * y[:1]),
    ("gelu", lambda x, y: F.gelu(x)),
    ("gelu", lambda x, y: F.gelu(x, approximate="tanh") * y),
    ("gelu", lambda x, y: tanh_gelu(x)),
    ("gelu", lambda x, y: tanh_gelu(x.half()).to(x.dtype)),
    ("gelu", lambda x, y: (0.5 * x.float() * (1 + (x.float() / 2**0.5).erf())).to(x.dtype)),
    ("layer_norm", lambda x, y: layer_norm(x + y)),
    ("modulated_layer_norm", lambda x, y: layer_norm(x) * (1 + y) + y[:1]),
    ("rms_norm", lambda x, y: F.rms_norm(x, (32,), y[0], 1e-5)),
]


@pytest.mark.parametrize("decomposed", [False, True])
def test_tensor_cast_activations_and_norms(decomposed):
    inputs, manager = xrw()[:2], PassManager(dialect="tensor_cast")
    for name, function in ACTIVATIONS:
        module = trace(
            function, *inputs, decomposition_table=select_decomp_table() if decomposed else None
        )
        manager(module)
        assert vendors(calls(module)) == {f"tensor_cast.{name}": 1}, module.code
        assert_matches(observe(module, inputs), observe(function, inputs))


def turn(x, cos, sin):
    return x * cos[:, None] + rotate_half(x) * sin[:, None]


def halves(x):
    return x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)


def turn_front(x, cos, sin):
    return torch.cat([turn(x[..., :4], cos[..., :4], sin[..., :4]), x[..., 4:]], -1)


def turn_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    rotated = torch.stack([-odd, even], -1).flatten(3)
    cos, sin = (table[0, :3].float()[None, :, None] for table in (cos, sin))
    return (x.float() * cos + rotated.float() * sin).to(x.dtype)


@pytest.mark.parametrize(
    ("rotate", "name", "count", "flags"),
    [
        (lambda *a: turn(*a).transpose(1, 2), "apply_rope", 2, (True,)),
        (lambda x, *a: turn(halves(x), *a).transpose(1, 2), "apply_rope", 2, (False,)),
        (turn, "apply_rope_single", 4, (True, False)),
        (lambda x, *a: turn(halves(x), *a), "apply_rope_single", 4, (False, False)),
        (turn_front, "apply_rope_single", 4, (True, False)),
        (turn_pairs, "apply_rope_single", 4, (False, False)),
    ],
)
def test_tensor_cast_rope_in_two_layers(rotate, name, count, flags):
    def function(q, k, cos, sin):
        for _ in range(2):
            q, k = rotate(q, cos, sin), rotate(k, cos, sin)
            q, k = (each.reshape(2, 3, 5, 8).relu() for each in (q + k, k))
        return q, k

    inputs = rand(2, 3, 5, 8), rand(2, 3, 5, 8), rand(2, 5, 8), rand(2, 5, 8)
    module, _ = rewrite(function, *inputs, manager=PassManager(dialect="tensor_cast"))
    assert vendors(calls(module)) == {f"tensor_cast.{name}": count}
    made = module.graph.find_nodes(op="call_function", target=getattr(cast, name).default)
    assert {node.args[-len(flags) :] for node in made} == {flags}


@pytest.mark.parametrize("is_stale", [False, True])
def test_an_untidy_sum_fuses(is_stale):
    def function(x, m, r, w):
        total = r + cast.all_reduce(x @ m, 0, GROUP)
        return rms(total, w), total

    inputs = rand(6, 32), rand(32, 32) / 8, rand(1, 6, 32), rand(32)
    module = trace(function, *inputs)
    (summed,) = module.graph.find_nodes(op="call_function", target=cast.all_reduce.default)
    summed.meta["val"] = summed.meta["val"][None] if is_stale else summed.meta["val"]
    PassManager(dialect="tensor_cast")(module)
    assert set(vendors(calls(module))) == {
        "tensor_cast.matmul_all_reduce",
        "tensor_cast.add_rms_norm2",
    }
    assert_matches(observe(module, inputs), observe(function, inputs))


@pytest.mark.parametrize("path", sorted(recording.FOLDER.glob("*-*.json")), ids=lambda p: p.stem)
def test_a_recorded_graph_gets_what_tensor_cast_forms(path):
    recorded = recording.read(path.stem)
    module = recording.decode_graph(recorded["nodes"])
    settings = dict(sp_threshold=1) if path.stem.endswith("-sp") else dict(enable_sp=False)
    report = PassManager(dialect="tensor_cast", **settings)(module)
    module.graph.lint()

    def fusions(counts):  # it merges the linears of one input later
        stems = ("norm", "rope", "swiglu", "all_", "scatter")
        return {name: n for name, n in counts.items() if any(stem in name for stem in stems)}

    assert fusions(vendors(calls(module))) == fusions(recorded["theirs"])
    assert "tensor_cast.attention" in report.unknown


def test_what_is_computed_twice_can_stay_so():
    def function(x, r, w):
        total = x + r
        return rms(x + r, w), rms(total, w), total

    assert vendors(fuse("tensor_cast", function, *xrw())[0]) == {"tensor_cast.add_rms_norm2": 1}
    left, _ = fuse("tensor_cast", function, *xrw(), disable="canonicalise.repeats")
    assert left == {"tensor_cast.add_rms_norm": 1, "tensor_cast.add_rms_norm2": 1}


def test_sequence_parallelism_can_leave_a_whole_residual_whole():
    inputs = rows_alike(), rows_alike(), rand(32), rand(32, 32) / 8
    settings = dict(sp_threshold=1, disable="sequence_parallel.slices")
    left, _ = fuse("tensor_cast", tensor_cast_layers, *inputs, **settings)
    assert left == {"tensor_cast.matmul_all_reduce": 2, "tensor_cast.add_rms_norm2": 2}

    def embedded(x, _, w, m):
        r = cast.all_reduce(x, 1, GROUP)
        return tensor_cast_layers(cast.rms_norm(r, w, 1e-6), r, w, m)

    left, _ = fuse("tensor_cast", embedded, *inputs, **settings)
    assert (left["tensor_cast.reduce_scatter"], left["tensor_cast.all_gather"]) == (3, 3)


# vllm-ascend


@pytest.fixture
def hccl(monkeypatch):
    """As much of vLLM's group as names its communicator."""
    backend = SimpleNamespace(get_hccl_comm_name=lambda rank: f"hccl:{rank}")
    processes = SimpleNamespace(_get_backend=lambda _: backend)
    group = SimpleNamespace(rank_in_group=0, world_size=2, device_group=processes)
    state = SimpleNamespace(_groups={"tp:0": lambda: group})
    monkeypatch.setitem(sys.modules, "vllm.distributed.parallel_state", state)


def small_layers(**settings):
    torch.manual_seed(0)
    model = Layers(hidden=64, heads=4, kv_heads=2, head=32, eps=3e-6, **settings)
    return model, (rand(6, 64), torch.arange(6) * 5)


@pytest.mark.parametrize("own_kernels", [True, False])
@pytest.mark.parametrize("quantiser", ["static", "dynamic", "dynamic_mx"])
def test_vllm_layers_fuse_at_any_epsilon_and_head_size(quantiser, own_kernels):
    model, inputs = small_layers(
        quantiser=quantiser.removeprefix("dynamic_"), own_kernels=own_kernels, bias=own_kernels
    )
    tokens = {0: torch.export.Dim("tokens", max=64)}
    program = torch.export.export(model, inputs, dynamic_shapes=(tokens, tokens))
    module = program.run_decompositions({}).module()
    report = PassManager(dialect="vllm_ascend")(module)
    left = calls(module)
    assert left[f"npu.npu_add_rms_norm_{quantiser}_quant".replace("static_", "")] == 3
    assert left["npu.npu_rms_norm_dynamic_mx_quant"] == ("mx" in quantiser)
    assert left["vllm.qkv_rmsnorm_rope"] == 2 and not left["aten.clone"] and not report.misses
    assert report.unknown == {"stack.attend": 2, "stack.product": 4}
    assert "unknown: 4 stack.product, 2 stack.attend" in str(report)
    assert_matches([module(*inputs)], [model(*inputs)])


def test_a_rotated_quantiser_does_not_become_the_vendors():
    def function(x, r, w):
        normed, _, total = npu.npu_add_rms_norm(x, r, w)
        return total, *torch.ops.tensorweld.dynamic_quantize_symmetric(normed, [-1], rotation=16)

    left, _ = fuse("vllm_ascend", function, *xrw())
    assert "npu.npu_add_rms_norm_dynamic_quant" not in left


def test_a_norm_that_cannot_take_its_quantiser_stays_as_it_is():
    def function(x, r, w):
        normed, _, total = npu.npu_add_rms_norm(x, r, w)
        return normed, total, *npu.npu_dynamic_quant(normed)

    module = trace(function, *xrw())
    code = module.code
    report = PassManager(dialect="vllm_ascend")(module)
    assert module.code == code and not report.formed and "'norm' is also" in str(report)


@pytest.mark.parametrize("quantiser", ["static", "dynamic", "mx"])
def test_vllm_quantises_before_a_gather_that_is_decided_at_run_time(quantiser):
    def function(x, r, w, ones):
        normed, _, total = add_norm_bias(x, r, w)
        whole = vllm.maybe_all_gather_and_maybe_unpad(normed, True)
        if quantiser == "static":
            return vllm.quantize(whole, ones, ones, ones), total
        if quantiser == "dynamic":
            return *npu.npu_dynamic_quant(whole), total
        return *(each.float() for each in npu.npu_dynamic_mx_quant(whole, dst_type=24)), total

    left, _ = fuse("vllm_ascend", function, rand(6, 64), rand(6, 64), rand(64), rand(64) * 0 + 1)
    gather, fused = sorted(vendors(left), reverse=True)
    assert "gather" in gather and fused.startswith("npu.npu_add_rms_norm_") and "quant" in fused


@pytest.mark.parametrize("has_features", [False, True])
def test_vllm_keeps_rows_sharded_around_experts(has_features):
    def function(x, r, w, m):
        features = r * 2
        for _ in range(2):
            x, _, r = add_norm_bias(vllm.all_reduce(x @ m, "tp:0"), r, w)
            x = vllm.all_gather(vllm.sequence_parallel_chunk_impl(x).relu(), 0, 2, "tp:0")
            x, _, r = add_norm_bias(x + features if has_features else x, r, w)
        return x

    left, _ = fuse("vllm_ascend", function, *layer_inputs(), tp=2, moe=True)
    assert (left["vllm.reduce_scatter"], left["vllm.all_gather"]) == (2, 2)
    assert "vllm.sequence_parallel_chunk_impl" not in left


def test_a_vendors_kernel_gets_contiguous_operands():
    def function(wide, y):
        return wide[:, :32] * 0.5 + y, y.t() * 2.0 + y.t()

    left, _ = fuse("vllm_ascend", function, rand(6, 64), rand(6, 32))
    assert left["vllm.muls_add"] == 2 and left["aten.clone"] >= 3
    assert "aten.clone" not in fuse("vllm_ascend", lambda x, y: x * 0.5 + y, *xrw()[:2])[0]


def test_stale_strides_are_not_believed():
    def function(x, y):
        return x.t().contiguous().relu() * 2.5 + y

    module = trace(function, rand(32, 8), rand(8, 32))
    (copy,) = module.graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default)
    copy.replace_all_uses_with(copy.args[0])
    module.graph.erase_node(copy)
    PassManager(dialect="vllm_ascend")(module)
    assert (calls(module)["vllm.muls_add"], calls(module)["aten.clone"]) == (1, 1)


def test_a_kernel_that_reads_a_width_gets_no_scalar():
    assert not vendors(fuse("vllm_ascend", lambda x, y: x * 2.5 + y, rand(1)[0], rand(1)[0])[0])


def test_an_operator_that_the_process_lacks_is_a_miss(monkeypatch):
    find, absent = _fx.calls.find_operator, {"vllm.muls_add", "_C_ascend.npu_add_rms_norm_bias"}
    monkeypatch.setattr(_fx.calls, "find_operator", lambda n: None if n in absent else find(n))
    left, report = fuse("vllm_ascend", lambda x, r, w: rms(x + r, w) * 2.5 + r, *xrw())
    assert vendors(left) == {"npu.npu_add_rms_norm": 1}
    assert "has not registered vllm.muls_add" in reasons(report)["muls_add"]


@pytest.mark.parametrize("other", ["vllm.all_reduce", "npu.npu_rms_norm", "tensor_cast.silu"])
def test_an_operator_of_another_schema_is_a_miss(monkeypatch, other):
    find = _fx.calls.find_operator
    monkeypatch.setattr(_fx.calls, "find_operator", lambda n: find(other if "muls" in n else n))
    left, report = fuse("vllm_ascend", lambda x, r, w: rms(x + r, w) * 2.5 + r, *xrw())
    assert vendors(left) == {"_C_ascend.npu_add_rms_norm_bias": 1}
    assert "vllm.muls_add does not fit" in reasons(report)["muls_add"]


def test_a_kernel_that_is_ruled_out_gives_way_to_its_twin():
    model, inputs = small_layers(count=1)
    manager = PassManager(dialect="vllm_ascend")
    for ruled_out, formed in [("vllm.qkv_rmsnorm_rope", 1), ("vllm.qkv_rmsnorm_rope_simt", 0)]:
        manager.rule_out(ruled_out, "not on this device")
        module, report = rewrite(model, *inputs, manager=manager)
        assert calls(module)["vllm.qkv_rmsnorm_rope_simt"] == formed
    assert "not on this device" in reasons(report)["qkv_rmsnorm_rope"]


def test_your_rules_may_name_the_dialects_operators():
    def pattern(x, scale, inverse, offset):
        return vllm.quantize(x.relu(), scale, inverse, offset)

    def function(x, w, ones):
        return pattern(x, ones, ones + 0, ones), npu.npu_rms_norm(x, w)[0].tanh()

    manager, inputs = PassManager(dialect="vllm_ascend"), (*xrw()[1:], rand(32) * 0 + 1)
    manager.register_replacement(
        pattern, lambda x, *rest: vllm.quantize((x + x.abs()) / 2, *rest), [*inputs, rand(32)]
    )
    manager.add_rules("""rule squashed {
      normed, _ = npu.npu_rms_norm(x, weight, eps)
      out = tanh(normed)
    } => {
      ours: like(x) = tensor_cast.rms_norm(x, weight, eps)
      out = tanh(ours)
    }""")
    _, report = rewrite(function, *inputs, manager=manager)
    assert (report.fired["pattern"], report.fired["squashed"]) == (1, 1)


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


def test_vllm_collectives_by_range(hccl):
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
    module, _ = rewrite(
        vllm_layers,
        *layer_inputs(),
        manager=PassManager(dialect="vllm_ascend"),
        compile_range=(513, 999),
    )
    assert module.code.count("'hccl:0', 2, 0") == 2
    for mode in ("fake", "symbolic"):
        split = left((1000, None), mode=mode)
        assert (split["vllm.reduce_scatter"], split["vllm.all_gather"]) == (2, 2)
        assert split["vllm.maybe_chunk_residual"] == 1 and "aten.slice" not in split


def test_vllm_says_what_its_collectives_need():
    left, report = fuse(
        "vllm_ascend", vllm_layers, *layer_inputs(5), compile_range=(1000, None), tp=2
    )
    assert left["vllm.all_reduce"] == 2 and "HCCL communicator" in str(report)
    assert "dim(x, axis) is 5" in reasons(report)["sequence_parallel"]
    left, report = fuse("vllm_ascend", vllm_layers, *layer_inputs(), compile_range=(1000, None))
    assert left["vllm.all_reduce"] == 2 and "tp" in str(report)
