"""Tracing a model's forward as one graph, with some of its sizes symbolic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .._fx.in_place import NeedsFunctionalising, OnlySimpleWrites, make_functional
from .._fx.size_guards import Guard, all_hold, guards_of
from .._torch import ConstantSource, FunctionalTensorMode, dispatch_functionalize, version_counter
from .cache import CacheLayout
from .fakes import copy_with, empty, model_tensors, on_fake_tensors
from .fast_path import Untraceable

SIZE_NAMES = ("batch", "tokens", "capacity")

# Any sizes above 1 would do, as long as they differ, so that none is taken to equal another.
TRACED_SIZES = (3, 7, 256)

Types = list[tuple[torch.dtype, Any]]
Observing = Callable[[list[torch.Tensor]], AbstractContextManager[object]]


@dataclass
class Outputs:
    """What a step returns: some tensors, and the cache."""

    type: type
    shapes: dict[str, tuple[int, ...]]
    cache_fields: list[str]


@dataclass
class StepFacts:
    symbols: list[Any]
    guards: list[Any]  # in SymPy
    size_guards: list[Guard]  # the same, and the sizes that were traced as constants
    output_fields: list[str]

    def holds_for(self, sizes: Sequence[int]) -> bool:
        """Whether the model would take the same branches at these sizes."""
        return all_hold(self.size_guards, sizes)


@dataclass
class Trace:
    """The graph takes the model's tensors, and then the call's."""

    module: GraphModule
    weights: dict[Node, str]
    facts: StepFacts


class Form(Protocol):
    """All that a trace depends on, besides the model and the sizes."""

    @property
    def first_sizes(self) -> tuple[int, ...]: ...

    def dry_run(
        self, model: Any, sizes: Sequence[int], keywords: Mapping[str, Any], observing: Observing
    ) -> tuple[CacheLayout, Outputs]:
        """Runs a first call on fake tensors, to see what the model caches and returns."""

    def trace(
        self, model: Any, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
    ) -> Trace: ...


def outputs_of(output: Any, cache: object) -> Outputs:
    results = {name: value for name, value in output.items() if value is not cache}
    if not all(isinstance(result, torch.Tensor) for result in results.values()):
        raise Untraceable(f"it returns more than tensors: {', '.join(results)}")
    shapes = {name: tuple(result.shape) for name, result in results.items()}
    return Outputs(type(output), shapes, [name for name in output if name not in results])


class Traced(ABC):
    """The function that is traced. It writes to the last `written` of its inputs."""

    def __init__(self, model: Any, written: int = 0) -> None:
        self.model, self._written = model, written
        self.held = list(model_tensors(model).values())

    @abstractmethod
    def input_types(self, *sizes: Any) -> Types: ...

    @abstractmethod
    def compute(
        self, model: Any, inputs: Sequence[torch.Tensor]
    ) -> tuple[dict[str, torch.Tensor], list[Any]]:
        """The outputs, and the new values of what it writes."""

    def _results(self, *inputs: torch.Tensor) -> list[Any]:
        versions = list(map(version_counter, inputs))
        with copy_with(self.model, inputs[: len(self.held)]) as copy:
            outputs, written = self.compute(copy, inputs[len(self.held) :])
        if versions != list(map(version_counter, inputs)):
            raise Untraceable("it writes to its own tensors, or to its inputs")
        self._fields = list(outputs)
        return [*outputs.values(), *written]

    def _graph(self, sizes: Sequence[Any], functionalise: bool, with_sources: bool) -> Any:
        plain = self._results
        run = dispatch_functionalize(plain, FunctionalTensorMode()) if functionalise else plain

        def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
            with nullcontext() if functionalise else OnlySimpleWrites():
                results = list(run(*inputs))
            count, buffers = len(self._fields), inputs[len(inputs) - self._written :]
            for buffer, updated in zip(buffers, results[count:], strict=True):
                buffer.copy_(updated)
            return results[:count]

        types: Types = [(tensor.dtype, tuple(tensor.shape)) for tensor in self.held]
        inputs = empty(types + self.input_types(*sizes))
        return make_fx(step, tracing_mode="symbolic", record_stack_traces=with_sources)(*inputs)

    def trace(self, sizes: Sequence[int], with_sources: bool) -> Trace:
        """A size of 1 is traced as a constant; a larger one as a symbol, which may later be 1."""
        shapes = ShapeEnv(duck_shape=False)
        symbols = [
            shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
            for name, size in zip((*SIZE_NAMES, "features"), sizes, strict=False)
        ]
        symbolic = [
            shapes.create_symintnode(s, hint=n) for s, n in zip(symbols, sizes, strict=True)
        ]
        with on_fake_tensors(self.model, shapes):
            # Functionalising is slow, and few models need it.
            try:
                module = self._graph(symbolic, False, with_sources)
                make_functional(module.graph)
            except NeedsFunctionalising:
                module = self._graph(symbolic, True, with_sources)
        module.graph.eliminate_dead_code()
        constants = [*vars(module).values(), *module.parameters(), *module.buffers()]
        if not set(map(id, self.held)).isdisjoint(map(id, constants)):
            raise Untraceable("it reaches its weights by another way than through its modules")
        inputs = module.graph.find_nodes(op="placeholder")
        held = zip(inputs, model_tensors(self.model), self.held, strict=False)
        weights = {node: path for node, path, each in held if isinstance(each, torch.nn.Parameter)}
        guards = [guard.expr for guard in shapes.guards]
        facts = StepFacts(symbols, guards, guards_of(guards, symbols, sizes), self._fields)
        return Trace(module, weights, facts)
