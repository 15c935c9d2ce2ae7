"""The all-reduce between two processes of one host, beside Open MPI's and gloo's. Prints a table.

all_reduce.c times ours and Open MPI's in turns. gloo needs PyTorch, and is timed after them.
"""

import argparse
import json
import os
import statistics
import subprocess
import tempfile
import time
from typing import Any

import torch
import torch.distributed as dist
from timing import median_ratio, processor


def time_gloo(rank: int, meeting_point: str, sizes: list[int], results: Any) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{meeting_point}", rank=rank, world_size=2)
    for index, size in enumerate(sizes):
        values, times = torch.zeros(size // 4), []
        for _ in range(31):
            start = time.perf_counter()
            dist.all_reduce(values)
            times.append(1e6 * (time.perf_counter() - start))
        if rank == 0:
            results[index] = statistics.median(times)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="all_reduce.c, built")
    command = ["mpirun", "--allow-run-as-root", "-n", "2", parser.parse_args().program]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    rows = [json.loads(line) for line in output.splitlines()]

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    gloo = torch.zeros(len(rows)).share_memory_()
    with tempfile.TemporaryDirectory() as folder:
        sizes = [row["bytes"] for row in rows]
        torch.multiprocessing.spawn(time_gloo, (f"{folder}/meet", sizes, gloo), nprocs=2)

    print(f"{processor()}\n")
    print(
        "| KiB | gloo | Open MPI | tensorweld | Over Open MPI | With add + norm | Over unfused "
        "| Over a fused norm apart |\n|--:|--:|--:|--:|--:|--:|--:|--:|"
    )
    for row, theirs in zip(rows, gloo.tolist(), strict=True):
        cells = [f"{theirs:.0f}"]
        cells += [f"{statistics.median(row[key]):.1f}" for key in ("open_mpi", "ours")]
        cells += [f"{median_ratio(row['open_mpi'], row['ours']):.2f}"]
        cells += [f"{statistics.median(row['fused']):.1f}"]
        cells += [f"{median_ratio(row[key], row['fused']):.2f}" for key in ("unfused", "apart")]
        print(f"| {row['bytes'] // 1024} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
