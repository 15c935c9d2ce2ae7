"""A compiled model in Python. It prints a Markdown table.

`generate` holds Transformers' generate() against the C decoder. `avx2` holds the AVX2 kernels, in
bf16, against eager PyTorch in fp32 on the same instructions.
"""

import argparse
import copy
import os
import sys
import time
from typing import Any

import tensorweld
import torch
from exported import export, file_for, speeds
from results import Result, Table
from shapes import SHAPES, build
from timing import DECODE_TOKENS, Contender, decode_speed, in_turns, prefill_speed, processor
from transformers import DynamicCache

AVX2_ONLY = dict(
    TENSORWELD_ISA="avx2", ATEN_CPU_CAPABILITY="avx2", ONEDNN_MAX_CPU_ISA="AVX2",
    MKL_ENABLE_INSTRUCTIONS="AVX2",
)  # fmt: skip
GENERATE_TARGETS = {"smollm2-135m": 0.9, "qwen3-0.6b": 0.97}


class Clock:
    """A streamer, which is given the prompt and then each new token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def generate_seconds(model: Any, tokens: int, streamer: Clock | None = None) -> float:
    settings = dict(do_sample=False, eos_token_id=None, pad_token_id=0, streamer=streamer)
    start = time.perf_counter()
    model.generate(torch.tensor([[1]]), max_new_tokens=tokens, **settings)
    return time.perf_counter() - start


def plain_speed(model: Any) -> float:
    """From the first token on, as for the C decoder."""
    return DECODE_TOKENS / (generate_seconds(model, 1 + DECODE_TOKENS) - generate_seconds(model, 1))


def streamed_speed(model: Any) -> float:
    clock = Clock()
    generate_seconds(model, 1 + DECODE_TOKENS, clock)
    return DECODE_TOKENS / (clock.times[-1] - clock.times[1])


def against_c(shape: str, rounds: int, table: Table) -> None:
    model, path = build(shape), file_for(f"{shape}.pt2")
    decoder = tensorweld.load(path if path.exists() else export(model, path))
    compiled = tensorweld.compile(model)
    turns = [
        (plain_speed(compiled), speeds(decoder, 1)[1], streamed_speed(compiled))
        for _ in range(1 + rounds)
    ]
    plain, in_c, streamed = map(list, zip(*turns[1:], strict=True))
    for work, ours in (("bf16 `generate()`", plain), ("With a streamer of the caller's", streamed)):
        table.add(Result(work, shape, "our C", ours, in_c, GENERATE_TARGETS[shape]))


def against_eager(shape: str, rounds: int, table: Table) -> None:
    model = build(shape)
    models = [tensorweld.compile(model), copy.deepcopy(model).float()]
    engines = {str(i): Contender(each, lambda _: DynamicCache()) for i, each in enumerate(models)}
    for work, measure, target in (("prefill", prefill_speed, 1.3), ("decode", decode_speed, 3)):
        ours, theirs = in_turns(engines, measure, rounds).values()
        table.add(Result(f"AVX2 {work}", shape, "fp32 eager", ours, theirs, target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["generate", "avx2"])
    parser.add_argument("--shape", action="append", choices=SHAPES, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if arguments.what == "avx2" and "avx2" not in tensorweld.kernel_sets():
        print("This processor has no AVX2.")
        return
    if arguments.what == "avx2" and not AVX2_ONLY.items() <= os.environ.items():
        # The libraries read these as they are loaded.
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | AVX2_ONLY)

    print(f"{processor()}, PyTorch {torch.__version__}")
    table = Table()
    for shape in arguments.shape or SHAPES:
        (against_c if arguments.what == "generate" else against_eager)(
            shape, arguments.rounds, table
        )
    table.show()


if __name__ == "__main__":
    main()
