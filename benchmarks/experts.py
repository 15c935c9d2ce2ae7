"""A mixture of experts: how much of the memory's speed its decode reaches, on active weights."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from typing import Any

import tensorweld
import torch
from timing import Contender, decode_speed, in_turns, prefill_speed, processor
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache
from transformers.initialization import no_init_weights

# Qwen3-30B-A3B. With fewer layers the vocabulary shrinks too, so that the head keeps its share.
LAYERS, VOCABULARY = 48, 151936
SHAPE = {
    "hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128,
    "num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}  # fmt: skip


def build(layers: int) -> Any:
    """Drawing billions of numbers would take minutes, so the weights repeat a seeded block."""
    sizes = {"num_hidden_layers": layers, "vocab_size": VOCABULARY * layers // LAYERS}
    config = AutoConfig.for_model("qwen3_moe", **SHAPE, **sizes)
    with no_init_weights():
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    torch.manual_seed(0)
    block = (0.02 * torch.randn(4_000_037)).bfloat16()
    for weight in model.eval().requires_grad_(False).parameters():
        for part in weight.view(-1).split(len(block)) if weight.dim() > 1 else ():
            part.copy_(block.roll(int(torch.randint(len(block), ())))[: len(part)])
    return model


def active_share(model: Any) -> float:
    """Of the linears' weights, those that one token meets."""
    sizes = {name: w.numel() for name, w in model.named_parameters() if w.dim() > 1}
    total: int = sum(size for name, size in sizes.items() if "embed_tokens" not in name)
    experts: int = sum(size for name, size in sizes.items() if ".experts." in name)
    return 1 - experts / total * (1 - SHAPE["num_experts_per_tok"] / SHAPE["num_experts"])


def reading_speed() -> float:
    """In bytes per second, as the command's profile measures it."""
    with tempfile.NamedTemporaryFile("w", suffix=".tw") as graph:
        print("graph { input x: f32[1]  y = neg(x)  return y }", file=graph, flush=True)
        flags = ["--profile", "--json", "--runs", "1", "--threads", str(torch.get_num_threads())]
        command = [sys.executable, "-m", "tensorweld", "bench", graph.name, *flags]
        limits = json.loads(subprocess.check_output(command))["limits"]
    return 1e9 * float(limits["read_gb_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=3, help="of 1.25 GB each")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantize", nargs="*", default=["w8a8", "w4a8"], metavar="SCHEME")
    arguments = parser.parse_args()
    model = build(arguments.layers)
    models = {"bf16": tensorweld.compile(model)}
    models |= {name: tensorweld.compile(model, quantize=name) for name in arguments.quantize}
    engines = {name: Contender(fast, lambda _: DynamicCache()) for name, fast in models.items()}
    prefill = in_turns(engines, prefill_speed, arguments.rounds)

    def decode_or_read(engine: Contender) -> float:
        return decode_speed(engine) if engine is not memory else reading_speed()

    memory = Contender(model, lambda _: None)
    decode = in_turns(engines | {"memory": memory}, decode_or_read, arguments.rounds)
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    limit = max(decode["memory"])  # a disturbed probe would flatter the share
    print(f"The memory is read at up to {limit / 1e9:.1f} GB/s\n")
    print("| Weights | Packed | Active | Prefill | Decode | Of the memory's speed |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, fast in models.items():
        packed = tensorweld.stats(fast).packed_bytes
        active = packed * active_share(model)
        print(
            f"| {name} | {packed / 1e9:.2f} GB | {active / 1e6:.0f} MB | "
            f"{statistics.median(prefill[name]):.0f} | {statistics.median(decode[name]):.1f} | "
            f"{active * statistics.median(decode[name]) / limit:.0%} |"
        )


if __name__ == "__main__":
    main()
