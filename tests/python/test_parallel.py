"""The option tp on miniature models, with the ranks as threads."""

import functools

import models
import pytest
import tensorweld
import torch
from checks import BF16, F32, check, rand, rms
from tensorweld._report import recording
from tensorweld._runtime import ranks

TOKENS = [1, 2, 3, 7, 999, 1000, 1001]
SWITCHES = [
    {"enable_sp": False},
    {"enable_sp": False, "fuse_allreduce_rms": False},
    {"enable_sp": False, "fuse_allreduce_rms": False, "enable_matmul_allreduce": False},
    {"sp_threshold": 1},
]


@functools.cache
def build(name, dtype=F32):
    return models.build(name, dtype, num_hidden_layers=2)


def logits(model, count):
    with recording() as report:
        return model(models.tokens(1, count)).logits, report


@pytest.mark.parametrize("tp", [2, 3, 4])
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_ranks_match_one_device_and_fusions_change_no_bit(name, tp):
    exact = tensorweld.compile(build(name, BF16))
    split = tensorweld.compile(build(name, BF16), tp=tp)
    others = [tensorweld.compile(build(name, BF16), tp=tp, **each) for each in SWITCHES]
    whole32, split32 = (tensorweld.compile(build(name), tp=each) for each in (1, tp))
    for count in TOKENS:
        torch.testing.assert_close(
            logits(split32, count)[0], logits(whole32, count)[0], rtol=0, atol=2e-6
        )
        got, report = logits(split, count)
        want = logits(exact, count)[0].float()
        assert models.rms_error(got.float(), want) < 2**-7 * want.square().mean().sqrt()
        assert all(torch.equal(logits(other, count)[0], got) for other in others)
        form = "matmul_all_reduce" if count < 513 else "matmul_all_reduce_add_rms_norm"
        assert report.formed["reduce_scatter" if count >= 1000 else form] == 4, report
        assert not report.fallbacks


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_sequence_parallelism_starts_at_its_threshold(name):
    for options, first in [({}, 1000), ({"sp_threshold": 5, "moe": True}, 5), ({"moe": True}, 1)]:
        model = tensorweld.compile(build(name), tp=2, **options)
        if first > 1:
            report = logits(model, first - 1)[1]
            assert report.formed["reduce_scatter"] == 0
            assert first > 513 or any(f"needs {first} tokens" in m.reason for m in report.misses)
        got, report = logits(model, first)
        # One gather for each norm, and one for the head: the residual is never gathered.
        assert (report.formed["reduce_scatter"], report.formed["all_gather"]) == (4, 5), report
        torch.testing.assert_close(got, logits(build(name), first)[0], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("scheme", "form"),
    [
        ("w8a8", "static_quant_linear_all_reduce"),
        ("w8a8_static", "static_quant_linear_all_reduce"),
        ("w4a16", "static_quant_linear_int4_all_reduce"),
        ("fp8", "fp8_linear_all_reduce"),
        ("mxfp4", "mxfp4_linear_all_reduce"),
    ],
)
def test_sharding_composes_with_quantisation(scheme, form):
    options = {"quantize": scheme}
    if scheme == "w8a8_static":
        options["calibration"] = [models.tokens(1, 16)]
    whole = tensorweld.compile(build("llama"), **options)
    split = tensorweld.compile(build("llama"), tp=2, **options)
    plain = tensorweld.compile(build("llama"), tp=2, fuse=False, **options)
    got, report = logits(split, 3)
    assert report.formed[form] == 4
    torch.testing.assert_close(got, logits(whole, 3)[0], rtol=0, atol=2e-6)
    for count in (3, 999, 1000):
        assert torch.equal(logits(split, count)[0], logits(plain, count)[0])


@pytest.mark.parametrize(("name", "tp"), [("llama", 3), ("qwen2", 4), ("phi3", 2), ("gpt2", 2)])
def test_generation_with_a_sharded_cache(name, tp):
    model = build(name) if name != "gpt2" else models.build(name, F32, n_layer=1)
    split = tensorweld.compile(model, tp=tp)
    ids = models.tokens(2, 9)
    with recording() as report:
        steps = models.logits_by_step(split, ids, 5)
    torch.testing.assert_close(steps, models.logits_by_step(model, ids, 5), rtol=0, atol=1e-5)
    assert report.formed["all_reduce"] == 2 * model.config.num_hidden_layers

    # The cache is whole to its owner.
    ours, theirs = (each(ids).past_key_values.layers[0].keys for each in (split, model))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def test_each_rank_packs_only_its_share_and_the_weights_can_be_released():
    model = models.build("llama", F32, num_hidden_layers=1)
    want = logits(model, 4)[0]
    split = tensorweld.compile(model, tp=2, sp_threshold=4)
    logits(split, 3)
    linears = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Linear))
    assert linears <= tensorweld.stats(split).packed_bytes < 1.02 * linears
    assert tensorweld.release_weights(split) == linears
    torch.testing.assert_close(logits(split, 4)[0], want, rtol=0, atol=1e-5)


def test_a_bad_token_is_reported_and_the_ranks_go_on():
    split = tensorweld.compile(build("llama"), tp=2)
    with pytest.raises(IndexError, match="9999"):
        split(torch.tensor([[9999]]))
    torch.testing.assert_close(logits(split, 2)[0], logits(build("llama"), 2)[0], rtol=0, atol=1e-5)


def test_any_function_can_be_sharded():
    def block(x, up, down, weight):
        hidden = torch.nn.functional.gelu(x @ up)
        x.add_(torch.nn.functional.dropout(hidden @ down, 0.5))  # one draw for all ranks
        return rms(x, weight), torch.softmax(hidden, -1)

    inputs = [rand(*shape, dtype=F32) / 4 for shape in [(5, 16), (16, 70), (70, 16), (16,)]]
    report = check(block, *inputs, options={"tp": 3})
    assert report.formed["all_gather"] == 1  # the softmax needs all columns


def test_under_torchrun_a_rank_takes_its_share_of_the_processors(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert ranks.thread_limit(16) == 1
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="takes 8 for each of this host's 2 ranks"):
        assert ranks.thread_limit(16) == 8


def test_a_source_path_is_no_collective(monkeypatch):
    """Joining would wait for the other ranks, which may never run this graph."""
    asked, space = [], {}
    monkeypatch.setattr(ranks, "is_running", lambda: asked.append(True))
    exec(compile("def double(x): return x * 2", "/all_reduce/bench.py", "exec"), space)
    check(space["double"], rand(2, 8))
    assert not asked
    check(lambda x: torch.ops.tensorweld.all_reduce(x, 0, [0]), rand(2, 8))
    assert asked
