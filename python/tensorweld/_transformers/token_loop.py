"""The loop of a greedy or a sampled `generate()`, without its bookkeeping for each token.

Transformers grows a mask and positions, slices them again and asks each criterion, in dozens of
small operators on cold caches. Here it still prepares the call, and makes the inputs of every step
that is not just like the last. Its logits processors and PyTorch's generator choose as ever.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache
from transformers.generation import utils
from transformers.generation.stopping_criteria import EosTokenCriteria, MaxLengthCriteria

# Takes a token for each sequence. Returns the logits, or None if it can no longer make the step.
Step = Callable[[Tensor], Tensor | None]
# Takes the arguments of the step that was just made.
StepsAfter = Callable[[dict[str, Any]], Step | None]

_SKIPPED_METHODS = (
    "_sample",
    "prepare_inputs_for_generation",
    "_update_model_kwargs_for_generation",
    "_has_unfinished_sequences",
)


def _is_plain(model: Any) -> bool:
    """Whether no code but Transformers' usual one would run round a step."""
    homes = [getattr(getattr(model, name), "__globals__", None) for name in _SKIPPED_METHODS]
    return (
        all(home is vars(utils) for home in homes)
        and type(model).__module__.startswith("transformers.")
        and not (model._forward_hooks or model._forward_pre_hooks)
    )


class _Ends:
    """Which sequences have ended. The usual criteria are asked only when one might say so."""

    def __init__(self, criteria: Any, batch: int, pad: Tensor | None) -> None:
        self._criteria, self.ended = criteria, [False] * batch
        self._pad = pad if any(hasattr(each, "eos_token_id") for each in criteria) else None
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

    def padded(self, tokens: Tensor) -> Tensor:
        if self._pad is None or not any(self.ended):
            return tokens
        return torch.where(torch.tensor(self.ended, device="cpu"), self._pad, tokens)

    def note(self, sequences: Tensor, tokens: Tensor) -> None:
        if sequences.shape[1] >= self._least_length or not self._eos.isdisjoint(tokens.tolist()):
            stops = self._criteria(sequences, None).tolist()
            self.ended = [bool(old or new) for old, new in zip(self.ended, stops, strict=True)]


def _choose(scores: Tensor, draws: bool) -> Tensor:
    if draws:
        return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if scores.dtype is torch.float32:  # NumPy's search is vectorised, and breaks ties alike
        return torch.from_numpy(scores.numpy().argmax(-1))
    return scores.argmax(-1)


class _Steps:
    """The model's steps, by the short cut where there is one."""

    def __init__(self, model: Any, steps_after: StepsAfter, kwargs: dict[str, Any]) -> None:
        self._model, self._steps_after, self._kwargs = model, steps_after, kwargs
        self._short_cut: Step | None = None
        self._output: Any = None
        self._behind = 0  # the tokens that `kwargs` do not yet count

    def first(self, prompts: Tensor, config: Any) -> Any:
        self._output = self._model._prefill(prompts, config, self._kwargs)
        return self._output.logits

    def next(self, sequences: Tensor, tokens: Tensor) -> Any:
        self._behind += 1
        logits = self._short_cut(tokens) if self._short_cut else None
        if logits is not None:
            return logits
        model = self._model
        self._kwargs = model._update_model_kwargs_for_generation(
            self._output, self._kwargs, num_new_tokens=self._behind
        )
        self._behind = 0
        inputs = model.prepare_inputs_for_generation(
            sequences, next_sequence_length=1, **self._kwargs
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

    steps = _Steps(model, steps_after, kwargs)
    ends = _Ends(stopping_criteria, len(prompts), config._pad_token_tensor)
    sequences, logits = prompts, steps.first(prompts, config)
    while True:
        scores = logits_processor(sequences, logits[:, -1].to(torch.float32, copy=True))
        tokens = ends.padded(_choose(scores, config.do_sample))
        sequences = torch.cat([sequences, tokens.unsqueeze(1)], 1)
        ends.note(sequences, tokens)
        if streamer is not None:
            streamer.put(tokens.clone())
        if all(ends.ended):
            break
        logits = steps.next(sequences, tokens)
    if streamer is not None:
        streamer.end()
    return sequences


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
