"""How near each width comes to the machine's limits, and to the faster of two peers.

It prints a Markdown table. The smaller shape has SmolLM2's real weights.
"""

import argparse
import statistics
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import tensorweld
from contenders import Llama, OpenVino, Ours, model_of_shape
from exported import limits, short_speeds, speeds
from reading import SHORT_ROUNDS, paired_rounds, result_of
from results import Result, Table
from shapes import ALL_SHAPES, SHAPES
from timing import processor


class Width(NamedTuple):
    ours: str
    llama: str
    openvino: str
    peak: str  # among the machine's limits
    prefill_target: float
    peak_target: float | None


WIDTHS = {
    each.ours: each
    for each in (
        Width("bf16", "BF16", "fp16", "bf16_gflop_s", 1.15, 0.85),
        Width("int8", "Q8_0", "int8", "int8_gop_s", 1.7, 0.75),
        Width("int4", "IQ4_NL", "int4", "int8_gop_s", 1.6, None),
    )
}
DECODE_TARGET, FUSIONS_TARGET, RANKS_TARGET = 1.5, 1.2, 0.95


def prefill_operations(shape: str) -> float:
    """Those of the linears, for one token, in 10^9. The last layer has only its q, k and v."""
    _, hidden, inner, layers, heads, kv_heads, head_size, *_ = ALL_SHAPES[shape]
    qkv = hidden * (heads + 2 * kv_heads) * head_size
    return 2e-9 * (layers * qkv + (layers - 1) * hidden * (heads * head_size + 3 * inner))


def measure(shape: str, width: Width, arguments: argparse.Namespace, table: Table) -> None:
    model = model_of_shape(shape, arguments.llama_bin)
    own = Ours(model, width.ours)
    peers = [Llama(model, width.llama), OpenVino(model, width.openvino, arguments.openvino)]
    for each in (own, *peers):
        each.weight_bytes()  # makes its file
    if not arguments.rounds:
        return
    settings = {"plain": own.load()}
    if width.ours == "int8":
        settings |= {"unfused": own.load(fuse=False), "tp": own.load(tp=2)}
    for loaded in settings.values():
        speeds(loaded, 2, 1)  # packs the weights
    ours, theirs, machine, reading = defaultdict(list), defaultdict(list), [], []
    for _ in range(arguments.rounds):
        for setting, loaded in settings.items():
            ours[setting].append(short_speeds(loaded))
        reading += paired_rounds(settings["plain"], SHORT_ROUNDS)
        machine.append(limits())
        for peer in peers:
            for variant, found in enumerate(peer.speeds()):
                theirs[peer.engine, variant].append(found)

    def add(work: str, against: str, a: list[float], b: list[float], target: float | None) -> None:
        table.add(Result(f"`{width.ours}` {work}", shape, against, a, b, target))

    prefill, decode = map(list, zip(*ours["plain"], strict=True))
    for which, (work, target) in enumerate(
        {"prefill": width.prefill_target, "decode": DECODE_TARGET}.items()
    ):
        best = max(([s[which] for s in each] for each in theirs.values()), key=statistics.median)
        add(work, "the faster peer", (prefill, decode)[which], best, target)
        if "unfused" in ours:
            unfused = [each[which] for each in ours["unfused"]]
            add(work, "itself unfused", (prefill, decode)[which], unfused, FUSIONS_TARGET)
    if "tp" in ours:
        add("prefill, `tp=2`", "one rank", [s[0] for s in ours["tp"]], prefill, RANKS_TARGET)
    operations = [each * prefill_operations(shape) for each in prefill]
    peaks = [each[width.peak] for each in machine]
    add("prefill, 10⁹ operations a second", "the peak", operations, peaks, width.peak_target)
    table.add(result_of(f"`{width.ours}` decode, GB/s", shape, "memory", reading))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder of llama.cpp's programs")
    parser.add_argument("openvino", type=Path, help="the bin folder of its environment")
    parser.add_argument("--shape", action="append", choices=ALL_SHAPES, help="default: the small")
    parser.add_argument("--width", action="append", choices=WIDTHS, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="0 only makes the files")
    arguments = parser.parse_args()
    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    table = Table()
    for shape in arguments.shape or SHAPES:
        for width in arguments.width or WIDTHS:
            measure(shape, WIDTHS[width], arguments, table)
    table.show()


if __name__ == "__main__":
    main()
