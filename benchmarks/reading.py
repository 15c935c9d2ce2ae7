"""Decode's speed of reading beside the memory's, both measured within half a second.

A virtual machine's memory changes its speed from one second to the next. So the library's own loop
that only reads runs just before and just after each short decode.
"""

import ctypes
import functools
import mmap
import os
import statistics
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from exported import file_for, speeds
from results import Result
from tensorweld import ExportedModel

ROOT = Path(__file__).resolve().parents[1]
BYTES = 512 << 20  # far more than the largest caches hold
WARM_UP_BYTES = 32 << 20  # for as long as the decoder's workers go on spinning
STEADY = 1.15  # the most by which a round's two readings may differ
TOKENS = 16
SHORT_ROUNDS = 5  # of these, for each round of another script's


class Round(NamedTuple):
    """In GB/s."""

    decode: float
    memory: float


class _Memory:
    """Reads as `bench --profile` does, but once at a time, and in this process."""

    def __init__(self) -> None:
        library = file_for("probes.so").resolve()
        flags = ["-O2", "-shared", "-fPIC", "-Isrc", "-Iinclude", "-o", str(library)]
        subprocess.run(["cc", *flags, "src/estimate/probes.c"], cwd=ROOT, check=True)
        self._read = ctypes.CDLL(str(library)).tw_probe_reading
        self._read.argtypes = [ctypes.c_size_t] * 3
        self._pages = mmap.mmap(-1, BYTES, mmap.MAP_PRIVATE)
        self._pages.madvise(mmap.MADV_HUGEPAGE)
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        ctypes.memset(self._start, 1, BYTES)
        self._cores = sorted(os.sched_getaffinity(0))[: torch.get_num_threads()]
        # Processors differ in how many streams come fastest.
        tries = [(self._speed(1), self._speed(4)) for _ in range(9)]
        self._streams = 1 if statistics.median(one / four for one, four in tries) > 1 else 4

    def _speed(self, streams: int) -> float:
        count = len(self._cores)
        share, together = BYTES // count, threading.Barrier(count)

        def read_share(index: int) -> tuple[float, float]:
            os.sched_setaffinity(0, [self._cores[index]])
            first = self._start + index * share
            self._read(first + share - WARM_UP_BYTES // count, WARM_UP_BYTES // count, streams)
            together.wait()
            start = time.perf_counter()
            self._read(first, share, streams)
            return start, time.perf_counter()

        with ThreadPoolExecutor(count) as threads:
            starts, ends = zip(*threads.map(read_share, range(count)), strict=True)
        return float(1e-9 * BYTES / (max(ends) - min(starts)))

    def rounds(self, model: ExportedModel, count: int) -> list[Round]:
        """Those in which the memory's speed changed are made again."""
        found: list[Round] = []
        after = self._speed(self._streams)
        for _ in range(10 * count):
            before, decode = after, speeds(model, 1, TOKENS)[1] * model.packed_bytes / 1e9
            after = self._speed(self._streams)
            if max(before, after) < STEADY * min(before, after):
                found.append(Round(decode, (before + after) / 2))
            if len(found) == count:
                return found
        raise RuntimeError("the memory's speed is too unsteady to hold anything against it")


_memory = functools.cache(_Memory)  # making one compiles the loop, and fills its pages


def paired_rounds(model: ExportedModel, count: int) -> list[Round]:
    return _memory().rounds(model, count)


def result_of(work: str, shape: str, against: str, rounds: list[Round]) -> Result:
    decode, memory = map(list, zip(*rounds, strict=True))
    return Result(work, shape, against, decode, memory, 0.85 if shape == "smollm2-135m" else 0.92)
