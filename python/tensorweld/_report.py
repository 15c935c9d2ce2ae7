"""What the compiler did, gathered over all the graphs that a call ran."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Miss:
    """A rule whose whole pattern was found, but which was refused `count` times for one reason."""

    rule: str
    reason: str
    source: str | None
    count: int = 1


@dataclass
class Report:
    """`formed` counts an operator even if a later rewrite absorbed it. `fallbacks` counts the
    operators left to PyTorch. An operator that is in neither counts 0."""

    formed: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    misses: list[Miss] = field(default_factory=list)
    rewrite_ms: float = 0.0

    def __str__(self) -> str:
        def tallies(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"

        lines = [f"formed: {tallies(self.formed)}", f"fallbacks: {tallies(self.fallbacks)}"]
        for miss in self.misses:
            place = f" at {json.dumps(miss.source, ensure_ascii=False)}" if miss.source else ""
            lines.append(f"missed: {miss.count} {miss.rule}{place}: {miss.reason}")
        return "\n".join(lines)


def parse_report(text: str) -> Report:
    fields = json.loads(text)
    misses = [Miss(**miss) for miss in fields["misses"]]
    return Report(
        Counter(fields["formed"]), Counter(fields["fallbacks"]), misses, fields["rewrite_ms"]
    )


def _add_up(reports: Iterable[Report], total: Report) -> None:
    misses: Counter[tuple[str, str, str | None]] = Counter()
    for report in reports:
        total.formed += report.formed
        total.fallbacks += report.fallbacks
        total.rewrite_ms += report.rewrite_ms
        for miss in report.misses:
            misses[miss.rule, miss.reason, miss.source] += miss.count
    total.misses = [Miss(*key, count) for key, count in misses.items()]


_recorded: ContextVar[dict[Hashable, Report] | None] = ContextVar("recorded", default=None)


@contextmanager
def recording() -> Iterator[Report]:
    """On leaving, the report covers each graph that ran within, once, as it first ran."""
    total = Report()
    reports: dict[Hashable, Report] = {}
    token = _recorded.set(reports)
    try:
        yield total
    finally:
        _recorded.reset(token)
    _add_up(reports.values(), total)


def record(graph: Hashable, make_report: Callable[[], Report]) -> None:
    reports = _recorded.get()
    if reports is not None and graph not in reports:
        reports[graph] = make_report()
