"""An exported model's settings, held against Transformers' `generate` and logits processors."""

import random
import warnings
from array import array

import pytest
import tensorweld
import torch
import transformers
from exporting import exported, small
from models import tokens
from tensorweld import _native
from tensorweld._files.generation_config import KEYS, Generation


@pytest.fixture(scope="module")
def model(small_decoder):
    return small_decoder


@pytest.fixture
def loaded(decoder_file):
    return tensorweld.load(decoder_file, threads=1)


def test_every_key_of_transformers_has_a_reading():
    assert {key for key in transformers.GenerationConfig().to_dict() if key[0] != "_"} <= KEYS


VOCABULARY = 300


def random_settings(draw):
    def some(count):
        return draw.sample(range(1, 12), count)

    choices = dict(
        temperature=[0.3, 1.7], top_k=[None, 1, 7, 200, 1000], top_p=[0.0, 0.4, 0.95],
        min_p=[0.01, 0.3], top_h=[0.3, 0.8], typical_p=[0.3, 0.9], epsilon_cutoff=[0.003, 0.9],
        eta_cutoff=[0.002, 0.2], repetition_penalty=[0.7, 1.6], encoder_repetition_penalty=[1.5],
        no_repeat_ngram_size=[1, 2, 3], encoder_no_repeat_ngram_size=[1, 2], min_length=[6],
        min_new_tokens=[0, 2], forced_bos_token_id=[20], forced_eos_token_id=[21, [22]],
        suppress_tokens=[[*some(3), 999]], begin_suppress_tokens=[some(3)],
        remove_invalid_values=[True], exponential_decay_length_penalty=[(1, 1.5)],
        bad_words_ids=[[some(1), some(2), some(2), [2]]],
        sequence_bias=[[[some(1), 2.5], [some(2), -3.0]], {tuple(some(2)): 4.0}],
    )  # fmt: skip
    chosen = {key: draw.choice(choices[key]) for key in draw.sample(sorted(choices), 5)}
    return chosen | dict(do_sample=True, eos_token_id=[2, 3], max_new_tokens=5)


def transformers_probabilities(model, settings, history, prompt_length, logits):
    config, _ = model._prepare_generation_config(None, **settings)
    model._prepare_special_tokens(config, True, "cpu")
    history = torch.tensor([history])
    prompt = history[:, :prompt_length]
    model._prepare_generated_length(config, True, True, "input_ids", prompt_length, prompt)
    processors = model._get_logits_processor(config, prompt_length, prompt, device="cpu")
    return processors(history, logits[None].clone()).softmax(-1)[0]


def test_the_sampler_gives_transformers_probabilities(model):
    draw, compared = random.Random(0), 0
    for _ in range(600):
        settings, prompt_length = random_settings(draw), draw.choice([1, 4, 30])
        history = [draw.randrange(1, 12) for _ in range(prompt_length + draw.randrange(5))]
        logits = torch.randn(VOCABULARY) * draw.choice([0.5, 3])
        logits[:12] += 2
        try:
            wanted = transformers_probabilities(model, settings, history, prompt_length, logits)
            torch.multinomial(wanted, 1)
        except (ValueError, RuntimeError):  # every token is ruled out
            continue
        sampler = Generation({}, settings, prompt_length).sampler(VOCABULARY)
        given = array("f", logits.tolist()).tobytes(), array("q", history).tobytes(), prompt_length
        token = _native.choose_token(sampler, *given)
        got = torch.tensor(array("f", _native.sampler_probabilities(sampler)))
        assert torch.allclose(got, wanted, atol=1e-6, rtol=1e-4) and wanted[token] > 0, settings
        compared += 1
    assert compared > 550


def test_a_config_and_a_call_give_transformers_tokens(model, loaded, decoder_file):
    tokenizer = transformers.AutoTokenizer.from_pretrained(decoder_file.with_name("source"))
    ids, saved = tokens(2, 7), loaded.generation_config
    ids[1, :3] = 0
    plain = model.generate(ids, max_new_tokens=10)
    first, second = plain[:, 7:].tolist()
    for settings in [
        dict(suppress_tokens=first[:2]),
        dict(begin_suppress_tokens=[first[0], second[1]]),
        dict(bad_words_ids=[first[1:3]]),
        dict(sequence_bias=[[first[2:4], -50.0]]),
        dict(eos_token_id=[first[1], second[5]]),
        dict(eos_token_id=first[1], min_new_tokens=4),
        dict(eos_token_id=first[1], min_length=11),
        dict(forced_eos_token_id=2),
        dict(repetition_penalty=0.2),
        dict(max_new_tokens=None, max_length=11),
        dict(max_time=0.0),
        dict(stop_strings=[f"w{first[2]} w{first[3]}", f"{second[6]}"]),
        dict(stop_strings=f"w{ids[0, -1]} w{first[0]}"),
        dict(stop_strings=[f"w{first[2]}", f"w{second[6]}"], eos_token_id=None),
        dict(pad_token_id=None),
        dict(eos_token_id=0),
    ]:
        settings = dict(max_new_tokens=10) | settings
        wanted = model.generate(ids, tokenizer=tokenizer, **settings)
        assert not torch.equal(wanted, plain), settings
        loaded.generation_config = saved
        assert torch.equal(loaded.generate(ids, tokenizer=tokenizer, **settings), wanted), settings
        loaded.generation_config = saved | settings
        assert torch.equal(loaded.generate(ids), wanted), settings
    loaded.generation_config = saved | dict(suppress_tokens=first, top_k=-1, top_p=1.5)
    assert torch.equal(loaded.generate(ids, max_new_tokens=10, suppress_tokens=None), plain)
    other = transformers.GenerationConfig(max_new_tokens=10, suppress_tokens=[])
    assert torch.equal(loaded.generate(ids, generation_config=other), plain)


def test_none_turns_top_k_off(loaded):
    settings = dict(do_sample=True, temperature=50.0, max_new_tokens=1, num_return_sequences=400)
    kinds = [
        {row[-1] for row in loaded.generate([7], **settings | more, seed=0)}
        for more in ({}, {"top_k": None})
    ]
    assert len(kinds[0]) == 50 and len(kinds[1]) > 200


def test_a_batch_of_text_gives_each_its_own_answer(loaded):
    prompts = ["w5 w0 w6 w7", [{"role": "user", "content": "w4"}], "w9"]
    word = loaded.generate(prompts[0], max_new_tokens=3).split()[-1]
    settings = dict(max_new_tokens=8, stop_strings=word, eos_token_id=None)
    answers = loaded.generate(prompts, **settings)
    assert answers == [loaded.generate(each, **settings) for each in prompts]
    assert [len(each.split()) for each in answers] == [3, 8, 8]


def test_export_names_what_it_does_not_honour(tmp_path):
    model, ids = small("gpt2", n_positions=32, eos_token_id=None), tokens(1, 20)
    wanted = model.generate(ids)
    keys = dict(guidance_scale=1.5, num_beams=2, chat_format="chatml", output_scores=True)
    vars(model.generation_config).update(keys, return_dict_in_generate=True, bad_words_ids=[[600]])
    vars(model.generation_config).update(_from_model_config=False, length_penalty=2.0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loaded = tensorweld.load(exported(model, tmp_path))
    said = [str(each.message) for each in caught if "generation_config.json: " in str(each.message)]
    named = {line.split()[1].partition("=")[0] for line in said}
    assert named == {*keys, "return_dict_in_generate", "bad_words_ids"}

    settings = dict(num_beams=1, bad_words_ids=None)
    with pytest.warns(UserWarning, match="guidance_scale"):
        assert torch.equal(loaded.generate(ids, **settings), wanted)
    assert wanted.shape[1] == 32  # by default, an answer ends with the table of positions
    with pytest.raises(IndexError, match="positions for 32 tokens"):
        loaded.generate(ids, max_new_tokens=20, guidance_scale=None, **settings)
