"""Where an exported file would not behave as its checkpoint does."""

import json
from collections.abc import Iterator
from typing import Any

import torch
from transformers import DynamicCache

from .._files.generation_config import GENERATION_CONFIG, complaints
from .._files.hub import CONFIG
from .._files.tokenizer import TOKENIZER, TOKENIZER_CONFIG, Tokenizer
from .._transformers.fast_path import cache_keyword, parameters_of
from .._transformers.inner_models import suits_fixed_cache
from .extra_files import text_files
from .step import Step

_PROBE = "  It 's a test , isn't it ?\n\tNa\u00efve \u7a7a 1234 \U0001f600 "


def tokenizer_differences(tokenizer: Any) -> Iterator[str]:
    """A tokenizer's class may have code of its own, which only trying it shows."""
    if tokenizer is None:
        return
    name, files = type(tokenizer).__name__, text_files(tokenizer)
    if not files:
        yield f"{name} has no {TOKENIZER} form, so an exported file takes token ids only"
        return
    ours = Tokenizer({file: text.encode() for file, text in files.items()}.get)
    added = [str(token) for token in tokenizer.added_tokens_decoder.values()]
    for text in (_PROBE, f"a {' b'.join(added)} c"):
        try:
            ids = tokenizer.encode(text)
        except Exception:  # a vocabulary need not cover the text, and no narrower kind is raised
            continue
        if ours.encode(text) != ids or ours.decode(ids) != tokenizer.decode(ids, True):
            yield f"{name} has code of its own for some text, which an exported file lacks"
            return


def token_differences(model: Any, tokenizer: Any) -> Iterator[str]:
    """What, apart from the generation config, may give an exported file other tokens."""
    yield from tokenizer_differences(tokenizer)
    if not suits_fixed_cache(model):
        yield f"Transformers does not vouch for {type(model).__name__} on a cache of fixed size"
    config = model.config.get_text_config()
    for key, looks_ahead in (
        ("is_causal", [False]),
        ("use_bidirectional_attention", [True, "all"]),
    ):
        if getattr(config, key, None) in looks_ahead:
            yield f"{CONFIG}: in an exported file, {key} holds only within pieces of 512 tokens"


def _agrees_with_eager(model: Any, step: Step, padding: int) -> bool:
    """On a prompt and then a lone token."""
    ids = torch.arange(3, 19)[None]
    _, mask, _, positions, *buffers = step.first_inputs(ids, room=8)
    mask[:, :padding] = False
    keyword = str(cache_keyword(model))
    cache = None if step.layout.holder else DynamicCache(config=model.config)
    window = step.cache_window(model) or ids.shape[1]
    tolerance = max(1e-3, 8 * torch.finfo(model.dtype).eps)
    for start, end in ((0, 15), (15, 16)):
        tokens, places = ids[:, start:end], positions[:, start:end]
        slots, written = torch.arange(mask.shape[1]), buffers
        visible = mask & (slots < end) & (slots > start - window)
        if step.exact_capacity:
            visible, written = visible[:, :end], step.layout.cut_to(end, buffers)
        inputs = tokens, visible, torch.tensor(start), places, *written
        (got,) = step.trace.module(*step.held, *inputs)
        # Without attention, a model takes a mask for its new tokens alone.
        own = mask[:, 0 if any(step.layout.layers) else start : end].long()
        given = {keyword: cache, "attention_mask": own} | (
            {"position_ids": places} if "position_ids" in parameters_of(model) else {}
        )
        output = model(tokens, **given, use_cache=True, return_dict=True)
        wanted, cache = output.logits[:, -1], output.get(keyword, cache)
        if (got[:, -1] - wanted).abs().max() > tolerance * wanted.abs().max():
            return False
    return True


def try_fixed_cache(model: Any, step: Step) -> list[str]:
    """Some models take the cache's spare room for tokens, or treat a lone token otherwise, and
    trace without an error. Transformers vouches for those that it flags. Returns what to warn of,
    and raises if the logits would be wrong."""
    name = type(model).__name__
    if model._can_compile_fullgraph or model.device.type == "meta" or not cache_keyword(model):
        return []
    if model.config.is_encoder_decoder:
        raise ValueError(f"Transformers does not vouch for {name} on a cache of fixed size")
    with torch.no_grad():
        if _agrees_with_eager(model, step, padding=0):
            return []
        # Transformers builds no mask for a batch without padding, which some code overlooks.
        if _agrees_with_eager(model, step, padding=1):
            return [
                f"{name} gives other logits in Transformers when a batch has no padding; an "
                "exported file always gives those of a padded batch"
            ]
    raise ValueError(
        f"{name} gives other logits with a cache of fixed capacity, so it cannot be exported"
    )


def differences(model: Any, tokenizer: Any) -> Iterator[str]:
    """A line for each thing that the checkpoint asks for, and an exported file would not do."""
    yield from token_differences(model, tokenizer)
    config = json.loads(model.generation_config.to_json_string())
    for line in complaints(config, model.config.get_text_config().vocab_size):
        yield f"{GENERATION_CONFIG}: {line}"
    if config.get("stop_strings") and not hasattr(tokenizer, "backend_tokenizer"):
        yield f"{GENERATION_CONFIG}: stop_strings needs a tokenizer, so pass stop_strings=None"
    for key in ("response_schema", "response_template"):
        if getattr(tokenizer, key, None):
            yield f"{TOKENIZER_CONFIG}: {key} is not honoured: an answer is given as plain text"
