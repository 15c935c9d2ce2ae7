"""The loop of a greedy or a sampled `generate()`, without its bookkeeping for each token.

Transformers grows a mask and positions, slices them again and asks each criterion, in dozens of
small operators on cold caches. Here it still prepares the call, and makes the inputs of every step
that is not just like the last. Its logits processors and PyTorch's generator choose as ever.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.generation import utils
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria

from .. import _native
from .._runtime.weights import describe

# Takes a token for each sequence, and whether to check the guards. Returns the logits, or None if
# it can no longer make the step.
Step = Callable[[list[int], bool], Tensor | None]
# Takes the arguments of the step that was just made.
StepsAfter = Callable[[dict[str, Any]], Step | None]

# The guards take a tenth of a small model's step. Where the loop runs none of the caller's code,
# only another thread can change the model, and that has no claim to a particular token.
_GUARD_PERIOD = 16

_SKIPPED_METHODS = (
    "_sample",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)


def _tensor(tokens: list[Any]) -> Tensor:
    return torch.from_numpy(np.array(tokens, np.int64))  # sooner than torch.tensor


def _is_plain(model: Any) -> bool:
    """Whether no code but Transformers' usual one would run round a step."""
    homes = [getattr(getattr(model, name), "__globals__", None) for name in _SKIPPED_METHODS]
    return (
        all(home is vars(utils) for home in homes)
        and type(model).__module__.startswith("transformers.")
        and not (model._forward_hooks or model._forward_pre_hooks)
    )


def _may_run_callers_code(helper: object) -> bool:
    """Of a logits processor, a criterion or a streamer. Some of Transformers' hold a callback."""
    if not type(helper).__module__.startswith("transformers.generation."):
        return True
    return any(callable(held) for name, held in vars(helper).items() if name != "tokenizer")


class _Sequences:
    """The prompts and their answers so far. They are joined only for whoever reads them."""

    def __init__(self, prompts: Tensor) -> None:
        self._joined, self.length = prompts, prompts.shape[1]
        self._later: list[list[int]] = []

    def append(self, tokens: list[int]) -> None:
        self._later.append(tokens)
        self.length += 1

    def joined(self) -> Tensor:
        if self._later:
            self._joined = torch.cat([self._joined, _tensor(self._later).T], 1)
            self._later.clear()
        return self._joined


class _Ends:
    """Which sequences have ended. The usual criteria are asked only when one might say so."""

    def __init__(self, criteria: Any, batch: int, pad: Tensor | None) -> None:
        self._criteria, self.ended = criteria, [False] * batch
        has_eos = any(hasattr(each, "eos_token_id") for each in criteria)
        self._pad = int(pad) if has_eos and pad is not None else None
        self._eos: set[int] = set()
        self._least_length = math.inf
        for each in criteria:
            if type(each) is EosTokenCriteria:
                self._eos.update(each.eos_token_id.flatten().tolist())
            elif type(each) is MaxLengthCriteria:  # it warns beyond the model's positions
                positions = each.max_position_embeddings or math.inf
                self._least_length = min(self._least_length, each.max_length, positions)
            else:
                self._least_length = 0

    def padded(self, tokens: list[int]) -> list[int]:
        if self._pad is None:
            return tokens
        return [self._pad if end else own for own, end in zip(tokens, self.ended, strict=True)]

    def note(self, sequences: _Sequences, tokens: list[int]) -> None:
        if sequences.length >= self._least_length or not self._eos.isdisjoint(tokens):
            stops = self._criteria(sequences.joined(), None).tolist()
            self.ended = [bool(old or new) for old, new in zip(self.ended, stops, strict=True)]


def _choose(logits: Tensor, sequences: _Sequences, processors: Any, draws: bool) -> list[int]:
    is_bare = not (draws or processors) and type(logits) is Tensor and logits.is_cpu
    if is_bare and logits.itemsize == 2 and (tokens := _native.last_argmax(describe(logits))):
        return tokens
    scores = processors(sequences.joined(), logits[:, -1].to("cpu", torch.float32, copy=True))
    if draws:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0].tolist()
    # NumPy's search is vectorised, and breaks ties alike.
    return list((scores.numpy() if scores.dtype is torch.float32 else scores).argmax(-1).tolist())


class _Steps:
    """The model's steps, by the short cut where there is one."""

    def __init__(
        self, model: Any, steps_after: StepsAfter, kwargs: dict[str, Any], helpers: list[object]
    ) -> None:
        self._model, self._steps_after, self._kwargs = model, steps_after, kwargs
        self._guard_period = 1 if any(map(_may_run_callers_code, helpers)) else _GUARD_PERIOD
        self._short_cut: Step | None = None
        self._output: Any = None
        self._behind = 0  # the tokens that `kwargs` do not yet count

    def first(self, prompts: Tensor, config: Any) -> Any:
        self._output = self._model._prefill(prompts, config, self._kwargs)
        return self._output.logits

    def next(self, sequences: _Sequences, tokens: list[int]) -> Any:
        self._behind += 1
        guarded = self._behind % self._guard_period == 0
        logits = self._short_cut(tokens, guarded) if self._short_cut else None
        if logits is not None:
            return logits
        model = self._model
        self._kwargs = model._update_model_kwargs_for_generation(
            self._output, self._kwargs, num_new_tokens=self._behind
        )
        self._behind = 0
        inputs = model.prepare_inputs_for_generation(
            sequences.joined(), next_sequence_length=1, **self._kwargs
        ) | {"return_dict": True}
        self._output = model(**inputs)
        self._short_cut = self._steps_after(inputs) if _is_plain(model) else None
        return self._output.logits


def _sample(
    twin: Any,
    prompts: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **kwargs: Any,
) -> Any:
    (model, steps_after), config = twin._origin, generation_config
    has_cache = kwargs["use_cache"] and type(kwargs.get("past_key_values")) is DynamicCache
    is_special = synced_gpus or config.return_dict_in_generate or config.is_assistant
    if is_special or not (has_cache and prompts.is_cpu):
        settings = logits_processor, stopping_criteria, config, synced_gpus, streamer
        return model._sample(prompts, *settings, **kwargs)

    helpers = [logits_processor, stopping_criteria, *logits_processor, *stopping_criteria]
    steps = _Steps(model, steps_after, kwargs, helpers + [streamer] * (streamer is not None))
    ends = _Ends(stopping_criteria, len(prompts), config._pad_token_tensor)
    sequences, logits = _Sequences(prompts), steps.first(prompts, config)
    while True:
        tokens = ends.padded(_choose(logits, sequences, logits_processor, config.do_sample))
        sequences.append(tokens)
        ends.note(sequences, tokens)
        if streamer is not None:
            streamer.put(_tensor(tokens))
        if all(ends.ended):
            break
        logits = steps.next(sequences, tokens)
    if streamer is not None:
        streamer.end()
    return sequences.joined()


@functools.lru_cache(maxsize=256)
def _twin_class(cls: type) -> type:
    own = {"_sample": torch.compiler.disable(_sample), "__slots__": ("_origin",)}
    return type(cls.__name__, (cls,), own | {"__module__": cls.__module__})


def with_token_loop(model: Any, steps_after: StepsAfter) -> Any:
    """What to call `generate` on. That looks for its loop in the class, so this is the model's
    twin: of a subclass, with the very same attributes."""
    if not _is_plain(model):
        return model
    cls: type = type(model)
    twin: Any = object.__new__(_twin_class(cls))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_origin", (model, steps_after))
    return twin
