"""The generator and the server in 8 bits, beside ik_llama.cpp's server and OpenVINO GenAI.

It prints a Markdown table. The real SmolLM2 stands beside a larger shape with seeded weights.
"""

import argparse
import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorweld
import torch
from contenders import REAL, Model, OpenVino, Ours, shape_folder
from exported import COMMAND
from servers import fresh_prompt, running, stream, total_speed
from tensorweld._files.generator import Work
from timing import figure, median_ratio, processor

SHAPE = "qwen3-0.6b"
CLIENTS, PROMPT, ANSWER = 16, 32, 128
FIRST_TURN, LONG_CONTEXT = 2000, 4096

# Model-written. It is plain prose, since on harder text so small a model falls into a loop, which
# lookup guesses far too well.
_PASSAGE = (
    "The town council met on Tuesday to discuss the old bridge over the river. Engineers reported "
    "that the wooden beams have begun to rot, and that heavy trucks should no longer cross it. "
    "Several shop owners said that closing the bridge would keep customers away from the market "
    "during the summer. The mayor proposed a temporary footbridge, which could be built in three "
    "weeks and paid for from the emergency fund. After a long debate, the council agreed to ask "
    "the regional government for a grant, and to vote again in the first week of June."
)
TASKS = {
    "editing": (
        f"Correct the spelling of this text:\n\n{_PASSAGE.replace('bridge', 'brige')}",
        1.8,
    ),
    "summarising": (f"Summarise this text:\n\n{_PASSAGE}", 1.8),
    "writing a story": ("Write a story about a lighthouse.", 0.97),
}

Measure = Callable[[], float]


class Row(NamedTuple):
    work: str
    against: str
    target: float
    ours: Measure
    theirs: Measure


def decode_speed(
    model: tensorweld.ExportedModel, prompt: Any, count: int, **settings: Any
) -> float:
    """From the first token on."""
    ids = prompt if isinstance(prompt[0], int) else model.tokenizer.encode(prompt)
    answer = model.stream(ids, [1] * len(ids), max_new_tokens=count, do_sample=False, **settings)
    times = [time.perf_counter() for _ in answer]
    return (len(times) - 1) / (times[-1] - times[0])


def load_rows(
    model: Model, port: int, openvino: Path | None, stack: contextlib.ExitStack
) -> Iterator[Row]:
    many = functools.partial(total_speed, port, CLIENTS, PROMPT, ANSWER)
    work, threads = f"{CLIENTS} clients", torch.get_num_threads()
    yield Row(work, "one client", 5, many, lambda: total_speed(port, 1, PROMPT, ANSWER))
    flags = [
        "-m",
        model.gguf("Q8_0"),
        "-t",
        threads,
        "-np",
        CLIENTS,
        "-c",
        256 * CLIENTS,
        "--no-mmap",
    ]
    peers = [
        stack.enter_context(running(model.llama_bin / "llama-server", *flags, *variant))
        for variant in ([], ["-rtr"])
    ]
    best = max(peers, key=lambda peer: total_speed(peer, CLIENTS, PROMPT, ANSWER // 4))
    yield Row(
        work, "ik_llama.cpp's server", 2.5, many, lambda: total_speed(best, CLIENTS, PROMPT, ANSWER)
    )
    if openvino:
        other = OpenVino(model, "int8", openvino)
        yield Row(
            work, "OpenVINO GenAI", 1.5, many, lambda: other.total_speed(CLIENTS, PROMPT, ANSWER)
        )


def lone_rows(file: Path, port: int) -> Iterator[Row]:
    def through_http() -> float:
        first, last = stream(port, fresh_prompt(PROMPT), ANSWER)
        return (ANSWER - 1) / (last - first)

    plain = tensorweld.load(file)
    alone = functools.partial(decode_speed, eos_token_id=None)
    yield Row(
        "One client",
        "the C decoder",
        0.95,
        through_http,
        lambda: alone(plain, fresh_prompt(PROMPT), ANSWER),
    )

    history: list[int] = []

    def turn(is_first: bool) -> float:
        history[:] = fresh_prompt(FIRST_TURN) if is_first else history + fresh_prompt(PROMPT)
        return 60 / stream(port, history, 1)[0]

    yield Row(
        "Second turns in a minute", "first turns", 10, lambda: turn(False), lambda: turn(True)
    )

    narrow, long = tensorweld.load(file, kv_cache="int8"), fresh_prompt(LONG_CONTEXT)
    sides = (functools.partial(alone, each, long, ANSWER // 2) for each in (narrow, plain))
    yield Row(f"int8 KV cache, after {LONG_CONTEXT:,} tokens", "bf16", 1.25, *sides)


def lookup_rows(file: Path) -> Iterator[Row]:
    models = [tensorweld.load(file, speculate=how) for how in ("lookup", "off")]
    for task, (text, target) in TASKS.items():
        chat = [{"role": "user", "content": text}]
        sides = (functools.partial(decode_speed, each, chat, ANSWER) for each in models)
        yield Row(f"Lookup, {task}", "plain decoding", target, *sides)


def cell_of(row: Row, rounds: int) -> str:
    theirs, ours = map(list, zip(*[(row.theirs(), row.ours()) for _ in range(rounds)], strict=True))
    ratio = median_ratio(ours, theirs)
    shown = f"**{ratio:.2f}**" if ratio < row.target else f"{ratio:.2f}"
    return f"{shown} ({figure(statistics.median(ours))} / {figure(statistics.median(theirs))})"


def print_speeds(arguments: argparse.Namespace) -> None:
    names = arguments.model or [REAL, SHAPE]
    cells: dict[tuple[str, str, float], dict[str, str]] = {}
    for name in names:
        model = Model(shape_folder(SHAPE) if name == SHAPE else name, arguments.llama_bin, 1)
        file = Ours(model, "int8").file
        with contextlib.ExitStack() as stack:
            port = stack.enter_context(running(COMMAND, "serve", file))
            rows = [*load_rows(model, port, arguments.openvino, stack), *lone_rows(file, port)]
            for row in [*rows, *(lookup_rows(file) if name != SHAPE else ())]:
                cells.setdefault(row[:3], {})[name] = cell_of(row, arguments.rounds)
    print(f"| Work | Against | Target | {' | '.join(n.rpartition('/')[2] for n in names)} |")
    print("|---|---|" + "--:|" * (1 + len(names)))
    for (work, against, target), own in cells.items():
        print(f"| {work} | {against} | {target:g} | {' | '.join(own.get(n, '') for n in names)} |")


def print_cache_accuracy(llama_bin: Path) -> None:
    """Against the same weights on a bf16 cache."""
    model = Model(REAL, llama_bin, 4)
    sides = [tensorweld.load(Ours(model, "int8").file, kv_cache=kind) for kind in ("int8", "auto")]
    print("| Text | Top-1 | Perplexity | Mean change of a log probability |\n|---|--:|--:|--:|")
    for kind, windows in model.windows.items():
        works = [Work(ids, 0, top_logprobs=1, scores_prompt=True) for ids in windows.tolist()]
        narrow, own = (
            [e for w in works for e in iter(side._generator.submit(w).wait, None) if e.is_of_prompt]
            for side in sides
        )
        same = statistics.mean(a.top[0][0] == b.top[0][0] for a, b in zip(narrow, own, strict=True))
        losses = [b.logprob - a.logprob for a, b in zip(narrow, own, strict=True)]
        more, change = math.expm1(statistics.mean(losses)), statistics.mean(map(abs, losses))
        print(f"| {kind} | {same:.1%} | {more:+.2%} | {change:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bin", type=Path, help="the folder of ik_llama.cpp's programs")
    parser.add_argument("--openvino", type=Path, help="that of an environment with OpenVINO GenAI")
    parser.add_argument("--model", action="append", help=f"default: {REAL} and {SHAPE}")
    parser.add_argument("--work", choices=["speed", "accuracy"], default="speed")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(processor())
    if arguments.work == "speed":
        print_speeds(arguments)
    else:
        print_cache_accuracy(arguments.llama_bin)


if __name__ == "__main__":
    with torch.no_grad():
        main()
