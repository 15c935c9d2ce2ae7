"""The generated Triton kernels on a GPU, beside Inductor's for the same definitions.

Each is timed in a CUDA graph, in turns, and its speed is also given as a share of a large copy's.
It fails if one is slower than Inductor's, or is below the target share on a large input.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import tensorweld
import torch
from torch import Tensor

TOKENS, WIDTHS = (1, 16, 256, 4096, 32768), (1024, 4096, 8192)
SHAPES = [(tokens, width) for width in WIDTHS for tokens in TOKENS]
TARGET_SHARE, NOISE = 0.85, 1.03
LARGE = 2**28  # bytes, which is several times a GPU's last cache
CALLS, HEAD = 10, 128


def calls(tokens: int, width: int) -> dict[str, tuple[Any, ...]]:
    def tensor(*shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    x, y, weight, heads = tensor(tokens, width), tensor(tokens, width), tensor(width), width // HEAD
    tables, gains = (tensor(tokens, 1, HEAD), tensor(tokens, 1, HEAD)), (tensor(HEAD), tensor(HEAD))
    return {
        "rms_norm": (x, weight, 1e-6),
        "add_rms_norm2": (x, y, weight, 1e-6),
        "add_layer_norm2": (x, y, weight, tensor(width), 1e-5),
        "add_rms_norm_dynamic_quant2_symmetric": (x, y, weight, 1e-6, [-1]),
        "swiglu": (x, y),
        "swiglu_dynamic_quant_symmetric": (x, y, [-1]),
        "dynamic_quantize_mxfp4": (x,),
        "muls_add": (x, y, 0.22),
        "rope": (x.view(tokens, heads, HEAD), *tables),
        "qkv_rmsnorm_rope": (x, *gains, *tables, heads // 2, heads // 4, 1e-6),
    }


def in_turns(functions: Sequence[Callable[[], Any]], rounds: int) -> list[float]:
    """Microseconds for one call of each."""
    graphs = [torch.cuda.CUDAGraph() for _ in functions]
    for function, graph in zip(functions, graphs, strict=True):
        function()
        with torch.cuda.graph(graph):
            for _ in range(CALLS):
                function()
    times: list[list[float]] = [[] for _ in graphs]
    for _ in range(1 + rounds):
        for graph, own in zip(graphs, times, strict=True):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            own.append(1e3 * start.elapsed_time(end) / CALLS)
    return [statistics.median(own[1:]) for own in times]


def size_of(values: Any) -> int:
    tensors = [values] if isinstance(values, Tensor) else values
    return sum(each.nbytes for each in tensors if isinstance(each, Tensor))


class Timing(NamedTuple):
    ours: float
    inductors: float
    moved: int  # bytes


@torch.no_grad()
def time_operator(name: str, rounds: int, all_compiled: Any, gpu: Any) -> list[Timing]:
    """Compiling takes far longer than timing. So each operator has a process, and they compile side
    by side, and then have the GPU one after the other."""
    operator = getattr(torch.ops.tensorweld, name)
    torch._dynamo.config.recompile_limit = len(SHAPES)
    compiled = torch.compile(lambda *args: operator(*args), fullgraph=True, dynamic=False)
    try:
        for shape in SHAPES:
            arguments = calls(*shape)[name]
            operator(*arguments), compiled(*arguments)
    finally:
        all_compiled.wait()
    timings = []
    with gpu:
        for shape in SHAPES:
            arguments = calls(*shape)[name]
            sides = [functools.partial(each, *arguments) for each in (operator, compiled)]
            moved = size_of(arguments) + size_of(operator(*arguments))
            ours, inductors = in_turns(sides, rounds)
            timings.append(Timing(ours, inductors, moved))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--only", default="", help="a part of the operators' names")
    flags = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a GPU, and a build of PyTorch for it")
    os.environ["TENSORWELD_TRITON"] = "1"
    source = torch.randn(2 * LARGE, dtype=torch.bfloat16, device="cuda")
    # The driver's own copy can be a fifth slower than a kernel's.
    bytes_per_us = 2 * source.nbytes / min(in_turns([source.clone, source.neg], flags.rounds))
    print(f"{torch.cuda.get_device_name()}: a copy moves {bytes_per_us / 1e3:.0f} GB/s\n")
    names = [name for name in calls(1, WIDTHS[0]) if flags.only in name]
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as shared, ProcessPoolExecutor(len(names), spawn) as pool:
        settings = flags.rounds, shared.Barrier(len(names)), shared.Lock()
        jobs = {name: pool.submit(time_operator, name, *settings) for name in names}
    print("| Operator | Tokens | Width | Ours, us | Inductor, us | Share of a copy |")
    print("|---|--:|--:|--:|--:|--:|")
    misses = 0
    for name, job in jobs.items():
        for shape, (own, inductors, moved) in zip(SHAPES, job.result(), strict=True):
            share = moved / own / bytes_per_us
            is_miss = own > NOISE * inductors or (moved >= LARGE and share < TARGET_SHARE)
            misses += is_miss
            cells = [name, *shape, f"{own:.2f}", f"{inductors:.2f}", f"{share:.0%}"]
            print("|", " | ".join(map(str, cells)), "|", "miss" * is_miss)
    sys.exit(
        f"{misses} cases miss a target, with tensorweld {tensorweld.__version__}" if misses else 0
    )


if __name__ == "__main__":
    main()
