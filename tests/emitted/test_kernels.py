"""The generated kernels, against the reference kernels on the CPU."""

import math
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tensorweld
import torch
from cases import cases, is_exact, results_of, values
from tensorweld._fx.operators import OPERATORS
from tensorweld._ops import triton as ours

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
# The interpreter does not round to bf16 or fp8 as hardware does. A kernel is the same text for
# each dtype, so f16 shows where it rounds.
DTYPES = [torch.float16, torch.float32] + [torch.bfloat16] * HAS_GPU
INDICES = pytest.mark.parametrize("index", range(len(cases(torch.float16))))
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")


@pytest.fixture(autouse=True)
def reference_kernels(monkeypatch):
    monkeypatch.setenv("TENSORWELD_ISA", "reference")


def moved(arguments):
    """With their strides."""
    return [
        torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device=DEVICE).copy_(each)
        if torch.is_tensor(each) and HAS_GPU
        else each
        for each in arguments
    ]


def as_list(results):
    return [results] if torch.is_tensor(results) else list(results)


def assert_same(got, want, exact=True):
    for made, wanted in zip(as_list(got), as_list(want), strict=True):
        assert (made.dtype, made.shape) == (wanted.dtype, wanted.shape)
        assert made.is_contiguous()
        is_fp8 = made.dtype.is_floating_point and made.element_size() == 1
        step = torch.finfo(made.dtype).eps if made.dtype.is_floating_point else 0
        made, wanted = made.cpu().double(), wanted.double()
        if is_fp8 and not HAS_GPU:
            torch.testing.assert_close(made, wanted, rtol=4 * step, atol=0.02, equal_nan=True)
        elif exact:
            torch.testing.assert_close(made, wanted, rtol=0, atol=0, equal_nan=True)
        else:  # the last bits of fp32 differ, and move a few narrower values by a step
            noise = wanted.nan_to_num(0, 0, 0).abs().max() / 2**19
            far = ~torch.isclose(made, wanted, rtol=0, atol=noise, equal_nan=True)
            assert far.sum() <= 2 + far.numel() // 200
            torch.testing.assert_close(
                made[far], wanted[far], rtol=2 * step, atol=0 if step else 16
            )


def compare(name, args, kwargs):
    row = OPERATORS[name]
    keywords = dict(zip(kwargs, moved(kwargs.values()), strict=True))
    got = ours.run_in_triton(row, row.bind(moved(args), keywords), results_of(name))
    assert_same(got, getattr(torch.ops.tensorweld, name)(*args, **kwargs), is_exact(name))


def test_the_cases_have_each_rowwise_operator():
    across_tokens = {"attention", "latent_attention"}
    across_tokens |= {"causal_conv", "selective_scan", "gated_delta_rule"}
    rowwise = {
        name
        for name, row in OPERATORS.items()
        if row.is_fused and not (row.weight or row.is_collective or name in across_tokens)
    }
    assert {name for name, _, _ in cases(torch.float16)} == rowwise


@INDICES
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_each_kernel_gives_the_references_bits(index, dtype):
    compare(*cases(dtype)[index])


@INDICES
def test_wide_rows_with_strides(index):
    name, (x, *others), kwargs = cases(torch.float16, (3, 2), 4096 + 320)[index]
    spread = torch.zeros(2 * x.shape[-1], 2, 3, dtype=x.dtype)[::2].permute(2, 1, 0)
    compare(name, (spread.copy_(x), *others), kwargs)


@INDICES
def test_nan_and_infinity_stay_in_their_rows(index):
    name, (x, *others), kwargs = cases(torch.float16)[index]
    x = x.clone()
    x[0, 0, 5], x[0, 1, 7], x[1, 0] = math.nan, -math.inf, 0
    if torch.float8_e5m2 in others or torch.float8_e4m3fn in others:
        x = x if HAS_GPU else x.nan_to_num(0, 4, -4)  # the interpreter's fp8 has no NaN
    compare(name, (x, *others), kwargs)


@pytest.mark.parametrize("leading", [(), (0,), (70,), (2, 1, 3, 2, 2)])
@pytest.mark.parametrize("width", [1, 7, 130])
def test_any_shape(leading, width):
    x, y = (values(*leading, width, dtype=torch.float16) for _ in range(2))
    compare("add_rms_norm_dynamic_quant2_symmetric", (x, y, x.new_ones(width), 1e-6, [-1]), {})


def around_every_half():
    """Each f16 value, among which are all the ties, and its two neighbours in f32."""
    halves = torch.arange(2**16).to(torch.int16).view(torch.float16).float()
    return torch.stack([halves, *(halves.nextafter(halves * by) for by in (0, 2))])


def test_quantisers_round_ties_and_their_neighbours_as_the_reference_does():
    x = around_every_half()
    for scale in (1.0, 0.3):
        compare("quantize", (x, torch.tensor(scale), None), {})
    blocks = x.reshape(3, -1, 16)
    compare("dynamic_quantize_mxfp4", (x, 32), {})
    beside_six = torch.cat([blocks.clamp(-7, 7), torch.full_like(blocks, 6)], -1)
    for power in (1, 2.0**-129, 2.0**125):
        compare("dynamic_quantize_mxfp4", (beside_six.flatten(1) * power, 32), {})


def test_a_row_wider_than_any_tile():
    x, y = (values(2, 16384 + 70, dtype=torch.float16) for _ in range(2))
    compare("add_rms_norm_dynamic_quant2_symmetric", (x, y, None, 1e-6, [-1]), {})


@pytest.mark.parametrize("strides", [(2**30, 1), (1, 2**30)], ids=["rows", "columns"])
def test_elements_beyond_two_to_the_31(strides):
    memory = torch.empty(2**31 + 8, dtype=torch.float16, device=DEVICE)  # most is never touched
    x = memory.as_strided((3, 3), strides).copy_(values(3, 3, dtype=torch.float16))
    got = ours.run_in_triton(OPERATORS["rms_norm"], {"x": x, "weight": None, "eps": 1e-6}, 1)
    assert_same(got, torch.ops.tensorweld.rms_norm(x.cpu().contiguous(), None, 1e-6))


@pytest.mark.parametrize("part", range(2))
def test_each_kernel_compiles_for_sm90(part, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("for_sm90.py")
    subprocess.run([sys.executable, script, str(part), "2"], env=environment, check=True)


# Custom operators


def load(tmp_path, text, call):
    (rules := tmp_path / "mine.rules").write_text(text)
    (file := tmp_path / "kernel.py").write_text(tensorweld.emit(call, rules=rules))
    runpy.run_path(str(file))
    library, name = call.split(".")
    return getattr(getattr(torch.ops, library), name), tensorweld.definition(call, rules=rules)


UNARY = "neg abs floor round sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan tanh erf sigmoid"


@pytest.mark.parametrize("function", [*UNARY.split(), "pow"])
def test_each_function_on_every_half_precision_number(function, tmp_path):
    call = "pow(x, 1.7)" if function == "pow" else f"{function}(x)"
    text = f"define out = each.of_{function}(x) {{ out = {call} }}"
    operator, definition = load(tmp_path, text, f"each.of_{function}")
    x = torch.arange(2**16).to(torch.int16).view(torch.float16).float().reshape(16, -1)
    x = x.clamp(-100, 100) if function in ("sin", "cos", "tan") else x
    got, want = operator(x.to(DEVICE)).cpu(), definition(x)
    if function in ("neg", "abs", "floor", "round"):
        assert torch.equal(got.nan_to_num().view(torch.int32), want.nan_to_num().view(torch.int32))
    torch.testing.assert_close(got, want, rtol=1e-5, atol=1e-37, equal_nan=True)


GATED = """
define out, top = mine.gated(x, gate, heads: int, bias: tensor? = none, soft: bool = true) {
  by_head = reshape(x, leading(x) + [heads, dim(x, -1) // heads])
  normed = rms_norm(by_head, none, 1e-6)
  flat = reshape(normed, shape(x))
  shares = softmax(gate, -1)
  gated = mul(flat, choose(soft, shares, gate))
  out = add?(gated, bias)
  top = amax(x, -1)
}
"""


@pytest.mark.parametrize("more", [{}, {"soft": False}, {"bias": torch.ones(24).half()}])
def test_a_custom_operator_with_heads_and_choices(more, tmp_path):
    name = f"gated_{'_'.join(more)}"
    operator, definition = load(tmp_path, GATED.replace("gated(", f"{name}("), f"mine.{name}")
    x, gate = values(5, 24, dtype=torch.float16), values(24, dtype=torch.float16)
    keywords = dict(zip(more, moved(more.values()), strict=True))
    assert_same(operator(*moved([x, gate]), 3, **keywords), definition(x, gate, 3, **more), False)
    torch.library.opcheck(operator, (*moved([x, gate]), 3), keywords, test_utils="test_faketensor")
    with pytest.raises(ValueError, match="needs"):
        operator(*moved([x, gate]), 5)


STEPS = """
define out = mine.steps(x) {
  half = dim(x, -1) // 2
  doubled = add(x, x)
  even = slice(doubled, -1, 0, half, step=2)
  odd = slice(x, -1, 1, half, step=2)
  products = mul(even, odd)
  out = %s
}
"""


@pytest.mark.parametrize(
    "name, result",
    [("once", "neg(products)"), ("twice", "slice(products, -1, 1, half // 2, step=2)")],
)
def test_every_second_column(name, result, tmp_path):
    text = STEPS.replace("steps(", f"{name}(") % result
    operator, definition = load(tmp_path, text, f"mine.{name}")
    for width in (4, 7, 2500):
        x = values(3, width, dtype=torch.float16)
        assert_same(operator(x.to(DEVICE)), definition(x))


def test_a_suggestions_own_test_passes(tmp_path):
    def model(x, gate, weight):
        normed = torch.nn.functional.rms_norm(x.unflatten(-1, (4, 8)), (8,), weight, 1e-6)
        return normed.flatten(-2) * torch.sigmoid(gate) * 0.5 + x

    arguments = [values(*shape, dtype=torch.bfloat16) for shape in [(6, 32), (6, 32), (8,)]]
    (found,) = tensorweld.suggest(model, "h100-80gb", args=tuple(arguments))
    found.write(tmp_path)
    subprocess.run([sys.executable, "-m", "pytest", "-q", tmp_path], cwd=tmp_path, check=True)


# torch.ops.tensorweld


def test_an_operator_uses_its_kernel_only_when_asked(monkeypatch):
    monkeypatch.setattr(ours, "WITHOUT_TRITON", ())
    row, x = OPERATORS["dynamic_quantize_symmetric"], values(3, 8, dtype=torch.float16).to(DEVICE)
    assert ours.try_triton(row, {"x": x, "dims": [1]}, 2) is None
    monkeypatch.setenv("TENSORWELD_TRITON", "1")
    want = torch.ops.tensorweld.dynamic_quantize_symmetric(x.cpu(), [1])
    assert_same(ours.try_triton(row, {"x": x, "dims": [1]}, 2), want)
    with pytest.warns(UserWarning, match="plain PyTorch.*does not work on each row alone"):
        assert ours.try_triton(row, {"x": x, "dims": []}, 2) is None


@needs_gpu
@INDICES
def test_under_a_cuda_graph(index, monkeypatch):
    monkeypatch.setenv("TENSORWELD_TRITON", "1")
    name, args, kwargs = cases(torch.bfloat16)[index]
    operator, (x, *others) = getattr(torch.ops.tensorweld, name), moved(args)
    keywords = dict(zip(kwargs, moved(kwargs.values()), strict=True))
    operator(x.zero_(), *others, **keywords)  # which compiles it
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = operator(x, *others, **keywords)
    x.copy_(args[0])
    graph.replay()
    assert_same(got, operator(*args, **kwargs), is_exact(name))


@pytest.mark.parametrize("chosen", ["0", "1"], ids=["inductor", "ours"])
def test_the_backend_rewrites_a_graph_on_an_accelerator(chosen, monkeypatch):
    """Without one, the CPU stands in its place, and the operators run their kernels for that."""

    def function(x, residual, weight):
        return torch.nn.functional.rms_norm(x + residual, (64,), weight, 1e-6).sin()

    monkeypatch.setattr(ours, "WITHOUT_TRITON", ())
    monkeypatch.setenv("TENSORWELD_TRITON", chosen)
    torch.compiler.reset()
    inputs = [values(*shape, dtype=torch.float32).to(DEVICE) for shape in [(5, 64), (5, 64), (64,)]]
    compiled = torch.compile(function, backend="tensorweld")
    torch.testing.assert_close(compiled(*inputs), function(*inputs))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compiled(*inputs)
    assert ("tensorweld::add_rms_norm" in {each.name for each in profile.events()}) == (
        chosen == "1"
    )
