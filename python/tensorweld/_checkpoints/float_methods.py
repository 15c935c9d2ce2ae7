"""The methods whose weights are small floats: `fp8`, gpt-oss's `mxfp4`, and NVIDIA's `modelopt`.

Their lists of layers to leave alone mean different things to different tools, so the files decide:
a layer is quantised if it has the tensors of one.
"""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from .method import Method, choice
from .quant_linear import QuantLinear
from .scheme_layers import (
    block_grid,
    for_each_row,
    input_quantiser,
    take_scheme_linear,
    warn_of_float_activations,
)
from .schemes import Names, Quantisation, Scheme
from .tensors import FP8, Tensors

_MX_GROUP, _NVFP4_GROUP = 32, 16
_FP8_TENSOR = Quantisation("fp8", "tensor", True, False, (None, None))


def _is_narrow(tensors: Tensors, layer: str) -> bool:
    """Also if its scale is lost, so that the error names the scale."""
    weight = tensors.left.get(f"{layer}.weight")
    return tensors.is_quantised(layer) or (weight is not None and weight.element_size() == 1)


def _leave_cache_in_floats(tensors: Tensors) -> None:
    for name in [x for x in tensors.left if x.endswith((".k_scale", ".v_scale", ".kv_scale"))]:
        del tensors.left[name]
    warnings.warn(
        "the checkpoint asks for a quantised KV cache, which tensorweld leaves in floats",
        stacklevel=2,
    )


class Fp8(Method):
    """A scale for each block of the weight, as DeepSeek has it, for each row, or for all of it."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        given = config.get("activation_scheme", "dynamic")
        dynamic = choice(f"{section}.activation_scheme", given, ["dynamic", "static"]) == "dynamic"
        weight, inputs = _FP8_TENSOR, Quantisation("fp8", "token", True, True, (1, None))
        match config.get("weight_block_size"):
            case None:
                pass
            case [int(rows), int(columns)] if rows > 0 and columns > 0:
                weight = replace(weight, strategy="block", block=(rows, columns))
                inputs = replace(inputs, strategy="group", block=(1, columns))
            case other:
                raise ValueError(
                    f"{section}.weight_block_size: {other!r} is not two positive sizes"
                )
        self._weight, self._input = weight, inputs if dynamic else _FP8_TENSOR
        self._quantises_cache = bool(config.get("kv_cache_scheme"))

    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool:
        return _is_narrow(tensors, layer)

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        def spelling(usual: str, other: str) -> str:
            return other if f"{layer}.{other}" in tensors.left else usual

        # Transformers' names, or vLLM's. In spite of its name, the first scale multiplies too.
        scale = spelling("weight_scale_inv", "weight_scale")
        names = Names(scale, spelling("activation_scale", "input_scale"))
        weight, by_row = self._weight, (linear.out_features, 1)
        if weight is _FP8_TENSOR and tensors.shape_of(f"{layer}.{scale}") == by_row:
            weight = replace(weight, strategy="channel", block=(1, None))
        scheme = Scheme(False, weight, self._input, names=names)
        return take_scheme_linear(tensors, layer, linear, scheme)

    def take_stack(
        self, tensors: Tensors, name: str, shape: Sequence[int], transposed: bool
    ) -> QuantLinear | None:
        if f"{name}_scale_inv" not in tensors.left:
            return None
        if transposed or name in tensors.rearranged or not self._input.dynamic:
            raise tensors.error(name, "is a stack of fp8 experts that is transposed, or has static "
                                "input scales, which is not supported")  # fmt: skip
        count, rows, columns = shape
        values = tensors.take(name, shape, FP8)
        blocks = (count, *block_grid(self._weight, rows, columns))
        scale = tensors.take_scales(f"{name}_scale_inv", blocks)
        scale = for_each_row(scale, self._weight, rows, columns)
        return QuantLinear("fp8", values, scale, None, None, input_quantiser(self._input, columns))

    def finish(self, tensors: Tensors) -> None:
        if self._quantises_cache:
            _leave_cache_in_floats(tensors)


class Mxfp4(Method):
    """Only stacks of experts are quantised, and their activations are not."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        pass

    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool:
        return tensors.is_quantised(layer)

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        raise ValueError(f"{layer} is quantised, but the quant_method 'mxfp4' is for experts only")

    def take_stack(
        self, tensors: Tensors, name: str, shape: Sequence[int], transposed: bool
    ) -> QuantLinear | None:
        if name in tensors.left:
            return None
        count, rows, columns = shape  # the files have this order, whichever the model has
        if columns % _MX_GROUP:
            raise ValueError(f"{name}: groups of {_MX_GROUP} do not divide {columns} columns")
        groups = (count, rows, columns // _MX_GROUP)
        values = tensors.take(f"{name}_blocks", (*groups, _MX_GROUP // 2), [torch.uint8])
        scale = tensors.take_exponents(f"{name}_scales", groups)
        return QuantLinear("mxfp4", values.flatten(2), scale, None, None, None)


class ModelOpt(Method):
    """NVFP4, as NVIDIA's Model Optimizer exports it."""

    def __init__(self, section: str, config: Mapping[str, Any]) -> None:
        given = config.get("quant_algo")
        self._is_w4a4 = choice(f"{section}.quant_algo", given, ["nvfp4", "w4a16_nvfp4"]) == "nvfp4"
        choice(f"{section}.group_size", config.get("group_size", _NVFP4_GROUP), [_NVFP4_GROUP])
        self._quantises_cache = bool(config.get("kv_cache_scheme"))
        side = Quantisation("nvfp4", "group", True, False, (1, _NVFP4_GROUP))
        names = Names(global_scale="weight_scale_2", divides=False)
        self._scheme = Scheme(False, side, side, names=names)

    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool:
        return _is_narrow(tensors, layer)

    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        return take_scheme_linear(tensors, layer, linear, self._scheme)

    def finish(self, tensors: Tensors) -> None:
        if self._is_w4a4:
            warn_of_float_activations()
        if self._quantises_cache:
            _leave_cache_in_floats(tensors)
