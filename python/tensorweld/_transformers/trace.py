"""Tracing one step of a Transformers decoder, with the batch, tokens and cache capacity symbolic.

One graph then serves prefill and decode. Dynamo would make two, since it specialises a size of 1,
and would check hundreds of guards at each token.
"""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, StaticLayer

from .._fx import nodes
from .._fx.text import expression
from .cache import CacheLayout, TokenType, exact_past, held_by
from .cross import Cross, Source
from .fakes import copy_with, empty, model_tensors, on_fake_tensors
from .fast_path import Untraceable, cache_keyword
from .given_masks import Kinds, as_argument
from .idioms import following_idioms
from .stand_ins import carried_by
from .states import StateType, WithStates
from .tracing import TRACED_SIZES, Observing, Outputs, Trace, Traced, Types, outputs_of
from .value_numbers import ValueNumbers

# The rows of image features, or an encoder's positions, are a fourth size where a step has them.
TRACED_FEATURES = 5
_TRACED_LENGTH = 18  # within any table of positions

# Transformers' names for image features that are added after the first layers, and for where.
FEATURES, FEATURE_MASK = "deepstack_visual_embeds", "visual_pos_masks"


@dataclass(frozen=True)
class StepForm:
    """The Form of a step. Its graph takes the source, the mask over the cache's capacity, the
    number of tokens cached, the form's further inputs, any given masks, and the cache's buffers."""

    source: str  # "input_ids" or "inputs_embeds"
    dtype: torch.dtype
    trailing: tuple[int, ...]  # the source's sizes after batch and tokens
    positions: bool
    last_logits_only: bool
    position_axes: tuple[int, ...] = ()  # the positions' sizes before batch and tokens
    feature_count: int = 0
    position_dtype: torch.dtype = torch.int64
    feature_dtype: torch.dtype = torch.float32
    cross: Cross | Source | None = None
    # For code that needs the cache's length as a number: the graph then takes just the part of
    # the buffers that the step fills, so its capacity is that length.
    exact_capacity: bool = False
    masks: Kinds = ()

    @property
    def first_sizes(self) -> tuple[int, ...]:
        sizes = (*TRACED_SIZES[:2], _TRACED_LENGTH) if self.exact_capacity else TRACED_SIZES
        return (*sizes, TRACED_FEATURES) if self.feature_count or self.cross else sizes

    def dry_run(
        self, model: Any, sizes: Sequence[int], keywords: Mapping[str, Any], observing: Observing
    ) -> tuple[CacheLayout, Outputs]:
        layout, outputs = _dry_run(model, self, sizes, keywords, observing)
        if self.exact_capacity or any(each.is_own for each in layout.states):
            # Other code may run on a cache that has a past.
            _Step(model, self, layout).dry_run(sizes, keywords, observing)
        return layout, outputs

    def trace(
        self, model: Any, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
    ) -> Trace:
        return trace_step(model, self, layout, sizes, with_sources)

    def first_inputs(
        self, source: torch.Tensor, mask: torch.Tensor, past: int, positions: torch.Tensor | None
    ) -> list[torch.Tensor]:
        """The graph's, up to the positions."""
        inputs = [source, mask, torch.tensor(past, device="cpu")]
        if positions is not None:
            inputs.append(positions.expand(*self.position_axes, *source.shape[:2]))
        return inputs

    def further_types(self, batch: Any, tokens: Any, rows: Any) -> Types:
        """Of the inputs that only some forms have: the positions, and then features after their
        mask, or what comes from an encoder."""
        types: Types = [
            (self.position_dtype, (*self.position_axes, batch, tokens))
        ] * self.positions
        types += [(torch.bool, (batch, tokens))] * bool(self.feature_count)
        types += self.cross.types(batch, rows) if self.cross else []
        return types + [(self.feature_dtype, (rows, *self.trailing))] * self.feature_count

    def mask_types(self, batch: Any, tokens: Any, capacity: Any) -> Types:
        return [(dtype, (batch, 1, tokens, capacity)) for _, dtype in self.masks]

    def arguments(self, source: torch.Tensor, further: Sequence[torch.Tensor]) -> dict[str, Any]:
        given: dict[str, Any] = {self.source: source, "use_cache": True, "return_dict": True}
        given |= {"position_ids": further[0]} if self.positions else {}
        if self.feature_count:
            mask, *features = further[self.positions :][: 1 + self.feature_count]
            given |= {FEATURE_MASK: mask, FEATURES: features}
        return given | ({"logits_to_keep": 1} if self.last_logits_only else {})


class _GrowingCache(WithStates, DynamicCache):  # type: ignore[misc]
    """That of a dry run."""

    def update_indexer(self, indexer_key_states: torch.Tensor, layer_idx: int) -> torch.Tensor:
        self.layers += [DynamicLayer() for _ in range(len(self.layers), layer_idx + 1)]
        vars(self.layers[layer_idx])["indexer_keys"] = indexer_key_states
        return indexer_key_states


class _FixedCache(WithStates, Cache):  # type: ignore[misc]
    """That of a trace."""


def _forward(
    model: Any, form: StepForm, arguments: dict[str, Any], further: Sequence[Any], cache: Any
) -> tuple[Outputs, dict[str, torch.Tensor]]:
    cache.mask, whole = arguments["attention_mask"], cache
    if form.masks:
        given = as_argument(form.masks, further[-len(form.masks) :])
        arguments = arguments | {"attention_mask": given}
    if form.cross:
        arguments, whole = form.cross.arguments(arguments, further[form.positions :], cache)
    with carried_by(cache), following_idioms() as cache.origins:
        output = type(model).forward(model, **arguments, **{str(cache_keyword(model)): whole})
    outputs = outputs_of(output, whole)
    tensors = {name: output[name] for name in outputs.shapes}
    tensors = form.cross.results(tensors, whole) if form.cross else tensors
    outputs.shapes = {name: tuple(each.shape) for name, each in tensors.items()}
    return outputs, tensors


def _first_call(
    model: Any,
    form: StepForm,
    sizes: Sequence[int],
    keywords: Mapping[str, Any],
    observing: Observing,
    states: Sequence[StateType] = (),
) -> tuple[Any, Outputs, dict[str, torch.Tensor]]:
    """On an empty cache, which is returned too. Its `states` are zeros."""
    batch, tokens = sizes[:2]
    rows = sizes[3] if form.cross else min(TRACED_FEATURES, batch * tokens)
    cache: Any = _GrowingCache()
    held = model_tensors(model).values()
    with on_fake_tensors(model, ShapeEnv()):
        state = empty([(tensor.dtype, tensor.shape) for tensor in held])
        types = [(form.dtype, (batch, tokens, *form.trailing)), (torch.bool, (batch, tokens))]
        types += form.further_types(batch, tokens, rows) + form.mask_types(batch, tokens, tokens)
        source, mask, *further = empty(types)
        arguments = {**form.arguments(source, further), "attention_mask": mask, **keywords}
        cache.is_token = mask
        with copy_with(model, state) as copy, observing([*state, source, mask, *further]):
            zeros = [source.new_zeros(batch, *each.shape, dtype=each.dtype) for each in states]
            cache.take_states(states, zeros)
            return cache, *_forward(copy, form, arguments, further, cache)


def _require_zeros_for_no_state(
    model: Any, form: StepForm, sizes: Sequence[int], states: Sequence[StateType]
) -> None:
    numbers, results = ValueNumbers(), []
    for given in ((), states):
        cache, _, tensors = _first_call(model, form, sizes, {}, numbers.observing, given)
        cached = [each for layer in cache.layers if layer.is_initialized for each in held_by(layer)]
        results.append(numbers.results([*tensors.values(), *cached, *cache.stored]))
    if results[0] != results[1]:
        raise Untraceable("it keeps a state of an unknown kind, which may not start as zeros")


def _dry_run(
    model: Any,
    form: StepForm,
    sizes: Sequence[int],
    keywords: Mapping[str, Any],
    observing: Observing,
) -> tuple[CacheLayout, Outputs]:
    batch, tokens = sizes[:2]
    cache, outputs, _ = _first_call(model, form, sizes, keywords, observing)
    if form.masks and cache.state_types:
        raise Untraceable("its masks do not tell its recurrent layers which tokens are padding")
    if own := [each for each in cache.state_types if each.is_own]:
        _require_zeros_for_no_state(model, form, sizes, own)
    pairs = [held_by(each) if each.get_seq_length() else () for each in cache.layers]
    cached = [tensor for pair in pairs for tensor in pair]
    is_plain = all(t.dim() == 4 and t.shape[::2] == (batch, tokens) for t in cached)
    if not (is_plain and (cached or cache.state_types)):
        raise Untraceable("it does not keep a plain cache of keys and values")
    if not (cache.state_types or pairs[0]):  # Transformers asks that one how many came before
        raise Untraceable("the first layer of its cache stays empty")
    layers = [tuple(map(TokenType.of, pair)) or None for pair in pairs]
    return CacheLayout(layers, cache.state_types), outputs


def find_cache_layout(model: Any, form: StepForm) -> CacheLayout:
    return form.dry_run(model, form.first_sizes, {}, nullcontext)[0]


class _FunctionalLayer(StaticLayer):
    """A layer of fixed capacity whose update makes new tensors, so that a trace has no mutation."""

    def __init__(
        self, past: torch.Tensor, length: Any, capacity: Any, buffers: Sequence[torch.Tensor]
    ) -> None:
        """`length` is `past` as the model gets it."""
        super().__init__(max_cache_len=capacity)
        self.cumulative_length: Any = length
        self._end = past
        self._past, self.index_keys = past, list(buffers[2:])
        if buffers:
            self.keys, self.values = buffers[:2]
            self.dtype, self.device, self.is_initialized = self.keys.dtype, self.keys.device, True

    def get_seq_length(self) -> Any:
        """Also for a layer without keys, which a hybrid model may ask."""
        return self.cumulative_length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None and self.values is not None
        tokens = key_states.shape[2]
        slots = torch.arange(tokens, device=self.device) + self._end
        is_tensor, self._end = self.cumulative_length is self._end, self._end + tokens
        self.cumulative_length = self._end if is_tensor else self.cumulative_length + tokens
        self.keys = self.keys.index_copy(2, slots, key_states)
        self.values = self.values.index_copy(2, slots, value_states)
        return self.keys, self.values

    def update_indexer(self, keys: torch.Tensor) -> torch.Tensor:
        slots = torch.arange(keys.shape[1], device=self.device) + self._past
        self.index_keys[0] = self.index_keys[0].index_copy(2, slots, keys[:, None])
        return self.index_keys[0][:, 0]

    def buffers(self) -> list[Any]:
        return [self.keys, self.values, *self.index_keys] if self.is_initialized else []


class StepTraced(Traced):
    """Takes the inputs that StepForm lists."""

    def __init__(self, model: Any, form: StepForm, layout: CacheLayout) -> None:
        self.form, self.layout = form, layout
        self.buffer_count = len(layout.buffer_types(1, 1))
        super().__init__(model, self.buffer_count)

    def input_types(self, *sizes: Any) -> Types:
        form, (batch, tokens, capacity, rows, *_) = self.form, (*sizes, 0)
        types: Types = [
            (form.dtype, (batch, tokens, *form.trailing)),
            (torch.bool, (batch, capacity)),
        ]
        types += [(torch.int64, ()), *form.further_types(batch, tokens, rows)]
        types += form.mask_types(batch, tokens, capacity)
        return types + self.layout.buffer_types(batch, capacity)


class _Step(StepTraced):
    def dry_run(
        self, sizes: Sequence[int], keywords: Mapping[str, Any], observing: Observing
    ) -> None:
        with on_fake_tensors(self.model, ShapeEnv()):
            state = empty([(tensor.dtype, tensor.shape) for tensor in self.held])
            inputs = empty(self.input_types(*sizes))
            with copy_with(self.model, state) as copy, observing([*state, *inputs]):
                self._run(copy, inputs, keywords)

    def compute(
        self, model: Any, inputs: Sequence[torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[Any]]:
        return self._run(model, inputs, {})

    def _run(
        self, model: Any, inputs: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, torch.Tensor], list[Any]]:
        source, mask, past, *further = inputs[: -self.buffer_count]
        length, capacity = past, mask.shape[1]
        if self.form.exact_capacity:
            length = capacity - source.shape[1]
            past = exact_past(past, source.shape[1], capacity)
        buffers = iter(inputs[-self.buffer_count :])
        layers = [
            _FunctionalLayer(past, length, capacity, [next(buffers) for _ in token or ()])
            for token in self.layout.layers or [None]
        ]
        cache = _FixedCache(layers=list(layers))
        cache.take_states(self.layout.states, list(buffers))
        if self.layout.states:
            slots = torch.arange(source.shape[1], device="cpu") + past
            cache.is_token = mask.index_select(1, slots)
        arguments = self.form.arguments(source, further) | {"attention_mask": mask, **keywords}
        _, outputs = _forward(model, self.form, arguments, further, cache)
        written = [t for each in layers for t in each.buffers()]
        return outputs, [*written, *cache.states.values()]


def _require_mask(module: GraphModule, step: _Step) -> None:
    inputs = module.graph.find_nodes(op="placeholder")[len(step.held) : -step.buffer_count]
    masks = inputs[-len(step.form.masks) :] if step.form.masks else inputs[1:2]
    if all("sym_size" in str(user.target) for mask in masks for user in mask.users):
        raise Untraceable("its attention takes no mask, and would see the cache's empty room")


def _require_any_capacity(graph: torch.fx.Graph, capacity: Any) -> None:
    """Code that was written for a cache that grows may take the capacity for the length."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        start = node.args[2] if len(node.args) > 2 else None
        if isinstance(start, Node) and expression(nodes.value(start)).has(capacity):
            raise Untraceable("it takes the end of its cache's room for the latest token")


def _require_no_numbers(graph: torch.fx.Graph) -> None:
    if graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default):
        raise Untraceable("it reads a tensor as a number")


def trace_step(
    model: Any, form: StepForm, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
) -> Trace:
    step = _Step(model, form, layout)
    trace = step.trace(sizes, with_sources)
    _require_mask(trace.module, step)
    if not model._can_compile_fullgraph:  # which is how Transformers vouches for a model
        _require_no_numbers(trace.module.graph)
        if not form.exact_capacity:
            _require_any_capacity(trace.module.graph, trace.facts.symbols[2])
    return trace
