"""Loading a compressed-tensors checkpoint into a Transformers model, with its weights quantised.

The model is built without storage. Each of its tensors is then taken from the files, and each
tensor of the files must be taken, so that nothing is left random or silently dropped.
"""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .quant_experts import QuantExperts, parts_of, projections_of
from .quant_linear import InputQuantiser, QuantLinear
from .saved_names import SavedNames
from .schemes import Quantisation, Scheme, Schemes
from .tensors import FLOATS, Tensors

_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_INTEGERS = (torch.int8, torch.int16, torch.int32, torch.int64)


def _ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Signed values from rows of int32 that hold them lowest first, plus half their range."""
    octets = words.contiguous().flatten().view(torch.uint8).view(len(words), -1)
    if bits == 8:
        return (octets ^ 0x80).view(torch.int8)
    return torch.stack((octets & 15, octets >> 4), -1).flatten(1).view(torch.int8) - 8


def _take_values(tensors: Tensors, layer: str, rows: int, columns: int, scheme: Scheme) -> Tensor:
    """The weight, as `QuantLinear` holds it."""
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
    scale = tensors.take(f"{layer}.input_scale", [1], FLOATS).item()
    if not 0 < scale < math.inf:
        raise tensors.error(f"{layer}.input_scale", f"is {scale}, not a positive number")
    if inputs.symmetric:
        tensors.drop_zero_point(f"{layer}.input_zero_point")
        return replace(quantiser, static_scale=scale)
    offset = int(tensors.take(f"{layer}.input_zero_point", [1], [torch.int8]))
    return replace(quantiser, static_scale=scale, static_offset=offset)


def _take_linear(
    tensors: Tensors, layer: str, linear: torch.nn.Linear, scheme: Scheme
) -> QuantLinear:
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

    scale_dtypes = [torch.uint8] if scheme.weight.encoding == "mxfp4" else FLOATS
    scale = for_each_row(tensors.take(f"{layer}.weight_scale", blocks, scale_dtypes))
    offset = None
    if scheme.weight.symmetric:
        tensors.drop_zero_point(f"{layer}.weight_zero_point")
    else:
        zero_point = _take_zero_point(tensors, f"{layer}.weight_zero_point", blocks, scheme)
        offset = for_each_row(zero_point).contiguous()
    bias = None if linear.bias is None else tensors.take_like(f"{layer}.bias", linear.bias)
    quantiser = _take_quantiser(tensors, layer, scheme.input) if scheme.input else None
    return QuantLinear(scheme.weight.encoding, weight, scale, offset, bias, quantiser)


def _stacked(name: str, layers: Sequence[QuantLinear], experts: int) -> QuantLinear:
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
    return QuantLinear(layers[0].encoding, weight, scale, offset, None, layers[0].quantiser)


def _take_experts(tensors: Tensors, name: str, experts: Any, schemes: Schemes) -> torch.nn.Module:
    """The files have linear layers for each expert, where the model has stacks of them."""
    holder = QuantExperts(experts)
    for projection in projections_of(experts):
        placeholder = getattr(experts, projection)
        count, rows, columns = placeholder.shape
        parts = parts_of(projection)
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
            if (scheme := schemes.of_layer([tensors.saved_name(layer), layer], linear)) is None:
                raise ValueError(
                    f"{layer}: experts that are only partly quantised are not supported"
                )
            taken.append(_take_linear(tensors, layer, linear, scheme))
        holder.set_projection(projection, _stacked(name, taken, count))
    return holder if any(isinstance(each, QuantLinear) for each in holder.modules()) else experts


def _assign(model: torch.nn.Module, name: str, tensor: Tensor) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(owner), attribute, tensor)


def _compute_buffers(model: Any) -> None:
    """Those that checkpoints leave out, such as RoPE's frequencies."""
    for name, buffer in list(model.named_non_persistent_buffers()):
        _assign(model, name, torch.empty_like(buffer, device="cpu"))
    model.initialize_weights()


def _load_quantised_layers(model: Any, tensors: Tensors, schemes: Schemes) -> None:
    for name, module in list(model.named_modules()):
        if projections_of(module):
            model.set_submodule(name, _take_experts(tensors, name, module, schemes))
        # A pattern may match norms and containers too, which the format never quantises.
        if not isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            continue
        if (scheme := schemes.of_layer([tensors.saved_name(name), name], module)) is None:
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
    harmless = [r"rotary_emb\.inv_freq$", r"\.position_ids$"]
    harmless += model._keys_to_ignore_on_load_unexpected or ()
    for name in sorted(tensors.left):
        if not any(re.search(pattern, name) for pattern in harmless):
            raise tensors.error(name, "is unexpected: neither the model nor its scheme has it")


def fill_quantised(model: Any, tensors: Tensors, schemes: Schemes) -> None:
    """Gives a model that has no storage its tensors, and its quantised layers."""
    _compute_buffers(model)
    SavedNames(model).translate(tensors)
    _load_quantised_layers(model, tensors, schemes)
    _load_float_tensors(model, tensors)
    _refuse_leftovers(model, tensors)
