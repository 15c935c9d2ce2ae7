"""What the tests of .pt2 files share."""

import os
import subprocess
from pathlib import Path

import torch
from models import build
from safetensors.torch import load_file, save_file
from tensorweld._cli import main
from tensorweld._cli.export import export
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

# `make test` names the sanitized build.
COMMAND = os.environ.get("TENSORWELD_COMMAND", main._COMMAND)


def command(*words, **settings):
    return subprocess.run([COMMAND, *map(str, words)], capture_output=True, text=True, **settings)


def try_run(path, inputs, *flags):
    """The finished process, and the file that it was to write."""
    given, output = Path(path).with_suffix(".in"), Path(path).with_suffix(".out")
    output.unlink(missing_ok=True)
    save_file({name: torch.as_tensor(x).contiguous() for name, x in inputs.items()}, given)
    return command("run", path, "--input", given, "--output", output, *flags), output


def run(path, inputs, *flags):
    done, output = try_run(path, inputs, *flags)
    assert (done.returncode, done.stderr) == (0, "")
    return {name: tensor.clone() for name, tensor in load_file(output).items()}


def refusal(path, inputs, *flags):
    done, output = try_run(path, inputs, *flags)
    assert (done.returncode, done.stdout, output.exists()) == (1, "", False)
    assert "Sanitizer" not in done.stderr
    return done.stderr


def save_with_tokenizer(model, folder):
    """Token i is the word `wi`."""
    vocabulary = {f"w{i}": i for i in range(509)} | {
        "abcdef": 509
    }  # for Transformers' stop strings
    words = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)
    tokenizer.chat_template = "{% for m in messages %}w9 {{ m.content }} {% endfor %}w8"
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return str(folder)


def small(name, dtype=torch.float32, **changes):
    return build(name, dtype, **{"n_layer" if name == "gpt2" else "num_hidden_layers": 1} | changes)


def exported(model, folder, *flags):
    path = folder / "model.pt2"
    assert export([save_with_tokenizer(model, folder / "source"), "-o", str(path), *flags]) == 0
    return path
