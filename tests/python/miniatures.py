"""A miniature of each causal language model that Transformers has, with seeded weights.

Its config is the default one, shrunk by the names of its fields, with a layer of each kind.
"""

import importlib.util
import inspect

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYER_COUNTS = (
    "num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers", "encoder_layers",
    "depth", "num_blocks", "num_decoder_layers", "num_encoder_layers", "num_layers_per_stack",
    "conf_num_hidden_layers",
)  # fmt: skip

# For each small value, the fields that get it wherever a config has them.
SMALL = {
    1: "n_group topk_group first_k_dense_replace num_dense_layers",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok moe_k moe_topk moe_top_k top_k_experts"
    " linear_num_key_heads n_groups swa_num_key_value_heads zero_expert_num o_groups",
    4: "num_attention_heads n_head n_heads num_heads attention_heads decoder_attention_heads"
    " encoder_attention_heads num_decoder_attention_heads num_encoder_attention_heads num_experts"
    " num_local_experts n_routed_experts moe_num_experts linear_num_value_heads linear_num_heads"
    " index_n_heads swa_num_attention_heads",
    6: "sliding_window sliding_window_size attention_chunk_size attention_window_size window_size"
    " index_topk",
    8: "mamba_n_heads mamba_num_heads mamba_d_state state_size ssm_state_size mamba_dt_rank"
    " time_step_rank mamba_chunk_size chunk_size laurel_rank adapter_rank",
    16: "qk_rope_head_dim rotary_dim hidden_size_per_layer_input linear_key_head_dim",
    32: "head_dim d_head dim_head kv_channels qk_nope_head_dim v_head_dim kv_lora_rank swa_head_dim"
    " linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim mamba_headdim"
    " index_head_dim attention_head_size router_hidden_size o_lora_rank hc_lowrank",
    64: "q_lora_rank moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " moe_shared_expert_intermediate_size expert_ffn_hidden_size global_head_dim embedding_size"
    " word_embed_proj_dim input_embedding_size output_embedding_size",
    128: "hidden_size d_model n_embd emb_dim embedding_dim lru_width out_hidden_size",
    256: "mamba_d_ssm",
    352: "intermediate_size intermediate_size_mlp dense_intermediate_size ffn_dim decoder_ffn_dim"
    " encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff feed_forward_size mlp_dim",
    509: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}  # fmt: skip
SHRUNK = {field: value for value, fields in SMALL.items() for field in fields.split()}
SPECIAL_TOKENS = dict(pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1)

MHA = dict(num_key_value_heads=4)
MHA_FALCON = dict(multi_query=False, num_kv_heads=4)
HEAD = dict(head_dim=32)
SHORT_CONVOLUTION = dict(num_hidden_layers=2, layer_types=["conv", "full_attention"])
INDEXER = dict(
    indexer_n_heads=4, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=8,
    indexer_compress_ratio=2,
)  # fmt: skip

# What the rules above cannot know, and settings that a default config leaves off. A name is the
# model type, and after a space, which variant it is.
CHANGES = {
    "bamba": dict(attn_layer_indices=[1]),
    "big_bird": dict(attention_type="original_full"),
    "blt": dict(encoder_hash_byte_group_vocab=509, encoder_config=dict(hidden_size_global=128),
                decoder_config=dict(hidden_size_global=128)),
    "cohere": dict(use_qk_norm=True),
    "cohere_compass_text": dict(rope_parameters=dict(full_attention=dict(
        rope_type="default", rope_theta=1e4, mrope_section=[6, 6, 4]))),
    "dbrx": dict(attn_config=dict(rope_theta=1e4, clip_qkv=8.0)),
    "deepseek_v2": dict(num_experts_per_tok=2),
    "dots1": dict(n_routed_experts=4, n_shared_experts=1, num_experts_per_tok=2),
    "falcon alibi": MHA_FALCON | dict(alibi=True, parallel_attn=False, bias=True),
    "falcon grouped": dict(new_decoder_architecture=True),
    "gemma2": dict(
        attn_implementation="eager", attn_logit_softcapping=0.5, final_logit_softcapping=2.0),
    "gemma3n": dict(
        text_config=dict(intermediate_size=352),
        vision_config=dict(vocab_offset=300, vocab_size=100,
                           model_args=dict(channel_multiplier=0.1)),
        audio_config=dict(vocab_offset=400, vocab_size=109)),
    "gemma3n_text": dict(intermediate_size=352),
    "gpt_neo": dict(attention_types=[[["global", "local"], 1]]),
    "granite": dict(residual_multiplier=0.22, embedding_multiplier=12.0, logits_scaling=8.0),
    "granitemoehybrid": dict(layer_types=["linear_attention", "full_attention"]),
    "hrm_text": dict(num_hidden_layers=16),
    "hunyuan_v1_dense": HEAD,
    "hunyuan_v1_moe": HEAD,
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "lfm2": SHORT_CONVOLUTION,
    "lfm2_moe": SHORT_CONVOLUTION,
    "mamba2": dict(num_heads=8),
    "ministral": HEAD,
    "nemotron": dict(num_key_value_heads=2),
    "olmo": dict(clip_qkv=0.3),
    "phi": dict(qk_layernorm=True),
    "qwen4_exp": dict(text_config=INDEXER),
    "qwen4_exp_text": INDEXER,
    "recurrent_gemma": dict(num_hidden_layers=3),
    "reformer": dict(axial_pos_embds_dim=[32, 96], attn_layers=["local", "local"]),
    "stablelm": dict(qk_layernorm=True),
    "xlm": dict(mask_token_id=5),  # as the padding, it would leave the logits constant
    "xmod": dict(default_language="en_XX"),
    "zamba": dict(num_hidden_layers=3, layers_block_type=["linear_attention", "hybrid", "hybrid"]),
    "zaya": dict(num_experts_per_tok=1),
}  # fmt: skip

NEEDS_BACKBONE = "it drafts from another model's states, and does not generate alone"
MAKES_SOUND = "it generates sound from an encoder's states"
NOT_RUN = {
    "blt": "Transformers' own `generate` fails on it",
    "gemma4_assistant": NEEDS_BACKBONE,
    "gemma4_unified_assistant": NEEDS_BACKBONE,
    "musicgen": MAKES_SOUND,
    "musicgen_melody": MAKES_SOUND,
    "recurrent_gemma": "it binds methods to its cache, on which `torch.compile` fails",
}
if not importlib.util.find_spec("timm"):
    NOT_RUN["gemma3n"] = "its vision tower needs timm; `gemma3n_text` is its decoder"

NAMES = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *CHANGES})


def _kept_layers(lists):
    """The first of each kind, and at least two."""
    kinds = list(zip(*lists, strict=True))
    first = sorted({kinds.index(kind) for kind in kinds})[:4] if lists else []
    return first if len(first) > 1 else [0, 1]


def _shrunk(config):
    """The fields that make this config small."""
    names = inspect.signature(type(config)).parameters
    state = {key: value for key, value in config.to_dict().items() if key in names}
    counts = {key: state[key] for key in LAYER_COUNTS if type(state.get(key)) is int}
    depth = max(counts.values(), default=len(state.get("layers_block_type") or ()))
    lists = {k: v for k, v in state.items() if isinstance(v, list) and len(v) == depth > 3}
    kept = _kept_layers(lists.values())
    fields = {key: [value[layer] for layer in kept] for key, value in lists.items()}
    fields |= dict.fromkeys(counts, len(kept))
    fields |= {k: v for k, v in SHRUNK.items() if type(state.get(k)) is int}
    fields |= {k: v for k, v in SPECIAL_TOKENS.items() if k in state}
    if "kv_lora_rank" in state:
        fields |= MHA | dict.fromkeys({"head_dim"} & state.keys(), SHRUNK["qk_rope_head_dim"])
    if "num_kv_shared_layers" in state:
        fields["num_kv_shared_layers"] = 0
    if state.get("is_decoder") is False:
        fields["is_decoder"] = True
    for key in state:
        if isinstance(
            inner := getattr(config, key, None) if key.endswith("config") else None,
            transformers.PreTrainedConfig,
        ):
            fields[key] = _shrunk(inner)
    return fields


def _merged(fields, changes):
    inner = {
        k: _merged(fields[k], v) for k, v in changes.items() if isinstance(fields.get(k), dict)
    }
    return fields | changes | inner


def config_of(name):
    kind = name.split()[0]
    fields = _merged(_shrunk(transformers.AutoConfig.for_model(kind)), CHANGES.get(name, {}))
    return transformers.AutoConfig.for_model(kind, **fields)


def build(name, dtype=torch.float32):
    """Vectors are perturbed: at one and zero, they would hide a dropped operand."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config_of(name), dtype=dtype)
    for parameter in model.eval().requires_grad_(False).parameters():
        if parameter.dim() == 1:
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model
