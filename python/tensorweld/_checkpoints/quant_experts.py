"""Transformers' experts with weights that stay quantised, spelt in `torch.ops.tensorweld`."""

from typing import Any, cast

import torch
from torch import Tensor

from .adapted_linear import AdaptedLinear
from .quant_linear import QuantLinear


def projections_of(experts: Any) -> tuple[str, ...]:
    """The names of the stacked weights, first to last; none if these are no experts."""
    if not hasattr(experts, "is_transposed") or not hasattr(experts, "has_gate"):
        return ()
    return ("gate_up_proj" if experts.has_gate else "up_proj", "down_proj")


def parts_of(projection: str) -> tuple[str, ...]:
    """The linear layers that each expert has in a checkpoint, for one of those stacks."""
    return ("gate_proj", "up_proj") if projection == "gate_up_proj" else (projection,)


class QuantExperts(torch.nn.Module):
    """Takes over a module of experts, whose projections can then be replaced one by one."""

    def __init__(self, experts: Any) -> None:
        super().__init__()
        self.experts = experts

    def set_projection(self, name: str, layer: QuantLinear) -> None:
        delattr(self.experts, name)
        self.experts.add_module(name, layer)

    def _project(self, name: str, x: Tensor, chosen: Tensor, ends: Tensor) -> Tensor:
        projection = getattr(self.experts, name)
        if isinstance(projection, AdaptedLinear):
            x = projection(x, ends, chosen)
        elif isinstance(projection, QuantLinear):
            x = projection(x, ends)
        else:
            weight = projection.mT if self.experts.is_transposed else projection
            x = torch.ops.tensorweld.grouped_linear(x, weight, ends)
        if self.experts.has_bias:
            x = x + getattr(self.experts, f"{name}_bias")[chosen]
        return cast(Tensor, x)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        experts, (tokens, each) = self.experts, top_k_index.shape
        chosen, order = top_k_index.reshape(-1).sort(stable=True)
        counts = torch.histc(chosen.float(), experts.num_experts, 0, experts.num_experts)
        ends = counts.long().cumsum(0)
        first, last = projections_of(experts)
        x = self._project(first, hidden_states[order // each], chosen, ends)
        x = experts._apply_gate(x) if experts.has_gate else experts.act_fn(x)
        x = self._project(last, x, chosen, ends) * top_k_weights.reshape(-1, 1)[order]
        rows = torch.arange(order.shape[0], device=order.device)
        x = x[rows.index_copy(0, order, rows)].view(tokens, each, x.shape[1])
        return x.sum(1).to(hidden_states.dtype)
