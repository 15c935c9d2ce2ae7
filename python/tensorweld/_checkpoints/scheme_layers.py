"""A layer that is stored as a `Scheme` says, in the layout of compressed-tensors and its kin."""

import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .adapted_linear import quant_linear
from .method import Method, take_bias
from .packing import ceil_div, in_equal_groups, pack_values, take_order, unpack_words
from .quant_linear import InputQuantiser, QuantLinear
from .schemes import Quantisation, Scheme, Schemes
from .tensors import FLOATS, FP8, INTEGERS, Tensors


def _take_values(
    tensors: Tensors, layer: str, shape: Sequence[int], scheme: Scheme, order: Tensor | None
) -> Tensor:
    """The weight, as `QuantLinear` holds it."""
    encoding, (rows, columns) = scheme.weight.encoding, shape
    name = f"{layer}.weight_packed" if scheme.packed else f"{layer}.weight"
    bits = 8 if encoding in ("int8", "fp8") else 4
    if bits == 4 and columns % 2:
        raise tensors.error(name, f"has {columns} columns, but 4-bit weights need an even number")
    if encoding == "fp8":
        return tensors.take(name, shape, FP8)
    if encoding in ("mxfp4", "nvfp4"):
        return tensors.take(name, (rows, columns // 2), [torch.uint8])
    if scheme.packed:
        words = tensors.take(name, (rows, ceil_div(columns * bits, 32)), [torch.int32])
        recorded = tensors.take(f"{layer}.weight_shape", [2], INTEGERS).tolist()
        if recorded != [rows, columns]:
            raise tensors.error(f"{layer}.weight_shape", f"holds {recorded}, not {[rows, columns]}")
        if bits == 4 and order is None:
            pairs = words.view(torch.uint8)[:, : columns // 2]
            return pairs << 4 | pairs >> 4  # the operator has the even column in the high nibble
        values = unpack_words(words, bits)[:, :columns]
    else:
        values = tensors.take(name, shape, [torch.int8])
        if bits == 4 and (values.min() < -8 or values.max() > 7):
            raise tensors.error(name, "has values outside -8..7, though its scheme has 4 bits")
    return pack_values(values if order is None else values[:, order], bits)


def _take_zero_point(tensors: Tensors, name: str, shape: Sequence[int], scheme: Scheme) -> Tensor:
    is_packed = scheme.packed and scheme.weight.strategy in ("channel", "group")
    # Early writers did not pack them.
    if not is_packed or (name in tensors.left and tensors.left[name].dtype == torch.int8):
        return tensors.take(name, shape, [torch.int8])
    rows, groups = shape
    bits = 4 if scheme.weight.encoding == "int4" else 8
    words = tensors.take(name, (ceil_div(rows * bits, 32), groups), [torch.int32])
    return unpack_words(words.t(), bits)[:, :rows].t()  # these are packed down the columns


def _take_positive(tensors: Tensors, name: str) -> float:
    number = tensors.take(name, [1], FLOATS).item()
    if not 0 < number < math.inf:
        raise tensors.error(name, f"is {number}, not a positive number")
    return number


def input_quantiser(inputs: Quantisation, columns: int) -> InputQuantiser:
    """Without its static scale."""
    group_size = math.gcd(inputs.block[1], columns) if inputs.block[1] else None
    per_tensor = inputs.strategy == "tensor"
    return InputQuantiser(inputs.encoding, inputs.symmetric, per_tensor, group_size)


def _take_quantiser(
    tensors: Tensors, layer: str, columns: int, scheme: Scheme
) -> InputQuantiser | None:
    if scheme.input is None:
        return None
    if scheme.input.encoding == "nvfp4":
        tensors.left.pop(f"{layer}.{scheme.names.input_scale}", None)
        return None
    quantiser = input_quantiser(scheme.input, columns)
    if scheme.input.dynamic:
        return quantiser
    scale = _take_positive(tensors, f"{layer}.{scheme.names.input_scale}")
    if scheme.input.symmetric:
        tensors.drop_zero_point(f"{layer}.input_zero_point")
        return replace(quantiser, static_scale=scale)
    offset = int(tensors.take(f"{layer}.input_zero_point", [1], [torch.int8]))
    return replace(quantiser, static_scale=scale, static_offset=offset)


def _take_order(tensors: Tensors, layer: str, columns: int, scheme: Scheme) -> Tensor | None:
    name = f"{layer}.weight_g_idx"
    if scheme.reordered:
        return take_order(tensors, name, columns, scheme.weight.block[1] or columns)
    if name in tensors.left:
        raise tensors.error(name, "reorders activations, though the actorder is not 'group'")
    return None


def block_grid(weight: Quantisation, rows: int, columns: int) -> tuple[int, int]:
    height, width = weight.block
    return ceil_div(rows, height or rows), ceil_div(columns, width or columns)


def for_each_row(per_block: Tensor, weight: Quantisation, rows: int, columns: int) -> Tensor:
    """From a number for each block to one for each row and group."""
    height, width = weight.block[0] or rows, weight.block[1] or columns
    if height > 1:
        per_block = per_block.repeat_interleave(min(height, rows), -2)[..., :rows, :]
    return in_equal_groups(per_block, width, columns)


def take_scheme_linear(
    tensors: Tensors, layer: str, linear: torch.nn.Linear, scheme: Scheme
) -> QuantLinear:
    weight, names, (rows, columns) = scheme.weight, scheme.names, linear.weight.shape
    for side in (weight, scheme.input):
        if side and side.block[1] and columns % side.block[1] and weight.strategy != "block":
            raise ValueError(f"{layer}: groups of {side.block[1]} do not divide {columns} columns")
    order = _take_order(tensors, layer, columns, scheme)
    values = _take_values(tensors, layer, (rows, columns), scheme, order)

    blocks = block_grid(weight, rows, columns)
    if weight.encoding == "mxfp4":
        scale = tensors.take_exponents(f"{layer}.{names.scale}", blocks)
    else:
        scale = tensors.take_scales(f"{layer}.{names.scale}", blocks)
    scale = for_each_row(scale, weight, rows, columns)
    offset = factor = None
    if weight.symmetric:
        tensors.drop_zero_point(f"{layer}.weight_zero_point")
    else:
        zero_point = _take_zero_point(tensors, f"{layer}.weight_zero_point", blocks, scheme)
        offset = for_each_row(zero_point, weight, rows, columns)
    encoding = weight.encoding
    if encoding == "nvfp4":
        # Folded into the groups' scales, this would round them or need twice their bits.
        whole = _take_positive(tensors, f"{layer}.{names.global_scale}")
        encoding, factor = "fp4", torch.full([rows], 1 / whole if names.divides else whole)
    bias = take_bias(tensors, layer, linear)
    quantiser = _take_quantiser(tensors, layer, columns, scheme)
    return quant_linear(
        encoding, values, scale, offset, bias, quantiser, order=order, factor=factor
    )


def warn_of_float_activations() -> None:
    warnings.warn(
        "the checkpoint asks for NVFP4 activations, which tensorweld leaves in floats: only the "
        "weights have 4 bits",
        stacklevel=2,
    )


class CompressedTensors(Method):
    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        self._schemes = Schemes(section, config)
        self._has_nvfp4_inputs = False

    def _scheme(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> Scheme | None:
        return self._schemes.of_layer([tensors.saved_name(layer), layer], module)

    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool:
        # A pattern may match norms and containers too, which the format never quantises.
        is_eligible = isinstance(module, torch.nn.Linear | torch.nn.Embedding)
        return is_eligible and self._scheme(tensors, layer, module) is not None

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        scheme = self._scheme(tensors, layer, linear)
        assert scheme
        self._has_nvfp4_inputs |= bool(scheme.input and scheme.input.encoding == "nvfp4")
        return take_scheme_linear(tensors, layer, linear, scheme)

    def finish(self, tensors: Tensors) -> None:
        if self._has_nvfp4_inputs:
            warn_of_float_activations()
