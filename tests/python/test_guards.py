"""Whatever the fast path assumes is guarded: the answer follows a change, or a warning names it."""

import contextvars
import copy
import dataclasses
import pickle
import sys
import types
import warnings

import numpy as np
import pytest
import tensorweld
import torch
from checks import F32
from models import build, logits_by_step, tokens
from tensorweld._compile.dynamo_path import DynamoPath
from tensorweld._transformers import decoder as _decoder
from torch.nn.utils import parametrize
from transformers import DynamicCache, LlamaForSequenceClassification
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

CLOSE = dict(rtol=1e-4, atol=1e-4)
IDS = tokens(2, 6)
SCALE = 1.0
SEEN = []
SHIFT = contextvars.ContextVar("shift", default=0.0)

pytestmark = pytest.mark.filterwarnings("error:tensorweld")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def small(name="llama", layers=1, **changes):
    model = build(name, F32, num_hidden_layers=layers, initializer_range=0.1, **changes)
    return model, tensorweld.compile(model)


def layer_of(model):
    return model.model.layers[0]


def assert_same(fast, model, *args, **kwargs):
    torch.testing.assert_close(fast(*args, **kwargs).logits, model(*args, **kwargs).logits, **CLOSE)


def assert_follows(fast, model, change):
    before = fast(IDS).logits
    change()
    want = model(IDS).logits
    assert want.shape != before.shape or not torch.allclose(want, before, **CLOSE)
    torch.testing.assert_close(fast(IDS).logits, want, **CLOSE)


@pytest.mark.parametrize("implementation", ["sdpa", "eager"])
def test_a_mask_with_four_axes_is_an_input_of_the_one_graph(implementation):
    model, fast = small(attn_implementation=implementation)
    caches = [DynamicCache(), DynamicCache()]
    for past, count in ((0, 5), (5, 3), (8, 1)):
        mask = torch.rand(2, 1, count, past + count) < 0.6
        mask[..., 0] = True
        if implementation == "eager":
            mask = torch.where(mask, torch.randn(mask.shape), torch.finfo(F32).min)
        ours, theirs = (
            each(tokens(2, count), attention_mask=mask, past_key_values=cache).logits
            for each, cache in zip((fast, model), caches, strict=True)
        )
        torch.testing.assert_close(ours, theirs, **CLOSE)
    assert tensorweld.stats(fast).graphs == 1
    with pytest.raises(UserWarning, match="another size than its cache"):
        fast(tokens(2, 1), attention_mask=mask, past_key_values=caches[0])


class Scaled(torch.nn.SiLU):
    """Its factor comes from wherever people keep a setting."""

    shared = 1.0

    def __init__(self):
        super().__init__()
        self.settings, self.plain = {"factors": [1.0]}, torch.ones(())

    def forward(self, x):
        return super().forward(x) * self.settings["factors"][0] * self.plain * self.shared * SCALE


# The model


def step_fused_optimiser(model):
    optimiser = torch.optim.AdamW(model.requires_grad_(True).parameters(), 0.01, fused=True)
    with torch.enable_grad():
        model(IDS, labels=IDS).loss.backward()
    optimiser.step()


WEIGHT_CHANGES = {
    "counted": lambda m: layer_of(m).self_attn.k_proj.weight.mul_(9),
    "whole": lambda m: layer_of(m).mlp.up_proj.weight.data.mul_(2),
    "row": lambda m: m.lm_head.weight.data[200].fill_(1),
    "column": lambda m: layer_of(m).mlp.down_proj.weight.numpy()[:, 301].fill(1),
    "block": lambda m: layer_of(m).mlp.down_proj.weight.data[:32, 200:230].fill_(1),
    "parametrised": lambda m: parametrize.register_parametrization(
        layer_of(m).mlp.up_proj, "weight", torch.nn.Softsign()
    ),
    "parameter": lambda m: setattr(m.lm_head, "weight", m.model.embed_tokens.weight),
    "optimiser": step_fused_optimiser,
    "dtype": lambda m: m.bfloat16().float(),
    "vocabulary": lambda m: m.resize_token_embeddings(520, mean_resizing=False),
}


@pytest.mark.parametrize("change", WEIGHT_CHANGES)
def test_a_change_to_a_weight_is_followed(change):
    model, fast = small()
    assert_follows(fast, model, lambda: WEIGHT_CHANGES[change](model))


def test_a_write_under_inference_mode_is_followed():
    with torch.inference_mode():
        model, fast = small()
        assert_follows(fast, model, lambda: model.lm_head.weight[77].mul_(5))


def test_a_merge_between_two_steps_is_followed():
    model, fast = small()
    caches = [each(IDS).past_key_values for each in (fast, model)]
    layer_of(model).mlp.down_proj.weight.data.add_(0.1)
    got, want = (
        m(IDS[:, :1], past_key_values=c) for m, c in zip((fast, model), caches, strict=True)
    )
    torch.testing.assert_close(got.logits, want.logits, **CLOSE)


def test_each_generate_looks_at_the_weights():
    model, fast = small()
    first = fast.generate(IDS, max_new_tokens=2, return_dict_in_generate=True)
    model.lm_head.weight.data[200].fill_(1)
    settings = dict(max_new_tokens=1, return_dict_in_generate=True, output_logits=True)
    got, want = (
        m.generate(first.sequences, past_key_values=fork(first.past_key_values), **settings).logits
        for m in (fast, model)
    )
    torch.testing.assert_close(got, want, **CLOSE)


def test_refresh_follows_a_write_to_one_element():
    model, fast = small()
    assert_follows(fast, model, lambda: (model.lm_head.weight.data[9, 50].add_(9), fast.refresh()))


def test_settings_are_followed_wherever_they_are_kept(monkeypatch):
    model, fast = small()
    layer_of(model).mlp.act_fn = scaled = Scaled()
    for change in (
        lambda: setattr(model.model.norm, "variance_epsilon", 0.5),
        lambda: scaled.settings["factors"].insert(0, 2.0),
        lambda: scaled.plain.fill_(0.5),
        lambda: setattr(scaled, "plain", torch.tensor(3.0)),
        lambda: monkeypatch.setattr(Scaled, "shared", 0.25),
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 3.0),
        lambda: setattr(scaled, "shared", 1.0),
    ):
        assert_follows(fast, model, change)


@dataclasses.dataclass(slots=True)
class Slots:
    shift: float = 0.0


class Defaults:
    shift = 0.0


class Shifted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.slots, self.defaults, self.scalar = Slots(), Defaults(), np.float32(0)
        self.array = np.zeros(1, np.float32)

    def forward(self, x):
        shift = self.slots.shift + self.defaults.shift + SHIFT.get()
        return x + shift + self.scalar + torch.tensor(self.array.tolist())


def test_settings_are_followed_whatever_their_type(monkeypatch):
    model, fast = small()
    layer_of(model).mlp.act_fn = shifted = Shifted()
    for change in (
        lambda: setattr(shifted, "scalar", np.float32(1)),
        lambda: shifted.array.fill(1),
        lambda: setattr(shifted.slots, "shift", 1.0),
        lambda: monkeypatch.setattr(Defaults, "shift", 1.0),
        lambda: setattr(shifted.defaults, "shift", 2.0),
        lambda: SHIFT.set(SHIFT.get() + 1),
        lambda: monkeypatch.setattr(Shifted.forward, "__code__", (lambda self, x: x).__code__),
    ):
        assert_follows(fast, model, change)


def test_patched_code_is_followed(monkeypatch):
    model, fast = small()
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]

    def sharper(module, query, *args, **kwargs):
        return sdpa(module, query * 3, *args, **kwargs)

    for change in (
        lambda: monkeypatch.setattr(modeling_llama, "rotate_half", torch.neg),
        lambda: monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", lambda self, x: x),
        lambda: monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", sharper),
    ):
        assert_follows(fast, model, change)


def test_an_attribute_of_the_outermost_module_is_read_from_either_model():
    model, fast = small("cohere")
    assert_follows(fast, model, lambda: setattr(model, "logit_scale", 2.0))
    fast.logit_scale = 6.0
    torch.testing.assert_close(fast(IDS).logits, 3 * model(IDS).logits, **CLOSE)


def test_dropout_ends_with_training_mode():
    model, fast = small()
    layer_of(model).mlp.act_fn = torch.nn.Dropout(0.5)
    assert not torch.equal(fast(IDS).logits, fast(IDS).logits)
    assert_same(fast.eval(), model, IDS)


def test_what_no_step_reads_compiles_nothing():
    model, fast = small()
    fast(IDS)
    layer_of(model).note = "mine"
    model(IDS, output_hidden_states=True)  # which leaves hooks of Transformers' own
    assert_same(fast, model, IDS, tokenizer=object(), output_attentions=False, use_cache=None)
    assert (tensorweld.stats(fast).graphs, tensorweld.stats(fast).left_fast_path) == (1, ())


@pytest.mark.parametrize(
    "steer",
    [
        lambda x, y: y + 1 if x.shape[1] == 1 else y,
        lambda x, y: y * (4 if x.shape[1] == 1 else 1),
        lambda x, y: x if x.shape[1] == 1 else y,
    ],
)
def test_a_branch_for_one_token_is_taken(steer):
    class Steering(torch.nn.SiLU):
        def forward(self, x):
            return steer(x, super().forward(x))

    model, fast = small()
    layer_of(model).mlp.act_fn = Steering()
    torch.testing.assert_close(logits_by_step(fast, IDS, 4), logits_by_step(model, IDS, 4), **CLOSE)


def test_arguments_keep_their_dtype():
    model, fast = small()
    for positions in (torch.arange(6)[None], torch.arange(6)[None] / 4):
        assert_same(fast, model, IDS, position_ids=positions)


# Leaving the fast path


def test_hooks_run_whenever_they_are_added():
    model, fast = small()
    fast(IDS)
    mlp = layer_of(model).mlp
    everywhere = torch.nn.modules.module.register_module_forward_hook
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always")
        with mlp.register_forward_hook(lambda module, args, output: output * 2):
            assert_same(fast, model, IDS)
            with mlp.up_proj.register_forward_pre_hook(lambda module, args: args[0] * 3):
                assert_same(fast, model, IDS)
            with everywhere(lambda module, args, output: -output if module is mlp else None):
                assert_same(fast, model, IDS)
    reasons = ("model.layers.0.mlp has a forward hook", "a global forward hook is registered")
    assert tensorweld.stats(fast).left_fast_path == reasons
    ours = [str(each.message) for each in heard if "tensorweld" in str(each.message)]
    assert [message.rpartition(": ")[2] for message in ours] == list(reasons)

    graphs = tensorweld.stats(fast).graphs
    assert_same(fast, model, IDS)
    assert tensorweld.stats(fast).graphs == graphs


def test_a_keyword_that_matters_is_passed_on():
    model, fast = small()
    with pytest.warns(UserWarning, match="the call has the argument is_causal"):
        assert_same(fast, model, IDS, is_causal=False)


def attend_without_a_mask(model, monkeypatch):
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS, "mine", ALL_ATTENTION_FUNCTIONS["sdpa"])
    model.config._attn_implementation = "mine"


def close_over_a_module(model, _):
    forward = layer_of(model).mlp.forward
    layer_of(model).mlp.forward = types.MethodType(lambda _, x: forward(x), layer_of(model).mlp)


def replace_forward(model, _):
    forward = model.forward
    model.forward = lambda ids: forward(ids.flip(1))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (attend_without_a_mask, "its attention takes no mask"),
        (close_over_a_module, "reaches its weights by another way"),
        (replace_forward, "its forward was replaced"),
        (lambda model, _: model.model.layers.pop(0), "stays empty"),
    ],
)
def test_what_a_trace_would_get_wrong_is_refused(change, reason, monkeypatch):
    monkeypatch.setattr(DynamoPath, "__call__", lambda path, a, k: path._function(*a, **k))
    model, fast = small(layers=2)
    change(model, monkeypatch)
    with pytest.warns(UserWarning, match=reason):
        assert_same(fast, model, IDS)


def test_the_fast_path_returns_with_its_conditions(monkeypatch):
    general = []
    monkeypatch.setattr(DynamoPath, "__call__", lambda *call: general.append(call))
    model, fast = small(output_hidden_states=True)
    with pytest.warns(UserWarning, match="returns more than tensors"):
        fast(IDS)
    model.config.output_hidden_states = False
    assert_same(fast, model, IDS)
    assert len(general) == 1


def test_a_side_effect_happens_at_each_call_and_with_real_tensors():
    class Recorder(torch.nn.SiLU):
        def forward(self, x):
            SEEN.append(x)
            return super().forward(x)

    model, fast = small()
    layer_of(model).mlp.act_fn = Recorder()
    with pytest.warns(UserWarning, match="it changes a list"):
        fast(IDS)
    model(IDS)
    ours, theirs = SEEN
    torch.testing.assert_close(ours, theirs, **CLOSE)


# Caches


def fork(cache):
    other = copy.copy(cache)
    other.layers = [copy.copy(layer) for layer in cache.layers]
    return other


def branch(run, cache):
    other = fork(cache)
    run(IDS[:, :1], past_key_values=cache)
    run(IDS[:, 3:4], past_key_values=other)
    other.reset()


def rewind(run, cache):
    kept = [(layer, layer.keys, layer.values) for layer in cache.layers]
    run(IDS[:, :2], past_key_values=cache)
    for layer, keys, values in kept:
        layer.keys, layer.values = keys[:, :, 1:], values[:, :, 1:]


def store(run, cache):
    cache.layers = pickle.loads(pickle.dumps(cache)).layers


def edit(run, cache):
    cache.layers[1].values[:, :, 2] = 0


def transpose(run, cache):
    cache.layers[0].keys = cache.layers[0].keys.mT.contiguous().mT


@pytest.mark.parametrize("use", [branch, rewind, store, edit, transpose])
def test_a_cache_behaves_as_the_eager_one(use):
    logits = []
    for run in small(layers=2):
        cache = run(IDS).past_key_values
        use(run, cache)
        logits.append(run(IDS[:, 4:], past_key_values=cache).logits)
    torch.testing.assert_close(*logits, **CLOSE)


def test_a_cache_that_was_evicted_unevenly():
    def step(run):
        cache = run(IDS).past_key_values
        layer = cache.layers[1]
        layer.keys, layer.values = layer.keys[:, :, -4:], layer.values[:, :, -4:]
        return run(IDS[:, :1], past_key_values=cache).logits

    model, fast = small(layers=2)
    with pytest.warns(UserWarning, match="eagerly: the layers of its cache hold different numbers"):
        torch.testing.assert_close(step(fast), step(model), **CLOSE)
    with pytest.raises(ValueError, match="quantised: the layers of its cache hold different"):
        step(tensorweld.compile(model, quantize="w8a8"))


def test_a_window_that_only_the_cache_knows():
    model, fast = small(sliding_window=4)
    assert DynamicCache(config=model.config).is_sliding == [True]
    torch.testing.assert_close(logits_by_step(fast, IDS, 4), logits_by_step(model, IDS, 4), **CLOSE)


def test_a_cache_cropped_past_what_its_window_kept_is_refused():
    model, fast = small("mistral", sliding_window=4)
    cache = model(tokens(2, 9)).past_key_values
    fast(IDS[:, :1], past_key_values=cache)
    cache.crop(-3)
    with pytest.raises(ValueError, match="tokens that had left its window"):
        fast(IDS[:, :1], past_key_values=cache)


# Long prompts


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(_decoder, "_CHUNK_TOKENS", 16)


@pytest.mark.parametrize("keep", [0, 1, 20])
def test_a_prompt_in_chunks(short_chunks, keep):
    (model, fast), ids = small("mistral", 2), tokens(2, 50)
    mask = (torch.arange(51) >= torch.tensor([[0], [20]])).long()
    got, want = (m(ids, attention_mask=mask[:, :50], logits_to_keep=keep) for m in (fast, model))
    torch.testing.assert_close(got.logits[:, -30:], want.logits[:, -30:], **CLOSE)
    got, want = (
        m(ids[:, :1], attention_mask=mask, past_key_values=output.past_key_values).logits
        for m, output in ((fast, got), (model, want))
    )
    torch.testing.assert_close(got, want, **CLOSE)


def test_a_model_that_looks_ahead_reads_its_prompt_whole(short_chunks):
    class Centred(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(1, keepdim=True)

    model, fast = small()
    layer_of(model).mlp.act_fn = Centred()
    assert_same(fast, model, tokens(1, 50))


def test_a_classifier_reads_a_long_prompt_in_chunks(short_chunks, monkeypatch):
    model = LlamaForSequenceClassification(small()[0].config).eval()
    lengths, run = [], _decoder.Decoder._run

    def noting(decoder, state, traces, call, *rest):
        lengths.append(call.source.shape[1])
        return run(decoder, state, traces, call, *rest)

    monkeypatch.setattr(_decoder.Decoder, "_run", noting)
    ids = tokens(2, 48) * (torch.arange(48) < torch.tensor([[48], [9]]))
    assert_same(tensorweld.compile(model), model, ids, attention_mask=ids != 0)
    assert max(lengths) == 16


def test_memory_is_linear_in_the_prompt():
    fast, held = tensorweld.compile(build("llama", F32, num_hidden_layers=1)), []
    for length in (4096, 8192):
        fast(tokens(1, length), logits_to_keep=1)
        held.append(tensorweld.stats(fast).workspace_bytes)
    assert held[1] <= 2 * held[0]
