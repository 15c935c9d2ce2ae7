"""The `quantization_config` of a compressed-tensors checkpoint: how each layer is stored."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from .method import refuse_sections

_ENCODINGS: dict[tuple[str, int], str] = {
    ("int", 8): "int8",
    ("int", 4): "int4",
    ("float", 8): "fp8",
    ("float", 4): "mxfp4",
}

_WEIGHTS_OF_FORMAT = {
    "int-quantized": ("int8", "int4"),
    "pack-quantized": ("int8", "int4"),
    "float-quantized": ("fp8",),
    "naive-quantized": ("int8", "int4", "fp8"),
    "mxfp4-pack-quantized": ("mxfp4",),
    "nvfp4-pack-quantized": ("nvfp4",),
}

_STRATEGY_OF_FP4 = {"mxfp4": "group", "nvfp4": "tensor_group"}

_UNSUPPORTED_SECTIONS = {
    "kv_cache_scheme": "a quantised KV cache",
    "transform_config": "transforming weights and activations",
    "moe_sparsity_config": "sparsity",
}


@dataclass(frozen=True)
class Quantisation:
    """Of a layer's weight, or of its input."""

    encoding: str
    strategy: str
    symmetric: bool
    dynamic: bool
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None is all


@dataclass(frozen=True)
class Names:
    """Of a layer's tensors, in the files."""

    scale: str = "weight_scale"
    input_scale: str = "input_scale"
    global_scale: str = "weight_global_scale"  # NVFP4's second scale, for the whole weight
    divides: bool = True  # the groups' scales are divided by that, and not multiplied


@dataclass(frozen=True)
class Scheme:
    packed: bool  # several values to an element, under the name `weight_packed`
    weight: Quantisation
    input: Quantisation | None
    reordered: bool = False  # `weight_g_idx` gives each column's group
    names: Names = Names()


def _read_block(fields: Mapping[str, Any], strategy: str) -> tuple[int | None, int | None]:
    if strategy not in ("group", "tensor_group", "block"):
        return (None if strategy == "tensor" else 1), None
    key = "block_structure" if strategy == "block" else "group_size"
    given = fields.get(key)
    sizes = given if strategy == "block" else [1, given]
    if isinstance(sizes, str) and re.fullmatch(r"\d+x\d+", sizes):
        sizes = [int(size) for size in sizes.split("x")]
    match sizes:
        case [int(rows), int(columns)] if rows > 0 and columns > 0:
            return rows, columns
    raise ValueError(f"the strategy {strategy!r} cannot have the {key} {given!r}")


def _read_quantisation(fields: Mapping[str, Any], role: str, strategies: list[str]) -> Quantisation:
    kind, bits = str(fields.get("type", "int")).lower(), fields.get("num_bits", 8)
    encoding = _ENCODINGS.get((kind, bits))
    if encoding is None:
        raise ValueError(f"{bits}-bit {kind} {role} are not supported")
    group_size = fields.get("group_size")
    implied = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    strategy = str(fields.get("strategy") or implied).lower()
    if encoding == "mxfp4" and strategy == _STRATEGY_OF_FP4["nvfp4"]:
        encoding = "nvfp4"
    if strategy not in (
        [_STRATEGY_OF_FP4[encoding]] if encoding in _STRATEGY_OF_FP4 else strategies
    ):
        raise ValueError(f"{encoding} {role} with the strategy {strategy!r} are not supported")
    symmetric, dynamic = bool(fields.get("symmetric", True)), bool(fields.get("dynamic"))
    if not symmetric and kind == "float":
        raise ValueError(f"asymmetric {encoding} {role} are not supported")
    return Quantisation(encoding, strategy, symmetric, dynamic, _read_block(fields, strategy))


def _read_input(fields: Mapping[str, Any], weight: Quantisation) -> Quantisation:
    inputs = _read_quantisation(fields, "activations", ["tensor", "token", "group"])
    if inputs.encoding != ("int8" if weight.encoding == "int4" else weight.encoding):
        raise ValueError(
            f"{inputs.encoding} activations with {weight.encoding} weights are not supported"
        )
    if not inputs.dynamic and inputs.strategy != "tensor":
        raise ValueError(f"static activation scales per {inputs.strategy} are not supported")
    if inputs.encoding == "mxfp4" and inputs.block != weight.block:
        raise ValueError("mxfp4 activations and weights must have the same group_size")
    return inputs


def _read_scheme(group: Any, default_format: str | None) -> Scheme | None:
    """None for a group that leaves its layers as they are."""
    if not isinstance(group, Mapping) or not isinstance(group.get("targets"), list):
        raise ValueError("it must be a scheme written out in full, with a list of targets")
    weights, inputs = group.get("weights"), group.get("input_activations")
    if group.get("output_activations"):
        raise ValueError("quantised output_activations are not supported")
    if not weights:
        if inputs:
            raise ValueError("quantised activations without quantised weights are not supported")
        return None
    layout = group.get("format") or default_format
    if layout not in _WEIGHTS_OF_FORMAT:
        known = ", ".join(_WEIGHTS_OF_FORMAT)
        raise ValueError(f"the format {layout!r} is not supported, only {known}")
    weight = _read_quantisation(weights, "weights", ["tensor", "channel", "group", "block"])
    if weight.encoding not in _WEIGHTS_OF_FORMAT[layout]:
        raise ValueError(f"the format {layout!r} cannot hold {weight.encoding} weights")
    if weight.dynamic:
        raise ValueError("dynamic weight scales are not supported")
    inputs = _read_input(inputs, weight) if inputs else None
    # The orders "weight" and "static" only steer calibration, and leave the columns in place.
    order = weights.get("actorder")
    reordered = bool(order) and str(order).lower() not in ("weight", "static")
    if reordered and (weight.encoding not in ("int8", "int4") or weight.strategy != "group"):
        raise ValueError(f"actorder={order!r} is supported only for integer weights in groups")
    if reordered and inputs and inputs.strategy == "group":
        raise ValueError(f"actorder={order!r} with activations in groups is not supported")
    names = Names(input_scale="input_global_scale") if weight.encoding == "nvfp4" else Names()
    return Scheme("pack" in layout, weight, inputs, reordered, names)


def _best_match(patterns: list[str], names: Sequence[str], module: torch.nn.Module) -> str | None:
    """In the format's order: the layer's name, regular expressions alphabetically, then classes."""
    for name in names:
        if name in patterns:
            return name
    for pattern in sorted(patterns):
        try:
            if pattern.startswith("re:") and any(re.match(pattern[3:], name) for name in names):
                return pattern
        except re.error as error:
            raise ValueError(f"quantization_config: the pattern {pattern!r}: {error}") from None
    classes = {cls.__name__ for cls in type(module).__mro__}
    return min(classes.intersection(patterns), default=None)


class Schemes:
    """A `quantization_config`. What would change the results and has no operator is refused."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        refuse_sections(section, config, _UNSUPPORTED_SECTIONS)
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError(f"{section}.sparsity_config: sparse storage is not supported")
        self._ignored = list(config.get("ignore") or [])
        self._by_target: dict[str, Scheme | None] = {}
        for name, group in (config.get("config_groups") or {}).items():
            try:
                scheme = _read_scheme(group, config.get("format"))
            except ValueError as error:
                raise ValueError(f"{section}.config_groups.{name}: {error}") from None
            self._by_target |= dict.fromkeys(group["targets"], scheme)

    def of_layer(self, names: Sequence[str], module: torch.nn.Module) -> Scheme | None:
        """A config may call a layer by its name in the files, or by that in the model."""
        target = _best_match(list(self._by_target), names, module)
        if target is None or _best_match(self._ignored, names, module) is not None:
            return None
        return self._by_target[target]
