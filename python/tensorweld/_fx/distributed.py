"""What tensors and nodes show of `torch.distributed`."""

from typing import Any

import torch
import torch.distributed as dist
from torch.fx import Node

from .._torch import OpOverload, process_group, schema


def local_part(value: object) -> torch.Tensor | None:
    """What this rank holds of a DTensor."""
    return getattr(value, "_local_tensor", None) if isinstance(value, torch.Tensor) else None


def is_sharded(target: Any) -> bool:
    weights = target.parameters() if isinstance(target, torch.nn.Module) else []
    return any(local_part(weight) is not None for weight in weights)


def is_functional_collective(node: Node) -> bool:
    return getattr(node.target, "namespace", None) == "_c10d_functional"


def is_collective(node: Node) -> bool:
    """PyTorch's, or one that takes its group as ours do."""
    parameters = schema(node.target).arguments if isinstance(node.target, OpOverload) else []
    return is_functional_collective(node) or any(each.name == "rank_group" for each in parameters)


def group_arguments(node: Node) -> dict[str, Any]:
    """The rank and the group that a functional collective's `group_name` stands for here."""
    if not is_functional_collective(node) or not (dist.is_available() and dist.is_initialized()):
        return {}
    name = node.kwargs.get("group_name", node.args[-1])
    if not isinstance(name, str):
        return {}
    group = process_group(name)
    return {"rank": dist.get_rank(), "rank_group": dist.get_process_group_ranks(group)}
