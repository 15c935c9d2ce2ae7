"""`suggest`: what it finds, and what it writes. tests/emitted runs the kernels."""

import json
from pathlib import Path

import pytest
import stand_ins  # noqa: F401  (it defines the operators)
import tensorweld
import torch
from checks import rand
from exporting import command
from models import build
from rewriting import rewrite, trace

EXAMPLE = Path(__file__).parents[2] / "examples" / "smollm2.tw"
DEVICE = "h100-80gb"
NORM_FUSIONS = "add_norm,norm_quant"


def suggested(*flags):
    done = command("suggest", EXAMPLE, "--device", DEVICE, "--json", *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout)["suggestions"]


def test_it_finds_add_norm_and_quantise_again():
    found = suggested("--quantize", "w8a8", "--disable", NORM_FUSIONS)
    gains = [each["gain_ms"] for each in found]
    assert gains == sorted(gains, reverse=True) and gains[-1] > 0
    (ours,) = (e for e in found if e["operators"] == "add rms_norm dynamic_quantize_symmetric")
    assert ours["count"] == 59 and ours["proved"]


def test_what_a_rule_has_fused_is_not_suggested():
    assert not [each for each in suggested("--quantize", "w8a8") if each["count"] > 1]


class ScaledResiduals(torch.nn.Module):
    def forward(self, x, y):
        return torch.mm(x * 0.22 + y, y.T).mm(y) * 0.5 + x


def test_it_finds_muls_add_again_and_the_rule_fires(tmp_path):
    scaled_residuals, inputs = ScaledResiduals(), (rand(64, 32), rand(64, 32))
    (found,) = tensorweld.suggest(scaled_residuals, DEVICE, args=inputs, fuse_muls_add=False)
    assert (found.operators, found.count, found.proved) == (("mul", "add"), 2, True)
    assert "test_suggest.py:" in found.source
    manager = tensorweld.PassManager(rules=found.write(tmp_path), fuse_muls_add=False)
    assert manager.check(prove=True).proved
    _, report = rewrite(scaled_residuals, *inputs, manager=manager, exact=True)
    assert report.formed[f"suggested.{found.name}"] == 2


@pytest.mark.parametrize(
    ("dialect", "norm"),
    [
        ("vllm_ascend", lambda x, weight: torch.ops.npu.npu_rms_norm(x, weight, 1e-6)[0]),
        ("tensor_cast", lambda x, weight: torch.ops.tensor_cast.rms_norm(x, weight, 1e-6)),
    ],
)
def test_an_fx_graph_in_a_dialect(dialect, norm, tmp_path):
    def gated(x, gate, weight):
        return norm(x, weight) * torch.sigmoid(gate)

    module = trace(gated, rand(64, 32), rand(64, 32), rand(32))
    (found,) = tensorweld.suggest(module, DEVICE, dialect=dialect)
    assert sorted(found.operators) == ["mul", "rms_norm", "sigmoid"] and found.proved
    report = tensorweld.PassManager(dialect=dialect, rules=found.write(tmp_path))(module)
    assert report.formed[f"suggested.{found.name}"] == 1


def test_a_path_through_a_product_keeps_two_clusters_apart():
    def detour(x, w):
        a = x.exp().sin()
        return (a @ w).cos() * a

    found = tensorweld.suggest(detour, DEVICE, args=(rand(64, 32), rand(32, 32)))
    assert sorted(each.operators for each in found) == [("cos", "mul"), ("exp", "sin")]


def test_the_command_writes_files_and_keeps_edits(tmp_path):
    flags = "--disable", NORM_FUSIONS, "-o", tmp_path / "new"
    name = suggested(*flags)[0]["name"]
    files = [tmp_path / "new" / each.format(name) for each in ("{}.rules", "{}.py", "test_{}.py")]
    assert command("check", files[0], "--prove").stdout.startswith("proved")
    for file in files[1:]:
        compile(file.read_text(), file, "exec")
    suggested(*flags)
    files[1].write_text("edited")
    done = command("suggest", EXAMPLE, "--device", DEVICE, *flags)
    assert (done.returncode, files[1].read_text()) == (1, "edited") and files[1].name in done.stderr


@pytest.mark.parametrize(
    ("architecture", "operator"), [("gpt2", "stepwise_gelu"), ("gpt_oss", "clamped_swiglu")]
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_fusions_that_were_found_are_built_in(architecture, operator, dtype):
    model, ids = build(architecture).to(dtype), torch.arange(9)[None]
    assert tensorweld.explain(model, ids).formed[operator] == model.config.num_hidden_layers
    fused = tensorweld.compile(model)(ids).logits
    assert torch.equal(fused, tensorweld.compile(model, disable="activations")(ids).logits)
