"""The integrations for vllm-ascend and vLLM, inside a real release of vllm-ascend.

TENSORWELD_STACKS names a folder that holds vllm_ascend and torch_npu, as `make test-oldest` makes.
Its operators cannot share a process with the other tests', so each test here starts its own.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SOURCE = os.environ.get("TENSORWELD_STACKS")
pytestmark = pytest.mark.skipif(not SOURCE, reason="TENSORWELD_STACKS is not set")


def run(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_we_form_what_each_of_its_pattern_classes_does():
    table = run(HERE / "compare.py", SOURCE, "--only", "patterns")
    assert "24 pattern classes" in table and "| NO |" not in table


def test_the_managers_follow_its_switches():
    run(HERE / "switches.py", SOURCE)
