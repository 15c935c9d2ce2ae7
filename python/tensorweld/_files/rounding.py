"""Calibrating `quantize="int4"`: the runs that the C library asks for, and the cache of results."""

import contextlib
import hashlib
import json
import os
import random
import sys
import tempfile
import threading
import warnings
from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import _native
from .._options import Options, option_pairs
from .._storage import cache_folder, keep_newest, replacing

_METHOD = 2  # changes when the same inputs would give another file
_MOST_FILES = 16
_SETTINGS = ("bits", "quantize_head", "quantize_skip", "head_name")

_SEQUENCES, _SAMPLED_TOKENS = 96, 128
_WINDOW, _MOST_TOKENS = 512, 1 << 16  # all windows are one batch, and so in memory at once
_EXCERPT_TOKENS = 64
_SAMPLING_SHARE = 0.2  # of the time, for a model that is large enough to wait for

_NO_MORE, _EXCERPT = 0, 1  # tw_rounding_run

Rows = list[list[int]]
Digests = Mapping[str, int]  # of a model's parameters and buffers, by their paths
LIFTED_CONSTANT = "constant_"  # starts the name of an exported tensor that only the trace had
NOTHING_TO_CALIBRATE = "the model is quantised already, so int4 has nothing to calibrate"


class Progress:
    """A bar with the time left, which follows the C library from another thread."""

    def __init__(self, engine: "_native.EngineHandle") -> None:
        self._engine = engine
        self.before = 0.0  # the share of the whole that came before the library's runs

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        from tqdm import tqdm

        def follow() -> None:
            while not ended.wait(0.5):
                bar.n = self.before + (1 - self.before) * _native.rounding_progress(self._engine)
                bar.update(0)

        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}, {remaining} left"
        bar = tqdm(
            desc="tensorweld: calibrating int4, once", total=1, bar_format=layout,
            delay=2, mininterval=1 if sys.stderr.isatty() else 20, miniters=0, smoothing=0,
        )  # fmt: skip
        ended, follower = threading.Event(), threading.Thread(target=follow)
        follower.start()
        try:
            yield
            bar.n = 1
        finally:
            ended.set()
            follower.join()
            bar.close()


# Gets the inputs ready, and returns what runs the model on their excerpt and on all of them.
Runs = Callable[[Progress], tuple[Callable[[], object], Callable[[], object]]]


def _write(engine: "_native.EngineHandle", runs: Runs, path: Path) -> None:
    progress = Progress(engine)
    _native.calibrate(engine, True)
    try:
        with progress.shown():
            excerpt, whole = runs(progress)
            while (wanted := _native.rounding_next(engine)) != _NO_MORE:
                (excerpt if wanted == _EXCERPT else whole)()
        _native.save_rounding(engine, os.fsencode(path))
    finally:
        _native.calibrate(engine, False)


def calibrate(
    engine: "_native.EngineHandle",
    options: Options,
    digests: Digests,
    inputs: object,
    runs: Runs,
) -> None:
    """`inputs` is JSON that tells inputs apart."""
    settings = option_pairs({key: options.get(key) for key in _SETTINGS})
    kernels = _native.engine_facts(engine)[0]
    facts = _METHOD, sorted(digests.items()), repr(settings), kernels, inputs
    path = cache_folder("rounded") / hashlib.sha256(json.dumps(facts).encode()).hexdigest()[:32]
    if path.exists():
        try:
            _native.load_rounding(engine, os.fsencode(path))
            with contextlib.suppress(OSError):
                path.touch()
            return
        except ValueError as error:
            warnings.warn(f"{error}; calibrating again", stacklevel=2)
    with contextlib.ExitStack() as stack:
        try:
            partial = stack.enter_context(replacing(path))
        except OSError as error:
            warnings.warn(f"the calibration is not kept for later starts: {error}", stacklevel=2)
            partial = Path(stack.enter_context(tempfile.TemporaryDirectory()), path.name)
        _write(engine, runs, partial)
        _native.load_rounding(engine, os.fsencode(partial))
    with contextlib.suppress(OSError):
        keep_newest(path.parent, _MOST_FILES)


@dataclass(frozen=True)
class LanguageModel:
    """`step` takes rows of tokens, and whether they follow those of its last call. It returns each
    row's last logits as fp32."""

    step: Callable[[Rows, bool], Sequence[bytes]]
    vocabulary: int
    positions: int  # 0 if there is no limit
    first_token: Any  # the generation config's bos_token_id

    def _sample(self, progress: Progress) -> Rows:
        """Each sequence starts at a random token, for variety. Half have the model's first token
        before it, without which some models go astray."""
        draws = random.Random(0)
        has_first = isinstance(self.first_token, int) and 0 <= self.first_token < self.vocabulary
        rows = [
            [int(draws.random() * self.vocabulary) for _ in range(2)] for _ in range(_SEQUENCES)
        ]
        for row in rows[::2] if has_first else []:
            row[0] = self.first_token
        length, sampler = min(_SAMPLED_TOKENS, self.positions or _SAMPLED_TOKENS), None
        for count in range(2, length):
            scores = self.step([row[-1:] for row in rows] if sampler else rows, sampler is not None)
            if sampler is None:
                sampler = _native.create_sampler(len(scores[0]) // 4, 0)
                _native.set_sampler(sampler, "temperature", array("d", [1]).tobytes())
            for row, logits in zip(rows, scores, strict=True):
                row.append(_native.choose_token(sampler, logits, b"", 0))
            progress.before = _SAMPLING_SHARE * count / length
        return rows

    def _windows(self, tokens: list[int]) -> Rows:
        """The last one overlaps the one before, so that all are as long."""
        if not 0 < len(tokens) <= _MOST_TOKENS:
            raise ValueError(f"int4 calibrates on 1 to {_MOST_TOKENS} tokens, not {len(tokens)}")
        length = min(_WINDOW, self.positions or _WINDOW, len(tokens))
        return [tokens[: start + length][-length:] for start in range(0, len(tokens), length)]

    def calibrate(
        self,
        engine: "_native.EngineHandle",
        options: Options,
        digests: Digests,
        prompts: Rows | None,
    ) -> None:
        """Without `prompts`, on text that the model samples itself."""
        given = None if prompts is None else self._windows([t for row in prompts for t in row])

        def runs(progress: Progress) -> tuple[Callable[[], object], Callable[[], object]]:
            rows = given or self._sample(progress)
            excerpt = [rows[-1][:_EXCERPT_TOKENS]]
            return lambda: self.step(excerpt, False), lambda: self.step(rows, False)

        calibrate(engine, options, digests, given, runs)
