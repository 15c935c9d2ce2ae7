"""`tensorweld compare`, and the measure of accuracy behind it."""

import json
from types import SimpleNamespace

import pytest
import tensorweld
import torch
from exporting import save_with_tokenizer, small
from models import tokens
from tensorweld._cli import compare as command
from tensorweld._cli.main import _run
from tensorweld._compare import accuracy
from test_checkpoint_methods import STORED
from torch.nn import functional
from transformers import AutoTokenizer

WINDOW = 48
IDS = tokens(1, 2 * WINDOW + 5)[0]
TEXT = "\n".join(f"w{each}" for each in IDS.tolist())


@pytest.fixture(scope="module")
def decoder():
    return small("llama", max_position_embeddings=WINDOW, initializer_range=0.1)


@pytest.fixture(scope="module")
def folder(decoder, tmp_path_factory):
    return save_with_tokenizer(decoder, tmp_path_factory.mktemp("model"))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text").write_text(TEXT)
    return tmp_path / "text"


def compare(*words):
    return _run(["compare", *map(str, words)])


def by_definition(model, reference, windows):
    got, wanted = (m(windows).logits[:, WINDOW // 2 : -1].flatten(0, 1) for m in (model, reference))
    following = windows[:, WINDOW // 2 + 1 :].flatten()
    return [
        functional.kl_div(got.log_softmax(-1), wanted.softmax(-1), reduction="batchmean").item(),
        (got.argmax(-1) == wanted.argmax(-1)).float().mean().item(),
        *(functional.cross_entropy(each, following).exp().item() for each in (got, wanted)),
    ]


def test_accuracy_is_the_same_in_pieces(decoder, monkeypatch):
    other, windows = small("llama", initializer_range=0.09), tokens(3, WINDOW)
    monkeypatch.setattr(accuracy, "_ELEMENTS_AT_ONCE", 5 * 509)
    found, itself = accuracy.accuracies([other, decoder], decoder, windows)
    assert list(found) == pytest.approx(by_definition(other, decoder, windows), rel=1e-4)
    assert itself == (0, 1, found.reference_perplexity, found.reference_perplexity)


def test_tokens_that_a_model_rules_out():
    class Certain(torch.nn.Module):
        def forward(self, input_ids):
            return SimpleNamespace(logits=torch.tensor([0, -torch.inf]).expand(1, 8, 2))

    windows = torch.zeros(1, 8, dtype=torch.long)
    assert accuracy.accuracies([Certain()], Certain(), windows) == [(0, 1, 1, 1)]


def test_each_window_begins_as_a_text_does(folder):
    plain = AutoTokenizer.from_pretrained(folder)
    assert torch.equal(accuracy.token_windows(plain, TEXT, 9, WINDOW).flatten(), IDS[: 2 * WINDOW])
    marking = AutoTokenizer.from_pretrained(folder, bos_token="w1", add_bos_token=True)
    assert accuracy.token_windows(marking, TEXT, 2, WINDOW)[:, 0].tolist() == [1, 1]


def test_the_command(decoder, folder, text, capsys):
    flags = ["--activation-scales", 32, "--threads", 1, "--runs", 1, "--json"]
    with pytest.warns(match="fills only 2 of 8 windows"):
        assert compare(folder, "--quantize", "w8a8, w4a16", "--text", text, *flags) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["windows"], result["window_tokens"], result["threads"]) == (2, WINDOW, 1)
    plain, eight, four = rows = result["rows"]
    assert [row["scheme"] for row in rows] == ["none", "w8a8", "w4a16"]
    assert [row["settings"] for row in rows] == [{}, {"activation_scales": "32"}, {}]
    assert [row["bits_per_weight"] for row in rows] == pytest.approx([32, 8.3, 5.3], rel=0.05)
    assert plain["kl"] < 1e-9 < eight["kl"] < four["kl"]
    assert all(row["prefill"] > 0 and row["decode"] > 0 for row in rows)

    model = tensorweld.compile(decoder, quantize="w8a8", activation_scales=32)
    with torch.no_grad():
        want = by_definition(model, decoder, IDS[: 2 * WINDOW].view(2, -1))
    got = [eight["kl"], eight["top1"], eight["perplexity"], result["reference_perplexity"]]
    assert got == pytest.approx(want, rel=1e-3)
    assert eight["packed_bytes"] == tensorweld.stats(model).packed_bytes

    lines = command._table(result).splitlines()
    assert len({len(line) for line in lines[:4]}) == 1 and lines[1].startswith("float32 ")
    assert lines[2].startswith("w8a8 activation_scales=32") and f"{eight['kl']:.4f}" in lines[2]


def test_the_default_text_without_speeds(folder, text, capsys):
    flags = ["--calibration", text, "--windows", 1, "--runs", 0]
    assert compare(folder, "--quantize", "w8a8_static", *flags) == 0
    printed = capsys.readouterr().out
    assert f"1 x {WINDOW} tokens of Python's language reference" in printed
    assert "\nw8a8_static " in printed and "Prefill" not in printed


def test_text_as_an_editor_saves_it(tmp_path):
    (tmp_path / "text").write_bytes("é\r\nb\r\n".encode("utf-8-sig"))
    assert command._read_text(tmp_path / "text") == "é\nb\n"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b" \r\n", "has no text"),
        (b"w5 w6", f"is too short: it has 2 tokens, and one window needs {WINDOW}"),
        ("café".encode("latin-1"), "is not UTF-8 text"),
        (TEXT.encode("utf-16"), "is not UTF-8 text"),
        (TEXT.encode("utf-16-le"), "is not UTF-8 text"),
        (b"abcdef " * 8 * WINDOW, "gives the id 509, which the model lacks"),
    ],
    ids=["blank", "short", "latin-1", "utf-16", "unmarked utf-16", "unknown token"],
)
def test_a_refused_text(content, message, folder, text):
    text.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        compare(folder, "--quantize", "w8a8", "--text", text)


def test_a_quantised_checkpoint_is_refused(folder, tmp_path):
    AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    for file in (STORED / "gptq-v1").iterdir():
        (tmp_path / file.name).symlink_to(file)
    with pytest.raises(ValueError, match="is quantised already"):
        compare(tmp_path, "--quantize", "w8a8", "--windows", 1)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "required: --quantize"),
        (["--quantize", "w8a8,w9a8"], "w9a8"),
        (["--quantize", "w8a8,"], "an empty name"),
        (["--quantize", "w8a8_static"], "needs --calibration FILE"),
        (["--quantize", "w8a8", "--calibration", "text"], "none of these schemes takes"),
        (["--quantize", "w8a16", "--asymmetric", "true"], "asymmetric"),
        (["--quantize", "w8a8", "--treads", "2"], "did you mean 'threads'"),
        (["--quantize", "w8a8", "--windows", "0"], "must be from 1 to"),
    ],
)
def test_mistakes_come_before_any_loading(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        compare("./absent", *flags)
    assert message in capsys.readouterr().err.splitlines()[-1]
