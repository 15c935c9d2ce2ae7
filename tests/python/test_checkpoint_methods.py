"""GPTQ, AWQ, FP8, MXFP4 and NVFP4 checkpoints that their own tools wrote, against those tools' own
dequantisation. checkpoints/README.md says how the stored ones were made."""

import json
import re
import shutil
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import tensorweld
import torch
from checks import BF16, F32
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import dequantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from exporting import run
from models import build, logits_by_step, rms_error
from safetensors.torch import load_file, save_file
from tensorweld._checkpoints.compressed import _is_plain_linear
from tensorweld._cli.export import export
from tensorweld._report import recording
from test_checkpoints import (
    DYNAMIC,
    IDS,
    LAYER,
    QUERY,
    SeparateExperts,
    assert_refused,
    edit_config,
    edit_tensors,
    fp8,
    group,
    load_eager,
    narrow_layers,
    write,
)
from torchao.prototype.mx_formats.mx_tensor import to_mx
from transformers import AutoModelForCausalLM, FineGrainedFP8Config, Mxfp4Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.models.falcon.modeling_falcon import FalconLinear

STORED = Path(__file__).parent / "checkpoints"
DOWN = f"{LAYER}.mlp.down_proj"
EXPERTS = f"{LAYER}.mlp.experts"

# The encodings of each one's quantised layers.
ENCODINGS = {
    "gptq-v1": ["int4"] * 4 + ["int8", "int4"],
    "gptq-v2": ["int8"] * 4 + ["int4"] * 3,
    "gptq-experts": ["int4"] * 6,
    "awq": ["int4"] * 6,
    "actorder": ["int4"] * 7,
    "modelopt-nvfp4": ["fp4"] * 7,
}

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint asks for NVFP4 activations")


def expected(name):
    stored = load_file(STORED / name / "expected.tensors")
    return stored["input_ids"], stored["logits"]


def assert_close(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=2e-5 * want.abs().max().item())


def encodings(model):
    return [layer.encoding for layer in narrow_layers(model).values()]


@pytest.fixture
def copy_of(tmp_path):
    return lambda name: shutil.copytree(STORED / name, tmp_path / name)


@pytest.mark.parametrize("name", ENCODINGS)
def test_a_stored_checkpoint(name):
    ids, want = expected(name)
    model = load_eager(STORED / name, F32)
    assert encodings(model) == ENCODINGS[name]
    assert_close(model(ids).logits, want)
    for dtype in ("auto", BF16):
        assert rms_error(load_eager(STORED / name, dtype)(ids).logits, want) < 0.1 * want.std()


@pytest.mark.parametrize(("name", "merged"), [("gptq-experts", 1), ("modelopt-nvfp4", 2)])
def test_compiled(name, merged):
    """These have the steps around the operator: a gather before it, and a product after it."""
    ids, want = expected(name)
    model = tensorweld.from_pretrained(STORED / name, dtype=F32)
    with recording() as report:
        assert_close(torch.cat(logits_by_step(model, ids, 12), 1), want)
    assert not report.fallbacks and not tensorweld.stats(model).left_fast_path, report
    assert report.formed["merged_linear"] == merged


def test_reordered_columns_are_exported_and_sharded(tmp_path):
    ids, want = expected("gptq-v1")
    path = tmp_path / "model.pt2"
    assert export([str(STORED / "gptq-v1"), "-o", str(path), "--dtype=fp32", "--all-logits"]) == 0
    for flags in ([], ["--tp", "2"]):
        assert_close(run(path, {"input_ids": ids}, *flags)["logits"], want)


def test_what_autogptq_left(copy_of):
    """It named no format, gave every layer a bias of zeros, and at first saved no g_idx."""

    def make_old(tensors):
        tensors[f"{DOWN}.bias"] = torch.zeros(64, dtype=torch.float16)

    def without_format(config):
        del config["format"], config["checkpoint_format"], config["pack_dtype"]

    folder = copy_of("gptq-v1")
    edit_config(folder, without_format)
    edit_tensors(folder, make_old)
    ids, want = expected("gptq-v1")
    assert_close(load_eager(folder, F32)(ids).logits, want)

    folder = copy_of("gptq-v2")
    edit_tensors(folder, lambda tensors: tensors.pop(f"{DOWN}.g_idx"))
    ids, want = expected("gptq-v2")
    assert_close(load_eager(folder, F32)(ids).logits, want)


def save(folder, model, tensors, quantization_config):
    model.config.save_pretrained(folder)
    save_file({k: x.contiguous() for k, x in tensors.items()}, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization_config.to_dict()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_fp8(folder, *, stacked=False, **settings):
    """By Transformers' quantiser, which `from_pretrained` would run only on a GPU."""
    model = build("qwen3_moe", F32, num_hidden_layers=1, num_experts=4)
    model.save_pretrained(folder, save_original_format=not stacked)
    config = FineGrainedFP8Config(**settings)
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        tensors |= quantiser.convert({name: tensor}) if "_proj" in name else {name: tensor.clone()}
    return save(folder, model, tensors, config)


def without_input_quantisers(model):
    for layer in narrow_layers(model).values():
        layer.quantiser = None
    return model


@pytest.mark.parametrize(
    "settings",
    [dict(weight_block_size=(32, 64)), dict(weight_block_size=(64, 32), scale_fmt="ue8m0"),
     dict(weight_block_size=None)],
)  # fmt: skip
def test_fp8(settings, tmp_path):
    """On a CPU, Transformers expands the weights and leaves the activations alone."""
    model = load_eager(write_fp8(tmp_path, **settings), F32)
    assert encodings(model) == ["fp8"] * 6
    width = settings["weight_block_size"] and settings["weight_block_size"][1]
    assert {layer.quantiser.group_size for layer in narrow_layers(model).values()} == {width}
    want = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=F32)(IDS).logits
    assert_close(without_input_quantisers(model)(IDS).logits, want)


def test_fp8_experts_that_are_saved_as_stacks(tmp_path):
    apart, stacked = (
        load_eager(write_fp8(tmp_path / str(x), stacked=x, weight_block_size=(32, 64)), F32)
        for x in (False, True)
    )
    assert torch.equal(stacked(IDS).logits, apart(IDS).logits)


@pytest.mark.parametrize(
    ("scheme", "config", "names"),
    [
        (group(fp8("block", block_structure=[48, 32]), fp8("group", group_size=32, **DYNAMIC)),
         dict(weight_block_size=[48, 32]), {"weight_scale": "weight_scale_inv"}),
        (group(fp8("tensor"), fp8("tensor")), dict(activation_scheme="static"), {}),
        (group(fp8("channel"), fp8("token", **DYNAMIC)), {}, {}),
        (group(fp8("tensor"), fp8("tensor")), dict(activation_scheme="static"),
         {"weight_scale": "weight_scale_inv", "input_scale": "activation_scale"}),
    ],
)  # fmt: skip
def test_fp8_activations_are_those_of_compressed_tensors(scheme, config, names, tmp_path):
    def rename(tensors):
        for name in list(tensors):
            layer, _, part = name.rpartition(".")
            tensors[f"{layer}.{names.get(part, part)}"] = tensors.pop(name)

    want = load_eager(write(tmp_path, scheme), F32)(IDS).logits
    edit_config(tmp_path, lambda old: old.clear() or old.update(config, quant_method="fp8"))
    edit_tensors(tmp_path, rename)
    assert torch.equal(load_eager(tmp_path, F32)(IDS).logits, want)


def test_fp8_blocks_that_are_cut_short(tmp_path):
    """As in DeepSeek's own files. Transformers' quantiser writes none, so it is given padding."""
    model = build("llama", F32, num_hidden_layers=1, intermediate_size=96)
    config = FineGrainedFP8Config(weight_block_size=(48, 64))
    quantiser = Fp8Quantize(SimpleNamespace(quantization_config=config))
    weight = model.get_submodule(DOWN).weight
    parts = quantiser.convert({"w.weight": torch.nn.functional.pad(weight, (0, 32, 0, 16))})
    values, scale = parts.values()
    tensors = {f"{DOWN}.weight": values[:128, :96], f"{DOWN}.weight_scale_inv": scale}
    save(tmp_path, model, model.state_dict() | tensors, config)
    weight.copy_(quantiser.reverse_op._dequantize_one(values, scale)[:128, :96])
    ours = load_eager(tmp_path, F32)
    assert rms_error(ours(IDS).logits, model(IDS).logits) < 0.05 * model(IDS).logits.std()
    assert_close(without_input_quantisers(ours)(IDS).logits, model(IDS).logits)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    """torchao rounds the weights, since Transformers' quantiser needs a GPU."""
    model = build("gpt_oss", F32, num_hidden_layers=1, num_local_experts=4)
    tensors = model.state_dict()
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        scales, values = to_mx(tensors.pop(name).mT.contiguous(), torch.float4_e2m1fn_x2, 32)
        tensors[f"{name}_blocks"] = values.view(torch.uint8).unflatten(-1, (-1, 16))
        tensors[f"{name}_scales"] = scales.view(torch.uint8)
    return save(tmp_path_factory.mktemp("gpt_oss"), model, tensors, Mxfp4Config())


def test_gpt_oss(gpt_oss):
    expanding = Mxfp4Config(dequantize=True)
    theirs = AutoModelForCausalLM.from_pretrained(gpt_oss, dtype=F32, quantization_config=expanding)
    model = tensorweld.from_pretrained(gpt_oss, dtype=F32)
    assert encodings(model) == ["mxfp4"] * 2
    with recording() as report:
        assert_close(model(IDS).logits, theirs.float()(IDS).logits)
    assert not report.fallbacks, report


def write_nvfp4(folder, family, scheme):
    """Returns the model, holding what compressed-tensors dequantises from the files."""
    model = build(family, F32, num_hidden_layers=1)
    mlp = model.model.layers[0].mlp
    if hasattr(mlp, "experts"):
        mlp.experts = SeparateExperts(mlp.experts)
    plain = {name: each.clone() for name, each in model.state_dict().items()}
    config = QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    apply_quantization_config(model, config, show_progress=False)
    layers = {n: m for n, m in model.named_modules() if hasattr(m, "quantization_scheme")}
    for layer in layers.values():
        settings, groups = layer.quantization_scheme.weights, layer.weight.unflatten(1, (-1, 16))
        whole = layer.weight_global_scale.data = generate_gparam(groups.min(), groups.max())
        scale = calculate_qparams(groups.amin(-1), groups.amax(-1), settings, whole)[0]
        layer.weight_scale.data = scale
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(folder)

    saved = load_file(folder / "model.safetensors")
    for name in layers:  # its decompressor would round the results to bf16
        codes = unpack_fp4_from_uint8(
            saved[f"{name}.weight_packed"], *plain[f"{name}.weight"].shape
        )
        scale, whole = saved[f"{name}.weight_scale"].float(), saved[f"{name}.weight_global_scale"]
        plain[f"{name}.weight"] = dequantize(
            codes.float(), scale, args=settings, global_scale=whole, dtype=F32
        )
    theirs = build(family, F32, num_hidden_layers=1)
    if hasattr(mlp, "experts"):
        theirs.model.layers[0].mlp.experts = SeparateExperts(theirs.model.layers[0].mlp.experts)
    theirs.load_state_dict(plain)
    return theirs


@pytest.mark.parametrize(("family", "scheme"), [("qwen2", "NVFP4"), ("qwen3_moe", "NVFP4A16")])
def test_nvfp4(family, scheme, tmp_path):
    theirs = write_nvfp4(tmp_path, family, scheme)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = load_eager(tmp_path, F32)
    assert sum("NVFP4 activations" in str(each.message) for each in caught) == (scheme == "NVFP4")
    assert set(encodings(model)) == {"fp4"}
    assert all(layer.weight_scale.dtype == BF16 for layer in narrow_layers(model).values())
    assert_close(model(IDS).logits, theirs(IDS).logits)


def test_nvfp4_does_not_overflow_f16_before_its_factor():
    model = load_eager(STORED / "modelopt-nvfp4", torch.float16)
    layer = model.get_submodule(DOWN)
    x = torch.full((2, layer.in_features), 200.0)
    want = load_eager(STORED / "modelopt-nvfp4", F32).get_submodule(DOWN)(x)
    assert (want / layer.factor).abs().max() > torch.finfo(torch.float16).max
    for each in (layer, tensorweld.compile(layer)):
        torch.testing.assert_close(each(x.half()), want.half())


def test_a_spare_tower_only_gets_a_warning(copy_of):
    folder, spare = copy_of("awq"), {"vision_model.layers.0.fc.weight": torch.ones(2, 2)}
    edit_tensors(folder, lambda tensors: tensors.update(spare))
    ids, want = expected("awq")
    with pytest.warns(match="does not use vision_model.layers.0.fc.weight"):
        assert_close(load_eager(folder, F32)(ids).logits, want)


def test_a_tied_head_stays_tied_though_ignore_misses_it(tmp_path):
    model = build("llama", F32, num_hidden_layers=1, tie_word_embeddings=True)
    want = load_eager(write(tmp_path, group(fp8("channel")), model=model), F32)(IDS).logits
    edit_config(tmp_path, lambda config: config.update(ignore=["language_model.lm_head"]))
    assert torch.equal(load_eager(tmp_path, F32)(IDS).logits, want)


def test_a_subclass_of_linear_loads_if_it_only_multiplies():
    class Scaled(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    assert _is_plain_linear(FalconLinear(8, 8, device="meta"))
    assert not _is_plain_linear(Scaled(8, 8, device="meta"))


def test_quantised_tensors_without_a_method_are_named(copy_of):
    config = (folder := copy_of("awq")) / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": None}))
    assert_refused(folder, "is stored quantised, but there is no quantization_config")


def test_fp8_says_that_its_cache_stays_in_floats(tmp_path):
    folder, scale = write_fp8(tmp_path), {f"{LAYER}.self_attn.kv_scale": torch.ones(())}
    edit_config(folder, lambda config: config.update(kv_cache_scheme="static"))
    edit_tensors(folder, lambda tensors: tensors.update(scale))
    with pytest.warns(match="a quantised KV cache"):
        load_eager(folder, F32)


def test_modelopt_says_what_stays_in_floats(copy_of):
    folder = copy_of("modelopt-nvfp4")
    edit_config(folder, lambda config: config.update(kv_cache_scheme=fp8("tensor")))
    scale = {f"{LAYER}.self_attn.k_proj.k_scale": torch.ones(())}
    edit_tensors(folder, lambda tensors: tensors.update(scale))
    with pytest.warns(match="NVFP4 activations"), pytest.warns(match="a quantised KV cache"):
        load_eager(folder, F32)


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("gptq-v1", dict(bits=3), "quantization_config.bits: 3 is not supported, only 4 or 8"),
        ("gptq-v1", dict(group_size=0), "group_size: 0 is neither positive nor -1"),
        ("gptq-v1", dict(checkpoint_format="marlin"), "checkpoint_format: 'marlin' is not"),
        ("gptq-v1", dict(checkpoint_format="gptq_v2"), "its format and its checkpoint_format"),
        ("gptq-v1", dict(pack_dtype="int16"), "pack_dtype: 'int16' is not supported"),
        ("gptq-v1", dict(rotation="hadamard"), "rotation: rotating activations is not"),
        ("gptq-v1", dict(adapter={"rank": 8}), "adapter: an adapter is not supported"),
        ("gptq-v1", dict(dynamic={"a": {"bits": 2}}), "dynamic['a'].bits: 2 is not supported"),
        ("gptq-v1", dict(dynamic=["a"]), "quantization_config is malformed"),
        ("gptq-v1", dict(dynamic=None), "up_proj.qweight has the shape [16, 96], not [8, 96]"),
        ("gptq-v1", dict(group_size=16), "scales has the shape [1, 64], not [4, 64]"),
        ("gptq-v1", dict(quant_method="awq", dynamic=None), "format: 'gptq' is not supported"),
        ("awq", dict(version="GEMV"), "version: 'GEMV' is not supported, only 'gemm'"),
        ("awq", dict(bits=8), "bits: 8 is not supported, only 4"),
        ("awq", dict(quant_method="gptq"), "qweight has the shape [64, 8], not [8, 64]"),
        ("awq", dict(quant_method="mxfp4"), "the quant_method 'mxfp4' is for experts only"),
        ("awq", dict(quant_method="fp8", weight_block_size=[8]), "[8] is not two positive sizes"),
        ("awq", dict(quant_method="fp8", activation_scheme="x"), "activation_scheme: 'x' is not"),
        ("modelopt-nvfp4", dict(quant_algo="NVFP4_SVD"), "quant_algo: 'NVFP4_SVD' is not"),
    ],
)
def test_a_refused_config(name, fields, message, copy_of):
    folder = copy_of(name)
    edit_config(folder, lambda config: config.update(fields))
    assert_refused(folder, message)


def with_nan(tensor):
    return tensor.float().index_fill(0, torch.tensor(0), torch.nan).to(tensor.dtype)


@pytest.mark.parametrize(
    ("name", "tensor", "change", "complaint"),
    [
        ("gptq-v1", f"{QUERY}.qweight", None, "is missing"),
        ("gptq-v1", f"{QUERY}.qzeros", None, "is missing"),
        ("gptq-v1", f"{DOWN}.g_idx", None, "is missing"),
        ("gptq-v1", f"{DOWN}.g_idx", lambda x: x - 1, "does not divide 96 columns into groups"),
        ("gptq-v1", f"{DOWN}.g_idx", lambda x: 1 - x, "does not divide 96 columns into groups"),
        ("gptq-v1", f"{DOWN}.scales", with_nan, "has a scale that is not a finite number"),
        ("gptq-v1", f"{DOWN}.qweight", torch.Tensor.long, "has the dtype torch.int64"),
        ("gptq-v1", f"{DOWN}.bias", lambda _: torch.ones(64), "is unexpected"),
        ("gptq-experts", f"{EXPERTS}.0.gate_proj.qweight", None, "is missing"),
        ("awq", f"{QUERY}.scales", None, "is missing"),
        ("awq", f"{QUERY}.qzeros", lambda x: x[:1], "has the shape [1, 8], not [2, 8]"),
        ("actorder", f"{QUERY}.weight_g_idx", None, "is missing"),
        ("modelopt-nvfp4", f"{QUERY}.weight_scale", None, "is missing"),
        ("modelopt-nvfp4", f"{QUERY}.weight_scale", with_nan, "has a scale that is not a finite"),
        ("modelopt-nvfp4", f"{QUERY}.weight_scale_2", torch.zeros_like, "is 0.0, not a positive"),
        ("modelopt-nvfp4", f"{QUERY}.pre_quant_scale", lambda _: torch.ones(64), "is unexpected"),
        ("gpt_oss", f"{EXPERTS}.down_proj_blocks", None, "is missing"),
        ("gpt_oss", f"{EXPERTS}.down_proj_bias", None, "is missing"),
        ("gpt_oss", f"{EXPERTS}.down_proj_scales", lambda x: x | 255, "has a scale that is not"),
    ],
)  # fmt: skip
def test_a_wrong_tensor(name, tensor, change, complaint, gpt_oss, tmp_path):
    def edit(tensors):
        old = tensors.pop(tensor, None)
        tensors |= {tensor: change(old)} if change else {}

    folder = shutil.copytree(gpt_oss if name == "gpt_oss" else STORED / name, tmp_path / name)
    edit_tensors(folder, edit)
    with pytest.raises(ValueError, match=re.escape(f"the tensor {tensor} {complaint}")):
        load_eager(folder, F32)


def test_a_gate_and_up_in_different_orders_are_refused(copy_of):
    folder, name = copy_of("gptq-experts"), f"{EXPERTS}.1.up_proj.g_idx"
    edit_tensors(folder, lambda tensors: tensors.update({name: 1 - tensors[name]}))
    assert_refused(folder, f"{EXPERTS}: an expert's gate and up with different g_idx")
