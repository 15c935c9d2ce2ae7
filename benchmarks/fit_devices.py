"""Holds the built-in devices against published measurements; with --fit, finds their constants.

Every other row of a table is left out of the fit. A device has one set of constants for all cases.
"""

import argparse
import csv
import functools
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tensorweld import Estimator

DATA = Path(__file__).resolve().parent / "measurements"
MEAN_NEW_TOKENS = 64  # in the cache of a decode step that was timed over 128 of them
LEAST_BYTES = 1 << 20  # smaller all-reduces are noisy

Constants = dict[str, float]


@dataclass(frozen=True)
class Row:
    table: str
    device: str
    is_fitted: bool
    measured_ms: float
    estimate_ms: Callable[[str | Path], float]  # on a device, without any host's time
    is_beyond_cliff: bool = False  # a prefill that docs/estimates.md says is not modelled

    def error(self, estimate_ms: float, host_ms: float) -> float:
        step_ms = max(estimate_ms, host_ms if self.table == "Llama-2-70B, decode" else 0)
        return step_ms / self.measured_ms - 1


def _read(name: str) -> list[dict[str, str]]:
    with open(DATA / name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _timer(estimator: Estimator, **case: Any) -> Callable[[str | Path], float]:
    return lambda device: estimator.estimate(device, fusions=False, **case).device_ms


@functools.cache
def _all_reduce(ranks: int) -> Estimator:
    call = f"y = all_reduce(x, 0, {list(range(ranks))})"
    with tempfile.NamedTemporaryFile("w", suffix=".tw") as file:
        print(f"graph {{ symbol n  input x: f16[n]  {call}  return y }}", file=file, flush=True)
        return Estimator(file.name)


def load_rows() -> list[Row]:
    rows = []
    llama = Estimator(DATA / "llama2-70b.tw")
    for number, row in enumerate(_read("llama2_70b_steps.csv")):
        tp, batch, prompt = (int(row[key]) for key in ("tp", "batch", "prompt_tokens"))
        phases = {"prefill": (prompt, 0), "decode": (1, prompt + MEAN_NEW_TOKENS)}
        for phase, (tokens, context) in phases.items():
            timer = _timer(llama, tp=tp, batch=batch, tokens=tokens, context=context)
            measured = float(row[f"{phase}_ms"])
            is_large = tp == 8 and batch * tokens >= 4096
            rows.append(
                Row(
                    f"Llama-2-70B, {phase}",
                    row["device"],
                    number % 2 == 0,
                    measured,
                    timer,
                    is_large,
                )
            )

    large = [row for row in _read("all_reduce.csv") if int(row["bytes"]) >= LEAST_BYTES]
    for number, row in enumerate(large):
        sizes, per_host = {"n": int(row["bytes"]) // 2}, int(row["ranks_per_host"])
        timer = _timer(_all_reduce(int(row["ranks"])), sizes=sizes, ranks_per_host=per_host)
        is_fitted = (number + number // 4) % 2 == 0  # so that each of the four sizes is in both
        rows.append(Row("All-reduce", row["device"], is_fitted, float(row["median_ms"]), timer))

    qwen = Estimator(DATA / "qwen3-8b.tw")
    for row in _read("atlas_steps.csv"):  # fit_atlas.py fits that device
        if row["model"] != "qwen3-8b":
            continue
        case = {key: int(row[key]) for key in ("tp", "batch", "tokens", "context")}
        table = f"Qwen3-8B, {'prefill' if case['tokens'] > 1 else 'decode'}"
        rows.append(
            Row(
                table,
                row["device"],
                row["fitted"] == "1",
                float(row["step_ms"]),
                _timer(qwen, **case),
            )
        )
    return rows


def _mean_error(rows: Sequence[Row], estimates: Sequence[float], host_ms: float) -> float:
    return statistics.mean(abs(r.error(ms, host_ms)) for r, ms in zip(rows, estimates, strict=True))


def best_host_ms(rows: Sequence[Row], estimates: Sequence[float]) -> float:
    """The error is least at 0 or at one of the measurements."""
    candidates = [0.0] + [row.measured_ms for row in rows if row.table == "Llama-2-70B, decode"]
    return min(candidates, key=lambda host_ms: _mean_error(rows, estimates, host_ms))


def errors(rows: Sequence[Row], device: str | Path) -> tuple[list[float], float]:
    """Each row's, and the host's time that suits the fitted rows."""
    estimates = {row: row.estimate_ms(device) for row in rows}
    fitted = [row for row in rows if row.is_fitted]
    host_ms = best_host_ms(fitted, [estimates[row] for row in fitted])
    return [row.error(estimates[row], host_ms) for row in rows], host_ms


# Fitting

_KERNELS = "matrix_efficiency = {matrix}\nmemory_efficiency = {memory}\nlaunch_us = {launch}\n"
_NVLINK = (
    "link {{ devices = 8  gb_s = %d  latency_us = 0.5  efficiency = {link}  startup_us = {startup}"
    " }}\n"
)
_NETWORK = (
    "link {{ gb_s = 25  latency_us = 2  efficiency = {network}  startup_us = {startup}"
    "  rail_mb = {rail} }}"
)

# Where each starts, and the most that is physical. Without a limit, the launch would also take up
# the serving software's time, and then overstate what fusions gain.
_RANGES = dict(
    matrix=(0.7, 1), memory=(0.7, 0.9), launch=(5, 10),
    link=(0.7, 1), startup=(20, 1e3), network=(0.7, 1), rail=(1, 1e3),
)  # fmt: skip

# What is fitted, as the lines that it changes in each device's file.
TEMPLATES = {
    "a100-80gb": _KERNELS + _NVLINK % 300 + _NETWORK,
    "h100-80gb": _KERNELS + _NVLINK % 450,
}


def _minimise(loss: Callable[[Constants], float], start: Constants) -> Constants:
    """Scales one constant at a time, or two together, by ever smaller factors."""
    moves = [{key: sign} for key in start for sign in (1, -1)]
    moves += [{a: s, b: s} for a in start for b in start if a < b for s in (1, -1)]
    best, least = start, loss(start)
    for factor in (1.5, 1.2, 1.08, 1.03, 1.01):
        improved = True
        while improved:
            improved = False
            for move in moves:
                scaled = {k: min(best[k] * factor**s, _RANGES[k][1]) for k, s in move.items()}
                trial = best | {key: float(f"{value:.3g}") for key, value in scaled.items()}
                if (value := loss(trial)) < least:
                    best, least, improved = trial, value, True
    return best


def fit(name: str, rows: Sequence[Row], file: Path) -> str:
    """The links are fitted to the all-reduces, and the rest to whole steps, in turns."""
    template = TEMPLATES[name]
    constants: Constants = {key: r[0] for key, r in _RANGES.items() if f"{{{key}}}" in template}

    def loss(chosen: Sequence[Row], changes: Constants) -> float:
        file.write_text(f'like = "{name}"\n' + template.format(**constants | changes))
        return statistics.mean(map(abs, errors(chosen, file)[0]))

    for of_links in (True, False, True, False):
        chosen = [r for r in rows if r.is_fitted and (r.table == "All-reduce") == of_links]
        links = ("link", "startup", "network", "rail")
        start = {key: value for key, value in constants.items() if (key in links) == of_links}
        if chosen:
            constants |= _minimise(functools.partial(loss, chosen), start)
    return template.format(**constants)


def _percent(values: Sequence[float]) -> str:
    return f"{statistics.mean(map(abs, values)):.1%} ({len(values)})" if values else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fit", choices=TEMPLATES, help="print the constants for its file")
    parser.add_argument("--rows", action="store_true", help="print each row's error too")
    arguments = parser.parse_args()
    by_device: dict[str, list[Row]] = {}
    for row in load_rows():
        by_device.setdefault(row.device, []).append(row)
    if arguments.fit:
        with tempfile.TemporaryDirectory() as folder:
            print(fit(arguments.fit, by_device[arguments.fit], Path(folder) / "trial.device"))
        return

    print("| Measurements | Device | In the fit (rows) | Left out | All | Worst row |")
    print("|---|---|--:|--:|--:|--:|")
    for name, rows in by_device.items():
        found, host_ms = errors(rows, name)
        for table in dict.fromkeys(row.table for row in rows):
            own = [(row, e) for row, e in zip(rows, found, strict=True) if row.table == table]
            parts = [[e for row, e in own if row.is_fitted in w] for w in ([1], [0], [0, 1])]
            label = f"{table}, `--host-ms {host_ms}`" if table == "Llama-2-70B, decode" else table
            cells = [label, f"`{name}`", *map(_percent, parts), f"{max(parts[2], key=abs):+.0%}"]
            print("|", " | ".join(cells), "|")
            if arguments.rows:
                print(*(f"{row.measured_ms:g} ms: {e:+.0%}" for row, e in own), sep=", ")


if __name__ == "__main__":
    main()
