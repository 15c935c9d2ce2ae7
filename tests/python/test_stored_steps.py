"""Traces are kept on disk, under a key that covers all that they depend on."""

import gzip
import json
import os

import pytest
import tensorweld
import torch
from checks import F32
from models import build, tokens
from tensorweld._storage import keep_newest
from tensorweld._transformers import trace as tracing

IDS = tokens(2, 6)


@pytest.fixture
def traced(tmp_path, monkeypatch):
    """The forms that were traced, starting from an empty folder."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    forms, trace_step = [], tracing.trace_step

    def trace(model, form, *rest):
        forms.append(form)
        return trace_step(model, form, *rest)

    monkeypatch.setattr(tracing, "trace_step", trace)
    return forms


def start(model, **options):
    got = tensorweld.compile(model, **options)(IDS).logits
    if not options:
        torch.testing.assert_close(got, model(IDS).logits)
    return got


class FromEnvironment(torch.nn.Module):
    def forward(self, x):
        return x * torch.tensor([float(os.environ["FACTOR"])])


def test_a_later_start_traces_only_what_differs(traced, monkeypatch):
    model = build("llama", F32, num_hidden_layers=1)
    model.model.layers[0].mlp.act_fn = FromEnvironment()
    monkeypatch.setenv("FACTOR", "0.1")
    assert torch.equal(start(model), start(model))
    model.lm_head.weight.neg_()
    model.config.name_or_path = "elsewhere"
    start(model)
    start(model, quantize="w8a8")
    assert len(traced) == 1
    monkeypatch.setenv("FACTOR", "7")
    start(model)
    assert len(traced) == 2


def test_a_damaged_or_newer_file_is_made_again(traced, tmp_path):
    model = build("llama", F32, num_hidden_layers=1)
    start(model)
    (path,) = (tmp_path / "tensorweld/steps").iterdir()
    whole = path.read_bytes()
    fields = json.loads(gzip.decompress(whole))
    assert fields["format"] == "tensorweld step 1"
    newer = gzip.compress(json.dumps(fields | {"format": "tensorweld step 2"}).encode())
    for count, contents in enumerate((whole[:-9], whole[:99] + b"?" + whole[100:], newer), 2):
        path.write_bytes(contents)
        start(model)
        assert len(traced) == count and json.loads(gzip.decompress(path.read_bytes())) == fields


def test_a_folder_that_cannot_be_written_is_named(traced, tmp_path):
    (tmp_path / "tensorweld").touch()
    with pytest.warns(UserWarning, match="each start will trace again: .*tensorweld/steps"):
        start(build("llama", F32, num_hidden_layers=1))


def test_the_oldest_files_go(tmp_path):
    for age, name in enumerate("cab"):
        (tmp_path / name).touch()
        os.utime(tmp_path / name, (0, 100 - age))
    keep_newest(tmp_path, 2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a", "c"]
