"""The KV cache of a compiled model: Transformers' own DynamicCache, with room to write in place."""

from collections.abc import Sequence
from typing import Any

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

# Room grows by a quarter, in whole blocks: few copies, and little of it unused.
_BLOCK = 256

# For each layer, a token's keys and values as tensors [1, heads, 1, size]; None if it has none.
CacheLayout = Sequence[tuple[torch.Tensor, torch.Tensor] | None]


class RoomyLayer(DynamicLayer):
    """To Transformers a DynamicLayer, whose keys and values happen to be the front of larger
    buffers. It also stands in for a sliding layer, whose window the attention mask then applies."""

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor] = []  # while there are any, they hold the truth
        self.length = 0
        self._exact: list[Any] = [None, None]
        super().__init__()

    def _get(self, which: int) -> Any:
        return self.buffers[which][:, :, : self.length] if self.buffers else self._exact[which]

    def _set(self, which: int, tensor: Any) -> None:
        self._exact = [self._get(0), self._get(1)]
        self._exact[which] = tensor
        self.buffers = []

    keys = property(lambda self: self._get(0), lambda self, tensor: self._set(0, tensor))
    values = property(lambda self: self._get(1), lambda self, tensor: self._set(1, tensor))

    def get_seq_length(self) -> int:
        return self.length if self.buffers else int(super().get_seq_length())


def is_adoptable(cache: Any) -> bool:
    plain = (RoomyLayer, DynamicLayer, DynamicSlidingWindowLayer)
    return (
        type(cache) is DynamicCache
        and not cache.offloading
        and all(type(layer) in plain for layer in cache.layers)
    )


def _with_room(old: Any, token: Sequence[torch.Tensor], batch: int, capacity: int) -> RoomyLayer:
    layer = RoomyLayer()
    layer.lazy_initialization(*(torch.empty(0, dtype=each.dtype, device="cpu") for each in token))
    layer.length = length = old.get_seq_length()
    for sample, held in zip(token, (old.keys, old.values), strict=True):
        buffer = torch.zeros(
            batch, sample.shape[1], capacity, sample.shape[3], dtype=sample.dtype, device="cpu"
        )
        if length and held.shape[0] != batch:
            raise ValueError(f"the cache holds {held.shape[0]} sequences, but {batch} are given")
        if length:  # a sliding layer holds only the last of its tokens
            buffer[:, :, length - held.shape[2] : length] = held
        layer.buffers.append(buffer)
    return layer


def reserve(cache: Any, layout: CacheLayout, batch: int, length: int) -> list[RoomyLayer]:
    """Gives the layers that `layout` has equal buffers, with room for more than `length` tokens."""
    cache.layers += [DynamicLayer() for _ in layout[len(cache.layers) :]]
    used = [index for index, token in enumerate(layout) if token is not None]
    layers = [cache.layers[index] for index in used]
    if all(getattr(layer, "buffers", None) for layer in layers):
        shape = layers[0].buffers[0].shape
        if shape[0] == batch and shape[2] > length:
            return layers
    capacity = (length * 5 // 4 // _BLOCK + 1) * _BLOCK
    layers.clear()  # so that each old layer is freed as soon as it is copied
    for index in used:
        cache.layers[index] = _with_room(cache.layers[index], layout[index] or (), batch, capacity)
    return [cache.layers[index] for index in used]
