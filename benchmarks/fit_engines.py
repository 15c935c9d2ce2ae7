"""Holds the built-in engines against published runs of serving, and fits their constants.

Each model is left out of the fit in turn, and the table has its errors. Every fit sets out from the
same first guesses. No constant belongs to a model.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from fitting import (
    DATA,
    NUDGE,
    ROOT,
    Array,
    Mask,
    descend,
    lines_of,
    read_rows,
    relative,
    write_fitted,
)
from tensorweld import Estimator

ENGINES, FITTED_DEVICE = ("vllm", "sglang", "trtllm"), "b200"

GUESSES = dict(
    kernel_us=3, collective_us=10, matrix_speed=1.2, memory_speed=1, expert_efficiency=0.5,
    link_speed=0.7, expert_tile=16, routing_skew=1.5, step_us=500, sequence_us=10,
    eager_kernel_us=50, request_ms=15, half_width=256,
)  # fmt: skip
DEVICE_GUESSES = dict(matrix_efficiency=0.5, memory_efficiency=0.8)
FIRST = GUESSES | DEVICE_GUESSES

# The engines share most of their kernels, and each has run only some of the models, so a difference
# between engines would often be one between models. Only these constants may depart from the shared
# value, each against its pull. The hosts' code is the engines' own, and is drawn the least.
OWN_PULLS = dict(
    memory_speed=0.1, kernel_us=0.03, collective_us=0.03, step_us=0.01, sequence_us=0.01,
    eager_kernel_us=0.01, request_ms=0.01,
)  # fmt: skip
SHARED_PULL = 0.015
PULLS = np.array([SHARED_PULL] * len(FIRST) + [*OWN_PULLS.values()] * len(ENGINES))

WEIGHTS = np.array([0.4, 1])  # of the errors in ttft and tpot
COVERED = 0.8  # the share of left-out rows within an interval
SOFTWARE = ("model", "engine", "device", "weights")
SETTINGS = (*SOFTWARE, "tp", "dp", "ep", "prompt", "output", "concurrency")
STEPS, STEPS_TO_NEW_SLOPES = 6, 2


class Runs:
    """The unknowns are logarithms: of the shared constants over their guesses, and then of each
    engine's factors."""

    def __init__(self, folder: Path, stride: int) -> None:
        self.rows = read_rows("serving.csv")[::stride]
        self.folder = folder
        self.models = np.array([row["model"] for row in self.rows])
        self.engines = np.array([ENGINES.index(row["engine"]) for row in self.rows])
        self.measured = np.log([[float(r["ttft_ms"]), float(r["tpot_ms"])] for r in self.rows])
        outputs = np.log([float(row["output"]) for row in self.rows])
        self.queued = self.measured[:, 0] > self.measured[:, 1] + outputs
        self.estimators = {name: Estimator(DATA / "configs" / name) for name in set(self.models)}

    def write(self, unknowns: Array, root: Path, errors: Array | None = None) -> None:
        shared = {
            key: FIRST[key] * np.exp(each) for key, each in zip(FIRST, unknowns, strict=False)
        }
        digits = 8 if errors is None else 3
        device = {key: min(shared.pop(key), 1) for key in DEVICE_GUESSES}
        write_fitted(f"devices/{FITTED_DEVICE}.device", lines_of(device, digits), root)
        for number, factors in enumerate(np.exp(unknowns[len(FIRST) :]).reshape(len(ENGINES), -1)):
            constants = shared | {k: shared[k] * f for k, f in zip(OWN_PULLS, factors, strict=True)}
            if errors is not None:
                bounds = np.nanquantile(abs(errors[self.engines == number]), COVERED, axis=0)
                constants |= zip(("ttft_error", "tpot_error"), np.expm1(bounds), strict=True)
            write_fitted(f"engines/{ENGINES[number]}.engine", lines_of(constants, digits), root)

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
        errors: Array = np.log([self._estimate(row) for row in self.rows]) - self.measured
        return errors

    def slopes(self, unknowns: Array, errors: Array) -> Array:
        """A row has one engine, so one trial gives the slopes of a constant for all three."""
        steps = NUDGE * np.eye(len(FIRST), len(unknowns))
        shared = np.stack([(errors - self.errors(unknowns - each)) / NUDGE for each in steps], -1)
        own = shared[..., [list(FIRST).index(key) for key in OWN_PULLS]]
        masks = ((self.engines == i)[:, None, None] for i in range(len(ENGINES)))
        return np.concatenate([shared, *(own * mask for mask in masks)], -1)

    def fit(self, fitted: Mask, errors: Array, slopes: Array) -> tuple[Array, Array]:
        """From the errors and slopes at the guesses, to the unknowns and all rows' errors."""
        unknowns, weights = np.zeros_like(PULLS), (fitted / fitted.sum())[:, None] * WEIGHTS
        for step in range(STEPS):
            if step == STEPS_TO_NEW_SLOPES:
                slopes = self.slopes(unknowns, errors)
            unknowns = descend(unknowns, errors, slopes, weights, PULLS)
            errors = self.errors(unknowns)
        return unknowns, errors

    def floor(self, errors: Array, keys: tuple[str, ...]) -> float:
        """The error in tpot that is left if an oracle gives the best factor to each group of runs
        that agree in those keys. That factor makes one of the group's runs exact."""
        groups = defaultdict(list)
        for row, error in zip(self.rows, errors[:, 1], strict=True):
            groups[tuple(row[key] for key in keys)].append(error)
        least = (relative(np.subtract.outer(own, own)).sum(0).min() for own in groups.values())
        return float(sum(least)) / len(self.rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants in their files")
    parser.add_argument("--stride", type=int, default=1, help="take every so many rows")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        runs, zeros = Runs(Path(folder), arguments.stride), np.zeros_like(PULLS)
        groups = {name: runs.models == name for name in sorted(runs.estimators)}
        left_out, everything = runs.errors(zeros), runs.engines >= 0
        start = left_out.copy(), runs.slopes(zeros, left_out)
        for own in groups.values():
            left_out[own] = runs.fit(~own, *start)[1][own]
        unknowns, fitted = runs.fit(everything, *start)
    groups |= {f"`{name}`": runs.engines == i for i, name in enumerate(ENGINES)}
    groups |= {"Those that waited for longer than they decoded": runs.queued}
    groups |= {"The others": ~runs.queued, "All": everything}
    print("| Runs | Count | Left out: tpot | ttft | In the fit: tpot | ttft |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, own in groups.items():
        means = [mean for each in (left_out, fitted) for mean in relative(each[own]).mean(0)[::-1]]
        print(f"| {name} | {own.sum()} |", *(f"{mean:.1%} |" for mean in means))
    for keys in (SOFTWARE, SETTINGS):
        print(f"\nWith the best factor for each {', '.join(keys)}: {runs.floor(fitted, keys):.1%}")
    if arguments.write:
        runs.write(unknowns, ROOT, left_out)


if __name__ == "__main__":
    main()
