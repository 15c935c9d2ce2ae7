"""A GGUF file's metadata as a Transformers config. A key of the model that is not carried over is
refused, since it may change the results."""

from typing import Any

import torch
import transformers
from transformers.integrations.ggml import GGUF_CONFIG_DEFAULTS_MAPPING, GGUF_CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .architectures import Architecture, architecture_of
from .blocks import floats
from .container import File, Value
from .vocabulary import special_ids

EMBEDDING, HEAD = "token_embd.weight", "output.weight"
ROPE_DIVISORS = "rope_freqs.weight"
LONG_ROPE = {f"{each}_factor": f"rope_factors_{each}.weight" for each in ("long", "short")}

_LARGEST_SIZE = 2**31 - 1
_LARGEST_HEAD = 2**16

# By key, its type and the fields that it may be, where Transformers' table has none for it.
_FIELDS: dict[str, tuple[Any, ...]] = {
    "block_count": (int, "num_hidden_layers"),
    "context_length": (int, "max_position_embeddings"),
    "embedding_length": (int, "hidden_size"),
    "vocab_size": (int, "vocab_size"),
    "feed_forward_length": (int, "intermediate_size", "n_inner"),
    "expert_feed_forward_length": (int, "moe_intermediate_size", "intermediate_size"),
    "expert_shared_feed_forward_length": (int, "shared_expert_intermediate_size"),
    "expert_count": (int, "num_local_experts", "num_experts"),
    "expert_used_count": (int, "num_experts_per_tok"),
    "expert_weights_norm": (bool, "norm_topk_prob"),
    "attention.head_count": (int, "num_attention_heads"),
    "attention.head_count_kv": (int, "num_key_value_heads"),
    "attention.sliding_window": (int, "sliding_window"),
    "attention.layer_norm_rms_epsilon": (float, "rms_norm_eps"),
    "attention.layer_norm_epsilon": (float, "layer_norm_eps", "layer_norm_epsilon", "norm_eps"),
    "attn_logit_softcapping": (float, "attn_logit_softcapping"),
    "final_logit_softcapping": (float, "final_logit_softcapping"),
    "use_parallel_residual": (bool, "use_parallel_residual"),
}
_REQUIRED = ("block_count", "context_length", "embedding_length", "attention.head_count")
# A file without these has none, whatever the config's default.
_OFF_IF_ABSENT = ("sliding_window", "attn_logit_softcapping", "final_logit_softcapping")
# Values that ask for nothing.
_IDLE = {
    "attention.causal": True,
    "attention.sliding_window": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_shared_feed_forward_length": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "rope.scaling.attn_factor": 1,
    "rope.scaling.yarn_ext_factor": 1,
}
_YARN = {
    "yarn_attn_factor": (float, "attention_factor"),
    "yarn_beta_fast": (float, "beta_fast"),
    "yarn_beta_slow": (float, "beta_slow"),
    "yarn_truncate": (bool, "truncate"),
}


class _Keys:
    """Those under the architecture's name that have not been taken yet."""

    def __init__(self, file: File, name: str) -> None:
        self._file, self._prefix = file, f"{name}."
        self.left: dict[str, Any] = {}
        for whole, value in file.metadata.items():
            owner, _, key = whole.partition(".")
            if owner == name and value != _IDLE.get(key):
                self.left[key] = value

    def take(self, key: str, kind: type[Value]) -> Value | None:
        if self.left.pop(key, None) is None:
            return None
        value = self._file.require(self._prefix + key, kind)
        if isinstance(value, int | float) and kind is not bool and not 0 < value <= _LARGEST_SIZE:
            raise ValueError(f"{self._prefix}{key} is {value}, not above 0 and below 2^31")
        return value

    def require(self, key: str, kind: type[Value]) -> Value:
        if (value := self.take(key, kind)) is None:
            raise ValueError(f"it has no {self._prefix}{key}")
        return value

    def accept(self, key: str, value: object) -> None:
        """The model does what this value asks for. Any other stays, to be refused."""
        if self.left.get(key) == value:
            del self.left[key]

    def refuse_the_rest(self, model_type: str) -> None:
        for key, value in self.left.items():
            raise ValueError(
                f"{self._prefix}{key} is {value!r:.60}, which cannot be carried over to "
                f"Transformers' {model_type}"
            )


def _plain_fields(keys: _Keys, name: str, table: dict[str, Any], blank: Any) -> dict[str, Any]:
    """Under the names that every config answers to."""
    declared = {*blank.__dataclass_fields__, *blank.attribute_map}
    fields = dict.fromkeys(declared.intersection(_OFF_IF_ABSENT))
    for key in _REQUIRED:
        if key not in keys.left:
            raise ValueError(f"it has no {name}.{key}")
    if not any(key.endswith("_epsilon") for key in keys.left):
        raise ValueError(
            f"it has no epsilon for the norms, such as {name}.attention.layer_norm_epsilon"
        )
    for key, (kind, *choices) in _FIELDS.items():
        field = next((each for each in [*choices, table.get(key)] if each in declared), None)
        if field and key in keys.left:
            fields[field] = keys.take(key, kind)
    return fields


def _head_fields(keys: _Keys, fields: dict[str, Any], blank: Any) -> dict[str, Any]:
    heads = fields["num_attention_heads"]
    usual = fields["hidden_size"] // heads
    size = keys.take("attention.key_length", int) or usual
    if not 0 < size <= _LARGEST_HEAD:
        raise ValueError(f"its heads have {size} values, not from 1 to {_LARGEST_HEAD}")
    keys.accept("attention.value_length", size)
    keys.accept("attention.head_count_kv", heads)
    found = {"head_dim": size} if size != usual or hasattr(blank, "head_dim") else {}
    if hasattr(blank, "num_key_value_heads"):
        found["num_key_value_heads"] = shared = fields.get("num_key_value_heads", heads)
        if heads % shared:
            raise ValueError(f"its {heads} query heads cannot share {shared} key heads")
    return found


def _rope_scaling(file: File, keys: _Keys, context: int) -> dict[str, Any]:
    kind = keys.take("rope.scaling.type", str)
    original = keys.take("rope.scaling.original_context_length", int) or context
    keys.take("rope.scaling.finetuned", bool)  # llama.cpp only prints it
    if kind in (None, "longrope") and set(LONG_ROPE.values()) <= file.tensors.keys():
        return {
            "rope_type": "longrope",
            "factor": context / original,
            "original_max_position_embeddings": original,
            "attention_factor": keys.take("rope.scaling.attn_factor", float) or 1.0,
        } | {k: floats(file.tensors[v], torch.float32).tolist() for k, v in LONG_ROPE.items()}
    if kind not in (None, "none", "linear", "yarn"):
        raise ValueError(f"the RoPE scaling {kind!r:.60} is not supported, or lacks its factors")
    keys.accept("rope.scaling.factor", 0)
    factor = keys.take("rope.scaling.factor", float) or keys.take("rope.scale_linear", float) or 1
    if kind == "yarn":
        given = {
            field: keys.take(f"rope.scaling.{k}", type_) for k, (type_, field) in _YARN.items()
        }
        given |= {"factor": float(factor), "original_max_position_embeddings": original}
        return {"rope_type": "yarn"} | {k: v for k, v in given.items() if v is not None}
    if kind == "none" or factor == 1:
        return {"rope_type": "default"}
    return {"rope_type": "linear", "factor": float(factor)}


def _rope_fields(file: File, keys: _Keys, fields: dict[str, Any], blank: Any) -> dict[str, Any]:
    size = fields.get("head_dim") or fields["hidden_size"] // fields["num_attention_heads"]
    base = float(keys.take("rope.freq_base", float) or 10000)
    rope = _rope_scaling(file, keys, fields["max_position_embeddings"]) | {"rope_theta": base}
    turned = keys.take("rope.dimension_count", int) or size
    if turned > size or turned % 2:
        raise ValueError(f"RoPE cannot turn {turned} of a head's {size} values")
    if turned != size or "partial_rotary_factor" in blank.rope_parameters:
        # Transformers rounds the product down.
        rope["partial_rotary_factor"] = (turned + 0.5 * (int(turned / size * size) < turned)) / size
    found: dict[str, Any] = {"rope_parameters": rope}
    if "sliding_attention" in blank.rope_parameters:
        local = keys.take("rope.freq_base_swa", float)
        sliding = blank.rope_parameters["sliding_attention"] | (
            {"rope_theta": local} if local else {}
        )
        found["rope_parameters"] = {"full_attention": rope, "sliding_attention": sliding}
    keys.accept("rope.freq_base_swa", base)
    if hasattr(blank, "original_max_position_embeddings"):
        key = "original_max_position_embeddings"
        found[key] = rope.get(key, fields["max_position_embeddings"])
    return found


def _window_fields(keys: _Keys, fields: dict[str, Any], blank: Any) -> dict[str, Any]:
    """Without a pattern, the layers that slide are those of the config's default."""
    depth, key = fields["num_hidden_layers"], "attention.sliding_window_pattern"
    if hasattr(blank, "use_sliding_window") and fields["sliding_window"]:
        keys.left["attention.sliding_window"] = fields["sliding_window"]  # of which layers?
    if not hasattr(blank, "layer_types"):
        return {}
    if not fields.get("sliding_window"):
        # Some models make the mask of a window even if no layer uses it.
        window = blank.sliding_window and fields["max_position_embeddings"]
        return {"layer_types": ["full_attention"] * depth, "sliding_window": window}
    if isinstance(keys.left.get(key), list) and len(keys.left[key]) == depth:
        slides = keys.left.pop(key)
    elif period := keys.take(key, int):
        slides = [(layer + 1) % period for layer in range(depth)]
    else:
        return {}
    return {"layer_types": ["sliding_attention" if x else "full_attention" for x in slides]}


def _implied_fields(
    file: File, architecture: Architecture, fields: dict[str, Any], blank: Any
) -> dict[str, Any]:
    found: dict[str, Any] = {"tie_word_embeddings": HEAD not in file.tensors}
    if EMBEDDING not in file.tensors:
        raise ValueError(f"the tensor {EMBEDDING} is missing")
    found["vocab_size"] = fields.get("vocab_size", file.tensors[EMBEDDING].shape[0])
    ids = special_ids(file, found["vocab_size"])
    found |= {f"{role}_token_id": ids.get(role) for role in ("bos", "eos", "pad")}
    if hasattr(blank, "query_pre_attn_scalar"):
        by_width = fields["num_hidden_layers"] == architecture.depth_scaled_by_width
        width = fields["hidden_size"] // fields["num_attention_heads"]
        found["query_pre_attn_scalar"] = width if by_width else fields["head_dim"]
    if fields.get("attn_logit_softcapping"):
        found["attn_implementation"] = "eager"  # the default one leaves out the cap
    if hasattr(blank, "use_parallel_residual"):  # llama.cpp goes by the tensors, whatever the key
        found["use_parallel_residual"] = "blk.0.ffn_norm.weight" not in file.tensors
    return found


def read_config(file: File) -> Any:
    name, architecture = architecture_of(file)
    absent = {f"{name}.{key}": value for key, value in architecture.defaults.items()}
    keys = _Keys(File(absent | file.metadata, file.tensors), name)
    model_type = architecture.model_type
    if architecture.with_experts and "expert_count" in keys.left:
        model_type = architecture.with_experts
    blank: Any = transformers.AutoConfig.for_model(model_type, bos_token_id=None, eos_token_id=None)
    table: Any = GGUF_CONFIG_MAPPING.get(name) or GGUF_CONFIG_MAPPING[architecture.model_type]
    defaults: dict[str, Any] = GGUF_CONFIG_DEFAULTS_MAPPING.get(model_type, {})
    fields = defaults | _plain_fields(keys, name, table, blank)
    if (depth := fields["num_hidden_layers"]) > len(file.tensors):
        raise ValueError(f"it counts {depth} layers, and has {len(file.tensors)} tensors")
    if hasattr(blank, "num_experts_per_tok"):
        experts = fields.get("num_local_experts", fields.get("num_experts", 0))
        if not 0 < (used := fields.get("num_experts_per_tok", 0)) <= experts:
            raise ValueError(f"each token cannot use {used} of {experts} experts")
        keys.accept("expert_gating_func", architecture.gating)
    fields |= _head_fields(keys, fields, blank)
    if hasattr(blank, "rope_parameters"):
        fields |= _rope_fields(file, keys, fields, blank)
    fields |= _window_fields(keys, fields, blank)
    fields |= _implied_fields(file, architecture, fields, blank)
    keys.refuse_the_rest(model_type)
    config = type(blank)(**{blank.attribute_map.get(key, key): x for key, x in fields.items()})
    config.architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    return config
