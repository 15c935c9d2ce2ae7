"""A quantised linear with the steps around it that some checkpoints need and no operator has."""

from typing import Any

import torch
from torch import Tensor

from .quant_linear import QuantLinear


def _frozen(tensor: Tensor) -> torch.nn.Parameter:
    return torch.nn.Parameter(tensor, requires_grad=False)


class ColumnOrder(torch.nn.Module):
    """A module, since a trace takes a shared module's tensor once, and a tied tensor many times."""

    def __init__(self, columns: Tensor) -> None:
        super().__init__()
        self.columns = _frozen(columns)

    def forward(self, x: Tensor, chosen: Tensor | None) -> Tensor:
        return x[..., self.columns] if chosen is None else x.gather(1, self.columns[chosen])


class AdaptedLinear(QuantLinear):
    """The weight's column k belongs to the input's column `order[k]`, and the products are
    multiplied by `factor`, an fp32 number for each output, before any bias is added. A stack of
    experts has a row of each for every expert."""

    def __init__(self, *parts: Any, order: Tensor | None, factor: Tensor | None) -> None:
        super().__init__(*parts)
        self.order = None if order is None else ColumnOrder(order)
        self.factor = None if factor is None else _frozen(factor)
        self.late_bias = None
        if factor is not None:
            self.late_bias, self.bias = self.bias, None

    def forward(
        self, x: Tensor, ends: Tensor | None = None, chosen: Tensor | None = None
    ) -> Tensor:
        """`chosen` has each row's expert."""
        # Until it has met its factor, a product is hundreds of times too large, also for f16.
        overflows = self.factor is not None and x.dtype == torch.float16
        ordered = x if self.order is None else self.order(x, chosen)
        y = self._product(ordered, ends, torch.float32 if overflows else x.dtype)
        if self.factor is None:
            return y
        y = y * (self.factor if chosen is None else self.factor[chosen])
        return (y if self.late_bias is None else y + self.late_bias).to(x.dtype)


def quant_linear(
    *parts: Any, order: Tensor | None = None, factor: Tensor | None = None
) -> QuantLinear:
    """From the arguments of `QuantLinear`; adapted only if it has to be."""
    if order is None and factor is None:
        return QuantLinear(*parts)
    return AdaptedLinear(*parts, order=order, factor=factor)


def order_of(layer: QuantLinear) -> Tensor | None:
    return layer.order.columns if isinstance(layer, AdaptedLinear) and layer.order else None


def share_orders(model: torch.nn.Module) -> None:
    """Projections of one input have equal orders. They merge only if they share one gather."""
    for parent in list(model.modules()):
        seen: list[ColumnOrder] = []
        for layer in parent.children():
            if isinstance(layer, AdaptedLinear) and (order := layer.order):
                equal = (each for each in seen if torch.equal(each.columns, order.columns))
                layer.order = next(equal, order)
                seen.append(layer.order)
