"""Runs the first commands and the first Python of README.md, as they are written there."""

import re
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorweld

README = (Path(__file__).parents[2] / "README.md").read_text()

# What the README's Python takes for granted.
GIVEN = """
import torch, transformers
name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model = transformers.AutoModelForCausalLM.from_pretrained(name)
input_ids = torch.tensor([[1, 2, 3]])
fn = lambda x: torch.nn.functional.silu(x) * x
fx_graph = torch.fx.experimental.proxy_tensor.make_fx(fn)(torch.ones(2, 8))
"""


def first_block(language):
    return re.search(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)[1]


def output_of(words, folder):
    done = subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    print(text := done.stdout.decode(), flush=True)
    assert done.returncode == 0, words
    return text


def main(folder):
    for module in Path(tensorweld.__file__).parent.glob("*.so"):
        linked = subprocess.check_output(["ldd", module], text=True)
        assert not re.search(r"lib(jansson|zip|z|deflate|hwloc|mpi)\.", linked), linked

    lines = [shlex.split(line, comments=True) for line in first_block("sh").splitlines()]
    # CI runs those of make by themselves, and that of pip is how this package came here.
    commands = [words for words in lines if words and words[0] not in ("make", "pip")]
    assert {"generate", "export", "estimate"} <= {words[1] for words in commands}
    for words in commands:
        print("$", shlex.join(words), flush=True)
        text = output_of(words, folder)
        assert words[1] != "generate" or "light" in text
        assert words[1] != "estimate" or " ms" in text
    assert "add_rms_norm" in output_of(
        [sys.executable, "-c", GIVEN + first_block("python")], folder
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(temporary)
