"""Estimates for this machine against `bench` and `serve`, and how long estimating takes."""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from exported import COMMAND, command
from fitting import DATA
from servers import fresh_prompt, running, stream
from tensorweld import Estimator

SERVED, PROMPT, ANSWER = "HuggingFaceTB/SmolLM2-135M-Instruct", 64, 96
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


def _served(port: int, clients: int) -> tuple[float, float]:
    """The mean ms to the first token and for each further one, over three rounds of requests. The
    first round counts for a tenth, as it does in the estimate."""

    def client(_: int) -> list[tuple[float, float]]:
        return [stream(port, fresh_prompt(PROMPT), ANSWER) for _ in range(3)]

    with ThreadPoolExecutor(clients) as pool:
        times = [each for own in pool.map(client, range(clients)) for each in own]
    weights = [1, 4.5, 4.5] * clients
    ttft = statistics.fmean([first for first, _ in times], weights)
    tpot = statistics.fmean([(last - first) / (ANSWER - 1) for first, last in times], weights)
    return 1e3 * ttft, 1e3 * tpot


def against_server(model: str, rounds: int, host: Path) -> None:
    file = host.with_name("model.pt2")
    command("export", model, "--quantize", "int8", "-o", file)
    estimator, errors = Estimator(model), defaultdict(list)
    with running(COMMAND, "serve", file) as port:
        _served(port, 1)
        for _, clients in itertools.product(range(rounds), (1, 4, 16)):
            command("calibrate", "--output", host)
            found = estimator.serve(
                host, "tensorweld", quantize="int8", concurrency=clients, prompt_tokens=PROMPT,
                output_tokens=ANSWER,
            )  # fmt: skip
            pairs = zip((found.ttft_ms, found.tpot_ms), _served(port, clients), strict=True)
            errors[clients].append([(ours or 0) / measured - 1 for ours, measured in pairs])
    print("| Clients | Median error in ttft | In each round | In tpot | In each round |")
    print("|--:|--:|---|--:|---|")
    for clients, own in errors.items():
        cells = (
            f"{statistics.median(found):+.0%} | {' '.join(f'{each:+.0%}' for each in found)} |"
            for found in zip(*own, strict=True)
        )
        print(f"| {clients} |", *cells)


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
    kept = Estimator(graph)
    works: dict[str, Callable[[Estimator], Any]] = {
        "Loading": lambda _: Estimator(graph),
        "Then one estimate in bf16, with each fusion's gain": lambda e: e.estimate("h100-80gb"),
        "The same at `tp=8` in `w8a8`": lambda e: e.estimate("h100-80gb", **case),
        "Or a sweep of 100 cases": lambda e: e.sweep("h100-80gb", **SWEEP),
        "A further deployment, of 64 clients": lambda _: kept.serve(
            "h200", tp=2, prompt_tokens=1024, output_tokens=1024, concurrency=64
        ),
        "The command, for a plan of 16 devices of three kinds": lambda _: command(
            "plan", graph, "--device=h100-80gb,h200,b200", "--devices=16"
        ),
        "The command, for the sweep": lambda _: command(
            "estimate", graph, "--device=h100-80gb", *flags
        ),
    }
    print("| What | Seconds |\n|---|--:|")
    for name, work in works.items():
        print(f"| {name} | {seconds_of(work, graph):.3f} |", flush=True)


def from_configs(folder: Path) -> None:
    """The first command for each model finds no graph in the cache."""
    load = ("--prompt-tokens=1024", "--output-tokens=1024")
    case = ("--device=b200", "--tp=8", "--quantize=fp8", "--concurrency=64", *load)
    goal = ("--device=h100-80gb,h200,b200", "--tpot-ms=50", "--json", *load)
    os.environ["XDG_CACHE_HOME"] = str(folder)
    print("| Model | First estimate, s | A further one, ms | A plan's cases | The plan, s |")
    print("|---|--:|--:|--:|--:|")
    for name, devices in {"llama3.1-70b": 32, "deepseek-v3": 16}.items():
        config = DATA / "configs" / name
        times = [time.perf_counter()]
        command("estimate", config, *case)
        times.append(time.perf_counter())
        tried = json.loads(command("plan", config, f"--devices={devices}", *goal))["tried"]
        times.append(time.perf_counter())
        kept = Estimator(config)
        for clients in (1, 64):  # the first makes the sketch
            times.append(time.perf_counter())
            kept.serve(
                "h200",
                tp=8,
                quantize="fp8",
                prompt_tokens=1024,
                output_tokens=1024,
                concurrency=clients,
            )
        further = 1e3 * (time.perf_counter() - times[-1])
        first, plan = times[1] - times[0], times[2] - times[1]
        print(f"| {name} | {first:.1f} | {further:.1f} | {tried} | {plan:.1f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("host", "serving", "speed", "configs"))
    parser.add_argument("graphs", nargs="*", type=Path, help="in place of the usual shapes")
    parser.add_argument("--tokens", default="128,1", help="for host")
    parser.add_argument("--rounds", type=int, default=5, help="for host and serving")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if arguments.what == "serving":
            against_server(SERVED, arguments.rounds, folder / "host.device")
            return
        if arguments.what == "configs":
            from_configs(folder)
            return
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
