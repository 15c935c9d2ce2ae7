"""Miniatures of Transformers' decoder architectures, each held against eager PyTorch.

    python tests/python/architectures.py [NAME ...] [--table docs/models.md]

prints a row for each, or for all, and with --table puts those rows into that page's table.
"""

import argparse
import gc
import re
import sys
import warnings
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import tensorweld
import torch
import transformers
from models import TINY, tokens
from tensorweld._report import recording

SAME_IN_FP32 = 2e-5  # of the logits' greatest magnitude

MHA = dict(num_key_value_heads=4)
HEAD = dict(head_dim=32)
WINDOW = dict(sliding_window=6)
ALTERNATING = WINDOW | dict(layer_types=["sliding_attention", "full_attention"])
MAMBA = dict(mamba_n_heads=8, mamba_d_head=32, mamba_d_state=8, mamba_chunk_size=4)
PER_LAYER = HEAD | ALTERNATING | dict(
    vocab_size_per_layer_input=509, hidden_size_per_layer_input=16, num_kv_shared_layers=0
)  # fmt: skip
LOCAL_EXPERTS = dict(num_local_experts=4, num_experts_per_tok=2)
ROUTED = dict(
    n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, first_k_dense_replace=1
)
LATENT = dict(q_lora_rank=64, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=32)
EAGER = dict(attn_implementation="eager")

# What each changes in TINY. A name is the model type, and after a space, which variant it is.
ARCHITECTURES = {
    "apertus": {},
    "arcee": HEAD,
    "biogpt": {},
    "bitnet": {},
    "bloom": {},
    "codegen": dict(rotary_dim=16),
    "cohere": dict(use_qk_norm=True),
    "cohere2": ALTERNATING,
    "ctrl": dict(dff=352),
    "cwm": HEAD | ALTERNATING,
    "diffllama": {},
    "doge": {},
    "ernie4_5": HEAD,
    "exaone4": ALTERNATING,
    "falcon": {},
    "falcon alibi": dict(alibi=True, multi_query=False, parallel_attn=False, bias=True),
    "falcon grouped": dict(new_decoder_architecture=True, num_kv_heads=2),
    "gemma": HEAD,
    "gemma2": HEAD | ALTERNATING | EAGER | dict(
        attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3n_text": PER_LAYER | dict(activation_sparsity_pattern=[0.9, 0.0], laurel_rank=8),
    "gemma4_text": PER_LAYER | dict(global_head_dim=64),
    "glm": HEAD,
    "glm4": HEAD,
    "gpt_bigcode": dict(num_key_value_heads=None),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]], window_size=6, num_layers=2),
    "gpt_neox": {},
    "gpt_neox_japanese": {},
    "gptj": dict(rotary_dim=16),
    "granite": dict(residual_multiplier=0.22, embedding_multiplier=12.0, logits_scaling=8.0),
    "helium": HEAD,
    "hunyuan_v1_dense": HEAD,
    "jais2": MHA,
    "ministral": HEAD | ALTERNATING,
    "ministral3": HEAD,
    "modernbert-decoder": ALTERNATING | dict(cls_token_id=1, sep_token_id=2),
    "mpt": {},
    "nanochat": {},
    "nemotron": {},
    "olmo": dict(clip_qkv=0.3),
    "olmo2": {},
    "olmo3": ALTERNATING,
    "opt": dict(ffn_dim=352, word_embed_proj_dim=64),
    "persimmon": {},
    "phi": dict(qk_layernorm=True),
    "seed_oss": HEAD,
    "smollm3": dict(no_rope_layer_interval=2),
    "stablelm": dict(qk_layernorm=True),
    "starcoder2": WINDOW,
    "vaultgemma": HEAD | ALTERNATING,
    "xglm": dict(ffn_dim=352),
    # Mixtures of experts
    "deepseek_v2": MHA | ROUTED | LATENT,
    "dots1": ROUTED | dict(n_shared_experts=1, n_group=1, topk_group=1),
    "ernie4_5_moe": dict(moe_num_experts=4, moe_k=2, moe_intermediate_size=64),
    "glm4_moe": HEAD | ROUTED,
    "granitemoe": LOCAL_EXPERTS,
    "hunyuan_v1_moe": HEAD | dict(num_experts=4, moe_topk=2),
    "jetmoe": LOCAL_EXPERTS | dict(kv_channels=32, num_attention_heads=None),
    "llama4_text": HEAD | LOCAL_EXPERTS | dict(
        intermediate_size_mlp=352, no_rope_layer_interval=2, attention_chunk_size=6),
    "minimax_m2": HEAD | LOCAL_EXPERTS,
    "mixtral": LOCAL_EXPERTS,
    "olmoe": dict(num_experts=4, num_experts_per_tok=2),
    "phimoe": LOCAL_EXPERTS,
    "qwen2_moe": dict(
        num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64,
        shared_expert_intermediate_size=64),
    # With recurrent layers
    "bamba": MAMBA | dict(attn_layer_indices=[1]),
    "lfm2": dict(layer_types=["conv", "full_attention"]),
    "mamba": {},
}  # fmt: skip

FUSIONS = {
    "norm": ("rms_norm", "layer_norm"),
    "add + norm": ("add_rms_norm", "add_rms_norm2", "add_layer_norm", "add_layer_norm2"),
    "RoPE": ("rope",),
    "attention": ("attention",),
    "gate": ("swiglu",),
    "experts": ("grouped_linear",),
}


def build(name, dtype=torch.float32):
    """Vectors are perturbed: at one and zero, they would hide a dropped operand."""
    torch.manual_seed(0)
    fields = TINY | dict(num_hidden_layers=2) | ARCHITECTURES[name]
    fields = {key: value for key, value in fields.items() if value is not None}
    config = transformers.AutoConfig.for_model(name.split()[0], **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def generated(model):
    """The logits of four greedy steps, for two prompts of which one is padded."""
    mask = (torch.arange(10) >= torch.tensor([[0], [3]])).long()
    output = model.generate(
        tokens(2, 10), attention_mask=mask, do_sample=False, max_new_tokens=4, eos_token_id=None,
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    return torch.stack(output.logits)


@dataclass
class Outcome:
    error: float  # the greatest difference from eager's logits, over their greatest magnitude
    graphs: int
    formed: Counter
    fallbacks: Counter

    @property
    def matches(self):
        return self.error <= SAME_IN_FP32


def measure(name):
    want = generated(build(name))
    fast = tensorweld.compile(build(name))
    with recording() as report:
        got = generated(fast)
    error = ((got - want).abs().max() / want.abs().max()).item()
    return Outcome(error, tensorweld.stats(fast).graphs, report.formed, report.fallbacks)


def row(name, outcome):
    fused = [what for what, ops in FUSIONS.items() if any(outcome.formed[op] for op in ops)]
    fallbacks = [f"`{op.removesuffix('.default')}`" for op in sorted(outcome.fallbacks)]
    cells = [
        f"`{name}`",
        f"{'yes' if outcome.matches else '**no**'}, {outcome.error:.0e}",
        str(outcome.graphs),
        ", ".join(fused),
        ", ".join(fallbacks) or "none",
    ]
    return f"| {' | '.join(cells)} |"


def update_table(page, rows):
    """In the page's first table. Rows that were not measured again stay."""
    text = page.read_text("utf-8")
    old = re.search(r"(^\| `.*\n)+", text, re.MULTILINE)
    rows = {line.split("`")[1]: line for line in old[0].splitlines()} | rows
    table = "".join(f"{rows[name]}\n" for name in ARCHITECTURES if name in rows)
    page.write_text(text[: old.start()] + table + text[old.end() :], "utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("names", nargs="*", metavar="NAME", default=list(ARCHITECTURES))
    parser.add_argument("--table", type=Path, metavar="PAGE")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(ARCHITECTURES):
        parser.error(f"no miniature is called {', '.join(sorted(unknown))}")
    transformers.logging.set_verbosity_error()
    warnings.filterwarnings("ignore", "tensorweld falls back")  # the count of graphs shows it
    gc.freeze()  # or each collection would walk all that PyTorch has imported
    gc.set_threshold(50_000)
    rows, all_match = {}, True
    for name in arguments.names:
        outcome = measure(name)
        rows[name] = row(name, outcome)
        all_match &= outcome.matches
        print(rows[name], flush=True)
    if arguments.table:
        update_table(arguments.table, rows)
    return 0 if all_match else 1


if __name__ == "__main__":
    sys.exit(main())
