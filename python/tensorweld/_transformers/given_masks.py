"""Masks that a decoder gets ready made, as from a model whose images attend in both directions.

There is one with four axes, or a dictionary with one for each kind of layer. They are inputs of the
step's graph, which takes them over the cache's whole capacity.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .fast_path import LeavesFastPath

Kinds = tuple[tuple[str | None, torch.dtype], ...]  # None where there is no dictionary


def as_argument(kinds: Kinds, masks: Sequence[Tensor]) -> Any:
    by_kind = {kind: mask for (kind, _), mask in zip(kinds, masks, strict=True)}
    return by_kind.get(None, by_kind)


def _omits_causal_masks(model: Any, keywords: dict[str, Any], tokens: int) -> bool:
    """Whether its attention is causal where it gets None."""
    if model.config._attn_implementation != "sdpa" or "is_causal" in keywords:
        return False
    owners = [model.config, *model.modules()] if tokens > 1 else []
    return all(getattr(each, "is_causal", True) for each in owners)


class GivenMasks:
    def __init__(self, given: Any, model: Any, source: Tensor, keywords: dict[str, Any]) -> None:
        self._masks: dict[Any, Any] = given if isinstance(given, dict) else {None: given}
        self._config, (self._batch, self._tokens) = model.config, source.shape[:2]

        def fits(mask: Any) -> bool:
            if mask is None:
                return _omits_causal_masks(model, keywords, self._tokens)
            is_plain = type(mask) is Tensor and mask.is_cpu and not mask.requires_grad
            leading = (self._batch, 1, self._tokens), (1, 1, self._tokens)
            has_dtype = is_plain and (mask.dtype == torch.bool or mask.is_floating_point())
            return has_dtype and mask.shape[:-1] in leading

        if not self._masks or not all(map(fits, self._masks.values())):
            raise LeavesFastPath(
                "its attention_mask is neither [batch, tokens] nor [batch, 1, tokens, keys]"
            )
        self.kinds: Kinds = tuple(
            (kind, torch.bool if mask is None else mask.dtype) for kind, mask in self._masks.items()
        )

    def require_keys(self, past: int, held: dict[int, int]) -> None:
        """`held` is how many of the `past` tokens each layer of the cache would give to eager code.
        A mask covers those and the new ones."""
        of_layers = dict(enumerate(getattr(self._config, "layer_types", None) or ()))
        for kind, mask in self._masks.items():
            if mask is not None:
                before = mask.shape[-1] - self._tokens
            else:  # PyTorch would then align a causal mask with the first key
                before = past if self._tokens == 1 else 0
            layers = [layer for layer in held if kind is None or of_layers.get(layer, kind) == kind]
            if any(held[layer] != before for layer in layers):
                raise LeavesFastPath("its attention_mask has another size than its cache")

    def over(self, past: int, capacity: int) -> list[Tensor]:
        end, shape = past + self._tokens, (self._batch, 1, self._tokens, capacity)
        whole = []
        for (_, dtype), mask in zip(self.kinds, self._masks.values(), strict=True):
            if mask is None:
                mask = torch.ones(self._tokens, end, dtype=dtype, device="cpu").tril(past)
            hidden = False if dtype == torch.bool else -torch.inf
            whole.append(torch.full(shape, hidden, dtype=dtype, device="cpu"))
            keys = min(mask.shape[-1], end)
            whole[-1][..., end - keys : end] = mask[..., -keys:]
        return whole
