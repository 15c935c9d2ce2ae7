"""Ranks that are processes: under torchrun, and under mpirun, on one host and on two."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tensorweld
import torch
import torchrun_ranks
from checks import rand
from safetensors.torch import load_file, save_file

GRAPH = """graph {
  symbol tokens = 5
  input h: bf16[tokens, 64]
  param g: bf16[64]  param up: bf16[200, 64]  param down: bf16[64, 200]  param head: bf16[99, 64]
  x = linear(h, up)  x = silu(x)  x = linear(x, down)
  h = add(h, x)  x = rms_norm(h, g, 1e-6)  logits = linear(x, head)
  return logits, h
}"""


def test_two_ranks_under_torchrun(tmp_path):
    result = subprocess.run(
        [
            *(sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"),
            *("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"),
            *(torchrun_ranks.__file__, tmp_path),
        ],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"},
        capture_output=True,
        text=True,
        timeout=600,
    )
    held = {f"rank {rank} held {case.__name__}" for rank in (0, 1) for case in torchrun_ranks.CASES}
    assert result.returncode == 0 and held <= set(result.stdout.splitlines()), result.stderr[-9000:]


@pytest.fixture
def bench(tmp_path):
    """The words that check the graph's fusions, in three ranges of token counts."""
    if not shutil.which("mpirun"):
        pytest.skip("Open MPI is not installed")
    (tmp_path / "layer.tw").write_text(GRAPH)
    command = Path(tensorweld._native.__file__).parent / "bin" / "tensorweld"
    return [command, "bench", tmp_path / "layer.tw", "--json", "--runs=1", "--tokens=1,600,5000"]


def mpirun(*words, network="127.0.0.0/8", prefix=()):
    settings = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
    settings += ["--mca", "btl", "self,tcp", "--mca", "pml", "ob1"]
    settings += ["--mca", "btl_tcp_if_include", network, "--mca", "oob_tcp_if_include", network]
    return subprocess.run(
        [*prefix, "mpirun", *settings, *words], capture_output=True, text=True, timeout=120
    )


def assert_ran_in_parallel(result):
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)  # which two printing ranks would spoil
    assert report["formed"]["matmul_all_reduce"] == 1
    assert [run["difference"] for run in report["runs"]] == [0, 0, 0]


@pytest.mark.parametrize("shared", ["true", "false"])
def test_three_ranks_under_mpirun(bench, shared):
    assert_ran_in_parallel(mpirun("-n", "3", *bench, "--shared-memory", shared))


def test_run_under_mpirun_gives_the_threads_outputs_and_no_part_of_a_cache(bench, tmp_path):
    graph = GRAPH.replace("return logits", "store(state, h)  return logits")
    (tmp_path / "step.tw").write_text(
        graph.replace("param g:", "input state: bf16[tokens, 64] param g:")
    )
    shapes = dict(h=(5, 64), state=(5, 64), g=(64,), up=(200, 64), down=(64, 200), head=(99, 64))
    save_file({name: rand(*shape) for name, shape in shapes.items()}, tmp_path / "in")
    run = [bench[0], "run", tmp_path / "step.tw", "--input", tmp_path / "in", "--output"]
    subprocess.run([*run, tmp_path / "threads", "--tp=2"], check=True)
    assert "are left out" in mpirun("-n", "2", *run, tmp_path / "processes").stderr
    want, got = load_file(tmp_path / "threads"), load_file(tmp_path / "processes")
    assert want.keys() - got.keys() == {"state"} and torch.equal(got["logits"], want["logits"])


def test_another_launcher_does_not_leave_ranks_apart(bench):
    """MPICH's sets these. Open MPI then starts a world of one."""
    for rank in "01":
        launched = os.environ | {"PMI_RANK": rank, "PMI_SIZE": "2"}
        result = subprocess.run(bench, env=launched, capture_output=True, text=True, timeout=120)
        assert (result.returncode, result.stdout) == (1, "") and "cannot meet" in result.stderr


def test_a_rank_with_other_options_fails_the_run(bench):
    result = mpirun("-n", "1", *bench, ":", "-n", "1", *bench, "--quantize", "w8a8")
    assert result.returncode == 1 and "has other options" in result.stderr


def ip(*words):
    return subprocess.run(["ip", *words], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def two_hosts():
    """Two network namespaces, joined by a cable and to nothing else, by their addresses."""
    hosts = {f"192.0.2.{i}": f"tensorweld-{os.getpid()}-{i}" for i in (1, 2)}
    first, second = hosts.values()
    with contextlib.ExitStack() as made:
        try:
            for name in hosts.values():
                ip("netns", "add", name)
                made.callback(ip, "netns", "delete", name)
            ip("-n", first, "link", "add", "wire", "type", "veth", "peer", "wire", "netns", second)
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"cannot make network namespaces: {getattr(error, 'stderr', error)}")
        for address, name in hosts.items():
            ip("-n", name, "address", "add", f"{address}/24", "dev", "wire")
            for device in ("wire", "lo"):
                ip("-n", name, "link", "set", device, "up")
        yield hosts


def test_two_hosts_under_mpirun(bench, two_hosts, tmp_path):
    (_, near), (_, far) = two_hosts.items()
    # In place of ssh. Open MPI tells hosts apart by their names, so the far one gets its own.
    agent = tmp_path / "agent"
    agent.write_text(
        f'#!/bin/sh\nshift\nexec ip netns exec {far} unshare --uts sh -c "hostname far; $*"\n'
    )
    agent.chmod(0o755)
    result = mpirun(
        *("--mca", "plm_rsh_agent", agent, "--host", ",".join(two_hosts), "-n", "2", *bench),
        network="192.0.2.0/24",
        prefix=("ip", "netns", "exec", near),
    )
    assert_ran_in_parallel(result)
    (link,) = json.loads(ip("-n", far, "-json", "-statistics", "link", "show", "wire"))
    assert link["stats64"]["rx"]["bytes"] > 5000 * 64 * 2  # the tensors went over the cable
