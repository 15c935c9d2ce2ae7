"""The quantisation schemes: their accuracy on real weights, and their speed and memory."""

import argparse
import copy
import statistics
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import tensorweld
import torch
from footprint import MB, resident_bytes
from shapes import build
from tensorweld._compare.accuracy import WINDOW, accuracies
from timing import Contender, decode_speed, in_turns, median_ratio, prefill_speed, processor, title
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALIBRATION_WINDOWS = 2

SETTINGS: list[dict[str, Any]] = [
    {},
    {"quantize": "w8a16"},
    {"quantize": "w8a8"},
    {"quantize": "w8a8", "activation_scales": 64},
    {"quantize": "w8a8", "asymmetric": True},
    {"quantize": "w8a8", "activation_scales": "tensor"},
    {"quantize": "w8a8_static"},
    {"quantize": "fp8"},
    {"quantize": "w4a16"},
    {"quantize": "w4a8"},
    {"quantize": "w4a8", "activation_scales": 32, "group_size": 32},
    {"quantize": "mxfp4a16"},
    {"quantize": "mxfp4"},
]


def speeds_of(models: dict[str, Any], rounds: int) -> list[dict[str, list[float]]]:
    engines = {name: Contender(model, lambda _: DynamicCache()) for name, model in models.items()}
    return [in_turns(engines, measure, rounds) for measure in (prefill_speed, decode_speed)]


def real_weights(text: str, window_count: int, rounds: int) -> None:
    ids = AutoTokenizer.from_pretrained(REAL_MODEL)(text, return_tensors="pt", verbose=False)[
        "input_ids"
    ][0]
    windows = ids[: len(ids) // WINDOW * WINDOW].view(-1, WINDOW)
    wanted = CALIBRATION_WINDOWS + window_count
    windows = windows[:: max(len(windows) // wanted, 1)][:wanted]
    calibration, windows = windows[:CALIBRATION_WINDOWS], windows[CALIBRATION_WINDOWS:]

    model = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.bfloat16)
    wide = copy.deepcopy(model).float()
    linears = [module for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights = sum(linear.weight.numel() for linear in linears)

    models, rows = {}, {}
    for options in SETTINGS:
        static = options.get("quantize") == "w8a8_static"
        inputs = {"calibration": calibration.split(1)} if static else {}
        models[title(options)] = tensorweld.compile(model, **options, **inputs)
    measured = accuracies(list(models.values()), wide, windows, first=0)
    for (name, fast), (divergence, agreement, ours, perplexity) in zip(
        models.items(), measured, strict=True
    ):
        rows[name] = (
            f"{8 * tensorweld.stats(fast).packed_bytes / weights:.2f} | {divergence:.4f} | "
            f"{agreement:.1%} | {ours / perplexity - 1:+.1%}"
        )
    print(f"\n{REAL_MODEL}, {windows.numel()} tokens, perplexity {perplexity:.2f} in fp32\n")
    print("| Setting | Bits per weight | KL | Top-1 | Perplexity | Prefill | Decode |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    speeds = speeds_of(models, rounds) if rounds else []
    for name, row in rows.items():
        medians = [f"{statistics.median(each[name]):.0f}" for each in speeds]
        print(f"| {name} | {' | '.join([row, *medians])} |", flush=True)


def against_bf16(shape: str, rounds: int) -> None:
    before = resident_bytes()
    model = build(shape)
    chosen = [SETTINGS[index] for index in (0, 2, 3, 9, 10)]
    models = {title(options): tensorweld.compile(model, **options) for options in chosen}
    speeds = speeds_of(models, rounds)
    print(f"\n{shape}\n")
    print("| Setting | Prefill | Over bf16 | Decode | Over bf16 |\n|---|--:|--:|--:|--:|")
    for name in models:
        cells = [
            f"{statistics.median(each[name]):.1f} | {median_ratio(each[name], each['bf16']):.2f}"
            for each in speeds
        ]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    fast = models.pop("`w4a8`")
    models.clear()
    held = resident_bytes() - before
    freed = tensorweld.release_weights(fast)
    print(
        f"\nw4a8: releasing {freed / MB:.0f} MB of floats takes the process's growth from "
        f"{held / MB:.0f} MB to {(resident_bytes() - before) / MB:.0f} MB"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["accuracy", "speed"])
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--windows", type=int, default=6, help=f"of {WINDOW} tokens")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    text = arguments.text.read_text() if arguments.text else "\n".join(topics.values())

    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    with torch.no_grad():
        if arguments.only != "accuracy":
            against_bf16("qwen3-0.6b", arguments.rounds)
        if arguments.only != "speed":
            real_weights(text, arguments.windows, arguments.rounds)


if __name__ == "__main__":
    main()
