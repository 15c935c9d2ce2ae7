"""A hybrid, and a model with latent attention, in 8 bits beside ik_llama.cpp.

The weights are seeded, and the peer's files have the same sizes but are not the same models.
"""

import argparse
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import tensorweld
import torch
from exported import export, file_for, short_speeds, speeds
from gguf_files import add_shape, finish
from llama_bench import LlamaBench
from results import Result, Table
from timing import PREFILL_TOKENS, processor
from transformers import AutoConfig, AutoModelForCausalLM

LONG_TOKENS = 4096
HYBRID, LATENT = "qwen3.5-0.8b", "deepseek-v2-lite"

# The peer knows DeepSeek-V2-Lite only by its 27 layers, and else needs a low-rank query. This rank
# gives that as many weights as the plain one has.
CONFIGS: dict[str, dict[str, Any]] = {
    HYBRID: dict(
        model_type="qwen3_5_text", hidden_size=1024, intermediate_size=3584, num_hidden_layers=24,
        num_attention_heads=8, num_key_value_heads=2, head_dim=256, linear_num_key_heads=16,
        linear_num_value_heads=16, vocab_size=248320, tie_word_embeddings=True,
    ),
    LATENT: dict(
        model_type="deepseek_v2", hidden_size=2048, intermediate_size=10944, num_hidden_layers=4,
        num_attention_heads=16, num_key_value_heads=16, q_lora_rank=1216, n_routed_experts=64,
        n_shared_experts=2, num_experts_per_tok=6, moe_intermediate_size=1408,
        first_k_dense_replace=1, vocab_size=102400, max_position_embeddings=32768,
    ),
}  # fmt: skip


def _describe_hybrid(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_rope_dimension_sections([11, 11, 10, 0])
    writer.add_ssm_conv_kernel(config.linear_conv_kernel_dim)
    writer.add_ssm_inner_size(config.linear_num_value_heads * config.linear_value_head_dim)
    writer.add_ssm_state_size(config.linear_key_head_dim)
    writer.add_ssm_time_step_rank(config.linear_num_value_heads)
    writer.add_ssm_group_count(config.linear_num_key_heads)


def _describe_latent(writer: gguf.GGUFWriter, config: Any) -> None:
    writer.add_leading_dense_block_count(config.first_k_dense_replace)
    writer.add_q_lora_rank(config.q_lora_rank)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_expert_count(config.n_routed_experts)
    writer.add_expert_used_count(config.num_experts_per_tok)
    writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    writer.add_expert_shared_count(config.n_shared_experts)
    writer.add_expert_weights_scale(1.0)


def _weights(model: Any, architecture: gguf.MODEL_ARCH) -> Iterator[tuple[str, torch.Tensor]]:
    names = gguf.get_tensor_name_map(architecture, model.config.num_hidden_layers)
    for name, weight in model.named_parameters():
        layer = "blk." + name.partition("layers.")[2].partition(".")[0]
        if name.endswith("gate_up_proj"):
            for kind, half in zip(("gate", "up"), weight.chunk(2, 1), strict=True):
                yield f"{layer}.ffn_{kind}_exps.weight", half
        elif name.endswith("experts.down_proj"):
            yield f"{layer}.ffn_down_exps.weight", weight
        elif name.endswith("A_log"):
            yield f"{layer}.ssm_a", -weight.exp()
        elif name.endswith("dt_bias"):
            yield f"{layer}.ssm_dt.bias", weight
        else:  # the peer's norms have no offset
            adds_one = "norm" in name and not weight.any()
            yield str(names.get_name(name, try_suffixes=[".weight"])), weight.squeeze() + adds_one


def write_gguf(model: Any, path: Path) -> Path:
    config = model.config
    is_latent = hasattr(config, "kv_lora_rank")
    architecture = gguf.MODEL_ARCH.DEEPSEEK2 if is_latent else gguf.MODEL_ARCH.QWEN35
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    if is_latent:
        add_shape(writer, config, config.qk_head_dim, config.v_head_dim, config.qk_rope_head_dim)
    else:
        add_shape(writer, config, config.head_dim, config.head_dim, config.head_dim // 4)
    (_describe_latent if is_latent else _describe_hybrid)(writer, config)
    writer.add_tokenizer_model("no_vocab")
    for name, weight in _weights(model, architecture):
        is_float = weight.dim() == 1 or "conv1d" in name or "gate_inp" in name
        kind = gguf.GGMLQuantizationType["F32" if is_float else "Q8_0"]
        writer.add_tensor(name, gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind)
    return finish(writer, path)


def make_files(shape: str) -> tuple[Path, Path]:
    ours, theirs = file_for(f"{shape}.pt2"), file_for(f"{shape}-Q8_0.gguf")
    if not (ours.exists() and theirs.exists()):
        torch.manual_seed(0)
        config = AutoConfig.for_model(**CONFIGS[shape])
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
        write_gguf(model, theirs.with_suffix(".part")).rename(theirs)
        export(model, ours)
    return ours, theirs


def measure(shape: str, peer: LlamaBench, rounds: int, table: Table) -> None:
    """The peer's figure for each work is that of its better variant."""
    file, peers_file = make_files(shape)
    model = tensorweld.load(file, threads=torch.get_num_threads(), quantize="int8")
    model.generate([list(range(1, 513))], max_new_tokens=1)  # packs the weights, of all experts too
    works = {"prefill": 1.5, "decode": 1.2}
    if shape == LATENT:
        works = {f"prefill of {LONG_TOKENS}": 0, f"decode after {LONG_TOKENS}": 1}
    ours, theirs = [], []
    for _ in range(rounds):
        if shape == LATENT:
            ours.append(speeds(model, LONG_TOKENS))
            theirs.append([peer.long_speeds(peers_file, v, LONG_TOKENS) for v in peer.variants])
        else:
            ours.append(short_speeds(model))
            theirs.append([peer.speeds(peers_file, v, PREFILL_TOKENS) for v in peer.variants])
    for which, (work, target) in enumerate(works.items()):
        variants = ([each[which] for each in runs] for runs in zip(*theirs, strict=True))
        best = max(variants, key=statistics.median)
        table.add(Result(f"int8 {work}", shape, "Q8_0", [s[which] for s in ours], best, target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", type=Path, help="the path of the program")
    parser.add_argument("--shape", action="append", choices=CONFIGS)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    peer = LlamaBench(arguments.llama_bench, torch.get_num_threads())
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    table = Table()
    for shape in arguments.shape or CONFIGS:
        measure(shape, peer, arguments.rounds, table)
    table.show()


if __name__ == "__main__":
    main()
