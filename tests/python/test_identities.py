"""What proofs take for granted, on every value of 16 bits.

Each identity must be proved, and PyTorch and the kernels must give both of its sides the same bits.
An identity of two operands pairs every value with itself, its negative, zeros, and seeded others.
"""

import pytest
import tensorweld
import torch
from tensorweld import _native
from tensorweld._fx.text import constant_text, graph_text
from tensorweld._ops.definitions import Definitions
from tensorweld._runtime.engine import Engine, Program

HALVES = [torch.bfloat16, torch.float16]
COMMUTING = ["add", "mul", "eq", "ne"]
FLOATS = {
    **{f"{op}_commutes": (f"out = {op}(x, y)", f"out = {op}(y, x)") for op in COMMUTING},
    "fma_commutes": ("out = fma(x, y, x)", "out = fma(y, x, x)"),
    "difference": ("out = sub(x, y)", "n = neg(y)  out = add(x, n)"),
    "two_signs": ("n = neg(x)  out = neg(n)", "out = x"),
    "sign_of_factor": ("n = neg(x)  out = mul(n, y)", "p = mul(x, y)  out = neg(p)"),
    "sign_of_number": ("out = mul(x, -0.3)", "p = mul(x, 0.3)  out = neg(p)"),
    "sign_of_dividend": ("n = neg(x)  out = div(n, y)", "q = div(x, y)  out = neg(q)"),
    "sign_of_divisor": ("n = neg(y)  out = div(x, n)", "q = div(x, y)  out = neg(q)"),
    "sign_of_size": ("n = neg(x)  out = abs(n)", "out = abs(x)"),
    "times_one": ("out = mul(x, 1)", "out = x"),
    "plus_minus_zero": ("out = add(x, -0.0)", "out = x"),
    "double": ("out = add(x, x)", "out = mul(x, 2)"),
    "over_eight": ("out = div(x, 8)", "out = mul(x, 0.125)"),
    "over_the_least_power": (f"out = div(x, {2.0**-126!r})", f"out = mul(x, {2.0**126!r})"),
    "over_the_greatest_power": (f"out = div(x, {2.0**125!r})", f"out = mul(x, {2.0**-125!r})"),
    "nearest_twice": (
        "w = cast(x, f32)  a = round(w)  out = round(a)",
        "v = cast(x, f32)  out = round(v)",
    ),
    "widening": ("w = cast(x, f32)  out = cast(w, DTYPE)", "out = x"),
    "rounded_sum": (
        "a = cast(x, f32)  b = cast(y, f32)  s = add(a, b)  out = cast(s, DTYPE)",
        "out = add(x, y)",
    ),
    "rounded_sign": (
        "a = cast(x, f32)  p = mul(a, 0.3)  n = neg(p)  out = cast(n, DTYPE)",
        "b = mul(x, 0.3)  out = neg(b)",
    ),
    "chosen_value": (
        "a = cast(x, f32)  b = cast(y, f32)  c = lt(x, y)  w = where(c, a, b)  "
        "out = cast(w, DTYPE)",
        "d = lt(x, y)  out = where(d, x, y)",
    ),
    "same_choice": ("c = lt(x, y)  out = where(c, x, x)", "out = x"),
    "square": ("out = pow(x, 2)", "out = mul(x, x)"),
}
BF16_ONLY = {
    "inverse_root": ("out = pow(x, -0.5)", "out = rsqrt(x)"),
    "cube": ("out = pow(x, 3)", "s = mul(x, x)  out = mul(s, x)"),
    "root": ("out = pow(x, 0.5)", "out = sqrt(x)"),
}
INTEGERS = {
    "plus_zero": ("out = add(x, 0)", "out = x"),
    "minus_zero": ("out = sub(x, 0)", "out = x"),
    "times_one": ("out = mul(x, 1)", "out = x"),
    **{
        f"{op}_commutes": (f"out = {op}(x, y)", f"out = {op}(y, x)")
        for op in [*COMMUTING, "minimum", "maximum", "bitwise_and", "bitwise_or", "bitwise_xor"]
    },
}
CASES = {
    f"{name}-{constant_text(dtype)}": (dtype, *sides)
    for dtypes, table in [(HALVES, FLOATS), (HALVES[:1], BF16_ONLY), ([torch.int16], INTEGERS)]
    for dtype in dtypes
    for name, sides in table.items()
}


def every_value(dtype):
    bits = torch.arange(2**16).to(torch.int16)
    shuffled = bits[torch.randperm(2**16, generator=torch.Generator().manual_seed(0))]
    others = [bits, bits ^ -(2**15), bits * 0, bits * 0 - 2**15, bits.roll(1), shuffled]
    return bits.repeat(len(others)).view(dtype), torch.cat(others).view(dtype)


def assert_same_bits(a, b):
    """All NaNs are one."""
    if a.is_floating_point():
        a, b = (torch.where(each.isnan(), 1, each.double().view(torch.int64)) for each in (a, b))
    assert torch.equal(a, b)


def in_kernels(statements, x, y):
    typed = f"{constant_text(x.dtype)}[{len(x)}]"
    lines = [f"input x: {typed}", f"input y: {typed}", statements, "return out"]
    text = graph_text(lines).replace("out = x", f"out = reshape(x, [{len(x)}])")
    engine = Engine({"disable": _native.pass_names()[1:]})
    return Program(engine, text, 0).run([x, y])[0]


def in_pytorch(statements, x, y):
    engine = _native.create_engine([(b"threads", b"1")])
    _native.add_rules(engine, f"define out = test.side(x, y) {{ {statements} }}", "side")
    return Definitions(_native.definitions(engine)).call("test.side", [x, y])


@pytest.mark.parametrize("case", CASES)
def test_an_identity_is_exact_and_proved(case):
    dtype, *sides = CASES[case]
    left, right = (each.replace("DTYPE", constant_text(dtype)) for each in sides)
    x, y = every_value(dtype)
    for run in (in_kernels, in_pytorch):
        assert_same_bits(run(left, x, y), run(right, x, y))
    manager = tensorweld.PassManager()
    guards = f"when dtype(x) == {constant_text(dtype)}" + " and same_type(x, y)" * (" y" in left)
    manager.add_rules(f"rule identity {{ {left}  {guards} }} => {{ {right} }}")
    assert manager.check(prove=True, trials=1).proved


@pytest.mark.parametrize("exponent", [0.5, -0.5])
def test_a_power_of_f16_is_no_root(exponent):
    x = torch.tensor([-0.0, -torch.inf, 4], dtype=torch.float16)
    assert_same_bits(in_kernels(f"out = pow(x, {exponent})", x, x), x.pow(exponent))


@pytest.mark.parametrize("dtype", [*HALVES, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["rsqrt", "sigmoid", "silu", "gelu", "gelu_tanh"])
def test_a_function_has_the_bits_of_its_definitions_steps(name, dtype, kernel_set):
    """Both run on the kernels, so they have the same exp, erf and tanh."""
    steps = {
        "rsqrt": "r = sqrt(w)  v = div(1, r)",
        "sigmoid": "n = neg(w)  e = exp(n)  d = add(e, 1)  v = div(1, d)",
        "silu": "n = neg(w)  e = exp(n)  d = add(e, 1)  v = div(w, d)",
        "gelu": "s = mul(w, 0.7071067811865476)  c = erf(s)",
        "gelu_tanh": "a = mul(w, w)  b = mul(a, w)  e = mul(b, 0.044715)  f = add(w, e)  "
        "s = mul(f, 0.7978845608028654)  c = tanh(s)",
    }[name] + "  h = mul(w, 0.5)  d = add(c, 1)  v = mul(h, d)" * name.startswith("gelu")
    written = f"w = cast(x, f32)  {steps}  out = cast(v, {constant_text(dtype)})"
    x = every_value(dtype if dtype in HALVES else HALVES[0])[0][: 2**16].to(dtype)
    assert_same_bits(in_kernels(f"out = {name}(x)", x, x), in_kernels(written, x, x))
    manager = tensorweld.PassManager()
    guard = f"when dtype(x) == {constant_text(dtype)}"
    manager.add_rules(f"rule steps {{ {written}  {guard} }} => {{ out = {name}(x) }}")
    assert manager.check(prove=True, trials=1).proved


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_conversions_and_bitcasts_are_pytorchs(dtype):
    x = every_value(torch.float16)[0][: 2**16]
    there_and_back = f"q = convert(x, {constant_text(dtype)})  out = convert(q, f32)"
    for statements in (there_and_back, "out = bitcast(x, i16)"):
        assert_same_bits(in_kernels(statements, x, x), in_pytorch(statements, x, x))
