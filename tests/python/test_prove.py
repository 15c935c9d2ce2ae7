"""`check` with `prove`: what is proved, what never is, and what a result says."""

import os
import random
import re
from pathlib import Path

import pytest
import tensorweld
import torch

ROOT = Path(__file__).parents[2]
MUTANTS = int(os.environ.get("TENSORWELD_MUTANTS", "60"))


def prove(text, **settings):
    manager = tensorweld.PassManager()
    manager.add_rules(text)
    return manager.check(prove=True, **settings)


def finding(pattern, replacement, before=""):
    (only,) = prove(f"{before} rule mine {{ {pattern} }} => {{ {replacement} }}")
    return only


def test_nine_in_ten_builtin_rules_are_proved_and_the_manual_has_the_others():
    result = tensorweld.check(prove=True, trials=1)
    assert not result.refuted and len(result.proved) >= 0.9 * len(result.findings)
    section = (ROOT / "docs/checking.md").read_text().partition("### The built-in rules")[2]
    rows = [line.split("|")[1] for line in section.split("\n#")[0].splitlines() if line[:1] == "|"]
    others = {each.rule for each in result if each.verdict != "proved"}
    assert set(re.findall(r"`(.+?)`", "".join(rows))) == others


WRONG = {
    "a dropped rounding": (
        "n = cast(x, bf16)  w = cast(n, f32)  out = exp(w)  when dtype(x) == f32",
        "out = exp(x)",
    ),
    "an added rounding": ("out = fma(x, y, z)  when is_float(x)", "p = mul(x, y)  out = add(p, z)"),
    "one value": (
        "out = abs(x)  when dtype(x) == f32",
        "a = abs(x)  c = eq(x, 1234.5)  z = full([], 0, f32)  out = where(c, z, a)",
    ),
    "one value that it does not name": (
        "out = abs(x)  when dtype(x) == bf16",
        "a = abs(x)  s = mul(x, x)  c = eq(s, 9.0)  z = full([], 0, bf16)  out = where(c, z, a)",
    ),
    "the other axis": (
        "out = sum(x, -2)",
        "t = permute(x, swapped_axes(x, -2, -1))  out = sum(t, -2)",
    ),
    "NaN": ("out = sub(x, x)  when is_float(x)", "out = full(shape(x), 0, dtype(x))"),
}
UNPROVED = {
    "the sign of zero": ("out = add(x, 0)", "out = x"),
    "the sign of a sum": ("a = neg(x)  b = neg(y)  out = add(a, b)", "s = add(x, y)  out = neg(s)"),
    "wide rows": (
        "out = mean(x, -1)  when dtype(x) == f32",
        "s = sum(x, -1)  out = div(s, min(dim(x, -1), 100000))",
    ),
    "high ranks": ("out = mul(x, 2)", "out = mul(x, choose(rank(x) < 7, 2, 3))"),
    "one number": ("out = mul(x, k)  when is_number(k)", "out = mul(x, choose(k == 77, 78, k))"),
    "wide integers": ("w = cast(x, f32)  out = cast(w, t)  when t == dtype(x)", "out = x"),
}


@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_rule_is_refuted(fault):
    assert finding(*WRONG[fault]).verdict == "refuted"


@pytest.mark.parametrize("fault", UNPROVED)
def test_a_rule_that_is_seldom_wrong_is_not_proved(fault):
    found = finding(*UNPROVED[fault])
    assert found.verdict != "proved" and "no proof: in 'out'" in found.detail


def test_a_failed_proof_shows_the_first_difference():
    found = finding(
        "a = mul(x, 2)  b = add(a, y)  out = exp(b)  when dtype(x) == f32 and same_type(x, y)",
        "c = mul(x, 3)  d = add(y, c)  out = exp(d)",
    )
    assert (
        "in 'out', the pattern has mul(x[..., i], 2) and the replacement has mul(x[..., i], 3)"
        in found.detail
    )


@pytest.mark.parametrize(
    ("pattern", "replacement", "words"),
    [
        (
            "a = add(x, y)  out = add(a, z)  when is_tensor(y)",
            "b = add(y, z)  out = add(x, b)",
            "reorders a sum",
        ),
        ("out = div(x, 3)", "out = mul(x, ratio(1, 3))", "a product with the reciprocal"),
        (
            "out = div(x, y)  when is_tensor(y)",
            "r = div(1, y)  out = mul(x, r)",
            "a product with the reciprocal",
        ),
    ],
)
def test_an_inexact_change_is_named(pattern, replacement, words):
    found = finding(pattern + "  when dtype(x) == f32", replacement)
    assert found.verdict == "passed" and words in found.detail


def test_a_proof_says_where_another_kernel_takes_a_product():
    (found,) = tensorweld.PassManager().check("linear", prove=True, trials=1)
    assert found.verdict == "proved" and "may reorder its sums" in found.detail


def test_a_boolean_constant_is_no_additive_mask():
    """`-inf` is true as a boolean, so this mask is the opposite of its condition."""
    text = (ROOT / "rules/attention.rules").read_text()
    rule = re.search(r"rule attention.boolean_mask .*?=> {.*?}", text, re.S)[0].replace(
        "attention.", ""
    )
    assert prove(rule, trials=1).proved
    assert not prove(rule.replace("when is_float(additive)", ""), trials=1).proved


# Custom operators

SOFTCAP = """
define out = {library}.softcap(x, cap: float) {{
  where is_float(x)
  scaled = div(x, cap)
  curve = tanh(scaled)
  out = {last}
}}
"""
CAPPING = "s = div(x, cap)  t = tanh(s)  out = mul(t, cap)"


def test_a_custom_operator_is_proved_by_its_definition():
    defined = SOFTCAP.format(library="proved", last="mul(curve, cap)")
    call = "out = proved.softcap(x, cap=cap)"
    assert finding(CAPPING + "  when is_number(cap)", call, defined).verdict == "proved"


def test_what_a_custom_operator_needs_is_not_assumed():
    defined = "define out = needs.f32(x) { out = cast(x, f32) }"
    found = finding("out = mul(x, 1)  when is_float(x)", "out = needs.f32(x)", defined)
    assert found.verdict != "proved" and "the rule does not ensure" in found.detail


def test_a_kernel_that_departs_from_its_definition_is_refuted():
    @torch.library.custom_op("departs::softcap", mutates_args=())
    def softcap(x: torch.Tensor, cap: float) -> torch.Tensor:
        return torch.tanh(x / cap)

    softcap.register_fake(lambda x, cap: torch.empty_like(x))
    defined = SOFTCAP.format(library="departs", last="mul(curve, cap)")
    found = finding(CAPPING + "  when is_number(cap)", "out = departs.softcap(x, cap)", defined)
    assert found.verdict == "refuted" and "a kernel departs from its own" in found.detail


# Mutants


def blocks():
    """Each rule or family, with its examples and the tables that it may need."""
    for path in sorted((ROOT / "rules").glob("*.rules")):
        text = re.sub(r"#.*", "", path.read_text())
        tables = "".join(re.findall(r"^table .*?^]\n", text, re.S | re.M))
        for block in re.findall(r"^(?:rule|for) .*?^}\n(?!example {)", text, re.S | re.M):
            if "qkv" not in block:  # its proof takes seconds
                yield tables, block.replace("rule ", "rule mutant.")


def mutants():
    changes = [
        (r"\((\w+), (\w+)([,)])", r"(\2, \1\3"),  # swapped operands
        (r"\[(\w+), (\w+)\]", r"[\2, \1]"),
        (r"= cast\??\((\w+), \w+\)", r"= reshape(\1, _)"),  # a dropped cast
        (r"cast\((\w+), f32\)", r"cast(\1, bf16)"),
        (r"(?<![\w.])(\d+)(?=[,)\]\n])", lambda found: str(int(found[1]) + 1)),  # another constant
        (r"\b(\d+\.\d)", r"\g<1>1"),
        (r"\btrue\b", "false"),
        (r"\b(add|sub|mul)\(", lambda found: "add(" if found[1] == "mul" else "mul("),
        (r"\n *(when|where) .*", ""),  # a dropped guard
        (r" and [^\n]*?(?= and |\n)", ""),
    ]
    for tables, block in blocks():
        end = block.index("example {") if "example {" in block else len(block)
        for pattern, replacement in changes:
            for found in re.finditer(pattern, block[:end]):
                made = replacement(found) if callable(replacement) else found.expand(replacement)
                if made != found[0]:
                    yield tables + block[: found.start()] + made + block[found.end() :]


def test_a_mutant_is_proved_only_if_a_long_test_finds_no_difference():
    """`make test-mutants` tries them all."""
    verdicts = []
    everything = list(mutants())
    for text in random.Random(0).sample(everything, min(MUTANTS, len(everything))):
        try:
            found = prove(text, trials=2)
        except ValueError:  # the mutation has left no rule
            continue
        assert "proved equal" not in str(found), text
        verdicts += [each.verdict for each in found]
        if found.proved:
            assert "proved equal" not in str(prove(text, trials=150, seed=1)), text
    print({verdict: verdicts.count(verdict) for verdict in set(verdicts)})
    assert verdicts.count("refuted") > len(verdicts) // 20 and "proved" in verdicts
