"""The C decoder beside llama.cpp or a fork of it, on the same shapes and threads.

It prints a Markdown table. Without a `llama-bench`, it measures only what needs no peer.
"""

import argparse
import functools
import statistics
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import tensorweld
import torch
from exported import batch_speed, export, file_for, short_speeds, speeds
from gguf_files import write_gguf
from llama_bench import LlamaBench
from reading import SHORT_ROUNDS, paired_rounds
from results import Result, Table
from shapes import ALL_SHAPES, SHAPES, build
from timing import PREFILL_TOKENS, processor, title

LONG_TOKENS, BATCH = 4096, 8
BATCH_TARGET, MEMORY_TARGET = 4, 0.85


@dataclass
class Match:
    """The targets are for `options`. `finer` comes nearer to the accuracy of `file_type`."""

    file_type: str
    options: dict[str, Any]
    prefill_target: float
    decode_target: float
    finer: list[dict[str, Any]] = field(default_factory=list)


MATCHES = [
    Match("BF16", {}, 1.35, 1.25),
    Match("Q8_0", {"quantize": "w8a8"}, 2, 1.15, [{"activation_scales": 64}]),
    Match("Q4_0", {"quantize": "w4a8"}, 1.8, 1.15, [{"activation_scales": 32, "group_size": 32}]),
]


def settings_of(match: Match) -> list[dict[str, Any]]:
    return [match.options, *(match.options | each for each in match.finer)]


def make_files(shape: str, with_peer: bool) -> None:
    model = functools.cache(lambda: build(shape))
    if not (path := file_for(f"{shape}.pt2")).exists():
        export(model(), path)
    for match in MATCHES if with_peer else []:
        if not (path := file_for(f"{shape}-{match.file_type}.gguf")).exists():
            write_gguf(model(), match.file_type, path.with_suffix(".part")).rename(path)


class Contest:
    """One shape in one kind of weights."""

    def __init__(
        self, shape: str, match: Match, peer: LlamaBench | None, rounds: int, table: Table
    ) -> None:
        self._table = table
        self._shape, self._match, self._peer, self._rounds = shape, match, peer, rounds
        self._gguf = file_for(f"{shape}-{match.file_type}.gguf")
        self._variants = peer.variants if peer else []
        self._name = title(match.options)
        self._model = self._load(match.options)

    def _load(self, options: dict[str, Any]) -> tensorweld.ExportedModel:
        path = file_for(f"{self._shape}.pt2")
        model: tensorweld.ExportedModel = tensorweld.load(
            path, threads=torch.get_num_threads(), **options
        )
        speeds(model, 2, 1)  # packs the weights
        return model

    def _add(self, work: str, ours: Any, theirs: Any, target: float | None) -> None:
        against = self._match.file_type
        self._table.add(Result(work, self._shape, against, list(ours), list(theirs), target))

    def short(self) -> None:
        """The peer's figure for each work is that of its better variant."""
        assert self._peer
        finer = {title(each): self._load(each) for each in settings_of(self._match)[1:]}
        ours, theirs = defaultdict(list), defaultdict(list)
        for _ in range(self._rounds):
            for name, model in {self._name: self._model, **finer}.items():
                ours[name].append(short_speeds(model))
            for index, variant in enumerate(self._variants):
                theirs[index].append(self._peer.speeds(self._gguf, variant, PREFILL_TOKENS))
        targets = {"prefill": self._match.prefill_target, "decode": self._match.decode_target}
        for which, (work, target) in enumerate(targets.items()):
            best = max(
                ([s[which] for s in each] for each in theirs.values()), key=statistics.median
            )
            for name, found in ours.items():
                own_target = target if name == self._name else None
                self._add(f"{name} {work}", (each[which] for each in found), best, own_target)

    def long(self) -> None:
        assert self._peer
        ours, theirs = [], defaultdict(list)
        for _ in range(self._rounds):
            ours.append(speeds(self._model, LONG_TOKENS))
            for index, variant in enumerate(self._variants):
                theirs[index].append(self._peer.long_speeds(self._gguf, variant, LONG_TOKENS))
        for which, work in enumerate(["prefill of", "decode after"]):
            best = max(
                ([s[which] for s in each] for each in theirs.values()), key=statistics.median
            )
            self._add(f"{self._name} {work} {LONG_TOKENS}", (s[which] for s in ours), best, 1)

    def alone(self) -> None:
        together, single = [], []
        for _ in range(self._rounds):
            together.append(batch_speed(self._model, BATCH))
            single.append(batch_speed(self._model, 1))
        work = f"{self._name} decode"
        self._table.add(
            Result(f"{work} of {BATCH}", self._shape, "of one", together, single, BATCH_TARGET)
        )
        rounds = paired_rounds(self._model, SHORT_ROUNDS * self._rounds)
        read, memory = map(list, zip(*rounds, strict=True))
        target = MEMORY_TARGET if self._match.file_type == "Q8_0" else None
        self._table.add(Result(f"{work}, GB/s", self._shape, "memory", read, memory, target))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", nargs="?", type=Path, help="the path of the program")
    parser.add_argument("--shape", action="append", choices=ALL_SHAPES, help="default: the small")
    parser.add_argument("--work", action="append", choices=["short", "long", "alone"])
    parser.add_argument("--type", action="append", choices=[each.file_type for each in MATCHES])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    peer = arguments.llama_bench and LlamaBench(arguments.llama_bench, torch.get_num_threads())
    works = arguments.work or (["short", "long", "alone"] if peer else ["alone"])
    if not peer and works != ["alone"]:
        parser.error("that work needs the path of a llama-bench")

    print(f"{processor()}, {tensorweld.kernel_sets()[0]} kernels")
    table = Table()
    for shape in arguments.shape or SHAPES:
        make_files(shape, bool(peer))
        for work in works:
            for match in MATCHES:
                if match.file_type in (arguments.type or [match.file_type]):
                    getattr(Contest(shape, match, peer, arguments.rounds, table), work)()
    table.show()


if __name__ == "__main__":
    main()
