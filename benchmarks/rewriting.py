"""How long rewriting takes, on the graph of a model of Qwen3-32B's shape.

It times the whole pipeline in C, at 1 and 10 times the nodes. Then it times two rewrites, the norm
and add + norm, in Inductor's pattern matcher and in a PassManager with its FX round trip.
"""

import argparse
import gc
import statistics
import time
from collections import Counter
from collections.abc import Callable
from typing import Any

import tensorweld
import torch
from timing import median_ratio, processor
from torch._inductor import pattern_matcher
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph
from torch.fx.experimental.proxy_tensor import make_fx
from transformers import AutoConfig, AutoModelForCausalLM

EPS = 1e-6
ops = torch.ops.tensorweld
Rewriter = Callable[[Graph], object]


def trace(layers: int) -> Graph:
    """Decomposed as Inductor would have it, and without data."""
    config = AutoConfig.for_model(
        "qwen3", hidden_size=5120, intermediate_size=25600, num_hidden_layers=layers,
        num_attention_heads=64, num_key_value_heads=8, head_dim=128, rms_norm_eps=EPS,
    )  # fmt: skip
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    state = dict([*model.named_parameters(), *model.named_buffers()])

    def forward(ids: torch.Tensor, *weights: torch.Tensor) -> Any:
        keywords = dict(use_cache=False, attention_mask={"full_attention": None})
        given = dict(zip(state, weights, strict=True))
        return torch.func.functional_call(model, given, ids, keywords).logits

    with torch._subclasses.FakeTensorMode(), torch.no_grad():
        weights = [torch.empty(each.shape, dtype=each.dtype) for each in state.values()]
        ids = torch.empty(1, 128, dtype=torch.int64)
    with torch.no_grad():
        graph: Graph = make_fx(forward, select_decomp_table(), "fake")(ids, *weights).graph
    graph.eliminate_dead_code()
    return graph


def repeated(graph: Graph, times: int) -> Graph:
    copy = Graph()
    copy.output([copy.graph_copy(graph, {}) for _ in range(times)])
    return copy


def norm(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = x.to(torch.float32)
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + EPS)).to(x.dtype)


def fused_norm(x: torch.Tensor, weight: torch.Tensor) -> Any:
    return ops.rms_norm(x, weight, EPS)


def sum_and_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
    total = x + residual
    return ops.rms_norm(total, weight, EPS), total


def fused_sum_and_norm(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
    return ops.add_rms_norm2(x, residual, weight, EPS)


def rewrites() -> list[tuple[Any, Any, list[torch.Tensor]]]:
    x, residual, weight = (torch.empty(n, dtype=torch.bfloat16) for n in [(2, 4), (2, 4), (4,)])
    return [
        (norm, fused_norm, [x, weight]),
        (sum_and_norm, fused_sum_and_norm, [x, residual, weight]),
    ]


def inductor() -> Rewriter:
    passes = [pattern_matcher.PatternMatcherPass() for _ in rewrites()]
    for rewrite, each in zip(rewrites(), passes, strict=True):
        pattern_matcher.register_replacement(*rewrite, pattern_matcher.fwd_only, each)

    def run(graph: Graph) -> None:
        mode = next(iter(graph.nodes)).meta["val"].fake_mode
        with torch._inductor.virtualized.V.set_fake_mode(mode):
            for each in passes:
                each.apply(graph)

    return run


OTHERS = ["rope", "swiglu", "merge_projections", "qkv_rmsnorm_rope", "muls_add"]


def traced_rules() -> Rewriter:
    manager = tensorweld.PassManager(disable=[*OTHERS, "rms_norm", "add_norm"])
    for level, rewrite in enumerate(rewrites()):
        manager.register_replacement(*rewrite, level=level)
    return manager


def milliseconds(rewriter: Rewriter, graph: Graph) -> tuple[float, Counter[str]]:
    copy = torch.fx.GraphModule({}, repeated(graph, 1)).graph
    gc.collect()
    start = time.perf_counter()
    rewriter(copy)
    elapsed = 1e3 * (time.perf_counter() - start)
    names = (str(node.target).split(".") for node in copy.nodes)
    return elapsed, Counter(name[1] for name in names if name[0] == "tensorweld")


def time_pipeline(graph: Graph, rounds: int) -> None:
    manager = tensorweld.PassManager()
    times: dict[int, list[float]] = {1: [], 10: []}
    for _ in range(rounds):
        for factor, taken in times.items():
            taken.append(manager(repeated(graph, factor)).rewrite_ms)
    for factor, taken in times.items():
        print(
            f"all passes in C, {factor * len(graph.nodes)} nodes: {statistics.median(taken):.1f} ms"
        )
    print(f"ten times the nodes take {median_ratio(times[10], times[1]):.1f} times as long")


def time_against_inductor(graph: Graph, rounds: int) -> None:
    rewriters: dict[str, Rewriter] = {
        "Inductor's matcher": inductor(),
        "PassManager, built-in rules": tensorweld.PassManager(disable=OTHERS),
        "PassManager, register_replacement": traced_rules(),
    }
    times: dict[str, list[float]] = {name: [] for name in rewriters}
    formed = {}
    for _ in range(1 + rounds):
        for name, rewriter in rewriters.items():
            elapsed, formed[name] = milliseconds(rewriter, graph)
            times[name].append(elapsed)
    theirs = times["Inductor's matcher"]
    for name, (first, *taken) in times.items():
        print(
            f"{name}: {statistics.median(taken):.0f} ms, {median_ratio(theirs[1:], taken):.1f}x; "
            f"first call {first:.0f} ms, {theirs[0] / first:.1f}x; {dict(formed[name])}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    graph = trace(arguments.layers)
    print(f"{processor()}; {arguments.layers} layers, {len(graph.nodes)} nodes")
    time_pipeline(graph, arguments.rounds)
    time_against_inductor(graph, arguments.rounds)


if __name__ == "__main__":
    main()
