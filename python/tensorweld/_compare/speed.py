"""The speed of models, taken in turns so that a busy machine slows all alike."""

import statistics
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .accuracy import last_logits

DECODE_PROMPT, DECODE_TOKENS = 32, 32


class Speed(NamedTuple):
    """In tokens per second."""

    prefill: float
    decode: float


def _speed(model: Any, ids: Tensor) -> Speed:
    start = time.perf_counter()
    last_logits(model, ids, 1, use_cache=True)
    prefill = len(ids) / (time.perf_counter() - start)

    prompt_length = min(DECODE_PROMPT, len(ids) // 2)
    steps = ids[prompt_length:][:DECODE_TOKENS].view(-1, 1, 1)
    output = model(input_ids=ids[None, :prompt_length], use_cache=True)
    if (cache := getattr(output, "past_key_values", None)) is None:
        raise ValueError("the model returns no past_key_values, so its decoding cannot be timed")
    start = time.perf_counter()
    for token in steps:
        cache = model(input_ids=token, past_key_values=cache, use_cache=True).past_key_values
    return Speed(prefill, len(steps) / (time.perf_counter() - start))


@torch.no_grad()
def speeds(models: Sequence[Any], ids: Tensor, rounds: Iterable[object]) -> list[Speed]:
    """Each model's medians on one window. The first of the rounds only compiles and warms."""
    timed = [[_speed(model, ids) for model in models] for _ in rounds][1:]
    return [
        Speed(*map(statistics.median, zip(*own, strict=True))) for own in zip(*timed, strict=True)
    ]
