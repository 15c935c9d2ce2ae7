"""Checking rules and graphs."""

from pathlib import Path

import pytest
import tensorweld
import torch
from checks import F32, rand, rms
from rule_files import rules_of
from test_user_rules import INTO_RULE, manager_with, ops, with_text

ROOT = Path(__file__).resolve().parents[2]
WRONG = ROOT / "tests/ir/check/wrong.rules"


def rule_names(*paths):
    return [name for path in paths for name in rules_of(path)]


def test_every_built_in_rule_passes():
    result = tensorweld.check()
    assert result, result
    assert sorted(each.rule for each in result) == sorted(rule_names(*ROOT.glob("rules/*.rules")))


def test_every_wrong_rule_is_refuted():
    result = tensorweld.check(WRONG)
    assert [each.rule for each in result.refuted] == rule_names(WRONG) and not result
    details = {each.rule: each.detail for each in result}
    assert (
        "rounding" in details["norm_rounds_once"]
        and "rank 1's" in details["bias_across_all_reduce"]
    )
    assert "..." not in details["dropped_alpha"] and "= fma(" in details["dropped_alpha"]


def test_custom_operators_run_in_pytorch():
    guarded = INTO_RULE.replace("} =>", "when same_type(middle, x) } =>").replace("(_,", "(middle,")
    norm, guard = "y = rms_norm(x, w, eps)", "when dtype(w) == dtype(x)"
    manager = with_text(f"""{guarded}
        rule right {{ {norm} {guard} }} => {{ y = users.norm(x, w, eps) }}
        rule wrong {{ {norm} {guard} }} => {{ y = users.norm(x, w) }}
        rule unguarded {{ {norm} }} => {{ y = users.norm(x, w, eps) }}
        rule unknown {{ y = users.absent(x) }} => {{ y = x }}
    """)
    verdicts = {each.rule: each.verdict for each in manager.check(trials=16)}
    assert verdicts == dict(
        right="passed",
        wrong="refuted",
        unguarded="refuted",
        unknown="unchecked",
        both_into="passed",
    )


def test_a_reference_stands_in_for_an_operator_of_another_device():
    library = torch.library.Library("remote", "FRAGMENT")
    library.define("double(Tensor x) -> Tensor")
    manager = with_text("rule twice { y = remote.double(x) } => { y = add(x, x) }")
    (finding,) = manager.check(trials=2).unchecked
    assert "remote.double raises NotImplementedError" in finding.detail
    assert manager.check(references={torch.ops.remote.double: lambda x: x * 2}, trials=8)
    assert manager.check(references={"remote::double": lambda x: x * 3}).refuted


def test_traced_rules():
    def verdict(replacement, **settings):
        manager = manager_with(
            rms, replacement, rand(2, 4), rand(4), scalar_workaround={"eps": 1e-6}, **settings
        )
        return manager.check(trials=9).findings[0].verdict

    def flattens(x, w, eps):
        return rms(x, w.flatten(), eps)

    assert verdict(ops.norm) == "passed"
    assert verdict(lambda x, w, eps: ops.norm(x, w)) == "refuted"
    assert (
        verdict(lambda x, w, eps: ops.norm(x, w), extra_check=lambda eps: eps == 1e-6) != "refuted"
    )
    assert (
        verdict(flattens, extra_check=lambda match: match["w"].meta["val"].dim() == 1) == "passed"
    )


def test_tolerance_allows_for_a_kernels_own_rounding():
    assert tensorweld.PassManager(rules=WRONG).check("norm_rounds_once", tolerance=2**-6, trials=8)


def test_a_function_with_a_wrong_rule():
    def function(x, w):
        return ops.squash(rms(rms(x, w, 1e-6), w, 0.5))

    manager = manager_with(
        rms, lambda x, w, eps: ops.norm(x, w), rand(2, 4), rand(4), scalar_workaround={"eps": 1e-6}
    )
    (finding,) = manager.check(function, rand(3, 8, dtype=F32), rand(8, dtype=F32)).refuted
    assert finding.rule == "rms" and finding.detail.startswith("rewrite 2 of 2")


@pytest.mark.parametrize("options", [{}, {"tp": 2, "sp_threshold": 1, "quantize": "w8a8"}])
def test_a_model(options):
    pytest.importorskip("transformers")
    import models

    model = models.build("qwen3", num_hidden_layers=1, use_cache=False)
    result = tensorweld.check(model, models.tokens(1, 5), options=options)
    assert result and result.findings[0].trials >= 4, result
