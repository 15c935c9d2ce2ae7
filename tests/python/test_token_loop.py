"""generate() runs a loop of ours, which must give what Transformers' own does."""

import itertools
import sys
from unittest import mock

import pytest
import tensorweld
import torch
from checks import F32
from models import build, tokens
from tensorweld import _native
from tensorweld._runtime.weights import describe
from tensorweld._transformers.next_step import Steps
from transformers import DynamicCache, LogitsProcessorList, StoppingCriteriaList

NEW = 12


@pytest.fixture
def model():
    return build("llama", F32, num_hidden_layers=2, initializer_range=0.1)


def short_cuts():
    return mock.patch.object(Steps, "__call__", autospec=True, side_effect=Steps.__call__)


class Streamer:
    def __init__(self, at_token=lambda count: None):
        self.seen, self.at_token = [], at_token

    def put(self, value):
        self.seen.append(value)
        self.at_token(len(self.seen) - 1)

    def end(self):
        self.seen.append(torch.tensor(-1))


def generate(model, **settings):
    torch.manual_seed(0)
    mask = torch.tensor([[1] * 5, [0, 0, 1, 1, 1], [1] * 5])
    usual = dict(attention_mask=mask, max_new_tokens=NEW, eos_token_id=None, pad_token_id=0)
    prompts = {} if "inputs_embeds" in settings else dict(input_ids=tokens(3, 5))
    return model.generate(**prompts, **usual | dict(do_sample=False) | settings)


def ends_of(model):
    """Tokens that end two of the sequences at different steps."""
    answers = generate(model)[:, 5:]
    return [int(answers[0, 3]), int(answers[2, 7])]


def stop_by_row(ids, scores, **_):
    return torch.arange(3) + 9 <= ids.shape[1]


def in_doubles(ids, scores):
    return scores.double() * 0 + torch.arange(scores.shape[1]).double() % 7 * 1e-60


SETTINGS = {
    "greedy": lambda m: {},
    "no mask": lambda m: dict(attention_mask=None),
    "a cache that grows": lambda m: dict(max_new_tokens=300),
    "drawn": lambda m: dict(do_sample=True, temperature=0.8, top_p=0.9, num_return_sequences=2),
    "penalised": lambda m: dict(repetition_penalty=1.5, no_repeat_ngram_size=2),
    "ends": lambda m: dict(eos_token_id=ends_of(m), pad_token_id=1),
    "ends without padding": lambda m: dict(eos_token_id=ends_of(m), pad_token_id=None),
    "a criterion": lambda m: dict(stopping_criteria=StoppingCriteriaList([stop_by_row])),
    "ties in doubles": lambda m: dict(logits_processor=LogitsProcessorList([in_doubles])),
    "ties": lambda m: dict(logits_processor=LogitsProcessorList([lambda _, s: s.clamp(max=0)])),
    "guidance": lambda m: dict(guidance_scale=2.0),
    "positions": lambda m: dict(position_ids=torch.arange(5).expand(3, 5) * 2),
    "embeddings": lambda m: dict(inputs_embeds=m.get_input_embeddings()(tokens(3, 5)).detach()),
    "chunks": lambda m: dict(prefill_chunk_size=2),
}


@pytest.mark.filterwarnings("error:tensorweld")
@pytest.mark.parametrize("name", SETTINGS)
def test_the_answer_and_the_stream_are_those_of_transformers(model, name):
    settings, streams = SETTINGS[name](model), (Streamer(), Streamer())
    expected = generate(model, streamer=streams[0], **settings)
    with short_cuts() as taken:
        answer = generate(tensorweld.compile(model), streamer=streams[1], **settings)
    torch.testing.assert_close(answer, expected)
    torch.testing.assert_close(streams[1].seen, streams[0].seen)
    assert taken.call_count >= len(streams[0].seen) - 7 > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_greedy_choice_is_pytorchs(dtype):
    torch.manual_seed(0)
    nans = torch.tensor([0x7FC1, 0x7FFF, -1], dtype=torch.int16).view(dtype)
    special = torch.cat([torch.tensor([-torch.inf, -1, -0.0, 0, torch.inf], dtype=dtype), nans])
    for width in (1, 255, 256, 700):
        drawn = torch.randn(50, 2, width).to(dtype)
        cases = [drawn, -drawn.abs(), drawn.round(), drawn[::2, :, : width // 2 + 1]]
        cases += [special[torch.randint(end, (50, 1, width))] for end in range(1, len(special) + 1)]
        for logits in cases:
            assert _native.last_argmax(describe(logits)) == logits[:, -1].argmax(-1).tolist()
    assert _native.last_argmax(describe(drawn.float())) is None
    assert _native.last_argmax(describe(drawn[..., ::2])) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_logits_give_the_tokens_of_transformers_loop(dtype):
    fast = tensorweld.compile(build("llama", dtype, num_hidden_layers=2, initializer_range=0.1))
    assert torch.equal(generate(fast), generate(fast, return_dict_in_generate=True).sequences)


def test_a_given_cache_goes_on(model):
    answers = []
    for each in (model, tensorweld.compile(model)):
        cache, settings = DynamicCache(), dict(max_new_tokens=NEW, do_sample=False)
        first = each.generate(tokens(1, 5), past_key_values=cache, **settings)
        longer = torch.cat([first, tokens(1, 3)], 1)
        answers.append(each.generate(longer, past_key_values=cache, **settings))
        assert cache.get_seq_length() == answers[-1].shape[1] - 1
    assert torch.equal(*answers)


def negate_logits(module, args, output):
    output.logits = -output.logits


def negate_forward(model):
    forward = model.forward

    def negated(**kwargs):
        output = forward(**kwargs)
        negate_logits(model, (), output)
        return output

    model.forward = negated


CHANGES = {
    "a weight": lambda m: m.lm_head.weight.data.neg_(),
    "an attribute": lambda m: setattr(m.model.layers[0].input_layernorm, "variance_epsilon", 9.0),
    "a hook": lambda m: m.register_forward_hook(negate_logits),
}


def as_a_constraint(at_token):
    def allowed(row, ids):
        if row == 0:
            at_token(len(ids) - 5)
        return list(range(64))

    return dict(prefix_allowed_tokens_fn=allowed)


def as_a_processor(at_token):
    def process(ids, scores):
        at_token(ids.shape[1] - 5)
        return scores

    return dict(logits_processor=LogitsProcessorList([process]))


def as_a_criterion(at_token):
    def stops(ids, scores, **_):
        at_token(ids.shape[1] - 5)
        return torch.zeros(len(ids), dtype=torch.bool)

    return dict(stopping_criteria=StoppingCriteriaList([stops]))


CALLERS = {
    "a streamer": lambda at_token: dict(streamer=Streamer(at_token)),
    "a constraint": as_a_constraint,
    "a processor": as_a_processor,
    "a criterion": as_a_criterion,
}


@pytest.mark.parametrize(
    ("name", "caller"),
    [*((name, "a streamer") for name in CHANGES), *(("a weight", c) for c in [*CALLERS][1:])],
)
def test_a_change_between_two_tokens_is_followed(name, caller):
    answers = []
    for wrap in (lambda each: each, tensorweld.compile):
        model = wrap(build("llama", F32, num_hidden_layers=2, initializer_range=0.1))
        plain = generate(model, **CALLERS[caller](lambda count: None))
        change = CALLERS[caller](lambda count, model=model: count == 6 and CHANGES[name](model))
        answers.append(generate(model, **change))
        assert not torch.equal(answers[-1], plain)
    assert torch.equal(*answers)


def free_a_weight(model):
    model.lm_head.weight.data = -model.lm_head.weight.data


@pytest.mark.parametrize(
    ("change", "steps"),
    [(CHANGES["a weight"], 16), (CHANGES["an attribute"], 16), (free_a_weight, 4)],
)
def test_a_change_from_outside_the_loop_is_followed_in_time(model, change, steps):
    """It comes as another thread's would, before the fourth short cut."""
    fast = tensorweld.compile(build("llama", F32, num_hidden_layers=2, initializer_range=0.1))
    step, calls = Steps.__call__, itertools.count(1)

    def disturbed(*arguments):
        if next(calls) == 4:
            change(fast)
        return step(*arguments)

    plain = generate(model, max_new_tokens=24)
    with mock.patch.object(Steps, "__call__", disturbed):
        answer = generate(fast, max_new_tokens=24)
    in_time = Streamer(lambda count: count == 1 + steps and change(model))
    assert torch.equal(answer, generate(model, max_new_tokens=24, streamer=in_time))
    assert not torch.equal(answer, plain)


def shift_positions(model):
    prepare = model.prepare_inputs_for_generation

    def shifted(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | {"position_ids": inputs["position_ids"] * 3}

    model.prepare_inputs_for_generation = shifted


@pytest.mark.parametrize("change", [CHANGES["a hook"], negate_forward, shift_positions])
def test_code_round_the_step_runs_at_each_token(model, change):
    fast = tensorweld.compile(build("llama", F32, num_hidden_layers=2, initializer_range=0.1))
    plain = generate(model)
    change(model)
    change(fast)
    assert torch.equal(generate(fast), generate(model))
    assert not torch.equal(generate(model), plain)


@pytest.mark.parametrize("settings", [dict(num_beams=2), dict(use_cache=False)])
def test_other_ways_to_generate_keep_transformers_loop(model, settings):
    with short_cuts() as taken:
        answer = generate(tensorweld.compile(model), **settings)
    assert torch.equal(answer, generate(model, **settings)) and not taken.called


def test_a_later_transformers_keeps_its_loop(model, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.99.0")
    with short_cuts() as taken:
        answer = generate(tensorweld.compile(model))
    assert torch.equal(answer, generate(model)) and not taken.called
