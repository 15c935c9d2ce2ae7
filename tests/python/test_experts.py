"""Mixtures of experts, latent attention and vision-language models, against eager PyTorch."""

import copy
import pickle
from unittest import mock

import pytest
import tensorweld
import torch
from checks import F32, assert_matches, check, rand
from exporting import exported, run, small
from miniatures import config_of
from models import build, tokens
from rewriting import calls, rewrite, trace
from tensorweld._compile import towers
from tensorweld._ops.definitions import definition_of
from tensorweld._report import recording
from transformers import AutoConfig, AutoModelForImageTextToText

ops = torch.ops.tensorweld
CLOSE = dict(atol=2e-5, rtol=1e-4)


def routing(scores, ties, index):
    stable = dict(stable=True)
    return (
        *scores.topk(3), *scores.topk(2, 0, largest=False), *scores.sort(0, descending=True),
        *ties.sort(**stable), ties.argsort(dim=0, descending=True, **stable),
        *ties.max(1), *ties.min(0, keepdim=True), ties.min(1).values, *index.min(1),
        scores.histc(7, -1.5, 2), (index - 5) // 3,
        scores.gather(1, index), scores.gather(0, index),
        scores.scatter(1, index, 2), scores.scatter(0, index[:1], ties),
        scores.index_put((ties > 0,), scores[0, 0]),
    )  # fmt: skip


def test_routing_gives_pytorchs_bits():
    scores, ties = rand(20, 33, dtype=F32), rand(20, 33, dtype=F32).round()
    scores[3, 4] = ties[2, 7] = ties[2, 9] = torch.nan
    assert not check(routing, scores, ties, torch.randint(20, (9, 4)), exact=True).fallbacks


def test_rows_are_added_back_to_their_tokens_with_pytorchs_bits():
    def add_back(x, rows, keys):
        order = keys.argsort()
        places = order.div(3, rounding_mode="trunc")
        return x.index_add(0, places, rows), rows.index_add(0, order, rows)

    assert not check(add_back, rand(5, 33), rand(15, 33), rand(15, dtype=F32), exact=True).fallbacks


def against_medians(rows):
    """Each of ten partitions splits off only two elements, so that a heap has to finish."""
    x = torch.randint(20, 24, (rows, 40))
    x[:, 1:20:2], x[:, 20:30] = torch.arange(1, 20, 2), torch.arange(0, 20, 2)
    return x


def test_topk_breaks_ties_as_pytorch_does():
    def every_topk(*matrices):
        return [
            x.topk(count, largest=largest, sorted=in_order)
            for x in matrices
            for count in (1, 2, 8, x.shape[1] * 3 // 4, x.shape[1])
            for largest, in_order in [(True, True), (True, False), (False, True)]
        ]

    spreads = torch.linspace(0, 6, 50)[:, None]
    rows = [(spreads * rand(50, width)).round().bfloat16() for width in (9, 128, 517)]
    rows[1][7, ::9] = torch.nan
    slow = torch.cat([against_medians(9), -against_medians(9)])
    assert not check(every_topk, *rows, slow, exact=True).fallbacks


def test_rope_in_complex_numbers():
    def rope(x, angles):
        turns = torch.polar(torch.ones_like(angles), angles) * 1.25
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(2).type_as(x)

    inputs = rand(5, 3, 16), rand(5, 8, dtype=F32)
    report = check(rope, *inputs)
    assert report.formed["rope"] == 1 and not report.fallbacks
    assert calls(rewrite(rope, *inputs)[0])["tensorweld.rope"] == 1


def test_features_added_under_a_mask_leave_one_program():
    def function(x, mask, features):
        x = 2 * x
        x[mask, :] = x[mask, :] + features
        return x

    x, mask = rand(2, 7, 8), torch.arange(14).view(2, 7) % 3 == 0
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        report = check(function, x, mask, rand(5, 8), exact=True, dynamic=True)
        assert report.fired["masked_add"] == 1 and not report.fallbacks
        with pytest.raises(IndexError, match="selects 9 elements, but 5 are expected"):
            check(function, x, ~mask, rand(5, 8), dynamic=True)


def test_grouped_kernels_match_the_definitions(kernel_set):
    x, w, ends = rand(11, 64), rand(4, 40, 64) / 8, torch.tensor([3, 3, 4, 9], dtype=torch.int32)
    q, x_scale, x_offset = ops.dynamic_quantize_asymmetric(x, [-1])
    w8, scale = (each.mT for each in ops.dynamic_quantize_symmetric(w, [-1], group_size=32))
    fp8 = ops.dynamic_quantize_symmetric(w, [-1], F32, torch.float8_e4m3fn)
    nibbles = torch.randint(256, (4, 32, 40), dtype=torch.uint8)
    (x4, x4_scale), (w4, w4_scale) = map(ops.dynamic_quantize_mxfp4, (x, w))
    for name, *args in [
        ("linear", x, w, ends),
        ("static_quant_linear", q, w8, ends, scale, None, x_scale, x_offset),
        ("static_quant_linear_int4", x, nibbles, ends, 8 * scale, torch.ones_like(scale)),
        ("fp8_linear", x, fp8[0].mT, ends, None, fp8[1].mT),
        ("mxfp4_linear", x4, w4, ends, x4_scale, w4_scale),
    ]:
        want = definition_of(f"grouped_{name}")(*args)
        assert_matches([getattr(ops, f"grouped_{name}")(*args)], [want])
    assert_matches([ops.grouped_linear(x, w, ends)[:9]], [torch._grouped_mm(x, w.mT, ends)[:9]])


def test_the_operators_come_back_as_fx(tmp_path):
    (tmp_path / "all.rules").write_text("""rule all { out = tanh(x) } => {
      best, chosen = topk(x, -1, 2)  most, first = topk(best, -1, 2, stable=true)
      both = add(chosen, first)  flat = reshape(both, [8])  ordered, _ = sort(flat, -1)
      halves = quotient(ordered, 2)  numbers = cast(halves, f32)
      counts = histogram(numbers, 4, 0, 3)  any = le(0, counts)  rows = true_positions(any, 4)
      ones = minimum(counts, 1)  ends = cumsum(ones, 0)  picked = gather(x, 0, [rows])
      row = reshape(x, [4, 1, 8])  stack = expand(row, [4, 8, 8])
      out = grouped_linear(picked, stack, ends) }""")
    x, options = rand(4, 8, dtype=F32), {"rules": str(tmp_path / "all.rules")}
    module = trace(lambda x: x.tanh(), x)
    tensorweld.PassManager(**options)(module)
    assert calls(module)["tensorweld.grouped_linear"] == 1 and not calls(module)["aten.tanh"]
    torch.testing.assert_close(module(x), tensorweld.compile(lambda x: x.tanh(), **options)(x))


def assert_generates_alike(fast, model, ids, **inputs):
    """Returns the report."""
    settings = dict(max_new_tokens=4, output_logits=True, return_dict_in_generate=True, **inputs)
    with recording() as report:
        ours = fast.generate(ids, **settings)
    torch.testing.assert_close(ours.logits, model.generate(ids, **settings).logits, **CLOSE)
    assert not report.fallbacks, report
    return report


@pytest.mark.parametrize(
    ("name", "changes", "forms"),
    [
        ("deepseek_v3", {"first_k_dense_replace": 0}, {"rope": 2, "swiglu": 2}),
        ("laguna", {"mlp_layer_types": ["sparse"]}, {"muls_add": 1, "qkv_rmsnorm_rope": 1}),
    ],
)
def test_mixtures_match_eager_alone_and_sharded(name, changes, forms):
    model, ids = small(name, **changes), tokens(2, 9)
    report = assert_generates_alike(tensorweld.compile(model), model, ids)
    assert {op: report.formed[op] for op in forms} == forms
    report = assert_generates_alike(tensorweld.compile(model, tp=2), model, ids[:1, :1])
    assert report.formed["reduce_scatter"] == 2


def test_a_file_with_quantised_experts_runs_as_the_option_does(tmp_path):
    model, ids = small("gpt_oss"), tokens(2, 9)
    with recording() as report:
        want = tensorweld.compile(model, quantize="w4a8")(ids).logits
    assert report.formed["grouped_static_quant_linear_int4"] == 2 and not report.fallbacks
    assert torch.cosine_similarity(want, model(ids).logits, -1).median() > 0.95
    path = exported(model, tmp_path, "--all-logits", "--quantize", "w4a8")
    torch.testing.assert_close(run(path, {"input_ids": ids})["logits"], want)


@pytest.mark.parametrize("chosen", [1, 3])
def test_experts_that_all_get_every_token_run_only_where_they_were_chosen(chosen):
    model, ids = small("llama4_text", num_local_experts=5, num_experts_per_tok=chosen), tokens(2, 9)
    for options in ({}, {"tp": 2}):
        report = assert_generates_alike(tensorweld.compile(model, **options), model, ids)
        assert report.fired["chosen_experts"]


def test_experts_that_a_file_keeps_in_floats_are_quantised_as_it_loads(tmp_path):
    model, ids = small("llama4_text", num_local_experts=5), tokens(1, 9)
    settings = dict(max_new_tokens=6, do_sample=False, eos_token_id=[])
    with pytest.warns(UserWarning, match="2 stacks of experts"):
        path = exported(model, tmp_path, "--quantize", "int8")
    loaded = tensorweld.load(path, quantize="int8")
    want = tensorweld.compile(model, quantize="int8").generate(ids, max_new_tokens=6)
    assert loaded.generate(ids.tolist(), **settings) == want.tolist()
    assert loaded.report().formed["grouped_static_quant_linear"] == 2


def test_a_vision_language_model_with_an_image():
    model = build("qwen3_vl", F32)
    ids = torch.tensor([[5, 502, *[500] * 6, 503, 9, 10]])
    image = dict(
        pixel_values=torch.randn(24, 3 * 2 * 16 * 16),
        image_grid_thw=torch.tensor([[1, 4, 6]]),
        mm_token_type_ids=(ids == 500).int(),
    )
    fast = tensorweld.compile(model, tp=2, sp_threshold=2)
    report = assert_generates_alike(fast, model, ids, **image)
    # The prompt gathers each norm's result, and never the residual. Two graphs gather the logits.
    assert (report.formed["reduce_scatter"], report.formed["all_gather"]) == (2, 2 + 1)

    # The tied embedding is still read eagerly, and the model keeps its positions' offset.
    want, offset = model(ids, **image).logits, model.model.rope_deltas
    model.model.rope_deltas = None
    assert tensorweld.release_weights(fast) > 0
    torch.testing.assert_close(fast(ids, **image).logits, want, **CLOSE)
    assert torch.equal(model.model.rope_deltas, offset)


@pytest.mark.filterwarnings("error:tensorweld")
@pytest.mark.parametrize("kind", ["gemma3", "llama4"])
def test_a_prompt_with_an_image_stays_on_the_fast_path(kind):
    """Gemma 3 gives its decoder a mask for each kind of layer, and Llama 4's holds the head."""
    config = config_of(kind)
    config.image_token_index, config.mm_tokens_per_image = 500, 4
    config.vision_config.update(dict(image_size=32, patch_size=8, num_hidden_layers=1))
    ids = torch.tensor([[5, 6, 7, *[500] * 4, 9, 10]])
    image = dict(pixel_values=rand(1, 3, 32, 32, dtype=F32))
    if kind == "gemma3":
        image["token_type_ids"] = (ids == 500).long()
    else:
        config.text_config.update(dict(num_hidden_layers=1, moe_layers=[]))
        widths = ("projector_input_dim", "projector_output_dim", "vision_output_dim")
        config.vision_config.update(dict.fromkeys(widths, 64) | dict(intermediate_size=512))
    model = AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)
    fast = tensorweld.compile(model)
    if kind == "gemma3":  # the next tokens go on from a cache that is longer than its window
        assert_generates_alike(fast, model, ids, **image)
    else:
        torch.testing.assert_close(fast(ids, **image).logits, model(ids, **image).logits, **CLOSE)


def with_tower(kind, tower, layers=1, **fields):
    shape = dict(hidden_size=64, intermediate_size=128, num_attention_heads=2, head_dim=32)
    text = dict(model_type="llama", vocab_size=509, num_hidden_layers=1, **shape)
    vision = dict(model_type=tower, num_hidden_layers=layers, image_size=32, patch_size=8, **shape)
    config = AutoConfig.for_model(
        kind, text_config=text, vision_config=vision, image_token_index=500, **fields
    )
    return AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def test_a_tower_is_looked_for_again_only_when_it_is_replaced():
    model, other = (with_tower("llava", "clip_vision_model", vision_feature_layer=-1) for _ in "ab")
    ids, image = torch.tensor([[5, *[500] * 16]]), dict(pixel_values=rand(1, 3, 32, 32, dtype=F32))
    fast = tensorweld.compile(model)
    with mock.patch.object(towers, "towers_of", wraps=towers.towers_of) as search:
        for _ in range(2):
            fast(ids, **image)
        assert search.call_count == 1
        graphs, model.model.vision_tower = tensorweld.stats(fast).graphs, other.model.vision_tower
        torch.testing.assert_close(fast(ids, **image).logits, model(ids, **image).logits, **CLOSE)
        assert (search.call_count, tensorweld.stats(fast).graphs) == (2, graphs + 1)


def test_a_model_that_has_recorded_its_towers_hidden_states_can_be_copied():
    model = with_tower("llava_next", "clip_vision_model", 2, image_grid_pinpoints=[[32, 32]])
    ids, pixels = torch.tensor([[5, *[500] * 36]]), rand(1, 2, 3, 32, 32, dtype=F32)
    image = dict(pixel_values=pixels, image_sizes=torch.tensor([[32, 32]]))
    fast, want = tensorweld.compile(model), model(ids, **image).logits
    for each in (pickle.loads(pickle.dumps(fast)), copy.deepcopy(fast), fast):
        torch.testing.assert_close(each(ids, **image).logits, want, **CLOSE)
        assert not tensorweld.stats(each).left_fast_path
        eager = each.model.vision_tower(pixels[0], output_hidden_states=True)
        assert len(eager.hidden_states) == 3


@pytest.mark.parametrize(
    ("kind", "tower", "sizes", "graphs"),
    [
        ("llava", "clip_vision_model", {}, 1),
        ("mistral3", "pixtral", {"image_sizes": torch.tensor([[32, 32]])}, 2 * 7),
    ],
)
def test_a_vision_tower_is_one_graph_or_else_its_linears_are_ours(kind, tower, sizes, graphs):
    model = with_tower(kind, tower, layers=2)
    ids = torch.tensor([[5, *[500] * (4 if sizes else 16), 9]])
    image = dict(pixel_values=rand(1, 3, 32, 32, dtype=F32), **sizes)
    fast = tensorweld.compile(model)
    assert_generates_alike(fast, model, ids, **image)
    assert tensorweld.stats(fast).graphs == graphs + 3  # the decoder, the head, and both for text
    reason = (
        "the tower PixtralVisionModel is not one graph, since its arguments are not a plain batch"
    )
    assert tensorweld.stats(fast).left_fast_path == ((reason,) if sizes else ())

    next(w for name, w in model.model.vision_tower.named_parameters() if "v_proj.w" in name).mul_(
        30
    )
    assert_generates_alike(fast, model, ids, **image)

    features = []
    model.model.multi_modal_projector.register_forward_hook(lambda *call: features.append(call[2]))
    for each in (model, tensorweld.compile(model, quantize="w4a8", tp=2)):
        each(ids, **image)
    torch.testing.assert_close(*features, **CLOSE)
