"""Estimates of deployments, and plans."""

import csv
import functools
import json
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest
import tensorweld
import transformers
from exporting import command
from models import TINY
from tensorweld._cli.main import _run
from tensorweld._estimate.graph_cache import graph_of_model
from tensorweld._estimate.stored_scheme import scheme_of_checkpoint, stored_scheme
from tensorweld._export import step
from tensorweld._export.repeats import Repeats
from tensorweld._files.hub import Checkpoint

DATA = Path(__file__).parents[2] / "benchmarks" / "measurements"
LLAMA = DATA / "llama2-70b.tw"
LOAD = dict(prompt_tokens=512, output_tokens=64)
FLAGS = "--device h200 --prompt-tokens 512 --output-tokens 64"


@functools.cache
def published(name):
    return tensorweld.Estimator(DATA / "configs" / name)


@pytest.fixture(scope="module")
def graph():
    """Llama-3.1-8B's, for the command."""
    published("llama3.1-8b")  # which leaves it in the cache
    with graph_of_model(Checkpoint(str(DATA / "configs" / "llama3.1-8b"))) as cached:
        return cached


def dense(device="h200", engine="vllm", **case):
    return published("llama3.1-8b").serve(device, engine, **case)


def small(name, **settings):
    config = transformers.AutoConfig.for_model(name, **TINY | {"num_hidden_layers": 1} | settings)
    return tensorweld.Estimator(config)


def engine_file(folder, text):
    (file := folder / "mine.engine").write_text(text)
    return file


# What the graph shows


def bytes_for_each_token(serving):
    room = serving.capacity_bytes * 0.95 - serving.weight_bytes
    return room / serving.cache_tokens


@pytest.mark.parametrize(
    ("model", "weights", "cached"),
    [
        ("llama3.1-8b", 8.03e9, 32 * 2 * 128 * 2),  # one KV head for each rank
        ("deepseek-v3", 671e9, 61 * (512 + 64) * 2),  # latent, and whole on each rank
        ("gpt-oss-120b", 116.8e9, 18 * (1 + 128 / 4096) * 2 * 64 * 2),  # half have a window
        ("qwen3.5-397b", 396.3e9, 15 * 2 * 256 * 2 + 45 * 8 * 128 * 128 * 4 / 4096),  # and states
    ],
)
def test_a_ranks_weights_and_cache(model, weights, cached):
    found = published(model).serve("b200", tp=8, pp=2, tokens=1, context=4095)
    share = 31 / 61 if model == "deepseek-v3" else 1 / 2  # of the layers, in the fuller stage
    assert 1 <= found.weight_bytes * 8 / (2 * weights * share) < 1.03  # some are on every rank
    assert bytes_for_each_token(found) == pytest.approx(cached * share, rel=0.03)


WIDE_VOCABULARY = dict(vocab_size=1 << 16, hidden_size=256, intermediate_size=1024)


@pytest.mark.parametrize("tied", [False, True])
def test_a_tied_embedding_is_held_once_but_by_each_end_of_a_pipeline(tied):
    config = transformers.LlamaConfig(
        **TINY | WIDE_VOCABULARY | dict(num_hidden_layers=4, tie_word_embeddings=tied)
    )
    model = transformers.LlamaForCausalLM(config)
    whole, table = 2 * model.num_parameters(), 2 * model.lm_head.weight.numel()
    layer = (2 * model.model.num_parameters() - table) / 4
    estimator = tensorweld.Estimator(config, dtype="bfloat16")
    assert estimator.estimate("h200").weight_bytes == pytest.approx(whole, rel=1e-3)
    assert estimator.serve("h200", tokens=1).weight_bytes == pytest.approx(whole, rel=1e-3)
    staged = estimator.serve("h200", pp=4, tokens=1)
    assert staged.weight_bytes == pytest.approx(layer + table, rel=1e-3)


def test_a_pipeline_has_room_for_as_many_tokens_as_its_fullest_stage():
    # Of 32 layers, five stages get 6, 6, 7, 7 and 6.
    assert bytes_for_each_token(dense(pp=5, tokens=1)) == pytest.approx(7 * 4096, rel=0.02)


def test_a_block_with_a_shared_expert_has_one_sum(tmp_path):
    def step_ms(collective_us):
        engine = engine_file(tmp_path, f'like = "vllm"  collective_us = {collective_us}')
        return published("qwen3.5-397b").serve("b200", engine, tp=8, tokens=1).step_ms

    assert step_ms(2000) - step_ms(1000) == pytest.approx(2 * 60)


def test_heads_that_a_model_repeats_are_cached_once():
    config = transformers.FalconConfig(
        vocab_size=64, hidden_size=256, num_hidden_layers=1, num_attention_heads=8, num_kv_heads=2,
        new_decoder_architecture=True,
    )  # fmt: skip
    found = tensorweld.Estimator(config).serve("h200", tokens=1)
    assert bytes_for_each_token(found) == pytest.approx(2 * 2 * 32 * 2, rel=0.01)


def test_engines_serve_a_model_of_f32_in_16_bits():
    wide, narrow = (small("llama", dtype=each) for each in ("float32", "bfloat16"))
    for engine, scheme in (("vllm", None), ("vllm", "w4a16"), ("tensorweld", "bf16")):
        got, wanted = (
            x.serve("h200", engine, quantize=scheme, tokens=4096) for x in (wide, narrow)
        )
        for key in ("step_ms", "weight_bytes", "cache_tokens"):
            assert getattr(got, key) == pytest.approx(getattr(wanted, key), rel=0.02), key
    kept, half = (x.serve("h200", "tensorweld", tokens=1).weight_bytes for x in (wide, narrow))
    assert kept == pytest.approx(2 * half, rel=0.02)


def test_few_experts_are_chosen_more_evenly(tmp_path):
    sizes = dict(hidden_size=4096, intermediate_size=14336, num_attention_heads=8)
    model = small("mixtral", num_local_experts=8, num_experts_per_tok=2, **sizes)
    even, skewed = (
        model.serve("h200", engine_file(tmp_path, f'like = "vllm"  routing_skew = {skew}'),
                    tp=8, ep=8, tokens=8192).step_ms
        for skew in (0, 2)
    )  # fmt: skip
    assert even < skewed < 1.75 * even


def test_a_vision_tower_with_as_many_layers_is_not_taken_for_the_decoder():
    sizes = TINY | {"num_hidden_layers": 2}
    tower = transformers.CLIPVisionConfig(
        hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    config = transformers.LlavaConfig(
        vision_config=tower, text_config=transformers.LlamaConfig(**sizes)
    )
    model = transformers.LlavaForConditionalGeneration(config)
    modules = model.model._modules
    model.model._modules = {"encoder": modules.pop("vision_tower"), **modules}
    Repeats(model)
    changed = [path for path, each in model.named_modules() if "forward" in vars(each)]
    assert changed == ["model.language_model.layers.0", "model.language_model.layers.1"]


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_copied_layers_give_the_graph_of_traced_ones(name, tmp_path):
    settings = TINY | {"num_hidden_layers": 5, "num_key_value_heads": TINY["num_attention_heads"]}
    transformers.AutoConfig.for_model(name, **settings).save_pretrained(tmp_path)
    found = []
    for copies in (True, False):
        traced = step._weightless_step(Checkpoint(str(tmp_path)), "auto", copies)
        (file := tmp_path / "graph.tw").write_text(step._text_of(traced))
        found.append(tensorweld.estimate(file, "h200", tokens=9, context=5, fusions=False))
    assert found[0].operators == found[1].operators and found[0] == found[1]


@pytest.mark.parametrize(
    ("stored", "scheme"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "awq", "bits": 4}, "w4a16"),
    ],
)
def test_a_configs_own_scheme(stored, scheme, tmp_path, capfd):
    config = transformers.AutoConfig.for_model("llama", **TINY | {"num_hidden_layers": 1})
    fields = json.loads(config.to_json_string()) | {"quantization_config": stored}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    assert tensorweld.Estimator(tmp_path).serve("b200", tokens=1).quantize == scheme
    nearest = scheme.replace("nvfp4", "mxfp4")
    assert tensorweld.estimate(tmp_path, "b200", fusions=False).quantize == nearest
    for flags, name in {"--dp 2": scheme, "": nearest}.items() if scheme != nearest else ():
        assert _run(["estimate", str(tmp_path), *f"--device b200 --tokens 1 {flags}".split()]) == 0
        assert name in capfd.readouterr().out.partition("\n")[0]


def test_an_unknown_stored_scheme_is_estimated_in_floats_with_a_warning(tmp_path):
    config = transformers.AutoConfig.for_model("llama", **TINY | {"num_hidden_layers": 1})
    stored = {"quantization_config": {"quant_method": "bitsandbytes", "load_in_4bit": True}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads(config.to_json_string()) | stored))
    with pytest.warns(UserWarning, match="bitsandbytes"):
        assert tensorweld.estimate(tmp_path, "b200", fusions=False).quantize == "none"


def group(kind, bits):
    return {"weights": {"type": kind, "num_bits": bits}, "input_activations": {"num_bits": bits}}


@pytest.mark.parametrize(
    ("stored", "scheme", "warning"),
    [
        ({"config_groups": {"W4A16": ["Linear"]}}, "w4a16", None),
        ({"bits": 4, "ignore": ["lm_head", "re:.*mlp.gate$", "visual.0.attn.qkv"]}, "w4a16", None),
        ({"bits": 4, "ignore": ["re:.*self_attn.*"]}, "w4a16", "such as 're:.*self_attn.*'"),
        ({"bits": 8, "modules_to_not_convert": ["mlp.gate_proj"]}, "w8a16", "in floats"),
        ({"config_groups": {"a": group("float", 8), "b": group("float", 4)}}, "nvfp4", "fp8 and"),
        ({"config_groups": {"a": group("float", 8), "b": group("int", 3)}}, "fp8", "an unknown"),
        ({"bits": 8, "ignore": ["0.linear_attn.A_log", "0.k_proj.bias", "mlp1.1"]}, "w8a16", None),
        ({"bits": 8, "kv_cache_scheme": {"num_bits": 8}}, "w8a16", "the KV cache too"),
        ("awq", None, "(awq) has no known scheme"),
    ],
)
def test_what_an_estimate_leaves_out_of_a_stored_scheme_is_named(stored, scheme, warning):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert stored_scheme({"quantization_config": stored, "text_config": None}) == scheme
    assert [warning in str(each.message) for each in said] == ([True] if warning else [])


def test_modelopt_keeps_its_scheme_beside_the_config(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert scheme_of_checkpoint(Checkpoint(str(tmp_path))) == "nvfp4"


def test_a_renamed_architecture_gets_advice(tmp_path):
    fields = dict(
        model_type="new", architectures=["LlamaForCausalLM"], auto_map={"AutoConfig": "a.B"}
    )
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with pytest.raises(ValueError, match="set model_type to 'llama'"):
        tensorweld.Estimator(tmp_path)


# The simulation


def test_one_client_waits_for_its_own_steps(tmp_path):
    engine = engine_file(tmp_path, "request_ms = 7")
    found = dense(engine=engine, concurrency=1, **LOAD)
    assert found.ttft_ms == pytest.approx(7 + dense(engine=engine, tokens=512).step_ms)
    middle = dense(engine=engine, tokens=1, context=512 + 31).step_ms
    assert found.tpot_ms == pytest.approx(middle, rel=1e-3)
    assert found.requests_per_s == pytest.approx(1e3 / (found.ttft_ms + 63 * middle), rel=0.01)
    assert found.tpot_low_ms is None


def test_planning_a_step_ahead_delays_only_a_request_that_finds_others(tmp_path):
    def served(ahead, clients):
        engine = engine_file(tmp_path, f"request_ms = 0.1  steps_ahead = {ahead}")
        return dense(engine=engine, concurrency=clients, prompt_tokens=64, output_tokens=2000)

    assert served(1, 1).ttft_ms == served(0, 1).ttft_ms
    plain = served(0, 4)
    assert served(1, 4).ttft_p50_ms - plain.ttft_p50_ms == pytest.approx(plain.tpot_ms, rel=0.1)


def test_requests_are_taken_in_one_at_a_time(tmp_path):
    engine = engine_file(tmp_path, "intake_ms = 1000  answer_spread = 0")
    assert dense(engine=engine, concurrency=4, **LOAD).requests_per_s == pytest.approx(1, rel=0.05)


@pytest.mark.parametrize(("kind", "stalls"), [("switch", 0), ("shared", 15)])
def test_taking_a_request_in_stalls_steps_on_the_same_cores(kind, stalls, tmp_path):
    (file := tmp_path / "mine.device").write_text(
        f'like = "h200"  link {{ kind = {kind}  gb_s = 9 }}'
    )
    free, slow = (
        dense(file, engine_file(tmp_path, f"intake_ms = {ms}  answer_spread = 0.5"), concurrency=16,
              prompt_tokens=8, output_tokens=1000).tpot_ms
        for ms in (0, 5)
    )  # fmt: skip
    assert 1000 * (slow - free) / 5 == pytest.approx(stalls, abs=2)


@pytest.mark.parametrize("clients", [1, 3])
def test_requests_that_come_during_the_lock_share_a_step(clients, tmp_path):
    engine = engine_file(tmp_path, "intake_ms = 2  lock_ms = 9  answer_spread = 0")
    together = dense(engine=engine, batch=clients, tokens=512).step_ms
    found = dense(engine=engine, concurrency=clients, **LOAD)
    assert found.ttft_ms == pytest.approx(2 * clients + together)


def test_equal_answers_keep_the_clients_in_step(tmp_path):
    equal, varied = (
        dense(engine=engine_file(tmp_path, f"answer_spread = {each}"), concurrency=8, **LOAD)
        for each in (0, 0.5)
    )
    assert equal.ttft_p50_ms == pytest.approx(
        dense(engine=tmp_path / "mine.engine", batch=8, tokens=512).step_ms
    )
    assert varied.ttft_p50_ms < equal.ttft_p50_ms / 2


@pytest.mark.parametrize(
    ("key", "operator", "case", "ratio"),
    [
        ("cache_efficiency = 0.5", "attention", dict(tokens=1, context=4096), 2),
        ("rotated_speed = 2", "static_quant_linear", dict(tokens=4096, quantize="int8"), 0.5),
        ("rotated_speed = 2", "static_quant_linear", dict(tokens=4096, quantize="w8a8"), 1),
        ("unhidden_share = 0.5", "linear", dict(tokens=1), 1.25),
    ],
)
def test_a_devices_finer_rates(key, operator, case, ratio, tmp_path):
    """For one row in bf16, this device's arithmetic takes half of the time of its memory."""
    device = """memory_gb = 999  memory_gb_s = 1000  bf16_top_s = 2  int8_top_s = 2
        attention_efficiency = 100  half_rows = 0  half_width = 0  launch_us = 1e-3"""

    def ms(more):
        (file := tmp_path / "mine.device").write_text(f"{device}  {more}")
        found = tensorweld.estimate(LLAMA, file, fusions=False, **case)
        return sum(each.ms for each in found.operators if each.operator == operator)

    assert ms(key) / ms("") == pytest.approx(ratio, rel=0.01)


def test_only_products_with_headroom_have_the_rotated_speed(tmp_path):
    def speedups(**options):
        times = []
        for speed in (1, 2):
            (file := tmp_path / "mine.device").write_text(
                f'like = "h200"  int8_top_s = 0.001  rotated_speed = {speed}'
            )
            found = tensorweld.estimate(LLAMA, file, quantize="int8", tokens=1, **options)
            events = json.loads(found.trace())["traceEvents"]
            times.append([each["dur"] for each in events if each["name"] == "static_quant_linear"])
        return [round(plain / fast, 1) for plain, fast in zip(*times, strict=True)]

    assert speedups(fusions=False) == [2] * 4 * 80 + [1]
    assert set(speedups(fusions=False, headroom=False)) == {1}


def test_a_device_has_its_usual_engine(graph, tmp_path):
    (mine := tmp_path / "mine.device").write_text('like = "h200"  engine = "sglang"')
    (host := tmp_path / "host.device").write_text('like = "generic-cpu"')
    usual = {"h200": "vllm", "atlas-a3-560t": "vllm-ascend", mine: "sglang", host: "tensorweld"}
    for device, engine in usual.items():
        assert dense(device, None, tokens=1).engine == engine
    done = command("estimate", graph, "--device", mine, "--dp", 1, "--tokens", 1, "--json")
    assert json.loads(done.stdout)["engine"] == "sglang"
    done = command("plan", graph, "--device", "h200,atlas-a3-560t", "--devices", 1)
    assert done.returncode == 2 and "run vllm and vllm-ascend: give --engine" in done.stderr


def test_an_engines_rate_for_experts_replaces_the_devices(tmp_path):
    def step_ms(device, engine):
        (file := tmp_path / "mine.device").write_text(f'like = "b200"  {device}')
        engine = engine_file(tmp_path, f"max_batch = 1  {engine}")
        return published("gpt-oss-120b").serve(file, engine, quantize="fp8", tokens=8192).step_ms

    slow = "expert_efficiency = 0.25"
    assert 1.5 * step_ms("", "") < step_ms(slow, "") == step_ms("", slow) == step_ms(slow, slow)


def test_fused_experts_have_three_kernels_fewer(tmp_path):
    def kernels(fuses):
        (file := tmp_path / "mine.device").write_text(f'like = "b200"  fuses_experts = {fuses}')
        serve = functools.partial(published("gpt-oss-120b").serve, file, quantize="fp8", tokens=1)
        short, long = (serve(engine_file(tmp_path, f"kernel_us = {us}")) for us in (1, 1001))
        return round(long.step_ms - short.step_ms)

    assert kernels(0) - kernels(1) == 3 * 36


def test_an_engines_own_all_reduce_does_not_exchange_experts_rows(tmp_path):
    def step_ms(collective_us, **split):
        engine = engine_file(tmp_path, f'like = "vllm"  collective_us = {collective_us}')
        return published("gpt-oss-120b").serve("b200", engine, tokens=1, ep=4, **split).step_ms

    assert step_ms(1, dp=4) == step_ms(99, dp=4) and step_ms(1, tp=4) < step_ms(99, tp=4)


def test_an_engines_half_width_replaces_the_devices(tmp_path):
    def step_ms(device, engine):
        (file := tmp_path / "mine.device").write_text(f'like = "h200"  {device}')
        return dense(file, engine_file(tmp_path, f"max_batch = 1  {engine}"), tokens=4096).step_ms

    wide = "half_width = 2048"
    assert 1.3 * step_ms("", "") < step_ms(wide, "") == step_ms("", wide)


@pytest.mark.parametrize(
    ("device", "engine", "cache"),
    [("h200", "vllm", "fp8"), ("h200", "sglang", "bf16"), ("b200", "sglang", "fp8")],
)
def test_the_usual_cache_beside_fp8_weights(device, engine, cache):
    assert dense(device, engine, quantize="fp8", tokens=1).kv_cache == cache


def test_small_arithmetic_counts_unless_the_engine_hides_it(tmp_path):
    def step_ms(rate, hides):
        (file := tmp_path / "mine.device").write_text(f'like = "h200"  vector_top_s = {rate}')
        engine = engine_file(tmp_path, f"kernel_us = 3  hides_small_ops = {hides}")
        return dense(file, engine, quantize="fp8", tokens=512).step_ms

    assert step_ms(67, 1) == step_ms(0.01, 1) < step_ms(0.01, 0) / 2


def test_more_clients_get_more_tokens_more_slowly():
    found = [dense(concurrency=clients, **LOAD) for clients in (1, 8, 64)]
    for key in ("tokens_per_s", "tpot_ms", "ttft_ms"):
        assert sorted(found, key=lambda each: getattr(each, key)) == found
    last = found[-1]
    assert last.ttft_p50_ms < last.ttft_p90_ms <= last.ttft_p99_ms
    assert last.tpot_low_ms < last.tpot_ms < last.tpot_high_ms


def test_a_full_batch_or_a_full_cache_makes_clients_wait(tmp_path):
    long = dict(prompt_tokens=64, output_tokens=4096, concurrency=32)
    free = dense(**long)
    few = dense(engine=engine_file(tmp_path, 'like = "vllm"  max_batch = 8'), **long)
    small = dense(engine=engine_file(tmp_path, 'like = "vllm"  memory_fraction = 0.14'), **long)
    assert few.ttft_ms > 100 * free.ttft_ms and few.tpot_ms < free.tpot_ms
    assert small.preemptions > free.preemptions == 0 and small.tokens_per_s < free.tokens_per_s


def test_an_engine_that_reserves_answers_makes_requests_wait_and_preempts_none(tmp_path):
    load = dict(prompt_tokens=64, output_tokens=2048, concurrency=64)
    text = 'like = "vllm"  memory_fraction = 0.14  reserves_answers = '
    eager, careful = (dense(engine=engine_file(tmp_path, text + each), **load) for each in "01")
    assert eager.preemptions > careful.preemptions == 0 and careful.tpot_ms < eager.tpot_ms


def test_a_rate_beyond_the_throughput_overloads():
    most = dense(concurrency=512, **LOAD).requests_per_s
    calm, beyond = (dense(rate=most * share, **LOAD) for share in (0.3, 3))
    assert not calm.overloaded and calm.requests_per_s == pytest.approx(0.3 * most)
    assert beyond.overloaded and beyond.requests_per_s == pytest.approx(most, rel=0.15)


def test_a_rate_fills_a_large_batch_before_it_is_judged():
    load = dict(prompt_tokens=16, output_tokens=512)
    full = dense(concurrency=1024, **load)
    near, beyond = (dense(rate=full.requests_per_s * share, **load) for share in (0.9, 1.3))
    assert not near.overloaded and near.tpot_ms < full.tpot_ms and near.notes is None
    assert beyond.overloaded and beyond.tokens_per_s == pytest.approx(full.tokens_per_s, rel=0.05)


@pytest.mark.parametrize(("prompt", "output"), [(16, 1), (4096, 8)])
def test_a_rate_is_judged_within_a_twentieth_of_the_throughput(prompt, output):
    load = dict(prompt_tokens=prompt, output_tokens=output)
    most = dense(rate=1e6, **load).requests_per_s
    verdicts = [dense(rate=most * share, **load).overloaded for share in (0.5, 0.95, 1.05, 1.6)]
    assert verdicts == [False, False, True, True]


def test_an_arrival_does_not_wait_for_a_long_answer():
    load = dict(prompt_tokens=64, output_tokens=32000)
    assert dense(rate=0.01, **load).ttft_p99_ms < 2 * dense(concurrency=1, **load).ttft_ms


@pytest.mark.parametrize("prompt", [8192, 32768])
def test_a_pipeline_reads_a_prompt_in_each_stage(prompt):
    load = dict(prompt_tokens=prompt, output_tokens=1, concurrency=64)
    one, four = (dense(pp=pp, **load).requests_per_s for pp in (1, 4))
    assert four == pytest.approx(4 * one, rel=0.05)


@pytest.mark.parametrize(("pp", "most_layers"), [(4, 8), (5, 7), (31, 2)])
def test_the_stage_with_most_layers_sets_a_pipelines_pace(pp, most_layers):
    alone, full = (dense(pp=pp, batch=batch, tokens=8192).step_ms for batch in (1, pp))
    hops = alone - dense(tokens=8192).step_ms
    assert (full - hops) / (alone - hops) == pytest.approx(pp * most_layers / 32, rel=0.01)


def test_the_head_makes_the_last_stage_the_slowest_in_decode():
    alone, full = (dense(pp=8, batch=batch, tokens=1).step_ms for batch in (1, 8))
    assert 1.2 < full / alone < 1.5  # a stage has 4 layers, and the head weighs as much as 2.4


def test_a_prompt_passes_every_stage_though_others_decode():
    load = dict(prompt_tokens=4096, output_tokens=4000, concurrency=8)
    assert dense(pp=4, **load).ttft_p50_ms > dense(tokens=4096).step_ms


@pytest.mark.parametrize(
    ("engine", "split", "flag"),
    [
        ("vllm", dict(pp=4), "--max-num-seqs 64 "),  # of all stages
        ("trtllm", dict(pp=4), "--max_batch_size 16 "),
        ("sglang", dict(dp=2), "--chunked-prefill-size 16384 "),
    ],
)
def test_flags_count_as_the_engine_does(engine, split, flag):
    assert flag in dense(engine=engine, concurrency=64, **split, **LOAD).flags


@pytest.mark.parametrize(
    ("engine", "split", "words"),
    [
        ("vllm", dict(tp=8, ep=8), None),
        ("vllm", dict(tp=3), "tp must divide the heads"),
        ("tensorweld", dict(tp=3), None),
        ("vllm", dict(tp=8, ep=2), "ep must be 1, or take all"),
        ("trtllm", dict(tp=2, dp=2), "dp must be 1, or take all"),
        ("vllm", dict(tp=2, draft_tokens=1, acceptance=0.5), "leave out the draft model"),
        ("vllm", dict(tp=2, prefill_tp=2), "leave out the devices for prompts"),
    ],
)
def test_what_the_flags_cannot_start_is_noted(engine, split, words):
    found = published("gpt-oss-120b").serve("b200", engine, concurrency=2, **split, **LOAD)
    assert words in found.notes and words in str(found) if words else found.notes is None


def test_prompts_on_other_devices_do_not_stall_answers():
    load = dict(prompt_tokens=4096, output_tokens=64, concurrency=16)
    together, apart = dense(**load), dense(prefill_tp=1, **load)
    assert apart.devices == 2 and apart.tpot_ms < together.tpot_ms / 2


def test_speculation_gains_what_is_accepted():
    plain = dense(concurrency=1, prompt_tokens=64, output_tokens=2000).tpot_ms
    guessing = dict(concurrency=1, prompt_tokens=64, output_tokens=2000, draft_tokens=3)
    never, half, always = (dense(acceptance=each, **guessing).tpot_ms for each in (1e-9, 0.5, 1))
    assert plain < never < 1.5 * plain
    assert (never / half, never / always) == pytest.approx((1.875, 4), rel=0.01)


def test_replicas_of_attention_hold_more_and_a_pipeline_is_no_quicker():
    serve = functools.partial(published("deepseek-v3").serve, "b200", quantize="fp8", tokens=1)
    assert serve(dp=8, ep=8).cache_tokens > 6 * serve(tp=8).cache_tokens
    assert serve(tp=8, pp=2).step_ms > serve(tp=8).step_ms


@pytest.mark.parametrize("model", ["llama3.1-8b", "gpt-oss-120b", "qwen3.5-397b"])
def test_published_runs_lie_in_their_intervals(model):
    with open(DATA / "serving.csv", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == model][::4]
    inside = 0
    for row in rows:
        found = published(model).serve(
            row["device"], row["engine"], quantize=row["weights"],
            prompt_tokens=int(row["prompt"]), output_tokens=int(row["output"]),
            **{key: int(row[key]) for key in ("tp", "dp", "ep", "concurrency")},
        )  # fmt: skip
        inside += found.tpot_low_ms <= float(row["tpot_ms"]) <= found.tpot_high_ms
    assert inside >= 0.8 * len(rows)


def test_a_stored_step_on_32_atlas_dies_is_nearer_than_tensorcasts():
    """It was left out of the fit."""
    with open(DATA / "atlas_steps.csv", newline="") as file:
        (row,) = (row for row in csv.DictReader(file) if row["model"] == "deepseek-v3")
    counts = ("tp", "dp", "ep", "draft_tokens", "batch", "tokens", "context")
    found = published("deepseek-v3").serve(
        row["device"], quantize=row["quantize"], kv_cache=row["kv_cache"], acceptance=1,
        **{key: int(row[key]) for key in counts},
    )  # fmt: skip
    measured = float(row["step_ms"])
    assert abs(found.step_ms - measured) < abs(float(row["tensorcast_ms"]) - measured)


# The command


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (f"{FLAGS}", "either concurrency or rate"),
        (f"{FLAGS} --concurrency 2 --rate 1", "either concurrency or rate"),
        (f"{FLAGS} --concurrency 2 --tokens 1", "are for one step"),
        (f"{FLAGS} --concurrency 99999", "concurrency can be up to 16384"),
        (f"{FLAGS} --rate nan", "rate can be"),
        (f"{FLAGS} --rate 1 --tp 1,2", "takes no lists"),
        (f"{FLAGS} --rate 1 --csv", "--csv does not apply"),
        (f"{FLAGS} --rate 1 --ep 2 --tp 2", "the model has 0 experts"),
        (f"{FLAGS} --rate 1 --tp 64", "only 32 heads"),
        (f"{FLAGS} --rate 1 --prefill-tp 64", "for prefill_tp, tp is 64"),
        (f"{FLAGS} --rate 1 --engine tensorweld --pp 2", "the engine tensorweld has no pp"),
        (f"{FLAGS} --rate 1 --engine vlm", "choose one of sglang, tensorweld, trtllm, vllm"),
        (f"{FLAGS} --rate 1 --kv-cache int8", "the engine vllm has no int8 cache"),
        (f"{FLAGS} --rate 1 --quantize fp7", "quantize takes none"),
        (f"{FLAGS} --rate 1 --draft-tokens 2", "and an acceptance"),
    ],
)
def test_a_mistake_is_named(graph, flags, words):
    done = command("estimate", graph, *flags.split())
    assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("tensorweld engine 2", "version 2"),
        ("max_bach = 3", "mine.engine:1:1: unknown key 'max_bach'; did you mean 'max_batch'?"),
        ("", "an engine needs at least one key"),
        ("tensorweld engine 1  # and no more", "an engine needs at least one key"),
        ("steps_ahead = 2", "0 or 1"),
        ("max_batch = 2.5", "a whole number from 1"),
        ("max_batch = 5000", "up to 4096"),
        ('step_us = 1  like = "vllm"', "like must come first"),
        ("step_us = 1  step_us = 2", "given twice"),
    ],
)
def test_a_mistake_in_an_engine_is_named(text, words, tmp_path):
    with pytest.raises(ValueError) as raised:
        dense(engine=engine_file(tmp_path, text), tokens=1)
    assert words in str(raised.value)


@pytest.mark.parametrize("more", ["--concurrency 5 --dp 2 --pp 2", "--rate 3 --prefill-tp 2"])
def test_the_command_gives_what_python_does(graph, more):
    printed = json.loads(command("estimate", graph, "--json", *f"{FLAGS} {more}".split()).stdout)
    words = more.split()
    case = {
        key[2:].replace("-", "_"): int(n) for key, n in zip(words[::2], words[1::2], strict=True)
    }
    assert printed == {k: v for k, v in vars(dense(**LOAD, **case)).items() if k != "_text"}


def plan(graph, *flags):
    done = command("plan", graph, *FLAGS.split(), *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return json.loads(done.stdout) if "--json" in flags else done.stdout


def test_a_plan_does_not_depend_on_its_threads(graph):
    one, three = (
        plan(graph, "--devices", 4, "--tpot-ms", 8, "--json", "--threads", n) for n in (1, 3)
    )
    assert one == three and one["tried"] > 50


def test_a_plan_has_only_splits_that_divide_the_kv_heads(tmp_path):
    sizes = TINY | dict(hidden_size=96, num_attention_heads=12, num_key_value_heads=6)
    transformers.AutoConfig.for_model("llama", **sizes).save_pretrained(tmp_path)
    with graph_of_model(Checkpoint(str(tmp_path))) as traced:
        assert {each["tp"] for each in plan(traced, "--devices", 4, "--json")["choices"]} == {1, 2}


def test_a_plan_keeps_its_limits(graph):
    found = plan(graph, "--devices", 2, "--ttft-ms", 300, "--tpot-ms", 8, "--json")
    best, *others = found["choices"]
    assert all(
        e["ttft_ms"] <= 300 and e["tpot_ms"] <= 8 and e["devices"] <= 2 for e in found["choices"]
    )
    assert best["tokens_per_s_per_device"] >= max(e["tokens_per_s_per_device"] for e in others)
    again = {key: best[key] for key in ("tp", "pp", "quantize", "concurrency")}
    assert dense(**LOAD, **again).tpot_ms == best["tpot_ms"]
    beyond = dense(**LOAD, **again | {"concurrency": 2 * best["concurrency"]})
    assert beyond.tpot_ms > 8 or beyond.ttft_ms > 300
    for key in ("tpot_ms", "tokens_per_s_per_device"):
        assert sorted(found["frontier"], key=lambda each: each[key]) == found["frontier"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--tpot-ms 0.1", "the least time per token is"),
        ("--ttft-ms 1", "the least time to the first token is"),
        ("--prompt-tokens 4000000 --quantize none", "does not fit in the memory"),
    ],
)
def test_a_plan_says_why_nothing_fits(graph, flags, words):
    assert words in plan(graph, "--devices", 1, *flags.split())


@pytest.fixture
def page(graph, tmp_path):
    engine = engine_file(tmp_path, 'like = "vllm"  batch_flag = "<script>alert(1)</script>"')
    plan(
        graph, "--devices", 2, "--tpot-ms", 8, "--engine", engine, "--html", tmp_path / "plan.html"
    )
    return tmp_path / "plan.html"


def test_an_engines_text_stays_text_in_the_page(page):
    assert "<script" not in page.read_text() and "&#60;script" in page.read_text()


@pytest.mark.skipif(not shutil.which("chromium"), reason="it needs Chromium")
def test_a_browser_lays_the_page_out(page, tmp_path):
    """A script is added, which writes down where the browser has put each dot."""
    probe = """<script>const box = each => each.getBoundingClientRect();
    const chart = box(document.querySelector("svg"));
    const dots = [...document.querySelectorAll("circle")];
    const inside = dots.map(box).filter(dot => dot.width > 0 && dot.left >= chart.left
        && dot.right <= chart.right && dot.top >= chart.top && dot.bottom <= chart.bottom);
    document.title = `${inside.length} of ${dots.length}`</script>"""
    dots = page.read_text().count("<circle")
    page.write_text(page.read_text() + probe)
    flags = ["--headless", "--no-sandbox", "--disable-background-networking", "--dump-dom"]
    line = ["chromium", *flags, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    shown = subprocess.run(line, capture_output=True, text=True, timeout=120, check=True).stdout
    assert dots > 10 and f"<title>{dots} of {dots}</title>" in shown


def test_other_software_gathers_no_extremes():
    def gathers(device):
        found = tensorweld.estimate(LLAMA, device, tp=2, tokens=1, quantize="w8a8", fusions=False)
        return sum(each.count for each in found.operators if each.operator == "all_gather")

    assert gathers("atlas-a2-376t") == 1 and gathers("generic-cpu") > 80
