"""Estimates for this machine against `tensorweld bench`, and how long estimating takes."""

import argparse
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from exported import command
from tensorweld import Estimator

QWEN3_32B = dict(
    model_type="qwen3", hidden_size=5120, intermediate_size=25600, num_hidden_layers=64,
    num_attention_heads=64, num_key_value_heads=8, head_dim=128, vocab_size=151936,
)  # fmt: skip
SWEEP: dict[str, list[Any]] = dict(
    tp=[1, 2, 4, 8], quantize=["none", "w8a16", "w8a8", "fp8", "w4a16"],
    tokens=[1, 16, 128, 600, 2048],
)  # fmt: skip


def default_shapes(folder: Path) -> list[Path]:
    import torch
    from shapes import SHAPES, build

    for shape in SHAPES:
        with torch.device("meta"):
            build(shape).config.save_pretrained(folder / shape)
    return [folder / shape for shape in SHAPES]


def one_round(graph: Path, tokens: str, host: Path) -> Iterator[tuple[str, float, float]]:
    """The machine's speed drifts, so each pair of benches follows a calibration of its own."""
    command("calibrate", "--output", host)
    estimator = Estimator(graph)
    for scheme in ("none", "w8a8"):
        timed = command("bench", graph, "--json", "--quantize", scheme, "--tokens", tokens)
        for row in json.loads(timed)["runs"]:
            case = {key: row[key] for key in ("tokens", "context")}
            name = f"{scheme.replace('none', 'bf16')} | {row['phase']} of {row['tokens']}"
            yield name, row["fused_ms"], estimator.estimate(host, quantize=scheme, **case).step_ms


def against_bench(graphs: list[Path], tokens: str, rounds: int, host: Path) -> None:
    print("| Shape | Weights | Work | Median error | In each round |\n|---|---|---|--:|---|")
    for graph in graphs:
        errors = defaultdict(list)
        for _ in range(rounds):
            for name, measured, estimated in one_round(graph, tokens, host):
                errors[name].append(estimated / measured - 1)
        for name, found in errors.items():
            each = " ".join(f"{error:+.0%}" for error in found)
            print(f"| {graph.stem} | {name} | {statistics.median(found):+.0%} | {each} |")


def seconds_of(work: Callable[[Estimator], Any], graph: Path) -> float:
    """Each time on an estimator that has just loaded the graph."""
    times = []
    for _ in range(5):
        estimator, start = Estimator(graph), time.perf_counter()
        work(estimator)
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def speed(graph: Path) -> None:
    case: dict[str, Any] = dict(tp=8, quantize="w8a8", tokens=2048)
    flags = [
        word for key, values in SWEEP.items() for word in (f"--{key}", ",".join(map(str, values)))
    ]
    works: dict[str, Callable[[Estimator], Any]] = {
        "Loading": lambda _: Estimator(graph),
        "Then one estimate in bf16, with each fusion's gain": lambda e: e.estimate("h100-80gb"),
        "The same at `tp=8` in `w8a8`": lambda e: e.estimate("h100-80gb", **case),
        "Or a sweep of 100 cases": lambda e: e.sweep("h100-80gb", **SWEEP),
        "The command, for that sweep": lambda _: command(
            "estimate", graph, "--device=h100-80gb", *flags
        ),
    }
    print("| What | Seconds |\n|---|--:|")
    for name, work in works.items():
        print(f"| {name} | {seconds_of(work, graph):.3f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("host", "speed"))
    parser.add_argument("graphs", nargs="*", type=Path, help="in place of the usual shapes")
    parser.add_argument("--tokens", default="128,1", help="for host")
    parser.add_argument("--rounds", type=int, default=5, help="for host")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.what == "host":
            graphs = arguments.graphs or default_shapes(folder)
            against_bench(graphs, arguments.tokens, arguments.rounds, folder / "host.device")
            return
        if not arguments.graphs:
            (folder / "config.json").write_text(json.dumps(QWEN3_32B))
            command("export", folder, "--no-weights", "-o", folder / "qwen3-32b.pt2")
        for graph in arguments.graphs or [folder / "qwen3-32b.pt2"]:
            speed(graph)


if __name__ == "__main__":
    main()
