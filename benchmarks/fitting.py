"""What the fits of engines and devices to published measurements share."""

import csv
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "benchmarks" / "measurements"
MARK = "# From 'benchmarks/fit_"  # a file's fitted part follows the line that starts so
NUDGE = 0.05  # of an unknown, for its slopes

Array = NDArray[np.float64]
Mask = NDArray[np.bool_]


def read_rows(name: str) -> list[dict[str, str]]:
    with open(DATA / name, encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def lines_of(constants: Mapping[str, float], digits: int) -> str:
    return "".join(f"{k} = {float(f'{v:.{digits}g}'):.8g}\n" for k, v in constants.items())


def write_fitted(name: str, fitted: str, root: Path) -> None:
    """A copy under `root` of one of the project's files, with another fitted part."""
    head, mark, rest = (ROOT / name).read_text("utf-8").partition(MARK)
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(head + mark + rest.partition("\n")[0] + "\n" + fitted, "utf-8")


def relative(errors: Array) -> Array:
    """From the logarithms of estimates over measurements. NaN, which is a case that is said not to
    fit in memory, counts as wrong by 100%."""
    sizes: Array = np.nan_to_num(abs(np.expm1(errors)), nan=1)
    return sizes


def descend(unknowns: Array, errors: Array, slopes: Array, weights: Array, pulls: Array) -> Array:
    """One step towards the least weighted sum of relative errors, with each unknown drawn towards
    0 by its pull. An estimate that is far too high draws no harder than one that is 65% so."""
    weights = (weights * np.isfinite(errors)).ravel()
    matrix, start = np.nan_to_num(slopes).reshape(-1, len(unknowns)), np.nan_to_num(errors).ravel()
    move, damping = np.zeros_like(unknowns), 0.005
    for _ in range(12):
        left = start + matrix @ move
        scaled = matrix.T * (weights * np.exp(np.minimum(left, 0.5)) / np.maximum(abs(left), 0.02))
        normal = scaled @ matrix + np.diag(pulls + damping)
        move[:] = -np.linalg.solve(normal, scaled @ start + pulls * unknowns)
    moved: Array = unknowns + move.clip(-0.7, 0.7)
    return moved
