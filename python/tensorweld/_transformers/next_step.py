"""The decode step after a decode step, which differs from it in little but its tokens.

Each step drives Python's objects out of the processor's caches, so that sorting a call's arguments
and describing its cache anew would take a tenth of a small model's time.
"""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from .. import _native
from .cache import StepCache, step_mask
from .model_state import ModelState
from .step_call import StepCall, token_mask
from .stored_step import StoredGraph
from .traces import FormTraces
from .watch import SCALARS

_MASK, _POSITIONS = "attention_mask", "position_ids"
_serial_of, _length_of = operator.attrgetter("serial"), operator.attrgetter("length")


def _kind(name: str, value: Any) -> object:
    """What must stay the same of an argument. The mask grows, and the cache is checked apart."""
    if isinstance(value, Tensor):
        return type(value), value.is_cpu, value.dtype, value.ndim if name == _MASK else value.shape
    return type(value), value if isinstance(value, SCALARS) else None


def _kinds(named: Mapping[str, Any]) -> list[object]:
    return [*named, *map(_kind, named, named.values())]


def is_repeatable(call: StepCall, traces: FormTraces, written: object) -> bool:
    """Whether the step has no inputs but one token, its position, and the keys and values."""
    return (
        call.source.shape[1] == 1
        and type(call.cache) is DynamicCache
        and isinstance(written, StepCache)
        and not (written.applies_window or traces.layout.states or call.form.exact_capacity)
        and bool(written.layers)
        and not (call.features or call.encoded or call.masks)
        and call.returns_dict
    )


class NextStep:
    """Made after a repeatable step. It holds no part of the cache, so as not to keep that alive."""

    def __init__(
        self,
        named: Mapping[str, Any],
        call: StepCall,
        state: ModelState,
        traces: FormTraces,
        inputs: Sequence[Tensor],
        graph: StoredGraph,
    ) -> None:
        """`inputs` are the step's own, which stand between the model's and the cache's."""
        self._state, self.form, self._traces = state, call.form, traces
        self._kinds = _kinds(named)
        self._cache_keyword = next(name for name in named if named[name] is call.cache)
        self._indices = [index for index, token in enumerate(traces.layout.layers) if token]
        layers = [call.cache.layers[index] for index in self._indices]
        self._serials = list(map(_serial_of, layers))
        self._batch, self._capacity = inputs[1].shape
        buffers = [buffer for layer in layers for buffer in layer.buffers]
        varying = range(len(state.tensors), len(state.tensors) + len(inputs))
        self._run = graph.bind([*state.tensors, *inputs, *buffers], varying)

    def writable_layers(self, cache: DynamicCache, guarded: bool = True) -> list[Any]:
        """Those that the step writes, if they have the same buffers and room in them. If it is
        `guarded`, the model must also be as it was."""
        try:
            layers = list(map(cache.layers.__getitem__, self._indices))
            if cache.offloading or list(map(_serial_of, layers)) != self._serials:
                return []
        except (AttributeError, IndexError):  # layers were replaced or removed
            return []
        past, *others = set(map(_length_of, layers))
        has_room = _native.cache_capacity(past + 1, self._capacity) == self._capacity
        if others or not has_room or torch.is_grad_enabled():
            return []
        is_same = not guarded or (self._state.holds(False) and self._traces.holds(False))
        return layers if is_same else []

    def run(
        self, inputs: Sequence[Tensor], layers: list[Any], guarded: bool = True
    ) -> dict[str, Tensor]:
        fields = dict(zip(self._traces.outputs.shapes, self._run(inputs, guarded), strict=True))
        length = layers[0].length + 1
        for layer in layers:
            layer.length = length
        return fields

    def _inputs(self, named: Mapping[str, Any], past: int) -> list[Tensor]:
        given = named.get(_MASK)
        is_token = None if given is None else token_mask(given, (self._batch, past + 1))
        mask = step_mask(self._batch, self._capacity, range(past + 1), is_token)
        return self.form.first_inputs(named[self.form.source], mask, past, named.get(_POSITIONS))

    def _layers_for(self, named: Mapping[str, Any]) -> list[Any]:
        is_alike = _kinds(named) == self._kinds
        return self.writable_layers(named[self._cache_keyword]) if is_alike else []

    def take(self, named: Mapping[str, Any]) -> Any:
        """The model's output, or None if this is not such a step."""
        layers = self._layers_for(named)
        if not layers:
            return None
        fields = self.run(self._inputs(named, layers[0].length), layers)
        outputs, cache = self._traces.outputs, named[self._cache_keyword]
        return outputs.type(**fields, **dict.fromkeys(outputs.cache_fields, cache))

    def steps_after(self, named: Mapping[str, Any]) -> "Steps | None":
        """`named` are the arguments of the step that was just made."""
        layers = self._layers_for(named)
        if not layers or self.form.source != "input_ids":
            return None
        inputs = [each.clone() for each in self._inputs(named, layers[0].length - 1)]
        return Steps(self, named[self._cache_keyword], inputs)


class Steps:
    """Decode steps in a row, each a position further. Their inputs change in place, through NumPy,
    which costs a fraction of PyTorch's operators."""

    def __init__(self, step: NextStep, cache: DynamicCache, inputs: list[Tensor]) -> None:
        self._step, self._cache, self._inputs = step, cache, inputs
        self._ids, self._mask, *self._counters = (each.numpy() for each in inputs)
        self._past = int(self._counters[0]) + 1

    def __call__(self, tokens: list[int], guarded: bool) -> Tensor | None:
        """The logits, or None if anything else has changed."""
        layers = self._step.writable_layers(self._cache, guarded)
        if not layers or layers[0].length != self._past:
            return None
        self._ids[:, 0], self._mask[:, self._past] = tokens, True
        for counter in self._counters:
            counter += 1
        self._past += 1
        return self._step.run(self._inputs, layers, guarded)["logits"]
