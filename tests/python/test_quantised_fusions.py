"""Norms and SwiGLU fused with each quantiser: the bits of the unfused sequence."""

import itertools

import defined as quantised
import pytest
import torch
from checks import BF16, F32, FLOATS, assert_matches, observe, rand, rms, run

ops = torch.ops.tensorweld
FP8 = torch.float8_e4m3fn
WIDTH = 160  # its last group of 64 is short


def as_bytes(values):
    return [each.view(torch.uint8) if each.dtype == FP8 else each for each in values]


def listed(results):
    return [results] if torch.is_tensor(results) else list(results)


def static_arguments():
    columns = torch.rand(WIDTH) / 20 + 0.01, torch.randint(-9, 9, (WIDTH,), dtype=torch.int32)
    return [(torch.tensor(0.03), None), columns, (torch.tensor([0.01]), None, FP8)]


# The end of the fused operator's name; the quantiser; and its arguments after x.
QUANTISERS = {
    "quant{}": (ops.quantize, static_arguments),
    "dynamic_quant{}_symmetric": (
        ops.dynamic_quantize_symmetric,
        lambda: [([],), ([-1],), ([-1], BF16, FP8)],
    ),
    "dynamic_quant{}_asymmetric": (ops.dynamic_quantize_asymmetric, lambda: [([],), ([-1],)]),
    "dynamic_quant{}_mxfp4": (ops.dynamic_quantize_mxfp4, lambda: [(32,), (64,)]),
}
NORMS = [("rms_norm", ""), ("add_rms_norm", ""), ("add_rms_norm", "2")]


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("ending", QUANTISERS)
def test_each_form_has_the_bits_of_its_sequence(ending, dtype, kernel_set):
    quantiser, arguments = QUANTISERS[ending]
    cases = list(itertools.product(NORMS, (1e-5, 1e-6, 1e-2), arguments()))
    inputs = [[rand(2, 3, WIDTH, dtype=dtype) / 9 for _ in cases] for _ in range(2)]
    weight = rand(WIDTH, dtype=dtype)

    def sequences(xs, residuals, weight):
        results = []
        for x, residual, ((stem, two), eps, how) in zip(xs, residuals, cases, strict=True):
            total = x if stem == "rms_norm" else x + residual
            results += listed(quantiser(ops.rms_norm(total, weight, eps), *how)) + [total] * len(
                two
            )
        return results

    got, report = run(sequences, *inputs, weight)
    assert_matches(as_bytes(got), as_bytes(observe(sequences, (*inputs, weight))), exact=True)
    names = [f"{stem}_{ending.format(two)}" for stem, two in NORMS]
    each = len(cases) // 3
    assert [report.formed[name] for name in names] == [3 * each, each, each], report
    assert not report.fallbacks and not report.misses, report


def per_token(x):
    return ops.dynamic_quantize_symmetric(x, [x.dim() - 1])


def float_result_too(x, r, w):
    normed = rms(x + r, w)
    return *per_token(normed), normed * 3


SHAPES = {
    "primitives": (lambda x, r, w: per_token(rms(x, w)), "rms_norm"),
    "bias": (lambda x, r, w: per_token(rms(x + r, w) + w.flip(0)), "add_rms_norm"),
    "view": (lambda x, r, w: per_token(rms(x + r, w).view(-1, WIDTH)), "add_rms_norm"),
    "transpose": (lambda x, r, w: per_token(rms(x, w).transpose(0, 1)), "rms_norm"),
    "last_token": (lambda x, r, w: per_token(rms(x + r, w)[:, -1:]), "add_rms_norm"),
    "any_view": (
        lambda x, r, w: ops.dynamic_quantize_symmetric(rms(x, w).view(5, -1), []),
        "rms_norm",
    ),
    "equal_ones": (lambda x, r, w: [per_token(rms(x, w))[i] for i in (0, 1)], "rms_norm"),
    "float_result_too": (float_result_too, "add_rms_norm"),
    "called": (lambda x, r, w: per_token(ops.add_rms_norm(x, r, w, 1e-6)), "add_rms_norm"),
    "called_with_bias": (
        lambda x, r, w: per_token(ops.add_rms_norm_bias(x, r, w, w, 1e-6)[0]),
        "add_rms_norm",
    ),
    "swiglu": (lambda x, r, w: per_token(torch.nn.functional.silu(x) * r), "swiglu"),
}


@pytest.mark.parametrize("name", SHAPES)
def test_what_may_stand_between(name):
    function, stem = SHAPES[name]
    inputs = rand(2, 3, WIDTH), rand(2, 3, WIDTH), rand(WIDTH)
    got, report = run(function, *inputs)
    assert report.formed[f"{stem}_dynamic_quant_symmetric"] == 1 and not report.misses, report
    unfused, report = run(function, *inputs, options={"fuse_norm_quant": False})
    assert not any("quant" in formed for formed in report.formed)
    assert_matches(got, unfused, exact=True)


def test_a_view_that_changes_the_rows_is_not_crossed():
    def function(x, w):
        return per_token(ops.rms_norm(x, w, 1e-6).view(3, 2, -1))

    inputs = rand(3, WIDTH), rand(WIDTH)
    got, report = run(function, *inputs)
    assert_matches(got, observe(function, inputs), exact=True)
    assert not report.formed


@pytest.mark.parametrize("ending", QUANTISERS)
@pytest.mark.parametrize(("stem", "two"), [*NORMS, ("swiglu", "")])
def test_each_form_can_be_called(stem, two, ending):
    quantiser, arguments = QUANTISERS[ending]
    how = arguments()[0]
    x, other, w, b = rand(3, WIDTH), rand(3, WIDTH), rand(WIDTH), rand(WIDTH)
    fused = getattr(ops, f"{stem}_{ending.format(two)}")
    if stem == "swiglu":
        calls = [((x, other, *how), {}, listed(quantiser(ops.swiglu(x, other), *how)))]
    else:
        operands, total = ((x, w), x) if stem == "rms_norm" else ((x, other, w), x + other)
        settings = (*how, 1e-5) if quantiser is ops.quantize else (1e-5, *how)
        normed = ops.rms_norm(total, w, 1e-5, cast_first=False) + b
        want = listed(quantiser(normed, *how)) + [total] * len(two)
        keywords = {"bias": b, "cast_first": False}
        calls = [
            ((*operands, *settings), keywords, want),
            ((*operands, *settings), keywords | {"return_norm": True}, [*want, normed]),
        ]
    for args, kwargs, want in calls:
        assert_matches(listed(fused(*args, **kwargs)), want, exact=True)
        traced, report = run(lambda *args: listed(fused(*args, **kwargs)), *args)  # noqa: B023
        assert_matches(traced[: len(want)], want, exact=True)
        assert not report.fallbacks


def test_the_definitions_for_other_devices_agree():
    x = rand(5, WIDTH, dtype=F32) * torch.tensor([[0], [1], [1e-3], [300], [1]])
    x[4, 7] = torch.nan
    for quantiser, arguments in QUANTISERS.values():
        definition = getattr(quantised, quantiser.__name__)
        for how in arguments():
            got, want = ([t.float() for t in listed(f(x, *how))] for f in (quantiser, definition))
            torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)

    q, scale = ops.dynamic_quantize_symmetric(x[:4], [-1], group_size=32)
    integers = torch.randint(-128, 128, (WIDTH, 24), dtype=torch.int8)
    scales, offsets = torch.rand(2, 24) / 99, torch.randint(-3, 3, (24,))
    mx = ops.dynamic_quantize_mxfp4(x[:4]), ops.dynamic_quantize_mxfp4(integers.T / 99)
    codes = integers.view(torch.uint8)
    linears = {
        "static_quant_linear": (q, integers, scales, offsets, scale, None, rand(24), F32),
        "static_quant_linear_int4": (x[:4], integers[::2].view(torch.uint8), scales[0]),
        "fp8_linear": (q.to(FP8), integers.to(FP8), scale[:, :1], scales[0, 0], None, F32),
        "mxfp4_linear": (mx[0][0], mx[1][0], mx[0][1], mx[1][1], None, F32),
        "int5_linear": (q, codes[: WIDTH * 5 // 8], scales, offsets, scale, None, None, F32),
        "int6_linear": (x[:4], codes[: WIDTH * 6 // 8], scales),
        "normal4_linear": (q, codes[::2], scale, scales, None, F32),
        "iq4_nl_linear": (q, codes[::2], scale, scales, rand(24), F32),
        "fp4_linear": (x[:4], codes[::2], None, scales),
    }
    for name, args in linears.items():
        got, want = getattr(ops, name)(*args), getattr(quantised, name)(*args)
        assert ((got - want).abs() <= 1e-5 * want.abs().amax(1, keepdim=True)).all(), name


def test_widths_and_groups_that_are_symbolic_still_fuse():
    def function(x, w, group):
        q, scale = ops.dynamic_quantize_mxfp4(ops.rms_norm(x, w, 1e-6), group)
        return ops.mxfp4_linear(q, q[:2], scale, scale[:2], group_size=group)

    for index, (width, group) in enumerate(itertools.product((64, 96, 128, 160, 192), (32, 64))):
        inputs = rand(3, width), rand(width), group
        got, report = run(function, *inputs, dynamic=True)
        assert_matches(got, observe(function, inputs), exact=True)
        assert index >= 8 or report.formed == {"rms_norm_dynamic_quant_mxfp4": 1}, report


def test_a_static_scale_may_have_unit_axes():
    x, scale = rand(3, 8), torch.rand(8) / 9 + 0.01
    assert torch.equal(ops.quantize(x, scale[None]), ops.quantize(x, scale))


def test_a_scale_of_the_wrong_shape_is_named_under_compile():
    w = torch.ones(8, 4, dtype=torch.int8)
    with pytest.raises(ValueError, match=r"w_scale is f32\[7\]"):
        run(ops.static_quant_linear, rand(3, 8), w, torch.ones(7))
