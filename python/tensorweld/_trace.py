"""Tracing one step of a Transformers decoder, with the batch, tokens and cache capacity symbolic.

One graph then serves prefill and decode. Dynamo would make two, since it specialises a size of 1,
and would check hundreds of guards at each token.
"""

import copy
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv
from transformers.cache_utils import Cache, DynamicCache, StaticLayer

from ._cache import CacheLayout

SIZE_NAMES = ("batch", "tokens", "capacity")

# Any sizes above 1 would do, as long as they differ, so that none is taken to equal another.
TRACED_SIZES = (3, 7, 256)

# PyTorch's flag that tells models they are being traced belongs to the whole process.
_tracing = threading.RLock()


class Untraceable(RuntimeError):
    """The step cannot be one graph."""


@dataclass(frozen=True)
class StepForm:
    """All that a trace depends on, besides the model and the three sizes."""

    source: str  # "input_ids" or "inputs_embeds"
    dtype: torch.dtype
    trailing: tuple[int, ...]  # the source's sizes after batch and tokens
    positions: bool
    last_logits_only: bool

    def arguments(self, source: torch.Tensor, positions: Sequence[torch.Tensor]) -> dict[str, Any]:
        given: dict[str, Any] = {self.source: source, "use_cache": True, "return_dict": True}
        given |= {"position_ids": positions[0]} if self.positions else {}
        return given | ({"logits_to_keep": 1} if self.last_logits_only else {})


@dataclass
class Trace:
    """The graph takes the model's tensors, the source, the mask over the cache's capacity, the
    number of tokens cached, the positions if the form has them, and the cache's buffers."""

    module: GraphModule
    weights: set[Node]
    symbols: list[Any]
    guards: list[Any]
    output_type: type
    output_fields: list[str]

    def holds_for(self, sizes: Sequence[int]) -> bool:
        """Whether the model would take the same branches at these sizes."""
        values = dict(zip(self.symbols, sizes, strict=True))
        fixed = zip(self.symbols, sizes, strict=True)
        return all(symbol == size for symbol, size in fixed if symbol.is_Integer) and all(
            guard.xreplace(values) for guard in self.guards
        )


def named_tensors(model: torch.nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where each parameter and buffer is held, so that one that is replaced is noticed."""
    tables = [table for each in model.modules() for table in (each._parameters, each._buffers)]
    return [(table, name) for table in tables for name in table if table[name] is not None]


def find_cache_layout(model: Any, form: StepForm) -> CacheLayout:
    """Runs one token eagerly, to see what the model caches."""
    cache = DynamicCache()
    token = torch.zeros(1, 1, *form.trailing, dtype=form.dtype, device=model.device)
    arguments = form.arguments(token, [token.new_zeros(1, 1, dtype=torch.int64)])
    with _stand_in(model) as twin:
        type(model).forward(twin, **arguments, past_key_values=cache)
    layout = [(each.keys, each.values) if each.get_seq_length() else None for each in cache.layers]
    tokens = [tensor for pair in layout if pair for tensor in pair]
    if not tokens or any(tensor.dim() != 4 or tensor.shape[2] != 1 for tensor in tokens):
        raise Untraceable("it does not keep a plain cache of keys and values")
    return layout


@contextmanager
def _stand_in(model: Any, tensors: Sequence[torch.Tensor] | None = None) -> Iterator[Any]:
    """A twin of the model, with other tensors if they are given; other threads may be using the
    model itself. A step that changes its modules is refused, since a graph would not."""
    replacements = iter(tensors or [table[name] for table, name in named_tensors(model)])
    twins = {module: copy.copy(module) for module in model.modules()}
    for twin in twins.values():
        state = vars(twin)
        for table in ("_parameters", "_buffers"):
            state[table] = {
                k: v if v is None else next(replacements) for k, v in state[table].items()
            }
        state["_modules"] = {name: twins.get(child) for name, child in state["_modules"].items()}
        for name, value in state.items():
            if isinstance(owner := getattr(value, "__self__", None), torch.nn.Module):
                state[name] = value.__func__.__get__(twins.get(owner, owner))

    def snapshot() -> list[list[object]]:
        return [[*vars(twin).values(), *twin._buffers.values()] for twin in twins.values()]

    before = snapshot()
    yield twins[model]
    for module, old, new in zip(twins, before, snapshot(), strict=True):
        if list(map(id, old)) != list(map(id, new)):
            raise Untraceable(f"{type(module).__name__} changes its own state as it runs")


def _static_cache(
    layout: CacheLayout, past: torch.Tensor, buffers: Sequence[torch.Tensor]
) -> Cache:
    remaining = iter(buffers)
    layers = [StaticLayer(max_cache_len=buffers[0].shape[2]) for _ in layout]
    for layer, token in zip(layers, layout, strict=True):
        layer.cumulative_length = past.clone()
        if token is not None:
            layer.keys, layer.values = next(remaining), next(remaining)
            layer.dtype, layer.device, layer.is_initialized = token[0].dtype, past.device, True
    return Cache(layers=list(layers))


def trace_step(
    model: Any, form: StepForm, layout: CacheLayout, sizes: Sequence[int], with_sources: bool
) -> Trace:
    """A size of 1 is traced as a constant; a larger one as a symbol, which may later be 1."""
    shapes = ShapeEnv(duck_shape=False)
    mode = FakeTensorMode(shape_env=shapes, allow_non_fake_inputs=True)
    symbolic = []
    for name, size in zip(SIZE_NAMES, sizes, strict=True):
        symbol = shapes.create_symbol(size, ConstantSource(name), DimDynamic.DYNAMIC)
        symbolic.append((symbol, shapes.create_symintnode(symbol, hint=size)))
    batch, tokens, capacity = (size for _, size in symbolic)

    def fake(dtype: torch.dtype, *shape: Any) -> torch.Tensor:
        with mode:
            return torch.empty(shape, dtype=dtype, device="cpu")

    held = [table[name] for table, name in named_tensors(model)]
    state = [fake(tensor.dtype, *tensor.shape) for tensor in held]
    source = fake(form.dtype, batch, tokens, *form.trailing)
    positions = [fake(torch.int64, batch, tokens)] if form.positions else []
    samples = [tensor for pair in layout if pair for tensor in pair]
    buffers = [fake(t.dtype, batch, t.shape[1], capacity, t.shape[3]) for t in samples]
    outputs: list[Any] = []

    def step(*inputs: torch.Tensor) -> list[torch.Tensor]:
        source, mask, past, *rest = inputs[len(state) :]
        cache = _static_cache(layout, past, rest[len(positions) :])
        with _stand_in(model, inputs[: len(state)]) as twin:
            arguments = form.arguments(source, rest) | {"attention_mask": mask}
            output = type(model).forward(twin, **arguments, past_key_values=cache)
        fields = [name for name, value in output.items() if value is not cache]
        if not all(isinstance(output[name], torch.Tensor) for name in fields):
            raise Untraceable(f"it returns more than tensors: {', '.join(fields)}")
        outputs.extend((type(output), fields))
        return [output[name] for name in fields]

    inputs = [*state, source, fake(torch.bool, batch, capacity), fake(torch.int64)]
    tracer = make_fx(
        torch.func.functionalize(step), tracing_mode="symbolic", record_stack_traces=with_sources
    )
    with (
        _tracing,
        torch.compiler._compile_session_context(),
        torch.inference_mode(False),
        torch.no_grad(),
        mode,
    ):
        module = tracer(*inputs, *positions, *buffers)
    module.graph.eliminate_dead_code()
    guards = [guard.expr for guard in shapes.guards]
    pairs = zip(module.graph.find_nodes(op="placeholder"), held, strict=False)
    weights = {node for node, tensor in pairs if isinstance(tensor, torch.nn.Parameter)}
    return Trace(module, weights, [symbol for symbol, _ in symbolic], guards, *outputs)
