"""Each spelling that must fuse, against eager PyTorch and against the unfused graph's bits."""

import pytest
import tensorweld
import torch
from checks import BF16, F16, F32, FLOATS, check, check_fusion, rand, rms, rotate_half
from torch.nn import Parameter, functional


def weight(*shape, dtype=BF16):
    return Parameter(rand(*shape, dtype=dtype) / shape[-1] ** 0.5, requires_grad=False)


# Norms

SQUARES = {"pow": lambda h: h.pow(2), "square": torch.square, "product": lambda h: h * h}
ROOTS = {
    "rsqrt": lambda h, v: h * torch.rsqrt(v),
    "power": lambda h, v: v.pow(-0.5) * h,
    "reciprocal": lambda h, v: h * (1 / v.sqrt()),
    "quotient": lambda h, v: h / torch.sqrt(v),
}


@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize("root", ROOTS)
def test_norm_cores(square, root):
    def norm(x, w):
        h = x.float()
        return ROOTS[root](h, 1e-5 + SQUARES[square](h).mean(2, keepdim=True)).to(x.dtype) * w

    assert check(norm, rand(2, 5, 96), rand(96)).formed == {"rms_norm": 1}


def core(h):
    return h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)


def mean_without_its_axis(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).mean(-1) + 1e-6).unsqueeze(-1)).to(x.dtype)


def statistic_of_flat_rows(x, w):
    h = x.float()
    scale = torch.rsqrt(h.view(-1, 96).pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * (h * scale.view(2, 5, 1)).to(x.dtype)


def sum_over_width(x, w):
    h = x.float()
    return w * (h * torch.rsqrt(h.pow(2).sum(-1, keepdim=True) / 96 + 1e-6)).to(x.dtype)


def promoted_product(x, w):
    return w * (x * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)).type_as(w)


NORMS = {
    "cast_first": rms,
    "cast_last": lambda x, w: (core(x.float()) * w.float()).to(x.dtype),
    "cast_last_by_promotion": lambda x, w: (w * core(x.float())).to(x.dtype),
    "one_plus_weight": lambda x, w: (core(x.float()) * (1 + w.float())).to(x.dtype),
    "no_weight": lambda x, w: core(x.float()).to(x.dtype),
    "functional": lambda x, w: functional.rms_norm(x, (96,), w, 1e-5),
    "functional_defaults": lambda x, w: functional.rms_norm(x, (96,)),
    "flattened": lambda x, w: rms(x.view(-1, 96), w).view(x.shape),
    "view_before_weight": lambda x, w: core(x.view(10, 96).float()).view(x.shape).to(x.dtype) * w,
    "weight_with_axes": lambda x, w: rms(x, w.view(1, 1, 96)),
    "by_head": lambda x, w: rms(x.view(2, 5, 3, 32), w[:32]),
    "transposed": lambda x, w: rms(x.transpose(0, 1), w),
    "mean_without_its_axis": mean_without_its_axis,
    "statistic_of_flat_rows": statistic_of_flat_rows,
    "sum_over_width": sum_over_width,
    "promoted_product": promoted_product,
}


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("name", NORMS)
def test_norm_spellings(name, dtype):
    x, w = rand(2, 5, 96, dtype=dtype), rand(96, dtype=dtype)
    check_fusion(NORMS[name], x, w, forms={"rms_norm": 1})


@pytest.mark.parametrize("name", sorted(NORMS.keys() - {"by_head"}))
def test_an_add_fuses_with_each_spelling(name):
    """It can only if the norm has absorbed every cast and view."""
    inputs = rand(2, 5, 96), rand(2, 5, 96), rand(96)
    report = check(lambda x, r, w: NORMS[name](x + r, w), *inputs)
    assert report.formed == {"rms_norm": 1, "add_rms_norm": 1}


def test_a_norm_that_rounds_at_each_step_is_left_and_explained():
    report = check(core, rand(5, 96))
    assert not report.formed
    (miss,) = report.misses
    assert miss.rule == "rms_norm.statistic" and "dtype(x) is bf16" in miss.reason
    assert miss.source.endswith(f"test_fusions.py:{core.__code__.co_firstlineno + 1}")


def test_a_norm_along_another_axis_is_not_taken_for_one():
    def by_column(x):
        return x * torch.rsqrt(x.pow(2).mean(0, keepdim=True) + 1e-6)

    assert not check(by_column, rand(8, 8, dtype=F32)).formed


def with_bias(x, r, w, b):
    return rms(x + r, w) + b


def with_bias_and_sum(x, r, w, b):
    total = r + x
    return b + rms(total, w), total


def with_statistic(x, r, w, b):
    total = x + r
    h = total.float()
    scale = torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + 1e-6)
    return w * (h * scale).to(x.dtype) + b, scale, total


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("function", [with_bias, with_bias_and_sum, with_statistic])
def test_add_rms_norm_bias(function, dtype):
    inputs = [rand(*shape, dtype=dtype) for shape in ((5, 40), (5, 40), (40,), (40,))]
    check_fusion(function, *inputs, forms={"add_rms_norm_bias": 1})


def test_the_sum_may_be_used_before_the_weight_exists():
    def function(x, r, w):
        total = x + r
        early = total * 3
        return rms(total, w.tanh()), early

    check_fusion(function, rand(5, 40), rand(5, 40), rand(40), forms={"add_rms_norm2": 1})


# RoPE


def rotate_by_step(x):
    return torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2)


def rotate_by_view(x):
    even, odd = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return torch.stack((-odd, even), -1).flatten(-2)


def rotate_by_slices(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1)


def turning(rotate):
    return lambda x, cos, sin: sin * rotate(x) + x * cos


def halves_apart(x, cos, sin):
    (a, b), cos, sin = x.chunk(2, -1), cos[..., ::2], sin[..., ::2]
    return torch.cat((a * cos - b * sin, b * cos + a * sin), -1)


def pairs_apart(x, cos, sin):
    a, b, cos, sin = x[..., ::2], x[..., 1::2], cos[..., ::2], sin[..., ::2]
    return torch.stack((a * cos - b * sin, b * cos + a * sin), -1).flatten(-2)


ROPES = {
    "chunks": turning(rotate_half),
    "slices": turning(rotate_by_slices),
    "pairs_by_step": turning(rotate_by_step),
    "pairs_by_view": turning(rotate_by_view),
    "halves_apart": halves_apart,
    "pairs_apart": pairs_apart,
}


@pytest.mark.parametrize("width", [48, 20])
@pytest.mark.parametrize("name", ROPES)
def test_rope(name, width):
    def function(x, cos, sin):
        heads = x.view(2, 7, 3, 48)
        return torch.cat((ROPES[name](heads[..., :width], cos, sin), heads[..., width:]), -1)

    inputs = rand(2, 7, 144), rand(7, 1, width), rand(7, 1, width)
    check_fusion(function, *inputs, forms={"rope": 1})
    check(function, *inputs, exact=True)


@pytest.mark.parametrize("name", ["chunks", "slices", "pairs_by_step"])
def test_rope_with_a_symbolic_head_size(name):
    for width in (32, 64):
        inputs = rand(2, 3, 7, width), rand(7, width), rand(7, width)
        assert check(ROPES[name], *inputs, exact=True, dynamic=True).formed == {"rope": 1}
        assert tensorweld.explain(ROPES[name], *inputs).formed == {"rope": 1}


# Gates and scaled sums

GATES = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("gate", GATES)
def test_swiglu(gate, dtype):
    def function(x):
        first, second = x.chunk(2, -1)
        return second * GATES[gate](first)

    check_fusion(function, 3 * rand(5, 74, dtype=dtype), forms={"swiglu": 1})


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("scale", [2.5, 0.1234567, 3])
def test_muls_add_has_eagers_bits(scale, dtype):
    inputs = rand(33, 67, dtype=dtype), rand(33, 67, dtype=dtype)
    assert check(lambda x, y: scale * x + y, *inputs, exact=True).formed == {"muls_add": 1}


# Products

LINEARS = {
    "linear": lambda x, w, b: functional.linear(x, w),
    "bias": lambda x, w, b: functional.linear(x, w, b),
    "matmul": lambda x, w, b: x @ w.T,
    "mm": lambda x, w, b: torch.mm(x.view(-1, 40), w.t()),
    "addmm": lambda x, w, b: torch.addmm(b, x.view(-1, 40), w.t()),
    "vector": lambda x, w, b: functional.linear(x[0, 0], w, b),
    "strided": lambda x, w, b: functional.linear(x[:, -1:], w),
    "transposed": lambda x, w, b: functional.linear(x.transpose(0, 1), w),
}


@pytest.mark.parametrize("name", LINEARS)
def test_linear(name):
    check_fusion(LINEARS[name], rand(2, 5, 40), weight(70, 40), weight(70), forms={"linear": 1})


def repeat_heads(x, groups):
    batch, heads, tokens, size = x.shape
    spread = x[:, :, None].expand(batch, heads, groups, tokens, size)
    return spread.reshape(batch, heads * groups, tokens, size)


sdpa = functional.scaled_dot_product_attention
ATTENTIONS = {
    "grouped": lambda q, k, v, m: sdpa(q, k, v, enable_gqa=True),
    "causal": lambda q, k, v, m: sdpa(q, k, v, is_causal=True, scale=0.3, enable_gqa=True),
    "repeated": lambda q, k, v, m: sdpa(q, repeat_heads(k, 3), repeat_heads(v, 3), m),
    "interleaved": lambda q, k, v, m: sdpa(q, k.repeat_interleave(3, 1), v.repeat_interleave(3, 1)),
    "tiled": lambda q, k, v, m: sdpa(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1), m),
    "added_mask": lambda q, k, v, m: sdpa(q[:, :2], k, v, m.to(q.dtype) * 2),
    "three_axes": lambda q, k, v, m: sdpa(q[0, :2], k[0], v[0], m[0]),
    "narrow_values": lambda q, k, v, m: sdpa(q[:, :2], k, v[..., :16], m),
}


@pytest.mark.parametrize("dtype", [BF16, F32])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention(name, dtype):
    mask = torch.rand(2, 1, 9, 70) < 0.5
    mask[0, 0, 3] = False
    tensors = [
        rand(2, heads, tokens, 32, dtype=dtype) for heads, tokens in ((6, 9), (2, 70), (2, 70))
    ]
    check_fusion(ATTENTIONS[name], *tensors, mask, forms={"attention": 1})


class Projections(torch.nn.Module):
    def __init__(self, kv_heads, transpose_first, biased, rotate, width, order):
        super().__init__()
        self.settings = transpose_first, biased, rotate, width, order
        heads = {"q": 4, "k": kv_heads, "v": kv_heads}
        self.linears = torch.nn.ModuleDict(
            {name: torch.nn.Linear(40, 16 * count, bias=biased) for name, count in heads.items()}
        )
        self.vectors = torch.nn.ParameterDict({n: torch.randn(2, 16) for n in "qk"})

    def forward(self, x, cos, sin):
        transpose_first, biased, rotate, width, order = self.settings
        out = {name: self.linears[name](x).unflatten(-1, (-1, 16)) for name in order}
        for name in "qk":
            h = out[name].transpose(1, 2) if transpose_first else out[name]
            h = rms(h, self.vectors[name][0])
            h = h + self.vectors[name][1] if biased else h
            h = h if transpose_first else h.transpose(1, 2)
            turned = turning(rotate)(h[..., :width], cos, sin)
            out[name] = torch.cat((turned, h[..., width:]), -1)
        return out["q"], out["k"], out["v"].transpose(1, 2)


@pytest.mark.parametrize(
    "settings",
    [
        (2, False, False, rotate_half, 16, "qkv"),
        (2, True, True, rotate_half, 16, "vkq"),
        (1, False, True, rotate_by_step, 8, "qkv"),
        (4, True, False, rotate_by_view, 16, "qvk"),
    ],
)
@pytest.mark.parametrize("tokens", [1, 7])
def test_qkv_rmsnorm_rope(settings, tokens):
    module = Projections(*settings).to(F16).requires_grad_(False)
    tables = [rand(tokens, settings[4], dtype=F16) for _ in range(2)]
    forms = {"merged_linear": 1, "qkv_rmsnorm_rope": 1}
    check_fusion(module, rand(2, tokens, 40, dtype=F16), *tables, forms=forms)


# Switches


def everything(x, r, w):
    return rms(x + r, w), x * 2.5 + r


@pytest.mark.parametrize(
    ("options", "formed"),
    [
        ({}, {"rms_norm", "add_rms_norm", "muls_add"}),
        ({"enable_rms_norm": False}, {"muls_add"}),
        ({"enable_add_rms_norm": False}, {"rms_norm", "muls_add"}),
        ({"fuse_muls_add": False, "enable_sp": False}, {"rms_norm", "add_rms_norm"}),
        ({"disable": ["muls_add", "add_norm"], "fuse_muls_add": True}, {"rms_norm"}),
        ({"disable": "add_rms_norm"}, {"rms_norm", "add_rms_norm2", "muls_add"}),
    ],
)
def test_switches(options, formed):
    report = tensorweld.explain(everything, rand(5, 8), rand(5, 8), rand(8), options=options)
    assert set(report.formed) == formed


def test_a_users_rule_applies_in_its_range_without_a_new_trace(tmp_path):
    rules = tmp_path / "my.rules"
    rules.write_text("""rule doubled tokens 4..8 { out = add(x, x) } => {
        zero = full(shape(x), 0, dtype(x))
        out = muls_add(x, zero, 2)
    }""")
    options = {"rules": rules, "compile_ranges": [(1, 2), (100, None)]}
    for tokens, formed in ((3, 0), (4, 1), (8, 1), (9, 0)):
        report = check(lambda x: x + x, rand(tokens, 16), options=options, dynamic=True)
        assert report.formed["muls_add"] == formed
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1
