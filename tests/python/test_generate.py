"""tensorweld.compile(model): an unchanged generate(), and a model that still behaves like one."""

import copy
import gc

import pytest
import tensorweld
import torch
from checks import F32
from models import build, tokens
from tensorweld._transformers.fast_path import CACHE_KEYWORDS
from transformers import DynamicCache, StaticCache


@pytest.fixture(scope="module")
def pair():
    """It has layers with a sliding window and layers without."""
    kinds = ["sliding_attention", "full_attention", "sliding_attention"]
    model = build("gemma3", F32, layer_types=kinds, initializer_range=0.1)
    model.generation_config.eos_token_id = None
    return model, tensorweld.compile(model)


def small():
    model = build("llama", F32, num_hidden_layers=1)
    return model, tensorweld.compile(model)


def assert_same_tokens(pair, *args, **kwargs):
    results = []
    for model in pair:
        torch.manual_seed(3)
        results.append(model.generate(*args, **kwargs))
    assert torch.equal(*results)
    return results[0]


def test_no_length_compiles_anything_after_the_first_call():
    model = build("mistral", F32, initializer_range=0.1)
    model.generation_config.eos_token_id = None
    pair = model, tensorweld.compile(model)
    # The first has no decode step; the last passes the window and outgrows the cache's room.
    for batch, prompt, new in ((1, 1, 1), (1, 2, 3), (1, 40, 1), (3, 7, 20), (1, 200, 70)):
        assert_same_tokens(pair, tokens(batch, prompt), max_new_tokens=new)
        assert tensorweld.stats(pair[1]).graphs == 1
    assert not torch._dynamo.utils.counters["stats"]


def test_a_left_padded_batch(pair):
    ids, mask = tokens(3, 20), torch.ones(3, 20, dtype=torch.long)
    mask[0, :18] = mask[1, :5] = 0
    assert_same_tokens(pair, ids * mask, attention_mask=mask, max_new_tokens=24)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.8, "top_k": 20, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2, "repetition_penalty": 1.3},
        {"num_beams": 3},
        {"prompt_lookup_num_tokens": 3},
        {"use_cache": False},
        {"prefill_chunk_size": 4},
    ],
)
def test_ways_of_decoding(pair, settings):
    assert_same_tokens(pair, tokens(1, 5).repeat(1, 2), max_new_tokens=12, **settings)


def test_a_streamer_gets_each_token(pair):
    class Collector(list):
        put = list.append

        def end(self):
            self.append(None)

    streamed, ids = Collector(), tokens(1, 4)
    answer = pair[1].generate(ids, max_new_tokens=5, streamer=streamed)
    assert streamed[-1] is None
    assert torch.cat([each.flatten() for each in streamed[:-1]]).tolist() == answer[0].tolist()


@pytest.mark.filterwarnings("error:tensorweld")
def test_a_cache_passes_between_the_eager_and_the_compiled_model(pair):
    model, fast = pair
    ids, cache = tokens(2, 40), DynamicCache(config=model.config)
    want = model(ids).logits
    for runner, start, end in ((model, 0, 20), (fast, 20, 25), (model, 25, 30), (fast, 30, 40)):
        fork = copy.deepcopy(cache)
        for each in (fork, cache):
            got = runner(ids[:, start:end], past_key_values=each).logits
            torch.testing.assert_close(got, want[:, start:end], rtol=1e-4, atol=1e-4)


@pytest.mark.filterwarnings("ignore:tensorweld falls back")
def test_the_forms_of_a_call():
    model, fast = small()
    ids = tokens(2, 6)
    calls = [
        {"inputs_embeds": model.model.embed_tokens(ids)},
        {"input_ids": ids.int(), "logits_to_keep": 3},
        {"input_ids": ids, "position_ids": torch.tensor([[0, 1, 2, 0, 1, 2]]), "use_cache": False},
        {"input_ids": ids, "labels": ids, "output_hidden_states": True},
    ]
    for call in calls:
        got, want = fast(**call), model(**call)
        assert type(got) is type(want) and list(got) == list(want)
        for key in got.keys() - set(CACHE_KEYWORDS):
            torch.testing.assert_close(got[key], want[key])
    static = [{"past_key_values": StaticCache(model.config, max_cache_len=9)} for _ in range(2)]
    torch.testing.assert_close(fast(ids, **static[0]).logits, model(ids, **static[1]).logits)
    assert isinstance(fast(ids, return_dict=False), tuple)
    assert tensorweld.stats(fast).left_fast_path == (
        "its position_ids may mark sequences packed into one row",
        "the call has the argument labels",
        "its cache is a StaticCache, no plain DynamicCache",
    )


def test_a_copy_has_weights_of_its_own():
    (model, fast), ids = small(), tokens(1, 5)
    other = copy.deepcopy(fast)
    other.lm_head.weight.zero_()
    assert not other(ids).logits.any()
    torch.testing.assert_close(fast(ids).logits, model(ids).logits)


def test_memory_is_one_packed_copy_and_does_not_creep():
    model = build("llama", vocab_size=4096)
    model.generation_config.eos_token_id = None
    fast = tensorweld.compile(model)
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    held = []
    with torch.inference_mode():
        for _ in range(3):
            fast.generate(tokens(1, 30), max_new_tokens=100)
            held.append(tensorweld.stats(fast))
    plain = sum(linear.weight.nbytes for linear in linears)
    assert 0.75 * plain < held[0].packed_bytes <= plain
    assert held[0] == held[1] == held[2]


@pytest.mark.filterwarnings("ignore:tensorweld falls back")
def test_packed_weights_go_with_the_compiled_model():
    model, fast = small()
    fast(tokens(1, 5), labels=tokens(1, 5))  # through Dynamo, whose caches outlive it
    engine = fast.forward.engine
    assert tensorweld.stats(fast).packed_bytes > 0
    del fast
    gc.collect()
    assert tensorweld._native.engine_facts(engine.handle)[2] == 0 and model.lm_head.weight.any()


def test_bad_calls_are_named_and_leave_the_model_usable():
    (model, fast), ids = small(), tokens(2, 5)
    cache = fast(ids).past_key_values
    with pytest.raises(IndexError, match="index 600 is out of range for an axis of size 509"):
        fast(torch.tensor([[1], [600]]), past_key_values=cache)
    with pytest.raises(ValueError, match="holds 2 sequences, but 1 are given"):
        fast(ids[:1], past_key_values=cache)
    assert cache.get_seq_length() == 5
    got = fast(ids, past_key_values=cache).logits
    torch.testing.assert_close(got, model(ids.repeat(1, 2)).logits[:, 5:])
    model.requires_grad_(True)
    with pytest.raises(RuntimeError, match="inference only"):
        fast(ids)
