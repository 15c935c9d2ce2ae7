"""The graphs of one form of a model's call: from memory, from disk, or else newly traced."""

import weakref
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicCache

from .._fx.for_running import Known
from .._fx.size_guards import Guard, all_hold, size_is_not
from .._runtime.engine import Engine
from .._runtime.graph import CompiledGraph, Partition
from .._storage import cache_key
from .cache import window_of
from .fast_path import LeavesFastPath, Untraceable
from .model_state import ModelState
from .probe import Probe
from .stored_step import Run, StoredGraph, StoredStep
from .tracing import Form
from .watch import SCALARS

_MOST_GRAPHS = 8  # of one form, whose model branches on its sizes


@contextmanager
def _any_failure_is_untraceable() -> Iterator[None]:
    """A model's code can fail on fake tensors in any way."""
    try:
        yield
    except Exception as error:
        raise Untraceable(str(error).strip().partition("\n")[0] or repr(error)) from error


@dataclass
class StepGraph:
    guards: list[Guard]
    run: Run


class Tracer:
    """Makes the graphs of one model."""

    def __init__(self, model: Any, engine: Engine, with_sources: bool) -> None:
        self.model, self._engine, self._with_sources = model, engine, with_sources
        self._living: weakref.WeakValueDictionary[str, StepGraph] = weakref.WeakValueDictionary()
        self._latest: deque[StepGraph] = deque(maxlen=_MOST_GRAPHS)  # to outlive a false alarm

    def graph_of(self, state: ModelState, form: Form, probe: Probe) -> StepGraph:
        key = cache_key(probe.facts, self._with_sources)
        # A graph that is not stored may hold tensors of the model's, which no text tells apart.
        held = [id(each) for each in (*state.pinned, *probe.pinned) if isinstance(each, Tensor)]
        own_key = f"{key} {held}"
        graph = self._living.get(own_key) or self._load(key) or self._trace(state, form, probe, key)
        self._living[own_key] = graph
        self._latest.append(graph)
        return graph

    def _load(self, key: str) -> StepGraph | None:
        stored = StoredStep.load(key)
        if stored is None:
            return None
        graph = StoredGraph(stored, self._engine)
        return None if graph.needs_nodes else StepGraph(stored.guards, graph)

    def _trace(self, state: ModelState, form: Form, probe: Probe, key: str) -> StepGraph:
        with probe.without_side_effects(state):
            trace = form.trace(self.model, probe.layout, probe.sizes, self._with_sources)
            guards = trace.facts.size_guards + self._guards_against_one(state, form, probe)
        partition = Partition(trace.module.graph, Known(trace.weights))
        stored = StoredStep.of(trace.module, partition, guards)
        if stored is None:
            return StepGraph(guards, CompiledGraph(trace.module, partition, self._engine))
        graph = StoredGraph(stored, self._engine, list(partition.segments[0].statements))
        if not graph.needs_nodes:
            stored.save(key)
        return StepGraph(guards, graph)

    def _guards_against_one(self, state: ModelState, form: Form, probe: Probe) -> list[Guard]:
        """PyTorch takes a symbolic size to exceed 1, and has no guard for a branch on that."""

        def differs(*axes: int) -> bool:
            sizes = [1 if axis in axes else size for axis, size in enumerate(probe.sizes)]
            return Probe(self.model, state, form, sizes).outline != probe.outline

        axes = [axis for axis, size in enumerate(probe.sizes[:2]) if size > 1]
        if not axes or not differs(*axes):
            return []
        return [size_is_not(axis, 1) for axis in list(filter(differs, axes)) or axes]


class FormTraces:
    """For one form of call, on one state of the model."""

    def __init__(self, tracer: Tracer, state: ModelState, form: Form) -> None:
        self._tracer, self._form = tracer, form
        self._pinned = state.pinned  # so that no other object takes the id of one in the key
        with _any_failure_is_untraceable():
            first = Probe(tracer.model, state, form, form.first_sizes)
            layers = DynamicCache(config=tracer.model.config).layers if first.layout.layers else []
            configured = list(map(window_of, layers))
        self.layout, self.outputs = first.layout, first.outputs
        configured += [None] * len(self.layout.layers)
        self.windows = [window if window in first.offsets else None for window in configured]
        self._probes = [first]
        self._graphs: list[StepGraph] = []
        self._harmless: dict[object, bool] = {}

    def holds(self, thorough: bool) -> bool:
        return all(probe.holds(thorough) for probe in self._probes)

    def is_per_token(self, field: str) -> bool:
        return self.outputs.shapes[field][:2] == self._probes[0].sizes[:2]

    def require_harmless(self, state: ModelState, keywords: Mapping[str, Any]) -> None:
        """A keyword is if the model does the same with it as without. What no code names cannot
        matter by its value, except for flags: Transformers makes up the names of some."""
        first = self._probes[0]
        for name, value in keywords.items():
            by_value = isinstance(value, bool) or name in first.words
            is_scalar = isinstance(value, SCALARS)
            key = name, type(value), value if by_value and is_scalar else None
            if key not in self._harmless:
                self._harmless[key] = (is_scalar or not by_value) and self._ignores(
                    state, {name: value}
                )
            if not self._harmless[key]:
                raise LeavesFastPath(f"the call has the argument {name}")

    def _ignores(self, state: ModelState, keywords: Mapping[str, Any]) -> bool:
        first = self._probes[0]
        try:
            with _any_failure_is_untraceable(), first.without_side_effects(state):
                probe = Probe(self._tracer.model, state, self._form, first.sizes, keywords)
        except Untraceable:
            return False
        return probe.behaviour == first.behaviour

    def graph_for(self, state: ModelState, sizes: Sequence[int]) -> StepGraph:
        while True:
            for graph in self._graphs:
                if all_hold(graph.guards, sizes):
                    return graph
            if len(self._graphs) == _MOST_GRAPHS:
                raise Untraceable("it takes other branches at each size")
            with _any_failure_is_untraceable(), torch.no_grad():
                if self._graphs:
                    self._probes.append(Probe(self._tracer.model, state, self._form, sizes))
                self._graphs.append(self._tracer.graph_of(state, self._form, self._probes[-1]))
