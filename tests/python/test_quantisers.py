"""The quantisers and quantised linears, against references that share no code with them."""

import itertools
import math

import pytest
import tensorweld
import torch
from checks import BF16, F16, F32, FLOATS
from torch.nn import functional
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx
from torchao.quantization.quant_primitives import _choose_scale_float8, _quantize_affine_float8

pytestmark = pytest.mark.usefixtures("kernel_set")
each_float = pytest.mark.parametrize("dtype", FLOATS, ids=str)

ops = torch.ops.tensorweld
I8, U8, E4M3, E5M2 = torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2
LARGEST = {I8: 127, E4M3: 448, E5M2: 57344}
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
each_fp8 = pytest.mark.parametrize("narrow", [E4M3, E5M2], ids=str)


def static(x, scale, offset=None, out_dtype=I8):
    ratio = x.float() / scale.float()
    if out_dtype != I8:
        return ratio.clamp(-LARGEST[out_dtype], LARGEST[out_dtype]).to(out_dtype)
    shifted = ratio.round() + (0 if offset is None else offset.float())
    return shifted.clamp(-128, 127).nan_to_num(0).to(I8)


def extremes(x, dims):
    """Widened to hold zero."""
    values = functional.pad(x.float() if dims else x.float().flatten(), (0, 1))
    return values.amin(-1, keepdim=bool(dims)), values.amax(-1, keepdim=bool(dims))


def stored_scale(span, steps, dtype):
    scale = (span / torch.full_like(span, steps)).to(dtype)
    return torch.where(scale == 0, 1, scale)


def symmetric(x, dims, scale_dtype=F32, out_dtype=I8, group_size=None):
    if group_size:
        groups = x.unflatten(-1, (x.shape[-1] // group_size, group_size))
        q, scale = symmetric(groups, dims, scale_dtype, out_dtype)
        return q.flatten(-2), scale.squeeze(-1)
    low, high = extremes(x, dims)
    scale = stored_scale(torch.maximum(-low, high), LARGEST[out_dtype], scale_dtype)
    return static(x, scale, None, out_dtype), scale


def asymmetric(x, dims, scale_dtype=F32):
    low, high = extremes(x, dims)
    scale = stored_scale(high - low, 255, scale_dtype)
    offset = (-128 - low / scale.float()).round().nan_to_num(0).int()
    return static(x, scale, offset), scale, offset


def mxfp4(x, group_size=32):
    width = x.shape[-1]
    count = math.ceil(width / group_size)
    padded = functional.pad(x.double(), (0, count * group_size - width))
    groups = padded.unflatten(-1, (count, group_size))
    peak = groups.abs().amax(-1, keepdim=True)
    exponent = (peak.log2().floor() - 2).clamp(-127, 127)
    magnitude = (groups.abs() / 2**exponent).clamp(max=6)
    even_first = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])  # argmin takes the first of a tie
    nearest = even_first[(magnitude[..., None] - FP4[even_first]).abs().argmin(-1)]
    codes = torch.where(peak.isnan(), 0, nearest + 8 * groups.signbit()).flatten(-2)[..., :width]
    scale = (exponent + 127).nan_to_num(255).squeeze(-1)
    return (codes[..., 0::2] + 16 * codes[..., 1::2]).to(U8), scale.to(U8)


def assert_same_bits(got, want):
    """Any NaN stands for any other."""
    if torch.is_tensor(want):
        got, want = [got], [want]
    for ours, theirs in zip(got, want, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        ours, theirs = ours.double(), theirs.double()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        assert (ours.signbit() == theirs.signbit())[~theirs.isnan()].all(), "a zero's sign differs"


def rows(dtype, width=198):
    """Rows of many magnitudes, then the degenerate ones. The width leaves every vector a tail."""
    ordinary = torch.randn(6, width) * torch.logspace(-4, 3, 6)[:, None]
    constant = torch.tensor([0.0, -0.0, 3.0, -0.7, 1e-7, 1e-39])[:, None].expand(-1, width)
    one_sided = torch.rand(2, width).add(1) * torch.tensor([[1], [-1]])
    return torch.cat((ordinary, constant, one_sided)).to(dtype).unflatten(0, (2, 7))


def samples(dtype):
    """Plain, with a NaN, with gaps between the rows, and with no tokens."""
    x = rows(dtype)
    poisoned = x.clone()
    poisoned[0, 2, 5] = poisoned[0, 4, -1] = math.nan
    return [x, poisoned, x[0, ::2, 6:72], x[:, :0]]


def all_codes(narrow):
    return torch.arange(256).to(U8).view(narrow)


@each_float
def test_static(dtype):
    for x in samples(dtype):
        for count, scale_dtype in [(1, F32), (x.shape[-1], dtype)]:
            scale = (torch.rand(count) * 0.1 + 0.01).to(scale_dtype)
            offset = torch.randint(-128, 128, (count,), dtype=I8)
            for rest in [(None, I8), (offset, I8), (offset.int(), I8), (None, E4M3), (None, E5M2)]:
                assert_same_bits(ops.quantize(x, scale, *rest), static(x, scale, *rest))


@each_float
@pytest.mark.parametrize("narrow", LARGEST, ids=str)
def test_symmetric(dtype, narrow):
    for x, scale_dtype in itertools.product(samples(dtype), {F32, dtype}):
        for dims, grouping in [([], {}), ([-1], {}), ([-1], {"group_size": 33})]:
            got = ops.dynamic_quantize_symmetric(x, dims, scale_dtype, narrow, **grouping)
            assert_same_bits(got, symmetric(x, dims, scale_dtype, narrow, **grouping))


@each_float
def test_asymmetric(dtype):
    for x, dims, scale_dtype in itertools.product(samples(dtype), ([], [-1]), {F32, dtype}):
        got = ops.dynamic_quantize_asymmetric(x, dims, scale_dtype)
        assert_same_bits(got, asymmetric(x, dims, scale_dtype))


@each_float
@pytest.mark.parametrize("group_size", [2, 22, 32, 64])
def test_mxfp4(dtype, group_size):
    for x in samples(dtype):
        assert_same_bits(ops.dynamic_quantize_mxfp4(x, group_size), mxfp4(x, group_size))


@each_float
def test_a_nan_stays_in_its_row(dtype):
    clean = rows(dtype)[0]
    poisoned = clean.clone()
    poisoned[3, 40] = math.nan
    others = torch.arange(len(clean)) != 3
    for quantise in (ops.dynamic_quantize_symmetric, ops.dynamic_quantize_asymmetric):
        got, want = quantise(poisoned, [-1]), quantise(clean, [-1])
        assert got[1][3].isnan()
        assert_same_bits([each[others] for each in got], [each[others] for each in want])
    scale, want = ops.dynamic_quantize_mxfp4(poisoned)[1], ops.dynamic_quantize_mxfp4(clean)[1]
    want[3, 1] = 255
    assert_same_bits(scale, want)


@each_float
def test_int8_ties_go_to_even_before_the_offset_is_added(dtype):
    halves = [n + 0.5 for n in range(-127, 127)]
    x, even = torch.tensor([[*halves, 127]], dtype=dtype), [*map(round, halves), 127]
    assert ops.quantize(x, torch.ones(1))[0].tolist() == even
    shifted = ops.quantize(x, torch.ones(1), torch.tensor([-1]))
    assert shifted[0].tolist() == [value - 1 for value in even]
    assert ops.dynamic_quantize_symmetric(x, [-1])[0][0].tolist() == even
    x[0, 0] = -128
    assert ops.dynamic_quantize_asymmetric(x, [-1])[0][0].tolist() == [-128, *even[1:]]


def test_the_division_is_not_a_product_with_the_reciprocal():
    scale = torch.rand(254) + 0.5
    x = (torch.arange(-127, 127) + 0.5) * scale
    assert not torch.equal((x / scale).round(), (x * scale.reciprocal()).round())
    assert_same_bits(ops.quantize(x[None], scale), static(x[None], scale))


@each_float
def test_int8_saturates(dtype):
    x = torch.tensor([[math.inf, -math.inf, 6e4, -6e4, 128, -129, math.nan]], dtype=dtype)
    assert ops.quantize(x, torch.tensor(1e-6))[0].tolist() == [127, -128] * 3 + [0]


@each_float
@each_fp8
def test_every_fp8_code_and_every_tie_between_two(dtype, narrow):
    values = all_codes(narrow).float()
    finite = values[values.isfinite()].sort().values
    ties = (finite[1:] + finite[:-1]) / 2
    beside = [ties.to(dtype).nextafter(torch.tensor(end, dtype=dtype)) for end in (-6e4, 6e4)]
    x = torch.cat([values[~values.isinf()], ties, *beside]).to(dtype)[None]
    assert_same_bits(ops.quantize(x, torch.ones(1), None, narrow), x.to(narrow))
    beyond = torch.tensor([[math.inf, -math.inf, 65000, -65000]], dtype=dtype)
    saturated = ops.quantize(beyond, torch.ones(1), None, narrow)
    assert saturated.float()[0].tolist() == [LARGEST[narrow], -LARGEST[narrow]] * 2


@each_fp8
@pytest.mark.parametrize("dtype", [BF16, F16], ids=str)
def test_fp8_of_every_half_precision_number(dtype, narrow):
    x, one = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256), torch.ones(1)
    assert_same_bits(ops.quantize(x, one, None, narrow), static(x, one, None, narrow))


@each_float
@each_fp8
def test_fp8_against_torchao(dtype, narrow):
    x = rows(dtype)[0, :6]
    for dims, grouping, block in [
        ([], {}, list(x.shape)),
        ([-1], {}, [1, x.shape[1]]),
        ([-1], {"group_size": 66}, [1, 66]),
    ]:
        q, scale = ops.dynamic_quantize_symmetric(x, dims, F32, narrow, **grouping)
        theirs = _choose_scale_float8(x.float(), block, narrow)
        assert_same_bits(scale.flatten(), theirs.flatten())
        assert_same_bits(q, _quantize_affine_float8(x, theirs, narrow))


@each_float
@pytest.mark.parametrize("group_size", [32, 64])
def test_mxfp4_against_torchao(dtype, group_size):
    eighths = torch.arange(-63, 65).clamp(max=63) / 8  # every code, and every tie
    shuffled = eighths[torch.randperm(128)]
    x = torch.cat((rows(dtype, 128).flatten(0, 1), eighths[None], shuffled[None])).to(dtype)
    # torchao divides by 2^-126 where the scale is 2^-127, so subnormal rows are left out.
    x = x[(x.float().abs().amax(-1) > 1e-30) | (x == 0).all(-1)]
    scale, q = to_mx(x.float(), torch.float4_e2m1fn_x2, group_size)
    assert_same_bits(ops.dynamic_quantize_mxfp4(x, group_size), (q.view(U8), scale.view(U8)))


@each_float
def test_mxfp4_at_every_exponent(dtype):
    powers = (2.0 ** torch.arange(-149, 129, dtype=torch.float64)).to(dtype)
    just_below = powers.nextafter(torch.zeros_like(powers))
    x = torch.cat((powers, just_below))[:, None] * torch.tensor([1, -0.4, 0.7, -0.1], dtype=dtype)
    x = x[x.isfinite().all(-1)]
    assert_same_bits(ops.dynamic_quantize_mxfp4(x), mxfp4(x))


M, K, N = 5, 96, 37
WEIGHT_SHAPES = [(), (N,), (1, N), (K // 32, N), (K // 6, N)]
INPUT_SHAPES = [(), (M, 1), (M, K // 32), (M, K // 48)]


def integers(*shape, bits=8):
    return torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), shape, dtype=I8)


def scales(shape, dtype=F32):
    return (torch.rand(shape) * 0.02 + 0.005).to(dtype)


def dequantise(q, scale, offset=None, axis=-1):
    """`axis` is that of K."""

    def spread(parameter):
        if parameter.dim() < 2:
            return parameter.double()
        return parameter.double().repeat_interleave(q.shape[axis] // parameter.shape[axis], axis)

    return (q.double() - (0 if offset is None else spread(offset))) * spread(scale)


def dequantise_mxfp4(q, scale, group_size):
    codes = torch.stack((q & 15, q >> 4), -1).flatten(-2).long()
    factors = (2 ** (scale.double() - 127)).repeat_interleave(group_size, -1)
    return torch.cat((FP4, -FP4))[codes] * factors[..., : codes.shape[-1]]


def pack_int4(w):
    stored = (w + 8).to(U8)
    return stored[0::2] * 16 + stored[1::2]


def assert_is_product(got, x, w, bias, dtype):
    """Within one rounding to `dtype`, and a few to fp32 of the terms' total magnitude."""
    bias = torch.zeros(()) if bias is None else bias
    exact, magnitude = x @ w + bias.double(), x.abs() @ w.abs() + bias.double().abs()
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    rounding = torch.finfo(dtype).eps / 2 * exact.abs().clamp(min=torch.finfo(dtype).tiny)
    excess = (got.double() - exact).abs() - rounding - 4 * torch.finfo(F32).eps * magnitude
    assert (excess <= 0).all(), excess.max()


def int_linear(bits, x, w, *rest):
    if bits == 4:
        return ops.static_quant_linear_int4(x, pack_int4(w), *rest)
    return ops.static_quant_linear(x, w, *rest)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("w_shape", WEIGHT_SHAPES, ids=str)
def test_integer_linears(bits, w_shape):
    x, w, w_scale = integers(M, K), integers(K, N, bits=bits), scales(w_shape)
    for w_offset in (None, integers(*w_shape, bits=bits)):
        weight = dequantise(w, w_scale, w_offset, 0)
        for x_shape in INPUT_SHAPES:
            x_scale = scales(x_shape)
            for x_offset, bias in [(None, None), (integers(*x_shape).int(), torch.randn(N))]:
                got = int_linear(bits, x, w, w_scale, w_offset, x_scale, x_offset, bias, F32)
                assert_is_product(got, dequantise(x, x_scale, x_offset), weight, bias, F32)
        for dtype in FLOATS:
            floats, bias = torch.randn(M, K).to(dtype), torch.randn(N).to(dtype)
            got = int_linear(bits, floats, w, w_scale, w_offset, None, None, bias)
            assert_is_product(got, floats.double(), weight, bias, dtype)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("depth", [64, 4096, 2**18])  # the last overflows 32 bits
def test_integer_sums_are_exact(bits, depth):
    lowest, one = -(2 ** (bits - 1)), torch.ones(())
    x, w = torch.full((2, depth), -128, dtype=I8), torch.full((depth, 3), lowest, dtype=I8)
    got = int_linear(bits, x, w, one, None, one, None, None, F32)
    assert (got == -128 * lowest * depth).all()
    x_offset, w_offset = torch.tensor(127), torch.tensor(-1 - lowest)
    got = int_linear(bits, x, w, one, w_offset, one, x_offset, None, F32)
    assert (got == -255 * (2 * lowest + 1) * depth).all()

    # Large halves that cancel but for one term, which a sum in floats would lose.
    x[:, : depth // 2], x[:, depth // 2 :], w[:] = 127, -127, -1 - lowest
    x[:, 0] = 126
    assert (int_linear(bits, x, w, one, None, one, None, None, F32) == lowest + 1).all()


@each_fp8
@pytest.mark.parametrize("w_shape", WEIGHT_SHAPES, ids=str)
def test_fp8_linear(narrow, w_shape):
    w, w_scale, bias = (torch.randn(K, N) * 50).to(narrow), scales(w_shape), torch.randn(N)
    weight = dequantise(w, w_scale, axis=0)
    for x_shape, x_dtype in itertools.product(INPUT_SHAPES, (E4M3, E5M2)):
        x, x_scale = (torch.randn(M, K) * 50).to(x_dtype), scales(x_shape)
        got = ops.fp8_linear(x, w, x_scale, w_scale, bias, F32)
        assert_is_product(got, dequantise(x, x_scale), weight, bias, F32)
    for dtype in FLOATS:
        x = torch.randn(M, K).to(dtype)
        assert_is_product(ops.fp8_linear(x, w, None, w_scale), x.double(), weight, None, dtype)


@each_fp8
def test_fp8_linear_of_every_pair_of_codes(narrow):
    codes, one = all_codes(narrow), torch.ones(())
    want = codes.float()[:, None] * codes.float()
    for x, x_scale in [(codes[:, None], one), (codes.float()[:, None], None)]:
        got = ops.fp8_linear(x, codes[None], x_scale, one, None, F32)
        torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)


@each_float
@pytest.mark.parametrize("group_size", [6, 32, 64])
def test_mxfp4_linear(dtype, group_size):
    floats, bias = torch.randn(M, K).to(dtype), torch.randn(N).to(dtype)
    x, x_scale = mxfp4(floats, group_size)
    w, w_scale = mxfp4(torch.randn(N, K) * torch.logspace(-2, 1, K), group_size)
    weight = dequantise_mxfp4(w, w_scale, group_size).t()
    got = ops.mxfp4_linear(x, w, x_scale, w_scale, bias, dtype, group_size=group_size)
    assert_is_product(got, dequantise_mxfp4(x, x_scale, group_size), weight, bias, dtype)
    got = ops.mxfp4_linear(floats, w, None, w_scale, group_size=group_size)
    assert_is_product(got, floats.double(), weight, None, dtype)


def test_mxfp4_linear_reads_what_torchao_writes():
    element = torch.float4_e2m1fn_x2
    (x_scale, x), (w_scale, w) = (to_mx(torch.randn(count, K), element, 32) for count in (M, N))
    got = ops.mxfp4_linear(x.view(U8), w.view(U8), x_scale.view(U8), w_scale.view(U8), None, F32)
    inputs, weight = to_dtype(x, x_scale, element, 32, F32), to_dtype(w, w_scale, element, 32, F32)
    assert_is_product(got, inputs.double(), weight.double().t(), None, F32)


def each_linear(floats):
    """With transposed weights, bf16 scales and no `out_dtype`: a result, and its two factors."""
    w_scale = scales((N, K // 32), BF16).t()
    x, x_scale, x_offset = asymmetric(floats, [-1])
    for bits in (8, 4):
        w = integers(N, K, bits=bits).t()
        got = int_linear(bits, x, w, w_scale, None, x_scale, x_offset)
        yield got, dequantise(x, x_scale, x_offset), dequantise(w, w_scale, axis=0)
    (x, x_scale), w = symmetric(floats, [-1], F32, E4M3), torch.randn(N, K).to(E4M3).t()
    got = ops.fp8_linear(x, w, x_scale, w_scale)
    yield got, dequantise(x, x_scale), dequantise(w, w_scale, axis=0)
    (x, x_scale), (w, w_scale) = mxfp4(floats), mxfp4(torch.randn(N, K))
    got = ops.mxfp4_linear(x, w, x_scale, w_scale)
    yield got, dequantise_mxfp4(x, x_scale, 32), dequantise_mxfp4(w, w_scale, 32).t()


@pytest.mark.parametrize("tokens", [(0,), (1,), (2, 0), (2, 3), (70,)], ids=str)
def test_linears_for_any_number_of_tokens(tokens):
    for got, x, w in each_linear(torch.randn(*tokens, K)):
        assert_is_product(got, x, w, None, BF16)


def test_a_nan_reaches_only_its_row_of_a_linear():
    floats = torch.randn(M, K)
    floats[2, 40] = math.nan
    others = torch.arange(M) != 2
    for got, x, w in each_linear(floats):
        assert got[2].isnan().all()
        assert_is_product(got[others], x[others], w, None, BF16)


@pytest.mark.parametrize("options", [{"quantize": "w4a16"}, {"quantize": "w8a8", "group_size": 32}])
@pytest.mark.parametrize(("factor", "outlier", "word"), [(1, 1e8, "large"), (1e-8, 0, "small")])
def test_a_weight_beyond_f16_scales_is_refused(options, factor, outlier, word):
    layer = torch.nn.Linear(128, 32, bias=False).requires_grad_(False)
    layer.weight.mul_(factor)[-1, 5] = outlier
    with pytest.raises(ValueError, match=f"weight.*too {word} for the f16 scales"):
        tensorweld.compile(layer, **options)(torch.randn(4, 128))
