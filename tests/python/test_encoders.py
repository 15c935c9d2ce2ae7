"""Encoders and encoder-decoders: compiled, exported and served."""

import json
import math
import pickle
from unittest import mock

import openai
import pytest
import tensorweld
import torch
from exporting import exported, save_with_tokenizer
from models import tokens
from serving import serving
from tensorweld._checkpoints import loading
from tensorweld._cli.export import export
from tensorweld._report import recording
from torch.nn import functional
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    BertForQuestionAnswering,
)
from transformers import WhisperForConditionalGeneration as Whisper

pytestmark = pytest.mark.filterwarnings("error:tensorweld")

CLOSE = dict(rtol=1e-4, atol=1e-5)
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["Why is the sky blue?", "Air scatters short waves more than long ones.", "Why is it red?"]
BERT = dict(
    vocab_size=509, hidden_size=64, intermediate_size=128, num_hidden_layers=1,
    num_attention_heads=2, max_position_embeddings=40, initializer_range=0.2,
)  # fmt: skip


def made(auto, kind, **fields):
    return auto(AutoConfig.for_model(kind, **fields)).eval().requires_grad_(False)


def padded(*lengths):
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    return dict(input_ids=tokens(*mask.shape), attention_mask=mask)


def test_an_encoder_is_one_graph_for_all_sizes():
    eager = made(AutoModel.from_config, "bert", **BERT)
    fast = tensorweld.compile(eager)
    for lengths in ((9, 4, 7), (1,), (40,), (3, 3)):
        given = padded(*lengths)
        torch.testing.assert_close(fast(**given).to_tuple(), eager(**given).to_tuple(), **CLOSE)
    assert tensorweld.stats(fast).graphs == 1


def test_an_encoders_hidden_states_come_from_its_one_graph():
    eager = made(AutoModel.from_config, "bert", **BERT)
    fast = tensorweld.compile(eager)
    for given in (padded(9, 4), padded(3)):
        ours, theirs = (each(**given, output_hidden_states=True) for each in (fast, eager))
        torch.testing.assert_close(dict(ours), dict(theirs), **CLOSE)
    assert tensorweld.stats(fast).graphs == 1


def test_hooks_that_record_outputs_serve_the_original_and_a_pickled_copy():
    eager = made(AutoModel.from_config, "bert", **BERT, attn_implementation="eager")
    fast, given = tensorweld.compile(eager), padded(3)
    given.update(output_hidden_states=True, output_attentions=True)  # which no trace takes
    ours, other = fast(**given), pickle.loads(pickle.dumps(fast))
    for each in (eager, other.forward.target):
        torch.testing.assert_close(dict(each(**given)), dict(ours), **CLOSE)


def test_a_third_size_of_image_is_said_to_leave_the_fast_path():
    eager = made(AutoModel.from_config, "dinov2", **BERT, image_size=8, patch_size=4)
    fast = tensorweld.compile(eager)

    def compare(side):
        image = torch.randn(1, 3, side, side)
        torch.testing.assert_close(dict(fast(image)), dict(eager(image)), **CLOSE)

    compare(8)
    compare(12)
    with pytest.warns(UserWarning, match="falls back to torch.compile for Dinov2Model"):
        compare(16)
    assert tensorweld.stats(fast).left_fast_path == ("its inputs have come in more than 2 sizes",)


def test_skipping_the_padding_changes_only_the_padding():
    eager, given = made(AutoModel.from_config, "bert", **BERT), padded(9, 4, 9, 1)
    fast, wanted = tensorweld.compile(eager, skip_padding=True), eager(**given)
    ours = fast(**given)
    torch.testing.assert_close(ours.pooler_output, wanted.pooler_output, **CLOSE)
    masked = wanted.last_hidden_state * given["attention_mask"][..., None]
    torch.testing.assert_close(ours.last_hidden_state, masked, **CLOSE)
    given["attention_mask"] = given["attention_mask"].flip(1)  # positions then count the padding
    torch.testing.assert_close(fast(**given).to_tuple(), eager(**given).to_tuple(), **CLOSE)


def test_the_padding_is_not_skipped_where_its_zeros_could_win():
    eager, given = made(BertForQuestionAnswering, "bert", **BERT), padded(9, 4)
    ours = tensorweld.compile(eager, skip_padding=True)(**given)
    torch.testing.assert_close(dict(ours), dict(eager(**given)), **CLOSE)


@pytest.mark.parametrize(
    ("convolve", "x", "weight", "settings", "is_native"),
    [
        (functional.conv1d, (2, 5, 17), (6, 5, 3), dict(stride=2, padding=1, dilation=2), True),
        (functional.conv1d, (2, 1, 70), (6, 1, 20), dict(stride=20), True),
        (functional.conv2d, (2, 3, 13, 9), (6, 3, 4, 2), dict(stride=(4, 2)), True),
        (functional.conv3d, (2, 3, 4, 6, 6), (6, 3, 2, 3, 3), dict(stride=(2, 3, 3)), True),
        (functional.conv2d, (2, 3, 8, 8), (6, 3, 3, 3), {}, False),
        (functional.conv1d, (2, 4, 9), (6, 2, 3), dict(groups=2), True),
    ],
)
def test_convolutions_of_sound_and_of_patches_are_products(
    convolve, x, weight, settings, is_native
):
    operands = torch.randn(x), torch.randn(weight), torch.randn(6)
    with recording() as report:
        ours = tensorweld.compile(lambda *given: convolve(*given, **settings))(*operands)
    torch.testing.assert_close(ours, convolve(*operands, **settings), **CLOSE)
    is_linear = is_native and "groups" not in settings
    assert (report.formed["linear"], not report.fallbacks) == (is_linear, is_native)


def logits_of(model, given, **settings):
    output = model.generate(
        **given, max_new_tokens=4, min_new_tokens=4, output_logits=True,
        return_dict_in_generate=True, **settings,
    )  # fmt: skip
    return torch.stack(output.logits)


def t5():
    sizes = dict(vocab_size=509, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4)
    model = made(AutoModelForSeq2SeqLM.from_config, "t5", **sizes, decoder_start_token_id=0)
    model.shared.weight.mul_(0.02)  # or it would only repeat its last token
    return model


def test_t5_has_three_graphs_for_all_lengths():
    eager = t5()
    fast = tensorweld.compile(eager)
    for lengths, beams in (((9, 4), 1), ((30,), 1), ((1,), 1), ((5, 6, 2), 3)):
        both = (logits_of(model, padded(*lengths), num_beams=beams) for model in (fast, eager))
        torch.testing.assert_close(*both, **CLOSE)
    assert tensorweld.stats(fast).graphs == 3 + 1  # and its head


def test_an_exported_t5_gives_eagers_tokens(tmp_path):
    eager, given = t5(), padded(9, 4, 1)
    with mock.patch.object(loading, "load_config", wraps=loading.load_config) as read:
        model = tensorweld.load(exported(eager, tmp_path))
    assert read.call_count == 2  # once for all questions about it, and once for the model
    wanted = eager.generate(**given, max_new_tokens=6)
    assert len(set(map(tuple, wanted.tolist()))) == 3
    assert torch.equal(model.generate(**given, max_new_tokens=6), wanted)
    start = dict(decoder_input_ids=torch.tensor([[0, 7, 8]]), max_new_tokens=3)
    assert torch.equal(*(each.generate(tokens(1, 5), **start) for each in (model, eager)))
    assert model.report().formed["add_rms_norm2"] == 5  # a step has none of the encoder's four
    with pytest.raises(ValueError, match="decoder_input_ids has 2 rows, and the batch has 3"):
        model.generate(**given, decoder_input_ids=[[0], [0]])


def test_int8_leaves_an_encoder_decoders_head_in_floats_unless_asked(tmp_path):
    model, ids = t5(), tokens(1, 5)
    path = exported(model, tmp_path)

    def counts(**options):
        with recording() as report:
            tensorweld.compile(model, **options)(ids, decoder_input_ids=ids)
        loaded = tensorweld.load(path, **options)
        loaded.generate(ids.tolist(), max_new_tokens=1)
        return [each.formed["static_quant_linear"] for each in (report, loaded.report())]

    plain, whole = counts(quantize="int8"), counts(quantize="int8", quantize_head=True)
    assert [count + 1 for count in plain] == whole == counts(quantize="w8a8")


def test_whisper_runs_no_linear_in_pytorch_and_exports(tmp_path):
    eager = made(
        Whisper, "whisper", vocab_size=509, d_model=32, encoder_layers=1, decoder_layers=1,
        encoder_attention_heads=2, decoder_attention_heads=2, encoder_ffn_dim=64,
        decoder_ffn_dim=64, max_source_positions=50, pad_token_id=0, bos_token_id=1,
        eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None, init_std=0.3,
    )  # fmt: skip
    fast, given = tensorweld.compile(eager), dict(input_features=torch.randn(2, 80, 100))
    torch.testing.assert_close(logits_of(fast, given), logits_of(eager, given), **CLOSE)
    with torch.profiler.profile() as profile:
        logits_of(fast, given)
    assert not {"aten::linear", "aten::conv1d"} & {each.key for each in profile.key_averages()}

    model, features = tensorweld.load(exported(eager, tmp_path)), given["input_features"]
    ours = model.generate(features, max_new_tokens=4, min_new_tokens=4)
    assert torch.equal(ours[:, 1:], logits_of(eager, given).argmax(-1).T)
    with pytest.raises(
        ValueError, match=r"takes a row of f32\[batch, 80, 100\], and not f32\[80, 99"
    ):
        model.generate(features[..., 1:])


@pytest.fixture
def folder(tmp_path):
    """Of a small model for sentence-transformers."""
    save_with_tokenizer(made(AutoModel.from_config, "bert", **BERT), tmp_path)
    modules = [dict(type="models.Transformer", path=""), dict(type="models.Pooling", path="pool")]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    (tmp_path / "pool").mkdir()
    return tmp_path


def test_each_pooling_is_exported(folder):
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    (folder / "pool/config.json").write_text(json.dumps(dict(pooling_mode=modes)))
    assert export([str(folder), "-o", str(folder / "model.pt2")]) == 0
    model, ids = tensorweld.load(folder / "model.pt2"), tokens(1, 6)
    x = AutoModel.from_pretrained(folder)(ids).last_hidden_state[0].detach()
    parts = (
        x[-1],
        x[0],
        x.amax(0),
        x.mean(0),
        x.sum(0) / math.sqrt(6),
        torch.arange(1.0, 7) @ x / 21,
    )
    torch.testing.assert_close(torch.tensor(model.embed(ids[0])), torch.cat(parts), **CLOSE)
    with pytest.raises(
        ValueError, match="sequence 1 has 41 tokens, and the model takes from 1 to 40"
    ):
        model.embed([[5], [5] * 41])
    assert model.embed([5] * 41, truncate=True) == model.embed([5] * 40)
    with pytest.raises(tensorweld.OptionError, match="speculate is for a decoder"):
        tensorweld.load(folder / "model.pt2", speculate="lookup")


def test_a_bare_encoder_may_name_a_head_and_lack_its_pooler(folder):
    eager, ids = AutoModel.from_pretrained(folder), tokens(1, 6)
    eager.pooler = None
    eager.save_pretrained(folder)
    eager.config.architectures = ["BertForMaskedLM"]
    eager.config.save_pretrained(folder)
    ours = tensorweld.from_pretrained(folder)(ids)
    torch.testing.assert_close(dict(ours), dict(eager(ids)), **CLOSE)
    eager.config.architectures = ["BertForSequenceClassification"]
    eager.config.save_pretrained(folder)
    with pytest.raises(ValueError, match=r"bert\.pooler\.dense\.bias is missing"):
        tensorweld.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"BertForSequenceClassification, .*compile takes any"):
        export([str(folder), "-o", str(folder / "model.pt2")])


def test_a_speech_model_needs_no_tensor_that_only_training_reads(tmp_path):
    sizes = dict(conv_dim=[8], conv_stride=[5], conv_kernel=[10])
    eager = made(AutoModel.from_config, "wav2vec2", **BERT, **sizes)
    del eager.masked_spec_embed
    eager.save_pretrained(tmp_path)
    projections = (
        each.feature_projection.state_dict()
        for each in (tensorweld.from_pretrained(tmp_path), eager)
    )
    torch.testing.assert_close(*projections)


def test_modules_that_cannot_be_exported_are_named(folder):
    words = [str(folder), "-o", str(folder / "model.pt2")]
    (folder / "pool/config.json").write_text(json.dumps(dict(pooling_mode="median")))
    with pytest.raises(ValueError, match=r"config\.json: the pooling is \['median'\]"):
        export(words)
    (folder / "modules.json").write_text(json.dumps([dict(type="models.Dense", path="")]))
    with pytest.raises(ValueError, match="not Dense"):
        export(words)
    (folder / "modules.json").write_text("[\n{},]")
    with pytest.raises(ValueError, match=r"not JSON: .* line 2"):
        export(words)


def test_the_real_minilm_is_served_to_the_real_client(tmp_path):
    batch = AutoTokenizer.from_pretrained(MINILM)(TEXTS, padding=True, return_tensors="pt")
    states = AutoModel.from_pretrained(MINILM)(**batch).last_hidden_state.detach()
    wanted = functional.normalize((states * batch["attention_mask"][..., None]).sum(1))
    path = tmp_path / "model.pt2"
    assert export([MINILM, "-o", str(path), "--quantize", "int8"]) == 0
    with serving(path, "--served-model-name", "mini") as server:

        def embed(given, **settings):
            answer = server.client.embeddings.create(model="mini", input=given, **settings)
            return torch.tensor([each.embedding for each in answer.data]), answer.usage

        ours, usage = embed(TEXTS)
        assert (ours * wanted).sum(1).min() > 0.999
        assert usage.prompt_tokens == batch["attention_mask"].sum()
        assert torch.equal(embed(TEXTS[0], encoding_format="float")[0][0], ours[0])
        assert torch.equal(embed(batch["input_ids"][1].tolist())[0][0], ours[1])
        assert embed("word " * 300, extra_body=dict(truncate=True))[1].prompt_tokens == 256
        for given, settings, cause in [
            ("word " * 300, {}, "input 0 has 302 tokens, and the model takes 256"),
            (["a", ""], {}, "input 1 is empty"),
            ([99999], {}, "index 99999 is out of range"),
            (["a"] * 2049, {}, "2048 inputs at most"),
            ("a", dict(dimensions=64), "have 384 dimensions"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                embed(given, **settings)
        with pytest.raises(openai.BadRequestError, match="gives only embeddings"):
            server.client.completions.create(model="mini", prompt="a")
