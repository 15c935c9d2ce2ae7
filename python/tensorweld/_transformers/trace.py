"""Tracing one step of a Transformers decoder, with the batch, tokens and cache capacity symbolic.

One graph then serves prefill and decode. Dynamo would make two, since it specialises a size of 1,
and would check hundreds of guards at each token.
"""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import MethodType
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from .._fx import nodes
from .._fx.in_place import NeedsFunctionalising, OnlySimpleWrites, make_functional
from .._fx.layout_cache import LayoutCachingMode
from .._fx.size_guards import Guard, all_hold, guards_of
from .._fx.text import expression
from .._torch import (
    ConstantSource,
    FunctionalTensorMode,
    compile_session,
    dispatch_functionalize,
    version_counter,
    without_fake_errors,
)
from .cache import CacheLayout, TokenType
from .fast_path import Untraceable, cache_keyword
from .stand_ins import carried_by, standing_in
from .states import WithStates

SIZE_NAMES = ("batch", "tokens", "capacity")

# Any sizes above 1 would do, as long as they differ, so that none is taken to equal another.
TRACED_SIZES = (3, 7, 256)
TRACED_FEATURES = 5  # the rows of image features, which are a fourth size where a step has them

# Transformers' names for image features that are added after the first layers, and for where.
FEATURES, FEATURE_MASK = "deepstack_visual_embeds", "visual_pos_masks"

# Transformers sets this on a model when a call first asks for hidden states or attentions.
CAPTURE_FLAG = "_output_capturing_hooks_installed"

# PyTorch's flag that tells models they are being traced belongs to the whole process.
_tracing = threading.RLock()


@dataclass(frozen=True)
class StepForm:
    """All that a trace depends on, besides the model and the sizes."""

    source: str  # "input_ids" or "inputs_embeds"
    dtype: torch.dtype
    trailing: tuple[int, ...]  # the source's sizes after batch and tokens
    positions: bool
    last_logits_only: bool
    position_axes: tuple[int, ...] = ()  # the positions' sizes before batch and tokens
    feature_count: int = 0
    position_dtype: torch.dtype = torch.int64
    feature_dtype: torch.dtype = torch.float32

    def further_types(self, batch: Any, tokens: Any, rows: Any) -> list[tuple[torch.dtype, Any]]:
        """Of the inputs that only some forms have: the positions, and features after their mask."""
        types = [(self.position_dtype, (*self.position_axes, batch, tokens))] * self.positions
        types += [(torch.bool, (batch, tokens))] * bool(self.feature_count)
        return types + [(self.feature_dtype, (rows, *self.trailing))] * self.feature_count

    def arguments(self, source: torch.Tensor, further: Sequence[torch.Tensor]) -> dict[str, Any]:
        given: dict[str, Any] = {self.source: source, "use_cache": True, "return_dict": True}
        given |= {"position_ids": further[0]} if self.positions else {}
        if self.feature_count:
            mask, *features = further[self.positions :][: 1 + self.feature_count]
            given |= {FEATURE_MASK: mask, FEATURES: features}
        return given | ({"logits_to_keep": 1} if self.last_logits_only else {})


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
    """The graph takes the model's tensors, the source, the mask over the cache's capacity, the
    number of tokens cached, the form's further inputs, and the cache's buffers."""

    module: GraphModule
    weights: dict[Node, str]
    facts: StepFacts


def own_tensors(module: torch.nn.Module) -> list[tuple[str, torch.Tensor | None]]:
    return [*module._parameters.items(), *module._buffers.items()]


def model_tensors(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """The parameters and buffers by their paths, as a trace takes them: a tied one at each."""
    return {
        f"{path}.{name}".lstrip("."): tensor
        for path, module in model.named_modules()
        for name, tensor in own_tensors(module)
        if tensor is not None
    }


class _GrowingCache(WithStates, DynamicCache):  # type: ignore[misc]
    """That of a dry run."""


class _FixedCache(WithStates, Cache):  # type: ignore[misc]
    """That of a trace."""


def _forward(model: Any, arguments: dict[str, Any], cache: Any) -> Any:
    cache.mask = arguments["attention_mask"]
    with carried_by(cache):
        return type(model).forward(model, **arguments, **{str(cache_keyword(model)): cache})


def _outputs_of(output: Any, cache: Cache) -> Outputs:
    results = {name: value for name, value in output.items() if value is not cache}
    if not all(isinstance(result, torch.Tensor) for result in results.values()):
        raise Untraceable(f"it returns more than tensors: {', '.join(results)}")
    shapes = {name: tuple(result.shape) for name, result in results.items()}
    return Outputs(type(output), shapes, [name for name in output if name not in results])


@contextmanager
def _on_fake_tensors(model: Any, shapes: ShapeEnv) -> Iterator[None]:
    with (
        _tracing,
        standing_in(model),
        compile_session(),
        without_fake_errors(),
        torch.inference_mode(False),
        torch.no_grad(),
        LayoutCachingMode(shape_env=shapes, allow_non_fake_inputs=True),
    ):
        yield


def _empty(types: Sequence[tuple[torch.dtype, Any]]) -> list[torch.Tensor]:
    return [torch.empty(shape, dtype=dtype, device="cpu") for dtype, shape in types]


def dry_run(
    model: Any,
    form: StepForm,
    sizes: Sequence[int],
    keywords: Mapping[str, Any] | None = None,
    observing: Callable[[list[torch.Tensor]], AbstractContextManager[object]] = nullcontext,
) -> tuple[CacheLayout, Outputs]:
    """Runs a first step on fake tensors, to see what the model caches and returns."""
    batch, tokens = sizes[:2]
    rows = min(TRACED_FEATURES, batch * tokens)
    cache: Any = _GrowingCache()
    held = model_tensors(model).values()
    with _on_fake_tensors(model, ShapeEnv()):
        state = _empty([(tensor.dtype, tensor.shape) for tensor in held])
        types = [(form.dtype, (batch, tokens, *form.trailing)), (torch.bool, (batch, tokens))]
        source, mask, *further = _empty(types + form.further_types(batch, tokens, rows))
        arguments = {**form.arguments(source, further), "attention_mask": mask, **(keywords or {})}
        cache.is_token = mask
        with _copy_with(model, state) as copy, observing([*state, source, mask, *further]):
            output = _forward(copy, arguments, cache)
    pairs = [(each.keys, each.values) if each.get_seq_length() else () for each in cache.layers]
    cached = [tensor for pair in pairs for tensor in pair]
    is_plain = all(t.dim() == 4 and t.shape[::2] == (batch, tokens) for t in cached)
    if not (is_plain and (cached or cache.state_types)):
        raise Untraceable("it does not keep a plain cache of keys and values")
    if not (cache.state_types or pairs[0]):  # Transformers asks that one how many came before
        raise Untraceable("the first layer of its cache stays empty")
    layers = [tuple(map(TokenType.of, pair)) or None for pair in pairs]
    return CacheLayout(layers, cache.state_types), _outputs_of(output, cache)


def find_cache_layout(model: Any, form: StepForm) -> CacheLayout:
    return dry_run(model, form, TRACED_SIZES)[0]


@contextmanager
def _copy_with(model: Any, tensors: Sequence[torch.Tensor]) -> Iterator[Any]:
    """A copy of the model with other tensors; other threads may be using the model itself. A step
    that changes its modules is refused, since a graph would not."""
    replacements = iter(tensors)
    copies = {module: object.__new__(type(module)) for module in model.modules()}
    for module, copy in copies.items():
        state = vars(copy)
        state.update(vars(module), _compiled_call_impl=None)
        for table in ("_parameters", "_buffers"):
            state[table] = {
                k: v if v is None else next(replacements) for k, v in state[table].items()
            }
        state["_forward_hooks"] = state["_forward_hooks"].copy()  # Transformers may add some
        state["_modules"] = {name: copies.get(child) for name, child in state["_modules"].items()}
        for name, value in state.items():
            if isinstance(value, MethodType) and isinstance(
                owner := value.__self__, torch.nn.Module
            ):
                state[name] = MethodType(value.__func__, copies.get(owner, owner))

    def snapshot() -> list[list[object]]:
        states = (vars(copy) | copy._buffers for copy in copies.values())
        return [[v for name, v in state.items() if name != CAPTURE_FLAG] for state in states]

    before = snapshot()
    yield copies[model]
    for module, old, new in zip(copies, before, snapshot(), strict=True):
        if list(map(id, old)) != list(map(id, new)):
            raise Untraceable(f"{type(module).__name__} changes its own state as it runs")


class _FunctionalLayer(StaticLayer):
    """A layer of fixed capacity whose update makes new tensors, so that a trace has no mutation."""

    def __init__(self, past: torch.Tensor, capacity: Any, buffers: Sequence[torch.Tensor]) -> None:
        super().__init__(max_cache_len=capacity)
        self.cumulative_length: Any = past
        if buffers:
            self.keys, self.values = buffers
            self.dtype, self.device, self.is_initialized = buffers[0].dtype, past.device, True

    def get_seq_length(self) -> Any:
        """Also for a layer without keys, which a hybrid model may ask."""
        return self.cumulative_length

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        assert self.keys is not None and self.values is not None
        tokens = key_states.shape[2]
        slots = torch.arange(tokens, device=self.device) + self.cumulative_length
        self.cumulative_length = self.cumulative_length + tokens
        self.keys = self.keys.index_copy(2, slots, key_states)
        self.values = self.values.index_copy(2, slots, value_states)
        return self.keys, self.values


class _Step:
    """The function that is traced."""

    def __init__(self, model: Any, form: StepForm, layout: CacheLayout) -> None:
        self.model, self.form, self.layout = model, form, layout
        self.held = list(model_tensors(model).values())
        self.buffer_count = len(layout.buffer_types(1, 1))
        self.output_fields: list[str] = []

    def fake_inputs(
        self, batch: Any, tokens: Any, capacity: Any, rows: Any = 0
    ) -> list[torch.Tensor]:
        form = self.form
        types = [(tensor.dtype, tuple(tensor.shape)) for tensor in self.held]
        types += [(form.dtype, (batch, tokens, *form.trailing)), (torch.bool, (batch, capacity))]
        types += [(torch.int64, ()), *form.further_types(batch, tokens, rows)]
        return _empty(types + self.layout.buffer_types(batch, capacity))

    def compute(self, *inputs: torch.Tensor) -> list[Any]:
        """The outputs, and then the cache's new buffers."""
        state, buffers = inputs[: len(self.held)], iter(inputs[-self.buffer_count :])
        source, mask, past, *rest = inputs[len(self.held) :]
        layers = [
            _FunctionalLayer(past, mask.shape[1], [next(buffers) for _ in token or ()])
            for token in self.layout.layers or [None]
        ]
        cache = _FixedCache(layers=list(layers))
        cache.take_states(self.layout.states, list(buffers))
        if self.layout.states:
            cache.is_token = mask.index_select(1, torch.arange(source.shape[1], device="cpu") + past)
        versions = list(map(version_counter, inputs))
        with _copy_with(self.model, state) as copy:
            arguments = self.form.arguments(source, rest) | {"attention_mask": mask}
            output = _forward(copy, arguments, cache)
        if versions != list(map(version_counter, inputs)):
            raise Untraceable("it writes to its own tensors, or to its inputs")
        self.output_fields = list(_outputs_of(output, cache).shapes)
        results = [output[name] for name in self.output_fields]
        results += [t for each in layers if each.is_initialized for t in (each.keys, each.values)]
        return results + list(cache.states.values())

    def trace(self, inputs: list[torch.Tensor], functionalise: bool, with_sources: bool) -> Any:
        compute = self.compute
        run = dispatch_functionalize(compute, FunctionalTensorMode()) if functionalise else compute

        def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
            with nullcontext() if functionalise else OnlySimpleWrites():
                results, count = run(*inputs), self.buffer_count
            for buffer, updated in zip(inputs[-count:], results[-count:], strict=True):
                buffer.copy_(updated)
            return results[:-count]

        return make_fx(step, tracing_mode="symbolic", record_stack_traces=with_sources)(*inputs)


def _require_true_inputs(module: GraphModule, held: Sequence[torch.Tensor]) -> None:
    mask = module.graph.find_nodes(op="placeholder")[len(held) + 1]
    if all("sym_size" in str(user.target) for user in mask.users):
        raise Untraceable("its attention takes no mask, and would see the cache's empty room")
    constants = [*vars(module).values(), *module.parameters(), *module.buffers()]
    if not set(map(id, held)).isdisjoint(map(id, constants)):
        raise Untraceable("it reaches its weights by another way than through its modules")


def _require_any_capacity(graph: torch.fx.Graph, capacity: Any) -> None:
    """Code that was written for a cache that grows may take the capacity for the length."""
    for node in graph.find_nodes(op="call_function", target=torch.ops.aten.slice.Tensor):
        start = node.args[2] if len(node.args) > 2 else None
        if isinstance(start, Node) and expression(nodes.value(start)).has(capacity):
            raise Untraceable("it takes the end of its cache's room for the latest token")
    if graph.find_nodes(op="call_function", target=torch.ops.aten._local_scalar_dense.default):
        raise Untraceable("it reads a tensor as a number")


def trace_step(
    model: Any, form: StepForm, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
) -> Trace:
    """A size of 1 is traced as a constant; a larger one as a symbol, which may later be 1."""
    shapes = ShapeEnv(duck_shape=False)
    symbols = [
        shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
        for name, size in zip((*SIZE_NAMES, "features"), sizes, strict=False)
    ]
    symbolic = [shapes.create_symintnode(s, hint=n) for s, n in zip(symbols, sizes, strict=True)]
    step = _Step(model, form, layout)
    with _on_fake_tensors(model, shapes):
        # Functionalising is slow, and few models need it.
        try:
            module = step.trace(step.fake_inputs(*symbolic), False, with_sources)
            make_functional(module.graph)
        except NeedsFunctionalising:
            module = step.trace(step.fake_inputs(*symbolic), True, with_sources)
    module.graph.eliminate_dead_code()
    _require_true_inputs(module, step.held)
    if not model._can_compile_fullgraph:  # which is how Transformers vouches for a model
        _require_any_capacity(module.graph, symbols[2])
    inputs = module.graph.find_nodes(op="placeholder")
    held = zip(inputs, model_tensors(model), step.held, strict=False)
    weights = {node: path for node, path, tensor in held if isinstance(tensor, torch.nn.Parameter)}
    guards = [guard.expr for guard in shapes.guards]
    facts = StepFacts(symbols, guards, guards_of(guards, symbols, sizes), step.output_fields)
    return Trace(module, weights, facts)
