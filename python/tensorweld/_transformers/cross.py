"""What the step of an encoder-decoder's decoder has of its encoder.

The first step computes cross-attention's keys and values, and leaves them in Transformers' cache.
The later steps take them as inputs, and so have a graph of their own.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, EncoderDecoderCache

from .cache import TokenType
from .fast_path import LeavesFastPath, Untraceable

STATES, MASK = "encoder_hidden_states", "encoder_attention_mask"
_FIELD = "cross."

Called = tuple[dict[str, Any], Any]


class _HeldLayer(DynamicLayer):
    """Its one update is kept, and not joined to an empty tensor."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        if self.is_initialized:
            raise Untraceable("its cross-attention writes to the cache twice")
        self.keys, self.values = key_states.contiguous(), value_states.contiguous()
        self.is_initialized = True
        return self.keys, self.values


class Cross(NamedTuple):
    dtype: torch.dtype
    width: int
    mask_dtype: torch.dtype | None
    cached: tuple[TokenType, ...]  # each layer's keys and values, after the first step

    def types(self, batch: Any, rows: Any) -> list[tuple[torch.dtype, Any]]:
        types: list[Any] = [(self.dtype, (batch, rows, self.width))]
        types += [(self.mask_dtype, (batch, rows))] if self.mask_dtype else []
        return types + [(t.dtype, (batch, t.shape[1], rows, t.shape[3])) for t in self.cached]

    def arguments(self, given: dict[str, Any], inputs: Sequence[Tensor], own: Cache) -> Called:
        """The model's, and the whole cache round that of its self-attention."""
        names = [STATES, MASK] if self.mask_dtype else [STATES]
        cross, cached = Cache(layer_class_to_replicate=_HeldLayer), inputs[len(names) :]
        for layer, (keys, values) in enumerate(zip(cached[::2], cached[1::2], strict=True)):
            cross.update(keys, values, layer)
        return given | dict(zip(names, inputs, strict=False)), EncoderDecoderCache(own, cross)

    def results(self, returned: dict[str, Tensor], cache: Any) -> dict[str, Tensor]:
        """The first step's end with the keys and values that cross-attention has computed."""
        if self.cached:
            return returned
        layers = cache.cross_attention_cache.layers
        if not layers or not all(layer.is_initialized for layer in layers):
            raise Untraceable("not all of its layers cache their cross-attention")
        tensors = (each for layer in layers for each in (layer.keys, layer.values))
        return returned | {f"{_FIELD}{number}": each for number, each in enumerate(tensors)}


class Source(NamedTuple):
    """In the place of a Cross, for a step of the whole model, which runs its encoder too."""

    name: str
    dtype: torch.dtype
    sizes: tuple[int, ...] | None  # after the batch; None for any number of tokens

    def types(self, batch: Any, rows: Any) -> list[tuple[torch.dtype, Any]]:
        return [(self.dtype, (batch, *(self.sizes or [rows])))]

    def arguments(self, given: dict[str, Any], inputs: Sequence[Tensor], own: Cache) -> Called:
        renamed = {f"decoder_{name}": given[name] for name in ("input_ids", "attention_mask")}
        settings = {self.name: inputs[0], "use_cache": True, "return_dict": True}
        return renamed | settings, EncoderDecoderCache(
            own, Cache(layer_class_to_replicate=_HeldLayer)
        )

    def results(self, returned: dict[str, Tensor], cache: Any) -> dict[str, Tensor]:
        return {"logits": returned["logits"]}


def read_cross(given: dict[str, Any], cache: Any, batch: int) -> tuple[Cross, list[Tensor]]:
    """Takes a call's arguments about its encoder. Returns their form, and the graph's inputs."""
    states, mask = given.pop(STATES), given.pop(MASK, None)
    is_plain = cache is None or (
        type(cache) is EncoderDecoderCache and type(cache.cross_attention_cache) is DynamicCache
    )
    if not is_plain:
        raise LeavesFastPath("its cache is no EncoderDecoderCache of plain DynamicCaches")
    layers = cache.cross_attention_cache.layers if cache is not None else []
    held = [each for number, each in enumerate(layers) if cache.is_updated.get(number)]
    cached = [tensor.contiguous() for layer in held for tensor in (layer.keys, layer.values)]
    inputs = [states, *([] if mask is None else [mask]), *cached]
    if not (
        all(isinstance(each, Tensor) and each.is_cpu for each in inputs)
        and (states.dim(), len(states)) == (3, batch)
        and (mask is None or mask.shape == states.shape[:2])
        and all(each.dim() == 4 and each.shape[::2] == states.shape[:2] for each in cached)
        and not any(layer.get_seq_length() for layer in layers[len(held) :])
    ):
        raise LeavesFastPath(
            "its encoder's states, their mask and their cache do not fit its tokens"
        )
    mask_dtype = None if mask is None else mask.dtype
    return Cross(
        states.dtype, states.shape[2], mask_dtype, tuple(map(TokenType.of, cached))
    ), inputs


def keep_fresh_pairs(fields: dict[str, Tensor], cache: Any) -> None:
    """Moves them from a step's results into the cache."""
    fresh = [fields.pop(name) for name in list(fields) if name.startswith(_FIELD)]
    for layer, (keys, values) in enumerate(zip(fresh[::2], fresh[1::2], strict=True)):
        cache.cross_attention_cache.update(keys, values, layer)
        cache.is_updated[layer] = True
