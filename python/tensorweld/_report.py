"""What the compiler did, gathered over all the graphs that a call ran."""

import json
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Miss:
    """A rewrite that nearly happened, `count` times and for one reason. Where `matched` is all
    of the pattern's `statements`, the rewrite itself was refused."""

    rule: str
    reason: str
    source: str | None
    count: int = 1
    matched: int = 0
    statements: int = 0


@dataclass
class Report:
    """`formed` counts an operator even if a later rewrite absorbed it. `fallbacks` counts the
    operators left to PyTorch, and `fired` the rewrites by rule. `unknown` counts the calls
    of custom operators that no rule knows, where a graph is rewritten in place. What is not there
    counts 0."""

    formed: Counter[str] = field(default_factory=Counter)
    fallbacks: Counter[str] = field(default_factory=Counter)
    misses: list[Miss] = field(default_factory=list)
    rewrite_ms: float = 0.0
    fired: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter, kw_only=True)
    _pages: list[Callable[[], str]] = field(default_factory=list, repr=False, compare=False)

    def html(self, graph: int = 0) -> str:
        """One self-contained page that shows a layer before and after each pass. A call with graph
        breaks has a page for each of its graphs."""
        if not self._pages:
            raise ValueError("no graph was compiled; for a PassManager's page, give it html=FILE")
        return self._pages[graph]()

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_pages": []}

    def __str__(self) -> str:
        def tallies(counts: Counter[str]) -> str:
            return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"

        lines = [f"formed: {tallies(self.formed)}", f"fallbacks: {tallies(self.fallbacks)}"]
        if self.unknown:
            lines.append(f"unknown: {tallies(self.unknown)}")
        for miss in self.misses:
            place = f" at {json.dumps(miss.source, ensure_ascii=False)}" if miss.source else ""
            lines.append(f"missed: {miss.count} {miss.rule}{place}: {miss.reason}")
            if miss.matched < miss.statements:
                lines[-1] += f" ({miss.matched} of {miss.statements} operators matched)"
        return "\n".join(lines)


def parse_report(text: str, page: Callable[[], str] | None = None) -> Report:
    fields = json.loads(text)
    formed, fallbacks, fired = (Counter(fields[key]) for key in ("formed", "fallbacks", "fired"))
    misses = [Miss(**miss) for miss in fields["misses"]]
    pages, unknown = [page] if page else [], Counter(fields.get("unknown", {}))
    return Report(formed, fallbacks, misses, fields["rewrite_ms"], fired, pages, unknown=unknown)


def add_up(reports: Iterable[Report], total: Report) -> None:
    misses: Counter[Miss] = Counter()
    for report in reports:
        total.formed += report.formed
        total.fallbacks += report.fallbacks
        total.fired += report.fired
        total.unknown += report.unknown
        total.rewrite_ms += report.rewrite_ms
        total._pages += report._pages
        for miss in report.misses:
            misses[replace(miss, count=1)] += miss.count
    total.misses = [replace(miss, count=count) for miss, count in misses.items()]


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
    add_up(reports.values(), total)


def record(graph: Hashable, make_report: Callable[[], Report]) -> None:
    reports = _recorded.get()
    if reports is not None and graph not in reports:
        reports[graph] = make_report()
