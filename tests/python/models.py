"""Miniature Transformers models with seeded weights, so that no download is needed."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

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
}  # fmt: skip


DENSE = ["llama", "qwen2", "qwen3", "mistral", "phi3", "gemma3"]


def build(name, dtype=torch.bfloat16, **changes):
    """Norm weights and biases are perturbed: at one and zero, they would hide a dropped operand."""
    torch.manual_seed(0)
    model_type, fields = SMALL.get(name, (name, TINY))
    config = AutoConfig.for_model(model_type, **fields | changes)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:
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
