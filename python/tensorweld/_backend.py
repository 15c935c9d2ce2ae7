"""`torch.compile(backend="tensorweld")`, which PyTorch finds through an entry point."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch.fx import GraphModule

from ._engine import Engine
from ._graph import CompiledGraph
from ._options import Options

NEEDS_GRADIENTS = (
    "tensorweld is for inference only, and this graph needs gradients: call it under "
    "torch.no_grad() or torch.inference_mode(), or set requires_grad to False"
)


def _refuse_training(*_: object) -> Any:
    raise RuntimeError(NEEDS_GRADIENTS)


class _FirstCall:
    """Compiles when it is first called: only real inputs show which are parameters."""

    _boxed_call = True

    def __init__(self, module: GraphModule, engine: Engine) -> None:
        self._module = module
        self._engine = engine
        self._compiled: CompiledGraph | None = None

    def __call__(self, inputs: list[Any]) -> Any:
        if self._compiled is None:
            nodes = self._module.graph.find_nodes(op="placeholder")
            pairs = zip(nodes, inputs, strict=True)
            weights = {node for node, value in pairs if isinstance(value, torch.nn.Parameter)}
            self._compiled = CompiledGraph(self._module, weights, self._engine)
        return self._compiled(inputs)


def compile_with(engine: Engine, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    # Refusing now spares tracing a whole backward pass first.
    results = module.graph.output_node().all_input_nodes
    values = [node.meta.get("example_value") for node in results if node.op != "placeholder"]
    if torch.is_grad_enabled() and any(getattr(each, "grad_fn", None) for each in values):
        _refuse_training()
    lower = aot_autograd(
        fw_compiler=_refuse_training,
        inference_compiler=lambda graph, _: _FirstCall(graph, engine),
        keep_inference_input_mutations=True,
    )
    return lower(module, inputs)


def backend(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Options | None = None,
) -> Callable[..., Any]:
    """`mode` is accepted and changes nothing: there is no tuning to choose between."""
    return compile_with(Engine.shared(options or {}), module, inputs)
