"""Finding and loading a checkpoint. test_checkpoints.py has the formats of quantised ones."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import tensorweld
import torch
import transformers
from exporting import save_with_tokenizer, small
from models import TINY, build, tokens
from safetensors.torch import load_file, save_file
from tensorweld._checkpoints.loading import (
    load_decoder,
    load_model,
    load_tokenizer,
    weightless_model,
)
from tensorweld._cli import main
from tensorweld._files.hub import Checkpoint

pytestmark = pytest.mark.filterwarnings("error::UserWarning:tensorweld")

WEIGHTS = "model.safetensors"
QUERY = "model.layers.0.self_attn.q_proj"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0123\nsize 4096\n"
IDS = tokens(1, 9)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_with_tokenizer(small("llama"), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return Path(shutil.copytree(original, tmp_path / "model"))


def load(folder, dtype="auto", **hub):
    return load_model(Checkpoint(str(folder), **hub), dtype)


def refusal(folder, function=load_model):
    with pytest.raises((ValueError, OSError)) as caught:
        function(Checkpoint(str(folder)))
    assert "\n" not in str(caught.value)
    return str(caught.value)


def set_keys(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def set_tensors(folder, changes):
    """None removes one."""
    tensors = load_file(folder / WEIGHTS) | changes
    save_file({k: v.clone() for k, v in tensors.items() if v is not None}, folder / WEIGHTS)


def assert_same(got, want):
    assert type(got) is type(want)
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


# Tensors


@pytest.mark.parametrize(
    ("name", "value", "complaint"),
    [
        ("lm_head.weight", None, "is missing"),
        ("model.norm.weight", None, "is missing"),
        (f"{QUERY}.weight", torch.ones(64, 128), "has the shape [64, 128], not [128, 128]"),
        (f"{QUERY}.weight", torch.ones(128, 128).char(), "is torch.int8, but there is no quant"),
        (f"{QUERY}.bias", torch.ones(128), "is unexpected"),
        (f"{QUERY}.weight_scale", torch.ones(1), "is unexpected"),
    ],
)
def test_a_wrong_tensor(folder, name, value, complaint):
    set_tensors(folder, {name: value})
    assert f"{folder}: the tensor {name} {complaint}" in refusal(folder)


@pytest.mark.parametrize("expert", [0, 7])
def test_a_missing_expert(expert, tmp_path):
    small("qwen3_moe").save_pretrained(tmp_path)
    name = f"model.layers.0.mlp.experts.{expert}.down_proj.weight"
    set_tensors(tmp_path, {name: None})
    assert f"{name} is missing" in refusal(tmp_path)


def test_a_tensor_that_the_model_has_no_place_for(folder):
    set_tensors(folder, {"value_head.weight": torch.ones(2)})
    with pytest.warns(UserWarning, match="does not use value_head.weight"):
        load(folder)


def test_shards_that_disagree(tmp_path):
    model = small("llama")
    model.save_pretrained(tmp_path, max_shard_size="300kB")
    assert_same(load(tmp_path), model)
    first, *_, last = sorted(tmp_path.glob("*.safetensors"))
    name, tensor = load_file(first).popitem()
    save_file({k: v.clone() for k, v in (load_file(last) | {name: tensor * 2}).items()}, last)
    assert f"{name} has different values in {first} and {last}" in refusal(tmp_path)


def test_weights_stay_mapped_from_their_file(folder):
    model = load(folder)
    mappings = Path("/proc/self/maps").read_text().splitlines()
    lines = [line for line in mappings if str(folder / WEIGHTS) in line]
    spans = [range(*(int(end, 16) for end in line.split()[0].split("-"))) for line in lines]
    assert all(any(each.data_ptr() in span for span in spans) for each in model.parameters())


# Files


@pytest.mark.parametrize(
    "file", [WEIGHTS, "config.json", "generation_config.json", "tokenizer.json"]
)
def test_a_damaged_file(folder, file):
    function, path = load_tokenizer if file == "tokenizer.json" else load_model, folder / file
    content = path.read_bytes()
    for length in (0, len(content) // 2):
        path.write_bytes(content[:length])
        cause = "is cut short" if file == WEIGHTS else "is not JSON"
        assert f"{path} {cause}" in refusal(folder, function)
    path.write_text(POINTER)
    assert f"{path} is a Git LFS pointer" in refusal(folder, function)


def test_what_is_not_there(folder):
    assert "is a file: give the folder" in refusal(folder / WEIGHTS)
    assert "is neither a folder nor a hub name" in refusal(folder / "absent")
    (folder / WEIGHTS).unlink()
    assert f"found neither {WEIGHTS}" in refusal(folder)
    (folder / WEIGHTS).symlink_to("../blobs/0123")
    assert "is a link to ../blobs/0123, which is not there" in refusal(folder)
    (folder / "config.json").unlink()
    assert "config.json is missing" in refusal(folder)


def test_a_config_as_an_editor_saves_it(folder, original):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_text(text, newline="\r\n")
    assert_same(load(folder), load(original))
    (folder / "config.json").write_text(text, encoding="utf-8-sig")
    assert re.search("config.json.*BOM", refusal(folder))


@pytest.mark.parametrize("function", [load_model, weightless_model])
@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (dict(model_type="llamma"), "the model_type 'llamma'; did you mean 'llama'\\?$"),
        (dict(model_type="frobnicator"), "the model_type 'frobnicator'$"),
        (dict(model_type=None), "no model_type"),
        (dict(model_type=["llama"]), "model_type"),
        (dict(hidden_size="128"), "hidden_size"),
        (dict(num_hidden_layers=1.5), "num_hidden_layers"),
        (dict(num_attention_heads=0), "num_attention_heads"),
        (dict(intermediate_size=-1), "intermediate_size"),
        (dict(hidden_act="sillu"), "hidden_act 'sillu'"),
        (dict(dtype="bfloat61"), "dtype 'bfloat61'"),
        (dict(rope_parameters=dict(rope_type="yran", rope_theta=1e4)), "rope_type 'yran'"),
        (dict(architectures="LlamaForCausalLM"), "architectures"),
        (dict(architectures=["LlamaForPoetry"]), "no LlamaForPoetry"),
    ],
)
def test_a_mistyped_config(folder, keys, cause, function):
    set_keys(folder / "config.json", **keys)
    assert re.match(f"{folder}/config.json: .*{cause}", refusal(folder, function))


def test_a_misspelt_key(folder):
    path = folder / "config.json"
    path.write_text(path.read_text().replace("rms_norm_eps", "rms_norm_esp"))
    with pytest.warns(UserWarning, match="'rms_norm_esp' is not read; did you mean 'rms_norm_eps'"):
        load(folder)


# Classes


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("bert", "BertModel"),
        ("bert", "BertForMaskedLM"),
        ("llama", "LlamaForSequenceClassification"),
        ("t5", "T5ForConditionalGeneration"),
    ],
)
def test_the_class_is_the_one_that_was_saved(kind, name, tmp_path):
    config = transformers.AutoConfig.for_model(kind, **TINY | dict(num_hidden_layers=1))
    model = getattr(transformers, name)(config)
    model.save_pretrained(tmp_path)
    assert_same(load(tmp_path), model)
    cause = "lm_head.weight is missing" if kind == "llama" else f"this is a {name}, and not a"
    assert cause in refusal(tmp_path, load_decoder)


OWN_CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM
Path({marker!r}).touch()
class OwnConfig(LlamaConfig):
    model_type = "own"
class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_checkpoints_own_code_runs_only_if_trusted(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    monkeypatch.setattr("builtins.input", lambda *_: "yes")
    (folder / "own.py").write_text(OWN_CODE.format(marker=str(marker := tmp_path / "marker")))
    classes = dict(AutoConfig="own.OwnConfig", AutoModelForCausalLM="own.OwnForCausalLM")
    keys = dict(model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    set_keys(folder / "config.json", **keys)
    for function in (load_model, weightless_model, load_tokenizer):
        assert "--trust-remote-code" in refusal(folder, function)
    with pytest.raises(ValueError, match="trust_remote_code=True"):
        tensorweld.from_pretrained(folder, trust_remote_code=None)
    with pytest.raises(TypeError, match="True or False"):
        tensorweld.from_pretrained(folder, trust_remote_code="no")
    assert not marker.exists()
    assert type(load(folder, trust_remote_code=True)).__name__ == "OwnForCausalLM"


# Transformers' tables


def quantise_as_saved(folder):
    """The attention's and the experts' weights become int8, under the names that they have."""
    changes = {}
    for name, weight in load_file(folder / WEIGHTS).items():
        if weight.dim() == 2 and re.search(r"(self_attn|attention|experts)\.", name):
            scale = changes[f"{name}_scale"] = weight.float().abs().amax(1, True) / 127
            changes[name] = (weight / scale).round().char()
    set_tensors(folder, changes)
    targets = [name.removesuffix(".weight") for name in changes if name.endswith(".weight")]
    group = dict(targets=targets, weights=dict(type="int", num_bits=8, strategy="channel"))
    return dict(quant_method="compressed-tensors", format="int-quantized", config_groups={0: group})


@pytest.mark.parametrize("section", ["quantization_config", "compression_config"])
@pytest.mark.parametrize("name", ["mixtral", "phimoe", "gpt_neox", "qwen3_vl"])
def test_saved_names_of_a_quantised_model(name, section, tmp_path):
    model = build(name, torch.float32) if name == "qwen3_vl" else small(name)
    model.save_pretrained(tmp_path)
    set_keys(tmp_path / "config.json", **{section: quantise_as_saved(tmp_path)})
    loaded = load(tmp_path)
    assert any(each.dtype == torch.int8 for each in loaded.parameters())
    want = model(IDS).logits
    torch.testing.assert_close(loaded(IDS).logits, want, rtol=0, atol=0.02 * want.abs().max())


def test_what_stays_in_fp32(tmp_path):
    small("deepseek_v3", first_k_dense_replace=0).save_pretrained(tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16)
    wide = {name for name, x in theirs.state_dict().items() if x.dtype == torch.float32}
    set_keys(tmp_path / "config.json", quantization_config=quantise_as_saved(tmp_path))
    ours = load(tmp_path, torch.bfloat16).state_dict()
    assert wide and wide == {
        n for n in ours if ours[n].dtype == torch.float32 and "_scale" not in n
    }


# The hub


@pytest.fixture
def hub(original, tmp_path, monkeypatch):
    """Keywords for a model that lies in a subfolder, on a branch, in a cache of its own."""
    repository, commit = tmp_path / "hub" / "models--someone--tiny", "a" * 40
    shutil.copytree(original, repository / "snapshots" / commit / "inner")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    place = dict(revision="v2", cache_dir=tmp_path / "hub", subfolder="inner")
    return place | dict(local_files_only=True, token="unused")


def test_the_hubs_keywords(hub, original):
    assert_same(tensorweld.from_pretrained("someone/tiny", **hub), load(original))
    assert load_tokenizer(Checkpoint("someone/tiny", **hub))("w7")["input_ids"] == [7]
    for change in (dict(revision="v1"), dict(subfolder="other")):
        with pytest.raises(FileNotFoundError, match=r"someone/tiny.*config.json is not in"):
            tensorweld.from_pretrained("someone/tiny", **hub | change)


def test_the_hubs_flags(hub, capfd):
    want = tensorweld.estimate("someone/tiny", device="h200", **hub)
    flags = [f"--{key.replace('_', '-')}={hub[key]}" for key in hub if key != "local_files_only"]
    words = ["estimate", "--local-files-only", "someone/tiny", *flags, "--device", "h200", "--json"]
    assert main._run(words) == 0
    assert json.loads(capfd.readouterr().out)["weight_bytes"] == want.weight_bytes


# Versions


def test_an_old_or_absent_transformers_is_named(original, monkeypatch):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "5.13.0")
    with pytest.raises(ImportError, match=r"needs transformers 5.17 or newer, and 5.13.0 is"):
        tensorweld.from_pretrained(original)
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ImportError, match="and none is installed: pip install"):
        tensorweld.from_pretrained(original)
