"""The schemes int8 and int4: rotation, calibration, its cache, and export."""

import zipfile

import defined as plain
import pytest
import tensorweld
import torch
import transformers
from checks import F32, rand
from exporting import command, exported, small
from models import rms_error, tokens
from tensorweld._files import rounding
from torch._dynamo.backends.common import aot_autograd

ops = torch.ops.tensorweld


@pytest.fixture(autouse=True)
def short_samples(monkeypatch):
    monkeypatch.setattr(rounding, "_SAMPLED_TOKENS", 24)


@pytest.fixture
def files(monkeypatch, tmp_path):
    monkeypatch.setattr(rounding, "cache_folder", lambda kind: tmp_path / kind)
    return lambda: sorted(tmp_path.glob("rounded/*"))


def mlp(width=128):
    layers = torch.nn.Linear(width, 192), torch.nn.ReLU(), torch.nn.Linear(192, 40)
    return torch.nn.Sequential(*layers).requires_grad_(False)


def correlated(rows, width=128):
    return rand(rows, 6, dtype=F32) @ rand(6, width, dtype=F32) + 0.1 * rand(rows, width, dtype=F32)


@pytest.mark.parametrize("block", [1, 4, 64, 128])
def test_the_rotation_has_the_bits_of_its_definition(block, kernel_set):
    x = rand(3, 384)
    assert torch.equal(ops.hadamard(x, block), plain.hadamard(x, block))
    torch.testing.assert_close(ops.hadamard(ops.hadamard(x, block), block), x.float())
    fused = ops.dynamic_quantize_symmetric(x, [-1], group_size=32, rotation=block)
    apart = plain.dynamic_quantize_symmetric(plain.hadamard(x, block), [-1], group_size=32)
    assert all(map(torch.equal, fused, apart))


@pytest.mark.parametrize("block", [3, 256])
def test_a_block_must_be_a_power_of_two_that_divides_the_row(block):
    with pytest.raises(ValueError, match=f"block is {block}, not a power of two that divides"):
        ops.hadamard(rand(3, 384), block)


@pytest.mark.parametrize("group_size", [16, 192])
def test_headroom_has_the_bits_of_its_definition(group_size, kernel_set):
    x = rand(6, 384, dtype=F32) + torch.arange(6)[:, None]
    x[0, 5], x[1, 200], x[2, 70:72] = torch.nan, torch.inf, 3e38
    got, want = (
        each.dynamic_quantize_symmetric(x, [-1], group_size=group_size, headroom=True)
        for each in (ops, plain)
    )
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert got[0][3:].unflatten(-1, (-1, 2)).sum(-1).abs().max() in (127, 128)


@pytest.mark.parametrize(
    "how", [{}, {"group_size": 24}, {"group_size": 32, "scale_dtype": torch.half}]
)
def test_headroom_needs_whole_spans_and_exact_scales(how):
    with pytest.raises(ValueError, match="headroom needs i8, scales of f32, and a group_size"):
        ops.dynamic_quantize_symmetric(rand(3, 384), [-1], headroom=True, **how)


def test_the_option_headroom_decides_alike_on_every_set(kernel_set):
    model, x = mlp(), rand(50, 128, dtype=F32)
    auto, on, off = (
        tensorweld.compile(model, quantize="int8", headroom=each)(x)
        for each in ("auto", True, False)
    )
    assert 1 < rms_error(on, model(x)) / rms_error(off, model(x)) < 1.3
    assert torch.equal(auto, off) or (torch.equal(auto, on) and kernel_set != "reference")


@pytest.mark.parametrize("headroom, groups", [("true", 9), ("false", 3)])
def test_export_stores_the_groups_for_headroom(tmp_path, headroom, groups):
    model = small("llama", intermediate_size=576)
    path = exported(model, tmp_path, "--quantize", "int8", "--headroom", headroom)
    scales = f"down_proj.weight_scale: bf16[{model.config.hidden_size}, {groups}]"
    assert scales in command("opt", path).stdout


def test_the_head_is_spared_headroom():
    head, x = mlp()[:1], rand(5, 128, dtype=F32)
    on, off = (tensorweld.compile(head, quantize="int8", headroom=each) for each in (True, False))
    assert torch.equal(on(x), off(x))


def test_rotation_spreads_an_outlier():
    model, x = mlp(), rand(20, 128, dtype=F32)
    x[:, 7], model[0].weight[:, 7] = 60, 0
    errors = [
        rms_error(tensorweld.compile(model, quantize=s)(x), model(x)) for s in ("int8", "w8a8")
    ]
    assert errors[0] < 0.7 * errors[1]


def test_int8_fuses_its_rotations_and_changes_no_bit_by_that(small_decoder):
    ids = tokens(2, 9)
    fast = tensorweld.compile(small_decoder, quantize="int8")
    report = tensorweld.explain(fast, ids)
    assert report.fired["norm_quant.rotation"] == 5 and not report.fallbacks
    assert report.formed["swiglu_dynamic_quant_symmetric"] == 1
    apart = tensorweld.compile(small_decoder, quantize="int8", fuse_norm_quant=False)
    assert torch.equal(fast(ids).logits, apart(ids).logits)


def int8_linear(x, layer):
    how = {"dims": [-1], "group_size": 64, "rotation": 64}
    q, scale = ops.dynamic_quantize_symmetric(x, **how)
    w, w_scale = ops.dynamic_quantize_symmetric(layer.weight, scale_dtype=torch.bfloat16, **how)
    return ops.static_quant_linear(q, w.T, w_scale.T, None, scale, None, layer.bias, F32)


def test_a_pass_manager_gives_int8_to_other_devices():
    model, x = mlp(), rand(5, 128, dtype=F32)
    manager = tensorweld.PassManager(quantize="int8")

    def backend(graph, _):
        manager(graph.graph)
        graph.recompile()
        called.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    called = []
    rewritten = torch.compile(model, backend=aot_autograd(fw_compiler=backend))
    assert torch.equal(rewritten(x), int8_linear(int8_linear(x, model[0]).relu(), model[2]))
    assert called.count("tensorweld.static_quant_linear.default") == 2


def test_calibration_inputs_beat_rounding_to_nearest(files):
    model, x = mlp(), correlated(700)
    with pytest.warns(UserWarning, match="int4 rounds to nearest"):
        nearest = tensorweld.compile(model, quantize="int4")
    fed = tensorweld.compile(model, quantize="int4", bits=4, calibration=x[100:].split(200))
    assert rms_error(fed(x[:100]), model(x[:100])) < 0.5 * rms_error(
        nearest(x[:100]), model(x[:100])
    )
    assert len(files()) == 1

    model[2].weight.mul_(-1)
    assert rms_error(fed(x[:100]), model(x[:100])) < 0.05 * model(x[:100]).std()


def test_calls_that_make_no_batch_are_refused():
    with pytest.raises(ValueError, match="differ only along the first axis"):
        tensorweld.compile(mlp(), quantize="int4", calibration=[rand(2, 3, 128), rand(2, 4, 128)])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(quantize="int4", bits=3.9), "bits takes a number from 4 to 8"),
        (dict(quantize="int4", bits="nan"), "bits takes a number from 4 to 8"),
        (dict(quantize="int8", bits=5), "bits=5 is only for int4"),
        (dict(quantize="int4", group_size=32), "other than int8 and int4"),
        (dict(quantize="int8", activation_scales=32), "only for w8a8"),
        (dict(quantize="int8", asymmetric=True), "only for w8a8"),
        (dict(quantize="w8a8", quantize_head="int4"), "does not go with"),
        (dict(quantize="int4", quantize_head="w8a8_static"), "does not go with"),
    ],
)
def test_settings_that_do_not_apply_are_refused(options, message):
    with pytest.raises(tensorweld.OptionError, match=message):
        tensorweld.compile(mlp(), **options)


def test_every_way_in_finds_the_same_file_and_gives_the_same_bits(
    small_decoder, decoder_file, files, tmp_path
):
    ids = tokens(1, 9)
    want = tensorweld.compile(small_decoder, quantize="int4", threads=2)(ids).logits[0, -1]
    (file,) = files()
    contents = file.read_bytes()
    file.unlink()
    loaded = tensorweld.load(decoder_file, quantize="int4", threads=1)
    assert files() == [file] and file.read_bytes() == contents
    assert loaded.logits(ids[0]) == want.tolist()

    inode = file.stat().st_ino
    path = exported(small_decoder, tmp_path, "--quantize", "int4")
    assert files() == [file] and file.stat().st_ino == inode
    assert tensorweld.load(path).logits(ids[0]) == want.tolist()
    stored = zipfile.ZipFile(path).infolist()
    weights = sum(each.file_size for each in stored if "/weights/weight" in each.filename)
    assert 0 < weights < 1.1 * loaded.packed_bytes  # the embedding is the head's
    sharded = tensorweld.load(decoder_file, quantize="int4", tp=2)
    torch.testing.assert_close(torch.tensor(sharded.logits(ids[0])), want, rtol=1e-4, atol=1e-4)
    assert sharded.report().formed["all_reduce"] == 2


def test_other_norms_are_calibrated_anew(files):
    model = small("llama")
    tensorweld.compile(model, quantize="int4")
    layer = model.model.layers[0]
    first, second = layer.input_layernorm, layer.post_attention_layernorm
    first.weight[0] *= 3
    tensorweld.compile(model, quantize="int4")
    first.weight, second.weight = second.weight, first.weight
    tensorweld.compile(model, quantize="int4")
    assert len(files()) == 3


def test_a_traces_own_constants_do_not_name_the_file(files, tmp_path):
    config = transformers.GPTJConfig(vocab_size=510, n_embd=64, n_layer=1, n_head=2, rotary_dim=16)
    model = transformers.GPTJForCausalLM(config).eval()
    tensorweld.compile(model, quantize="int4")
    tensorweld.load(exported(model, tmp_path), quantize="int4")
    assert len(files()) == 1


def test_tokens_calibrate_in_any_usual_form(small_decoder, files):
    rows = [[5, 6, 7] * 9, [8, 9] * 7]
    padded = dict(input_ids=[*rows[1], 0], attention_mask=[*[1] * 14, 0])
    labelled = [dict(input_ids=x, labels=x) for x in map(torch.tensor, rows)]
    for given in (rows, [dict(input_ids=rows[0]), padded], labelled):
        tensorweld.compile(small_decoder, quantize="int4", calibration=given)
    assert len(files()) == 1


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_export_calibrates_other_models_on_text_of_any_length(name, files, tmp_path):
    sizes = dict(vocab_size=510, hidden_size=64, num_hidden_layers=1, num_attention_heads=2)
    if name == "bert":
        model = transformers.BertModel(transformers.BertConfig(intermediate_size=64, **sizes))
    else:
        config = transformers.T5Config(
            d_ff=64, d_kv=32, num_decoder_layers=1, decoder_start_token_id=0, **sizes
        )
        model = transformers.T5ForConditionalGeneration(config)
    (text := tmp_path / "text").write_text(" ".join(f"w{i % 500}" for i in range(700)))
    path = exported(model.eval(), tmp_path, "--quantize", "int4", "--calibration", str(text))
    assert len(files()) == 1 and "normal4_linear" in command("opt", path).stdout


def test_a_model_that_casts_to_its_weights_dtype_exports(tmp_path):
    model, ids = small("mamba"), tokens(1, 9)
    want = tensorweld.compile(model, quantize="int8")(ids).logits[0, -1]
    got = tensorweld.load(exported(model, tmp_path, "--quantize", "int8")).logits(ids[0])
    torch.testing.assert_close(torch.tensor(got), want, rtol=1e-3, atol=1e-3)


def test_a_file_that_is_quantised_already_is_not_calibrated(small_decoder, files, tmp_path):
    path, ids = exported(small_decoder, tmp_path, "--quantize", "int8"), [5, 6, 7]
    with pytest.warns(UserWarning, match="quantised already"):
        again = tensorweld.load(path, quantize="int4")
    assert not files() and again.logits(ids) == tensorweld.load(path).logits(ids)


def test_more_bits_are_larger_and_more_accurate(decoder_file, files):
    prompts = tokens(8, 20).tolist()
    exact = torch.tensor(tensorweld.load(decoder_file).logits(prompts))
    models = [tensorweld.load(decoder_file, quantize="int4", bits=bits) for bits in (4, 5.5, 8)]
    errors = [rms_error(torch.tensor(model.logits(prompts)), exact) for model in models]
    assert errors[0] > 1.5 * errors[1] > 1.5**2 * errors[2]
    assert models[0].packed_bytes < models[1].packed_bytes < models[2].packed_bytes
    assert len(files()) == 3


def test_a_damaged_file_is_made_again_and_an_interruption_leaves_none(
    decoder_file, files, monkeypatch
):
    tensorweld.load(decoder_file, quantize="int4", calibration=["w5 w6 w7", [9] * 700])
    (file,) = files()
    contents = file.read_bytes()
    file.write_bytes(contents[:-1])
    with pytest.warns(UserWarning, match="cut short or damaged; calibrating again"):
        tensorweld.load(decoder_file, quantize="int4", calibration=["w5 w6 w7", [9] * 700])

    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(tensorweld._native, "save_rounding", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tensorweld.load(decoder_file, quantize="int4")
    assert files() == [file] and file.read_bytes() == contents


@pytest.mark.parametrize("prompts", [[], [[5] * 65537]])
def test_the_amount_of_calibration_text_is_limited(decoder_file, prompts):
    with pytest.raises(ValueError, match="int4 calibrates on 1 to 65536 tokens"):
        tensorweld.load(decoder_file, quantize="int4", calibration=prompts)


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt2"])
def test_experts_and_transposed_weights_are_calibrated(name, files):
    model, ids = small(name), tokens(4, 30)
    exact = model(ids).logits
    fast = tensorweld.compile(model, quantize="int4", bits=4)
    formed = tensorweld.explain(fast, ids).formed
    assert formed["grouped_normal4_linear" if "moe" in name else "normal4_linear"] >= 2
    assert formed["static_quant_linear"] == 1  # the head, so all the others were found again
    assert rms_error(fast(ids).logits, exact) < rms_error(
        tensorweld.compile(model, quantize="w4a8")(ids).logits, exact
    )
