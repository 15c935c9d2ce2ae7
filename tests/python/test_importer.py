"""ATen's operators, run natively: no fallback, and where nothing is summed, eager mode's bits."""

import pytest
import torch
from checks import BF16, F32, FLOATS, check, rand
from torch.nn import functional

ODD = 1.2345678  # no narrow float holds it, so rounding it in the wrong place shows


def arithmetic(x, y):
    wide = torch.tensor(ODD)
    return (
        x + y, x - y, x * y, x / y, -x, x.abs(), x.floor(), x.square(), x**3, x.reciprocal(),
        x + ODD, ODD - x, x * ODD, x / ODD, ODD / x, x + 2,
        x * wide, wide * x, x / wide, wide / x, x + wide, x * wide[None], x + y.float(),
        torch.add(x, y, alpha=2), torch.sub(x, y, alpha=0.5), torch.rsub(x, y, alpha=2),
        x.relu(), x.clamp(-ODD, 0.3), x.clamp(min=y), x.clamp_max(0.1), torch.minimum(x, y),
        x == y, x != 0, x < ODD, x <= y, x > y.float(), x >= 1, x > wide,
        torch.where(x > 0, x, y), torch.where(x > 0, ODD, y), x.masked_fill(y < 0, -torch.inf),
        x.ceil(), x.trunc(), x.round(), x.sign(), x.isnan(), x.isinf(), x.isfinite(),
        x.nan_to_num(), x.to(torch.float16), x.double().float(), x.bool(), (10 * y).to(torch.int32),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", FLOATS)
def test_float_arithmetic(dtype, kernel_set):
    x, y = 3 * rand(7, 64, dtype=dtype), rand(64, dtype=dtype)
    x[0, :6] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan, ODD])
    assert not check(arithmetic, x, y, exact=True).fallbacks


def transcendental(x):
    positive = x.abs() + 0.1
    return (
        x.exp(), x.sin(), x.cos(), x.tanh(), x.erf(), x.sigmoid(), functional.silu(x),
        functional.gelu(x), functional.gelu(x, approximate="tanh"), 2**x,
        positive.log(), positive.sqrt(), positive.rsqrt(), positive**1.7, positive**-0.5,
        x.expm1(), x.exp2(), positive.log1p(), positive.log2(), positive.log10(), (x / 9).erfinv(),
        functional.mish(x), functional.logsigmoid(x), torch.addcdiv(x, x, positive, value=0.5),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", FLOATS)
def test_transcendental_functions(dtype, kernel_set):
    assert not check(transcendental, 2 * rand(5, 77, dtype=dtype)).fallbacks


def test_logarithms_are_exact_on_powers_of_their_base():
    twos, tens = 2.0 ** torch.arange(-126, 128.0), torch.tensor([10.0**i for i in range(11)])
    assert not check(lambda x, y: (x.log2(), y.log10()), twos, tens, exact=True).fallbacks


def integers(a, b):
    some, more = a > 0, b > 0
    return (
        a + b, a - 3, a * b, -a, a / 2, a * 0.5, a & b, a | 5, a ^ b, ~a, a < 2.5, a == b.long(),
        torch.add(a, b, alpha=3), torch.maximum(a, b), a.clamp(0, 9), a.to(torch.uint8) < b,
        some & more, some | more, ~some, some + more, some * more, some * a, torch.logical_not(a),
        torch.logical_and(a, b), a.sum(), a.sum(0), some.sum(1), a.cumsum(1), a.amax(0), a.max(),
        some.any(), some.all(1), more.any(0, keepdim=True), a.to(torch.bfloat16),
        a // 7, a % 5, torch.div(a, 3, rounding_mode="floor"), a.amin(1), a.argmin(0),
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_integers_and_booleans(dtype):
    a, b = (torch.randint(-128, 128, shape, dtype=dtype) for shape in ((6, 19), (19,)))
    assert not check(integers, a, b, exact=True).fallbacks


def movement(x, index):
    rows = x.shape[0]
    written, filled = x.clone(), x.clone()
    written[1:3, -2:] = 7
    written[0] = x[1]
    written[:, ::2, 1] += 1
    filled[:, index] = x[:, :3] * 2
    results = (
        x.permute(2, 0, 1).reshape(-1, 5), x[1:, -3:, ::4], x[-1], x[:, 99:],
        x.unsqueeze(1).squeeze(),
        x[:1].expand(3, -1, -1), *x.split([2, 3], 1), *x[:2].unbind(0), x.narrow(2, -4, 3),
        torch.cat((x, x.float()), 1), torch.cat((torch.tensor([]), x)), torch.stack((x, -x), 2),
        x.repeat(2, 1, 1, 3), x.repeat_interleave(2, -1),
        functional.pad(x, (1, 2, -1, 3), value=ODD),
        x.tril(1), x.triu(-2), x[:, index], x[index.abs() - 1],
        x[:, index[:, None], index], x.index_select(2, index.abs()),
        functional.embedding(index.abs(), x[0]), x.index_copy(1, index.abs(), x[:, 2:]),
        torch.arange(rows), torch.arange(2, 11, 3.0), torch.full((rows, 2), ODD), x.new_ones(3),
        torch.zeros_like(x), torch.tensor([1, 2]), written, filled,
    )  # fmt: skip
    return [result.clone() for result in results]


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_movement(dynamic):
    report = check(movement, rand(4, 5, 6), torch.tensor([3, -1, 0]), exact=True, dynamic=dynamic)
    assert not report.fallbacks


def reductions(x, y):
    return (
        x.sum(), x.sum(1), x.sum((0, 2), keepdim=True), x.mean(), x.mean(0), x.mean((1, 2)),
        x.sum(-1, dtype=F32), x.amax(1), x.cumsum(1), x.softmax(-1), x.softmax(0, dtype=F32),
        x @ y, x[0] @ y, x.transpose(1, 2) @ x,
    )  # fmt: skip


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_reductions_and_products(dtype, kernel_set):
    inputs = rand(3, 5, 37, dtype=dtype), rand(3, 37, 9, dtype=dtype)
    assert not check(reductions, *inputs).fallbacks


@pytest.mark.parametrize("shape", [(0, 4), (4, 0), (1, 1)])
def test_empty_and_single(shape):
    def function(x):
        return x.sum(0), x.sum(1), x @ x.T, x.T @ x, torch.cat((x, x)), x.softmax(-1), x.T + 1

    assert not check(function, rand(*shape, dtype=F32)).fallbacks


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_power_of_one_half_treats_minus_infinity_as_eager_does(dtype):
    check(lambda x: x**0.5, torch.tensor([-torch.inf, -1, 4], dtype=dtype), exact=True)


def test_doubles_are_not_taken_for_whole_numbers():
    x = torch.tensor([-1.5, 0.25, 2.0], dtype=torch.float64)
    above, towards_zero = torch.compile(lambda x: (x.ceil(), x.trunc()), backend="tensorweld")(x)
    assert (above.tolist(), towards_zero.tolist()) == ([-1, 1, 2], [-1, 0, 2])


def test_statistics_of_an_empty_axis():
    with pytest.warns(UserWarning, match="degrees of freedom"):
        check(lambda x: (x.var(1), x.logsumexp(1), x.log_softmax(1)), rand(3, 0, dtype=F32))


def test_a_size_that_the_trace_calls_by_two_names():
    def function(x, table):
        return x + table[max(0, 20 - x.shape[1]) :]

    assert not check(function, rand(3, 7), rand(20), exact=True, dynamic=True).fallbacks


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.double() * 2,
        lambda x: torch.div(x, 0.3, rounding_mode="floor"),
        lambda x: x.view(torch.int32) + 1,
        lambda x: x[x[:, 0].argsort()[:2], :, None] + x.to(torch.int8).lt(300)[:2, :, None],
        lambda x: torch.addmm(x, x, x, beta=0.5),
        lambda x: torch.view_as_real(torch.view_as_complex(x.T.reshape(8, 2).clone()) * 1j),
    ],
)
def test_what_has_no_exact_translation_goes_to_pytorch(function):
    assert check(function, rand(4, 4, dtype=F32), exact=True).fallbacks
