"""Mistakes in a definition, and what `emit` refuses. test_ops.py has the built-in definitions."""

import pytest
import tensorweld
import torch
from exporting import command

TWICE = "define out = mine.op(x) { out = neg(x) }\n"
MISTAKES = {
    "define out = op(x) { out = neg(x) }": "1:14: a custom operator has a library",
    "define out = aten.op(x) { out = neg(x) }": "use a library of your own",
    "define out = mine.op(x, x) { out = neg(x) }": "there is already a parameter 'x'",
    "define out = mine.op(x, a: float = 1.0, b: int) { out = neg(x) }": "'b' follows a default",
    "define out = mine.op(x, a: int = true) { out = neg(x) }": "the default of 'a' must be",
    "define out = mine.op(x) { y = neg(x) }": "does not assign its result 'out'",
    "define out = mine.op(x) { out = mine.other(x) }": "mine.other is neither",
    "define out = mine.op(x) { out = mine.op(x) }": "does not end",
    "define out = mine.op(x) { out = neg(x)  when is_float(x) }": "guards come before",
    "define mine.op { out = neg(x) }": "starts with a signature",
    TWICE * 2: "2:8: mine.op is defined above",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_a_mistake_is_named(text, tmp_path):
    (file := tmp_path / "mine.rules").write_text(text)
    done = command("emit", file)
    assert (done.returncode, done.stdout) == (1, "") and MISTAKES[text] in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        (["linear"], 1, "linear can have no kernel"),
        (["dynamic_quantize_symmetric(x, [])"], 1, "does not work on each row alone"),
        (["rms_nrom"], 1, "rms_norm"),
        (["rms_norm(x, _, eps)"], 1, "needs a name or a value"),
        (["rms_norm(torch, none, eps)"], 1, "cannot be called 'torch'"),
        (["rms_norm", "--name", 'a.b")\nimport os'], 2, "is like mylib.norm"),
        ([], 2, "needs an operator or a rule file"),
    ],
)
def test_what_has_no_kernel(words, status, message):
    done = command("emit", *words)
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr


def test_a_reason_stays_text_in_the_kernels_file(tmp_path):
    reason = r"""\"\"\"\nraise SystemExit {x} \\"""
    text = f'define out = mine.op(x) {{ where dim(x, -1) > 2 else "{reason}"  out = neg(x) }}'
    (file := tmp_path / "mine.rules").write_text(text)
    assert "SystemExit" not in compile(tensorweld.emit("mine.op", rules=file), "", "exec").co_names


def test_the_first_clause_that_holds_is_used_and_needs_are_checked(tmp_path):
    (file := tmp_path / "mine.rules").write_text("""
        define out = mine.op(x, flip: bool = false) { when flip  out = neg(x) }
        define mine.op { where rank(x) == 1 else "x is no vector"  out = abs(x) }
    """)
    function, x = tensorweld.definition("mine.op", rules=file), torch.tensor([1.0, -2.0])
    assert (function(x).tolist(), function(x, True).tolist()) == ([1, 2], [-1, 2])
    with pytest.raises(ValueError, match="x is no vector"):
        function(x[None])
