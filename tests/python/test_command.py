"""The package's `tensorweld` script. tests/ir has the C command's own tests."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tensorweld
from exporting import save_with_tokenizer
from models import build
from tensorweld._cli.generate import generate

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2.tw"


def command(*words):
    script = Path(sys.executable).with_name("tensorweld")
    return subprocess.run([script, *words], capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(
        build("qwen3", num_hidden_layers=1), tmp_path_factory.mktemp("model")
    )


def test_version_lists_the_kernel_sets():
    version, kernels, features = command("--version").stdout.splitlines()[:3]
    assert version == f"tensorweld {tensorweld.__version__}"
    assert kernels == "kernel sets: " + " ".join(tensorweld.kernel_sets())
    assert features.startswith("built in: ") and {"pt2", "safetensors"} <= set(features.split())


def test_a_graph_goes_to_the_c_command():
    report = json.loads(command("explain", "--json", EXAMPLE).stdout)
    assert report["formed"]["add_rms_norm2"] == 59 and report["fallbacks"] == {}


def test_builtin_is_no_model_to_check(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = command("check", "--rule", "add_rms_norm2", "builtin", "--trials=2")
    assert (done.returncode, done.stderr) == (0, "") and "passed" in done.stdout


def test_a_mistyped_way_to_speculate_names_the_flag(folder, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    done = command("generate", folder, "w3", "--speculate", "lokup")
    assert (
        done.returncode and "--speculate takes off, lookup or a draft model: lokup" in done.stderr
    )


def test_a_model_is_traced_for_it(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    done = command("bench", "--tokens", "1,9", folder, "--runs=1", "--json")
    report = json.loads(done.stdout)
    assert report["formed"]["qkv_rmsnorm_rope"] == 1
    assert [(run["tokens"], run["difference"]) for run in report["runs"]] == [(1, 0), (9, 0)]


def test_generate_flags(folder, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def answer(*flags):
        assert generate([folder, "w5 w6", "--max-new-tokens", "8", *flags]) == 0
        return capsys.readouterr()

    greedy = answer("--dtype", "fp32", "--system", "w7")
    assert len(greedy.out.split()) == 8 and "prompt: 6 tokens" in greedy.err
    sampled = answer("--raw", "--temperature", "2", "--seed", "1", "--fuse-qknorm-rope", "false")
    assert "prompt: 2 tokens" in sampled.err and "qkv_rmsnorm_rope" not in sampled.err
    assert answer("--raw", "--temperature=2", "--seed=1").out == sampled.out != answer("--raw").out


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ((), 2, "usage:"),
        (("optimise",), 2, "unknown command 'optimise'"),
        (("opt", "absent.tw"), 1, "absent.tw: No such file"),
        (("generate", "model"), 2, "required: prompt"),
        (("generate", "model", "hi", "--treads", "2"), 2, "did you mean 'threads'"),
        (("generate", "model", "hi", "--top-p", "2"), 2, "must be from 0 to 1"),
        (("generate", "./absent", "hi"), 1, "./absent"),
    ],
)
def test_mistakes(words, status, message):
    done = command(*words)
    assert (done.returncode, done.stdout) == (status, "")
    assert message in done.stderr and "Traceback" not in done.stderr
