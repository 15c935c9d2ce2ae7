"""Counts the instructions in the NEON kernels' inner loops, for want of an Arm machine to time.

It compiles them as a release build does, with Debian's cross compiler. Prints a Markdown table.
"""

import re
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
ISA = ROOT / "src/kernels/isa"
FLAGS = "-std=c17 -O3 -D_GNU_SOURCE -DNDEBUG -ffp-contract=off -fno-math-errno -fno-schedule-insns"

# The multiplications that each instruction does.
PRODUCTS = {"fmla": 4, "bfdot": 8, "smull": 4, "smull2": 4, "sdot": 16, "usdot": 16, "usmmla": 32}
# By source and extension, the functions to look at.
KERNELS = {
    ("vector/gemm.c", "simd"): {"f32": "multiply_f32", "bf16": "multiply_bf16"},
    ("neon/dot_bf16.c", "bf16"): {"bf16": "multiply"},
    ("vector/dots.c", "simd"): {"`int8`": "multiply_int8_groups"},
    ("neon/dot_dotprod.c", "dotprod"): {
        "`int8`": "multiply_int8_groups",
        "`int4`": "multiply_levels",
    },
    ("neon/dot_i8mm.c", "i8mm"): {"`int8`": "multiply_int8_groups", "`int4`": "multiply_levels"},
}


def assembly(source: str, extension: str) -> str:
    includes = [f"-I{each}" for each in (ROOT / "include", ROOT / "src", ISA / "neon")]
    line = ["aarch64-linux-gnu-gcc", *FLAGS.split(), f"-march=armv8.2-a+{extension}", *includes]
    return subprocess.check_output([*line, "-S", "-o-", str(ISA / source)], text=True)


def loops(text: str, function: str) -> Iterator[list[str]]:
    """The instructions from each label to a branch back to it."""
    body = text.partition(f"\n{function}:\n")[2].partition("\t.size")[0]
    code: list[str] = []
    labels: dict[str, int] = {}
    for line in body.splitlines():
        if line.endswith(":"):
            labels[line[:-1]] = len(code)
        elif re.match(r"\t[a-z]", line):
            code.append(line.strip())
            if (target := line.split()[-1]) in labels:
                yield code[labels[target] :]


def products(loop: list[str]) -> int:
    return sum(PRODUCTS.get(line.split()[0], 0) for line in loop)


def main() -> None:
    with ThreadPoolExecutor() as pool:
        texts = list(pool.map(lambda key: assembly(*key), KERNELS))
    print("| Weights | Extension | Instructions | Of them on the stack | Products | For each |")
    print("|---|---|--:|--:|--:|--:|")
    for ((_, extension), functions), text in zip(KERNELS.items(), texts, strict=True):
        for weights, function in functions.items():
            best = max(loops(text, function), key=lambda loop: products(loop) / len(loop))
            spills, count = sum("[sp" in line for line in best), products(best)
            cells = [weights, extension.replace("simd", "none"), len(best), spills, count]
            print("|", " | ".join(map(str, cells)), f"| {count / len(best):.1f} |")


if __name__ == "__main__":
    main()
