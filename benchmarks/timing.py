"""Timing engines in turns, so that a busy machine slows all alike."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

PREFILL_TOKENS = 512
DECODE_PROMPT, DECODE_TOKENS = 32, 32


@dataclass
class Contender:
    """`step` is a model's forward; `new_cache` makes a cache with room for that many tokens."""

    step: Callable[..., Any]
    new_cache: Callable[[int], Any]
    prompt_step: Callable[..., Any] | None = None  # for the untimed prompt before decoding


def _feed(step: Callable[..., Any], cache: Any, start: int, count: int) -> None:
    positions = torch.arange(start, start + count)[None]
    step(
        input_ids=positions + 1,
        position_ids=positions,
        past_key_values=cache,
        use_cache=True,
        logits_to_keep=1,
    )


def prefill_speed(engine: Contender, tokens: int = PREFILL_TOKENS) -> float:
    cache = engine.new_cache(tokens)
    start = time.perf_counter()
    _feed(engine.step, cache, 0, tokens)
    return tokens / (time.perf_counter() - start)


def decode_speed(engine: Contender) -> float:
    cache = engine.new_cache(DECODE_PROMPT + DECODE_TOKENS)
    _feed(engine.prompt_step or engine.step, cache, 0, DECODE_PROMPT)
    start = time.perf_counter()
    for position in range(DECODE_PROMPT, DECODE_PROMPT + DECODE_TOKENS):
        _feed(engine.step, cache, position, 1)
    return DECODE_TOKENS / (time.perf_counter() - start)


@torch.no_grad()
def in_turns(
    engines: Mapping[str, Contender], measure: Callable[[Contender], float], rounds: int
) -> dict[str, list[float]]:
    """Tokens per second in each round, after one round that compiles and warms."""
    speeds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(1 + rounds):
        for name, engine in engines.items():
            speeds[name].append(measure(engine))
    return {name: values[1:] for name, values in speeds.items()}


def median_ratio(ours: list[float], theirs: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


def figure(value: float) -> str:
    return f"{value:.3g}" if value < 100 else f"{value:.0f}"


def title(options: dict[str, Any]) -> str:
    others = [f"`{key}={value}`" for key, value in options.items() if key != "quantize"]
    return ", ".join([f"`{options['quantize']}`", *others]) if options else "bf16"


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else 'unknown processor'}, {torch.get_num_threads()} threads"
