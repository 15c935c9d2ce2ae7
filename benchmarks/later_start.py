"""The first call of `from_pretrained`'s model: at a first start, and with its trace on disk."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

from huggingface_hub.constants import HF_HOME
from timing import processor

FIRST_CALL = """
import sys, time, torch, tensorweld
model = tensorweld.from_pretrained(sys.argv[1])
start = time.perf_counter()
model.generate(torch.arange(1, 33)[None], max_new_tokens=1, do_sample=False)
print(time.perf_counter() - start)
"""


def first_call(model: str, cache: str) -> float:
    environment = os.environ | {"XDG_CACHE_HOME": cache, "HF_HOME": HF_HOME}
    command = [sys.executable, "-c", FIRST_CALL, model]
    return float(subprocess.run(command, env=environment, check=True, capture_output=True).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    rounds = []
    for _ in range(arguments.rounds):
        with tempfile.TemporaryDirectory() as cache:
            rounds.append([first_call(arguments.model, cache) for _ in range(2)])
    first, later = map(statistics.median, zip(*rounds, strict=True))
    print(f"{processor()}, {arguments.model}")
    print("| First start | Later start | Ratio |\n|--:|--:|--:|")
    print(f"| {first:.2f} s | {later:.2f} s | {later / first:.2f} |")


if __name__ == "__main__":
    main()
