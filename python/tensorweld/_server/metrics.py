"""What /metrics says, for Prometheus."""

from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from .._files.generator import GeneratorStats

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)

# By the field of the generator's statistics.
_GAUGES = {
    "running": ("sequences_running", "Sequences in the batch"),
    "waiting": ("sequences_waiting", "Sequences in the queue, or preempted"),
    "budget_bytes": ("kv_cache_budget_bytes", "The KV cache's budget"),
    "used_bytes": ("kv_cache_used_bytes", "The pages of running sequences"),
    "held_bytes": ("kv_cache_held_bytes", "Those pages, and the prefixes that are kept"),
}
_COUNTERS = {
    "steps": ("steps", "Runs of the model"),
    "prompt_tokens": ("prompt_tokens", "Tokens of prompts"),
    "cached_tokens": ("cached_tokens", "Tokens of prompts that were reused"),
    "new_tokens": ("generated_tokens", "Tokens of answers"),
    "guesses": ("guessed_tokens", "Tokens that were guessed ahead"),
    "right_guesses": ("accepted_tokens", "Guesses that were right"),
    "preemptions": ("preemptions", "Times that a sequence was set aside"),
}


class Metrics(Collector):
    def __init__(self, stats: Callable[[], GeneratorStats] | None = None) -> None:
        self._stats = stats
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Counter(
            "tensorweld_requests", "Requests, by their outcome", ["status"], registry=self.registry
        )
        self.first_token = self._histogram("time_to_first_token", "From arrival to the first token")
        self.duration = self._histogram("request_duration", "From arrival to the last token")

    def _histogram(self, name: str, text: str) -> Histogram:
        return Histogram(
            f"tensorweld_{name}_seconds", text, buckets=_SECONDS, registry=self.registry
        )

    def collect(self) -> Iterator[Metric]:
        if self._stats is None:
            return
        stats = self._stats()
        for family, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for field, (name, text) in table.items():
                yield family(f"tensorweld_{name}", text, getattr(stats, field))
