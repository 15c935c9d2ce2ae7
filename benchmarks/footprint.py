"""What tensorweld costs besides its speed: its share of the first call, and its memory."""

import argparse
import ctypes
import gc
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import tensorweld
import tensorweld._transformers.trace
import torch
from shapes import SHAPES, build
from timing import processor

MB = 1e6


def resident_bytes() -> int:
    """After the allocators have returned what they can, so that what is left is in use."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["RssAnon"].split()[0]) * 1024


def timed(function: Callable[..., Any], seconds: list[float]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **kwargs)
        seconds.append(time.perf_counter() - start)
        return result

    return wrapper


def first_call(model: Any, prompt: torch.Tensor) -> Any:
    """PyTorch's share is the trace. All the rest, less a later call's time, is tensorweld's."""
    tracing: list[float] = []
    calls: list[float] = []
    trace_step = timed(tensorweld._transformers.trace.trace_step, tracing)
    with (
        mock.patch.object(tensorweld._transformers.trace, "trace_step", trace_step),
        tempfile.TemporaryDirectory() as empty,
        mock.patch.dict(os.environ, XDG_CACHE_HOME=empty),
    ):
        compiled = timed(tensorweld.compile, calls)(model)
        for _ in range(2):
            timed(compiled.generate, calls)(prompt, max_new_tokens=1)
    own = calls[0] + calls[1] - sum(tracing) - calls[2]
    print(f"first call: PyTorch traces for {sum(tracing):.1f} s; tensorweld takes {own:.2f} s")
    return compiled


class MemoryWatch:
    """A streamer that notes the resident memory, less the KV cache's, every so many tokens."""

    def __init__(self, cache: Any, every: int) -> None:
        self.cache, self.every, self.tokens = cache, every, -1
        self.samples: dict[int, int] = {}

    def put(self, _: torch.Tensor) -> None:
        self.tokens += 1
        if self.tokens and self.tokens % self.every == 0:
            held = sum(each.nbytes for layer in self.cache.layers for each in layer.buffers)
            self.samples[self.tokens] = resident_bytes() - held

    def end(self) -> None:
        pass


def main() -> None:
    from transformers import DynamicCache

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2-135m")
    parser.add_argument("--tokens", type=int, default=2000)
    arguments = parser.parse_args()

    print(f"{processor()}, {arguments.shape}")
    model = build(arguments.shape)
    model.generation_config.pad_token_id = 0
    weights = sum(parameter.nbytes for parameter in model.parameters())
    prompt = torch.arange(1, 513)[None]
    model.generate(prompt[:, :8], max_new_tokens=2)  # loads what eager mode needs too
    before = resident_bytes()
    compiled = first_call(model, prompt[:, :32])

    compiled.generate(prompt, max_new_tokens=1)
    held = tensorweld.stats(compiled)
    own = held.packed_bytes + held.workspace_bytes
    print(
        f"weights {weights / MB:.1f} MB; packed {held.packed_bytes / MB:.1f} MB; workspace for 512 "
        f"tokens {held.workspace_bytes / MB:.1f} MB; together {own / weights:.3f} of the weights"
    )
    watch = MemoryWatch(DynamicCache(), arguments.tokens // 8)
    length = {"min_new_tokens": arguments.tokens, "max_new_tokens": arguments.tokens}
    compiled.generate(prompt[:, :32], past_key_values=watch.cache, streamer=watch, **length)
    growth = ", ".join(f"{n}: {(size - before) / MB:.1f}" for n, size in watch.samples.items())
    print(f"the process's growth in MB, less the KV cache, by token: {growth}")
    print(f"graphs compiled: {tensorweld.stats(compiled).graphs}")


if __name__ == "__main__":
    main()
