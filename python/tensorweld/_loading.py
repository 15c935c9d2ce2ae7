"""A checkpoint as Transformers' objects. Every command and function loads through here."""

from typing import Any

import torch
import transformers

from ._checkpoint import is_quantised, load_quantised
from ._hub import Checkpoint


def load_config(checkpoint: Checkpoint) -> Any:
    return transformers.AutoConfig.from_pretrained(checkpoint.name, **checkpoint.keywords())


def load_model(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    """An eager model, ready for inference."""
    config = load_config(checkpoint)
    if is_quantised(config):
        model = load_quantised(checkpoint.name, dtype)
    else:
        has_images = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(
            config, "vision_config"
        )
        auto: Any = transformers.AutoModelForCausalLM
        auto = transformers.AutoModelForImageTextToText if has_images else auto
        model = auto.from_pretrained(checkpoint.name, dtype=dtype, **checkpoint.keywords())
    return model.eval().requires_grad_(False)


def weightless_model(checkpoint: Checkpoint, dtype: torch.dtype | str = "auto") -> Any:
    config = load_config(checkpoint)
    chosen = (config.dtype or torch.bfloat16) if dtype == "auto" else dtype
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=chosen, trust_remote_code=checkpoint.trust_remote_code
        )
    return model.eval().requires_grad_(False)


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """None if there is none. From a bare config, Transformers makes one of special tokens only."""
    try:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(
            checkpoint.name, **checkpoint.keywords()
        )
    except (OSError, ValueError, TypeError, ImportError):
        return None
    return tokenizer if len(tokenizer) > len(tokenizer.added_tokens_decoder) + 1 else None
