"""GGUF files: against llama.cpp's recorded logits and tokens, and the `gguf` package's values."""

import json
import pickle
import shutil
import subprocess
import sys
import zipfile

import gguf
import numpy as np
import pytest
import tensorweld
import torch
from gguf_writing import RECORDED, TYPES, contents, expanded, random_blocks, widened, write
from safetensors.torch import load_file
from tensorweld._checkpoints.gguf import blocks, container, settings, vocabulary
from tensorweld._checkpoints.gguf.architectures import ARCHITECTURES
from tensorweld._checkpoints.gguf.pre_tokenizers import PRE_TOKENIZERS
from tensorweld._checkpoints.loading import load_model, weightless_model
from tensorweld._checkpoints.narrow_layers import narrow_embedding
from tensorweld._checkpoints.quant_linear import QuantLinear
from tensorweld._cli.compare import compare
from tensorweld._cli.generate import generate
from tensorweld._export import mapped_graph
from tensorweld._export.gguf_cache import cached_gguf
from tensorweld._files.hub import Checkpoint
from tensorweld._files.mapped import NeedsPyTorch

LOGITS = load_file(RECORDED / "logits.safetensors")
IDS = LOGITS.pop("ids").long()[None]
TOKENS = json.loads((RECORDED / "tokens.json").read_text())


def load(path, dtype="auto", **keywords):
    return load_model(Checkpoint(str(path), **keywords), dtype)


def error_of(got, wanted):
    return float((got.float() - wanted).norm() / wanted.norm())


def read(name):
    return container.read_file(Checkpoint(str(RECORDED / f"{name}.gguf")))


@pytest.mark.parametrize("name", LOGITS)
def test_the_logits_are_those_of_llama_cpp(name):
    # It takes GELU from a table of f16.
    tolerance = 2e-3 if name.startswith(("gemma", "gpt2", "starcoder")) else 1e-5
    assert error_of(load(RECORDED / f"{name}.gguf")(IDS).logits[0], LOGITS[name]) < tolerance


def test_every_architecture_was_recorded():
    assert {read(name).metadata["general.architecture"] for name in LOGITS} == set(ARCHITECTURES)


def test_the_ways_to_name_a_file(tmp_path, monkeypatch):
    wanted = load(RECORDED / "llama.gguf")(IDS).logits
    shutil.copy(RECORDED / "llama.gguf", tmp_path / "sha256-0123")
    monkeypatch.chdir(tmp_path)
    for model in (
        load("sha256-0123"),
        load(RECORDED, gguf_file="llama.gguf"),
        load(RECORDED.parent, subfolder=RECORDED.name, gguf_file="split-00001-of-00003.gguf"),
        load(RECORDED / "split-00002-of-00003.gguf"),
    ):
        assert torch.equal(model(IDS).logits, wanted)
    with pytest.raises(FileNotFoundError, match="choose a GGUF file with gguf_file"):
        load(RECORDED)
    with pytest.raises(FileNotFoundError, match=r"absent\.gguf is missing"):
        load("absent.gguf")
    with pytest.raises(NotADirectoryError, match="gguf_file is for a folder"):
        load("sha256-0123", gguf_file="other.gguf")


def test_a_split_file_in_the_hubs_cache(tmp_path):
    home, commit = tmp_path / "models--some--model", "0" * 40
    (home / "snapshots" / commit / "f32").mkdir(parents=True)
    for part in RECORDED.glob("split-*"):
        (home / "snapshots" / commit / "f32" / part.name).symlink_to(part)
    hub = dict(cache_dir=tmp_path, revision=commit, local_files_only=True)
    model = load("some/model", gguf_file="f32/split-00001-of-00003.gguf", **hub)
    assert error_of(model(IDS).logits[0], LOGITS["llama"]) < 1e-5


# Types


def linear_of(kind, data, columns):
    width = gguf.GGML_QUANT_SIZES[TYPES[kind]][1]
    stored = container.Stored("w", kind, (len(data), columns), data.reshape(-1, width))
    made = blocks.quantised(stored)
    return QuantLinear(made.encoding, made.codes, made.scale, made.offset, None, None)


def assert_same_values(kind, data, layer):
    """Through the operator and through the embedding, within the bound of docs/gguf.md."""
    wanted = torch.from_numpy(gguf.dequantize(data, TYPES[kind]))
    embedding = torch.nn.Embedding(*wanted.shape)
    narrow_embedding(embedding, layer)
    groups = wanted.unflatten(1, (layer.weight_scale.shape[1], -1))
    if kind in ("Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "MXFP4"):
        bound = 0
    elif layer.weight_offset is None:
        bound = groups.abs() * 2**-11
    else:  # of the largest value that the group's codes can stand for
        reach = 2 ** (int(kind[1]) - 1) + layer.weight_offset.float().abs()
        bound = (reach * layer.weight_scale.float().abs())[..., None] * 2**-11 * 1.01
    for got in (layer(torch.eye(wanted.shape[1])).T, embedding(torch.arange(len(wanted)))):
        assert ((got.reshape(groups.shape) - groups).abs() <= bound).all()


@pytest.mark.parametrize("kind", blocks.FORMATS)
def test_each_type_stays_narrow_and_keeps_its_values(kind, monkeypatch):
    monkeypatch.setattr(blocks, "_CHUNK_BYTES", 1000)
    data = random_blocks(kind, 24, 512)
    layer = linear_of(kind, data, 512)
    assert_same_values(kind, data, layer)
    assert sum(each.nbytes for each in layer.parameters()) <= data.nbytes * 10 / 9


@pytest.mark.parametrize("kind", ["Q4_1", "Q5_1", "Q4_K", "Q5_K"])
@pytest.mark.parametrize(
    ("scale", "minimum", "dtype"),
    [(0, 0.25, torch.float16), (0, 0, torch.float16), (2**-24, 100, torch.float32)],
)
def test_a_minimum_without_a_scale_to_match(kind, scale, minimum, dtype):
    data = random_blocks(kind, 2, 256)
    data[1, :4].view(np.float16)[:] = scale, minimum
    layer = linear_of(kind, data, 256)
    assert layer.weight_offset.dtype == dtype
    assert_same_values(kind, data, layer)


@pytest.mark.parametrize("kind", ["Q8_0", "Q4_K", "IQ4_XS"])
def test_a_scale_that_is_not_finite(kind):
    data = random_blocks(kind, 2, 256)
    data[1, :2].view(np.float16)[:] = np.inf
    with pytest.raises(ValueError, match="the tensor w has a scale that is not finite"):
        linear_of(kind, data, 256)


MIXED = {
    "token_embd": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q5_1", "attn_v": "Q8_0",
    "attn_output": "IQ4_XS", "ffn_down": "Q5_K", "ffn_down_exps": "MXFP4",
}  # fmt: skip


def mixed(layer):
    return MIXED.get(layer, "Q4_1")


def weight_bytes(model):
    return sum(each.nbytes for each in model.parameters())


@pytest.mark.parametrize("name", ["llama-biases", "mixtral", "gpt-oss", "gemma2"])
def test_a_quantised_model_is_its_expanded_one(name, tmp_path):
    metadata, tensors = widened(name, mixed)
    path = write(tmp_path / "narrow.gguf", metadata, tensors)
    model, wide = load(path), load(write(tmp_path / "wide.gguf", metadata, expanded(tensors)))
    assert model.dtype == torch.float32
    assert weight_bytes(model) < weight_bytes(wide) / 5

    shapes = [(key, x.shape, x.dtype) for key, x in model.named_parameters()]
    bare = weightless_model(Checkpoint(path))
    assert [(key, x.shape, x.dtype) for key, x in bare.named_parameters() if x.is_meta] == shapes

    for layer in model.modules():
        if isinstance(layer, QuantLinear):
            assert (layer.quantiser.encoding, layer.quantiser.group_size) == ("int8", 32)
            layer.quantiser = None
    assert error_of(pickle.loads(pickle.dumps(model))(IDS).logits, wide(IDS).logits) < 5e-3


@pytest.mark.parametrize(
    ("name", "kind", "dtype"),
    [("llama", "F16", torch.float16), ("llama", "BF16", torch.bfloat16),
     ("gemma2", "F16", torch.bfloat16)],
)  # fmt: skip
def test_a_file_of_halves_computes_in_them(name, kind, dtype, tmp_path):
    metadata, tensors = widened(name, lambda _: kind)
    model = load(write(tmp_path / "model.gguf", metadata, tensors))
    assert {each.dtype for each in model.parameters()} == {dtype}
    assert model.lm_head.weight is model.model.embed_tokens.weight
    wanted = torch.from_numpy(expanded(tensors)["blk.0.ffn_up.weight"]).to(dtype)
    assert torch.equal(model.model.layers[0].mlp.up_proj.weight, wanted)


def test_other_types_are_expanded_with_one_warning(tmp_path):
    kinds = {"attn_q": "Q2_K", "ffn_up": "Q3_K", "token_embd": "F16", "attn_v": "BF16"}
    metadata, tensors = widened("llama", lambda layer: kinds.get(layer, "Q8_0"))
    path = write(tmp_path / "model.gguf", metadata, tensors)
    with pytest.warns(UserWarning, match="tensors of Q2_K, Q3_K are expanded") as caught:
        model = load(path)
    assert len(caught) == 1
    assert all(each.itemsize <= 2 for each in model.parameters() if each.dim() == 2)
    wide = load(write(tmp_path / "wide.gguf", metadata, expanded(tensors)))
    assert error_of(model(IDS).logits, wide(IDS).logits) < 0.05  # with int8 activations
    with pytest.warns(UserWarning, match="are expanded"):
        assert load(path, "float32").lm_head.weight.dtype == torch.float32


# Settings

ROW = np.ones(16, np.float32)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"general.architecture": "rwkv6"}, "architecture 'rwkv6' is not supported"),
        ("llama", {"general.type": "adapter"}, "general.type is 'adapter'"),
        ("llama", {"llama.logit_scale": 0.5}, "llama.logit_scale is 0.5, which cannot be carried"),
        ("llama", {"llama.final_logit_softcapping": 30.0}, "final_logit_softcapping is 30.0"),
        ("llama", {"llama.attention.sliding_window": 4}, "sliding_window is 4"),
        ("qwen3", {"qwen3.attention.sliding_window": 4}, "sliding_window is 4"),
        ("llama", {"llama.attention.causal": False}, "attention.causal is False"),
        ("llama", {"llama.attention.value_length": 4}, "value_length is 4"),
        ("llama", {"llama.rope.scaling.type": "cubic"}, "RoPE scaling 'cubic'"),
        ("llama", {"llama.rope.dimension_count": 4}, "rope.dimension_count is 4"),
        ("llama", {"llama.attention.head_count": None}, "has no llama.attention.head_count"),
        ("llama", {"llama.attention.head_count": 0}, "head_count is 0, not above 0"),
        ("llama", {"llama.attention.head_count_kv": [1, 2]}, r"is \[1, 2\], not a whole number"),
        ("llama", {"llama.attention.layer_norm_rms_epsilon": None}, "no epsilon"),
        ("llama", {"llama.block_count": 10**9}, "counts 1000000000 layers"),
        ("llama", {"llama.block_count": 1}, "the tensor blk.1.* is unexpected"),
        ("llama", {"llama.feed_forward_length": 9}, r"ffn_gate.weight has the shape \[8, 16\]"),
        ("llama", {"tokenizer.ggml.eos_token_id": 16}, "is 16, and there are 16 tokens"),
        ("mixtral", {"llama.expert_used_count": 4}, "cannot use 4 of 3 experts"),
        ("mixtral", {"llama.expert_gating_func": 2}, "expert_gating_func is 2"),
        ("llama", {"blk.0.ffn_up.weight": None}, "the tensor blk.0.ffn_up.weight is missing"),
        ("llama", {"blk.0.attn_norm.bias": ROW}, "the tensor blk.0.attn_norm.bias is unexpected"),
        ("llama3", {"rope_freqs.weight": ROW}, "rope_freqs.weight is not 4 positive numbers"),
        ("gpt2", {"rope_freqs.weight": ROW}, "rope_freqs.weight is unexpected"),
        ("phi3", {"rope_factors_long.weight": None}, "attn_factor is"),
    ],
)
def test_what_cannot_be_carried_over_is_refused(name, changes, message, tmp_path):
    metadata, tensors = contents(name)
    for key, value in changes.items():
        (tensors if key.endswith((".weight", ".bias")) else metadata)[key] = value
    with pytest.raises(ValueError, match=rf"^\S+model\.gguf: .*{message}"):
        load(write(tmp_path / "model.gguf", metadata, tensors))


def test_the_settings_of_yarn():
    file = read("qwen2")
    given = {"truncate": False, "beta_fast": 16.0, "beta_slow": 2.0, "attn_factor": 1.5}
    file.metadata.update({f"qwen2.rope.scaling.yarn_{key}": x for key, x in given.items()})
    given["attention_factor"] = given.pop("attn_factor")
    assert given.items() <= settings.read_config(file).rope_parameters.items()


@pytest.mark.parametrize("pattern", [3, [True, True, False] * 2])
def test_a_pattern_of_windows(pattern):
    file = read("gemma3")
    file.metadata["gemma3.attention.sliding_window_pattern"] = pattern
    wanted = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    assert settings.read_config(file).layer_types == wanted


def test_an_old_gemma_2_has_its_caps_and_its_window():
    file = read("gemma2")
    for key in ARCHITECTURES["gemma2"].defaults:
        del file.metadata[f"gemma2.{key}"]
    config = settings.read_config(file)
    assert (config.sliding_window, config.attn_logit_softcapping) == (4096, 50)


# Text


@pytest.mark.parametrize("name", [*PRE_TOKENIZERS, "llama", "phi3"])
def test_the_tokens_are_those_of_llama_cpp(name):
    file = read("pairs" if name in PRE_TOKENIZERS else "pieces")
    file.metadata["tokenizer.ggml.pre" if name in PRE_TOKENIZERS else "general.architecture"] = name
    tokenizer = vocabulary.read_tokenizer(file)
    assert tokenizer.encode(TOKENS["text"]) == TOKENS[name]
    plain = TOKENS["text"].partition("<")[0]
    assert tokenizer.decode(tokenizer.encode(plain), skip_special_tokens=True) == plain


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("pre", "viking", "the pre-tokenizer 'viking' is not supported"),
        ("pre", None, "it has no tokenizer.ggml.pre"),
        ("model", "bert", "the tokenizer 'bert' is not supported"),
        ("merges", ["a nothing"], "the merge 'a nothing' is not of two tokens"),
        ("token_type", [1], "token_type has 1 items"),
        ("tokens", [1], "tokens is not an array of strings"),
        ("remove_extra_whitespaces", True, "remove_extra_whitespaces is not supported"),
    ],
)
def test_a_tokenizer_that_would_differ_is_refused(key, value, message):
    file = read("pairs")
    file.metadata[f"tokenizer.ggml.{key}"] = value
    with pytest.raises(ValueError, match=message):
        vocabulary.read_tokenizer(file)


def test_end_tokens_and_sampling():
    file = read("pairs")
    file.metadata.update({"tokenizer.ggml.eot_token_id": 9, "general.sampling.top_k": 7})
    file.metadata["general.sampling.mirostat"] = 2
    with pytest.warns(UserWarning, match="general.sampling.mirostat is not honoured"):
        config = vocabulary.read_generation_config(file, 600)
    assert (config.eos_token_id, config.do_sample, config.top_k) == ([2, 9, 3, 4], True, 7)
    file.metadata["tokenizer.ggml.tokens"][4] = "<|return|>"
    del file.metadata["general.sampling.mirostat"]
    assert vocabulary.read_generation_config(file, 600).eos_token_id == [2, 9, 4]


def test_the_cache_follows_the_file(tmp_path, monkeypatch):
    def refuse(checkpoint, dtype, path):
        tried.append(dtype)
        raise NeedsPyTorch("it is odd")

    tried, path = [], shutil.copy(RECORDED / "llama.gguf", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(mapped_graph, "write_graph", refuse)
    for dtype, is_changed in [("auto", 0), ("auto", 0), ("float32", 0), ("auto", 1)]:
        if is_changed:
            shutil.copy(RECORDED / "qwen3.gguf", path)
        with pytest.raises(NeedsPyTorch, match="it is odd"):
            cached_gguf(Checkpoint(path), dtype, {})
    assert tried == ["auto", "float32", "auto"]
    monkeypatch.setenv("XDG_CACHE_HOME", path)
    with pytest.raises(NeedsPyTorch, match="the cache cannot be written"):
        cached_gguf(Checkpoint(path), "auto", {})


def test_int4_does_not_calibrate_what_is_quantised_already(tmp_path):
    path = write(tmp_path / "model.gguf", *widened("llama", lambda _: "Q8_0"))
    with pytest.warns(UserWarning, match="quantised already"):
        tensorweld.from_pretrained(path, quantize="int4")


def test_compare_takes_a_file_of_floats(tmp_path, capsys):
    text = {key: x for key, x in contents("pairs")[0].items() if key.startswith("tokenizer")}
    metadata, tensors = widened("llama", lambda _: "BF16", len(text["tokenizer.ggml.tokens"]))
    path = write(tmp_path / "model.gguf", metadata | text, tensors)
    flags = ["--quantize", "int8", "--windows", "1", "--runs", "0", "--json"]
    assert compare([str(path), *flags]) == 0
    assert 0 < json.loads(capsys.readouterr().out)["rows"][-1]["kl"] < 0.1


def test_the_commands(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    text = {key: x for key, x in contents("pairs")[0].items() if key.startswith("tokenizer")}
    text["tokenizer.chat_template"] = "{{ bos_token }}{{ messages[0].content }}<tool>"
    text["tokenizer.chat_template.other"] = "unused"
    metadata, tensors = widened("llama", mixed, len(text["tokenizer.ggml.tokens"]))
    tensors = {name: x for name, x in tensors.items() if not name.startswith("blk.1")}
    path = write(tmp_path / "model.gguf", metadata | text | {"llama.block_count": 1}, tensors)

    tokenizer, eager = tensorweld.load_tokenizer(path), load(path)
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "say"}], return_tensors="pt")
    assert tokenizer.decode(ids["input_ids"][0]) == "<s>say<tool>"
    wanted = eager.generate(**ids, max_new_tokens=5)
    model = tensorweld.from_pretrained(path)
    assert torch.equal(model.generate(**ids, max_new_tokens=5), wanted)
    assert tensorweld.stats(model).left_fast_path == ()

    answer = tokenizer.decode(wanted[0, ids["input_ids"].shape[1] :], skip_special_tokens=True)
    words = [str(tmp_path), "say", "--gguf-file", "model.gguf", "--max-new-tokens", "5"]
    assert generate(words) == 0
    said = capsys.readouterr()
    assert said.out == f"{answer}\n" and "fallbacks: none" in said.err
    (entry,) = tmp_path.glob("tensorweld/gguf/*.pt2")
    stored = sum(x.file_size for x in zipfile.ZipFile(entry).infolist() if "/weight_" in x.filename)
    assert weight_bytes(eager) <= stored < 1.05 * weight_bytes(eager)  # the head is the embedding
    script = (
        "import sys; from tensorweld._cli.main import _run; _run(sys.argv[1:]); "
        "assert not {'torch', 'transformers', 'numpy'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", script, "generate", *words], capture_output=True)
    assert (done.returncode, done.stdout.decode()) == (0, said.out)
