"""Holds the Atlas devices against msmodeling's stored steps, and fits their constants to half.

The three devices have one set of constants. The half is every second row in the order of their
times. Any half of so few rows is a lucky or an unlucky one, so random halves are tried too.
"""

import argparse
import itertools
import math
import re
import tempfile
from pathlib import Path
from typing import Any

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

ENGINE = "engines/vllm-ascend.engine"

# The defaults of a device's file, and the guesses of fit_engines.py.
GUESSES = dict(
    matrix_efficiency=0.7, memory_efficiency=0.7, kernel_us=5, expert_efficiency=0.5,
    efficiency=0.7, startup_us=20, eager_kernel_us=50,
)  # fmt: skip
PULL = 0.015
CEILINGS = np.array([-math.log(v) if "efficiency" in k else np.inf for k, v in GUESSES.items()])
STEPS = 10

# The host's time to issue a kernel shows only where it is the longer, so its search starts high.
START = np.log([10 if key == "eager_kernel_us" else 1 for key in GUESSES])

BORROWED = "expert_tile|routing_skew|step_us|sequence_us|request_ms|ttft_error|tpot_error"
A2_LINKS = ("devices = 8  kind = mesh  gb_s = 196  latency_us = 0.5", "gb_s = 25  latency_us = 1.5")
A3_LINKS = (
    "devices = 2  gb_s = 224  latency_us = 0.2",
    "devices = 16  gb_s = 196  latency_us = 0.5",
    "gb_s = 196  latency_us = 5.5",
)
TOKEN_PIXELS, TOKEN_PATCHES = 28, 4  # of an image, in Kimi-K2.5


def texts_of(unknowns: Array, graphs_memory: float, digits: int) -> tuple[str, str, str, str]:
    """The lines of the kernels, of an A2's links, of an A3's, and of the engine. The device's
    memory efficiency is that of our own graphs, and the engine's speed makes up the fitted one."""
    constants = dict(zip(GUESSES, np.exp(unknowns) * list(GUESSES.values()), strict=True))
    constants["memory_speed"] = constants["memory_efficiency"] / graphs_memory
    constants["memory_efficiency"] = graphs_memory
    link, engine = (
        lines_of({key: constants.pop(key) for key in keys}, digits)
        for keys in (("efficiency", "startup_us"), ("kernel_us", "memory_speed", "eager_kernel_us"))
    )
    link = "  ".join(link.splitlines())
    a2, a3 = ("".join(f"link {{ {x}  {link} }}\n" for x in each) for each in (A2_LINKS, A3_LINKS))
    vllm = (ROOT / "engines" / "vllm.engine").read_text("utf-8")
    borrowed = "".join(re.findall(f"^(?:{BORROWED}) = .*\n", vllm, re.MULTILINE))
    return lines_of(constants, digits), a2, a3, engine + borrowed


def counts_of(row: dict[str, str], *keys: str) -> dict[str, Any]:
    return {key: int(row[key]) for key in keys}


class Steps:
    def __init__(self, folder: Path) -> None:
        self.rows, self.folder = read_rows("atlas_steps.csv"), folder
        self.measured = np.log([float(row["step_ms"]) for row in self.rows])
        self.plain = np.array([r["ep"] == "1" and r["draft_tokens"] == "0" for r in self.rows])
        models = {row["model"] for row in self.rows}
        self.estimators = {name: Estimator(DATA / "configs" / name) for name in models}
        self.tower = Estimator(DATA / "kimi-k2.5-vision.tw")

    def _deployed_ms(self, row: dict[str, str]) -> float:
        """A deployment has no images. One counts as its tokens, and as a step of the vision tower,
        which each rank is taken to run whole."""
        case = counts_of(row, "tp", "dp", "ep", "draft_tokens", "batch", "tokens", "context")
        device, tower_ms = self.folder / row["device"], 0.0
        if row["image"]:
            tokens = math.prod(math.ceil(int(n) / TOKEN_PIXELS) for n in row["image"].split("x"))
            case["tokens"] += tokens
            sizes = {"patches": TOKEN_PATCHES * tokens}
            tower_ms = self.tower.estimate(device, sizes=sizes, fusions=False).step_ms
        found = self.estimators[row["model"]].serve(
            device, self.folder / ENGINE, quantize=row["quantize"], kv_cache=row["kv_cache"],
            acceptance=float(case["draft_tokens"] > 0), **case,
        )  # fmt: skip
        return tower_ms + (found.step_ms or math.nan)

    def _write(self, unknowns: Array, graphs_memory: float) -> None:
        kernels, a2, a3, engine = texts_of(unknowns, graphs_memory, 8)
        write_fitted(ENGINE, engine, self.folder)
        for name in {row["device"] for row in self.rows}:
            text = f'like = "{name}"\n{kernels}{a2 if "-a2-" in name else a3}'
            (self.folder / name).write_text(text, "utf-8")

    def errors(self, unknowns: Array, graphs_memory: float = GUESSES["memory_efficiency"]) -> Array:
        self._write(unknowns, graphs_memory)
        errors: Array = np.log([self._deployed_ms(row) for row in self.rows]) - self.measured
        return errors

    def graphs_errors(self, unknowns: Array, graphs_memory: float, chosen: Mask) -> Array:
        """Of the estimates of one step, which time our own graph."""
        self._write(unknowns, graphs_memory)
        found = [
            self.estimators[row["model"]].estimate(
                self.folder / row["device"], quantize=row["quantize"], fusions=False,
                **counts_of(row, "tp", "batch", "tokens", "context"),
            ).step_ms
            for row in itertools.compress(self.rows, chosen)
        ]  # fmt: skip
        errors: Array = np.log(found) - self.measured[chosen]
        return errors

    def fit(self, fitted: Mask) -> tuple[Array, float]:
        unknowns: Array = START
        for _ in range(STEPS):
            errors = self.errors(unknowns)
            nudged = [self.errors(unknowns - each) for each in NUDGE * np.eye(len(GUESSES))]
            slopes = (errors[:, None] - np.stack(nudged, -1)) / NUDGE
            slopes[:, unknowns >= CEILINGS] = 0  # so that the others do not count on its moving
            unknowns = descend(
                unknowns, errors, slopes, fitted / fitted.sum(), np.full(len(GUESSES), PULL)
            )
            unknowns = np.minimum(unknowns, CEILINGS)

        def squares(graphs_memory: float) -> float:
            """With so few rows, the least absolute error would only pick one of them."""
            errors = self.graphs_errors(unknowns, graphs_memory, fitted & self.plain)
            pull = PULL * math.log(graphs_memory / GUESSES["memory_efficiency"]) ** 2
            return float(sum(relative(errors) ** 2)) / max(len(errors), 1) + pull

        return unknowns, min((n / 100 for n in range(100, 29, -1)), key=squares)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true", help="put the constants in their files")
    parser.add_argument("--rows", action="store_true", help="print each row's error too")
    parser.add_argument("--halves", type=int, default=40, help="how many random ones to try")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        steps = Steps(Path(folder))
        fitted = np.array([row["fitted"] == "1" for row in steps.rows])
        constants = steps.fit(fitted)
        errors, random = steps.errors(*constants), np.random.default_rng(0)
        graphs = steps.graphs_errors(*constants, steps.plain)
        halves = (random.permutation(fitted) for _ in range(arguments.halves))
        others = [relative(steps.errors(*steps.fit(half))).mean() for half in halves]
    theirs = np.log([float(row["tensorcast_ms"]) for row in steps.rows]) - steps.measured
    print("| Steps | Count | tensorweld | TensorCast |\n|---|--:|--:|--:|")
    for name, own in {"In the fit": fitted, "Left out": ~fitted, "All": fitted | ~fitted}.items():
        means = (f"{relative(each[own]).mean():.2%} |" for each in (errors, theirs))
        print(f"| {name} | {own.sum()} |", *means)
    if others:
        spread = ", ".join(f"{each:.1%}" for each in np.quantile(others, [0, 0.5, 1]))
        print(f"\nOn all, with {len(others)} random halves, least, median and most: {spread}")
    mean = relative(graphs).mean()
    print(f"\nAs estimates of one step, the {len(graphs)} without ep or drafts: {mean:.1%}")
    if arguments.rows:
        print(*(f"{each:+.0%}" for each in np.expm1(graphs)))
        for row, error in zip(steps.rows, np.expm1(errors), strict=True):
            print(f"{row['case']}: {error:+.0%}")
    if arguments.write:
        kernels, a2, a3, engine = texts_of(*constants, 3)
        write_fitted("devices/atlas-a2-376t.device", kernels + a2, ROOT)
        write_fitted("devices/atlas-a3-752t.device", a3, ROOT)
        write_fitted(ENGINE, engine, ROOT)


if __name__ == "__main__":
    main()
