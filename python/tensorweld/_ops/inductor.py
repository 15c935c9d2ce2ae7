"""Doing no harm under Inductor, which fuses plain operators but has to call a custom one.

A PassManager that Inductor calls forms none of our operators, where it can do without. Those that
reach Inductor all the same, by whatever way, are lowered as their definitions.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.fx import Graph, Node

from .._after_import import after_import
from .._torch import (
    INDUCTOR_LOWERING,
    OpOverload,
    enable_python_dispatcher,
    has_kernel,
    inductors_decompositions,
    inductors_lowering,
    inductors_state,
    is_inside_inductor,
    pytree,
)
from .library import DECOMPOSITIONS, Decomposition

# The switch of each fusion of collectives, and its threshold.
_COLLECTIVES = (
    ("enable_sp", "sp_threshold"),
    ("fuse_allreduce_rms", "allreduce_rms_threshold"),
    ("enable_matmul_allreduce", "matmul_allreduce_threshold"),
)


def _has_users_kernel(name: str, device: torch.device) -> bool:
    is_ours = device.type in ("cpu", "meta")
    return not is_ours and has_kernel(f"tensorweld::{name}", device)


def _devices(nodes: Iterable[Node]) -> set[torch.device]:
    values = (node.meta.get("val") for node in nodes)
    return {value.device for value in values if isinstance(value, torch.Tensor) and value.dim()}


def further_options(graph: Graph, options: Mapping[str, Any], has_passes: bool) -> dict[str, Any]:
    """What a manager adds to its options for this graph. Our operators are still formed where they
    were asked for, where a pass of the user's may look for them, or where one has a kernel of the
    user's. The collectives among them do not decompose, so each needs an option of its own."""
    if not is_inside_inductor() or options.get("dialect"):
        return {}
    given = {key for key, value in options.items() if value not in (None, False, "never")}
    unasked = [pair[0] for pair in _COLLECTIVES if given.isdisjoint(pair)]
    devices = _devices(graph.find_nodes(op="placeholder"))
    needs_ours = (
        has_passes
        or "quantize" in given
        or len(unasked) < len(_COLLECTIVES)
        or any(_has_users_kernel(name, device) for name in DECOMPOSITIONS for device in devices)
    )
    if not needs_ours:
        return {"dialect": "inductor"}
    return {key: False for key in unasked if options.get(key) is not False}


# Lowering


def _trace(definition: Callable[..., Any], call: Node) -> tuple[Graph, list[Node]]:
    """The definition for this call, and the nodes that its inputs stand for."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    def function(*values: Any) -> Any:
        given = dict(zip(inputs, values, strict=True))
        args, kwargs = torch.fx.node.map_arg((call.args, call.kwargs), given.__getitem__)
        return definition(*args, **kwargs)

    inputs = call.all_input_nodes
    with inductors_state().fake_mode, torch.no_grad(), enable_python_dispatcher():
        # A view of each, since the tracer tells tensors apart by their identity.
        values = pytree.tree_map_only(torch.Tensor, torch.detach, [n.meta["val"] for n in inputs])
        graph = make_fx(function, inductors_decompositions())(*values).graph
    graph.eliminate_dead_code()
    return graph, inputs


def _lower(operator: OpOverload, decomposition: Decomposition, *args: Any, **kwargs: Any) -> Any:
    inductor, lowering = inductors_lowering(), inductors_state().graph
    call, name = lowering.current_node, operator.name().removeprefix("tensorweld::")
    if any(
        _has_users_kernel(name, device) or (device.type == "cpu" and not decomposition.on_cpu)
        for device in _devices(call.all_input_nodes)
    ):
        args, kwargs = inductor.constrain_to_fx_strides(call, *args, **kwargs)
        return inductor.fallback_handler(operator, add_to_fallback_set=False)(*args, **kwargs)
    graph, inputs = _trace(decomposition.definition, call)
    returned = graph.output_node().args[0]
    graph.erase_node(graph.output_node())  # or Inductor would put each result in memory
    given = iter(inputs)
    for node in graph.nodes:
        node.meta |= {key: call.meta[key] for key in ("custom", "stack_trace") if key in call.meta}
        lowering.env[node] = (
            lowering.env[next(given)] if node.op == "placeholder" else lowering.run_node(node)
        )
    return torch.fx.node.map_arg(returned, lowering.env.__getitem__)


def _register_lowerings() -> None:
    lowerings = inductors_lowering().lowerings
    for name, decomposition in DECOMPOSITIONS.items():
        packet, _, overload = name.partition(".")
        operator = getattr(getattr(torch.ops.tensorweld, packet), overload or "default")
        lowerings.setdefault(operator, functools.partial(_lower, operator, decomposition))


after_import(INDUCTOR_LOWERING, _register_lowerings)
