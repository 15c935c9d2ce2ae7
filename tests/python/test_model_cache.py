"""`tensorweld generate` on a checkpoint: what it caches between starts, and when it cannot."""

import io
import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest
import torch
import transformers
from exporting import save_with_tokenizer, small
from models import tokens
from safetensors.torch import load_file, save_file
from tensorweld._cli.generate import generate
from tensorweld._export.model_cache import cached_model
from tensorweld._files.hub import Checkpoint
from tensorweld._files.mapped import NeedsPyTorch

PROMPT = ["w5 w6", "--raw", "--max-new-tokens", "6"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tensorweld" / "models"


@pytest.fixture
def answer(capsys):
    """Gives the text, and whether an entry was made."""

    def run(*words):
        assert generate(list(map(str, words))) == 0
        said = capsys.readouterr()
        return said.out, "tracing the model" in said.err

    return run


@pytest.fixture
def folder(decoder_file, tmp_path):
    return shutil.copytree(decoder_file.with_name("source"), tmp_path / "model")


def eager(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = model.generate(torch.tensor([[5, 6]]), max_new_tokens=6)[0, 2:]
    return " ".join(f"w{token}" for token in ids) + "\n"


def edit(path, **keys):
    path.write_text(json.dumps(json.loads(path.read_text()) | keys))


def test_a_later_start_needs_no_pytorch(answer, folder, decoder_file, cache):
    wanted = eager(folder)
    assert answer(folder, *PROMPT) == (wanted, True)
    script = (
        "import sys; from tensorweld._cli.main import _run; _run(sys.argv[1:]); "
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    words = [sys.executable, "-c", script, "generate", folder, *PROMPT]
    done = subprocess.run(words, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, wanted)

    (graph,) = cache.glob("*.pt2")
    members = [m for m in zipfile.ZipFile(graph).infolist() if "/data/" in m.filename]
    assert sum(m.file_size for m in members if not m.filename.endswith(".json")) < 200

    for flags in (
        ["--temperature=2", "--top-p=0.9", "--seed=1", "--repetition-penalty=1.2"],
        ["--quantize=w8a8", "--quantize-head=w8a8_static", "--quantize-skip=up_proj"],
        ["--tp=2"],
    ):
        assert answer(folder, *PROMPT, *flags) == answer(decoder_file, *PROMPT, *flags)


def test_a_changed_checkpoint_is_noticed(answer, folder):
    first, _ = answer(folder, *PROMPT)
    (folder / "notes.txt").write_text("not of the model")
    assert answer(folder, *PROMPT) == (first, False)

    path = folder / "model.safetensors"
    times, stored = path.stat(), {name: -t for name, t in load_file(path).items()}
    stored["model.norm.weight"] = -stored["model.norm.weight"]
    save_file(stored, path, {"format": "pt"})
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))
    second, is_made = answer(folder, *PROMPT)
    assert is_made and first != second == eager(folder)

    words = second.split()
    edit(folder / "generation_config.json", stop_strings=[words[2]], max_length=4)
    assert answer(folder, *PROMPT) == (" ".join(words[: words.index(words[2]) + 1]) + "\n", True)
    assert answer(folder, "w5 w6", "--raw")[0].split() == words[:2]
    with pytest.warns(UserWarning, match="max_length=4"):
        assert answer(folder, "w5 w6 w7 w8", "--raw")[0]


def test_a_revision_is_followed(answer, folder, tmp_path):
    home = tmp_path / "hub" / "models--some--model"
    shutil.copytree(folder, home / "snapshots" / ("a" * 40))
    edit(folder / "generation_config.json", max_new_tokens=2)
    shutil.copytree(folder, home / "snapshots" / ("b" * 40))
    (home / "refs").mkdir()
    words = ["some/model", "w5", "--cache-dir", home.parent, "--local-files-only"]
    seen = []
    for commit in "aab":
        (home / "refs" / "main").write_text(commit * 40)
        text, is_made = answer(*words)
        seen.append((len(text.split()) == 2, is_made))
    assert seen == [(False, True), (False, False), (True, True)]


def test_an_entry_may_be_damaged_or_unwritable(answer, folder, cache):
    made = answer(folder, *PROMPT)
    (graph,), (record,) = cache.glob("*.pt2"), cache.glob("*.json")
    graph.write_bytes(graph.read_bytes().replace(b"chat_template.jinja", b"chat_template.jinjb"))
    assert answer(folder, *PROMPT) == made
    record.write_text("[]")
    assert answer(folder, *PROMPT) == made
    shutil.rmtree(cache)
    cache.write_text("a file in the folder's place")
    with pytest.warns(UserWarning, match="not kept"):
        assert answer(folder, *PROMPT) == made


@pytest.mark.parametrize(("name", "dtype"), [("qwen3_moe", "auto"), ("gpt2", "float32")])
def test_stacked_sharded_and_cast_weights_are_found(name, dtype, tmp_path):
    model = small(name, torch.float32 if dtype == "auto" else torch.float16)
    save_with_tokenizer(model, folder := tmp_path / "model")
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="200KB")
    ids = tokens(1, 9)
    logits = cached_model(Checkpoint(str(folder)), dtype, {}).logits(ids)
    wanted = model.float()(ids).logits[:, -1]
    torch.testing.assert_close(torch.tensor(logits), wanted, atol=2e-5, rtol=1e-4)


def test_other_checkpoints_go_through_pytorch(answer, folder, capsys):
    wanted = eager(folder).split()
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    edit(folder / "generation_config.json", stop_strings=wanted[2])
    assert answer(folder, *PROMPT) == (" ".join(wanted[: wanted.index(wanted[2]) + 1]) + "\n", True)
    with pytest.raises(NeedsPyTorch, match="not in safetensors"):
        cached_model(Checkpoint(str(folder)), "auto", {})
    assert not capsys.readouterr().err  # it was not tried again
    edit(folder / "generation_config.json", guidance_scale=2.0)
    with pytest.raises(NeedsPyTorch, match="guidance_scale"):
        cached_model(Checkpoint(str(folder)), "auto", {})


@pytest.mark.parametrize("file", ["config.json", "tokenizer_config.json"])
def test_a_piped_prompt_allows_no_code(file, folder, monkeypatch):
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")
    own = {"AutoConfig": "own.Config", "AutoTokenizer": [None, "own.Tokenizer"]}
    edit(folder / file, auto_map=own, model_type="own", tokenizer_class="Own")
    for prompt in ("-", "w5"):
        monkeypatch.setattr(sys, "stdin", io.StringIO("y\ny\n"))
        with pytest.raises(ValueError, match="trust-remote-code"):
            generate([str(folder), prompt])
    assert sys.stdin.read() == "y\ny\n" and not (folder / "ran").exists()


def test_text_that_is_not_utf8(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"caf\xe9"), "utf-8"))
    for words in (["-"], ["caf\udce9"], ["hi", "--system", "caf\udce9"]):
        with pytest.raises(ValueError, match=r"^the (prompt|system message) is not UTF-8 text$"):
            generate(["./absent", *words])
