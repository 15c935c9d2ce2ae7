"""Requests that share a model: batching, reuse and speculation, from Python."""

import threading

import pytest
import tensorweld
import torch
from exporting import exported, small
from models import build, tokens
from tensorweld._files.generator import Work

NO_STOP = dict(eos_token_id=None)


def scores(ticket):
    """Each token with its twenty likeliest rivals, whose sums of logits would show any bit."""
    return [(event.token, event.logprob, event.top) for event in iter(ticket.wait, None)]


def work(prompt, count=6):
    return Work(prompt, count, top_logprobs=20)


# Windows beside full layers, experts, a table of positions, and a cache that cannot be paged.
@pytest.mark.parametrize(
    ("name", "changes", "reason"),
    [
        (
            "gemma3",
            dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"]),
            None,
        ),
        ("qwen3_moe", {}, None),
        ("gpt2", {}, None),
        ("deepseek_v3", {}, "otherwise than by plain attention"),
    ],
)
def test_a_crowd_gets_the_answers_of_each_alone(name, changes, reason, tmp_path):
    path = exported(small(name, torch.bfloat16, **changes), tmp_path)
    start = tokens(1, 150)[0].tolist()
    prompts = [
        start[:cut] + tokens(1, more, cut)[0].tolist() * 3
        for cut, more in [(150, 9), (70, 2), (0, 1), (131, 30)]
    ]
    quiet = tensorweld.load(path, prefix_cache_bytes=0, threads=1)
    found = quiet.stats().unpaged_reason
    assert reason in found if reason else found is None
    alone = [scores(quiet._generator.submit(work(prompt))) for prompt in prompts]
    for prompt, answer in zip(prompts, alone, strict=True):
        dense = torch.tensor(quiet.logits(prompt + [token for token, *_ in answer[:-1]]))
        assert answer[-1][2][0][1] == pytest.approx(dense.log_softmax(0).max().item(), abs=1e-5)

    busy = tensorweld.load(
        path, chunk_tokens=23, speculate="off" if reason else "lookup", threads=2
    )
    tickets = [busy._generator.submit(work(prompt)) for prompt in prompts]
    assert list(map(scores, tickets)) == alone
    assert (busy.stats().cached_tokens > 0) == (reason is None)


def test_requests_stream_reuse_and_cancel(decoder_file):
    model, prompt = tensorweld.load(decoder_file), tokens(1, 90)[0].tolist()
    whole = model.generate(prompt, max_new_tokens=9, **NO_STOP)
    first, second, dropped = (model.submit(prompt, max_new_tokens=9, **NO_STOP) for _ in range(3))
    assert [next(first), next(second), next(first)] == [whole[90], whole[90], whole[91]]
    assert (first.cached_tokens, model.stats().running) == (89, 3)
    first.cancel()
    del dropped
    assert (list(first), first.finish_reason, model.stats().running) == ([], "cancelled", 1)
    assert (list(second), second.finish_reason) == (whole[91:], "length")
    assert model.stats().used_bytes == 0

    for salt, cached in (("a", 0), (None, 98), ("a", 98)):
        with model.submit(whole, max_new_tokens=1, cache_salt=salt) as request:
            assert (len(list(request)), request.cached_tokens) == (1, cached)


def test_threads_and_batches_change_no_draw(decoder_file):
    model = tensorweld.load(decoder_file)
    settings = dict(do_sample=True, seed=7, max_new_tokens=12, **NO_STOP)
    texts = [" ".join(f"w{t}" for t in tokens(1, 5 * i + 1, i)[0].tolist()) for i in range(6)]
    alone = [model.generate(text, **settings) for text in texts]
    assert model.generate(texts, **settings) == alone
    assert len(set(model.generate([texts[0]] * 3, **settings))) == 3

    answers = {}
    threads = [
        threading.Thread(target=lambda t=text: answers.update({t: model.generate(t, **settings)}))
        for text in texts
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [answers[text] for text in texts] == alone


@pytest.mark.parametrize("settings", [{}, dict(do_sample=True, temperature=0.3, seed=1)])
def test_a_draft_changes_no_token(decoder_file, settings):
    prompt, settings = tokens(1, 20)[0].tolist(), settings | dict(max_new_tokens=60, **NO_STOP)
    model = tensorweld.load(decoder_file, speculate=decoder_file)
    assert model.generate(prompt, **settings) == tensorweld.load(decoder_file).generate(
        prompt, **settings
    )
    assert model.stats().right_guesses > 0


@pytest.mark.parametrize(
    "settings", [{}, dict(do_sample=True, temperature=0.02, repetition_penalty=0.7)]
)
def test_a_compiled_model_guesses_within_generate(settings):
    model = build("mistral", num_hidden_layers=1)
    ids = tokens(1, 6).repeat(1, 3)
    outputs, runs = [], []
    for how in ("off", "lookup"):
        fast = tensorweld.compile(model, speculate=how)
        decoder = fast.forward._decoder
        runs.append(0)

        def counted(*args, step=decoder.step):
            runs[-1] += 1
            return step(*args)

        decoder.step = counted
        torch.manual_seed(3)
        outputs.append(
            fast.generate(
                ids,
                max_new_tokens=150,
                min_new_tokens=150,
                output_logits=True,
                return_dict_in_generate=True,
                **settings,
            )
        )
    plain, guessed = outputs
    assert torch.equal(plain.sequences, guessed.sequences)
    assert torch.equal(torch.stack(plain.logits), torch.stack(guessed.logits))
    assert guessed.past_key_values.get_seq_length() == plain.past_key_values.get_seq_length()
    assert runs[1] < runs[0] == 150


def test_penalties_count_the_answers_own_tokens(decoder_file):
    model, prompt = tensorweld.load(decoder_file), [5, 6, 7]
    answer = model.generate(
        prompt, max_new_tokens=9, presence_penalty=-16, frequency_penalty=6, **NO_STOP
    )
    for length in range(3, 12):
        counts = torch.bincount(torch.tensor(answer[3:length], dtype=torch.int64), minlength=509)
        wanted = torch.tensor(model.logits(answer[:length])) + 16 * (counts > 0) - 6 * counts
        assert answer[length] == wanted.argmax()
    assert len(set(answer[3:])) < 9


def test_a_budget_is_never_exceeded_in_silence(decoder_file):
    model = tensorweld.load(decoder_file, kv_cache_bytes="64 KiB")
    assert model.stats().capacity == 128
    with pytest.raises(MemoryError, match="the prompt has 129 tokens"):
        model.generate([5] * 129)
    with pytest.raises(MemoryError, match="outgrown the KV cache's budget, at 128"):
        model.generate([5] * 120, max_new_tokens=20, **NO_STOP)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (dict(kv_cache="int4"), "kv_cache is auto or int8"),
        (dict(kv_cache_bytes="lots"), "kv_cache_bytes is a size"),
        (dict(kv_cache_bytes=100), "first 64 tokens take 32768"),
        (dict(max_batch=0), "max_batch is a whole number above 0"),
        (dict(chunk_tokens=10**6), "chunk_tokens is from 1 to"),
        (dict(speculate="fast"), "speculate is off, lookup"),
    ],
)
def test_mistaken_options(decoder_file, options, cause):
    with pytest.raises(tensorweld.OptionError, match=cause):
        tensorweld.load(decoder_file, **options)


def test_compile_says_where_the_generators_options_belong(small_decoder):
    with pytest.raises(tensorweld.OptionError, match=r"kv_cache is for load\(\)"):
        tensorweld.compile(small_decoder, kv_cache="int8")
    with pytest.raises(tensorweld.OptionError, match=r"max_batch is for load\(\)"):
        tensorweld.from_pretrained("no such model", max_batch=4)


def test_one_scale_for_a_step_rules_out_sharing_it(decoder_file, small_decoder):
    options = dict(quantize="w8a8", activation_scales="tensor", speculate="lookup")
    with pytest.warns(UserWarning, match="without speculation: .* one scale"):
        tensorweld.load(decoder_file, **options)
    with pytest.raises(tensorweld.OptionError, match="share one scale"):
        tensorweld.compile(small_decoder, **options)


def pages_taken(model):
    return sum(iter(model._generator.take_memory, False))


def test_an_idle_cache_takes_memory_ahead_and_keeps_its_prefixes(decoder_file):
    prompt, more = (tokens(1, 130, seed)[0].tolist() for seed in (1, 2))
    quiet = tensorweld.load(decoder_file, prefix_cache_bytes=0)
    model = tensorweld.load(decoder_file, kv_cache_bytes="64MB", prefix_cache_bytes="64MB")
    scores(model._generator.submit(work(prompt)))
    assert [pages_taken(model), pages_taken(model)] == [4096 // 64, 0]
    got, wanted = (scores(each._generator.submit(work(prompt + more))) for each in (model, quiet))
    assert got == wanted and model.stats().cached_tokens == len(prompt)
    assert pages_taken(model) == 3  # a copy of the prompt's last page, and two more


def test_memory_is_taken_ahead_only_within_a_budget_that_is_to_be_filled(decoder_file):
    budget = dict(kv_cache_bytes="1MB", prefix_cache_bytes="1MB")
    model = tensorweld.load(decoder_file, **budget)
    assert pages_taken(model) == model.stats().capacity // 64 < 64
    assert pages_taken(tensorweld.load(decoder_file)) == 0
    assert pages_taken(tensorweld.load(decoder_file, tp=2, **budget)) == 0
