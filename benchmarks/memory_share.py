"""Decode's share of the memory's speed, on a machine where that speed changes.

It prints a Markdown table, with the rounds apart by whether the memory was nearer to its slowest or
to its fastest.
"""

import argparse
import statistics
from pathlib import Path

from contenders import Ours, model_of_shape
from reading import paired_rounds, result_of
from results import Table
from shapes import SHAPES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    found = {}
    for shape in SHAPES:
        model = model_of_shape(shape, arguments.llama_bin)
        for width in ("bf16", "int8", "int4"):
            found[width, shape] = paired_rounds(Ours(model, width).load(), arguments.rounds)
    readings = [each.memory for rounds in found.values() for each in rounds]
    slowest, *_, fastest = statistics.quantiles(readings, n=20)
    table = Table()
    for name, is_fast in (("slower memory", False), ("faster memory", True)):
        for (width, shape), rounds in found.items():
            own = [each for each in rounds if (each.memory > (slowest + fastest) / 2) == is_fast]
            if own:
                table.add(result_of(f"`{width}` decode, GB/s", shape, name, own))
    table.show()


if __name__ == "__main__":
    main()
