"""A table of our speeds beside another's."""

import statistics
import sys
from dataclasses import dataclass

from timing import figure, median_ratio


@dataclass
class Result:
    """Our speed and another's, in each of some rounds that were taken in turns."""

    work: str
    shape: str
    against: str
    ours: list[float]
    theirs: list[float]
    target: float | None

    @property
    def ratio(self) -> float:
        return median_ratio(self.ours, self.theirs)

    @property
    def is_missed(self) -> bool:
        return self.target is not None and round(self.ratio, 2) < self.target

    def cell(self) -> str:
        ours, theirs = (statistics.median(each) for each in (self.ours, self.theirs))
        ratio = f"**{self.ratio:.2f}**" if self.is_missed else f"{self.ratio:.2f}"
        return f"{ratio} ({figure(ours)} / {figure(theirs)})"


class Table:
    """A row for each work and what it is held against, and a column for each shape."""

    def __init__(self) -> None:
        self._rows: dict[tuple[str, str], dict[str, Result]] = {}

    def add(self, result: Result) -> None:
        print(f"{result.shape}, {result.work}: {result.cell()}", file=sys.stderr)
        self._rows.setdefault((result.work, result.against), {})[result.shape] = result

    def show(self) -> None:
        shapes = list(dict.fromkeys(shape for row in self._rows.values() for shape in row))
        print(f"| Work | Against | Target | {' | '.join(shapes)} |")
        print("|---|---|--:|" + "--:|" * len(shapes))
        for (work, against), row in self._rows.items():
            targets = dict.fromkeys(f"{each.target:g}" for each in row.values() if each.target)
            cells = [row[shape].cell() if shape in row else "" for shape in shapes]
            print(f"| {work} | {against} | {', '.join(targets)} | {' | '.join(cells)} |")
