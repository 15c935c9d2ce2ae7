"""Under Inductor. The tests read the code that it generates, and only one has that compiled."""

import re
import shutil

import pytest
import torch
from checks import BF16, assert_matches, observe, rand, rms
from rewriting import calls, trace
from tensorweld import PassManager
from tensorweld._ops import inductor
from test_ops import cases
from test_probes import PROBES, add_norm, xrw
from test_user_rules import manager_with, with_text
from test_user_rules import ops as users
from torch._dynamo.backends.common import aot_autograd
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.utils import run_and_get_code
from torch._inductor.virtualized import V

ours = torch.ops.tensorweld
HOOKS = [
    f"{stage}_custom_{when}_pass" for stage in ("joint", "post_grad") for when in ("pre", "post")
]


@pytest.fixture(autouse=True)
def _scalar_and_uncached():
    """Finding the processor's vector instructions takes Inductor several compiles."""
    settings = {"fx_graph_cache": False, "compile_threads": 1, "cpp.vec_isa_ok": False}
    with config.patch(settings), torch.no_grad():
        yield


class Generated(BaseException):
    """Ends a compilation, past PyTorch's handlers."""


def code_of(function, *inputs, backend="inductor", dynamic=None, **options):
    def generate(lowering):
        raise Generated(lowering.codegen()[0].value)

    torch.compiler.reset()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Generated) as caught:
        patch.setattr(GraphLowering, "compile_to_module", generate)
        torch.compile(function, backend=backend, dynamic=dynamic, options=options or None)(*inputs)
    return re.sub(r"# .*", "", caught.value.args[0])


def called(code):
    return set(re.findall(r"torch\.ops\.((?:tensorweld|users|_c10d_functional)\.\w+)", code))


def kernels(code):
    return len(re.findall(r"^ +cpp_fused\w*\(", code, re.M))


def chain(x, r, w):
    normed, total = add_norm(x * 2.5 + r, r, w)
    return torch.nn.functional.silu(x) * normed, total


def decomposed(function, *inputs):
    return trace(lambda *args: function(*args), *inputs, decomposition_table=select_decomp_table())


def rewrite_for_inductor(manager, function, *inputs):
    module = decomposed(function, *inputs)
    with V.set_fake_mode(next(iter(module.graph.nodes)).meta["val"].fake_mode):
        manager(module)
    return module


@pytest.mark.parametrize("hook", HOOKS)
def test_the_generated_code_is_that_without_us(hook):
    assert code_of(chain, *xrw(), **{hook: PassManager()}) == code_of(chain, *xrw())


def test_no_probes_graph_changes():
    manager = PassManager()
    for name, probe in PROBES.items():
        inputs = probe.inputs()
        plain = decomposed(probe.function, *inputs)
        assert rewrite_for_inductor(manager, probe.function, *inputs).code == plain.code, name
        assert not manager.report.formed, name


def test_a_users_operator_is_formed_and_ours_are_not():
    def function(x, r, w):
        return torch.tanh(rms(chain(x, r, w)[0], w, 1e-5))

    traced = manager_with(
        lambda x, w, eps: torch.tanh(rms(x, w, eps)), users.norm_squash, rand(2, 4), rand(4),
        scalar_workaround={"eps": 1e-6},
    )  # fmt: skip
    written = with_text("""rule squashed { y = rms_norm(x, w, eps)  z = tanh(y) }
                           => { z = users.norm_squash(x, w, eps) }""")
    for manager in (traced, written):
        code = code_of(function, *xrw(), post_grad_custom_post_pass=manager)
        assert called(code) == {"users.norm_squash"} and kernels(code) == 1
        assert manager.report.formed == {"users.norm_squash": 1}


def test_a_rule_may_name_a_fusion_that_is_not_formed():
    manager = with_text("""rule own { y = add_rms_norm(x, r, w, eps) }
                           => { s = add(x, r)  y = users.norm(s, w, eps) }""")
    module = rewrite_for_inductor(manager, lambda x, r, w: rms(x + r, w), *xrw())
    assert calls(module) == {"aten.add": 1, "users.norm": 1}


def test_a_rule_that_is_added_later_counts():
    manager = PassManager()
    rewrite_for_inductor(manager, rms, rand(2, 8), rand(8))
    manager.add_rules("rule own { y = rms_norm(x, w, eps) } => { y = users.norm(x, w, eps) }")
    assert calls(rewrite_for_inductor(manager, rms, rand(2, 8), rand(8))) == {"users.norm": 1}


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_added_pass_sees_our_operators_and_inductor_does_not(dynamic):
    manager, seen = PassManager(), set()
    manager.add(lambda graph: seen.update(str(node.target) for node in graph.nodes))
    with torch._dynamo.config.patch(specialize_float=True):
        code = code_of(chain, *xrw(), dynamic=dynamic, post_grad_custom_post_pass=manager)
    assert {"tensorweld.add_rms_norm2.default", "tensorweld.muls_add.default"} <= seen
    assert not called(code) and kernels(code) == 1


def test_a_graph_that_was_rewritten_earlier_decomposes():
    def compiler(module, inputs):
        assert PassManager()(module).formed["add_rms_norm2"]
        return compile_fx_inner(module, inputs)

    backend = aot_autograd(fw_compiler=compiler, decompositions=select_decomp_table())
    code = code_of(chain, *xrw(), backend=backend)
    assert not called(code) and kernels(code) == 1

    module = trace(chain, *xrw())
    assert PassManager()(module).formed["add_rms_norm2"]
    code = code_of(module, *xrw())
    assert not called(code) and kernels(code) == 1


def test_a_quantised_product_keeps_its_kernel():
    def function(x, w, matrix):
        return rms(x, w) @ matrix.T

    manager = PassManager(quantize="w8a8", quantize_head="w8a8")
    code = code_of(
        function, rand(4, 64), rand(64), rand(32, 64), post_grad_custom_post_pass=manager
    )
    assert called(code) == {"tensorweld.static_quant_linear"}


def test_collectives_fuse_only_when_asked():
    def function(x, matrix, r, w):
        return add_norm(ours.all_reduce(x @ matrix, 0, [0, 1]), r, w)

    def formed(manager):
        rewrite_for_inductor(manager, function, rand(2000, 8), rand(8, 8), rand(2000, 8), rand(8))
        return {name for name in manager.report.formed if "reduce" in name}

    watched = PassManager()
    watched.add(lambda graph: None)
    assert not formed(PassManager()) and not formed(watched)
    asked = PassManager(allreduce_rms_threshold=1)
    assert formed(asked) == {"matmul_all_reduce_add_rms_norm"}


def test_a_kernel_that_the_user_gave_our_operator_is_kept():
    module = trace(chain, *xrw())
    for node in module.graph.find_nodes(op="placeholder"):
        mode = node.meta["val"].fake_mode
        with mode:
            node.meta["val"] = torch.empty(node.meta["val"].shape, device="cuda")
    with V.set_fake_mode(mode):
        assert inductor.further_options(module.graph, {}, False) == {"dialect": "inductor"}
        with torch.library._scoped_library("tensorweld", "FRAGMENT") as library:
            library.impl("swiglu", torch.mul, "CUDA")
            assert "dialect" not in inductor.further_options(module.graph, {}, False)


ROUNDING = ("add_layer_norm2", "rope", "swiglu", "qkv_rmsnorm_rope")


def row_wise_calls():
    x, y, w = xrw(4, 64)
    scale, offset = rand(1).abs() + 0.01, torch.ones(1, dtype=torch.int8)
    return [
        *{case[0]: case for case in cases(BF16) if case[0] in ROUNDING}.values(),
        ("add_rms_norm_bias", (x, y, w, w, 1e-5), {}),
        ("muls_add", (x, x, 0.3), {}),
        ("add_rms_norm_quant2", (x, y, w, scale, offset, 1e-6), {}),
        ("rms_norm_dynamic_quant_asymmetric", (x, w, 1e-6, [-1]), {"return_norm": True}),
        ("swiglu_dynamic_quant_mxfp4", (x, y), {}),
    ]


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.skipif(
    torch.__version__ < "2.13", reason="in 2.10, its C++ drops roundings regardless"
)
def test_decomposed_operators_round_where_the_kernels_do():
    """Inductor drops the roundings within a kernel unless it is told to keep them."""
    names, args, kwargs = zip(*row_wise_calls(), strict=True)

    def function(args):
        return [getattr(ours, n)(*a, **k) for n, a, k in zip(names, args, kwargs, strict=True)]

    compiled = torch.compile(function, options={"emulate_precision_casts": True})
    got, (code,) = run_and_get_code(observe, compiled, (args,))
    want = observe(function, (args,))
    assert not called(re.sub(r"# .*", "", code))
    assert_matches(got, want)
    for a, b in zip(got, want, strict=True):
        if torch.is_tensor(a) and a.dtype != torch.float32:
            assert a.stride() == b.stride() or not a.numel()
            assert (a != b).sum() <= a.numel() / 100


def test_products_decompose_where_we_have_no_kernel(monkeypatch):
    def function(x, q, k, scale):
        packed, exponents = ours.dynamic_quantize_mxfp4(x)
        return (
            ours.linear(x, x), ours.attention(q, k, k, causal=True, softcap=0.5),
            ours.static_quant_linear(x, x.T.to(torch.int8), scale),
            ours.mxfp4_linear(x, packed, None, exponents),
        )  # fmt: skip

    inputs = rand(4, 64), rand(1, 4, 5, 8), rand(1, 2, 5, 8), rand(4).float()
    assert len(called(code_of(function, *inputs))) == 4
    monkeypatch.setattr(inductor, "_devices", lambda nodes: {torch.device("cuda")})
    assert not called(code_of(function, *inputs))
