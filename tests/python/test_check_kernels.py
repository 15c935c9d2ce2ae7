"""What `check` notices of a kernel beyond its arithmetic, and that names make no difference."""

import itertools

import pytest
import torch
from checks import BF16, F32, rand, rms
from rewriting import trace
from tensorweld import PassManager
from torch.nn import functional

_library = torch.library.Library("kernels", "FRAGMENT")
_numbers = itertools.count()


def define(function, parameters="Tensor x, Tensor y", name="kernel", key="CPU"):
    name = f"k{next(_numbers)}_{name}"
    _library.define(f"{name}({parameters}) -> Tensor")
    _library.impl(name, function, key)
    torch.library.register_fake(f"kernels::{name}", lambda x, *_: x.new_empty(x.shape))
    return getattr(torch.ops.kernels, name)


def gate(x, y):
    return torch.tanh(x) * y


def traced(kernel, strided=False, extra_check=lambda x, y: True):
    def fits(x, y):
        x, y = x.meta["val"], y.meta["val"]
        return x.shape == y.shape and extra_check(x, y)

    manager = PassManager()
    manager.register_replacement(
        gate, lambda x, y: kernel(x, y), [rand(2, 4), rand(2, 4)], extra_check=fits, strided=strided
    )
    return manager


def written(kernel, strided=False):
    manager = PassManager()
    manager.add_rules(f"""
        operands {"strided" if strided else "contiguous"}
        rule gate {{ t = tanh(x)  out = mul(t, y)  when same_type(x, y) }}
        => {{ out = {kernel}(x, y) }}
    """)
    return manager


either_form = pytest.mark.parametrize("form", [traced, written])


def finding(manager, *args, **settings):
    (only,) = manager.check(*args, **({} if args else {"trials": 8}), **settings)
    return only


def flat(x):
    return x.as_strided((x.numel(),), (1,)).view(x.shape)


def unit_columns(x):
    return x.as_strided(x.shape, (*x.stride()[:-1], 1))


@either_form
def test_a_sound_kernel_passes_on_any_strides(form):
    seen = []

    def kernel(x, y):
        seen.append((x.shape[-1], x.is_contiguous(), 0 in x.stride(), x.data_ptr() == y.data_ptr()))
        return gate(x, y).contiguous()

    assert finding(form(define(kernel), strided=True)).verdict == "passed"
    widths, contiguous, broadcast, aliased = zip(*seen, strict=True)
    assert max(widths) > 8192 and not all(contiguous) and any(broadcast) and any(aliased)


@either_form
@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, y: gate(flat(x), y),
        lambda x, y: gate(x, unit_columns(y)),
        lambda x, y: gate(x, y.as_strided(y.shape, x.stride())),
    ],
)
def test_a_kernel_that_ignores_strides_may_not_claim_them(form, kernel):
    found = finding(form(define(kernel), strided=True))
    assert found.verdict == "refuted" and "with the strides [" in found.detail
    assert finding(form(define(kernel))).verdict == "passed"


def test_an_extra_check_is_asked_about_strides():
    kernel = define(lambda x, y: gate(unit_columns(x), unit_columns(y)))
    manager = traced(kernel, True, lambda x, y: x.stride(-1) == y.stride(-1) == 1)
    assert finding(manager).verdict == "passed"


def test_a_view_in_the_replacement_is_copied_for_the_kernel():
    kernel = define(lambda x, y: gate(flat(x), flat(y)))
    manager = PassManager()
    manager.add_rules(f"""
        rule gate {{ t = tanh(x)  out = mul(t, y)  when same_type(x, y) and rank(x) == 2 }} => {{
          a = permute(x, [1, 0])  b = permute(y, [1, 0])  c: like(a) = {kernel}(a, b)
          out = permute(c, [1, 0])
        }}""")
    assert finding(manager).verdict == "passed"


@either_form
def test_a_kernel_that_spoils_an_operand(form):
    kernel = define(lambda x, y: x.tanh_() * y)
    found = finding(form(kernel))
    assert found.verdict == "refuted" and "changes its operand 'x'" in found.detail
    found = finding(form(kernel), lambda x, y: gate(x + 1, y), rand(3, 8), rand(3, 8))
    assert found.rule == "gate" and "changes its operand 'x'" in found.detail


@either_form
def test_a_kernel_that_borrows_an_operand_fails_where_two_are_one(form):
    def kernel(x, y):
        kept = x.clone()
        result = x.tanh_() * y
        x.copy_(kept)
        return result

    manager, x = form(define(kernel)), rand(3, 8)
    assert "in the memory of" in finding(manager).detail
    assert finding(manager, gate, x, rand(3, 8)).verdict == "passed"
    assert finding(manager, lambda x: gate(x, x), x).verdict == "refuted"


def test_a_kernel_that_returns_its_operand():
    manager = PassManager()
    kernel = define(lambda x: x, "Tensor x")
    manager.add_rules(f"rule twice {{ a = neg(x) b = neg(a) }} => {{ b = {kernel}(x) }}")
    assert "returns the memory of 'x'" in finding(manager).detail


@either_form
@pytest.mark.parametrize("done", [lambda n: min(n, 8192), lambda n: n if n < 128 else n - n % 128])
def test_a_kernel_that_fails_only_on_real_widths(form, done):
    def kernel(x, y):
        result = gate(x, y)
        result[..., done(x.shape[-1]) :] = 0
        return result

    assert finding(form(define(kernel))).verdict == "refuted"


def test_a_rule_for_one_real_width_needs_no_example():
    manager = PassManager()
    manager.add_rules("rule heads { y = neg(x) when dim(x, -1) == 128 } => { y = mul(x, -1) }")
    assert finding(manager).verdict == "passed"


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, y: gate(x[:, :8], y),
        lambda x, y: gate(x[:8, :8].contiguous().T.exp(), y),  # only PyTorch keeps this order
        lambda x, y: gate(gate(y, y + 1), x[:, 8:]),
        lambda x, y: gate(x[:1, :8].expand(8, 8), y),
    ],
)
def test_a_graph_is_checked_on_its_real_strides(model, strided):
    manager = traced(define(lambda x, y: gate(flat(x), flat(y))), strided)
    inputs = rand(8, 16, dtype=F32), rand(8, 8, dtype=F32)
    module = trace(model, *inputs)
    manager(module)
    assert torch.allclose(module(*inputs), model(*inputs)) != strided
    assert finding(manager, model, *inputs).verdict == ("refuted" if strided else "passed")


@either_form
def test_a_kernel_of_another_device_is_unchecked_without_a_reference(form):
    kernel = define(gate, key="CUDA")
    for args in [(), (gate, rand(3, 8), rand(3, 8))]:
        found = finding(form(kernel), *args)
        assert found.verdict == "unchecked" and "give a reference" in found.detail
        assert finding(form(kernel), *args, references={kernel.default: gate}).verdict == "passed"


# Names


@pytest.mark.parametrize(
    "kernel",
    [
        lambda x, y: gate(x.float(), y.float()).to(x.dtype),  # it drops a rounding
        lambda x, y: gate(x, y).nan_to_num(0, torch.inf, -torch.inf),
    ],
)
def test_no_name_loosens_a_rule(kernel):
    for name in ("kernel", "flash_attention"):
        assert finding(written(define(kernel, name=name))).verdict == "refuted"


def test_no_name_loosens_a_graph():
    def verdict(name):
        manager = PassManager()
        manager.add_rules(f"""rule {name} {{ y = rms_norm(x, w, eps) }}
                              => {{ y = rms_norm(x, w, eps, cast_first=false) }}""")
        return finding(manager, rms, rand(8, 64), rand(64)).verdict

    assert verdict("rounds_once") == verdict("attention_norm") == "refuted"


def test_no_name_chooses_an_input():
    def calls(rule, number, axis):
        def kernel(x, value, along):
            seen.append((x.dtype, x.shape, x.float().nan_to_num().tolist(), value, along))
            return x.sum(along, keepdim=True).expand(x.shape) + value

        seen, manager = [], PassManager()
        operator = define(kernel, f"Tensor x, float {number}, int {axis}")
        call = f"{operator}(x, {number}, {axis})"
        manager.add_rules(f"rule {rule} {{ y = {call} }} => {{ y = {call} }}")
        assert manager.check(trials=6)
        return repr(seen)

    assert calls("attention", "eps", "dim") == calls("own", "shift", "along")


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_rule_about_attention_is_still_refuted(dtype):
    def verdict(factor):
        def kernel(q, k, v):
            return functional.scaled_dot_product_attention(q * factor, k, v)

        operator, manager = define(kernel, "Tensor q, Tensor k, Tensor v"), PassManager()
        manager.add_rules(f"""rule own {{
              out = attention(q, k, v, none)
              when dtype(q) == {"bf16" if dtype == BF16 else "f32"}
              when same_type(q, k) and same_type(q, v)
            }} => {{ out = {operator}(q, k, v) }}""")
        return finding(manager).verdict

    assert (verdict(1), verdict(1.5 if dtype == BF16 else 1.001)) == ("passed", "refuted")


@pytest.mark.parametrize("seed", [2, 3])
def test_ill_conditioned_attention_refutes_nothing(seed):
    assert PassManager().check("attention.written_out", seed=seed)
