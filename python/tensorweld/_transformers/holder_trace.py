"""Tracing the step of a decoder whose cache is of its own class (see holder.py)."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from .cache import CacheLayout
from .fakes import copy_with, empty, model_tensors, on_fake_tensors
from .fast_path import Untraceable, cache_keyword
from .holder import Holder
from .idioms import following_idioms
from .stand_ins import carried_by
from .states import WithStates
from .trace import StepForm, StepTraced
from .tracing import Observing, Outputs, Trace, outputs_of
from .value_numbers import ValueNumbers


def _forward(model: Any, arguments: dict[str, Any], cache: Any) -> tuple[Any, Any]:
    """The output, and the cache in it."""
    keyword = str(cache_keyword(model))
    with carried_by(WithStates()), following_idioms():
        output = type(model).forward(model, **arguments, **{keyword: cache})
    if output.get(keyword) is None or (cache is not None and output[keyword] is not cache):
        raise Untraceable("it does not return the cache that it writes to")
    return output, output[keyword]


class HolderForm(StepForm):
    def _first_call(
        self,
        model: Any,
        sizes: Sequence[int],
        keywords: Mapping[str, Any],
        observing: Observing,
        holder: Holder | None = None,
    ) -> tuple[Any, Any]:
        """Without a cache, or with one of zeros."""
        batch, tokens = sizes[:2]
        with on_fake_tensors(model, ShapeEnv()):
            state = empty([(each.dtype, each.shape) for each in model_tensors(model).values()])
            types = [(self.dtype, (batch, tokens, *self.trailing)), (torch.bool, (batch, tokens))]
            source, mask, *further = empty(types + self.further_types(batch, tokens, 0))
            arguments = {**self.arguments(source, further), "attention_mask": mask, **keywords}
            with copy_with(model, state) as copy, observing([*state, source, mask, *further]):
                cache = holder.fill(holder.zeros(batch)) if holder else None
                return _forward(copy, arguments, cache)

    def dry_run(
        self, model: Any, sizes: Sequence[int], keywords: Mapping[str, Any], observing: Observing
    ) -> tuple[CacheLayout, Outputs]:
        if self.cross or self.feature_count:
            raise Untraceable("it takes another model's states beside a cache of its own class")
        numbers, larger = ValueNumbers(), (sizes[0] + 1, sizes[1])
        output, cache = self._first_call(model, sizes, keywords, numbers.observing)
        outputs = outputs_of(output, cache)
        holder = Holder(cache, self._first_call(model, larger, keywords, nullcontext)[1])

        def results(output: Any, cache: Any) -> object:
            return numbers.results([*map(output.get, outputs.shapes), *holder.tensors(cache)])

        without = results(output, cache)
        if without != results(*self._first_call(model, sizes, keywords, numbers.observing, holder)):
            raise Untraceable("it keeps a state of an unknown kind, which may not start as zeros")
        self._first_call(model, sizes, keywords, observing, holder)
        return CacheLayout([], holder.states, holder), outputs

    def trace(
        self, model: Any, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
    ) -> Trace:
        return _Step(model, self, layout).trace(sizes, with_sources)


class _Step(StepTraced):
    def compute(self, model: Any, inputs: Sequence[Tensor]) -> tuple[dict[str, Tensor], list[Any]]:
        source, mask, past, *further = inputs[: -self.buffer_count]
        holder, slots = self.layout.holder, torch.arange(source.shape[1], device="cpu") + past
        assert holder is not None
        cache = holder.fill([state.clone() for state in inputs[-self.buffer_count :]])
        arguments = self.form.arguments(source, further)
        output, _ = _forward(model, arguments | {"attention_mask": mask[:, slots]}, cache)
        fields = {name: output[name] for name in outputs_of(output, cache).shapes}
        return fields, holder.states_of(cache, source.shape[0])
