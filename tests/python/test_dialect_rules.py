"""Each rule of the dialects, against what the vendors' operators mean."""

import functools
import re
from pathlib import Path

import pytest
import stand_ins  # noqa: F401  (it defines the operators)
import torch
from checks import rand
from rule_files import rules_of
from tensorweld import PassManager
from test_probes import add_norm, xrw
from vendor_references import REFERENCES

FOLDER = Path(__file__).resolve().parents[2] / "rules/dialects"
RULES = {
    name: (dialect, text)
    for dialect in ("tensor_cast", "vllm_ascend")
    for name, text in rules_of(FOLDER / f"{dialect}.rules").items()
}
# These take an activation that rounds at each step for one that rounds once.
WRITTEN_OUT = re.compile(r"tensor_cast\.(silu\.product|gelu\.(erf|tanh|tanh_of_power))")


@functools.cache
def manager_of(dialect):
    return PassManager(dialect=dialect)


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    """A rule that takes either order of a norm's roundings is exact for the references' order."""
    dialect, text = RULES[name]
    pinned = text.replace("cast_first=_", "cast_first=true").replace(
        "style.weight_offset == 0", "style.weight_offset == 0 and style.cast_first"
    )
    manager = manager_of(dialect) if pinned == text else PassManager()
    if pinned != text:
        manager.add_rules(pinned)
    tolerance = 2**-6 if WRITTEN_OUT.fullmatch(name) else 0
    result = manager.check(name, references=REFERENCES, trials=6, tolerance=tolerance)
    assert result, result


@pytest.mark.parametrize("dialect", ["tensor_cast", "vllm_ascend"])
def test_a_dialects_name_chooses_all_its_rules(dialect):
    def absent(*args, **kwargs):
        raise ValueError

    found = manager_of(dialect).check(
        dialect, references=dict.fromkeys(REFERENCES, absent), trials=1
    )
    assert [each.rule for each in found] == [n for n, (own, _) in RULES.items() if own == dialect]
    assert not manager_of(dialect).check().findings


def test_a_collective_meets_other_values_on_each_rank():
    alone = {"vllm.all_reduce": lambda x, name, *, ranks: x * ranks.size}
    for name in ("vllm_ascend.in.all_reduce", "vllm_ascend.out.all_reduce"):
        assert manager_of("vllm_ascend").check(name, references=alone, trials=4).refuted


def test_a_graphs_spelling_is_checked():
    manager, name = manager_of("vllm_ascend"), "_C_ascend.npu_add_rms_norm_bias"
    assert manager.check(add_norm, *xrw(), references=REFERENCES)
    wrong = {name: lambda x1, x2, *rest: REFERENCES[name](x1, -x2, *rest)}
    (finding,) = manager.check(add_norm, *xrw(), references=wrong).refuted
    assert finding.rule == "vllm_ascend.out.add_rms_norm_bias"


def test_a_flat_kernel_gets_a_copy_of_a_slice():
    seen = []

    def muls_add(x, y, scale):
        seen.append(x.is_contiguous())
        return REFERENCES["vllm.muls_add"](x, y, scale)

    references = {torch.ops.vllm.muls_add.default: muls_add}
    function = lambda both, y: both[:, :8] * 0.5 + y  # noqa: E731
    assert manager_of("vllm_ascend").check(function, rand(4, 16), rand(4, 8), references=references)
    assert seen and all(seen)
