"""Giving a float model the quantised weights that `quantize` would make as it packs.

The compiler decides which linears are quantised, and how. This reads its decisions off the graph
after that pass, runs the weights' own quantisers, and puts the results into the model.
"""

import functools
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from .. import _native
from .._checkpoints.quant_experts import QuantExperts, projections_of
from .._checkpoints.quant_linear import InputQuantiser, QuantLinear
from .._compile.calibration import calibrate
from .._compile.compiled import Compiled
from .._fx.calls import decode
from .._fx.for_running import Known, value_name
from .._fx.operators import OPERATORS, Operator
from .._fx.text import constant_text, fixed_type_text, graph_text
from .._options import Options
from .._runtime.engine import Engine, Program
from .._runtime.graph import CompiledGraph
from .._transformers.model_options import engine_options
from .step import Exported

_VIEWS = ("permute", "reshape")


class _Call(NamedTuple):
    operator: Operator
    arguments: dict[str, Any]  # a tensor by its name


def _read_calls(text: str) -> dict[str, _Call]:
    """Those of the IR's own operators, by the name of each first result."""
    return {
        node["results"][0]: _Call(
            OPERATORS[node["operator"]],
            {key: decode(each, lambda x: x.get("tensor")) for key, each in node["arguments"]},
        )
        for node in json.loads(_native.graph_json(text))
        if node["results"] and node["operator"] in OPERATORS
    }


def _behind_views(calls: dict[str, _Call], name: str) -> str:
    while name in calls and calls[name].operator.name in _VIEWS:
        name = calls[name].arguments["x"]
    return name


def _input_quantiser(calls: dict[str, _Call], linear: _Call) -> InputQuantiser | None:
    call = calls.get(_behind_views(calls, linear.arguments["x"]))
    if call is None or not call.operator.quantiser:
        return None
    quantiser, given = call
    source = calls.get(_behind_views(calls, given["x"]))
    return InputQuantiser(
        quantiser.format or ("fp8" if given["out_dtype"].is_floating_point else "int8"),
        symmetric="offset" not in quantiser.results,
        per_tensor=given.get("dims") == [],
        group_size=given.get("group_size"),
        static_scale=float(calls[given["scale"]].arguments["value"]) if "scale" in given else None,
        rotation=source.arguments["block"]
        if source and source.operator.name == "hadamard"
        else None,
    )


def _quantise(engine: Engine, quantiser: _Call, weight: Tensor) -> list[Tensor]:
    """The values and the scales of a weight that is [..., N, K]."""
    settings = [f"{key}={constant_text(each)}" for key, each in quantiser.arguments.items()][1:]
    text = graph_text([
        f"input w: {fixed_type_text(weight.dtype, weight.shape)}",
        f"q, scale = {quantiser.operator.name}({', '.join(['w', *settings])})",
        "return q, scale",
    ])  # fmt: skip
    program = Program(engine, text, 0)
    return program.empty_outputs([weight]) if weight.is_meta else program.run([weight])


def _is_calibrated(engine: Engine, weights: Sequence[Tensor]) -> bool:
    return _native.rounding_applies(engine.handle) and not any(each.is_meta for each in weights)


def _calls_on(model: Any, prompts: Sequence[Tensor]) -> Sequence[Any]:
    """A language model's prompts are joined again. Any other's must make one batch, so the last
    overlaps the one before."""
    if model.can_generate() and not model.config.is_encoder_decoder:
        return prompts
    if model.main_input_name != "input_ids":
        raise ValueError(f"--calibration is text, and this model reads {model.main_input_name}")
    *whole, _ = prompts
    ids = torch.cat([*whole, torch.cat(list(prompts[-2:]), 1)[:, -prompts[0].shape[1] :]])
    if not model.config.is_encoder_decoder:
        return [ids]
    start = torch.full((len(ids), 1), model.generation_config.decoder_start_token_id or 0)
    return [dict(input_ids=ids, decoder_input_ids=torch.cat([start, ids[:, :-1]], 1))]


def _round(model: Any, engine: Engine, options: Options) -> None:
    """Through the same calls as `compile`, so that both find the same file in the cache."""
    forward = Compiled(model, options, engine=engine)
    calibrate(engine, options, model, forward)


def _decisions(step: Exported, engine: Engine, calibration: Sequence[Tensor]) -> dict[str, _Call]:
    earlier = set(engine.programs)
    graph = CompiledGraph(step.trace.module, Known(step.trace.weights), engine)
    if len(programs := set(engine.programs) - earlier) != 1:
        raise ValueError("the model has operators that an exported file cannot express")
    if _is_calibrated(engine, step.held):  # a run shows the program which weights it has
        graph([*step.held, *step.first_inputs(torch.zeros(1, 1, dtype=torch.int64))])
    elif calibration:
        _native.calibrate(engine.handle, True)
        for ids in calibration:
            graph([*step.held, *step.first_inputs(ids)])
        _native.calibrate(engine.handle, False)
    return _read_calls(programs.pop().text_after("quantize"))


def _quantised_layer(
    engine: Engine,
    calls: dict[str, _Call],
    linear: _Call,
    quantiser: _Call,
    weight: Tensor,
    bias: Tensor | None,
) -> QuantLinear:
    values, scale = _quantise(engine, quantiser, weight)
    inputs = _input_quantiser(calls, linear)
    return QuantLinear(str(linear.operator.format), values, scale, None, bias, inputs)


def _replace(
    model: Any, path: str, is_grouped: bool, make: Callable[[Tensor, Tensor | None], QuantLinear]
) -> bool:
    """Puts the layer that is made of a weight and its bias in the place of that weight's. False for
    a stack of experts that the model's own code multiplies."""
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
    elif is_grouped:
        return False
    else:
        raise ValueError(f"{path} is not a plain linear layer's; name it in --quantize-skip")
    model.set_submodule(owner, layer)
    return True


def _rounded_tables(calls: dict[str, _Call]) -> dict[str, _Call]:
    """By the name of each embedding whose rows the pass has rounded, the quantiser of those."""
    quantisers = (call for call in calls.values() if call.arguments.get("rotation"))
    sources = ((calls.get(call.arguments["x"]), call) for call in quantisers)
    return {
        source.arguments["x"]: quantiser
        for source, quantiser in sources
        if source and source.operator.name == "gather"
    }


def _narrow_embeddings(
    model: Any, engine: Engine, weight: Tensor, quantiser: _Call, head: QuantLinear | None
) -> None:
    """`head` is the layer that has been made of the same weight, if any."""
    from .._checkpoints.narrow_layers import narrow_embedding

    rotation = InputQuantiser("int8", rotation=quantiser.arguments["rotation"])
    if head is None:
        values, scale = _quantise(engine, quantiser, weight)
        head = QuantLinear("int8", values, scale, None, None, rotation)
    for module in list(model.modules()):
        if isinstance(module, torch.nn.Embedding) and module.weight is weight:
            narrow_embedding(module, head)


def quantise_model(
    model: Any, trace: Callable[..., Exported], options: Options, calibration: Sequence[Tensor]
) -> None:
    """Replaces linear layers and experts, and beside a head of int8 the embedding."""
    step = trace(model, with_sources=False)
    engine = Engine(engine_options(model, options))
    if _is_calibrated(engine, step.held):
        given = _calls_on(model, calibration) if calibration else None
        _round(model, engine, {**options, "calibration": given})
    calls = _decisions(step, engine, calibration)
    paths = {value_name(node): name for node, name in step.trace.weights.items()}
    del step  # so that each float weight is freed as it is replaced
    tables = {paths[name]: quantiser for name, quantiser in _rounded_tables(calls).items()}
    head_weight = getattr(model.get_output_embeddings(), "weight", None)
    linears = {}
    for linear in (c for c in calls.values() if c.operator.format and c.operator.weight):
        quantiser = calls.get(_behind_views(calls, linear.arguments["w"]))
        if quantiser:  # else the checkpoint had it quantised already
            linears[paths[_behind_views(calls, quantiser.arguments["x"])]] = linear, quantiser

    floats = []
    for path, (linear, quantiser) in tqdm(linears.items(), unit=" linears", disable=None):
        make = functools.partial(_quantised_layer, engine, calls, linear, quantiser)
        if not _replace(model, path, "ends" in linear.arguments, make):
            floats.append(path)
    if floats:
        warnings.warn(
            f"{len(floats)} stacks of experts, such as {floats[0]}, are stored as floats, since "
            "the model's own code multiplies them; give `quantize` again when the file is loaded",
            stacklevel=1,
        )
    for weight, quantiser in [(model.get_parameter(path), each) for path, each in tables.items()]:
        head = model.get_output_embeddings() if weight is head_weight else None
        _narrow_embeddings(model, engine, weight, quantiser, head)
