"""The accuracy of the settings that against_llama.py times, ours and the peer's, on real weights.

Each engine is held against its own results in fp32, on the same text. As `llama-perplexity` does,
only the second half of each window counts.
"""

import argparse
import copy
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tensorweld
import torch
from against_llama import MATCHES, settings_of
from gguf_files import write_gguf
from quantised import REAL_MODEL
from tensorweld._compare.accuracy import WINDOW, accuracies
from timing import title
from transformers import AutoModelForCausalLM, AutoTokenizer

_FIGURES = (r"Mean +KLD: *(\S+)", r"Same top p: *(\S+)", r"Mean PPL\(Q\) *: *(\S+)")


def print_row(engine: str, setting: str, figures: list[float], exact_perplexity: float) -> None:
    divergence, agreement, perplexity = figures
    cells = f"{divergence:.4f} | {agreement:.1%} | {perplexity / exact_perplexity - 1:+.1%}"
    print(f"| {engine} | {setting} | {cells} |", flush=True)


def run(program: Path, *words: object, folder: Path) -> str:
    """All that it prints. It runs in `folder`, since llama.cpp's programs leave logs behind."""
    line = [str(program), *map(str, words)]
    done = subprocess.run(line, cwd=folder, capture_output=True, text=True, errors="replace")
    if done.returncode != 0:
        raise RuntimeError(f"{program} failed:\n{done.stderr[-2000:]}")
    return done.stdout + done.stderr


class Perplexity:
    """`llama-perplexity` on one text. `floats` is the GGUF file that others are held against."""

    def __init__(self, program: Path, floats: Path, text: str, folder: Path) -> None:
        self._program, self._folder = program.resolve(), folder
        (folder / "text").write_text(text)
        if not (log := folder / "exact.log").exists():
            log.write_text(self._run(floats))
        self.exact = _find(r"Final estimate: PPL[^=]*=(?:\d+ =)? *(\S+)", log.read_text())

    def _run(self, file: Path, *flags: str) -> str:
        words = [
            "-m",
            file,
            "-t",
            torch.get_num_threads(),
            "-c",
            WINDOW,
            "-b",
            WINDOW,
            "-f",
            "text",
        ]
        return run(
            self._program, *words, "--kl-divergence-base", "exact", *flags, folder=self._folder
        )

    def accuracy(self, file: Path) -> list[float]:
        log = self._run(file, "--kl-divergence")
        divergence, percent, perplexity = (_find(pattern, log) for pattern in _FIGURES)
        return [divergence, percent / 100, perplexity]


def _find(pattern: str, log: str) -> float:
    if not (found := re.search(pattern, log)):
        raise RuntimeError(f"llama-perplexity printed nothing like {pattern}:\n{log[-2000:]}")
    return float(found[1])


def compare(program: Path, window_count: int, folder: Path) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(REAL_MODEL)
    ids = tokenizer("\n".join(topics.values()), return_tensors="pt", verbose=False)["input_ids"][0]
    ids = ids[: window_count * WINDOW + WINDOW // 2]  # the end may be split in another way
    windows = ids[: window_count * WINDOW].view(-1, WINDOW)
    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    wide = copy.deepcopy(model).float()
    perplexity = accuracies([wide], wide, windows)[0].perplexity
    write = functools.partial(write_gguf, model, path=folder / "model.gguf", tokenizer=tokenizer)
    peer = Perplexity(program, write("F32"), tokenizer.decode(ids), folder)

    print(f"fp32 perplexity: PyTorch {perplexity:.3f}, the peer {peer.exact:.3f}\n")
    print("| Engine | Setting | KL | Top-1 | Perplexity |\n|---|---|--:|--:|--:|")
    for match in MATCHES:
        for options in settings_of(match):
            figures = list(accuracies([tensorweld.compile(model, **options)], wide, windows)[0][:3])
            print_row("tensorweld", title(options), figures, perplexity)
        print_row("peer", match.file_type, peer.accuracy(write(match.file_type)), peer.exact)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_perplexity", type=Path, help="the path of the program")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens")
    arguments = parser.parse_args()
    with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
        compare(arguments.llama_perplexity, arguments.windows, Path(folder))


if __name__ == "__main__":
    main()
