"""What the loader asks of a `quant_method`, and what the methods share."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .quant_linear import QuantLinear
from .tensors import Tensors


class Method(ABC):
    """Made from a `quantization_config`, of which it refuses what would change the results and
    has no operator. Layers are called by their names in the model."""

    @abstractmethod
    def quantises(self, tensors: Tensors, layer: str, module: torch.nn.Module) -> bool: ...

    @abstractmethod
    def take_linear(self, tensors: Tensors, layer: str, linear: torch.nn.Linear) -> QuantLinear:
        """For a layer that it quantises."""

    def take_stack(
        self, tensors: Tensors, name: str, shape: Sequence[int], transposed: bool
    ) -> QuantLinear | None:
        """A projection of all experts, [E, N, K], if the files hold it quantised in one piece.
        `transposed` says that the model has it as [E, K, N]."""
        return None

    def finish(self, tensors: Tensors) -> None:  # noqa: B027
        """Drops the tensors that are not used, with a warning if that changes the results."""


def refuse_sections(section: str, config: Mapping[str, Any], meanings: Mapping[str, str]) -> None:
    for key, meaning in meanings.items():
        if config.get(key):
            raise ValueError(f"{section}.{key}: {meaning} is not supported")


def choice(name: str, value: Any, allowed: Sequence[Any]) -> Any:
    """A config's value, which must be among those allowed. Writers differ in their case."""
    found = value.lower() if isinstance(value, str) else value
    if not any(type(found) is type(each) and found == each for each in allowed):
        known = " or ".join(map(repr, allowed))
        raise ValueError(f"{name}: {value!r} is not supported, only {known}")
    return found


def take_bias(tensors: Tensors, layer: str, linear: torch.nn.Linear) -> Tensor | None:
    return None if linear.bias is None else tensors.take_like(f"{layer}.bias", linear.bias)
