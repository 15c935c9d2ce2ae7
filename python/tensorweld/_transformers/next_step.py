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
        self._position_shape = inputs[3].shape if call.form.positions else None
        buffers = [buffer for layer in layers for buffer in layer.buffers]
        varying = range(len(state.tensors), len(state.tensors) + len(inputs))
        self._run = graph.bind([*state.tensors, *inputs, *buffers], varying)

    def _layers_of(self, cache: DynamicCache) -> list[Any]:
        """Those that the step writes, if they have the same buffers and room in them."""
        try:
            layers = list(map(cache.layers.__getitem__, self._indices))
            if cache.offloading or list(map(_serial_of, layers)) != self._serials:
                return []
        except (AttributeError, IndexError):  # layers were replaced or removed
            return []
        past, *others = set(map(_length_of, layers))
        has_room = _native.cache_capacity(past + 1, self._capacity) == self._capacity
        return layers if has_room and not others else []

    def take(self, named: Mapping[str, Any]) -> Any:
        """The model's output, or None if this is not such a step."""
        if _kinds(named) != self._kinds or torch.is_grad_enabled():
            return None
        cache = named[self._cache_keyword]
        layers = self._layers_of(cache)
        if not (layers and self._state.holds(False) and self._traces.holds(False)):
            return None
        past, given = layers[0].length, named.get(_MASK)
        is_token = None if given is None else token_mask(given, (self._batch, past + 1))
        mask = step_mask(self._batch, self._capacity, range(past + 1), is_token)
        inputs = [named[self.form.source], mask, torch.tensor(past, device="cpu")]
        if self._position_shape:
            inputs.append(named[_POSITIONS].expand(self._position_shape))
        outputs = self._traces.outputs
        fields = dict(zip(outputs.shapes, self._run(inputs), strict=True))
        for layer in layers:
            layer.length = past + 1
        return outputs.type(**fields, **dict.fromkeys(outputs.cache_fields, cache))
