"""torch.ops.tensorweld: the CPU kernels against the definitions in plain PyTorch."""

import json
import subprocess
import sys

import pytest
import torch
from checks import BF16, FLOATS, assert_matches, check, observe, rand
from tensorweld import _native
from tensorweld._fx.operators import OPERATORS
from tensorweld._ops.definitions import Definitions

ops = torch.ops.tensorweld


def cases(dtype):
    def r(*shape):
        return rand(*shape, dtype=dtype)

    x, y, w, b = r(2, 5, 72), r(2, 5, 72), r(72), r(72)
    heads = r(2, 4, 5, 24), r(2, 2, 37, 24), r(2, 2, 37, 16)
    norms = r(12), r(12)
    gemma = {"cast_first": False, "weight_offset": 1.0}
    return [
        ("rms_norm", (x, w, 1e-6), {}),
        ("rms_norm", (x.transpose(0, 1), None, 1e-2), {}),
        ("rms_norm", (x, w.float(), 1e-6), gemma),
        ("add_rms_norm", (x, y, w, 1e-5), gemma),
        ("add_rms_norm2", (x, y, w, 1e-5), {}),
        ("add_rms_norm2", (x[:, :0], y[:, :0], w, 1e-5), {}),
        ("add_rms_norm_bias", (x, y, w, b, 1e-5), {}),
        ("add_rms_norm_bias", (x, y, w, None, 1e-5), {}),
        ("layer_norm", (x, w.float(), b.float(), 1e-5), {}),
        ("add_layer_norm", (x, y, None, b, 1e-2), {}),
        ("add_layer_norm2", (x, y, w, None, 1e-5), {}),
        ("rope", (x, r(5, 72), r(5, 72)), {}),
        ("rope", (x, r(2, 1, 10), r(2, 1, 10)), {"interleaved": True}),
        ("swiglu", (x, y), {}),
        ("swiglu", (x, y), {"activation": "gelu_tanh"}),
        ("muls_add", (x, y, 2.5), {}),
        ("clamped_swiglu", (x, y, 1.25, 1.702), {}),
        ("stepwise_gelu", (x,), {}),
        ("linear", (x, r(33, 72) / 8), {}),
        ("linear", (x, r(72, 72) / 8, b), {}),
        ("attention", heads, {"scale": 0.1}),
        ("attention", (*heads, torch.rand(5, 37) < 0.8), {"causal": True}),
        ("attention", (*heads, r(2, 1, 1, 37)), {}),
        ("attention", heads, {"causal": True, "softcap": 0.5}),
        ("attention", (*heads, torch.arange(5)[:, None] > torch.arange(37)), {"safe": False}),
        ("qkv_rmsnorm_rope", (x, *norms, r(5, 12), r(5, 12), 2, 2, 1e-6), gemma),
        ("qkv_rmsnorm_rope", (x, *norms, r(2, 5, 1, 6), r(2, 5, 1, 6), 4, 1, 1e-6, *norms), {}),
    ]


class Strict(Definitions):
    """Proofs assume a definition's guards, so they must hold wherever the kernel runs."""

    def checks(self, name, guard):
        return True


@pytest.mark.parametrize("definitions", [Definitions(), Strict(kernels={})], ids=["fast", "strict"])
@pytest.mark.parametrize("dtype", FLOATS)
def test_kernels_match_the_definitions(dtype, kernel_set, definitions):
    for name, args, kwargs in cases(dtype):
        got = getattr(ops, name)(*args, **kwargs)
        want = definitions.function(OPERATORS[name])(*args, **kwargs)
        pairs = zip(got, want, strict=True) if isinstance(got, tuple) else [(got, want)]
        for ours, theirs in pairs:
            assert_matches([ours], [theirs])


@pytest.mark.parametrize("index", range(len(cases(BF16))))
def test_operators_trace_and_import(index):
    name, args, kwargs = cases(BF16)[index]
    operator = getattr(ops, name).default
    torch.library.opcheck(operator, args, kwargs, test_utils=["test_schema", "test_faketensor"])
    assert not check(lambda *args: operator(*args, **kwargs), *args, exact=True).fallbacks


def test_each_fused_row_of_the_table_is_an_operator():
    for name, row in OPERATORS.items():
        if row.is_fused:
            taken = [each.name for each in getattr(ops, name).default._schema.arguments]
            assert taken[: len(row.parameters)] == list(row.parameters)


def test_each_fused_row_of_the_table_has_a_definition():
    defined = {each["operator"] for each in json.loads(_native.definitions())}
    primitives = {"all_reduce", "reduce_scatter", "all_gather"}
    primitives |= {"causal_conv", "selective_scan", "gated_delta_rule"}  # a definition has no loop
    assert {name for name, row in OPERATORS.items() if row.is_fused} - defined == primitives


def test_a_called_operator_fuses_further():
    def function(x, r, w):
        return ops.rms_norm(x + r, w, 1e-6)

    assert check(function, rand(3, 8), rand(3, 8), rand(8), exact=True).formed == {
        "add_rms_norm": 1
    }


def test_a_weight_that_changes_is_packed_again():
    x, w = rand(3, 8), torch.nn.Parameter(rand(4, 8), requires_grad=False)
    first = observe(lambda: ops.linear(x, w), ())[0]
    w.mul_(2)
    assert torch.equal(ops.linear(x, w), 2 * first)


def test_operands_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match=r"^rms_norm: weight is bf16\[7\], not bf16\[8\]$"):
        ops.rms_norm(rand(3, 8), rand(7), 1e-6)


def test_importing_the_package_leaves_pytorch_for_later():
    script = """import sys, tensorweld
assert "torch" not in sys.modules
import torch
assert torch.ops.tensorweld.muls_add(torch.ones(1), torch.ones(1), 2.0).item() == 3"""
    subprocess.run([sys.executable, "-c", script], check=True)
