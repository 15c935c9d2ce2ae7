"""A model's step as `export` writes it, and as IR text from its configuration alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node
from transformers import DynamicCache

from .._checkpoints.loading import weightless_model
from .._files.hub import Checkpoint
from .._fx import nodes
from .._fx.for_running import Known
from .._fx.text import expression
from .._runtime.graph import Partition
from .._transformers.cache import window_of
from .._transformers.cross import Source
from .._transformers.fakes import model_tensors
from .._transformers.fast_path import (
    LeavesFastPath,
    Untraceable,
    cache_keyword,
    has_own_cache_class,
)
from .._transformers.holder_trace import HolderForm
from .._transformers.replay import REPLAY_LAYOUT, Replay
from .._transformers.rope import make_rope_traceable
from .._transformers.trace import StepForm, find_cache_layout
from .._transformers.tracing import SIZE_NAMES, Trace
from .repeats import Repeats

_LABELS = [*zip(SIZE_NAMES, (1, 128, 1024), strict=True), ("source_tokens", 128)]  # with examples

_FURTHER_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")

aten = torch.ops.aten


@contextmanager
def _logits_only(model: Any) -> Iterator[None]:
    """A config may still ask for what training needed, such as `output_router_logits`."""
    configs = {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}
    states = [vars(config) for config in configs.values() if hasattr(config, "return_dict")]
    saved = [dict(state) for state in states]
    for state in states:
        asked = [key for key in state if key.lstrip("_") in _FURTHER_OUTPUTS]
        state.update(dict.fromkeys(asked, False), return_dict=True)
    try:
        yield
    finally:
        for state, old in zip(states, saved, strict=True):
            state.update(old)


def _is_view_of(node: Any, source: Node) -> bool:
    while node is not source and getattr(node.target, "is_view", False):
        node = node.args[0]
    return node is source


def _take_length_from_mask(graph: Graph, mask: Node, positions: Node) -> None:
    """The largest position chooses the frequencies of some RoPEs. A long prompt is run in chunks,
    which must all choose alike, and only the mask shows where the whole of it ends."""

    def call(target: Any, *arguments: Any) -> Node:
        made = graph.call_function(target, arguments)
        made.meta["val"] = target(*torch.fx.map_arg(arguments, lambda each: each.meta["val"]))
        return made

    for node in graph.find_nodes(op="call_function", target=aten.max.default):
        if _is_view_of(node.args[0], positions):
            with graph.inserting_before(node):
                longest = call(aten.max.default, call(aten.sum.dim_IntList, mask, [1]))
                last = call(aten.sub.Tensor, longest, 1)
                node.args = (call(aten.maximum.default, node.args[0], last),)


def _offsets_in(graph: Graph) -> set[int]:
    """The integers in arithmetic on indices, among which is each window that a mask applies."""
    return {
        each
        for node in graph.nodes
        if any(word in str(node.target) for word in ("aten.add", "aten.sub", "div"))
        and not any(tensor.is_floating_point() for tensor in nodes.tensors_of(node))
        for each in node.args
        if isinstance(each, int)
    }


def _keep_only(trace: Trace, field: str) -> None:
    fields, graph = trace.facts.output_fields, trace.module.graph
    if field not in fields:
        raise ValueError(f"the model returns no {field}, but {', '.join(fields)}")
    results: Any = graph.output_node().args[0]
    graph.output_node().args = ([results[fields.index(field)]],)
    graph.eliminate_dead_code()
    trace.facts.output_fields = [field]


class Exported(ABC):
    """A trace on token ids, with the names that the C library knows."""

    output: str

    def __init__(self, model: Any, with_sources: bool) -> None:
        try:
            with torch.no_grad(), _logits_only(model):
                self.trace, names = self._trace(model, with_sources)
        except (RuntimeError, LeavesFastPath) as error:
            cause = str(error).partition("\n")[0]  # PyTorch adds pages of advice
            raise Untraceable(f"{type(model).__name__} is not one graph: {cause}") from error
        _keep_only(self.trace, self.output)
        tensors = model_tensors(model)
        self.names, self.held = list(tensors), list(tensors.values())
        self.placeholders: list[Node] = self.trace.module.graph.find_nodes(op="placeholder")
        for node, name in zip(self.placeholders[len(self.held) :], names, strict=True):
            node.name = node.target = node.meta["tensorweld_label"] = name
        self.trace.module.recompile()
        sizes = {expression(n) for node in self.placeholders for n in nodes.value(node).shape}
        labels = zip(self.trace.facts.symbols, _LABELS, strict=False)
        self.labels = {
            symbol: own for symbol, own in labels if own != _LABELS[3] or symbol in sizes
        }

    @abstractmethod
    def _trace(self, model: Any, with_sources: bool) -> tuple[Trace, list[str]]:
        """With the names of its inputs."""

    @abstractmethod
    def first_inputs(self, ids: torch.Tensor) -> list[torch.Tensor]:
        """All but the model's own tensors."""


def _source_of(model: Any) -> Source:
    """An encoder of sound takes as many frames as its convolutions turn into its positions."""
    name, config = model.main_input_name, model.config
    if name == "input_ids":
        return Source(name, torch.int64, None)
    if name != "input_features" or not hasattr(config, "num_mel_bins"):
        raise ValueError(
            f"the encoder takes {name}, and not token ids or a spectrogram of one size"
        )
    layers = (each for each in model.get_encoder().modules() if isinstance(each, torch.nn.Conv1d))
    frames = config.max_source_positions * math.prod(each.stride[0] for each in layers)
    return Source(name, model.dtype, (config.num_mel_bins, frames))


class Step(Exported):
    """A decoder's, or that of a whole encoder-decoder."""

    output = "logits"

    def __init__(self, model: Any, *, all_logits: bool = False, with_sources: bool = True) -> None:
        self.source = _source_of(model) if model.config.is_encoder_decoder else None
        form = HolderForm if has_own_cache_class(model) else StepForm
        self._form = form("input_ids", torch.int64, (), True, not all_logits, cross=self.source)
        super().__init__(model, with_sources)

    @property
    def exact_capacity(self) -> bool:
        return self._form.exact_capacity

    def _with_cache(self, model: Any, with_sources: bool) -> Trace:
        self.layout = find_cache_layout(model, self._form)
        try:
            return self._form.trace(model, self.layout, self._form.first_sizes, with_sources)
        except (RuntimeError, TypeError):  # as a tensor raises in the place of a number
            if not any(self.layout.layers):
                raise
        self._form = replace(self._form, exact_capacity=True)
        batch, tokens, _, *others = sizes = self._form.first_sizes
        trace = self._form.trace(model, self.layout, sizes, with_sources)
        if not trace.facts.holds_for((batch, tokens, tokens, *others)):
            raise Untraceable("its code takes another branch when its cache is empty")
        return trace

    def _replayed(self, model: Any, with_sources: bool) -> Trace:
        if self.source or not self._form.last_logits_only:
            raise Untraceable("it keeps no cache, and so can give only a decoder's last logits")
        self.layout, self._form = REPLAY_LAYOUT, replace(self._form, exact_capacity=True)
        return Replay(model).trace(self._form.first_sizes, with_sources)

    def _trace(self, model: Any, with_sources: bool) -> tuple[Trace, list[str]]:
        make_rope_traceable(model.modules())
        trace = (self._with_cache if cache_keyword(model) else self._replayed)(model, with_sources)
        names = ["input_ids", "attention_mask", "past_length", "position_ids"]
        names += ["source"] if self.source else []
        for number, token in enumerate(filter(None, self.layout.layers)):
            names += [f"{kind}_{number}" for kind in ("keys", "values", "index_keys")[: len(token)]]
        names += [f"state_{number}" for number in range(len(self.layout.states))]
        _, mask, _, positions, *_ = trace.module.graph.find_nodes(op="placeholder")[-len(names) :]
        _take_length_from_mask(trace.module.graph, mask, positions)
        return trace, names

    def cache_window(self, model: Any) -> int:
        """A sliding window that only Transformers' cache applies, as it drops tokens; or 0."""
        if self.layout is REPLAY_LAYOUT or not any(self.layout.layers):
            return 0
        layers = zip(DynamicCache(config=model.config).layers, self.layout.layers, strict=False)
        windows = {window_of(layer) for layer, token in layers if token}
        unknown = windows - {None} - _offsets_in(self.trace.module.graph)
        if unknown and len(windows) > 1:
            raise ValueError("the model's cache has other sliding windows than its masks")
        return max(filter(None, unknown), default=0)

    def first_inputs(self, ids: torch.Tensor, room: int = 1) -> list[torch.Tensor]:
        """For a prompt on an empty cache with `room` to spare, if the step allows any."""
        (batch, tokens), room = ids.shape, 0 if self.exact_capacity else room
        mask = (torch.arange(tokens + room) < tokens).repeat(batch, 1)
        inputs = [ids, mask, torch.tensor(0), torch.arange(tokens).repeat(batch, 1)]
        types = self.source.types(batch, tokens) if self.source else []
        types += self.layout.buffer_types(batch, tokens + room)
        return inputs + [torch.zeros(shape, dtype=dtype) for dtype, shape in types]


def _merge_tied_weights(step: Step) -> None:
    """A trace takes a tied weight at each of its paths, and an estimate would count each."""
    first: dict[int, Node] = {}
    for node, tensor in zip(step.placeholders, step.held, strict=False):
        if first.setdefault(id(tensor), node) is not node:
            node.replace_all_uses_with(first[id(tensor)])


def _weightless_step(checkpoint: Checkpoint, dtype: str, copies_layers: bool) -> Step:
    model = weightless_model(checkpoint, getattr(torch, dtype, dtype))
    repeats = Repeats(model) if copies_layers else None
    step = Step(model)
    if repeats:
        repeats.expand(step.trace.module.graph)
    _merge_tied_weights(step)
    return step


def _text_of(step: Step) -> str:
    partition = Partition(step.trace.module.graph, Known(step.trace.weights, labels=step.labels))
    if len(partition.steps) != 1 or not partition.segments:
        raise ValueError("the model has operators that IR text cannot express")
    return partition.segments[0].text


def model_text(checkpoint: Checkpoint, dtype: str = "auto") -> str:
    """No weights are read or made. A model whose layers cannot be copied is traced whole."""
    try:
        step = _weightless_step(checkpoint, dtype, True)
    except (RuntimeError, LookupError, TypeError, AttributeError):
        step = _weightless_step(checkpoint, dtype, False)
    return _text_of(step)
