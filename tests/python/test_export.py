"""`tensorweld export`, and all that takes its files: run, bench, load and generate."""

import copy
import json
import os
import resource
import subprocess
import sys
import zipfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import architectures
import pytest
import tensorweld
import torch
import transformers
from exporting import command, exported, refusal, run, small
from models import tokens
from tensorweld._cli.export import export
from tensorweld._cli.generate import generate
from tensorweld._export import archive
from tensorweld._export.step import Step

CLOSE = dict(atol=2e-5, rtol=1e-4)


@pytest.fixture(scope="module")
def model(small_decoder):
    return small_decoder


@pytest.fixture(scope="module")
def file(decoder_file):
    return decoder_file


@pytest.mark.parametrize("name", ["phi3", "gemma3"])
def test_steps_give_pytorchs_logits(name, tmp_path):
    model = small(name)
    path = exported(model, tmp_path, "--all-logits")
    ids = tokens(2, 24)
    exact = model(ids).logits
    torch.testing.assert_close(run(path, {"input_ids": ids})["logits"], exact, **CLOSE)
    cache, past = {}, 0
    for count in (1, 19, 1, 3):
        given = cache | {"input_ids": ids[:, past : past + count], "past_length": past}
        cache = run(path, given, "--size", "capacity=30")
        torch.testing.assert_close(cache.pop("logits"), exact[:, past : past + count], **CLOSE)
        past += count


def test_pytorch_opens_and_runs_the_file(model, file):
    files = {"tensorweld.json": ""}
    program = torch.export.load(file, extra_files=files)
    ids, cache = tokens(2, 5), [torch.zeros(2, 2, 9, 32), torch.zeros(2, 2, 9, 32)]
    mask, positions = (torch.arange(9) < 5).repeat(2, 1), torch.arange(5).repeat(2, 1)
    logits = program.module()(ids, mask, torch.tensor(0), positions, *cache)["logits"]
    torch.testing.assert_close(logits, model(ids).logits[:, -1:], **CLOSE)
    ours = run(file, {"input_ids": ids}, "--size", "capacity=9")
    torch.testing.assert_close([ours["keys_0"], ours["values_0"]], cache, **CLOSE)
    assert json.loads(files["tensorweld.json"])["version"] == 1


def test_tied_weights_are_stored_once(model, file):
    members = [m for m in zipfile.ZipFile(file).infolist() if "/weight_" in m.filename]
    tensors = [*model.parameters(), *model.buffers()]
    assert sum(m.file_size for m in members) == sum(tensor.nbytes for tensor in tensors)


def test_the_file_names_no_folder_of_this_machine(file):
    zipped = zipfile.ZipFile(file)
    whole = b"".join(map(zipped.read, zipped.namelist()))
    assert b"transformers/models/llama/modeling_llama.py" in whole
    for folder in (
        Path(transformers.__file__).parents[1],
        Path(__file__).parents[2],
        file.parents[1],
    ):
        assert os.fsencode(folder) not in whole


ROPES = {
    "phi3": dict(
        max_position_embeddings=2048,
        original_max_position_embeddings=520,
        rope_parameters=dict(
            rope_type="longrope", short_factor=[1.0] * 8, long_factor=[1.0 + i for i in range(8)]
        ),
    ),
    "llama": dict(
        max_position_embeddings=520, rope_parameters=dict(rope_type="dynamic", factor=4.0)
    ),
}


@pytest.mark.filterwarnings("ignore:the sequence is longer")
@pytest.mark.parametrize("name", ROPES)
def test_rope_that_follows_the_length(name, tmp_path):
    model = small(name, initializer_range=0.1, eos_token_id=None, **copy.deepcopy(ROPES[name]))
    loaded = tensorweld.load(path := exported(model, tmp_path))
    for length in (9, 520, 521, 600):  # the last three are run in two pieces
        ids = tokens(1, length)
        exact = copy.deepcopy(model)(ids).logits[:, -1]
        torch.testing.assert_close(torch.tensor(loaded.logits(ids)), exact, atol=5e-4, rtol=1e-4)
    # Phi means to fill its cache again at the turn, but with one, Transformers drops the context.
    ids, settings = tokens(1, 517), dict(max_new_tokens=8, use_cache=name != "phi3")
    assert torch.equal(loaded.generate(ids, **settings), model.generate(ids, **settings))
    assert command("estimate", path, "--device", "h100-80gb").returncode == 0


def test_a_config_may_still_ask_for_router_logits(tmp_path):
    model, ids = small("qwen3_moe", output_router_logits=True), tokens(1, 5)
    logits = tensorweld.load(exported(model, tmp_path)).logits(ids)
    torch.testing.assert_close(torch.tensor(logits), model(ids).logits[:, -1], **CLOSE)


def test_models_that_a_fixed_cache_does_not_suit(tmp_path):
    with pytest.warns(
        UserWarning, match="other logits in Transformers when a batch has no padding"
    ):
        exported(small("doge", num_hidden_layers=2), tmp_path)
    with pytest.raises(ValueError, match="GitForCausalLM gives other logits"):
        exported(architectures.build("git"), tmp_path)
    with pytest.raises(RuntimeError, match=r"Qwen4ExpForCausalLM is not one graph"):
        Step(architectures.build("qwen4_exp_text"))


def test_steps_that_do_not_fit(file):
    ids = tokens(1, 4)
    assert "room for 3 tokens" in refusal(file, {"input_ids": ids}, "--size", "capacity=3")
    assert "no cache is given" in refusal(file, {"input_ids": ids, "past_length": 2})
    assert "input 'input_ids' is i32[1, 4]" in refusal(file, {"input_ids": ids.int()})
    assert "'input_ids' is in no --input file" in refusal(file, {"ids": ids})


# tensorweld.load


def test_generate_gives_transformers_tokens(model, file):
    loaded = tensorweld.load(file, threads=2)
    ids = tokens(2, 7)
    mask = torch.tensor([[1] * 7, [0] * 3 + [1] * 4])
    for settings in ({}, {"repetition_penalty": 1.5}):
        settings |= dict(attention_mask=mask, max_new_tokens=12, do_sample=False)
        assert torch.equal(loaded.generate(ids, **settings), model.generate(ids, **settings))
    once = model.generate(ids, attention_mask=mask, max_new_tokens=1)
    assert torch.equal(loaded.generate(ids, mask.float(), max_new_tokens=1), once)
    whole = model.generate(ids[:1], max_new_tokens=6)[0].tolist()
    assert loaded.generate(whole[:7], max_length=13) == whole
    assert list(loaded.stream(whole[:7], max_new_tokens=6)) == whole[7:]
    text = " ".join(f"w{token}" for token in whole[:7])
    assert loaded.generate(text, max_new_tokens=6) == " ".join(f"w{t}" for t in whole[7:])
    settings = dict(attention_mask=mask, max_new_tokens=6, eos_token_id=whole[8])
    assert torch.equal(loaded.generate(ids, **settings), model.generate(ids, **settings))


def test_the_cache_grows_and_long_prompts_come_in_chunks(model, file):
    loaded = tensorweld.load(file)
    ids = tokens(2, 600)
    torch.testing.assert_close(
        torch.tensor(loaded.logits(ids)), model(ids).logits[:, -1], atol=2e-4, rtol=1e-4
    )
    settings = dict(max_new_tokens=10, eos_token_id=508)
    short = ids[:, :250]
    assert torch.equal(loaded.generate(short, **settings), model.generate(short, **settings))
    assert loaded.stats().held_bytes == 2 * 2 * 2 * 320 * 32 * 4
    assert loaded.cache_bytes == 2 * 2 * 2 * (768 + 320) * 32 * 4  # with that of logits()


@pytest.mark.parametrize(
    ("settings", "warper"),
    [
        (dict(top_k=4), transformers.TopKLogitsWarper(4)),
        (dict(top_p=0.5), transformers.TopPLogitsWarper(0.5)),
        (dict(min_p=0.3), transformers.MinPLogitsWarper(0.3)),
    ],
)
def test_sampling_follows_transformers_distribution(model, file, settings, warper):
    draws, loaded = 2000, tensorweld.load(file)
    settings = dict(do_sample=True, temperature=0.8, top_k=0, max_new_tokens=1, seed=5) | settings
    drawn = loaded.generate([[7]] * draws, **settings)
    assert drawn == loaded.generate([[7]] * draws, **settings)
    wanted = warper(None, model(torch.tensor([[7]])).logits[:, -1] / 0.8).softmax(-1)[0]
    counts = Counter(row[1] for row in drawn)
    assert set(counts) == set(wanted.nonzero().flatten().tolist()) and len(counts) > 1
    for token, count in counts.items():
        assert abs(count - draws * wanted[token]) < 4 * (draws * wanted[token]) ** 0.5


def test_two_models_generate_at_once(file):
    def answer(_):
        return tensorweld.load(file).generate([5, 6, 7], max_new_tokens=40)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(answer, range(2))) == [answer(0)] * 2


def test_mistakes_in_python(file, tmp_path):
    loaded = tensorweld.load(file)
    for prompt, settings, kind, message in [
        ([], {}, ValueError, "empty"),
        ([509], {}, IndexError, "509"),
        ([-1], {}, IndexError, "-1"),
        ([5], {"num_beams": 2}, ValueError, "beam"),
        ([5], {"top_q": 2}, TypeError, "top_q"),
        ([5.5], {}, TypeError, "whole numbers"),
        (None, {}, TypeError, "not NoneType"),
        (["w5", [5]], {}, TypeError, "not both"),
        ("w5", {"tools": []}, TypeError, "tools"),
        ([5], {"guidance_scale": 2}, ValueError, "guidance_scale"),
        ([5], {"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ([5], {"suppress_tokens": "w5"}, ValueError, "suppress_tokens"),
        ([5], {"bad_words_ids": [[509]]}, ValueError, "bad_words_ids"),
        ([5], {"stop_strings": [""]}, ValueError, "stop_strings"),
        ([5], {"do_sample": True, "top_p": 2}, ValueError, "top_p"),
    ]:
        with pytest.raises(kind, match=message):
            loaded.generate(prompt, **settings)
    stream = loaded.stream([5], max_new_tokens=3)
    first, _ = next(stream), loaded.logits([6])
    assert [5, first, *stream] == loaded.generate([5], max_new_tokens=3)
    with pytest.raises(tensorweld.OptionError, match="no parameter's name has 'up_prj'"):
        tensorweld.load(file, quantize="w8a8", quantize_skip="up_prj")
    with pytest.raises(FileNotFoundError):
        tensorweld.load(tmp_path / "absent.pt2")
    with pytest.raises(ValueError, match="not a decoder"):
        tensorweld.load(Path(__file__).parents[2] / "examples" / "smollm2.tw")


def test_the_command_generates_without_pytorch(file, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    flags = ["--max-new-tokens", "8", "--system", "w7"]
    assert generate([str(file.with_name("source")), "w5 w6", *flags]) == 0
    script = (
        "import sys; from tensorweld._cli.main import _run; _run(sys.argv[1:]); "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    words = [sys.executable, "-c", script, "generate", file, "-", *flags]
    done = subprocess.run(words, input="\ufeffw5 w6\r\n", capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, capsys.readouterr().out)
    assert "prompt: 6 tokens" in done.stderr and "fallbacks: none" in done.stderr


# Narrow weights, and none


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen2", dict(quantize="mxfp4", quantize_head="fp8")),
        ("llama", dict(quantize="w8a8_static", quantize_skip="o_proj")),
        ("gpt2", dict(quantize="w4a8", group_size=32, activation_scales=32)),
    ],
)
def test_stored_weights_give_what_quantize_does(name, options, tmp_path):
    model, ids = small(name, torch.bfloat16), tokens(1, 9)
    flags = [f"--{key}={value}" for key, value in options.items()]
    if options["quantize"] == "w8a8_static":
        text = "\ufeff" + "\r\n".join(f"w{token}" for token in ids[0])
        (tmp_path / "text").write_text(text, "utf-8")
        flags += ["--calibration", str(tmp_path / "text")]
        options = options | {"calibration": [dict(input_ids=ids, logits_to_keep=1)]}
    path = exported(model, tmp_path, *flags)
    wanted = tensorweld.compile(model, **options)(ids, logits_to_keep=1).logits
    assert torch.equal(run(path, {"input_ids": ids})["logits"], wanted)
    assert tensorweld.load(path).logits(ids) == wanted[0].tolist()
    weights = [m for m in zipfile.ZipFile(path).infolist() if "/weight_" in m.filename]
    floats = sum(each.nbytes for each in model.parameters(recurse=True))
    tables = sum(m.weight.nbytes for m in model.modules() if isinstance(m, torch.nn.Embedding))
    assert sum(m.file_size for m in weights) - tables < 0.75 * floats


def test_a_float_file_is_quantised_as_it_loads(model, file):
    ids = tokens(1, 9)
    options = dict(quantize="w8a8_static", quantize_skip="up_proj")
    calls = [dict(input_ids=ids, logits_to_keep=1)]
    wanted = tensorweld.compile(model, calibration=calls, **options)(**calls[0]).logits
    assert tensorweld.load(file, calibration=[ids], **options).logits(ids) == wanted[0].tolist()
    flags = [f"--{key}={value}" for key, value in options.items()]
    assert torch.equal(run(file, {"input_ids": ids}, *flags)["logits"], wanted)


def test_no_weights_needs_only_the_config(model, tmp_path):
    config = copy.deepcopy(model.config)
    config.vocab_size, config.intermediate_size = 2**27, 2**26  # 170 GB
    config.save_pretrained(tmp_path)
    path = tmp_path / "shape.pt2"
    assert export([str(tmp_path), "-o", str(path), "--no-weights", "--quantize", "w4a8"]) == 0
    assert path.stat().st_size < 2**20
    text = command("opt", path).stdout
    assert "= attention(" in text and "= static_quant_linear_int4(" in text
    assert "exported without weights" in refusal(path, {"input_ids": tokens(1, 2)})
    with pytest.raises(ValueError, match="exported without weights"):
        tensorweld.load(path)


# The other commands


def test_bench_profiles_prefill_and_decode(model, file):
    flags = "--json", "--profile", "--runs=1", "--tokens=20,1", "--context=9"
    done = command("bench", file, *flags, "--disable=hoist_slices")
    report = json.loads(done.stdout)
    assert min(report["limits"].values()) > 0
    assert [(r["phase"], r["context"], r["difference"]) for r in report["runs"]] == [
        ("prefill", 9, 0),
        ("decode", 9, 0),
    ]
    layer = sum(each.numel() for each in model.model.layers.parameters() if each.dim() == 2)
    for each in report["runs"]:
        rows, count = {row["operator"]: row for row in each["profile"]}, each["tokens"]
        assert rows["linear"]["ops"] == 2 * (count * layer + model.lm_head.weight.numel())
        assert rows["attention"]["ops"] == 4 * 128 * sum(range(10, 10 + count))
        assert all(row["ms"] > 0 for row in rows.values())
    prefill = json.loads(command("bench", file, *flags).stdout)["runs"][0]["profile"]
    (hoisted,) = (row["ops"] for row in prefill if row["operator"] == "linear")
    assert hoisted < 2 * 20 * layer / 2  # most of the last layer is for the last token alone
    assert "decode      128       1" in command("bench", file, "--runs=1").stdout


def test_ranks_give_the_same_step(file):
    ids = {"input_ids": tokens(1, 9)}
    torch.testing.assert_close(run(file, ids, "--tp", "2"), run(file, ids), **CLOSE)


def test_opt_and_explain_take_the_options(file):
    assert "symbol capacity = 1024" in command("opt", file).stdout
    assert "add_rms_norm" not in command("explain", file, "--disable", "add_norm").stdout
    assert "static_quant_linear" in command("explain", file, "--quantize", "w8a8").stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize", "w8a8_static"], "--calibration FILE go together"),
        (["--quantize", "w9"], "w8a8"),
        (["--disable", "add_norm"], "give it when the file is run"),
    ],
)
def test_exports_mistakes_of_usage(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        export(["model", "-o", "model.pt2", *flags])
    assert message in capsys.readouterr().err


def test_a_file_is_replaced_whole_and_keeps_its_mode(model, tmp_path):
    path = tmp_path / "model.pt2"
    path.write_text("old")
    program = archive.exported_program(model, Step(model, with_sources=False))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"cannot write .*too large"):
            archive.save(program, {}, str(path))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["model.pt2"] and path.read_text() == "old"
    path.chmod(0o600)
    (tmp_path / "link").symlink_to(path)
    (tmp_path / "usual").touch()
    for name in ("link", "new"):
        archive.save(program, {}, str(tmp_path / name))
    assert zipfile.is_zipfile(path) and path.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "new").stat().st_mode == (tmp_path / "usual").stat().st_mode
