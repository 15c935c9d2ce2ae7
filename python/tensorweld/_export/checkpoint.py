"""Exporting a checkpoint: load, quantise, trace and write. Each stage is logged as it starts."""

import logging
import os
import warnings
from typing import Any

from .._checkpoints.loading import load_decoder, load_tokenizer, weightless_model
from .._files.hub import Checkpoint
from .._options import Options, option_pairs
from . import archive
from .differences import differences
from .extra_files import extra_files
from .quantising import quantise_model
from .step import Step

_CALIBRATION_LENGTH = 512  # the text is split into prompts of this many tokens

_log = logging.getLogger(__name__)


def _calibration_prompts(text: str, tokenizer: Any, model: Any) -> list[Any]:
    if tokenizer is None:
        raise ValueError("--calibration needs a tokenizer, and the model has none")
    length = min(_CALIBRATION_LENGTH, getattr(model.config, "max_position_embeddings", 2**31))
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    if not ids.numel():
        raise ValueError("the calibration text has no tokens")
    return list(ids.split(length, 1))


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
    model = (load_decoder if with_weights else weightless_model)(checkpoint, dtype)
    tokenizer = load_tokenizer(checkpoint) if with_weights else None
    if tokenizer is None and with_weights:
        _log.info("found no tokenizer, so the file will take token ids only")
    for line in differences(model, tokenizer):
        warnings.warn(line, stacklevel=1)
    if dict(option_pairs(options)).get(b"quantize", b"none") != b"none":
        _log.info("calibrating and quantising" if calibration else "quantising")
        prompts = _calibration_prompts(calibration, tokenizer, model) if calibration else []
        quantise_model(model, options, prompts)
    _log.info("tracing")
    step = Step(model, all_logits=all_logits)
    files = extra_files(model, step, tokenizer)
    _log.info("writing %d nodes", len(step.trace.module.graph.nodes))
    archive.save(archive.exported_program(model, step), files, path)
    _log.info("wrote %s, %.1f MB", path, os.path.getsize(path) / 1e6)
