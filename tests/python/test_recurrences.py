"""Hybrids and latent attention: their operators, their one trace, and their states."""

import copy
import sys
import warnings

import architectures
import pytest
import tensorweld
import torch
from exporting import exported
from miniatures import build
from models import tokens
from serving import serving
from tensorweld._report import recording
from transformers import DynamicCache

CLOSE = dict(rtol=1e-4, atol=1e-5)
GREEDY = dict(do_sample=False, eos_token_id=None)


@pytest.fixture(scope="module")
def hybrid():
    """Each of its layers has both a scan and attention."""
    eager = build("falcon_h1")
    return eager, tensorweld.compile(eager)


@pytest.mark.parametrize(
    ("name", "operator"),
    [("qwen3_next", "gated_delta_rule"), ("mamba", "selective_scan"), ("lfm2", "causal_conv")],
)
def test_a_hybrid_is_one_graph_and_is_paged(name, operator):
    outcome = architectures.measure(name)
    assert outcome.is_whole and outcome.exported == "paged" and not outcome.fallbacks, outcome
    assert outcome.formed[operator] > 0


def test_the_gated_norm_is_fused_in_bf16():
    eager = build("olmo_hybrid", torch.bfloat16)
    with recording() as report:
        ours = tensorweld.compile(eager)(tokens(1, 70)).logits
    assert report.formed["gated_rms_norm"] == 1
    assert architectures.error_of(ours.float(), eager(tokens(1, 70)).logits.float()) < 0.03


def test_eager_and_compiled_calls_share_a_cache(hybrid):
    eager, fast = hybrid
    ids, cache = tokens(2, 21), DynamicCache(config=eager.config)
    pieces = zip((fast, eager, fast, fast, eager), ids.split([2, 9, 1, 8, 1], 1), strict=True)
    logits = []
    for model, piece in pieces:
        logits.append(model(piece, past_key_values=cache).logits)
        cache = copy.deepcopy(cache)
    torch.testing.assert_close(torch.cat(logits, 1), eager(ids).logits, **CLOSE)
    assert tensorweld.stats(fast).graphs == 1


def test_beams_reorder_the_states(hybrid):
    settings = dict(num_beams=3, max_new_tokens=6, **GREEDY)
    assert torch.equal(*(model.generate(tokens(2, 5), **settings) for model in hybrid))


def test_a_cache_of_another_batch_is_refused():
    fast = tensorweld.compile(build("mamba2"))
    cache = fast(tokens(2, 4)).cache_params
    with pytest.raises(ValueError, match=r"state in layer 0 .* \[2, \d+, 4\], not \[3,"):
        fast(tokens(3, 1), cache_params=cache)


def test_a_function_that_computes_otherwise_is_not_replaced(monkeypatch):
    model = build("lfm2")
    module = sys.modules[type(model).__module__]
    original = module.causal_conv1d_fn

    def doubled(hidden_states, weight, bias=None, activation=None, **_):
        return 2 * original(hidden_states, weight, bias, activation)

    monkeypatch.setattr(module, "causal_conv1d_fn", doubled)
    with pytest.raises(RuntimeError, match="causal_conv1d_fn does not compute what"):
        architectures.export(model, "unused.pt2")
    assert module.causal_conv1d_fn is doubled


def test_compile_refuses_to_speculate(hybrid):
    with pytest.raises(tensorweld.OptionError, match="cannot take back a wrong guess"):
        tensorweld.compile(hybrid[0], speculate="lookup")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    """It has the delta rule with a decay for each row, and latent attention."""
    path = tmp_path_factory.mktemp("hybrid") / "model.pt2"
    architectures.export(build("kimi_linear"), path)
    return path


@pytest.mark.parametrize("options", [{}, {"absorb": True}, {"absorb": True, "tp": 2}])
def test_an_exported_hybrid_gives_eagers_tokens(file, options):
    model, ids = tensorweld.load(file, chunk_tokens=8, **options), tokens(3, 75)
    assert bool(model.stats().unpaged_reason) != bool(options)
    assert model.report().formed["latent_attention"] == bool(options)
    wanted = build("kimi_linear").generate(ids, max_new_tokens=5, **GREEDY)
    assert torch.equal(model.generate(ids, max_new_tokens=5, **GREEDY), wanted)


def test_int8_absorbs_unless_it_is_told_not_to(file):
    ids = tokens(1, 40)
    exact = build("kimi_linear")(ids).logits[:, -1]
    for options, count in (({}, 1), ({"absorb": False}, 0)):
        model = tensorweld.load(file, quantize="int8", **options)
        assert model.report().formed["latent_attention"] == count
        assert architectures.error_of(torch.tensor(model.logits(ids)), exact) < 0.03
    with pytest.raises(NotImplementedError, match="int8 KV cache: its cache holds latents"):
        tensorweld.load(file, absorb=True, kv_cache="int8")


def test_snapshots_serve_a_next_turn_and_a_shared_start(file):
    model = tensorweld.load(file, absorb=True)
    alone = tensorweld.load(file, absorb=True, prefix_cache_bytes=0)
    first, *others = tokens(4, 300).tolist()
    prompts = [first, first + others[0][:9], *(first[:140] + each for each in others[1:])]
    reused = []
    for prompt in prompts:
        request = model.submit(prompt, max_new_tokens=4, **GREEDY)
        assert list(request) == list(alone.stream(prompt, max_new_tokens=4, **GREEDY))
        reused.append(request.cached_tokens)
    assert reused == [0, 256, 0, 128]


@pytest.mark.filterwarnings("ignore:deprecated")  # the client's word on /v1/completions
def test_a_hybrid_is_served(tmp_path):
    eager, prompts = build("lfm2"), tokens(3, 75)
    wanted = eager.generate(prompts, max_new_tokens=4, **GREEDY)[:, 75:].tolist()
    settings = dict(model="hybrid", max_tokens=4, temperature=0, extra_body={"ignore_eos": True})
    with serving(exported(eager, tmp_path), "--served-model-name", "hybrid") as server:
        together = server.client.completions.create(prompt=prompts.tolist(), **settings)
        again = server.client.completions.create(prompt=prompts[0].tolist(), **settings)
    texts = [choice.text.split() for choice in [*together.choices, *again.choices]]
    assert texts == [[f"w{token}" for token in answer] for answer in [*wanted, wanted[0]]]
    assert again.usage.prompt_tokens_details.cached_tokens == 64  # from a snapshot


def test_load_says_that_it_does_not_speculate(file):
    with pytest.warns(UserWarning, match="without speculation: its recurrent state"):
        tensorweld.load(file, absorb=True, speculate="lookup")


def test_sparse_attention_keeps_its_index_keys_in_the_cache():
    eager = build("glm_moe_dsa")
    fast, ids, cache = tensorweld.compile(eager), tokens(1, 12), DynamicCache(config=eager.config)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "tensorweld")
        pieces = zip((fast, eager, fast), ids.split([9, 1, 2], 1), strict=True)
        logits = [model(piece, past_key_values=cache).logits for model, piece in pieces]
    torch.testing.assert_close(torch.cat(logits, 1), eager(ids).logits, **CLOSE)
    assert tensorweld.stats(fast).graphs == 1
