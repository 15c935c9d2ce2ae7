"""Loading a compressed-tensors checkpoint into a Transformers model, with its weights kept narrow.

The model is built without storage. Each of its tensors is then taken from the files, and each
tensor of the files must be taken, so that nothing is left random or silently dropped.
"""

import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from ._narrow_experts import NarrowExperts, projections_of
from ._narrow_linear import Encoding, InputQuantiser, NarrowLinear

_SINGLE_FILE, _INDEX_FILE = "model.safetensors", "model.safetensors.index.json"
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)

_ENCODINGS: dict[tuple[str, int], Encoding] = {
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
}

_INPUT_OF_WEIGHT = {"int8": "int8", "int4": "int8", "fp8": "fp8", "mxfp4": "mxfp4"}

_UNSUPPORTED_SECTIONS = {
    "kv_cache_scheme": "a quantised KV cache",
    "transform_config": "transforming weights and activations",
    "moe_sparsity_config": "sparsity",
}


@dataclass(frozen=True)
class Quantisation:
    """Of a layer's weight, or of its input."""

    encoding: Encoding
    strategy: str
    symmetric: bool
    dynamic: bool
    block: tuple[int | None, int | None]  # the rows and columns that share a scale; None is all


@dataclass(frozen=True)
class Scheme:
    packed: bool  # several values to an element, under the name `weight_packed`
    weight: Quantisation
    input: Quantisation | None


def _read_block(fields: Mapping[str, Any], strategy: str) -> tuple[int | None, int | None]:
    if strategy not in ("group", "block"):
        return (None if strategy == "tensor" else 1), None
    key = "group_size" if strategy == "group" else "block_structure"
    given = fields.get(key)
    sizes = [1, given] if strategy == "group" else given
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
    if strategy not in (["group"] if encoding == "mxfp4" else strategies):
        raise ValueError(f"{encoding} {role} with the strategy {strategy!r} are not supported")
    symmetric, dynamic = bool(fields.get("symmetric", True)), bool(fields.get("dynamic"))
    if not symmetric and kind == "float":
        raise ValueError(f"asymmetric {encoding} {role} are not supported")
    return Quantisation(encoding, strategy, symmetric, dynamic, _read_block(fields, strategy))


def _read_input(fields: Mapping[str, Any], weight: Quantisation) -> Quantisation:
    inputs = _read_quantisation(fields, "activations", ["tensor", "token", "group"])
    if inputs.encoding != _INPUT_OF_WEIGHT[weight.encoding]:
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
    # The orders "weight" and "static" only steer calibration, and leave the columns in place.
    if (order := weights.get("actorder")) and str(order).lower() not in ("weight", "static"):
        raise ValueError(f"activation reordering by g_idx (actorder={order!r}) is not supported")
    return Scheme("pack" in layout, weight, _read_input(inputs, weight) if inputs else None)


def _best_match(patterns: list[str], name: str, module: torch.nn.Module) -> str | None:
    """In the format's order: the layer's name, regular expressions alphabetically, then classes."""
    if name in patterns:
        return name
    for pattern in sorted(patterns):
        try:
            if pattern.startswith("re:") and re.match(pattern.removeprefix("re:"), name):
                return pattern
        except re.error as error:
            raise ValueError(f"quantization_config: the pattern {pattern!r}: {error}") from None
    classes = {cls.__name__ for cls in type(module).__mro__}
    return min(classes.intersection(patterns), default=None)


class Schemes:
    """A `quantization_config`. What would change the results and has no operator is refused."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        if (method := config.get("quant_method")) != "compressed-tensors":
            raise ValueError(
                f"quantization_config: the quant_method {method!r} is not supported, "
                "only 'compressed-tensors'"
            )
        for key, meaning in _UNSUPPORTED_SECTIONS.items():
            if config.get(key):
                raise ValueError(f"quantization_config.{key}: {meaning} is not supported")
        if (config.get("sparsity_config") or {}).get("format", "dense") != "dense":
            raise ValueError("quantization_config.sparsity_config: sparse storage is not supported")
        self._ignored = list(config.get("ignore") or [])
        self._by_target: dict[str, Scheme | None] = {}
        for name, group in (config.get("config_groups") or {}).items():
            try:
                scheme = _read_scheme(group, config.get("format"))
            except ValueError as error:
                raise ValueError(f"quantization_config.config_groups.{name}: {error}") from None
            self._by_target |= dict.fromkeys(group["targets"], scheme)

    def of_layer(self, name: str, module: torch.nn.Module) -> Scheme | None:
        target = _best_match(list(self._by_target), name, module)
        if target is None or _best_match(self._ignored, name, module) is not None:
            return None
        return self._by_target[target]


def _find_file(source: str, name: str) -> str | None:
    if os.path.isdir(source):
        path = os.path.join(source, name)
        return path if os.path.isfile(path) else None
    try:
        return hf_hub_download(source, name)
    except EntryNotFoundError:
        return None


def _find_shards(source: str) -> list[str]:
    if single := _find_file(source, _SINGLE_FILE):
        return [single]
    index = _find_file(source, _INDEX_FILE)
    if index is None:
        raise FileNotFoundError(f"{source}: found neither {_SINGLE_FILE} nor {_INDEX_FILE}")
    try:
        with open(index, encoding="utf-8") as file:
            names = sorted(set(json.load(file)["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise OSError(f"{index} is not an index of shards: {error!r}") from None
    paths = []
    for name in names:
        if not isinstance(name, str) or os.path.basename(name) != name:
            raise OSError(f"{index}: the shard {name!r} is not a file beside the index")
        path = _find_file(source, name)
        if path is None:
            raise FileNotFoundError(f"{source}: the shard {name} is missing")
        paths.append(path)
    return paths


class Tensors:
    """The checkpoint's tensors that have not been taken yet. They are mapped, not read."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.left: dict[str, Tensor] = {}
        for path in _find_shards(source):
            try:
                with safe_open(path, framework="pt") as shard:
                    found = {name: shard.get_tensor(name) for name in shard.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise OSError(f"{path} is cut short or damaged: {error}") from None
            if repeated := found.keys() & self.left.keys():
                raise self.error(min(repeated), f"is in {path} and in another shard")
            self.left |= found

    def error(self, name: str, complaint: str) -> ValueError:
        return ValueError(f"{self.source}: the tensor {name} {complaint}")

    def take(self, name: str, shape: Sequence[int], dtypes: Sequence[torch.dtype]) -> Tensor:
        if name not in self.left:
            raise self.error(name, "is missing")
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            wanted = " or ".join(map(str, dtypes))
            raise self.error(name, f"has the dtype {tensor.dtype}, not {wanted}")
        # Writers differ on the rank of a single number.
        if tensor.shape != tuple(shape) and not tensor.numel() == math.prod(shape) == 1:
            raise self.error(name, f"has the shape {list(tensor.shape)}, not {list(shape)}")
        return tensor.reshape(shape)

    def take_like(self, name: str, placeholder: Tensor) -> Tensor:
        dtypes = _FLOATS if placeholder.is_floating_point() else [placeholder.dtype]
        return self.take(name, placeholder.shape, dtypes).to(placeholder.dtype)

    def drop_zero_point(self, name: str) -> None:
        """Early writers stored the zero point of a symmetric scheme too."""
        if name in self.left and self.left.pop(name).float().any():
            raise self.error(name, "is not zero, though its scheme is symmetric")


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Signed values from rows of int32 that hold them lowest first, plus half their range."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(1).view(torch.int8) - 8


def _take_values(tensors: Tensors, layer: str, rows: int, columns: int, scheme: Scheme) -> Tensor:
    """The weight, as `NarrowLinear` holds it."""
    encoding = scheme.weight.encoding
    name = f"{layer}.weight_packed" if scheme.packed else f"{layer}.weight"
    if encoding in ("int4", "mxfp4") and columns % 2:
        raise tensors.error(name, f"has {columns} columns, but 4-bit weights need an even number")
    if encoding == "fp8":
        return tensors.take(name, (rows, columns), _FP8)
    if encoding == "mxfp4":
        return tensors.take(name, (rows, columns // 2), [torch.uint8])
    if not scheme.packed:
        values = tensors.take(name, (rows, columns), [torch.int8])
        if encoding == "int8":
            return values
        if values.min() < -8 or values.max() > 7:
            raise tensors.error(name, "has values outside -8..7, though its scheme has 4 bits")
        nibbles = (values + 8).view(torch.uint8)
        return nibbles[:, 0::2] << 4 | nibbles[:, 1::2]
    per_word = 8 if encoding == "int4" else 4
    words = tensors.take(name, (rows, _ceil_div(columns, per_word)), [torch.int32])
    recorded = tensors.take(f"{layer}.weight_shape", [2], _INTEGERS).tolist()
    if recorded != [rows, columns]:
        raise tensors.error(f"{layer}.weight_shape", f"holds {recorded}, not {[rows, columns]}")
    if encoding == "int8":
        return _unpack(words, 8)[:, :columns].contiguous()
    pairs = words.view(torch.uint8)[:, : columns // 2]
    return pairs << 4 | pairs >> 4  # the operator has the even column in the high nibble


def _take_zero_point(tensors: Tensors, name: str, shape: Sequence[int], scheme: Scheme) -> Tensor:
    is_packed = scheme.packed and scheme.weight.strategy in ("channel", "group")
    # Early writers did not pack them.
    if not is_packed or (name in tensors.left and tensors.left[name].dtype == torch.int8):
        return tensors.take(name, shape, [torch.int8])
    rows, groups = shape
    bits = 4 if scheme.weight.encoding == "int4" else 8
    words = tensors.take(name, (_ceil_div(rows * bits, 32), groups), [torch.int32])
    return _unpack(words.t(), bits)[:, :rows].t()  # these are packed down the columns


def _take_quantiser(tensors: Tensors, layer: str, inputs: Quantisation) -> InputQuantiser:
    per_tensor = inputs.strategy == "tensor"
    quantiser = InputQuantiser(inputs.encoding, inputs.symmetric, per_tensor, inputs.block[1])
    if inputs.dynamic:
        return quantiser
    scale = tensors.take(f"{layer}.input_scale", [1], _FLOATS).item()
    if not 0 < scale < math.inf:
        raise tensors.error(f"{layer}.input_scale", f"is {scale}, not a positive number")
    if inputs.symmetric:
        tensors.drop_zero_point(f"{layer}.input_zero_point")
        return replace(quantiser, static_scale=scale)
    offset = int(tensors.take(f"{layer}.input_zero_point", [1], [torch.int8]))
    return replace(quantiser, static_scale=scale, static_offset=offset)


def _take_linear(
    tensors: Tensors, layer: str, linear: torch.nn.Linear, scheme: Scheme
) -> NarrowLinear:
    rows, columns = linear.weight.shape
    if f"{layer}.weight_g_idx" in tensors.left:
        raise tensors.error(f"{layer}.weight_g_idx", "reorders activations, which is not supported")
    for side in (scheme.weight, scheme.input):
        if side and side.block[1] and columns % side.block[1]:
            raise ValueError(f"{layer}: groups of {side.block[1]} do not divide {columns} columns")
    weight = _take_values(tensors, layer, rows, columns, scheme)

    height, width = scheme.weight.block[0] or rows, scheme.weight.block[1] or columns
    blocks = (_ceil_div(rows, height), columns // width)

    def for_each_row(per_block: Tensor) -> Tensor:
        return per_block.repeat_interleave(height, 0)[:rows] if height > 1 else per_block

    scale_dtypes = [torch.uint8] if scheme.weight.encoding == "mxfp4" else _FLOATS
    scale = for_each_row(tensors.take(f"{layer}.weight_scale", blocks, scale_dtypes))
    offset = None
    if scheme.weight.symmetric:
        tensors.drop_zero_point(f"{layer}.weight_zero_point")
    else:
        zero_point = _take_zero_point(tensors, f"{layer}.weight_zero_point", blocks, scheme)
        offset = for_each_row(zero_point).contiguous()
    bias = None if linear.bias is None else tensors.take_like(f"{layer}.bias", linear.bias)
    quantiser = _take_quantiser(tensors, layer, scheme.input) if scheme.input else None
    return NarrowLinear(scheme.weight.encoding, weight, scale, offset, bias, quantiser)


def _stacked(name: str, layers: Sequence[NarrowLinear], experts: int) -> NarrowLinear:
    """One layer for all experts, from each one's in turn."""
    kinds = [
        (each.encoding, each.quantiser, [(p.dtype, p.shape) for p in each.parameters()])
        for each in layers
    ]
    if any(kind != kinds[0] for kind in kinds):
        raise ValueError(
            f"{name}: experts with different schemes or input scales are not supported"
        )

    def stack(part: str) -> Any:
        parts = [getattr(each, part) for each in layers]
        return None if parts[0] is None else torch.cat(parts).unflatten(0, (experts, -1))

    weight, scale, offset = map(stack, ("weight", "weight_scale", "weight_offset"))
    return NarrowLinear(layers[0].encoding, weight, scale, offset, None, layers[0].quantiser)


def _take_experts(tensors: Tensors, name: str, experts: Any, schemes: Schemes) -> torch.nn.Module:
    """The files have linear layers for each expert, where the model has stacks of them."""
    narrow = NarrowExperts(experts)
    for projection in projections_of(experts):
        placeholder = getattr(experts, projection)
        count, rows, columns = placeholder.shape
        parts = ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)
        layers = [f"{name}.{index}.{part}" for index in range(count) for part in parts]
        linear = torch.nn.Linear(columns, rows // len(parts), False, "meta", placeholder.dtype)
        if f"{name}.{projection}" in tensors.left:
            continue  # it is stored as the model has it
        if experts.is_transposed or experts.has_bias or not experts.is_concatenated:
            raise ValueError(f"{name}: quantised experts of this layout are not supported")
        if f"{layers[0]}.weight_scale" not in tensors.left:
            floats = torch.cat(
                [tensors.take_like(f"{each}.weight", linear.weight) for each in layers]
            )
            setattr(experts, projection, torch.nn.Parameter(floats.view_as(placeholder), False))
            continue
        taken = []
        for layer in layers:
            if (scheme := schemes.of_layer(layer, linear)) is None:
                raise ValueError(
                    f"{layer}: experts that are only partly quantised are not supported"
                )
            taken.append(_take_linear(tensors, layer, linear, scheme))
        narrow.set_projection(projection, _stacked(name, taken, count))
    return narrow if any(isinstance(each, NarrowLinear) for each in narrow.modules()) else experts


def _assign(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _build_skeleton(config: Any, dtype: torch.dtype) -> Any:
    """Only the buffers that checkpoints leave out, such as RoPE's frequencies, have storage."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, buffer in list(model.named_non_persistent_buffers()):
        _assign(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()
    return model


def _load_quantised_layers(model: Any, tensors: Tensors, schemes: Schemes) -> None:
    for name, module in list(model.named_modules()):
        if projections_of(module):
            model.set_submodule(name, _take_experts(tensors, name, module, schemes))
        # A pattern may match norms and containers too, which the format never quantises.
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            continue
        if (scheme := schemes.of_layer(name, module)) is None:
            continue
        if type(module).forward is not torch.nn.Linear.forward:
            raise ValueError(f"{name}: a quantised {type(module).__name__} is not supported")
        assert isinstance(module, torch.nn.Linear)
        model.set_submodule(name, _take_linear(tensors, name, module, scheme))


def _load_float_tensors(model: Any, tensors: Tensors) -> None:
    """Tied tensors stay tied, unless the checkpoint has different values for them."""
    names_of: dict[Tensor, list[str]] = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_meta:
            names_of[tensor].append(name)
    for placeholder, names in names_of.items():
        stored = [name for name in names if name in tensors.left] or names
        values = {name: tensors.take_like(name, placeholder) for name in stored}
        if isinstance(placeholder, torch.nn.Parameter):
            values = {name: torch.nn.Parameter(value, False) for name, value in values.items()}
        shared = values.pop(stored[0])
        for name in names:
            differs = name in values and not torch.equal(values[name], shared)
            _assign(model, name, values[name] if differs else shared)


def _refuse_leftovers(model: Any, tensors: Tensors) -> None:
    harmless = [r"rotary_emb\.inv_freq$", *(model._keys_to_ignore_on_load_unexpected or ())]
    for name in sorted(tensors.left):
        if not any(re.search(pattern, name) for pattern in harmless):
            raise tensors.error(name, "is unexpected: neither the model nor its scheme has it")


def _choose_dtype(requested: torch.dtype | str, config: Any, tensors: Tensors) -> torch.dtype:
    chosen: Any = requested
    if requested == "auto":
        weights = (tensor for name, tensor in tensors.left.items() if name.endswith(".weight"))
        stored = (weight.dtype for weight in weights if weight.dtype in _FLOATS)
        chosen = config.dtype or next(stored, torch.float32)
    dtype = getattr(torch, chosen, None) if isinstance(chosen, str) else chosen
    if not isinstance(dtype, torch.dtype) or dtype not in _FLOATS:
        raise ValueError(f"the dtype is {chosen}, not bfloat16, float16 or float32")
    return dtype


def is_quantised(config: Any) -> bool:
    """By any method: `load_quantised` refuses those that it does not know."""
    return bool(getattr(config, "quantization_config", None))


def load_quantised(name_or_folder: str | os.PathLike[str], dtype: torch.dtype | str) -> Any:
    """An eager causal language model. `dtype` is that of its activations and its float weights."""
    source = os.fspath(name_or_folder)
    config = AutoConfig.from_pretrained(source)
    if not is_quantised(config):
        raise ValueError(f"{source}: config.json has no quantization_config")
    schemes = Schemes(config.quantization_config)  # a refusal should not wait for a download
    tensors = Tensors(source)
    model = _build_skeleton(config, _choose_dtype(dtype, config, tensors))
    _load_quantised_layers(model, tensors, schemes)
    _load_float_tensors(model, tensors)
    _refuse_leftovers(model, tensors)
    if _find_file(source, "generation_config.json"):
        model.generation_config = GenerationConfig.from_pretrained(source)
    return model.eval()
