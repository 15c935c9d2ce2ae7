"""Two ranks of one thread against one rank of two, and what each fusion of a collective gains."""

import argparse
import functools
import statistics
from typing import Any

import tensorweld
from shapes import SHAPES, build
from timing import Contender, decode_speed, in_turns, median_ratio, prefill_speed, processor
from transformers import DynamicCache

TOKENS = (1, 16, 128, 513, 1024, 2048)
NONE = {"enable_sp": False, "fuse_allreduce_rms": False, "enable_matmul_allreduce": False}
QUANTISED = {"sp_threshold": 1, "quantize": "w8a8"}

# Each fusion's options, and those that it is held against.
FUSIONS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "Linear + all-reduce": (NONE | {"enable_matmul_allreduce": True}, NONE),
    "The same + add + norm": (NONE | {"fuse_allreduce_rms": True}, NONE),
    "Sequence parallelism": ({"sp_threshold": 1}, NONE),
    "Quantising before the gather": (QUANTISED, QUANTISED | {"disable": "quantize_before_gather"}),
}


def contender(model: Any, **options: Any) -> Contender:
    return Contender(tensorweld.compile(model, threads=2, **options), lambda _: DynamicCache())


def compare_ranks(shapes: list[str], rounds: int) -> None:
    print("| Shape | Work | `tp=1` | `tp=2` | Ratio |\n|---|---|--:|--:|--:|")
    for shape in shapes:
        model = build(shape)
        engines = {"one": contender(model), "two": contender(model, tp=2)}
        for work, measure in (("prefill", prefill_speed), ("decode", decode_speed)):
            one, two = in_turns(engines, measure, rounds).values()
            cells = f"{statistics.median(one):.1f} | {statistics.median(two):.1f}"
            print(f"| {shape} | {work} | {cells} | {median_ratio(two, one):.2f} |", flush=True)


def compare_fusions(rounds: int) -> None:
    """On two layers and a small vocabulary, so that there can be many rounds."""
    model = build("smollm2-135m", num_hidden_layers=2, vocab_size=4096)
    settings = {repr(options): options for pair in FUSIONS.values() for options in pair}
    engines = {key: contender(model, tp=2, **options) for key, options in settings.items()}
    speeds = [
        in_turns(engines, functools.partial(prefill_speed, tokens=count), 5 * rounds)
        for count in TOKENS
    ]
    print(f"| Fusion | {' | '.join(map(str, TOKENS))} |\n|---|{'--:|' * len(TOKENS)}")
    for name, (fused, plain) in FUSIONS.items():
        gains = [f"{median_ratio(each[repr(fused)], each[repr(plain)]):.2f}" for each in speeds]
        print(f"| {name} | {' | '.join(gains)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["ranks", "fusions"])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: all")
    arguments = parser.parse_args()
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels\n")
    if arguments.only != "fusions":
        compare_ranks(arguments.shape or list(SHAPES), arguments.rounds)
        print()
    if arguments.only != "ranks":
        compare_fusions(arguments.rounds)


if __name__ == "__main__":
    main()
