"""Published models' shapes, with seeded weights, so that a benchmark needs no download."""

from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

_FIELDS = (
    "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads "
    "head_dim vocab_size rms_norm_eps"
)
SHAPES = {
    "smollm2-135m": ("llama", 576, 1536, 30, 9, 3, 64, 49152, 1e-5),
    "qwen3-0.6b": ("qwen3", 1024, 3072, 28, 16, 8, 128, 151936, 1e-6),
}
ALL_SHAPES = SHAPES | {"qwen3-4b": ("qwen3", 2560, 9728, 36, 32, 8, 128, 151936, 1e-6)}


def build(shape: str, **changes: Any) -> Any:
    model_type, *values = ALL_SHAPES[shape]
    fields: dict[str, Any] = dict(zip(_FIELDS.split(), values, strict=True)) | changes
    config = AutoConfig.for_model(
        model_type, **fields, tie_word_embeddings=True, max_position_embeddings=32768
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    return model.eval().requires_grad_(False)
