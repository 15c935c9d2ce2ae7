"""Checkpoints written by compressed-tensors, against Transformers running the same folder."""

import json
import re
import shutil
import sys

import huggingface_hub
import pytest
import tensorweld
import torch
from checks import BF16, F16, F32
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle import forward as their_forward
from compressed_tensors.quantization.utils import calculate_qparams
from models import build, logits_by_step, rms_error, tokens
from safetensors.torch import load_file, save_file
from tensorweld._checkpoints.loading import load_model
from tensorweld._files.hub import Checkpoint
from tensorweld._report import recording
from torch.nn import functional
from transformers import AutoModelForCausalLM

IDS = tokens(2, 14)
PROMPT_LENGTH = 12
LAYER = "model.layers.0"
QUERY = f"{LAYER}.self_attn.q_proj"


def ints(bits, strategy, **fields):
    return dict(type="int", num_bits=bits, strategy=strategy, **fields)


def fp8(strategy, **fields):
    return dict(type="float", num_bits=8, strategy=strategy, **fields)


def group(weights, inputs=None, targets=("Linear",), **fields):
    return dict(targets=list(targets), weights=weights, input_activations=inputs, **fields)


INT8, INT4 = ints(8, "channel"), ints(4, "group", group_size=32)
MX = dict(type="float", num_bits=4, strategy="group", group_size=32, scale_dtype=torch.uint8)
DYNAMIC, ASYMMETRIC = dict(dynamic=True), dict(symmetric=False)
PER_TOKEN = ints(8, "token", **DYNAMIC)

SCHEMES = {
    "w8a8-static": group(ints(8, "tensor"), ints(8, "tensor")),
    "w8a8-static-asymmetric": group(INT8 | ASYMMETRIC, ints(8, "tensor", **ASYMMETRIC)),
    "w8a8-tensor": group(INT8, ints(8, "tensor", **DYNAMIC)),
    "w8a8-tensor-asymmetric": group(INT8, ints(8, "tensor", **DYNAMIC, **ASYMMETRIC)),
    "w8a8-token": group(INT8, PER_TOKEN),
    "w8a8-token-asymmetric": group(INT8, PER_TOKEN | ASYMMETRIC),
    "w8a8-group": group(INT4 | dict(num_bits=8), ints(8, "group", group_size=32, **DYNAMIC)),
    "w8a8-group-asymmetric": group(INT8, ints(8, "group", group_size=32, **DYNAMIC, **ASYMMETRIC)),
    "w8a16": group(INT8),
    "w8a16-asymmetric": group(INT8 | ASYMMETRIC),
    "fp8-static": group(fp8("tensor"), fp8("tensor")),
    "fp8-token": group(fp8("channel"), fp8("token", **DYNAMIC)),
    "fp8-block": group(fp8("block", block_structure=[48, 32]),
                       fp8("group", group_size=32, **DYNAMIC)),
    "fp8-weights": group(fp8("channel")),
    "w4a16": group(INT4),
    "w4a16-asymmetric": group(INT4 | ASYMMETRIC),
    "w4a8-packed": group(INT4, PER_TOKEN, format="pack-quantized"),
    "w4a8-unpacked": group(INT4 | ASYMMETRIC, PER_TOKEN, format="int-quantized"),
    "mxfp4": group(MX, MX | DYNAMIC),
    "mxfp4-weights": group(MX),
}  # fmt: skip


def observe(module, role, values, args):
    """Sets a scale and a zero point from the extremes of the values that they cover."""
    rows, columns = values.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "group": (1, args.group_size),
        "block": args.block_structure,
    }[args.strategy]
    padded = functional.pad(values, (0, 0, 0, -rows % height))
    blocks = padded.reshape(-1, height, columns // width, width)
    found = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args)
    for name, value in zip(("scale", "zero_point"), found, strict=True):
        parameter = getattr(module, f"{role}_{name}")
        parameter.data = value.reshape(parameter.shape)


def write(folder, *groups, model=None, ignore=("lm_head",), input_gains=None, **saving):
    """Calibrates, compresses and saves. `input_gains` widens some layers' static input ranges."""
    model = model or build("llama", F32, num_hidden_layers=1)
    inputs = {}
    hooks = [
        module.register_forward_pre_hook(lambda module, args: inputs.update({module: args[0]}))
        for module in model.modules()
        if isinstance(module, torch.nn.Linear)
    ]
    model(IDS)
    for hook in hooks:
        hook.remove()
    named = {f"group_{index}": each for index, each in enumerate(groups)}
    config = QuantizationConfig(config_groups=named, ignore=list(ignore))
    apply_quantization_config(model, config, show_progress=False)
    for name, module in model.named_modules():
        if scheme := getattr(module, "quantization_scheme", None):
            observe(module, "weight", module.weight, scheme.weights)
            if scheme.input_activations and not scheme.input_activations.dynamic:
                seen = inputs[module].flatten(0, -2) * (input_gains or {}).get(name, 1)
                observe(module, "input", seen, scheme.input_activations)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, **saving)
    compressor.update_config(folder)
    return folder


def load_eager(folder, dtype):
    return load_model(Checkpoint(str(folder)), dtype)


def logits(model):
    with torch.no_grad():
        return torch.cat(logits_by_step(model, IDS, PROMPT_LENGTH), 1)


def their_logits(folder, dtype=F32):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    model.hf_quantizer.compressor.decompress_model(model)
    for module in model.modules():  # it decompresses MXFP4 to bf16, whatever the dtype
        if isinstance(module, torch.nn.Linear) and module.weight.dtype != dtype:
            weight = module.weight.to(dtype)
            del module.weight  # or its offloading would copy the new values into the old tensor
            module.weight = torch.nn.Parameter(weight)
    return logits(model)


def assert_agrees(model, folder):
    """In fp32, and without fallbacks; returns the report. The two may round an activation near a
    tie apart, which disturbs the tokens from there on, so only some must agree closely."""
    with recording() as report:
        got = logits(model)
    want = their_logits(folder)
    by_token = (got - want).norm(dim=-1) / want.norm(dim=-1)
    assert by_token.quantile(0.25) < 1e-5 and by_token.max() < 2e-2, by_token
    assert not report.fallbacks, report
    return report


def narrow_layers(model):
    return {name: each for name, each in model.named_modules() if hasattr(each, "weight_scale")}


@pytest.fixture
def our_dynamic_scales(monkeypatch):
    """compressed-tensors divides by 127.5 for int8, and rounds an MX exponent up from 1.75."""
    theirs = their_forward.compute_dynamic_scales_and_zp

    def scales(value, args, **rest):
        scale, zero_point = theirs(value=value, args=args, **rest)
        if args.type == "int" and args.symmetric:
            scale = scale * 127.5 / 127
        elif args.num_bits == 4:
            peak = value.unflatten(-1, (-1, args.group_size)).abs().amax(-1)
            scale = torch.exp2(peak.log2().floor() - 2)
        return scale, zero_point

    monkeypatch.setattr(their_forward, "compute_dynamic_scales_and_zp", scales)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_scheme(scheme, tmp_path, our_dynamic_scales):
    model = tensorweld.from_pretrained(write(tmp_path, SCHEMES[scheme]))
    layers = narrow_layers(model).values()
    assert len(layers) == 7
    values = sum(layer.in_features * layer.out_features for layer in layers)
    narrow_bytes = values * SCHEMES[scheme]["weights"]["num_bits"] // 8
    assert sum(layer.weight.nbytes for layer in layers) == narrow_bytes
    held = sum(p.untyped_storage().nbytes() for layer in layers for p in layer.parameters())
    assert held <= narrow_bytes + values * 5 // 32  # an fp32 scale and a zero point for each 32
    assert all(not p.requires_grad and not p.is_meta for p in model.parameters())

    assert assert_agrees(model, tmp_path).formed["merged_linear"] == 2
    packed = tensorweld.stats(model).packed_bytes - model.lm_head.weight.nbytes
    assert narrow_bytes <= packed < 1.7 * narrow_bytes  # so small a layer has much padding


@pytest.mark.parametrize("scheme", ["w8a8-token", "mxfp4"])
def test_our_dynamic_scales_lose_no_more_than_theirs(scheme, tmp_path):
    exact = logits(build("llama", F32, num_hidden_layers=1))
    model = load_eager(write(tmp_path, SCHEMES[scheme]), F32)
    assert rms_error(logits(model), exact) < 1.15 * rms_error(their_logits(tmp_path), exact)


@pytest.mark.parametrize(
    ("family", "dtype", "scheme"),
    [("qwen2", BF16, "w4a16-asymmetric"), ("qwen3", F16, "fp8-weights"),
     ("gemma3", BF16, "w8a16"), ("phi3", BF16, "w8a8-static")],
)  # fmt: skip
def test_families_in_half_precision(family, dtype, scheme, tmp_path):
    write(tmp_path, SCHEMES[scheme], model=build(family, dtype, num_hidden_layers=2))
    model = tensorweld.from_pretrained(tmp_path)
    assert model.dtype == dtype and not model.training
    exact = their_logits(tmp_path, F32)
    assert rms_error(logits(model), exact) < 1.5 * rms_error(their_logits(tmp_path, dtype), exact)
    theirs = dict(AutoModelForCausalLM.from_pretrained(tmp_path).named_buffers())
    torch.testing.assert_close(dict(model.named_buffers()), theirs, rtol=0, atol=0)


def test_projections_merge_only_where_their_input_scales_are_equal(tmp_path):
    gains = {f"{LAYER}.self_attn.v_proj": 3, f"{LAYER}.mlp.up_proj": 0.5}
    model = tensorweld.from_pretrained(write(tmp_path, SCHEMES["w8a8-static"], input_gains=gains))
    assert assert_agrees(model, tmp_path).formed["merged_linear"] == 1  # q with k


@pytest.mark.parametrize("ignored", [("q_proj", "up_proj"), ("k_proj", "down_proj")])
def test_projections_are_ignored_one_by_one(ignored, tmp_path):
    ignore = ["lm_head", f"{LAYER}.self_attn.{ignored[0]}", f"re:.*{ignored[1]}$"]
    model = tensorweld.from_pretrained(write(tmp_path, SCHEMES["w8a8-static"], ignore=ignore))
    names = narrow_layers(model)
    assert len(names) == 5 and not any(name.endswith(ignored) for name in names)
    assert_agrees(model, tmp_path)


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config["quantization_config"])
    (folder / "config.json").write_text(json.dumps(config))


def edit_tensors(folder, change):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_name_beats_a_pattern_and_a_pattern_beats_a_class(tmp_path):
    targets = [[QUERY], [r"re:.*\.[qk]_proj$", r"re:.*\.1\.mlp"], ["Linear"]]
    weights = [fp8("channel"), INT4, INT8]
    groups = [group(each, targets=names) for each, names in zip(weights, targets, strict=True)]
    write(tmp_path, *groups, model=build("llama", F32, num_hidden_layers=2))

    def as_given(config):  # the writer spells the targets out so that they do not overlap
        assert config["format"] == "mixed-precision"
        for each, names in zip(config["config_groups"].values(), targets, strict=True):
            each["targets"] = names
        config["ignore"] = ["re:lm_"]

    edit_config(tmp_path, as_given)
    model = tensorweld.from_pretrained(tmp_path)
    encodings = [layer.encoding for layer in narrow_layers(model).values()]
    assert (
        encodings
        == ["fp8", "int4"] + ["int8"] * 5 + ["int4", "int4", "int8", "int8"] + ["int4"] * 3
    )
    assert_agrees(model, tmp_path)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_sizes_that_do_not_fill_the_last_word(bits, strategy, tmp_path):
    model = build("llama", F32, num_hidden_layers=1, intermediate_size=90)
    write(tmp_path, group(ints(bits, strategy, **ASYMMETRIC)), model=model, ignore=())
    assert_agrees(load_eager(tmp_path, "auto"), tmp_path)


def test_tied_weights_stay_tied(tmp_path):
    tied = build("llama", F32, num_hidden_layers=1, tie_word_embeddings=True)
    model = load_eager(write(tmp_path, SCHEMES["w4a16"], model=tied), "auto")
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_agrees(model, tmp_path)

    for factor in (1, 2):
        head = {"lm_head.weight": tied.lm_head.weight * factor}
        edit_tensors(tmp_path, lambda tensors, head=head: tensors.update(head))
        model = load_eager(tmp_path, "auto")
        assert (model.lm_head.weight is model.model.embed_tokens.weight) == (factor == 1)
        assert torch.equal(model.lm_head.weight, head["lm_head.weight"])


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("checkpoints")
    for scheme in ("w8a8-static", "w4a16-asymmetric", "w4a8-unpacked", "mxfp4"):
        write(root / scheme, SCHEMES[scheme])
    write(root / "sharded", SCHEMES["w4a16-asymmetric"], max_shard_size="40KB")
    return root


@pytest.fixture
def copy_of(originals, tmp_path):
    return lambda name: shutil.copytree(originals / name, tmp_path / name)


def assert_same_tensors(got, want):
    torch.testing.assert_close(got.state_dict(), want.state_dict(), rtol=0, atol=0)


def test_shards(originals):
    assert len(list((originals / "sharded").glob("*.safetensors"))) > 3
    whole = load_eager(originals / "w4a16-asymmetric", "auto")
    assert_same_tensors(load_eager(originals / "sharded", "auto"), whole)


def test_a_name_on_the_hub(originals, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--tiny", "0" * 40
    shutil.copytree(originals / "sharded", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    local = load_eager(originals / "sharded", "auto")
    assert_same_tensors(tensorweld.from_pretrained("someone/tiny"), local)


def test_generate_follows_the_generation_config(copy_of):
    folder = copy_of("w4a16-asymmetric")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5, "pad_token_id": 0}')
    got = tensorweld.from_pretrained(folder).generate(IDS)
    assert got.shape[1] == IDS.shape[1] + 5
    assert torch.equal(got, AutoModelForCausalLM.from_pretrained(folder).generate(IDS))


def test_explain_and_a_call_that_goes_through_dynamo(originals):
    model = tensorweld.from_pretrained(originals / "w8a8-static")
    report = tensorweld.explain(model, IDS)
    assert not report.fallbacks and report.formed["swiglu_quant"] == 1, report
    general = model(IDS, output_hidden_states=True).logits
    torch.testing.assert_close(general, load_eager(originals / "w8a8-static", F32)(IDS).logits)


@pytest.mark.parametrize("dtype", [BF16, "bfloat16"])
def test_the_dtype_leaves_scales_as_they_are(dtype, originals):
    model = load_eager(originals / "w8a8-static", dtype)
    assert model(IDS).logits.dtype == BF16
    assert model.get_submodule(QUERY).weight_scale.dtype == F32


def test_an_unknown_dtype(originals):
    with pytest.raises(ValueError, match="the dtype is int8"):
        tensorweld.from_pretrained(originals / "w8a8-static", dtype="int8")


def test_what_early_writers_left(originals, copy_of):
    def loosen(config):
        config |= dict(quantization_status="frozen", sparsity_config={"format": "dense"})
        scheme = config["config_groups"]["group_0"]
        del scheme["format"], scheme["weights"]["strategy"]
        scheme["weights"]["actorder"] = "weight"

    def add(tensors):
        tensors[f"{QUERY}.input_scale"] = tensors[f"{QUERY}.input_scale"].reshape(())
        tensors[f"{LAYER}.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
        for role in ("input", "weight"):
            tensors[f"{QUERY}.{role}_zero_point"] = torch.zeros(1, dtype=torch.int8)

    folder = copy_of("w8a8-static")
    edit_config(folder, loosen)
    edit_tensors(folder, add)
    want = load_eager(originals / "w8a8-static", F32)
    assert torch.equal(load_eager(folder, F32)(IDS).logits, want(IDS).logits)


def test_the_reference_packages_are_not_needed(originals, monkeypatch):
    for name in list(sys.modules):
        if name.startswith(("compressed_tensors", "torchao")):
            monkeypatch.setitem(sys.modules, name, None)
    for name in ("compressed", "schemes", "quant_linear"):
        monkeypatch.delitem(sys.modules, f"tensorweld._checkpoints.{name}")
    assert narrow_layers(tensorweld.from_pretrained(originals / "mxfp4"))


def assert_refused(folder, message, error=ValueError):
    with pytest.raises(error, match=re.escape(message)):
        tensorweld.from_pretrained(folder)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(quant_method="hqq"), "the quant_method 'hqq' is not supported"),
        (dict(kv_cache_scheme=fp8("tensor")), "kv_cache_scheme: a quantised KV cache"),
        (dict(sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config: sparse"),
        (dict(transform_config={"config_groups": {"u": {}}}), "transform_config: transforming"),
        (dict(config_groups={"W8A8": ["Linear"]}), "W8A8: it must be a scheme written out"),
        (dict(ignore=["re:("]), "the pattern 're:('"),
        (dict(ignore=[]), "lm_head.weight has the dtype torch.float32, not torch.int8"),
        (dict(ignore=["lm_head", QUERY]), f"{QUERY}.weight has the dtype torch.int8"),
    ],
)
def test_a_refused_config(fields, message, copy_of):
    folder = copy_of("w8a8-static")
    edit_config(folder, lambda config: config.update(fields))
    assert_refused(folder, message)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(format="mxfp8-quantized"), "group_0: the format 'mxfp8-quantized' is not"),
        (dict(format="dense"), "the format 'dense' is not supported"),
        (dict(format="float-quantized"), "cannot hold int8 weights"),
        (dict(output_activations=PER_TOKEN), "output_activations are not supported"),
        (dict(weights=None), "activations without quantised weights"),
        (dict(weights=ints(3, "channel")), "3-bit int weights are not supported"),
        (dict(weights=ints(8, "tensor_group")), "the strategy 'tensor_group'"),
        (dict(weights=ints(8, "group", group_size=0)), "cannot have the group_size 0"),
        (dict(weights=ints(8, "block", block_structure=[8])), "the block_structure [8]"),
        (dict(weights=ints(8, "group", group_size=48)), f"{QUERY}: groups of 48 do not divide 128"),
        (dict(weights=INT8 | DYNAMIC), "dynamic weight scales"),
        (dict(weights=INT8 | dict(actorder="group")), "only for integer weights in groups"),
        (dict(weights=fp8("tensor", **ASYMMETRIC)), "asymmetric fp8 weights"),
        (dict(input_activations=fp8("tensor")), "fp8 activations with int8 weights"),
        (dict(input_activations=ints(4, "tensor")), "int4 activations with int8 weights"),
        (dict(input_activations=ints(8, "group", group_size=32)), "static activation scales per"),
        (dict(targets=["Linear", "Embedding"]), "model.embed_tokens: a quantised Embedding"),
    ],
)
def test_a_refused_scheme(fields, message, copy_of):
    folder = copy_of("w8a8-static")
    edit_config(folder, lambda config: config["config_groups"]["group_0"].update(fields))
    assert_refused(folder, message)


class SeparateExperts(torch.nn.ModuleList):
    """Linear layers for each expert, as the tools that quantise a mixture make them."""

    def __init__(self, experts):
        super().__init__(torch.nn.ModuleDict() for _ in experts.down_proj)
        for layers, both, down in zip(self, experts.gate_up_proj, experts.down_proj, strict=True):
            for name, weight in zip(("gate", "up", "down"), (*both.chunk(2), down), strict=True):
                layers[f"{name}_proj"] = torch.nn.Linear(*reversed(weight.shape), bias=False)
                layers[f"{name}_proj"].weight = torch.nn.Parameter(weight.clone(), False)

    def forward(self, x, chosen, weights):
        shares = weights.new_zeros(len(x), len(self)).scatter(1, chosen, weights)
        results = [e.down_proj(functional.silu(e.gate_proj(x)) * e.up_proj(x)) for e in self]
        return (torch.stack(results, 1) * shares[..., None]).sum(1)


def write_mixture(folder, scheme, **settings):
    model = build("qwen3_moe", F32, num_hidden_layers=1, num_experts=4)
    model.model.layers[0].mlp.experts = SeparateExperts(model.model.layers[0].mlp.experts)
    write(folder, SCHEMES[scheme], model=model, save_original_format=False, **settings)
    return model


@pytest.mark.parametrize("scheme", ["w4a16-asymmetric", "fp8-block"])
def test_a_mixture_of_experts(scheme, tmp_path):
    theirs = write_mixture(tmp_path, scheme)
    ModelCompressor.from_pretrained_model(theirs).decompress_model(theirs)
    by_token = (logits(load_eager(tmp_path, F32)) - logits(theirs)).abs().amax(-1)
    assert by_token.quantile(0.25) < 1e-5 and by_token.max() < 2e-2, by_token


def test_experts_may_stay_floats(tmp_path):
    theirs = write_mixture(tmp_path, "w8a16", ignore=["lm_head", "re:.*experts"])
    ModelCompressor.from_pretrained_model(theirs).decompress_model(theirs)
    torch.testing.assert_close(logits(load_eager(tmp_path, F32)), logits(theirs))


def test_experts_with_input_scales_of_their_own_are_refused(tmp_path):
    write_mixture(tmp_path, "w8a8-static")
    assert_refused(tmp_path, f"{LAYER}.mlp.experts: experts with different schemes or input scales")


@pytest.mark.parametrize(
    ("scheme", "name", "value", "complaint"),
    [
        ("w8a8-static", f"{QUERY}.weight_scale", None, "is missing"),
        ("w8a8-static", f"{QUERY}.input_scale", None, "is missing"),
        ("w8a8-static", "model.norm.weight", None, "is missing"),
        ("w8a8-static", "model.norm.weight", torch.ones(3), "has the shape [3], not [128]"),
        ("w8a8-static", f"{QUERY}.weight_scale", torch.ones(128, 1), "has the shape [128, 1]"),
        ("w8a8-static", f"{QUERY}.weight_scale", torch.ones(1).int(), "has the dtype torch.int32"),
        ("w8a8-static", f"{QUERY}.input_scale", torch.zeros(1), "is 0.0, not a positive"),
        ("w8a8-static", f"{QUERY}.input_zero_point", torch.ones(1).char(), "is not zero"),
        ("w8a8-static", f"{QUERY}.bias", torch.ones(128), "is unexpected"),
        ("w8a8-static", f"{LAYER}.self_attn.k_scale", torch.ones(1), "is unexpected"),
        ("w4a16-asymmetric", f"{QUERY}.weight_scale", torch.ones(4, 128), "has the shape [4, 128]"),
        ("w4a16-asymmetric", f"{QUERY}.weight_zero_point", None, "is missing"),
        ("w4a16-asymmetric", f"{QUERY}.weight_zero_point", torch.ones(4, 4).int(), "has the shape"),
        ("w4a16-asymmetric", f"{QUERY}.weight_shape", torch.tensor([128, 127]), "holds [128, 127]"),
        ("w4a16-asymmetric", f"{QUERY}.weight_g_idx", torch.ones(128).int(), "reorders"),
        ("w4a8-unpacked", f"{QUERY}.weight", torch.full((128, 128), 8).char(), "has values"),
        ("mxfp4", f"{QUERY}.weight_scale", torch.ones(128, 4), "has the dtype torch.float32"),
    ],
)  # fmt: skip
def test_a_wrong_tensor(scheme, name, value, complaint, copy_of):
    folder = copy_of(scheme)
    edit_tensors(
        folder, lambda each: each.pop(name) if value is None else each.update({name: value})
    )
    assert_refused(folder, f"the tensor {name} {complaint}")


def test_missing_and_damaged_files(copy_of):
    folder = copy_of("sharded")
    first, shard = sorted(folder.glob("*.safetensors"))[:2]
    content = shard.read_bytes()
    for length in (0, 20, len(content) - 1):
        shard.write_bytes(content[:length])
        assert_refused(folder, f"{shard.name} is cut short", OSError)
    shutil.copy(first, shard)
    assert_refused(folder, "is missing")
    shard.unlink()
    assert_refused(folder, f"the shard {shard.name} is missing", OSError)

    index = folder / "model.safetensors.index.json"
    index.write_text('{"weight_map": {"lm_head.weight": "../other.safetensors"}}')
    assert_refused(folder, "'../other.safetensors' is not a file beside the index", OSError)
    for text in ("{", "{}", "[]"):
        index.write_text(text)
        assert_refused(folder, f"{index.name} is not an index", OSError)
    index.unlink()
    assert_refused(folder, "found neither model.safetensors nor", OSError)
