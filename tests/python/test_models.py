"""Whole Transformers models, against eager PyTorch."""

import copy
import re
from contextlib import nullcontext
from pathlib import Path

import architectures
import pytest
import tensorweld
import torch
from checks import BF16, F16, F32, rand
from models import DENSE, build, logits_by_step, rms_error, tokens
from rewriting import calls, trace
from tensorweld._export.step import Step
from tensorweld._fx.in_place import NeedsFunctionalising, make_functional
from tensorweld._transformers.fast_path import Untraceable


def assert_no_worse_than_eager(model, fast, ids, prompt_length):
    """In prefill and in cached decode, against the same weights computed in fp32."""
    exact = logits_by_step(copy.deepcopy(model).float(), ids, prompt_length)
    eager = logits_by_step(model, ids, prompt_length)
    ours = logits_by_step(fast, ids, prompt_length)
    for got, theirs, want in zip(ours, eager, exact, strict=True):
        assert rms_error(got, want) <= 1.5 * rms_error(theirs, want)
        assert (got - want).abs().max() <= 1.5 * (theirs - want).abs().max()


@pytest.mark.parametrize("name", DENSE)
def test_bf16_is_as_close_to_fp32_as_eager(name):
    model = build(name)
    fast = tensorweld.compile(model)
    assert_no_worse_than_eager(model, fast, tokens(2, 48), 24)  # both pass the sliding window
    assert tensorweld.stats(fast).graphs == 1


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_each_kernel_set_and_narrow_dtype(dtype, kernel_set):
    model = build("qwen3", dtype)
    fast = tensorweld.compile(model)
    assert tensorweld.stats(fast).kernel_set == kernel_set
    assert_no_worse_than_eager(model, fast, tokens(2, 48), 24)


@pytest.mark.parametrize("name", DENSE)
def test_every_norm_and_residual_add_fuses(name):
    model = build(name)
    layers = model.config.num_hidden_layers
    norms = sum("RMSNorm" in type(module).__name__ for module in model.modules())
    report = tensorweld.explain(model, tokens(1, 9))
    assert not report.fallbacks and not report.misses, report
    assert report.formed["rms_norm"] == norms
    assert (report.formed["add_rms_norm2"], report.formed["add_rms_norm"]) == (2 * layers - 1, 1)
    assert [report.formed[op] for op in ("attention", "swiglu")] == [layers, layers]
    assert report.formed["rope"] == 2 * layers
    assert report.formed["merged_linear"] == (0 if name == "phi3" else 2 * layers)
    assert report.formed["qkv_rmsnorm_rope"] == (layers if name in ("qwen3", "gemma3") else 0)


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_fusing_and_threads_change_no_bit(name):
    model, ids = build(name), tokens(2, 30)
    fused = logits_by_step(tensorweld.compile(model, threads=3), ids, 24)
    unfused = logits_by_step(tensorweld.compile(model, fuse=False, threads=1), ids, 24)
    assert all(map(torch.equal, fused, unfused))


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_a_model_through_torch_compile(name):
    model, ids = build(name, F32), tokens(2, 20)
    fast = torch.compile(model, backend="tensorweld", fullgraph=True)
    with tensorweld._report.recording() as report:
        torch.testing.assert_close(fast(ids, use_cache=False).logits, model(ids).logits)
    assert report.formed["add_rms_norm2"] == 5 and not report.fallbacks, report


def test_generate_through_torch_compile_with_a_growing_cache():
    model, ids = build("qwen2", F32, num_hidden_layers=1), tokens(2, 6)
    settings = {"attention_mask": (torch.arange(6) >= torch.tensor([[0], [2]])).long()}
    want = model.generate(ids, max_new_tokens=5, **settings)
    model.forward = torch.compile(model.forward, backend="tensorweld", dynamic=True)
    with tensorweld._report.recording() as report:
        assert torch.equal(model.generate(ids, max_new_tokens=5, **settings), want)
    assert report.formed["attention"] == 2 and not report.fallbacks, report


def test_a_model_that_works_in_place_is_still_one_graph():
    model, ids = build("qwen2", F32, num_hidden_layers=1), tokens(2, 14)
    model.model.layers[0].mlp.act_fn = torch.nn.SiLU(inplace=True)
    fast = tensorweld.compile(model)
    torch.testing.assert_close(logits_by_step(fast, ids, 10), logits_by_step(model, ids, 10))
    assert tensorweld.stats(fast).graphs == 1 and not torch._dynamo.utils.counters["stats"]


def read_later_through_a_view(x):
    row = x[0]
    x.mul_(2)
    return row + 1


def filled_in_halves(x, keeps_a_view=False):
    row = x[0] if keeps_a_view else x[0].clone()
    x[:, :2].copy_(x[:, 2:] * 2)
    x[:, 2:].copy_(row[:2].float())
    return x + 1


@pytest.mark.parametrize(
    ("function", "is_simple"),
    [
        (lambda x: (x[0] + 1, x.mul_(2).clamp_(max=1)[0], x), True),
        (read_later_through_a_view, False),
        (filled_in_halves, True),
        (lambda x: filled_in_halves(x, keeps_a_view=True), False),
        (lambda x: (x[0].copy_(x[1] * 2), x), False),
        (lambda x: (x[0].mul_(2), x), False),
        (lambda x: x.add_(x.float()), False),
    ],
)
def test_only_simple_writes_escape_functionalising(function, is_simple):
    x = rand(3, 4)
    module = trace(lambda x: function(x.exp()), x)
    with nullcontext() if is_simple else pytest.raises(NeedsFunctionalising):
        make_functional(module.graph)
    module.recompile()
    assert is_simple != any(name.endswith("_") for name in calls(module))
    torch.testing.assert_close(module(x), function(x.exp()))


def test_a_model_that_writes_to_its_own_tensors_is_not_traced():
    class Writer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.count = torch.nn.Buffer(torch.zeros(3))

        def forward(self, x):
            return x + self.count[:1].zero_()

    model = build("llama", F32, num_hidden_layers=1)
    model.model.layers[0].input_layernorm = Writer()
    with pytest.raises(Untraceable, match="writes to its own tensors"):
        Step(model, with_sources=False)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("granite", {"residual_multiplier": 0.22}),
        ("llama", {"attn_implementation": "eager", "num_key_value_heads": 1}),
    ],
)
def test_other_architectures_match_in_fp32(name, changes):
    model, ids = build(name, F32, **changes), tokens(2, 14)
    ours, eager = (logits_by_step(each, ids, 10) for each in (tensorweld.compile(model), model))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)


def test_gpt2_fuses_its_layer_norms():
    model = build("gpt2")
    fast = tensorweld.compile(model)
    with tensorweld._report.recording() as report:
        assert_no_worse_than_eager(model, fast, tokens(2, 48), 24)
    assert not report.fallbacks, report
    formed = [report.formed[op] for op in ("layer_norm", "add_layer_norm2", "add_layer_norm")]
    assert formed == [7, 5, 1]  # the first add broadcasts the positions over the batch


@pytest.mark.parametrize("name", ["bloom", "cohere", "gemma2", "gpt_neox"])
def test_further_architectures_run_natively(name):
    outcome = architectures.measure(name, exports=False)
    assert outcome.matches and not outcome.fallbacks, outcome
    assert (outcome.graphs, outcome.formed["attention"]) == (1, 2)


@pytest.mark.filterwarnings("error:tensorweld")
def test_layers_that_share_keys_and_values_stay_on_the_fast_path():
    model = build(
        "gemma4_text", F32, num_hidden_layers=4, num_kv_shared_layers=2, sliding_window=8,
        layer_types=["sliding_attention", "full_attention"] * 2, head_dim=32, global_head_dim=32,
        hidden_size_per_layer_input=16, vocab_size_per_layer_input=509,
    )  # fmt: skip
    ours, eager = map(architectures.generated, (tensorweld.compile(model), model))
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-5)


def test_the_page_of_models_lists_every_miniature():
    page = (Path(__file__).parents[2] / "docs/models.md").read_text("utf-8")
    assert re.findall(r"^\| `(.+?)` \| (?:yes|not run)", page, re.MULTILINE) == architectures.NAMES


def test_a_model_that_branches_on_data_falls_back_with_a_warning():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    model = build(
        "llama", F32, num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=8
    )
    ids = tokens(1, 12)
    with pytest.warns(UserWarning, match="falls back to torch.compile"):
        ours = tensorweld.compile(copy.deepcopy(model))(ids).logits
    torch.testing.assert_close(ours, model(ids).logits)
