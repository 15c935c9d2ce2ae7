"""What each fusion gives, and what the kernels give without any. Prints a Markdown table.

The model is a quarter of Qwen3-0.6B, in layers and in vocabulary, so that many rounds fit.
"""

import argparse
import copy
import functools
import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import tensorweld
import torch
from exported import export, file_for, speeds
from shapes import build
from timing import Contender, decode_speed, median_ratio, prefill_speed, processor
from transformers import DynamicCache

PREFILL_TOKENS = 128
SCHEMES = ("none", "w8a8")
PASSES = (
    "rms_norm", "rope", "swiglu", "merge_projections", "norm_quant", "add_norm",
    "qkv_rmsnorm_rope", "elementwise",
)  # fmt: skip

# By the name of each row, the settings that it holds against each other.
FUSED, UNFUSED, PLAIN, EAGER, COMPILED = "fused", "unfused", "plain", "eager", "compiled"
ROWS = {f"`{name}`": (FUSED, name) for name in PASSES} | {
    "All fusions": (FUSED, UNFUSED),
    "Compact weights": (FUSED, PLAIN),
    "The kernels and the runtime, unfused, over eager PyTorch in fp32": (COMPILED, EAGER),
}
SETTINGS: dict[str, dict[str, Any]] = {
    FUSED: {},
    UNFUSED: {"fuse": False},
    PLAIN: {"compact_weights": False},
    **{name: {"disable": name} for name in PASSES},
}

Measure = Callable[[], tuple[float, float]]


def ours(model: tensorweld.ExportedModel) -> tuple[float, float]:
    return speeds(model, PREFILL_TOKENS, 1)[0], speeds(model, 1, 16)[1]


@torch.no_grad()
def from_python(engine: Contender) -> tuple[float, float]:
    return prefill_speed(engine, PREFILL_TOKENS), decode_speed(engine)


def columns(measures: dict[str, Measure], rounds: int) -> dict[str, list[str]]:
    """For each row, its gains in prefill and in decode."""
    found = defaultdict(list)
    for turn in range(1 + rounds):
        # Every row shares one side, so a fixed place in the order would bias them all alike.
        for name in random.Random(turn).sample(list(measures), len(measures)):
            time.sleep(0.05)  # until the last engine's idle threads stop spinning
            found[name].append(measures[name]())
    cells = defaultdict(list)
    for row, sides in ROWS.items():
        for work in range(2):
            first, second = ([each[work] for each in found[side][1:]] for side in sides)
            cells[row].append(f"{median_ratio(first, second):.2f}")
    return cells


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    model, path = (
        build("qwen3-0.6b", num_hidden_layers=7, vocab_size=37984),
        file_for("quarter.pt2"),
    )
    if not path.exists():
        export(model, path)
    eager = copy.deepcopy(model).float()

    parts = []
    for scheme in SCHEMES:
        measures: dict[str, Measure] = {
            name: functools.partial(ours, tensorweld.load(path, quantize=scheme, **options))
            for name, options in SETTINGS.items()
        }
        compiled = tensorweld.compile(copy.deepcopy(model), quantize=scheme, fuse=False)
        for name, each in ((EAGER, eager), (COMPILED, compiled)):
            engine = Contender(each, lambda _: DynamicCache())
            measures[name] = functools.partial(from_python, engine)
        parts.append(columns(measures, rounds))
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels\n")
    print("| Gain from | bf16 prefill | decode | `w8a8` prefill | decode |\n|---|--:|--:|--:|--:|")
    for row in ROWS:
        print(f"| {row} | {' | '.join(cell for part in parts for cell in part[row])} |")


if __name__ == "__main__":
    main()
