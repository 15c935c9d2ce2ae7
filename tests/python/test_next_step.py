"""A decode step after another takes a short cut, which must notice all that the long way does."""

import gc
import weakref
from unittest import mock

import pytest
import tensorweld
import torch
from checks import F32
from models import build, tokens
from tensorweld._transformers.step_call import CallReader
from transformers import DynamicCache

PROMPT = 4


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


class Pair:
    """The eager model and the compiled one, each with a cache, after a prompt and three steps."""

    def __init__(self):
        self.model = build("llama", F32, num_hidden_layers=2, initializer_range=0.1)
        self.fast = tensorweld.compile(self.model)
        self.caches = [DynamicCache(), DynamicCache()]
        self.mask, self.batch, self.shift, self.calls = (
            torch.ones(2, 512, dtype=torch.long),
            2,
            0,
            0,
        )
        for count in (PROMPT, 1, 1, 1):
            self.step(count)

    def step(self, count=1):
        past, self.calls = self.caches[1].get_seq_length(), self.calls + 1
        ids = tokens(self.batch, count, seed=self.calls)
        given = dict(
            attention_mask=self.mask[: self.batch, : past + count],
            position_ids=torch.arange(past, past + count)[None] + self.shift,
        )
        ours, theirs = (
            each(ids, past_key_values=cache, **given)
            for each, cache in zip((self.fast, self.model), self.caches, strict=True)
        )
        torch.testing.assert_close(ours.logits, theirs.logits, rtol=1e-4, atol=1e-4)
        assert ours.past_key_values is self.caches[0]
        assert self.caches[0].get_seq_length() == past + count
        return ours.logits

    def on_caches(self, change):
        for cache in self.caches:
            change(cache)


def long_ways():
    return mock.patch.object(CallReader, "read", autospec=True, side_effect=CallReader.read)


def test_only_a_step_that_grows_the_cache_goes_the_long_way():
    pair, capacities = Pair(), set()
    with long_ways() as read:
        for _ in range(300):
            capacities.add(pair.caches[0].layers[0].buffers[0].shape[2])
            pair.step()
    assert len(capacities) > 1 and read.call_count == len(capacities) - 1


def test_a_step_leaves_earlier_logits_alone():
    pair = Pair()
    logits = pair.step()
    kept = logits.clone()
    pair.step()
    assert torch.equal(logits, kept)


def transpose(weight):
    weight.data = weight.data.t()


def keep_one_sequence(pair):
    pair.on_caches(lambda cache: cache.batch_select_indices(torch.tensor([1])))
    pair.batch = 1


def begin_other_caches(pair):
    pair.caches = [DynamicCache(), DynamicCache()]


CHANGES = {
    "a counted write": lambda p: p.model.lm_head.weight[7, 5:9].add_(3),
    "an uncounted write": lambda p: p.model.lm_head.weight.data.mul_(2),
    "a weight's strides": lambda p: transpose(p.model.model.layers[0].self_attn.o_proj.weight),
    "an attribute": lambda p: setattr(p.model.model.norm, "variance_epsilon", 1.0),
    "padding": lambda p: p.mask[0, 1:3].zero_(),
    "positions": lambda p: setattr(p, "shift", 9),
    "a crop": lambda p: p.on_caches(lambda cache: cache.crop(-2)),
    "a write to the keys": lambda p: p.on_caches(lambda cache: cache.layers[1].keys.mul_(2)),
    "the layers' order": lambda p: p.on_caches(lambda cache: cache.layers.reverse()),
    "the beams": lambda p: p.on_caches(lambda cache: cache.reorder_cache(torch.tensor([1, 0]))),
    "the batch": keep_one_sequence,
    "other caches": begin_other_caches,
    "two tokens": lambda p: p.step(2),
}


@pytest.mark.filterwarnings("error:tensorweld")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_followed(change):
    pair = Pair()
    CHANGES[change](pair)
    for _ in range(3):
        pair.step()


def test_a_hook_that_is_added_between_two_steps_runs():
    pair = Pair()
    pair.model.model.norm.register_forward_hook(lambda module, args, output: output * 2)
    with pytest.warns(UserWarning, match="forward hook"):
        pair.step()


def test_the_cache_goes_with_its_owner():
    pair = Pair()
    buffer = weakref.ref(pair.caches[0].layers[0].buffers[0])
    pair.caches.clear()
    gc.collect()
    assert buffer() is None
