"""Speculation inside Transformers' own `generate()`.

A step also runs the tokens that are guessed to follow. When the loop comes back with one of those,
its logits are there already. The loop chooses each token as ever, from the same bits, so any
sampler and any seed give the same answer.
"""

import copy
import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

from .. import _native

Step = Callable[[Sequence[Any], dict[str, Any]], Any]

_MOST_GUESSES = 7  # a longer step counts as a prompt, and has every weight checked
_PER_TOKEN = ("position_ids", "cache_position")

_current: ContextVar["Lookahead | None"] = ContextVar("lookahead", default=None)


def _written_layers(cache: Any) -> list[Any]:
    return [layer for layer in getattr(cache, "layers", ()) if getattr(layer, "buffers", None)]


def _extended(kwargs: dict[str, Any], guesses: list[int]) -> dict[str, Any]:
    ids, mask = kwargs["input_ids"], kwargs.get("attention_mask")
    longer = {"input_ids": torch.cat([ids, ids.new_tensor([guesses])], 1)}
    if mask is not None:
        longer["attention_mask"] = torch.cat([mask, mask.new_ones(1, len(guesses))], 1)
    for name in _PER_TOKEN:
        if kwargs.get(name) is not None:
            longer[name] = kwargs[name] + torch.arange(1 + len(guesses))
    return kwargs | longer


class Lookahead:
    """For one call to `generate`. It leaves alone all but one sequence on one cache."""

    def __init__(self) -> None:
        self._lookup = _native.create_lookup()
        self._cache: Any = None
        self._tokens = array("q")  # those in the cache
        self._ahead: list[tuple[int, Any]] = []  # each guess with its output

    def step(self, run: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        ids, cache = kwargs.get("input_ids"), kwargs.get("past_key_values")
        if (
            args
            or cache is None
            or ids is None
            or len(ids) != 1
            or not kwargs.get("return_dict", True)
        ):
            return run(args, kwargs)
        if self._cache is None:
            self._cache, self._tokens = cache, array("q", [-1] * cache.get_seq_length())
        if cache is not self._cache:
            return run(args, kwargs)
        layers = _written_layers(cache)
        past = layers[0].length if layers else cache.get_seq_length()
        continues = bool(layers) and ids.shape[1] == 1 and past == len(self._tokens)
        del self._tokens[past:]
        self._tokens.extend(ids[0].tolist())
        if continues and self._ahead and self._ahead[0][0] == self._tokens[-1]:
            for layer in layers:
                layer.length += 1
            return self._ahead.pop(0)[1]
        self._ahead = []
        return self._guess(run, kwargs, layers) if continues else run(args, kwargs)

    def _guess(self, run: Step, kwargs: dict[str, Any], layers: list[Any]) -> Any:
        """No guess makes the cache grow, which a plain step would not have done."""
        room = layers[0].buffers[0].shape[2] - len(self._tokens) - 1
        guesses = _native.lookup_guess(self._lookup, self._tokens.tobytes())
        guesses = guesses[: max(min(room, _MOST_GUESSES), 0)]
        every_row = {"logits_to_keep": 0} if "logits_to_keep" in kwargs else {}
        start = time.perf_counter()
        try:
            output = run((), (_extended(kwargs, guesses) if guesses else kwargs) | every_row)
        except IndexError:  # a guess may lie beyond a table of positions
            if not guesses:
                raise
            return run((), kwargs | every_row)
        _native.lookup_note_step(
            self._lookup, 1 + len(guesses), 1e3 * (time.perf_counter() - start)
        )
        for layer in layers:
            layer.length -= len(guesses)
        rows = output.logits.split(1, dim=1)
        for guess, row in zip(guesses, rows[1:], strict=True):
            self._ahead.append((guess, copy.copy(output)))
            self._ahead[-1][1].logits = row
        output.logits = rows[0]
        return output


@contextmanager
def looking_ahead(is_wanted: bool) -> Iterator[None]:
    token = _current.set(Lookahead() if is_wanted else None)
    try:
        yield
    finally:
        _current.reset(token)


def stop_looking_ahead() -> None:
    """For the rest of this call to `generate`."""
    _current.set(None)


def step_ahead(run: Step, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    lookahead = _current.get()
    return lookahead.step(run, args, kwargs) if lookahead else run(args, kwargs)
