"""What `Estimator.serve` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Serving:
    """A deployment's estimate, with the keys of its JSON. What does not apply is None."""

    device: str
    engine: str
    quantize: str
    kv_cache: str
    tp: int
    dp: int
    ep: int
    pp: int
    prefill_tp: int | None
    devices: int
    prompt_tokens: int | None
    output_tokens: int | None
    concurrency: int | None
    rate: float | None
    fits: bool
    misfit: str | None
    weight_bytes: int
    capacity_bytes: int
    cache_tokens: int | None
    step_ms: float | None
    ttft_ms: float | None
    ttft_p50_ms: float | None
    ttft_p90_ms: float | None
    ttft_p99_ms: float | None
    ttft_low_ms: float | None
    ttft_high_ms: float | None
    tpot_ms: float | None
    tpot_p50_ms: float | None
    tpot_p90_ms: float | None
    tpot_p99_ms: float | None
    tpot_low_ms: float | None
    tpot_high_ms: float | None
    tokens_per_s: float | None
    tokens_per_s_per_device: float | None
    requests_per_s: float | None
    preemptions: int
    overloaded: bool
    flags: str
    notes: str | None
    _text: str = field(repr=False, compare=False)

    def __str__(self) -> str:
        return self._text.rstrip()
