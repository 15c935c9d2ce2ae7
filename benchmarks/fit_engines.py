"""Holds the built-in engines against published runs of serving, and fits their constants.

Each model is left out of the fit in turn, and the table has its errors. No constant belongs to a
model. Each engine's are drawn towards the mean of the three, and that towards a first guess.
"""

import argparse
import csv
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tensorweld import Estimator

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "benchmarks" / "measurements"
MARK = "# From 'benchmarks/fit_engines.py --write', like all below.\n"
ENGINES, FITTED_DEVICE = ("vllm", "sglang", "trtllm"), "b200"

GUESSES = dict(
    kernel_us=3, collective_us=10, matrix_speed=1.2, memory_speed=1, attention_speed=1,
    cache_speed=1, expert_speed=0.5, expert_memory_speed=0.9, link_speed=0.7, expert_tile=16,
    routing_skew=1.5, step_us=500, sequence_us=10, eager_kernel_us=50, request_ms=15,
)  # fmt: skip
DEVICE_GUESSES = dict(matrix_efficiency=0.5, memory_efficiency=0.8)
OWN, KEYS = len(GUESSES), [*GUESSES, *DEVICE_GUESSES]

# The pull on the logarithm of a shared constant and of an engine's departure from it, against the
# mean error; the weights of the errors in ttft and tpot; and the share of rows within an interval.
SHARED_PULL, OWN_PULL, WEIGHTS, COVERED = 0.004, 0.02, np.array([0.3, 1]), 0.8

Array = NDArray[np.float64]


class Runs:
    """The unknowns are logarithms: of the shared constants, and then of each engine's factors."""

    def __init__(self, folder: Path, stride: int) -> None:
        with open(DATA / "serving.csv", encoding="utf-8", newline="") as file:
            self.rows = list(csv.DictReader(file))[::stride]
        self.folder = folder
        self.models = np.array([row["model"] for row in self.rows])
        self.engines = np.array([ENGINES.index(row["engine"]) for row in self.rows])
        self.measured = np.log([[float(r["ttft_ms"]), float(r["tpot_ms"])] for r in self.rows])
        outputs = np.log([float(row["output"]) for row in self.rows])
        self.queued = self.measured[:, 0] > self.measured[:, 1] + outputs
        self.estimators = {name: Estimator(DATA / "configs" / name) for name in set(self.models)}

    def write(self, unknowns: Array, root: Path, errors: Array | None = None) -> None:
        shared = np.array([*GUESSES.values(), *DEVICE_GUESSES.values()]) * np.exp(
            unknowns[: len(KEYS)]
        )
        files = {
            f"devices/{FITTED_DEVICE}.device": dict(zip(DEVICE_GUESSES, shared[OWN:], strict=True))
        }
        for number, factors in enumerate(np.exp(unknowns[len(KEYS) :]).reshape(-1, OWN)):
            constants = dict(zip(GUESSES, shared[:OWN] * factors, strict=True))
            if errors is not None:
                bounds = np.nanquantile(abs(errors[self.engines == number]), COVERED, axis=0)
                constants |= zip(("ttft_error", "tpot_error"), np.expm1(bounds), strict=True)
            files[f"engines/{ENGINES[number]}.engine"] = constants
        for name, constants in files.items():
            head = (ROOT / name).read_text("utf-8").partition(MARK)[0]
            digits = 8 if errors is None else 3
            lines = (f"{k} = {float(f'{v:.{digits}g}'):.8g}\n" for k, v in constants.items())
            (root / name).parent.mkdir(exist_ok=True)
            (root / name).write_text(head + MARK + "".join(lines), "utf-8")

    def _estimate(self, row: dict[str, str]) -> list[float]:
        device = self.folder / "devices" / f"{row['device']}.device"
        found = self.estimators[row["model"]].serve(
            device if device.exists() else row["device"],
            self.folder / "engines" / f"{row['engine']}.engine",
            quantize=row["weights"],
            prompt_tokens=int(row["prompt"]),
            output_tokens=int(row["output"]),
            **{key: int(row[key]) for key in ("tp", "dp", "ep", "concurrency")},  # type: ignore[arg-type]
        )
        return [found.ttft_ms or np.nan, found.tpot_ms or np.nan]

    def errors(self, unknowns: Array) -> Array:
        """The logarithm of each estimate over its measurement; NaN if it is said not to fit."""
        self.write(unknowns, self.folder)
        order = np.random.default_rng(0).permutation(len(self.rows))  # an estimator has a lock
        estimates = np.empty_like(self.measured)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            estimates[order] = list(pool.map(self._estimate, (self.rows[i] for i in order)))
        return np.log(estimates) - self.measured

    def slopes(self, unknowns: Array, errors: Array) -> Array:
        """A row has one engine, so one trial gives the slopes of a constant for all three."""
        steps = 0.05 * np.eye(len(KEYS), len(unknowns))
        shared = np.stack([(errors - self.errors(unknowns - each)) / 0.05 for each in steps], -1)
        own = [shared[..., :OWN] * (self.engines == i)[:, None, None] for i in range(len(ENGINES))]
        slopes: Array = np.nan_to_num(np.concatenate([shared, *own], -1))
        return slopes

    def step(
        self, unknowns: Array, errors: Array, slopes: Array, fitted: NDArray[np.bool_]
    ) -> Array:
        """Towards the least mean absolute error."""
        weights = (fitted / fitted.sum())[:, None] * WEIGHTS * np.isfinite(errors)
        pulls = np.where(np.arange(len(unknowns)) < len(KEYS), SHARED_PULL, OWN_PULL)
        matrix, start = slopes.reshape(-1, len(unknowns)), np.nan_to_num(errors).ravel()
        move, damping = np.zeros_like(unknowns), 0.005
        for _ in range(30):
            scaled = matrix.T * (weights.ravel() / np.maximum(abs(start + matrix @ move), 0.02))
            normal = scaled @ matrix + np.diag(pulls + damping)
            move = -np.linalg.solve(normal, scaled @ start + pulls * unknowns)
        moved: Array = unknowns + move.clip(-0.7, 0.7)
        limits = -np.log(list(DEVICE_GUESSES.values())) - 0.05  # an efficiency stays below 1
        moved[OWN : len(KEYS)] = np.minimum(moved[OWN : len(KEYS)], limits)
        return moved

    def descend(
        self, unknowns: Array, errors: Array, slopes: Array, fitted: NDArray[np.bool_], steps: int
    ) -> tuple[Array, Array]:
        for _ in range(steps):
            unknowns = self.step(unknowns, errors, slopes, fitted)
            errors = self.errors(unknowns)
        return unknowns, errors

    def fit(self, rounds: int) -> tuple[Array, Array, Array]:
        """The unknowns and the errors of all rows, and each model's errors when it is left out.
        Each of those fits sets out from the first, with its slopes."""
        unknowns = np.zeros(len(KEYS) + OWN * len(ENGINES))
        errors = self.errors(unknowns)
        for _ in range(rounds):
            slopes = self.slopes(unknowns, errors)
            unknowns, errors = self.descend(unknowns, errors, slopes, self.engines >= 0, 2)
        left_out = np.empty_like(errors)
        for own in (self.models == name for name in self.estimators):
            left_out[own] = self.descend(unknowns, errors, slopes, ~own, 4)[1][own]
        return unknowns, errors, left_out


def _cells(errors: Array) -> list[str]:
    """A run that is said not to fit counts as wrong by 100%."""
    means = np.nan_to_num(abs(np.expm1(errors)), nan=1).mean(0)
    return [f"{means[1]:.1%}", f"{means[0]:.1%}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants in their files")
    parser.add_argument("--stride", type=int, default=1, help="take every so many rows")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs = Runs(Path(folder), arguments.stride)
        unknowns, fitted, left_out = runs.fit(arguments.rounds)
    groups = {name: runs.models == name for name in sorted(runs.estimators)}
    groups |= {f"`{name}`": runs.engines == i for i, name in enumerate(ENGINES)}
    groups["All"] = runs.engines >= 0
    groups["Those that waited for less time than they decoded"] = ~runs.queued
    print("| Runs | Count | Left out: tpot | ttft | In the fit: tpot | ttft |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, own in groups.items():
        print(
            "|",
            " | ".join([name, str(own.sum()), *_cells(left_out[own]), *_cells(fitted[own])]),
            "|",
        )
    if arguments.write:
        runs.write(unknowns, ROOT, left_out)


if __name__ == "__main__":
    main()
