"""Giving a float model the narrow weights that `quantize` would make as it packs.

The compiler decides which linears are quantised, and how. This reads its decisions off the graph
after that pass, runs the weights' own quantisers, and puts the results into the model.
"""

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from .. import _native
from .._checkpoints.quant_experts import QuantExperts, projections_of
from .._checkpoints.quant_linear import OPERATORS, InputQuantiser, QuantLinear
from .._fx.text import HEADER, type_text
from .._fx.translate import Known, value_name
from .._options import Options
from .._runtime.engine import Engine, Program
from .._runtime.graph import CompiledGraph
from .._transformers.model_options import engine_options
from .step import Step

_ENCODINGS = {
    form + name: encoding for encoding, name in OPERATORS.items() for form in ("", "grouped_")
}
_VIEWS = ("permute", "reshape")


@dataclass(frozen=True)
class _Call:
    """A line of printed IR."""

    op: str
    arguments: list[str]

    def keyword(self, name: str) -> str | None:
        found = [each for each in self.arguments if each.startswith(f"{name}=")]
        return found[0].partition("=")[2] if found else None


def _read_calls(text: str) -> dict[str, _Call]:
    """By the name of each first result."""
    lines = re.findall(r"^  ([\w.]+): .*? = (\w+)\((.*?)\)(?: @ .*)?$", text, re.MULTILINE)
    return {
        name: _Call(op, re.findall(r"(?:\[[^]]*\]|[^, ])+", given)) for name, op, given in lines
    }


def _behind_views(calls: dict[str, _Call], name: str) -> str:
    while name in calls and calls[name].op in _VIEWS:
        name = calls[name].arguments[0]
    return name


def _input_quantiser(calls: dict[str, _Call], linear: _Call) -> InputQuantiser | None:
    call = calls.get(_behind_views(calls, linear.arguments[0]))
    if call is None or "quantize" not in call.op:
        return None
    if call.op == "dynamic_quantize_mxfp4":
        return InputQuantiser("mxfp4", group_size=int([*call.arguments, "32"][1]))
    if call.op == "quantize":
        return InputQuantiser("int8", static_scale=float(calls[call.arguments[1]].arguments[1]))
    group = call.keyword("group_size")
    return InputQuantiser(
        "fp8" if _ENCODINGS[linear.op] == "fp8" else "int8",
        symmetric=call.op.endswith("_symmetric"),
        per_tensor=call.arguments[1] == "[]",
        group_size=int(group) if group else None,
    )


def _quantise(engine: Engine, quantiser: _Call, weight: Tensor) -> list[Tensor]:
    """The values and the scales of a weight that is [..., N, K]."""
    declared = type_text(weight.dtype, [str(size) for size in weight.shape])
    call = f"{quantiser.op}({', '.join(['w', *quantiser.arguments[1:]])})"
    text = f"{HEADER}\ngraph {{ input w: {declared} q, scale = {call} return q, scale }}"
    program = Program(engine, text, 0)
    return program.empty_outputs([weight]) if weight.is_meta else program.run([weight])


def _decisions(step: Step, engine: Engine, calibration: Sequence[Tensor]) -> dict[str, _Call]:
    graph = CompiledGraph(step.trace.module, Known(step.trace.weights), engine)
    if len(engine.programs) != 1:
        raise ValueError("the model has operators that an exported file cannot express")
    if calibration:
        _native.calibrate(engine.handle, True)
        for ids in calibration:
            graph([*step.held, *step.first_inputs(ids)])
        _native.calibrate(engine.handle, False)
    return _read_calls(next(iter(engine.programs)).text_after("quantize"))


def _narrow_layer(
    engine: Engine,
    calls: dict[str, _Call],
    linear: _Call,
    quantiser: _Call,
    weight: Tensor,
    bias: Tensor | None,
) -> QuantLinear:
    values, scale = _quantise(engine, quantiser, weight)
    inputs = _input_quantiser(calls, linear)
    return QuantLinear(_ENCODINGS[linear.op], values, scale, None, bias, inputs)


def _replace(model: Any, path: str, make: Callable[[Tensor, Tensor | None], QuantLinear]) -> None:
    """Puts the layer that is made of a weight and its bias in the place of that weight's."""
    owner, _, name = path.rpartition(".")
    layer = model.get_submodule(owner)
    experts = layer.experts if isinstance(layer, QuantExperts) else layer
    is_transposed = type(layer).__name__ == "Conv1D"  # Transformers' linear of [K, N]
    if name in projections_of(experts):
        weight = getattr(experts, name)
        layer = QuantExperts(experts)
        layer.set_projection(name, make(weight.mT if experts.is_transposed else weight, None))
    elif name == "weight" and (is_transposed or type(layer) is torch.nn.Linear):
        layer = make(layer.weight.T if is_transposed else layer.weight, layer.bias)
    else:
        raise ValueError(f"{path} is not a plain linear layer's; name it in --quantize-skip")
    model.set_submodule(owner, layer)


def quantise_model(model: Any, options: Options, calibration: Sequence[Tensor]) -> None:
    """Replaces linear layers and experts."""
    step = Step(model, with_sources=False)
    engine = Engine(engine_options(model, options))
    calls = _decisions(step, engine, calibration)
    paths = {value_name(node): name for node, name in step.trace.weights.items()}
    del step  # so that each float weight is freed as it is replaced
    linears = {}
    for linear in (call for call in calls.values() if call.op in _ENCODINGS):
        quantiser = calls.get(_behind_views(calls, linear.arguments[1]))
        if quantiser:  # else the checkpoint had it narrow already
            linears[paths[_behind_views(calls, quantiser.arguments[0])]] = linear, quantiser

    for path, (linear, quantiser) in tqdm(linears.items(), unit=" linears", disable=None):
        _replace(model, path, functools.partial(_narrow_layer, engine, calls, linear, quantiser))
