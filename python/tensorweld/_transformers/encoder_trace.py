"""Tracing a Transformers encoder, with its batch and its tokens symbolic."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .cache import CacheLayout
from .fakes import copy_with, empty, model_tensors, on_fake_tensors
from .idioms import following_idioms
from .tracing import TRACED_SIZES, Observing, Outputs, Trace, Traced, Types, outputs_of

_KEYWORDS = ("logits_to_keep", "output_hidden_states")  # which a form holds, if they are 1 or True


def flattened(output: Any) -> dict[str, Any]:
    """A tuple's items become fields of their own, such as `hidden_states.0`."""
    fields: dict[str, Any] = {}
    for name, value in output.items():
        is_tuple = isinstance(value, tuple) and value
        fields |= (
            {f"{name}.{i}": each for i, each in enumerate(value)} if is_tuple else {name: value}
        )
    return fields


def unflattened(fields: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    whole: dict[str, Any] = {}
    for path, tensor in fields.items():
        name, is_item, _ = path.partition(".")
        whole[name] = (*whole.get(name, ()), tensor) if is_item else tensor
    return whole


@dataclass(frozen=True)
class EncoderForm:
    """The Form of a call without a cache. Its graph takes the inputs in their order."""

    # Each one's name, dtype, and sizes after the batch and any tokens.
    inputs: tuple[tuple[str, torch.dtype, tuple[int, ...]], ...]
    has_tokens: bool = True
    logits_to_keep: int = 0
    output_hidden_states: bool = False

    @property
    def first_sizes(self) -> tuple[int, ...]:
        return TRACED_SIZES[: 1 + self.has_tokens]

    def types(self, sizes: Sequence[Any]) -> Types:
        return [(dtype, (*sizes, *rest)) for _, dtype, rest in self.inputs]

    def call(self, model: Any, inputs: Sequence[torch.Tensor], **keywords: Any) -> Any:
        given = {name: each for (name, *_), each in zip(self.inputs, inputs, strict=True)}
        kept = {name: getattr(self, name) for name in _KEYWORDS if getattr(self, name)}
        with following_idioms():
            return type(model).forward(model, **given, **kept, **keywords, return_dict=True)

    def dry_run(
        self, model: Any, sizes: Sequence[int], keywords: Mapping[str, Any], observing: Observing
    ) -> tuple[CacheLayout, Outputs]:
        with on_fake_tensors(model, ShapeEnv()):
            state = empty([(each.dtype, each.shape) for each in model_tensors(model).values()])
            inputs = empty(self.types(sizes))
            with copy_with(model, state) as copy, observing([*state, *inputs]):
                output = self.call(copy, inputs, **keywords)
        return CacheLayout([], []), replace(outputs_of(flattened(output), None), type=type(output))

    def trace(
        self, model: Any, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
    ) -> Trace:
        return TracedEncoder(model, self).trace(sizes, with_sources)


class TracedEncoder(Traced):
    def __init__(self, model: Any, form: EncoderForm) -> None:
        super().__init__(model)
        self._form = form

    def input_types(self, *sizes: Any) -> Types:
        return self._form.types(sizes)

    def compute(
        self, model: Any, inputs: Sequence[torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[Any]]:
        return flattened(self._form.call(model, inputs)), []
