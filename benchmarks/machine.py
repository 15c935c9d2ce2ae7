"""The machine and the versions that a run of the benchmarks is of. Prints a Markdown table."""

import tensorweld
import torch
import transformers
from exported import memory_speed
from timing import processor


def main() -> None:
    print(
        "| Processor | Kernels | Reads memory at | PyTorch | Transformers |\n|---|---|--:|---|---|"
    )
    print(
        f"| {processor()} | `{tensorweld.kernel_sets()[0]}` | {memory_speed():.0f} GB/s | "
        f"{torch.__version__} | {transformers.__version__} |"
    )


if __name__ == "__main__":
    main()
