"""Random programs, against eager PyTorch. differential.py runs any number of them."""

import functools

import differential
import pytest
from random_graphs import random_program

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PyTorch's, about what is drawn


def test_random_programs():
    tally = differential.run_seeds(range(300))
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.passed >= 295 and tally.native >= 270
    fusions = "add_rms_norm2 add_layer_norm2 rope swiglu muls_add attention merged_linear"
    assert all(tally.formed[name] for name in fusions.split()), tally.formed


def test_random_programs_that_are_rewritten_in_place():
    tally = differential.run_seeds(range(300, 320), "rewritten")
    assert not tally.failures, "\n".join(tally.failures)
    assert tally.passed >= 19


def test_a_slight_fault_is_found_and_shrunk(monkeypatch, tmp_path):
    rules = tmp_path / "wrong.rules"
    rules.write_text("""rule rounds_twice { out = div(x, y) when is_tensor(x) and is_tensor(y) }
        => { inverse = div(1, y) out = mul(x, inverse) }""")
    engine = functools.cache(lambda fuse: differential.Engine({"fuse": fuse, "rules": [rules]}))
    monkeypatch.setattr(differential, "engine", engine)
    programs = (program for program in map(random_program, range(300)) if len(program.steps) > 12)
    suspects = (program for program in programs if " / v" in str(program))
    failing = next(each for each in suspects if differential.failure_of(each, differential.check))
    small, error = differential.shrink(failing, differential.check)
    assert isinstance(error, differential.Mismatch)
    last = small.steps[-1].source
    assert len(small.steps) <= 3 and (" / v" in last or ".tan()" in last)  # which divides too
