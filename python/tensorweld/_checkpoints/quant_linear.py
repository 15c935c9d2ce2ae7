"""A linear layer whose weight stays quantised, spelt in `torch.ops.tensorweld`."""

from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from .._fx.operators import LINEARS
from .._ops import library  # noqa: F401  (registers the operators)

ops = torch.ops.tensorweld

_ODD_BITS = {"int5": 5, "int6": 6}


@dataclass(frozen=True)
class InputQuantiser:
    """How a layer's input is quantised. Without a static scale, one is found at each call."""

    encoding: str
    symmetric: bool = True
    per_tensor: bool = False
    group_size: int | None = None
    # Numbers, not tensors: the compiler merges projections only if it sees that these are equal.
    static_scale: float | None = None
    static_offset: int = 0
    rotation: int | None = None  # the block of the Hadamard transform that the weight has had

    def apply(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """The quantised values, their scale and their offset."""
        if self.rotation:
            x = ops.hadamard(x, self.rotation)
        if self.encoding == "mxfp4":
            q, scale = ops.dynamic_quantize_mxfp4(x, self.group_size)
            return q, scale, None
        dtype = torch.float8_e4m3fn if self.encoding == "fp8" else torch.int8
        if self.static_scale is not None:
            scale = torch.full((), self.static_scale, dtype=torch.float32, device=x.device)
            offset = None
            if not self.symmetric:
                offset = torch.full((), self.static_offset, dtype=torch.int32, device=x.device)
            return ops.quantize(x, scale, offset, dtype), scale, offset
        dims = [] if self.per_tensor else [-1]
        if self.symmetric:
            grouping = {"group_size": self.group_size} if self.group_size else {}
            q, scale = ops.dynamic_quantize_symmetric(x, dims, out_dtype=dtype, **grouping)
            return q, scale, None
        if self.group_size:  # the asymmetric operator has no groups, so each becomes a row
            rows = x.unflatten(-1, (-1, self.group_size))
            q, scale, offset = ops.dynamic_quantize_asymmetric(rows, dims)
            return q.flatten(-2), scale.squeeze(-1), offset.squeeze(-1)
        q, scale, offset = ops.dynamic_quantize_asymmetric(x, dims)
        return q, scale, offset


def _frozen(tensor: Tensor) -> torch.nn.Parameter:
    """The compiler keeps a weight packed between calls only if all its parts are parameters."""
    return torch.nn.Parameter(tensor, requires_grad=False)


CASTS_INPUT = "the model casts a linear's input to its quantised weight's dtype"


class QuantLinear(torch.nn.Module):
    """`encoding` names a weight format. `weight` is [N, K], or u8 [N, K * bits / 8] below 8 bits.
    Its scale and offset are [N, groups]. A stack of experts has another axis in front, and no
    bias."""

    def __init__(
        self,
        encoding: str,
        weight: Tensor,
        scale: Tensor,
        offset: Tensor | None,
        bias: Tensor | None,
        quantiser: InputQuantiser | None,
    ) -> None:
        super().__init__()
        self.encoding, self.quantiser = encoding, quantiser
        self.out_features = weight.shape[-2]
        bits = _ODD_BITS.get(encoding, 4) if weight.dtype == torch.uint8 else 8
        self.in_features = weight.shape[-1] * 8 // bits
        self.weight, self.weight_scale = _frozen(weight), _frozen(scale)
        self.weight_offset = None if offset is None else _frozen(offset)
        self.bias = None if bias is None else _frozen(bias)
        # Plain values, since a trace guards all that `forward` reads.
        linear = LINEARS[encoding, weight.dim() == 3]
        self._operator, self._keywords = linear.name, tuple(linear.parameters)
        self._is_transposed = linear.parameters["w"].column_axis == -1

    @property
    def codes(self) -> Tensor:
        return self.weight

    def forward(self, x: Tensor, ends: Tensor | None = None) -> Tensor:
        """`ends` are those of each expert's rows."""
        return self._product(x, ends, x.dtype)

    def _product(self, x: Tensor, ends: Tensor | None, out_dtype: torch.dtype) -> Tensor:
        if x.element_size() == 1:
            raise RuntimeError(CASTS_INPUT)
        q, x_scale, x_offset = self.quantiser.apply(x) if self.quantiser else (x, None, None)
        known: dict[str, Any] = {"w": self.codes, "w_scale": self.weight_scale}
        known["w_offset"] = self.weight_offset
        if self._is_transposed:
            known = {name: None if part is None else part.mT for name, part in known.items()}
        known |= {"x": q, "x_scale": x_scale, "x_offset": x_offset}
        known |= {"ends": ends, "bias": self.bias, "out_dtype": out_dtype}
        if "group_size" in self._keywords:
            known["group_size"] = self.in_features // self.weight_scale.shape[-1]
        return cast(Tensor, getattr(ops, self._operator)(**{k: known[k] for k in self._keywords}))

    def extra_repr(self) -> str:
        inputs = self.quantiser.encoding if self.quantiser else "float"
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, weight={self.encoding}, input={inputs}"


class _Disguised(QuantLinear):
    shown_dtype: torch.dtype

    @property
    def codes(self) -> Tensor:
        return cast(Tensor, self._parameters["weight"])

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            return torch.empty(0, dtype=self.shown_dtype, device="cpu")
        return super().__getattr__(name)


def hide_narrow_dtypes(model: torch.nn.Module, dtype: torch.dtype) -> None:
    """For a model that asks its linears' weights for the dtype to compute in. Each then shows it an
    empty tensor of `dtype`."""
    for module in model.modules():
        if type(module) is QuantLinear:
            module.__class__ = _Disguised
            vars(module)["shown_dtype"] = dtype
