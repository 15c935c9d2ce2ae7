"""torch.compile(backend="tensorweld"): whatever a function does, it does as in eager mode."""

import gc
import subprocess
import sys
import threading

import pytest
import tensorweld
import torch
from checks import F32, assert_matches, check, observe, rand, rms, run


def compiled(function, **settings):
    return torch.compile(function, backend="tensorweld", **settings)


def test_the_backend_needs_no_import():
    script = """import sys, torch
f = torch.compile(lambda x: x * 2 + x, backend="tensorweld", mode="max-autotune")
assert f(torch.ones(2)).tolist() == [3, 3] and hasattr(torch.ops.tensorweld, "muls_add")"""
    subprocess.run([sys.executable, "-c", script], check=True)


# Storage


def swap(a, b):
    kept = a.clone()
    a.copy_(b)
    b.copy_(kept)


def write_and_return_the_old(cache, x):
    old = cache[1] * 1
    cache.index_copy_(0, torch.tensor([1]), x[:1])
    return old, cache.sum(0)


def shift(cache, x):
    cache.index_copy_(0, torch.tensor([1, 2, 3]), cache[:3].clone())
    return cache


def two_views_of_one_result(x, y):
    total = x + y
    return total[1:], total.T, total


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: (x, x.T, y[1:, 2], x.clone()),
        lambda x, y: ((x + y).T, (x + y)[::2], (x * y)[:1].expand(3, 4)),
        lambda x, y: (x.add_(y), y.mul_(x)[0]),
        lambda x, y: x[1:].zero_() + y[1:],
        lambda x, y: (x + y).split(2),
        lambda x, y: (x.shape[0], None, 2.5, x.T + y.T),
        lambda x, y: x.T.contiguous().as_strided((2, 3), (5, 1), 1) * y[0, 0],
        swap,
        write_and_return_the_old,
        shift,
        two_views_of_one_result,
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_aliasing_and_mutation(function, dynamic):
    check(function, rand(4, 4), rand(4, 4), dynamic=dynamic)


def test_one_tensor_given_twice_and_mutated():
    def function(a, b):
        a.add_(1)
        return b * 2

    x = rand(4, 4)
    check(function, x[:3], x[1:], exact=True)
    check(function, x, x, exact=True)


def test_outputs_are_laid_out_as_in_eager_mode():
    def function(x):
        return x.T * 2, (x + 1).T, x.T.contiguous()

    x = rand(3, 5)
    assert [y.stride() for y in compiled(function)(x)] == [y.stride() for y in function(x)]


def test_inputs_of_any_strides():
    function = compiled(lambda x, w: rms(x, w) @ x.T, dynamic=True)
    base, w = rand(12, 24, dtype=F32), rand(24, dtype=F32)[::2]
    for x in (base[:, :12], base[:, ::2], base.T[:12], base[:1, :12].expand(5, 12)):
        assert_matches([function(x, w)], [rms(x, w) @ x.T])


# Sizes


def test_one_graph_serves_every_token_count():
    def function(x, w, eps):
        return rms(x + x.cummax(0)[0], w, eps)[: x.shape[0] // 2] * x.shape[0], x.shape[0] * 2

    for tokens in (6, 9, 40):
        report = check(function, rand(tokens, 32), rand(32), 1e-5, dynamic=True)
        assert report.formed["add_rms_norm"] == 1
        assert report.fallbacks == {"aten.cummax.default": 1}
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


def test_numbers_that_change_between_calls():
    function = compiled(lambda x, count, scale: x[:count] * scale + count)
    x = rand(9, 4)
    for count, scale in [(count, 0.1 + count / 7) for count in (*range(2, 9), -4, -3, -2)]:
        assert torch.equal(function(x, count, scale), x[:count] * scale + count)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] < 8


def test_a_float_that_is_not_specialised_still_fuses():
    for eps in (1e-6, 1e-2, 0.3):
        inputs = rand(4, 8), rand(4, 8), rand(8), eps
        report = check(lambda x, y, w, e: (rms(x, w, e), x * e + y), *inputs, dynamic=True)
        assert report.formed == {"rms_norm": 1, "muls_add": 1}


def test_shapes_that_depend_on_data_split_the_graph():
    def function(x, w, total):
        h = rms(x, w)
        chosen = h[(x[:, 0] > 0).nonzero()[:, 0]]
        total.add_(chosen.shape[0])
        return rms(chosen + chosen, w) * x[0, 0].item(), h[0]

    report = check(function, rand(9, 16), rand(16), torch.zeros(1))
    assert report.formed["rms_norm"] == 2 and report.fallbacks["aten.nonzero.default"] == 1


def test_other_devices_run_in_pytorch():
    x = torch.empty(3, 8, device="meta")
    report = tensorweld.explain(lambda x: x.sin() + 1, x)
    assert report.fallbacks == {"aten.sin.default": 1, "aten.add.Tensor": 1}


# Fallbacks


@torch.library.custom_op("tensorweld_test::bump", mutates_args=["counter"])
def bump(x: torch.Tensor, counter: torch.Tensor, by: int) -> torch.Tensor:
    if by < 0:
        raise ArithmeticError("by is negative")
    assert x.is_contiguous()
    counter += by
    kept.append(x)
    return x + counter


bump.register_fake(lambda x, counter, by: torch.empty_like(x))
kept = []


def test_custom_operators_run_between_fused_ones():
    def function(x, w, counter):
        return rms(bump(rms(x, w).T.contiguous(), counter, x.shape[0]).T + x, w)

    inputs = rand(5, 8), rand(8), torch.zeros(1, dtype=torch.bfloat16)
    kept.clear()
    report = check(function, *inputs, dynamic=True)
    assert report.fallbacks == {"tensorweld_test.bump.default": 1}
    assert report.formed["add_rms_norm"] == 1
    assert_matches(kept[:1], kept[1:])  # what the operator kept is not our working memory


def test_an_operators_exception_reaches_the_caller():
    function = compiled(lambda x, counter, by: bump(x * 2, counter, by))
    with pytest.raises(ArithmeticError, match="by is negative"):
        function(torch.ones(2), torch.zeros(1), -1)
    assert function(torch.ones(2), torch.zeros(1), 1).tolist() == [3, 3]


def test_random_operators_keep_their_order():
    def function(x, w):
        total = x + x
        first = torch.rand_like(x) + total
        return first, rms(total, w * torch.rand(8).to(x.dtype)), torch.rand_like(x.T)

    check(function, rand(5, 8), rand(8))


def test_operators_with_several_results_and_control_flow():
    def function(x):
        values, indices = x.cummax(-1)
        normed = torch.nn.functional.layer_norm(values, (8,))
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (normed,)) + indices

    check(function, rand(5, 8, dtype=F32))


# Weights


def linear_model():
    return torch.nn.Sequential(torch.nn.Linear(24, 40), torch.nn.Linear(40, 8)).requires_grad_(
        False
    )


def replace_data_twice(model):
    """The second new storage may well take the address of the original."""
    for _ in range(2):
        model[0].weight.data = torch.randn(40, 24)


CHANGES = {
    "in_place": lambda model: model[0].weight.mul_(2),
    "one_element": lambda model: model[1].weight[3, 5].fill_(9),
    "bias": lambda model: model[1].bias.add_(1),
    "new_data": replace_data_twice,
    "new_parameter": lambda model: setattr(model[0], "weight", linear_model()[0].weight),
    "state_dict": lambda model: model.load_state_dict(linear_model().state_dict()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_weight_is_noticed(change):
    model, x = linear_model(), rand(3, 24, dtype=F32)
    fast = compiled(model)
    before = fast(x)
    CHANGES[change](model)
    assert not torch.allclose(model(x), before)
    assert_matches([fast(x)], [model(x)])


def test_a_write_that_pytorch_does_not_count_is_followed():
    model, x = linear_model(), rand(3, 24, dtype=F32)
    fast = compiled(model)
    fast(x)
    model[0].weight.data[20].mul_(2)
    assert_matches([fast(x)], [model(x)])


def test_refresh_repacks_the_weights_of_every_function():
    model, x = torch.nn.Linear(256, 256).requires_grad_(False), rand(3, 256, dtype=F32)
    fast = compiled(model)
    fast(x)
    model.weight.data[9, 50] = 7  # no fingerprint reads this element
    tensorweld.refresh()
    assert_matches([fast(x)], [model(x)])


def test_a_plain_tensor_is_never_kept_packed():
    function, x = compiled(torch.nn.functional.linear), rand(3, 24, dtype=F32)
    with torch.inference_mode():
        w = rand(8, 24, dtype=F32)
        function(x, w)
        w.mul_(2)
        assert_matches([function(x, w)], [x @ w.T])


def test_packed_weights_go_with_their_storage():
    model = linear_model()
    fast = tensorweld.compile(model)
    fast(rand(3, 24, dtype=F32))
    both = tensorweld.stats(fast).packed_bytes
    model[0].weight.data = torch.randn(40, 24)
    gc.collect()
    assert 0 < tensorweld.stats(fast).packed_bytes < both


# Threads


@pytest.mark.parametrize("threads", [2, 3, 7])
def test_bits_do_not_depend_on_the_thread_count(threads):
    def function(x, w, q):
        attended = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
        return rms(x @ w.T, w[:, 0]), attended

    inputs = rand(200, 300), rand(500, 300), rand(1, 3, 150, 64)
    one, _ = run(function, *inputs, options={"threads": 1})
    assert_matches(run(function, *inputs, options={"threads": threads})[0], one, exact=True)


def test_two_python_threads_share_a_function():
    function = tensorweld.compile(lambda x: torch.special.i0e(x @ x.T) * 2)
    inputs = [rand(64, 64, dtype=F32) for _ in range(2)]
    wanted, got = [observe(function, [x]) for x in inputs], [[], []]

    def work(index):
        got[index] += [observe(function, [inputs[index]]) for _ in range(50)]

    threads = [threading.Thread(target=work, args=(index,)) for index in range(2)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    for results, want in zip(got, wanted, strict=True):
        assert len(results) == 50 and all(torch.equal(each[0], want[0]) for each in results)


# Bad input


def test_a_graph_that_needs_gradients_is_refused():
    function, x = compiled(lambda x: x.sin() * 2), torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"inference only.*torch\.no_grad"):
        function(x)
    with torch.no_grad():
        assert_matches([function(x)], [x.sin() * 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"enable_rmsnorm": False}, "unknown option 'enable_rmsnorm'.*'enable_rms_norm'"),
        ({"disable": ["mul_add"]}, "no pass or rule 'mul_add'.*'muls_add'"),
        ({"threads": 0}, "threads takes an integer"),
        ({"fuse_muls_add": "perhaps"}, "true or false"),
        ({"compile_ranges": [(9, 3)]}, "ranges of token counts"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(tensorweld.OptionError, match=message):
        tensorweld.compile(torch.sin, **options)
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, options=options)(torch.ones(1))


def test_a_mistake_in_a_rule_file_has_its_place(tmp_path):
    path = tmp_path / "règles.rules"
    path.write_text("rule r {\n  out = ad(x, y)\n} => { out = x }")
    with pytest.raises(ValueError, match=r"règles\.rules:2:9: unknown operator 'ad'.*'add'"):
        tensorweld.compile(torch.sin, rules=[path])


def test_an_unknown_kernel_set_is_named(monkeypatch):
    monkeypatch.setenv("TENSORWELD_ISA", "sse")
    with pytest.raises(ValueError, match=r"TENSORWELD_ISA is 'sse'.*reference"):
        tensorweld.compile(torch.sin)


def test_an_index_out_of_range_is_an_index_error():
    function = compiled(torch.nn.functional.embedding)
    with pytest.raises(IndexError, match="index 7 is out of range for an axis of size 5"):
        function(torch.tensor([1, 7]), rand(5, 4))
