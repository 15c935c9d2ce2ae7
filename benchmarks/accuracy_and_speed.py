"""The schemes int8 and int4, and llama.cpp's own files, beside ik_llama.cpp on real models.

It prints a Markdown table, and can draw KL against speed. The two kinds of work can be done apart,
since only the speeds need a quiet machine. Their results and all files stay in build/bench: delete
those of tensorweld after a change.
"""

import argparse
import functools
import itertools
import json
import statistics
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import TEXTS, Contender, Llama, Model, OpenVino, Ours
from exported import file_for
from timing import figure, median_ratio, processor

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
WORKS = ("prefill", "decode")

Results = dict[str, dict[str, dict[str, Any]]]  # by model, then by engine and setting


class Match(NamedTuple):
    """The most of the peer's KL and bytes, and the least of its speeds, that ours should have."""

    file_type: str
    divergence: float
    size: float | None
    prefill: float
    decode: float


MATCHES = {
    "int8": Match("Q8_0", 1, 1, 2.5, 1.3),
    "int4": Match("IQ4_NL", 0.8, 1, 2, 1.25),
    "Q8_0": Match("Q8_0", 1.1, None, 1, 1),
    "Q4_K_M": Match("Q4_K_M", 1.1, None, 1, 1),
}


def contenders_for(model: Model, openvino: Path | None, only: list[str] | None) -> list[Contender]:
    found: list[Contender] = [Ours(model, setting) for setting in MATCHES]
    found += [Llama(model, each) for each in dict.fromkeys(m.file_type for m in MATCHES.values())]
    found += [OpenVino(model, each, openvino) for each in ("int8", "int4") if openvino]
    return [
        each for each in found if f"{each.engine} {each.setting}".startswith(tuple(only or [""]))
    ]


def measure_accuracy(contenders: list[Contender], rows: dict[str, dict[str, Any]]) -> None:
    while contenders:
        each = contenders.pop()  # and with it its memory
        row = rows.setdefault(f"{each.engine} {each.setting}", {})
        row |= {kind: each.divergence(kind) for kind in TEXTS} | {"bytes": each.weight_bytes()}
        print(each.engine, each.setting, row, file=sys.stderr)


def measure_speeds(
    contenders: list[Contender], rows: dict[str, dict[str, Any]], count: int
) -> None:
    """An engine's figure for each work is that of its better variant."""
    rounds = [[each.speeds() for each in contenders] for _ in range(count)]
    for row, work in itertools.product(rows.values(), WORKS):
        row.pop(work, None)  # speeds compare only within a run
    for each, own in zip(contenders, zip(*rounds, strict=True), strict=True):
        for which, work in enumerate(WORKS):
            variants = ([pair[which] for pair in variant] for variant in zip(*own, strict=True))
            row = rows.setdefault(f"{each.engine} {each.setting}", {})
            row[work] = max(variants, key=statistics.median)
            print(each.engine, each.setting, work, *map(figure, row[work]), file=sys.stderr)


def _cells(row: dict[str, Any], peer: dict[str, Any] | None, match: Match | None) -> list[str]:
    cells = [f"{row[kind]:.4f}" for kind in TEXTS] + [f"{row['bytes'] / 1e6:.1f}"]
    cells += [figure(statistics.median(row[work])) for work in WORKS]
    if not (peer and match):
        return cells
    ratios = [row[key] / peer[key] for key in (*TEXTS, "bytes")]
    ratios += [median_ratio(row[work], peer[work]) for work in WORKS]
    most = [match.divergence] * len(TEXTS) + [match.size]
    missed = [bool(limit and r > limit) for r, limit in zip(ratios, most, strict=False)]
    missed += [ratios[-2] < match.prefill, ratios[-1] < match.decode]
    marked = (
        f"**{r:.2f}**" if miss else f"{r:.2f}" for r, miss in zip(ratios, missed, strict=True)
    )
    return [f"{cell} ({ratio})" for cell, ratio in zip(cells, marked, strict=True)]


def print_table(results: Results) -> None:
    print("| Model | Engine | Weights | KL, prose | KL, code | MB | Prefill | Decode |")
    print("|---|---|---|" + "--:|" * 5)
    for model, rows in results.items():
        for name in sorted(rows, key=lambda name: (not name.startswith(Ours.engine), name)):
            engine, setting = name.split()
            match = MATCHES[setting] if engine == Ours.engine else None
            peer = rows[f"{Llama.engine} {match.file_type}"] if match else None
            cells = [model.split("-")[-2], engine, setting, *_cells(rows[name], peer, match)]
            print(f"| {' | '.join(cells)} |")


def draw(results: Results, path: Path) -> None:
    import matplotlib.pyplot as plt

    styles = {Ours.engine: "C0o", Llama.engine: "C1s", OpenVino.engine: "C2^"}
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "font.size": 9}
    size = (9, 3 * len(results))
    sheet, grid = plt.subplots(len(results), 2, figsize=size, squeeze=False, layout="constrained")
    for (model, rows), pair in zip(results.items(), grid, strict=True):
        for work, axes in zip(WORKS, pair, strict=True):
            for name, row in rows.items():
                engine, setting = name.split()
                place = statistics.median(row[work]), statistics.mean(row[kind] for kind in TEXTS)
                axes.plot(*place, styles[engine], label=engine)
                axes.annotate(setting, place, (0, 5), textcoords="offset points", ha="center")
            axes.set(title=f"{model.rpartition('/')[2]}, {work}", yscale="log")
            axes.set(xlabel="tokens per second", ylabel="KL from fp32")
            axes.margins(0.15)
    marks, engines = grid[0, 0].get_legend_handles_labels()
    legend = dict(zip(engines, marks, strict=True))
    sheet.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=len(legend))
    sheet.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--openvino", type=Path, help="that of an environment with OpenVINO GenAI")
    parser.add_argument("--model", action="append", help="default: two sizes of SmolLM2")
    parser.add_argument("--work", action="append", choices=["accuracy", "speed", "nothing"])
    parser.add_argument(
        "--only", action="append", help="an engine, and perhaps a space and a setting"
    )
    parser.add_argument("--windows", type=int, default=4, help="of each text")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, metavar="FILE")
    arguments = parser.parse_args()
    works, kept = arguments.work or ["accuracy", "speed"], file_for("accuracy_and_speed.json")
    results: Results = json.loads(kept.read_text()) if kept.exists() else {}
    for name in arguments.model or MODELS:
        model, rows = (
            Model(name, arguments.llama_bin, arguments.windows),
            results.setdefault(name, {}),
        )
        contenders = functools.partial(contenders_for, model, arguments.openvino, arguments.only)
        if "accuracy" in works:
            measure_accuracy(contenders(), rows)
        if "speed" in works:
            measure_speeds(contenders(), rows, arguments.rounds)
        kept.write_text(json.dumps(results))
    if all(row.keys() >= {"bytes", *WORKS} for rows in results.values() for row in rows.values()):
        print(processor())
        print_table(results)
        if arguments.plot:
            draw(results, arguments.plot)


if __name__ == "__main__":
    with torch.no_grad():
        main()
