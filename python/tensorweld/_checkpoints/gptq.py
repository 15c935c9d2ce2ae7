"""The methods `gptq` and `awq`. Both store a layer as `qweight`, `qzeros` and `scales`, with the
outputs along the last axis, and integers packed into int32.

The files decide which layers are quantised. Tools disagree on how a config's patterns match, and
saving a config can sort patterns whose order matters.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .adapted_linear import quant_linear
from .method import Method, choice, refuse_sections, take_bias
from .packing import ceil_div, in_equal_groups, pack_values, take_order, unpack_words
from .quant_linear import QuantLinear
from .tensors import Tensors

_UNSUPPORTED_SECTIONS = {
    "rotation": "rotating activations",
    "activation": "quantising activations",
    "adapter": "an adapter",
    "is_marlin_format": "Marlin's layout",
}
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where each of a word's eight outputs is


def _group_size(section: str, value: Any) -> int:
    if type(value) is not int or not (value > 0 or value == -1):
        raise ValueError(f"{section}.group_size: {value!r} is neither positive nor -1")
    return value


class _PackedIntegers(Method):
    def __init__(self, section: str, config: Mapping[str, Any], widths: list[int]) -> None:
        """GPTQModel's `dynamic` gives some layers other settings. A layer's shapes show which."""
        overrides = {
            f"{section}.dynamic[{pattern!r}]": {**config, **changes}
            for pattern, changes in (config.get("dynamic") or {}).items()
            if not pattern.startswith("-:")
        }
        self._bits, self._group_sizes = [], []
        for name, fields in {section: config, **overrides}.items():
            refuse_sections(name, fields, _UNSUPPORTED_SECTIONS)
            choice(f"{name}.pack_dtype", fields.get("pack_dtype", "int32"), ["int32"])
            self._bits.append(choice(f"{name}.bits", fields.get("bits"), widths))
            self._group_sizes.append(_group_size(name, fields.get("group_size", 128)))

    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool:
        return tensors.is_quantised(layer)

    def _take_scales(
        self, tensors: Tensors, layer: str, linear: torch.nn.Linear
    ) -> tuple[Tensor, int]:
        """They are [groups, N]. Their group size comes with them."""
        name, (rows, columns) = f"{layer}.scales", linear.weight.shape
        sizes = [columns if size == -1 else size for size in self._group_sizes]
        fitting = {s for s in sizes if tensors.shape_of(name) == (ceil_div(columns, s), rows)}
        if len(fitting) > 1 and len(tensors.left[name]) > 1:
            raise tensors.error(name, f"would suit each of the group sizes {sorted(fitting)}")
        size = min(fitting, default=sizes[0])
        return tensors.take_scales(name, (ceil_div(columns, size), rows)), size

    def _layer(
        self,
        tensors: Tensors,
        layer: str,
        linear: torch.nn.Linear,
        bits: int,
        values: Tensor,
        zeros: Tensor,
        scales: Tensor,
        group_size: int,
        order: Tensor | None = None,
    ) -> QuantLinear:
        """From signed `values` [N, K], and signed `zeros` [groups, N]."""
        columns = linear.in_features
        if bits == 4 and columns % 2:
            raise ValueError(
                f"{layer} has {columns} columns, but 4-bit weights need an even number"
            )
        weight = pack_values(values if order is None else values[:, order], bits)
        scale = in_equal_groups(scales.T, group_size, columns)
        offset = in_equal_groups(zeros.T, group_size, columns) if zeros.any() else None
        bias, spare = take_bias(tensors, layer, linear), tensors.left.get(f"{layer}.bias")
        if spare is not None and not spare.any():  # AutoGPTQ gave every layer one
            del tensors.left[f"{layer}.bias"]
        return quant_linear(f"int{bits}", weight, scale, offset, bias, None, order=order)


class Gptq(_PackedIntegers):
    """A word of `qweight` holds neighbouring inputs, and one of `qzeros` neighbouring outputs."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        super().__init__(section, config, [4, 8])
        layouts = {
            choice(f"{section}.{key}", config[key], ["gptq", "gptq_v2"])
            for key in ("checkpoint_format", "format")
            if config.get(key)
        }
        if len(layouts) > 1:
            raise ValueError(f"{section}: its format and its checkpoint_format differ")
        self._is_v1 = layouts != {"gptq_v2"}
        self._is_reordered = bool(config.get("desc_act"))

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        name, (rows, columns) = f"{layer}.qweight", linear.weight.shape
        shapes = {bits: (ceil_div(columns * bits, 32), rows) for bits in self._bits}
        bits = next((b for b in shapes if shapes[b] == tensors.shape_of(name)), self._bits[0])
        values = unpack_words(tensors.take(name, shapes[bits], [torch.int32]).T, bits)[:, :columns]
        scales, size = self._take_scales(tensors, layer, linear)
        shape = (len(scales), ceil_div(rows * bits, 32))
        words = tensors.take(f"{layer}.qzeros", shape, [torch.int32])
        if self._is_v1:  # it stores each less one, and a zero borrows from its neighbour
            words = words + (0x11111111 if bits == 4 else 0x01010101)
        zeros, order = unpack_words(words, bits)[:, :rows], None
        if f"{layer}.g_idx" in tensors.left or (self._is_reordered and len(scales) > 1):
            order = take_order(tensors, f"{layer}.g_idx", columns, size)
        return self._layer(tensors, layer, linear, bits, values, zeros, scales, size, order)


class Awq(_PackedIntegers):
    """A word holds neighbouring outputs, the even ones first."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        super().__init__(section, config, [4])
        for key in ("version", "format", "checkpoint_format"):
            choice(f"{section}.{key}", config.get(key) or "gemm", ["gemm"])
        if config.get("backend") == "llm-awq":
            raise ValueError(f"{section}.backend: the layout of 'llm-awq' is not supported")

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        rows, columns = linear.weight.shape

        def take(part: str, count: int) -> Tensor:
            words = tensors.take(f"{layer}.{part}", (count, ceil_div(rows, 8)), [torch.int32])
            nibbles: Tensor = unpack_words(words, 4).unflatten(1, (-1, 8))
            return nibbles[..., _AWQ_NIBBLES].flatten(1)[:, :rows]

        values = take("qweight", columns).T
        scales, size = self._take_scales(tensors, layer, linear)
        zeros = take("qzeros", len(scales))
        return self._layer(tensors, layer, linear, 4, values, zeros, scales, size)
