"""Estimates, from Python and from the command. tests/c/cost has the model's own tests."""

import csv
import io
import json
import os
import runpy
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import tensorweld
import torch
from models import build

ROOT = Path(__file__).parents[2]
QWEN = ROOT / "benchmarks" / "measurements" / "qwen3-8b.tw"
SCRIPT = Path(sys.executable).with_name("tensorweld")


def command(*words, **environment):
    line, variables = [SCRIPT, *map(str, words)], os.environ | environment
    return subprocess.run(line, capture_output=True, text=True, env=variables)


def output(*words, **environment):
    done = command(*words, **environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_published_measurements():
    """The software that was measured slows down on large prefills over eight ranks, and newer
    software does not. Those rows are left out."""
    fitting = runpy.run_path(str(ROOT / "benchmarks" / "fit_devices.py"))
    rows = fitting["load_rows"]()
    assert len(rows) == 2 * 50 + 40 + 2
    for device in {row.device for row in rows}:
        own = [row for row in rows if row.device == device and not row.is_beyond_cliff]
        errors = fitting["errors"](own, device)[0]
        for table in {row.table for row in own}:
            found = [abs(e) for row, e in zip(own, errors, strict=True) if row.table == table]
            assert statistics.mean(found) < (0.2 if table == "All-reduce" else 0.15), (
                device,
                table,
            )


def test_the_command_and_python_agree():
    case = dict(device="h200", tp=2, quantize="fp8", batch=3, tokens=7, context=90, host_ms=0.5)
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in case.items()]
    estimate = tensorweld.estimate(QWEN, **case, fuse_qknorm_rope=False)
    flags += ["--fuse-qknorm-rope", "false"]
    assert output("estimate", QWEN, *flags) == f"{estimate}\n"
    fields = json.loads(output("estimate", "--json", QWEN, *flags))
    assert fields["step_ms"] == estimate.step_ms and fields["fusions"] == estimate.fusions
    assert fields["formed"] == estimate.report().formed and fields["formed"]["fp8_linear"] == 253
    assert {"fallbacks", "misses", "rewrite_ms"} <= fields.keys()
    assert sum(row.ms for row in estimate.operators) == pytest.approx(estimate.device_ms)


def test_a_sweep_is_ranked_in_every_format(tmp_path):
    (device := tmp_path / "small.device").write_text('like = "a100-80gb"\nmemory_gb = 12')
    lists = dict(tp=[1, 2], quantize=["none", "w4a16"], tokens=[1, 2000])
    flags = [f"--{key}={','.join(map(str, values))}" for key, values in lists.items()]
    flags += ["--device", device, "--group-size", 32]
    estimates = tensorweld.estimate(QWEN, device, **lists, group_size=32)
    assert [e.fits for e in estimates] == [True] * 6 + [False] * 2
    speeds = [e.tokens_per_s_per_device for e in estimates[:6]]
    assert speeds == sorted(speeds, reverse=True)

    expected = [(e.tp, e.quantize, e.tokens, e.step_ms) for e in estimates]
    cells = csv.DictReader(io.StringIO(output("estimate", QWEN, *flags, "--csv")))
    objects = json.loads(output("estimate", QWEN, *flags, "--json"))["cases"]
    for rows in (cells, objects):
        read = [(int(r["tp"]), r["quantize"], int(r["tokens"]), float(r["step_ms"])) for r in rows]
        assert read == expected
    last = output("estimate", QWEN, *flags).splitlines()[-1]
    assert last.endswith("does not fit, by 4.38 GB; the least tp that would is 2")


def test_names_stay_text(tmp_path):
    name = '=cmd("a", b)\\\n<c>'
    (device := tmp_path / "odd.device").write_text(f'name = {json.dumps(name)} like = "h200"')
    (graph := tmp_path / "g.tw").write_text(
        f"graph {{ input x: f32[4, 4]  y = exp(x) @ {json.dumps(name)}  return y }}"
    )
    text = output("estimate", graph, "--device", device, "--csv", "--trace", tmp_path / "t.json")
    assert [row["device"] for row in csv.DictReader(io.StringIO(text))] == [f"'{name}"]
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    assert events[0]["args"]["name"] == events[-1]["args"]["source"] == name


def test_the_trace_has_the_whole_step_in_lanes():
    estimate = tensorweld.estimate(QWEN, "a100-80gb", tp=4, tokens=900, host_ms=3)
    events = json.loads(estimate.trace())["traceEvents"]
    lanes = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    slices = {name: [] for name in lanes.values()}
    for event in events:
        assert event["ph"] in "MX" and event["pid"] == 1
        if event["ph"] == "X":
            start, length = round(event["ts"] * 1e3), round(event["dur"] * 1e3)
            slices[lanes[event["tid"]]].append((start, start + length))
    for spans in slices.values():
        times = [time for span in spans for time in span]
        assert times == sorted(times)
    assert slices["host"] == [(0, 3_000_000)]
    assert len(slices["compute"]) == sum(row.count for row in estimate.operators)
    assert len(slices["communication"]) == 2 * 36 + 1
    assert slices["communication"][-1][1] / 1e6 == pytest.approx(estimate.step_ms)
    sent = slices["communication"][0]
    assert any(start < sent[0] < end < sent[1] for start, end in slices["compute"])


def test_only_the_first_call_on_a_config_needs_pytorch(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    with torch.device("meta"):
        config = build("qwen3", num_hidden_layers=1).config
    config.save_pretrained(folder := tmp_path / "model")
    first = tensorweld.estimate(folder, "h200", tokens=1, context=99)
    assert first.cache_bytes == 2 * 2 * 100 * config.num_key_value_heads * config.head_dim

    (tmp_path / "torch.py").write_text("raise RuntimeError('PyTorch was imported')")

    def again(*flags):
        case = ["--device", "h200", "--tokens", 1, "--context", 99, "--json", *flags]
        return command("estimate", folder, *case, PYTHONPATH=str(tmp_path))

    fields = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(fields), encoding="utf-8-sig")
    assert json.loads(again().stdout)["step_ms"] == first.step_ms
    assert "PyTorch was imported" in again("--dtype", "fp32").stderr
    (folder / "config.json").write_text(json.dumps(fields | {"vocab_size": 99}))
    assert "PyTorch was imported" in again().stderr
    assert "did you mean 'quantize'" in again("--quantise", "fp8").stderr


def test_calibrating_makes_the_device_host(tmp_path):
    home = dict(XDG_CONFIG_HOME=str(tmp_path))
    assert "run 'tensorweld calibrate'" in command("estimate", QWEN, **home).stderr
    text = output("calibrate", "--threads", 1, **home)
    assert [file.read_text() for file in (tmp_path / "tensorweld/devices").iterdir()] == [text]
    fields = json.loads(output("estimate", QWEN, "--tokens", 1, "--json", **home))
    assert fields["device"] == "host"
    assert fields["capacity_bytes"] == pytest.approx(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")
    )


def test_auto_thresholds_change_no_answer():
    weights = [torch.randn(shape) / 8 for shape in ((96, 64), (64, 96))]
    module = torch.nn.Module()
    module.weights = torch.nn.ParameterList(weights).requires_grad_(False)

    def layer(x):
        up, down = module.weights
        return torch.rms_norm(x + (x @ up.T).tanh() @ down.T, (64,), eps=1e-5)

    x = torch.randn(600, 64)
    automatic = dict.fromkeys(("sp_threshold", "fuse_allreduce_rms"), "auto")
    results = [
        torch.compile(layer, backend="tensorweld", options={"tp": 2} | options)(x)
        for options in (automatic, {})
    ]
    assert torch.equal(*results)
    torch.testing.assert_close(results[0], layer(x))


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--device b999", 2, "unknown device 'b999': choose one of a100-80gb, atlas-a2-376t,"),
        ("--device h200 --tokens 1,x", 2, "--tokens takes counts from 1"),
        ("--device h200 --batch 0", 2, "--batch takes counts from 1"),
        ("--device h200 --host-ms 1,5", 2, "--host-ms takes milliseconds"),
        ("--device h200 --tp 1,2 --trace t.json", 2, "--trace is for one case"),
        ("--device h200 --json --csv", 2, "choose --json or --csv"),
        ("--device h200 --group-size 32", 2, "needs quantize"),
        ("--device h200 --sp-threshold soon", 2, "a positive integer, auto or never"),
        ("--device h200 --trace absent/t.json", 1, "cannot write absent/t.json"),
    ],
)
def test_mistakes(flags, status, message):
    done = command("estimate", QWEN, *flags.split())
    assert (done.returncode, done.stdout) == (status, "") and message in done.stderr
