"""From a cold process, the time to the first token and the peak memory: of an exported model, and
of its checkpoint at a later start."""

import argparse
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

import tensorweld

MB = 1e6
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
ROOT = Path(__file__).resolve().parents[1]
SCRIPT = str(Path(sys.executable).with_name("tensorweld"))

# A child's peak memory starts from its parent's, so this process loads no model itself.
_FACTS = """
import sys, tensorweld
model = tensorweld.load(sys.argv[1])
tokens = model.tokenizer.encode([{"role": "user", "content": sys.argv[2]}])
model.generate(tokens, max_new_tokens=int(sys.argv[3]))
print(model.packed_bytes, *tokens)
"""


def measure(words: list[str]) -> tuple[float, int]:
    """The seconds until the first byte of output, and the most bytes that were ever resident."""
    start = time.perf_counter()
    child = subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    assert child.stdout is not None
    child.stdout.read(1)
    seconds = time.perf_counter() - start
    child.stdout.read()
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RuntimeError(f"{words[0]} failed")
    return seconds, usage.ru_maxrss * 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="exported models; by default SmolLM2-135M")
    parser.add_argument("--example", default=str(ROOT / "build/release/decode"), help="from make")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    # Each file, with the words that give the same model from its checkpoint.
    files: dict[str, list[str]] = {file: [] for file in arguments.files}
    for scheme in [] if files else ["none", "w8a8"]:
        file = str(ROOT / "build" / f"smollm2-{scheme.replace('none', 'bf16')}.pt2")
        files[file] = [MODEL, "--quantize", scheme]
        if not os.path.exists(file):
            subprocess.run([SCRIPT, "export", *files[file], "-o", file], check=True)

    print(f"{tensorweld.kernel_sets()[0]} kernels, {len(os.sched_getaffinity(0))} processors")
    print("| Model | Packed weights | Program | First token | Peak memory |\n|---|--:|---|--:|--:|")
    for file, checkpoint in files.items():
        count = str(arguments.tokens)
        facts = subprocess.check_output([sys.executable, "-c", _FACTS, file, QUESTION, count])
        packed, *prompt = facts.decode().split()
        generate = [SCRIPT, "generate", "--max-new-tokens", count]
        commands = {
            "The C example": [arguments.example, file, count, *prompt],
            "`generate FILE`": [*generate, file, QUESTION],
        }
        if checkpoint:
            commands["`generate NAME`"] = [*generate, *checkpoint, QUESTION]
            measure(commands["`generate NAME`"])  # the first start, which traces
        rounds = [list(map(measure, commands.values())) for _ in range(arguments.rounds)]
        for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
            seconds, peak = [each[0] for each in results], max(each[1] for each in results)
            print(
                f"| {Path(file).stem} | {int(packed) / MB:.0f} MB | {name} | "
                f"{statistics.median(seconds):.2f} s | {peak / MB:.0f} MB |"
            )


if __name__ == "__main__":
    main()
