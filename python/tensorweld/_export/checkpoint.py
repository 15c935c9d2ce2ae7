"""Exporting a checkpoint: load, quantise, trace and write. Each stage is logged as it starts."""

import functools
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

from .._checkpoints.loading import (
    holds_encoder,
    load_encoder,
    load_generative,
    load_tokenizer,
    require_generative,
    weightless_model,
)
from .._checkpoints.quant_linear import CASTS_INPUT, hide_narrow_dtypes
from .._files.hub import Checkpoint
from .._options import Options, option_pairs
from .._transformers.fast_path import Untraceable
from . import archive
from .differences import differences, tokenizer_differences, try_fixed_cache
from .embedding import Embedding, read_pooling
from .extra_files import encoder_files, extra_files
from .quantising import quantise_model
from .step import Step

_CALIBRATION_LENGTH = 512  # the text is split into prompts of this many tokens

_log = logging.getLogger(__name__)


def _calibration_prompts(text: str, tokenizer: Any, model: Any) -> list[Any]:
    if tokenizer is None:
        raise ValueError("--calibration needs a tokenizer, and the model has none")
    positions = getattr(model.config, "max_position_embeddings", 2**31)
    length = min(_CALIBRATION_LENGTH, positions, tokenizer.model_max_length)  # RoBERTa skips some
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise ValueError("the calibration text has no tokens")
    return list(ids.split(length, 1))


def _tried_step(model: Any, **settings: bool) -> Step:
    """For the model as it was loaded: quantised activations would magnify harmless differences."""
    step = Step(model, **settings)
    for line in try_fixed_cache(model, step):
        warnings.warn(line, stacklevel=1)
    return step


def _quantised_step(model: Any, trace: Callable[..., Any], dtype: Any) -> Any:
    try:
        return trace(model)
    except Untraceable as error:
        if CASTS_INPUT not in str(error):
            raise
    hide_narrow_dtypes(model, dtype)
    return trace(model)


def export_checkpoint(
    checkpoint: Checkpoint,
    path: str,
    options: Options,
    *,
    dtype: str,
    with_weights: bool,
    all_logits: bool,
    calibration: str | None,
) -> None:
    is_encoder = holds_encoder(checkpoint)
    if is_encoder and (all_logits or not with_weights):
        raise ValueError(
            f"{checkpoint} is an encoder: --all-logits and --no-weights are for decoders"
        )
    if not is_encoder:
        require_generative(checkpoint)
    trace: Callable[..., Any] = functools.partial(Step, all_logits=all_logits)
    if is_encoder:
        pooling = read_pooling(checkpoint)
        trace = functools.partial(Embedding, pooling=pooling)
        if not pooling.is_stated:
            _log.info("the checkpoint names no pooling, so an embedding is its tokens' mean")
    load = load_encoder if is_encoder else load_generative if with_weights else weightless_model
    model = load(checkpoint, dtype)
    tokenizer = load_tokenizer(checkpoint) if with_weights else None
    if tokenizer is None and with_weights:
        _log.info("found no tokenizer, so the file will take token ids only")
    for line in tokenizer_differences(tokenizer) if is_encoder else differences(model, tokenizer):
        warnings.warn(line, stacklevel=1)
    first_trace = trace if is_encoder else functools.partial(_tried_step, all_logits=all_logits)
    if dict(option_pairs(options)).get(b"quantize", b"none") != b"none":
        _log.info("calibrating and quantising" if calibration else "quantising")
        prompts = _calibration_prompts(calibration, tokenizer, model) if calibration else []
        trace = functools.partial(_quantised_step, trace=trace, dtype=model.dtype)
        quantise_model(model, first_trace, options, prompts)
    else:
        trace = first_trace
    _log.info("tracing")
    step = trace(model)
    if is_encoder:
        files = encoder_files(model, step, tokenizer, pooling.max_length)
    else:
        files = extra_files(model, step, tokenizer)
    _log.info("writing %d nodes", len(step.trace.module.graph.nodes))
    archive.save(archive.exported_program(model, step), files, path)
    _log.info("wrote %s, %.1f MB", path, os.path.getsize(path) / 1e6)
