"""Small functions under Inductor, with a PassManager as its post pass and without. Prints a table.

It fails if the manager makes one of them over 5% slower.
"""

import argparse
import runpy
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import tensorweld
import torch
from timing import figure, median_ratio, processor

TESTS = Path(__file__).resolve().parents[1] / "tests/python"
CALLS, SLOWEST = 200, 1.05


def microseconds(function: Callable[..., Any], inputs: Sequence[Any]) -> float:
    start = time.perf_counter()
    for _ in range(CALLS):
        function(*inputs)
    return (time.perf_counter() - start) / CALLS * 1e6


@torch.no_grad()
def in_turns(probe: Any, rounds: int) -> list[list[float]]:
    """Without and with, after one round that compiles. They take turns at going first."""
    torch.compiler.reset()
    options: list[Any] = [None, {"post_grad_custom_post_pass": tensorweld.PassManager()}]
    compiled = [torch.compile(probe.function, fullgraph=True, options=each) for each in options]
    inputs = probe.inputs()
    times: list[list[float]] = [[], []]
    for turn in range(1 + rounds):
        for side in (turn % 2, 1 - turn % 2):
            times[side].append(microseconds(compiled[side], inputs))
    return [each[1:] for each in times]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these functions")
    parser.add_argument("--probes", default=TESTS / "test_probes.py", help="a file with PROBES")
    parser.add_argument("--rounds", type=int, default=40)
    arguments = parser.parse_args()
    sys.path.append(str(TESTS))
    probes = runpy.run_path(str(arguments.probes))["PROBES"]
    print(f"{processor()}\n\n| Function | Without, µs | With, µs | Ratio |\n|---|--:|--:|--:|")
    slower = []
    for name in arguments.names or probes:
        plain, welded = in_turns(probes[name], arguments.rounds)
        ratio = median_ratio(welded, plain)
        medians = " | ".join(figure(statistics.median(each)) for each in (plain, welded))
        print(f"| `{name}` | {medians} | {ratio:.2f} |", flush=True)
        slower += [name] if ratio > SLOWEST else []
    if slower:
        sys.exit(f"slower with the manager: {', '.join(slower)}")


if __name__ == "__main__":
    main()
