"""What an exported file holds beside its graph."""

import json
from collections import defaultdict
from typing import Any

import sympy  # type: ignore[import-untyped]
from transformers import GenerationMixin

from .._files.archive import METADATA
from .._files.generation_config import GENERATION_CONFIG
from .._files.hub import CONFIG
from .._files.tokenizer import SPECIAL_TOKENS, TEMPLATE, TOKENIZER, TOKENIZER_CONFIG
from .._transformers.rope import length_dependent_kinds
from .step import Exported, Step


def _recompute_after(model: Any) -> int | None:
    """Phi's `generate` starts its cache again where LongRoPE turns to the long frequencies."""
    prepare = type(model).prepare_inputs_for_generation
    if prepare is GenerationMixin.prepare_inputs_for_generation or not any(
        "longrope" in length_dependent_kinds(module) for module in model.modules()
    ):
        return None
    return getattr(model.config, "original_max_position_embeddings", None)


def _metadata(model: Any, step: Exported, own: dict[str, Any]) -> str:
    head = model.get_output_embeddings()
    heads = [] if head is None else head.parameters()
    parameters = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        parameters[id(parameter)].append(name)
    fields = {
        "symbols": {str(s): {"name": name, "example": n} for s, (name, n) in step.labels.items()},
        "conditions": [sympy.srepr(guard) for guard in step.trace.facts.guards],
        "head_names": [name for each in heads for name in parameters[id(each)]],
        "parameters": list(parameters.values()),
    }
    return json.dumps(own | fields, indent=2)


def _positions(model: Any) -> int:
    config = model.config.get_text_config()
    return getattr(config, "max_target_positions", getattr(config, "max_position_embeddings", 0))


def _config(model: Any) -> str:
    """Without the folder that it was loaded from, which a part of it may still name."""
    fields = json.loads(
        model.config.to_json_string(),
        object_hook=lambda part: {k: v for k, v in part.items() if k != "_name_or_path"},
    )
    return json.dumps(fields, indent=2)


def text_files(tokenizer: Any) -> dict[str, str]:
    if not hasattr(tokenizer, "backend_tokenizer"):
        return {}
    templates = tokenizer.chat_template
    named = dict(templates) if isinstance(templates, dict) else {}
    default = named.get("default") if isinstance(templates, dict) else templates
    # Transformers spares BPE the clean-up, unless a config insists on it.
    cleans_up = tokenizer.clean_up_tokenization_spaces and (
        type(tokenizer.backend_tokenizer.model).__name__ != "BPE"
        or tokenizer.clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output
    )
    config = {
        "split_special_tokens": bool(tokenizer.split_special_tokens),
        "clean_up_tokenization_spaces": bool(cleans_up),
        "chat_templates": named,
        "response_template": getattr(tokenizer, "response_template", None),
    }
    return {
        TOKENIZER: tokenizer.backend_tokenizer.to_str(),
        TOKENIZER_CONFIG: json.dumps(config),
        SPECIAL_TOKENS: json.dumps(tokenizer.special_tokens_map),
    } | ({TEMPLATE: default} if default else {})


def extra_files(model: Any, step: Step, tokenizer: Any) -> dict[str, str]:
    stops = model.generation_config.eos_token_id
    needs = {"exact_capacity": step.exact_capacity, "cache_window": step.cache_window(model)}
    needs = {key: value for key, value in needs.items() if value}
    own: dict[str, Any] = {
        # The oldest version whose readers can run it.
        "version": 3 if needs else 2 if step.layout.states or step.source else 1,
        "kind": "decoder",
        "stop_tokens": [stops] if isinstance(stops, int) else stops or [],
        "max_length": _positions(model),
        "recompute_after": _recompute_after(model),
    } | needs
    if step.source:
        own["source"] = "features" if step.source.sizes else "tokens"
    return {
        METADATA: _metadata(model, step, own),
        CONFIG: _config(model),
        GENERATION_CONFIG: model.generation_config.to_json_string(),
    } | text_files(tokenizer)


def encoder_files(
    model: Any, step: Exported, tokenizer: Any, longest: int | None
) -> dict[str, str]:
    """Some models count positions from above zero, which only their tokenizer's limit shows."""
    limits = [longest or getattr(tokenizer, "model_max_length", 0), _positions(model)]
    length = min((each for each in limits if 0 < each < 2**31), default=0)
    own = {"version": 2, "kind": "encoder", "max_length": length}
    return {METADATA: _metadata(model, step, own), CONFIG: _config(model)} | text_files(tokenizer)
