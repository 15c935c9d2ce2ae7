"""Code that reads its data, or keeps a state of its own, and is still traced as one graph."""

import copy

import architectures
import miniatures
import pytest
import tensorweld
import torch
from exporting import exported, refusal, small
from models import tokens
from tensorweld._export.step import Step
from tensorweld._report import recording
from tensorweld._transformers.fast_path import Untraceable
from tensorweld._transformers.trace import StepForm, find_cache_layout
from torch.nn import functional
from transformers import DynamicCache

pytestmark = pytest.mark.filterwarnings("error:tensorweld")

CLOSE = dict(rtol=1e-4, atol=1e-5)
GREEDY = dict(max_new_tokens=4, do_sample=False, eos_token_id=None)
FORM = StepForm("input_ids", torch.int64, (), True, True)
EXPERTS, CHOSEN, WIDTH = 6, 3, 128


def by_mask(self, x, chosen, weights):
    """The last two experts pass their tokens on."""
    out, mask = torch.zeros_like(x), functional.one_hot(chosen, EXPERTS).permute(2, 1, 0)
    for hit in torch.greater(mask.sum(dim=(-1, -2)), 0).nonzero():
        slots, places = torch.where(mask[hit[0]])
        rows = x[places]
        if hit.item() < EXPERTS - 2:
            rows = functional.silu(functional.linear(rows, self.weight[hit[0]]))
        out.index_add_(0, places, self.spoil(rows, out) * weights[places, slots, None])
    return out


def sorted_rows(x, chosen):
    counts = chosen.flatten().float().histc(EXPERTS, 0, EXPERTS - 1).long()
    places = chosen.flatten().argsort().div(CHOSEN, rounding_mode="trunc")
    return x[places], places, counts


def by_counts(self, x, chosen, weights):
    rows, places, counts = sorted_rows(x, chosen)
    parts = [part @ self.weight[e].T for e, part in enumerate(rows.split(counts.tolist()))]
    return x.index_add(0, places, torch.cat(parts))


def by_bounds(self, x, chosen, weights):
    """The first expert's rows are left out."""
    rows, places, counts = sorted_rows(x, chosen)
    out, bounds = torch.ones_like(rows), counts.cumsum(0)
    for e in range(EXPERTS - 1):
        out[bounds[e] : bounds[e + 1]] = rows[bounds[e] : bounds[e + 1]] @ self.weight[e]
    return x.index_add(0, places, out)


class Looping(torch.nn.Module):
    def __init__(self, loops, spoil=lambda rows, out: rows):
        super().__init__()
        self.loops, self.spoil = loops, spoil
        self.router = torch.nn.Linear(WIDTH, EXPERTS)
        count = EXPERTS - (loops == [by_bounds])  # which needs none for the first expert
        self.weight = torch.nn.Parameter(0.05 * torch.randn(count, WIDTH, WIDTH))

    def forward(self, states):
        x = states.view(-1, WIDTH)
        weights, chosen = self.router(x).softmax(-1).topk(CHOSEN)
        for loop in self.loops:
            x = loop(self, x, chosen, weights)
        return x.view(states.shape)


def with_mlp(*arguments):
    model = small("llama")
    model.model.layers[0].mlp = Looping(*arguments).requires_grad_(False)
    return model.eval()


@pytest.mark.parametrize("loops", [[by_mask, by_counts], [by_bounds]])
def test_loops_over_experts_become_grouped_linears(loops):
    model = with_mlp(loops)
    fast = tensorweld.compile(model)
    with recording() as report:
        ours = architectures.generated(fast)
    torch.testing.assert_close(ours, architectures.generated(model), **CLOSE)
    assert report.formed["grouped_linear"] == len(loops) and not report.fallbacks, report
    assert tensorweld.stats(fast).graphs == 1


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda rows, out: rows.softmax(0), "calls softmax on the tokens of one expert"),
        (lambda rows, out: rows[1:], "calls __getitem__ on the tokens of one expert"),
        (lambda rows, out: rows.mul_(2), "writes to the tokens of one expert"),
        (lambda rows, out: rows if rows.numel() > 1 else 0, "how many tokens an expert gets"),
        (lambda rows, out: (out.mul_(2), rows)[1], "mul_ once for each expert that has a token"),
    ],
)
def test_a_loop_that_is_not_row_by_row_is_not_traced(spoil, reason):
    with pytest.raises(Untraceable, match=reason):
        find_cache_layout(with_mlp([by_mask], spoil), FORM)


def miniature(name, monkeypatch, **changes):
    monkeypatch.setitem(miniatures.CHANGES, name, miniatures.CHANGES.get(name, {}) | changes)
    return miniatures.build(name)


def assert_file_matches(model, folder, reason):
    path, ids = exported(model, folder), tokens(1, 9)
    loaded = tensorweld.load(path)
    want = model.generate(ids, output_logits=True, return_dict_in_generate=True, **GREEDY)
    torch.testing.assert_close(torch.tensor(loaded.logits(ids)), want.logits[0], **CLOSE)
    assert torch.equal(loaded.generate(ids, **GREEDY), want.sequences)
    assert reason in loaded.stats().unpaged_reason
    return path


def test_code_that_needs_the_caches_length_gets_an_exact_capacity(monkeypatch, tmp_path):
    model = miniature("gpt_neo", monkeypatch, attention_types=[[["local"], 1]], num_layers=1)
    fast = tensorweld.compile(model)
    torch.testing.assert_close(*map(architectures.generated, (fast, model)), **CLOSE)
    assert tensorweld.stats(fast).graphs == 1
    path = assert_file_matches(model, tmp_path, "exact length")
    assert "index" in refusal(path, {"input_ids": tokens(1, 4)}, "--size", "capacity=8")


def test_a_branch_on_an_empty_cache_is_not_exported():
    class Branching(torch.nn.Module):
        def forward(self, hidden_states, past_key_values, **_):
            return (hidden_states if past_key_values.get_seq_length() > 0 else -hidden_states), None

    model = small("llama", num_hidden_layers=2)
    model.model.layers[1].self_attn = Branching()
    model.model.layers = model.model.layers[::-1]  # so that it asks before any token is added
    with pytest.raises(Untraceable, match="another branch when its cache is empty"):
        Step(model, with_sources=False)


def test_a_model_without_a_cache_is_replayed(monkeypatch, tmp_path):
    """It also asserts on a count of its tokens, and appends one of its own."""
    model = miniature("xlm", monkeypatch, n_layers=1)
    assert_file_matches(model, tmp_path, "exact length")
    with pytest.raises(Untraceable, match="only a decoder's last logits"):
        Step(model, all_logits=True)


def test_a_file_slides_a_window_that_only_the_cache_knows(monkeypatch, tmp_path):
    model = miniature("moshi", monkeypatch, num_hidden_layers=1, initializer_range=0.2)
    assert_file_matches(model, tmp_path, "window")


def test_a_mask_that_is_known_selects_without_a_look_at_it(monkeypatch):
    model = miniature("xmod", monkeypatch, num_hidden_layers=1, languages=["de_DE", "en_XX"])
    with recording() as report:
        ours = tensorweld.compile(model)(tokens(2, 5)).logits
    torch.testing.assert_close(ours, model(tokens(2, 5)).logits, **CLOSE)
    assert not report.fallbacks


ONE_LAYER = {
    "zaya": dict(num_hidden_layers=1, layer_types=["hybrid"]),
    "xlstm": dict(num_hidden_layers=1, num_blocks=1),
    "zamba": dict(num_hidden_layers=2, layers_block_type=["hybrid"] * 2),
}


@pytest.mark.parametrize("name", ONE_LAYER)
def test_eager_and_compiled_calls_share_states_of_other_kinds(name, monkeypatch):
    """The model's own code computes them, its own class holds them, or they are stacked."""
    eager, ids = miniature(name, monkeypatch, **ONE_LAYER[name]), tokens(2, 12)
    keyword = "cache_params" if name == "xlstm" else "past_key_values"
    fast, logits = tensorweld.compile(eager), []
    cache = None if name == "xlstm" else DynamicCache(config=eager.config)
    for model, piece in zip((fast, eager, fast, fast), ids.split([6, 1, 1, 4], 1), strict=True):
        output = model(piece, use_cache=True, **{keyword: cache})
        logits.append(output.logits)
        cache = copy.deepcopy(output[keyword])
    torch.testing.assert_close(torch.cat(logits, 1), eager(ids).logits, **CLOSE)
    assert tensorweld.stats(fast).graphs == 1
    with pytest.raises(tensorweld.OptionError, match="recurrent state"):
        tensorweld.compile(eager, speculate="lookup")


def test_a_state_that_does_not_start_as_zeros_is_not_traced(monkeypatch):
    model = miniature("zaya", monkeypatch, attention_bias=True, **ONE_LAYER["zaya"])
    with pytest.raises(Untraceable, match="may not start as zeros"):
        find_cache_layout(model, FORM)
