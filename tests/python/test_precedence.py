"""Whose rule gets a node, what the report says of the loser, and what a rule's kernel is given."""

import copy

import pytest
import tensorweld
import torch
from checks import rand, rms
from rewriting import calls, reasons, rewrite
from tensorweld import PassManager


@torch.library.custom_op("precedence::gated", mutates_args=())
def gated(x: torch.Tensor, g: torch.Tensor, r: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return rms(r + x * g.sigmoid(), w)


@torch.library.custom_op("precedence::norm", mutates_args=())
def norm(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    return rms(x, w)


@torch.library.custom_op("precedence::gate", mutates_args=())
def gate(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return (torch.nn.functional.silu(x) * y).contiguous()


for _each in (gated, norm, gate):
    _each.register_fake(lambda x, *_: x.new_empty(x.shape))

LARGER = """rule gated {
  opening = sigmoid(g)
  scaled = mul(x, opening)
  sum = add(r, scaled)
  out = rms_norm(sum, w, _)
} => { out = precedence.gated(x, g, r, w) }"""
SMALLER = "rule mine { out = rms_norm(x, w, _) } => { out = precedence.norm(x, w) }"
EQUAL = "rule mine { a = silu(x)  out = mul(a, y) } => { out = precedence.gate(x, y) }"


def managing(rules, **options):
    manager = PassManager(**options)
    manager.add_rules(rules)
    return manager


def block(x, g, r, w):
    return torch.nn.functional.silu(rms(r + x * g.sigmoid(), w)) * g


def inputs(dtype=torch.bfloat16):
    return [each.to(dtype) for each in (rand(6, 32), rand(6, 32), rand(6, 32), rand(32))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_larger_pattern_wins(dtype):
    module, report = rewrite(block, *inputs(dtype), manager=managing(LARGER))
    assert calls(module)["precedence.gated"] == 1 and not report.misses
    assert "add_rms_norm" not in report.formed and report.formed["swiglu"] == 1


@pytest.mark.parametrize(("rules", "winner"), [(SMALLER, "add_rms_norm"), (EQUAL, "swiglu.silu")])
def test_another_is_a_miss_that_names_the_winner(rules, winner):
    _, report = rewrite(block, *inputs(), manager=managing(rules))
    assert f"the built-in rule {winner} took" in reasons(report)["mine"]
    assert [miss.count for miss in report.misses] == [1] and not report.fired["mine"]
    _, report = rewrite(
        block,
        *inputs(),
        manager=managing(rules, disable=winner.split(".")[0].replace("add_rms", "add")),
    )
    assert report.fired["mine"] == 1 and not report.misses


@pytest.mark.parametrize("rules", [SMALLER, EQUAL])
def test_your_rules_can_run_alone(rules):
    manager = copy.deepcopy(managing(rules, builtin=False))
    module, report = rewrite(block, *inputs(), manager=manager)
    assert report.fired == {"mine": 1} and len(report.formed) == 1 and not report.misses
    assert not any("tensorweld" in name for name in calls(module))
    assert manager.uuid() != managing(rules).uuid()


def test_builtin_is_true_or_false():
    with pytest.raises(tensorweld.OptionError, match="True or False"):
        PassManager(builtin="no")


def test_a_report_lists_the_operators_that_no_rule_knows():
    def function(x, g, r, w):
        return gate(norm(x, w), g).erfc()

    assert rewrite(function, *inputs())[1].unknown == {"precedence.norm": 1, "precedence.gate": 1}
    assert rewrite(function, *inputs(), manager=managing(EQUAL))[1].unknown == {
        "precedence.norm": 1
    }


@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("traced", [False, True])
def test_a_kernel_gets_contiguous_operands_unless_its_rule_says_otherwise(traced, strided):
    def pattern(x, y):
        return torch.nn.functional.silu(x) * y

    manager = PassManager(builtin=False)
    if traced:
        manager.register_replacement(
            pattern, lambda x, y: gate(x, y), inputs()[:2], strided=strided
        )
    else:
        manager.add_rules("operands strided\n" * strided + EQUAL)
    module, _ = rewrite(
        lambda x, y: pattern(x[:, :32], y), rand(6, 64), rand(6, 32), manager=manager
    )
    assert (calls(module)["precedence.gate"], calls(module)["aten.clone"]) == (1, not strided)


@pytest.mark.parametrize(
    ("text", "message"),
    [("operands dense", "'strided' or 'contiguous'"), ("rowwise norm", "as in mylib.norm")],
)
def test_a_mistaken_declaration_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        managing(text)
