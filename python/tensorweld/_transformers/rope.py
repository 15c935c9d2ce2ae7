"""Rotary embeddings whose frequencies follow the sequence's length: LongRoPE and dynamic NTK.

Transformers branches on the largest position, and keeps the outcome in the module. A graph can do
neither, so here the frequencies are a function of the positions.
"""

import copy
from collections.abc import Iterable
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from .._torch import without_modes


def _follows_length(kind: object) -> bool:
    return isinstance(kind, str) and (kind == "longrope" or "dynamic" in kind)


def length_dependent_kinds(module: torch.nn.Module) -> set[str]:
    """Those of a rotary module's types of RoPE; it may have one for each type of layer."""
    kinds = vars(module).get("rope_type")
    listed: Iterable[Any] = kinds.values() if isinstance(kinds, dict) else [kinds]
    return set(filter(_follows_length, listed))


def _longrope(config: Any, layer_type: str | None, length: int) -> Tensor:
    """A constant, and so with PyTorch's own bits: a position multiplies any error in it."""
    with without_modes():
        made = ROPE_INIT_FUNCTIONS["longrope"](config, "cpu", seq_len=length, layer_type=layer_type)
        values = made[0].tolist()
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def _forward(self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
    """The module's own code, on a copy that has this call's frequencies as its fixed ones."""
    fixed, config = copy.copy(self), self.config
    kind, parameters, prefix, keywords = self.rope_type, config.rope_parameters, "", {}
    fixed.rope_type = "default"
    if layer_type is not None:
        kind, parameters, prefix = kind[layer_type], parameters[layer_type], f"{layer_type}_"
        fixed.rope_type, keywords = {layer_type: "default"}, {"layer_type": layer_type}
    if not _follows_length(kind):
        return type(self).forward(self, x, position_ids, **keywords)

    length = position_ids.max() + 1
    if kind == "longrope":
        threshold = parameters["original_max_position_embeddings"]
        long = _longrope(config, layer_type, threshold + 1).to(x.device)
    else:
        threshold = self.original_max_seq_len
        long, _ = ROPE_INIT_FUNCTIONS[kind](config, x.device, seq_len=length, layer_type=layer_type)
    short = getattr(self, f"{prefix}original_inv_freq").float()
    is_long = length > threshold
    fixed._buffers = self._buffers | {f"{prefix}inv_freq": torch.where(is_long, long, short)}
    if "long_mscale" in parameters and hasattr(self, "rope_init_fn"):
        # Such a module keeps the short frequencies, and has its own branch for their scale.
        scale = torch.where(is_long, parameters["long_mscale"], parameters["short_mscale"])
        fixed.config = copy.copy(config)
        fixed.config.rope_parameters = parameters | {"rope_type": "default"}
        fixed.rope_init_fn = lambda _: (short, scale)
    return type(self).forward(fixed, x, position_ids, **keywords)


def make_rope_traceable(modules: Iterable[torch.nn.Module]) -> None:
    """Gives those of the modules that need it a `forward` without state or branches on data.

    It computes what a freshly loaded model does. In Transformers, dynamic NTK also remembers the
    longest of the earlier calls, until one is within the original length.
    """
    for module in modules:
        if length_dependent_kinds(module):
            vars(module)["forward"] = MethodType(_forward, module)
