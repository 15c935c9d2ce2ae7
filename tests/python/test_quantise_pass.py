"""The option `quantize`, on layers and on whole models."""

import copy
import json
import mmap
import subprocess
import sys
import weakref
from array import array
from pathlib import Path

import defined as plain
import pytest
import tensorweld
import torch
from checks import BF16, F32, rand
from models import build, logits_by_step, rms_error, tokens
from tensorweld._ops.definitions import Definitions

FP8 = torch.float8_e4m3fn


def int8(x, group_size=None, dtype=torch.int8, scale_dtype=F32, dims=(-1,)):
    q, scale = plain.dynamic_quantize_symmetric(x, dims, scale_dtype, dtype, group_size=group_size)
    return q.float() * (scale.float().repeat_interleave(group_size, -1) if group_size else scale)


def asymmetric(x):
    q, scale, offset = plain.dynamic_quantize_asymmetric(x, [-1])
    return (q - offset) * scale


def mxfp4(x):
    return Definitions().call("stage.microscaled", [*plain.dynamic_quantize_mxfp4(x), 32])


def same(x):
    return x


@pytest.mark.parametrize(
    ("options", "weights", "activations"),
    [
        ({"quantize": "w8a16"}, int8, same),
        (
            {"quantize": "w8a16", "group_size": 64},
            lambda w: int8(w, 48, scale_dtype=torch.half),
            same,
        ),
        ({"quantize": "w8a8"}, int8, int8),
        ({"quantize": "w8a8", "activation_scales": 32}, int8, lambda x: int8(x, 32)),
        ({"quantize": "w8a8", "activation_scales": "tensor"}, int8, lambda x: int8(x, dims=())),
        ({"quantize": "w8a8", "asymmetric": True}, int8, asymmetric),
        ({"quantize": "fp8"}, lambda w: int8(w, dtype=FP8), lambda x: int8(x, dtype=FP8)),
        ({"quantize": "mxfp4"}, mxfp4, mxfp4),
        ({"quantize": "mxfp4a16"}, mxfp4, same),
    ],
)
def test_a_scheme_is_its_quantisers_around_a_float_product(
    options, weights, activations, kernel_set
):
    layer, x = torch.nn.Linear(96, 40).requires_grad_(False), rand(2, 5, 96, dtype=F32) + 1
    fast = tensorweld.compile(layer, **options)
    for _ in range(2):
        want = torch.nn.functional.linear(activations(x), weights(layer.weight), layer.bias)
        torch.testing.assert_close(fast(x), want, rtol=1e-5, atol=1e-5)
        layer.weight.mul_(torch.rand(96) + 1)  # a change is quantised again


def test_4_bit_weights_are_no_worse_than_rounding_to_the_largest():
    layer = torch.nn.Linear(128, 40, bias=False).requires_grad_(False)
    groups = tensorweld.compile(layer, quantize="w4a16")(torch.eye(128)).T.reshape(-1, 64)
    exact = layer.weight.reshape(-1, 64)
    step = exact.abs().amax(1, keepdim=True) / 7
    assert max(len(group.unique()) for group in groups) <= 16
    assert rms_error(groups, exact) < rms_error((exact / step).round() * step, exact)


def test_static_scales_come_from_the_calibration_inputs():
    layer, x = torch.nn.Linear(96, 40).requires_grad_(False), rand(5, 96, dtype=F32)
    fast = tensorweld.compile(
        layer, quantize="w8a8_static", calibration=[x / 4, (x[:2] / 2,), x / 8]
    )
    step = torch.maximum(x.abs().max() / 4, x[:2].abs().max() / 2) / 127
    clipped = (x / step).round().clamp(-128, 127) * step
    want = torch.nn.functional.linear(clipped, int8(layer.weight), layer.bias)
    torch.testing.assert_close(fast(x), want, rtol=1e-5, atol=1e-5)
    with pytest.raises(ValueError, match=r"w8a8_static needs calibration inputs.*weight"):
        tensorweld.compile(layer, quantize="w8a8_static")(x)


@pytest.fixture(scope="module", params=["llama", "qwen3"])
def graph(request, tmp_path_factory):
    from tensorweld._export.step import model_text
    from tensorweld._files.hub import Checkpoint

    folder = tmp_path_factory.mktemp(request.param)
    build(request.param).config.save_pretrained(folder)
    (folder / "model.tw").write_text(model_text(Checkpoint(str(folder))))
    return folder / "model.tw"


def command(*words):
    script = Path(sys.executable).with_name("tensorweld")
    return subprocess.run([script, *words], capture_output=True, text=True, check=True).stdout


QUANTISING = [
    "w8a8", "w8a8 --asymmetric=true", "w8a8 --activation-scales=tensor", "w8a8_static", "fp8",
    "w4a8", "w4a8 --activation-scales=32", "mxfp4",
]  # fmt: skip


@pytest.mark.parametrize("scheme", QUANTISING)
def test_every_norm_takes_its_quantiser_and_no_bit_changes(graph, scheme):
    flags = ["--quantize", *scheme.split(), "--tokens=1,9", "--runs=1", "--json"]
    report = json.loads(command("bench", graph, *flags))
    assert [run["difference"] for run in report["runs"]] == [0, 0]
    assert not report["fallbacks"] and not report["misses"]

    def formed(stem):
        return sum(
            n for name, n in report["formed"].items() if name.startswith(stem) and "quant" in name
        )

    # Each of the 7 norms of the residual stream has one quantiser, which q, k and v share.
    assert [formed("rms_norm"), formed("add_rms_norm"), formed("swiglu")] == [7, 6, 3]
    assert report["formed"]["merged_linear"] == 6
    if scheme != "w8a8_static":  # which opt cannot calibrate
        lines = command("opt", graph, "--quantize", *scheme.split()).splitlines()
        standing = [line for line in lines if "= dynamic_quantize" in line and "tokens" in line]
        assert len(standing) == 3  # after each attention


def test_skipped_layers_and_the_head():
    model, ids = build("llama", num_hidden_layers=2), tokens(1, 4)

    def linears(**options):
        formed = tensorweld.explain(model, ids, options={"quantize": "w4a16", **options}).formed
        return formed["static_quant_linear_int4"], formed["static_quant_linear"]

    assert linears() == (14, 1)
    assert linears(quantize_head=True, quantize_skip=["layers.0.*.q_proj", "mlp"]) == (8, 0)
    assert linears(quantize_head=False) == (14, 0)
    with pytest.raises(tensorweld.OptionError, match="no parameter's name has 'proj'"):
        linears(quantize_skip="proj")


def test_a_layer_is_skipped_by_name_through_torch_compile():
    layers = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).requires_grad_(False)
    options = {"quantize": "w8a16", "quantize_skip": "1.weight"}
    report = tensorweld.explain(layers, rand(2, 8, dtype=F32), options=options)
    assert report.formed["static_quant_linear"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "takes w8a16, w8a8, .* not 'int3'"),
        ({"group_size": 32}, "group_size needs quantize"),
        ({"quantize": "w4a8", "group_size": 31}, "positive even integer"),
        ({"quantize": "w8a16", "activation_scales": "tensor"}, "only for w8a8, w4a8 and fp8"),
        ({"quantize": "fp8", "asymmetric": True}, "only for w8a8 and w4a8"),
    ],
)
def test_a_bad_setting_is_named(options, message):
    with pytest.raises(tensorweld.OptionError, match=message):
        tensorweld.compile(torch.sin, **options)


def test_a_quantised_model_stays_close_and_calibrates_for_every_graph():
    model, ids = build("qwen3", F32), tokens(2, 20)
    exact = logits_by_step(model, ids, 12)
    fast = tensorweld.compile(model, quantize="w8a8_static", calibration=[{"input_ids": ids}])
    for got, want in zip(logits_by_step(fast, ids, 12), exact, strict=True):
        assert 0 < rms_error(got, want) < 0.1 * want.std()
    held = tensorweld.stats(fast).packed_bytes
    assert fast.generate(ids, max_new_tokens=2).shape == (2, 22)
    assert tensorweld.stats(fast).packed_bytes == held  # its graph shares the packed weights


def resident_pages(weight):
    """As the system counts them. A released weight keeps those at its two ends."""
    with open("/proc/self/pagemap", "rb") as pages:
        pages.seek(weight.data_ptr() // mmap.PAGESIZE * 8)
        entries = array("q", pages.read(weight.nbytes // mmap.PAGESIZE * 8))
    return sum(entry < 0 for entry in entries)


@pytest.mark.parametrize("scheme", [None, "w4a8"])
def test_released_weights_are_freed_and_not_missed(scheme):
    model, ids = build("llama", num_hidden_layers=1, tie_word_embeddings=True), tokens(1, 6)
    kept = tensorweld.compile(copy.deepcopy(model), quantize=scheme)
    fast = tensorweld.compile(model, quantize=scheme)
    weights = [p for name, p in model.named_parameters() if "proj" in name]
    storages = [weakref.ref(weight.untyped_storage()) for weight in weights]
    before = fast(ids).logits

    assert tensorweld.release_weights(fast) == sum(weight.nbytes for weight in weights)
    assert not any(storage() for storage in storages)
    assert torch.equal(fast(ids).logits, before)
    assert torch.equal(fast.generate(ids, max_new_tokens=4), kept.generate(ids, max_new_tokens=4))
    assert max(map(resident_pages, weights)) == 2

    torch.testing.assert_close(fast.state_dict(), kept.state_dict(), rtol=0, atol=0)
    fast.refresh()
    assert torch.equal(fast(ids).logits, before)
    assert torch.equal(copy.deepcopy(fast)(ids).logits, before)


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.half(),
        lambda model: model.model.layers[0].mlp.up_proj.weight.data[100].fill_(1),
        lambda model: model.resize_token_embeddings(520, mean_resizing=False),
    ],
)
@torch.no_grad()
def test_a_released_weight_can_be_read_and_changed(change, dtype, tmp_path):
    model, ids = build("llama", F32, num_hidden_layers=1), tokens(1, 4)
    model.save_pretrained(tmp_path)
    pair = [
        tensorweld.from_pretrained(tmp_path, dtype=dtype, keep_weights=k) for k in (False, True)
    ]
    before = pair[0](ids).logits
    assert resident_pages(pair[0].lm_head.weight) <= 3
    for each in pair:
        torch.manual_seed(1)
        change(each)
    got, want = (each(ids).logits for each in pair)
    assert torch.equal(got, want) and not torch.equal(got, before)


@pytest.mark.parametrize("options", [{}, {"quantize_skip": "lm_head"}])
@pytest.mark.filterwarnings("ignore:tensorweld falls back")
def test_the_head_is_the_same_in_every_form_of_call(options):
    model, ids = build("llama", num_hidden_layers=1, tie_word_embeddings=True), tokens(1, 4)
    fast = tensorweld.compile(model, quantize="w4a16", **options)
    embedded = fast(inputs_embeds=model.model.embed_tokens(ids)).logits
    assert torch.equal(embedded, fast(ids).logits)
    assert torch.equal(embedded, fast(ids, labels=ids).logits)


def test_a_float_that_keeps_changing_does_not_drop_the_quantisation():
    layer, x = torch.nn.Linear(64, 8).requires_grad_(False), rand(2, 64, dtype=F32)
    fast = tensorweld.compile(lambda x, scale: layer(x) * scale, quantize="w4a16")
    want = fast(x, 1.0)
    for scale in range(2, 14):
        assert torch.equal(fast(x, float(scale)), want * scale)
