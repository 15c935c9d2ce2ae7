"""bf16 weights in 12 bits: less memory, and not one bit of a result changed."""

import json

import pytest
import tensorweld
import torch
from exporting import command
from models import build, logits_by_step, tokens

pytestmark = pytest.mark.skipif(
    tensorweld.kernel_sets() == ["reference"], reason="the portable kernels do not compact"
)


def shrinkage(compact, plain):
    return tensorweld.stats(compact).packed_bytes / tensorweld.stats(plain).packed_bytes


@pytest.mark.parametrize("name", ["qwen3", "qwen3_moe"])
def test_a_model_gives_the_same_logits_from_less_memory(name):
    model, ids = build(name, num_hidden_layers=1), tokens(2, 34)
    pair = [tensorweld.compile(model, compact_weights=each) for each in (True, False)]
    assert all(map(torch.equal, *(logits_by_step(each, ids, 30) for each in pair)))
    assert 0.75 < shrinkage(*pair) < 0.9


def test_a_weight_may_stop_and_start_being_compressible():
    torch.manual_seed(0)
    layer = torch.nn.Linear(256, 64, bias=False, dtype=torch.bfloat16).requires_grad_(False)
    pair = [tensorweld.compile(layer, compact_weights=each) for each in (True, False)]
    picker, usual = torch.eye(256, dtype=torch.bfloat16), layer.weight.clone()
    wild = usual * 2.0 ** torch.randint(-40, 40, usual.shape)
    for weight, least, most in [(usual, 0.75, 0.77), (wild, 1, 1.02), (usual, 0.75, 0.77)]:
        layer.weight.copy_(weight)
        for each in pair:
            assert torch.equal(each(picker), layer.weight.T)
        assert least < shrinkage(*pair) < most


def test_a_profile_counts_the_bytes_that_are_read(tmp_path):
    graph = tmp_path / "linear.tw"
    graph.write_text(
        "graph { input x: bf16[1, 512]  param w: bf16[64, 512]  y = linear(x, w)  return y }"
    )
    report = json.loads(command("bench", graph, "--json", "--profile", "--runs=1").stdout)
    weight_bytes = report["runs"][0]["profile"][0]["bytes"] - 2 * (512 + 64)
    assert 0.75 < weight_bytes / (2 * 64 * 512) < 0.77
