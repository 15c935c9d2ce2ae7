"""Prints the speeds that the other benchmarks have stored as one table, and plots them.

A later result replaces an earlier one of the same work. `make bench` starts without any.
"""

import argparse
import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path

from timing import figure, median_ratio

FOLDER = Path("build/bench")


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


def _path() -> Path:
    FOLDER.mkdir(parents=True, exist_ok=True)
    return FOLDER / "results.jsonl"


def store(result: Result) -> None:
    """It takes the place of an earlier result of the same work."""
    print(f"{result.shape}, {result.work}, against {result.against}: {result.cell()}", flush=True)
    with _path().open("a") as file:
        print(json.dumps(asdict(result)), file=file)


def stored() -> dict[tuple[str, str], dict[str, Result]]:
    """By the work and what it is held against, and then by shape."""
    rows: dict[tuple[str, str], dict[str, Result]] = {}
    for line in _path().read_text().splitlines():
        result = Result(**json.loads(line))
        rows.setdefault((result.work, result.against), {})[result.shape] = result
    return rows


def _targets(row: dict[str, Result]) -> str:
    return ", ".join(dict.fromkeys(f"{each.target:g}" for each in row.values() if each.target))


def print_table(rows: dict[tuple[str, str], dict[str, Result]], shapes: list[str]) -> None:
    print(f"| Work | Against | Target | {' | '.join(shapes)} |")
    print("|---|---|--:|" + "--:|" * len(shapes))
    for (work, against), row in rows.items():
        cells = [row[shape].cell() if shape in row else "" for shape in shapes]
        print(f"| {work} | {against} | {_targets(row)} | {' | '.join(cells)} |")


def plot(rows: dict[tuple[str, str], dict[str, Result]], shapes: list[str], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = {key: row for key, row in rows.items() if _targets(row)}
    figure = Figure(figsize=(8, 1 + 0.33 * len(rows)), layout="constrained")
    axes, height = figure.subplots(), 0.8 / len(shapes)
    for index, shape in enumerate(shapes):
        bars = [
            (line + (index + 0.5) * height - 0.4, row[shape])
            for line, row in enumerate(rows.values())
            if shape in row
        ]
        places = [place for place, _ in bars]
        axes.barh(places, [result.ratio for _, result in bars], height, label=shape)
        targets = [result.target or 0 for _, result in bars]
        marks = axes.scatter(targets, places, marker="|", color="black", zorder=3)
    marks.set_label("target")
    labels = [f"{work} / {against}".replace("`", "") for work, against in rows]
    axes.set_yticks(range(len(rows)), labels, parse_math=False)
    axes.set_ylim(len(rows) - 0.5, -0.5)
    axes.set_xlabel("tensorweld's speed, as a multiple")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plot", type=Path, default=FOLDER / "speed.png")
    arguments = parser.parse_args()
    if not _path().exists():
        parser.error("there are no results yet: run against_llama.py or from_python.py")
    rows = stored()
    shapes = list(dict.fromkeys(shape for row in rows.values() for shape in row))
    print_table(rows, shapes)
    plot(rows, shapes, arguments.plot)


if __name__ == "__main__":
    main()
