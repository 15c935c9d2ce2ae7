"""Running Dynamo's graphs on an engine."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .._fx import nodes
from .._fx.distributed import local_part
from .._fx.for_running import Known
from .._fx.text import expression
from .._torch import aot_autograd
from .engine import Engine
from .graph import CompiledGraph
from .weights import is_part_of_parameter, note_part

_MOST_CONSTANT_SETS = 8

NEEDS_GRADIENTS = (
    "tensorweld is for inference only, and this graph needs gradients: call it under "
    "torch.no_grad() or torch.inference_mode(), or set requires_grad to False"
)


def refuse_training(*_: object) -> Any:
    raise RuntimeError(NEEDS_GRADIENTS)


class _OnDemand:
    """Compiles when it is called, since only real inputs show which are parameters.

    Dynamic shapes hide two things that fusions need: a Python float, which comes as an f64 tensor,
    and a width that must divide evenly. Their values are compiled in, until they have shown that
    they keep changing.
    """

    _boxed_call = True

    def __init__(self, module: GraphModule, engine: Engine, names: dict[int, str]) -> None:
        self._names = names
        self._module = module
        self._engine = engine
        self._nodes = module.graph.find_nodes(op="placeholder")
        self._floats = [i for i, node in enumerate(self._nodes) if nodes.is_wrapped_float(node)]
        divided = set().union(*map(nodes.divided_symbols, module.graph.nodes))
        self._widths = {  # for each symbol, an input that shows it, and along which axis
            expression(size): (index, axis)
            for index, node in enumerate(self._nodes)
            for axis, size in enumerate(getattr(nodes.value(node), "shape", [nodes.value(node)]))
            if isinstance(size, torch.SymInt) and expression(size) in divided
        }
        self._compiled: dict[tuple[str, ...], CompiledGraph] = {}

    def __call__(self, inputs: list[Any]) -> Any:
        key = tuple(repr(inputs[index].item()) for index in self._floats)
        key += tuple(
            str(getattr(inputs[index], "shape", [inputs[index]])[axis])
            for index, axis in self._widths.values()
        )
        if key not in self._compiled and len(self._compiled) >= _MOST_CONSTANT_SETS:
            key = ()
        if key not in self._compiled:
            pairs = zip(self._nodes, inputs, strict=True)
            weights = {
                node: self._names.get(id(value), node.name)
                for node, value in pairs
                if isinstance(value, torch.nn.Parameter) or is_part_of_parameter(value)
            }
            variables = [*(self._nodes[index] for index in self._floats), *self._widths]
            constants = dict(zip(variables, key, strict=False))
            self._compiled[key] = CompiledGraph(
                self._module, Known(weights, constants), self._engine
            )
        return self._compiled[key](inputs)


def _dotted_name(node: Node) -> str:
    """Dynamo calls an input after the way to it, as in L_self_modules_mlp_parameters_weight_."""
    return re.sub(r"_(modules|parameters)_", ".", str(node.target)).strip("_")


def compile_with(engine: Engine, module: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    # Refusing now spares tracing a whole backward pass first.
    results = module.graph.output_node().all_input_nodes
    values = [node.meta.get("example_value") for node in results if node.op != "placeholder"]
    if torch.is_grad_enabled() and any(getattr(each, "grad_fn", None) for each in values):
        refuse_training()
    places = zip(module.graph.find_nodes(op="placeholder"), inputs, strict=False)
    names = {id(value): _dotted_name(node) for node, value in places}
    for value in inputs:  # the graph will get a sharded parameter's local part
        if isinstance(value, torch.nn.Parameter) and (part := local_part(value)) is not None:
            note_part(part, value)
            names[id(part)] = names[id(value)]
    lower = aot_autograd(
        fw_compiler=refuse_training,
        inference_compiler=lambda graph, _: _OnDemand(graph, engine, names),
        keep_inference_input_mutations=True,
    )
    return lower(module, inputs)
