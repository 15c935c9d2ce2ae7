"""OpenVINO's side of the benchmarks. It runs in an environment of its own, since its
exporter needs an older Transformers: one with optimum-intel and openvino-genai."""

import json
import sys
import time
from pathlib import Path

import numpy as np
import openvino
import openvino_genai


def write_logits(folder: str, threads: str, windows: str, out: str) -> None:
    """Of the second half of each window."""
    settings = {"INFERENCE_NUM_THREADS": int(threads)}
    model = openvino.Core().compile_model(Path(folder, "openvino_model.xml"), "CPU", settings)
    halves = []
    for ids in np.load(windows)[:, None]:
        positions = np.arange(ids.shape[1])[None]
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "position_ids": positions}
        logits = model.create_infer_request().infer(inputs | {"beam_idx": np.zeros(1, np.int32)})
        halves.append(logits["logits"][0, ids.shape[1] // 2 :])
    np.save(out, np.stack(halves))


def print_speeds(folder: str, threads: str, backend: str, prompt: str, tokens: str) -> None:
    """Of a prefill, and of a decode from one token. The second of two runs counts."""
    pipeline = openvino_genai.LLMPipeline(
        folder, "CPU", INFERENCE_NUM_THREADS=int(threads), ATTENTION_BACKEND=backend
    )

    def seconds(first: int, length: int, count: int) -> float:
        ids = openvino.Tensor(first + np.arange(length)[None])  # no prefix is cached
        start = time.perf_counter()
        pipeline.generate(ids, max_new_tokens=count, ignore_eos=True, do_sample=False)
        return time.perf_counter() - start

    for first in (1, 2):
        prefill, decode = seconds(first, int(prompt), 1), seconds(first, 1, int(tokens))
    print(json.dumps([int(prompt) / prefill, int(tokens) / decode]))


def print_batch_speed(folder: str, threads: str, clients: str, prompt: str, tokens: str) -> None:
    """Of its continuous batching, without a server, after a short run that warms it."""
    scheduler, config = openvino_genai.SchedulerConfig(), openvino_genai.GenerationConfig()
    scheduler.cache_size = 1
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        folder, scheduler, "CPU", {"INFERENCE_NUM_THREADS": int(threads)}
    )
    for count in (4, int(tokens)):
        config.max_new_tokens, config.ignore_eos = count, True
        rows = np.random.default_rng(count).integers(1000, 40000, (int(clients), 1, int(prompt)))
        start = time.perf_counter()
        pipeline.generate(list(map(openvino.Tensor, rows)), [config] * len(rows))
    print(len(rows) * count / (time.perf_counter() - start))


if __name__ == "__main__":
    works = {"logits": write_logits, "speeds": print_speeds, "batch": print_batch_speed}
    works[sys.argv[1]](*sys.argv[2:])  # type: ignore[operator]
