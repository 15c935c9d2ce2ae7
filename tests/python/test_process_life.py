"""A compiled model among what else a process does: threads, forks, signals and other models."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import tensorweld
import torch
from checks import F32
from models import build, tokens


def one_layer(name="llama", **changes):
    model = build(name, F32, num_hidden_layers=1, initializer_range=0.2, **changes)
    model.generation_config.eos_token_id = None
    return model


@pytest.fixture(scope="module")
def model():
    return one_layer(max_position_embeddings=16384)


def test_generate_continues_from_an_earlier_cache(model):
    answers = []
    for each in (model, tensorweld.compile(model)):
        first = each.generate(tokens(1, 6), max_new_tokens=5, return_dict_in_generate=True)
        longer = torch.cat([first.sequences, tokens(1, 4, seed=1)], 1)
        answers.append(
            each.generate(longer, past_key_values=first.past_key_values, max_new_tokens=6)
        )
        assert first.past_key_values.get_seq_length() == 20
    assert torch.equal(*answers)


def test_a_context_of_8192_tokens(model):
    results = []
    for each in (model, tensorweld.compile(model)):
        prompt = each(tokens(1, 8191), logits_to_keep=1)
        step = each(tokens(1, 1), past_key_values=prompt.past_key_values)
        results.append((prompt.logits, step.logits))
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_five_models_in_one_process():
    names = ["llama", "qwen2", "qwen3", "mistral", "phi3"]
    pairs = [(each, tensorweld.compile(each)) for each in map(one_layer, names)]
    for length in (3, 9):
        for eager, fast in pairs:
            got, want = (m.generate(tokens(1, length), max_new_tokens=3) for m in (fast, eager))
            assert torch.equal(got, want) and tensorweld.stats(fast).graphs == 1


def test_two_threads_share_the_weights_and_not_the_cache(model):
    fast, prompts = tensorweld.compile(model), [tokens(1, 5), tokens(2, 9, seed=1)]
    together = threading.Barrier(2)

    def answer(ids):
        together.wait()
        return fast.generate(ids, max_new_tokens=40)

    with ThreadPoolExecutor(2) as pool:
        answers = list(pool.map(answer, prompts))
    for ids, got in zip(prompts, answers, strict=True):
        assert torch.equal(got, model.generate(ids, max_new_tokens=40))
    linears = [each for each in model.modules() if isinstance(each, torch.nn.Linear)]
    assert tensorweld.stats(fast).packed_bytes < 1.1 * sum(each.weight.nbytes for each in linears)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child(model, tp):
    fast, ids = tensorweld.compile(model, tp=tp), tokens(1, 70)
    want = fast.generate(ids, max_new_tokens=4).tolist()
    child = os.fork()
    if child == 0:
        status = 1
        try:
            signal.alarm(60)  # a hang fails
            torch.set_num_threads(1)  # PyTorch's own threads do not survive a fork
            status = int(fast.generate(ids, max_new_tokens=4).tolist() != want)
        finally:
            os._exit(status)
    assert os.waitpid(child, 0)[1] == 0
    assert fast.generate(ids, max_new_tokens=4).tolist() == want


# The last operator marks its input, so a run that was not cut short shows.
LONG_RUN = """graph {
  input x: f32[1024, 1024]  input mark: f32[1]
  repeat 20000 { x = matmul(x, x) }
  done = full([1], 1.0, f32)  store(mark, done)
  return x
}"""


def test_ctrl_c_ends_a_run():
    engine = tensorweld._runtime.engine.Engine({})
    program, mark = tensorweld._runtime.engine.Program(engine, LONG_RUN, 0), torch.zeros(1)
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    earlier = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            timer.start()
            program.run([torch.zeros(1024, 1024), mark])
    finally:
        timer.join()
        signal.signal(signal.SIGINT, earlier)
    assert not mark.any()
