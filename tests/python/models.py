"""Miniature Transformers models with seeded weights, so that no download is needed."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

TINY = dict(
    hidden_size=128, intermediate_size=352, num_hidden_layers=3, num_attention_heads=4,
    num_key_value_heads=2, vocab_size=509, pad_token_id=0, bos_token_id=1, eos_token_id=2,
)  # fmt: skip

SMALL = {
    "llama": ("llama", TINY | dict(rms_norm_eps=1e-5)),
    "qwen2": ("qwen2", TINY),
    "qwen3": ("qwen3", TINY | dict(head_dim=64)),
    "mistral": ("mistral", TINY | dict(sliding_window=16)),
    "phi3": ("phi3", TINY | dict(partial_rotary_factor=0.5)),
    "gemma3": ("gemma3_text", TINY | dict(head_dim=32, sliding_window=16)),
    "gpt2": ("gpt2", dict(
        n_embd=128, n_layer=3, n_head=4, vocab_size=509, bos_token_id=1, eos_token_id=2)),
    "qwen3_moe": ("qwen3_moe", TINY | dict(
        num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64)),
    "deepseek_v3": ("deepseek_v3", TINY | dict(
        num_key_value_heads=4, first_k_dense_replace=1, n_routed_experts=8, num_experts_per_tok=2,
        n_group=2, topk_group=1, moe_intermediate_size=64, routed_scaling_factor=2.5,
        q_lora_rank=64, kv_lora_rank=32, qk_rope_head_dim=16, qk_nope_head_dim=32, v_head_dim=32)),
    "laguna": ("laguna", TINY | dict(
        head_dim=32, num_experts=8, num_experts_per_tok=2, moe_intermediate_size=64,
        shared_expert_intermediate_size=64, moe_routed_scaling_factor=2.5)),
    "gpt_oss": ("gpt_oss", TINY | dict(
        head_dim=32, num_local_experts=8, num_experts_per_tok=2, intermediate_size=64)),
    "qwen3_vl": ("qwen3_vl", dict(
        text_config=TINY | dict(num_hidden_layers=1, head_dim=32, rope_parameters=dict(
            rope_type="default", rope_theta=5e6, mrope_section=[6, 5, 5], mrope_interleaved=True)),
        vision_config=dict(depth=1, hidden_size=64, intermediate_size=128, num_heads=2,
                           out_hidden_size=128, deepstack_visual_indexes=[0]),
        image_token_id=500, video_token_id=501, vision_start_token_id=502, tie_word_embeddings=True,
        vision_end_token_id=503)),
}  # fmt: skip


DENSE = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3"]


def build(name, dtype=torch.bfloat16, **changes):
    """Norm weights and biases are perturbed: at one and zero, they would hide a dropped operand."""
    torch.manual_seed(0)
    model_type, fields = SMALL.get(name, (name, TINY))
    config = AutoConfig.for_model(model_type, **fields | changes)
    auto = AutoModelForImageTextToText if "vision_config" in fields else AutoModelForCausalLM
    model = auto.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for path, parameter in model.named_parameters():
        if parameter.dim() == 1 or path.endswith("proj_bias"):
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def tokens(batch, length, seed=0):
    return torch.randint(3, 500, (batch, length), generator=torch.Generator().manual_seed(seed))


def logits_by_step(model, ids, prompt_length):
    """Of a prefill, and then of each cached step, with the tokens given rather than chosen."""
    output = model(ids[:, :prompt_length])
    prefill, steps = output.logits.float(), []
    for position in range(prompt_length, ids.shape[1]):
        output = model(ids[:, position : position + 1], past_key_values=output.past_key_values)
        steps.append(output.logits.float())
    return prefill, torch.cat(steps, 1)


def rms_error(got, exact):
    return (got - exact).square().mean().sqrt().item()
