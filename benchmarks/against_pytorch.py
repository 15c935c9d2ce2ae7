"""tensorweld beside eager PyTorch and Inductor, in bf16. Prints a Markdown table.

Inductor gets its best case: frozen weights, static shapes and a static cache of just the size
needed. It needs a C++ compiler, and takes minutes to compile.
"""

import argparse
import statistics
from typing import Any

import tensorweld
import torch
import torch._inductor.config
from shapes import SHAPES, build
from timing import Contender, decode_speed, in_turns, median_ratio, prefill_speed, processor
from transformers import DynamicCache, StaticCache


def contenders(model: Any) -> dict[str, Contender]:
    config = model.config
    caches: dict[int, StaticCache] = {}

    def static_cache(tokens: int) -> StaticCache:
        """The same one each time, since a frozen graph is compiled for its addresses."""
        if tokens not in caches:
            cache = caches[tokens] = StaticCache(config, max_cache_len=tokens)
            heads, size = config.num_key_value_heads, config.head_dim
            cache.early_initialization(1, heads, size, model.dtype, model.device)
        caches[tokens].reset()
        return caches[tokens]

    inductor = torch.compile(model.forward, dynamic=False, fullgraph=True)
    return {
        "eager": Contender(model, lambda _: DynamicCache()),
        "Inductor": Contender(inductor, static_cache, prompt_step=model),
        "tensorweld": Contender(tensorweld.compile(model), lambda _: DynamicCache()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    torch._inductor.config.freezing = True

    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels, PyTorch {torch.__version__}\n")
    print("| Shape | Work | Eager | Inductor | tensorweld | Over Inductor | Over the better |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for shape in arguments.shape or SHAPES:
        torch.compiler.reset()
        engines = contenders(build(shape))
        for work, measure in (("prefill", prefill_speed), ("decode", decode_speed)):
            speeds = in_turns(engines, measure, arguments.rounds)
            ours = speeds["tensorweld"]
            better = list(map(max, speeds["eager"], speeds["Inductor"]))
            cells = [f"{statistics.median(values):.1f}" for values in speeds.values()]
            cells += [f"{median_ratio(ours, peer):.2f}" for peer in (speeds["Inductor"], better)]
            print(f"| {shape} | {work} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
