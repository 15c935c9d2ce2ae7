"""Users' rules: traced from functions, and from files, over any operator."""

import pytest
import torch
from checks import BF16, F16, F32, check, rand, rms
from rewriting import calls, reasons, rewrite, trace
from tensorweld import PassManager
from torch._higher_order_ops.auto_functionalize import auto_functionalized
from torch._subclasses.functional_tensor import dispatch_functionalize

ops = torch.ops.users


@torch.library.custom_op("users::norm", mutates_args=())
def norm(x: torch.Tensor, weight: torch.Tensor, eps: float = 1e-6) -> torch.Tensor:
    return rms(x, weight, eps).contiguous()


@torch.library.custom_op("users::squash", mutates_args=())
def squash(x: torch.Tensor, *, gain: float = 1.0) -> torch.Tensor:
    return torch.tanh(x * gain)


@torch.library.custom_op("users::norm_squash", mutates_args=())
def norm_squash(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    return torch.tanh(rms(x, weight, eps))


@torch.library.custom_op("users::norm_into", mutates_args=["out"])
def norm_into(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    out.copy_(rms(x, weight, eps))


@torch.library.custom_op("users::squash_into", mutates_args=["out"])
def squash_into(out: torch.Tensor, x: torch.Tensor) -> None:
    out.copy_(torch.tanh(x))


@torch.library.custom_op("users::both_into", mutates_args=["out"])
def both_into(out: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, eps: float) -> None:
    out.copy_(torch.tanh(rms(x, weight, eps)))


for each in (norm, squash, norm_squash):
    each.register_fake(lambda x, *_, **__: x.new_empty(x.shape))


def manager_with(pattern, replacement, *inputs, **settings):
    manager = PassManager()
    manager.register_replacement(pattern, replacement, inputs, **settings)
    return manager


def with_text(text):
    manager = PassManager()
    manager.add_rules(text)
    return manager


@pytest.fixture(scope="module")
def own_norm():
    return manager_with(rms, ops.norm, rand(2, 4), rand(4), scalar_workaround={"eps": 1e-6})


@pytest.mark.parametrize(
    ("shape", "dtype", "eps", "mode"),
    [
        ((5, 96), BF16, 1e-5, "fake"),
        ((2, 3, 13), F32, 0.5, "fake"),
        ((3, 8), F16, 1e-6, "symbolic"),
    ],
)
def test_one_example_serves_every_shape_dtype_and_scalar(own_norm, shape, dtype, eps, mode):
    inputs = rand(*shape, dtype=dtype), rand(*shape, dtype=dtype), rand(shape[-1], dtype=dtype)
    module, report = rewrite(
        lambda x, r, w: rms(x + r, w, eps), *inputs, manager=own_norm, mode=mode, exact=True
    )
    assert calls(module) == {"aten.add": 1, "users.norm": 1}
    assert report.formed == {"users.norm": 1} and report.fired["rms"] == 1 and not report.misses


def test_another_spelling_matches_once_it_is_recognised(own_norm):
    def function(x, w):
        return (x / torch.sqrt((x * x).mean(1, keepdim=True) + 1e-5)) * w

    module, _ = rewrite(function, rand(5, 8, dtype=F32), rand(8, dtype=F32), manager=own_norm)
    assert calls(module) == {"users.norm": 1}


def test_a_pattern_may_name_a_built_in_fusion():
    manager = manager_with(
        lambda x, r, w: torch.ops.tensorweld.add_rms_norm(x, r, w, 1e-6),
        lambda x, r, w: ops.norm(x + r, w),
        rand(2, 4), rand(2, 4), rand(4),
    )  # fmt: skip
    module, _ = rewrite(
        lambda x, r, w: rms(x + r, w), rand(5, 8), rand(5, 8), rand(8), manager=manager
    )
    assert calls(module) == {"aten.add": 1, "users.norm": 1}


def test_the_replacement_keeps_its_own_spelling_and_may_compute_with_scalars_and_sizes():
    manager = manager_with(
        lambda x, s: (x.clamp(min=0) / s).sum(0),
        lambda x, s: x.relu().mean(0) * (x.shape[0] / s),
        rand(3, 4, dtype=F32), scalar_workaround={"s": 2.0},
    )  # fmt: skip
    module, _ = rewrite(
        lambda x: (x.clamp(min=0) / 4).sum(0), rand(6, 2, 5, dtype=F32), manager=manager
    )
    assert calls(module) == {"aten.relu": 1, "aten.mean": 1, "aten.mul": 1}

    # With three axes, the example's last but one is no longer the first.
    _, report = rewrite(
        lambda x: (x.clamp(min=0) / 4).sum(1), rand(6, 2, 5, dtype=F32), manager=manager
    )
    assert not report.fired and list(reasons(report).values()) == ["sum's axis is -2, not -3"]


def test_a_number_that_was_not_captured_is_a_miss():
    manager = manager_with(
        lambda x, w: ops.squash(ops.norm(x, w)),
        lambda x, w: ops.norm_squash(x, w, 1e-6),
        rand(2, 4),
        rand(4),
        name="both",
    )
    _, report = rewrite(
        lambda x, w: ops.squash(ops.norm(x, w, 1e-5)), rand(5, 8), rand(8), manager=manager
    )
    (miss,) = report.misses
    assert (miss.rule, miss.reason) == ("both", "users.norm's eps is 1e-05, not 1e-06")
    assert (miss.matched, miss.statements) == (1, 2)

    _, report = rewrite(lambda x: ops.squash(x.exp()), rand(5, 8), manager=manager)
    assert reasons(report) == {"both": "the pattern has users.norm.default where the graph has exp"}


def test_several_results():
    def pattern(x, r, w):
        return ops.norm(x + r, w), x + r

    manager = manager_with(
        pattern,
        lambda x, r, w: torch.ops.tensorweld.add_rms_norm2(x, r, w, 1e-6),
        rand(2, 4),
        rand(2, 4),
        rand(4),
    )
    module, report = rewrite(pattern, rand(5, 8), rand(5, 8), rand(8), manager=manager)
    assert calls(module) == {"tensorweld.add_rms_norm2": 1, "getitem": 2}
    assert report.formed == {"add_rms_norm2": 1}


def test_a_rule_that_removes_nodes_leaves_an_output_its_own_memory():
    manager = manager_with(lambda x: x.neg().neg(), lambda x: x, rand(2))
    module, _ = rewrite(
        lambda x: (x.neg().neg(), x.exp().neg().neg() + 1), rand(3), manager=manager
    )
    assert calls(module) == {"aten.clone": 1, "aten.exp": 1, "aten.add": 1}


def test_extra_check_gets_nodes_and_scalars():
    seen = []

    def extra_check(match):
        seen.append((match["x"], match.kwargs["w"], match["eps"], match.output_node()))
        return match["eps"] < 1e-3

    manager = manager_with(
        rms, ops.norm, rand(2, 4), rand(4), scalar_workaround={"eps": 1e-6}, extra_check=extra_check
    )
    module = trace(lambda x, w: rms(rms(x.exp(), w, 1e-5), w, 0.5), rand(5, 8), rand(8))
    _, w, exp, *rest = module.graph.nodes
    report = manager(module)
    assert seen[0] == (exp, w, 1e-5, rest[7])
    assert calls(module) == {"aten.exp": 1, "users.norm": 1, "tensorweld.rms_norm": 1}
    assert [(miss.reason, miss.count) for miss in report.misses] == [
        ("its extra_check returned False", 1)
    ]


def test_an_exception_in_extra_check_leaves_the_graph_as_it_was():
    manager = manager_with(
        lambda x: x.neg(), lambda x: x * -1, rand(2), extra_check=lambda x: x.meta["no such key"]
    )
    module = trace(lambda x, w: rms(x, w).neg(), rand(5, 8), rand(8))
    code = module.graph.python_code("self").src
    with pytest.raises(KeyError, match="no such key"):
        manager(module)
    assert module.graph.python_code("self").src == code


def test_levels_and_ranges():
    manager = PassManager()
    manager.register_replacement(
        lambda x: x.tanh(), lambda x: ops.squash(x), [rand(2)], level=1, name="late"
    )
    manager.register_replacement(
        lambda x: (x * 2).tanh(),
        lambda x: ops.squash(x, gain=2.0),
        [rand(2)],
        name="early",
        token_range=(1000, None),
    )

    def fired(compile_range):
        return rewrite(
            lambda x: (x * 2).tanh(), rand(5, 8), manager=manager, compile_range=compile_range
        )[1]

    assert fired((1000, 2000)).fired == {"early": 1}
    assert fired((1, 999)).fired == {"late": 1}
    assert reasons(fired((1, 999))) in (
        {},
        {"early": "needs 1000 tokens or more, and the range starts at 1"},
    )


# Operators that write to their arguments


def two_steps(x, w, eps=1e-5):
    middle, out = torch.empty_like(x), torch.empty_like(x)
    ops.norm_into(middle, x, w, eps)
    ops.squash_into(out, middle)
    return out


def two_wrapped_steps(x, w, eps=1e-5):
    middle = auto_functionalized(
        ops.norm_into.default, out=torch.empty_like(x), x=x, weight=w, eps=eps
    )[1]
    return auto_functionalized(ops.squash_into.default, out=torch.empty_like(x), x=middle)[1]


def one_step(x, w, eps):
    out = torch.empty_like(x)
    ops.both_into(out, x, w, eps)
    return out


INTO_RULE = """
rule both_into {
  normed = users.norm_into(_, x, weight, eps)
  result = users.squash_into(out, normed)
} => {
  result = users.both_into(out, x, weight, eps)
}
"""


@pytest.mark.parametrize("pattern", [two_steps, two_wrapped_steps, INTO_RULE])
@pytest.mark.parametrize(
    ("function", "wrapper"),
    [
        (dispatch_functionalize(two_steps), "auto_functionalized_v2"),
        (two_wrapped_steps, "auto_functionalized"),
    ],
    ids=["v2", "v1"],
)
def test_matches_through_the_wrappers(pattern, function, wrapper):
    if pattern is INTO_RULE:
        manager = with_text(pattern)
    else:
        manager = manager_with(
            pattern, one_step, rand(2, 4), rand(4), scalar_workaround={"eps": 1e-6}
        )
    inputs = rand(5, 8), rand(8)
    module = trace(lambda x, w: function(x, w), *inputs)
    assert manager(module).formed == {"users.both_into": 1}
    (call,) = [node for node in module.graph.nodes if "auto" in str(node.target)]
    assert (call.target.__name__, call.args[0]) == (wrapper, ops.both_into.default)
    assert torch.equal(module(*inputs), two_steps(*inputs))


def test_a_bare_write_is_not_matched():
    _, report = rewrite(
        lambda x, w: two_steps(x, w), rand(5, 8), rand(8), manager=with_text(INTO_RULE)
    )
    assert not report.formed


# Rule files

RULES = """
rule norm_squash {
  normed = rms_norm(x, weight, eps)
  out = users.squash(normed)
} => {
  out = users.norm_squash(x, weight, eps=eps)
}

rule own_norm {
  out = users.norm(x, weight, eps)
} => {
  out = tensorweld.rms_norm(x, weight, eps)
}

rule gain {
  scaled = aten.mul.Tensor(x, gain)
  out = aten.tanh(scaled)
  when is_number(gain)
} => {
  half: like(x) = users.squash(x, gain=gain)
  out = aten.alias(half)
}
"""


def with_own_operators(x, w):
    return ops.squash(ops.norm(x, w)), (x * 3).tanh(), ops.squash(rms(x, w, 0.5), gain=2)


def test_rule_files_in_both_uses(tmp_path):
    path = tmp_path / "mine.rules"
    path.write_text(RULES + INTO_RULE)
    inputs = rand(5, 8), rand(8)
    module, report = rewrite(with_own_operators, *inputs, manager=PassManager(rules=path))
    assert calls(module) == {"users.norm_squash": 1, "users.squash": 2, "tensorweld.rms_norm": 1}
    missed = {"norm_squash": "users.squash's gain is 2.0, which the pattern does not allow for"}
    assert reasons(report) == missed

    report = check(
        lambda x, w: (*with_own_operators(x, w), two_steps(x, w)), *inputs, options={"rules": path}
    )
    assert report.fallbacks == {
        "users.norm_squash": 1,
        "users.squash": 1,
        "users.squash.default": 1,
        "users.both_into": 1,
    }
    assert reasons(report) == missed


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("users.absent(x)", "torch.ops has no such operator"),
        ("users.squash(x, gian=2.0)", "the argument 'gian'"),
        (
            "aten.searchsorted.Tensor(x, x)",
            r"returns torch.int64 \[3\], but the rule that calls it needs torch.bfloat16 \[3\]",
        ),
    ],
)
def test_a_bad_call_leaves_the_graph_as_it_was(call, message):
    module = trace(lambda x, w: rms(x, w).exp(), rand(3), rand(3))
    code = module.graph.python_code("self").src
    with pytest.raises(ValueError, match=message):
        with_text(f"rule bad {{ y = exp(x) }} => {{ y = {call} }}")(module)
    assert module.graph.python_code("self").src == code


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (lambda x, y: x.neg(), lambda x, y: y, "does not use 'y'"),
        (lambda x, y: (x + y, x.clone()), lambda x, y: (x + y, x), "just its input 'x'"),
        (lambda x, y: (x.neg(), y.neg()), lambda x, y: (x, y), "shares no tensor"),
        (lambda x, y: x + y, lambda x, y: (x, y), "returns 1 tensors, and the replacement 2"),
        (lambda x, y: x + y, lambda x, y: (x + y).float(), "is bf16.2., but would become f32.2."),
        (lambda x, y: x + y + torch.rand_like(x), lambda x, y: x, "has an effect"),
    ],
)
def test_mistakes_are_refused_with_their_place(pattern, replacement, message):
    with pytest.raises(ValueError, match=rf"test_user_rules.py:\d+: .*{message}"):
        manager_with(pattern, replacement, rand(2), rand(2))


def test_rules_that_undo_each_other_are_named():
    manager = PassManager()
    manager.register_replacement(
        lambda x: x.tanh(), lambda x: ops.squash(x), [rand(2)], name="there"
    )
    manager.register_replacement(
        lambda x: ops.squash(x), lambda x: x.tanh(), [rand(2)], name="back"
    )
    with pytest.raises(ValueError, match=r"does not end.*there, back"):
        manager(trace(lambda x: x.tanh(), rand(3)))
