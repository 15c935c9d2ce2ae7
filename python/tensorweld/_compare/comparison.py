"""A checkpoint under several schemes: loading, compiling and measuring each."""

import math
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from .._checkpoints.loading import load_config, load_decoder, require_tokenizer, weightless_model
from .._checkpoints.quant_experts import projections_of
from .._checkpoints.quant_linear import QuantLinear
from .._compile import api
from .._files.hub import Checkpoint
from .._options import Options
from .accuracy import WINDOW, accuracies, token_windows
from .speed import speeds


class Text(NamedTuple):
    name: str
    content: str


class Setting(NamedTuple):
    options: Options  # as flags give them, with the scheme
    calibrates: bool

    @property
    def scheme(self) -> str | None:
        return next(iter(self.options.get("quantize", ())), None)


def _linear_weights(model: Any) -> int:
    """Those that are packed: of linear layers, routers and experts, and of a tied head."""
    count = 0
    for module in model.modules():
        if stacks := projections_of(module):
            count += sum(getattr(module, name).numel() for name in stacks)
        elif not isinstance(module, torch.nn.Embedding):
            weight = getattr(module, "weight", None)
            count += weight.numel() if isinstance(weight, Tensor) and weight.dim() == 2 else 0
    return count


def _load_floats(checkpoint: Checkpoint, dtype: torch.dtype | str) -> Any:
    model = load_decoder(checkpoint, dtype)
    if any(isinstance(module, QuantLinear) for module in model.modules()):
        raise ValueError(f"{checkpoint} is quantised already, and a comparison starts from floats")
    return model


def _windows(tokenizer: Any, text: Text, count: int, length: int) -> Tensor:
    try:
        return token_windows(tokenizer, text.content, count, length)
    except ValueError as error:
        raise ValueError(f"{text.name} is too short: {error}") from None


def _progress(items: Any, stage: str) -> Any:
    return tqdm(items, stage, leave=False, disable=None)


def _compiled(model: Any, setting: Setting, prompts: Sequence[Tensor]) -> Any:
    options = {**setting.options, "quantize": setting.scheme}
    return api.compile(model, **options, **({"calibration": prompts} if setting.calibrates else {}))


def compare(
    checkpoint: Checkpoint,
    dtype: str,
    settings: Sequence[Setting],
    text: Text,
    *,
    calibration: Text | None,
    window_count: int,
    rounds: int,
) -> dict[str, Any]:
    """As `--json` prints it, with a row for each of the `settings`."""
    whole = weightless_model(checkpoint).config if checkpoint.gguf_file else load_config(checkpoint)
    config, tokenizer = whole.get_text_config(), require_tokenizer(checkpoint)
    length = min(WINDOW, getattr(config, "max_position_embeddings", None) or WINDOW)
    windows = _windows(tokenizer, text, window_count, length)
    if len(windows) < window_count:
        warnings.warn(
            f"{text.name} fills only {len(windows)} of {window_count} windows", stacklevel=2
        )
    prompts = []
    if calibration:
        ids = tokenizer(calibration.content, return_tensors="pt", verbose=False)["input_ids"]
        prompts = list(ids.split(length, 1))

    model = _load_floats(checkpoint, dtype)
    if (largest := int(windows.max())) >= model.get_input_embeddings().weight.shape[0]:
        raise ValueError(
            f"{checkpoint}: its tokenizer gives the id {largest}, which the model lacks"
        )
    models = [_compiled(model, s, prompts) for s in _progress(settings, "compiling")]
    reference = model if model.dtype == torch.float32 else _load_floats(checkpoint, torch.float32)
    measured = accuracies(models, reference, _progress(windows, "accuracy"))
    del reference
    facts = [api.stats(each) for each in models]
    timed = speeds(models, windows[0], _progress(range(1 + rounds), "speed")) if rounds else None

    weights = _linear_weights(model)
    rows = [
        {
            "scheme": setting.scheme or "none",
            "packed_bytes": facts[index].packed_bytes,
            "bits_per_weight": 8 * facts[index].packed_bytes / weights,
            **{key: _finite(getattr(measured[index], key)) for key in ("kl", "top1", "perplexity")},
            "prefill": timed[index].prefill if timed else None,
            "decode": timed[index].decode if timed else None,
        }
        for index, setting in enumerate(settings)
    ]
    return {
        "model": str(checkpoint),
        "dtype": str(model.dtype).removeprefix("torch."),
        "kernel_set": facts[0].kernel_set,
        "threads": facts[0].threads,
        "text": text.name,
        "windows": len(windows),
        "window_tokens": length,
        "reference_perplexity": _finite(measured[0].reference_perplexity),
        "rows": rows,
    }


def _finite(number: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return number if math.isfinite(number) else None
