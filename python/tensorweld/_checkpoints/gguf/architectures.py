"""The architectures that load, with what llama.cpp knows of each and its files do not say.

Each has a table in Transformers, and has been held against llama.cpp's logits. Transformers has
tables for a few more, which leave out settings that change the results.
"""

from dataclasses import dataclass, field

from .container import File


@dataclass(frozen=True)
class Architecture:
    model_type: str
    with_experts: str | None = None  # the model_type if the file counts experts
    defaults: dict[str, float] = field(default_factory=dict)  # for keys that old files lack
    gating: int = 1  # the `expert_gating_func` that the model has: 1 is softmax, and 2 is sigmoid
    # The depth of the one model that scales attention by its width for each head.
    depth_scaled_by_width: int | None = None
    overflows_f16: bool = False  # in its activations
    strips_after_special_tokens: bool = False  # white space, in SentencePiece's tokenizer


_GEMMA2: dict[str, float] = {
    "attention.sliding_window": 4096,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}

ARCHITECTURES = {
    "gemma2": Architecture(
        "gemma2", defaults=_GEMMA2, depth_scaled_by_width=46, overflows_f16=True
    ),
    "gemma3": Architecture("gemma3_text", depth_scaled_by_width=62, overflows_f16=True),
    "gpt-oss": Architecture("gpt_oss"),
    "gpt2": Architecture("gpt2"),
    "llama": Architecture("llama", with_experts="mixtral"),
    "minimax-m2": Architecture("minimax_m2", gating=2),
    "nemotron": Architecture("nemotron"),
    "phi3": Architecture("phi3", strips_after_special_tokens=True),
    "qwen2": Architecture("qwen2"),
    "qwen2moe": Architecture("qwen2_moe"),
    "qwen3": Architecture("qwen3"),
    "qwen3moe": Architecture("qwen3_moe"),
    "stablelm": Architecture("stablelm"),
    "starcoder2": Architecture("starcoder2"),
}


def architecture_of(file: File) -> tuple[str, Architecture]:
    if (kind := file.find("general.type", str)) not in (None, "model"):
        raise ValueError(f"its general.type is {kind!r:.60}, and only a model can be loaded")
    name = file.require("general.architecture", str)
    if name not in ARCHITECTURES:
        raise ValueError(
            f"the architecture {name!r:.60} is not supported; these are: {', '.join(ARCHITECTURES)}"
        )
    return name, ARCHITECTURES[name]
