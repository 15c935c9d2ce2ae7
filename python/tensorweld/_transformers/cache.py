"""The KV cache of a compiled model: Transformers' own DynamicCache, with room to write in place."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .fast_path import LeavesFastPath, NeedsEagerMode

# Room grows by a quarter, in whole blocks: few copies, and little of it unused.
_BLOCK = 256


class TokenType(NamedTuple):
    """Of one token's keys or values."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # [1, heads, 1, size]

    @classmethod
    def of(cls, cached: torch.Tensor) -> "TokenType":
        return cls(cached.dtype, (1, cached.shape[1], 1, cached.shape[-1]))


# For each layer, the types of its keys and values; None if it has none.
CacheLayout = Sequence[tuple[TokenType, ...] | None]


def window_of(layer: Any) -> int | None:
    return layer.window if type(layer) is RoomyLayer else vars(layer).get("sliding_window")


class RoomyLayer(DynamicLayer):
    """To Transformers a DynamicLayer, whose keys and values are the front of larger buffers.

    Whoever reads them may keep them or write to them, so the layer then gives up its room. It also
    stands in for a sliding layer, whose window the attention mask then applies.
    """

    token: tuple[TokenType, ...] = ()
    window: int | None = None
    oldest = 0  # the first token that the sliding layer still held

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor] = []  # while there are any, they hold the truth
        self.length = 0
        self._exact: list[Any] = [None, None]
        super().__init__()

    def _settled(self) -> list[Any]:
        if self.buffers:
            self._exact, self.buffers = [each[:, :, : self.length] for each in self.buffers], []
        return self._exact

    def _set(self, which: int, tensor: Any) -> None:
        self._settled()[which] = tensor

    keys = property(lambda self: self._settled()[0], lambda self, tensor: self._set(0, tensor))
    values = property(lambda self: self._settled()[1], lambda self, tensor: self._set(1, tensor))

    def __getstate__(self) -> dict[str, Any]:
        exact = list(self._settled())
        return vars(self) | {"_exact": exact, "buffers": []}

    def get_seq_length(self) -> int:
        return self.length if self.buffers else int(super().get_seq_length())


def _check_contents(layer: Any, token: Sequence[TokenType], batch: int, index: int) -> None:
    length, window = layer.get_seq_length(), window_of(layer)
    if not length:
        return
    fewest = min(length, window - 1) if window else length
    if length - fewest < getattr(layer, "oldest", 0):
        raise ValueError(
            f"layer {index} of the cache was cropped to tokens that had left its window"
        )
    for wanted, held in zip(token, (layer.keys, layer.values), strict=True):
        if held.shape[0] != batch:
            raise ValueError(f"the cache holds {held.shape[0]} sequences, but {batch} are given")
        if held.dim() != 4 or not held.is_cpu or TokenType.of(held) != wanted:
            raise NeedsEagerMode(f"layer {index} of the cache has another dtype or other heads")
        if not fewest <= held.shape[2] <= length:
            raise NeedsEagerMode(f"tokens were taken out of layer {index} of the cache")


def _give_room(layer: Any, token: tuple[TokenType, ...], batch: int, capacity: int) -> None:
    """It stays the same object, since others may hold it."""
    length, roomy, buffers = layer.get_seq_length(), RoomyLayer(), []
    if length:  # a sliding layer holds only the last of its tokens
        roomy.oldest = max(length - layer.keys.shape[2], getattr(layer, "oldest", 0))
    for (dtype, shape), held in zip(token, (layer.keys, layer.values), strict=True):
        buffers.append(torch.zeros(batch, shape[1], capacity, shape[3], dtype=dtype, device="cpu"))
        if length:
            buffers[-1][:, :, length - held.shape[2] : length] = held
    roomy.lazy_initialization(*buffers)
    roomy.buffers, roomy.length, roomy.token = buffers, length, token
    roomy.window = window_of(layer)
    layer.__class__, layer.__dict__ = RoomyLayer, vars(roomy)


class Room:
    """The layers of a cache that a step writes. The model's masks apply `windows`."""

    def __init__(self, cache: Any, layout: CacheLayout, windows: Sequence[int | None]) -> None:
        if type(cache) is not DynamicCache or cache.offloading:
            raise LeavesFastPath(f"its cache is a {type(cache).__name__}, no plain DynamicCache")
        cache.layers += [DynamicLayer() for _ in layout[len(cache.layers) :]]
        self._tokens = {index: token for index, token in enumerate(layout) if token}
        self.layers: list[Any] = [cache.layers[index] for index in self._tokens]
        for kind in set(map(type, self.layers)):
            if kind not in (RoomyLayer, DynamicLayer, DynamicSlidingWindowLayer):
                raise LeavesFastPath(f"its cache has a {kind.__name__}")
        lengths = {layer.get_seq_length() for layer in self.layers}
        if len(lengths) > 1:
            raise NeedsEagerMode("the layers of its cache hold different numbers of tokens")
        self.past: int = lengths.pop()

        # A window that only the cache knows hides the oldest tokens too.
        own = zip(map(window_of, self.layers), (windows[i] for i in self._tokens), strict=True)
        hidden = {max(self.past - w + 1, 0) if w and w != applied else 0 for w, applied in own}
        if len(hidden) > 1:
            raise LeavesFastPath("its cache has other sliding windows than the model")
        self.first_visible: int = hidden.pop()

    def reserve(self, batch: int, tokens: int) -> int:
        """Gives the layers equal buffers with room for the tokens, and returns their capacity."""
        pairs = list(zip(self.layers, self._tokens.values(), strict=True))
        if all(type(each) is RoomyLayer and each.buffers and each.token == t for each, t in pairs):
            (held, capacity), *others = {each.buffers[0].shape[:3:2] for each in self.layers}
            if not others and held == batch and capacity > self.past + tokens:
                return int(capacity)
        for index, (layer, token) in zip(self._tokens, pairs, strict=True):
            _check_contents(layer, token, batch, index)
        capacity = ((self.past + tokens) * 5 // 4 // _BLOCK + 1) * _BLOCK
        for layer, token in pairs:
            _give_room(layer, token, batch, capacity)
        return capacity

    def buffers(self) -> list[torch.Tensor]:
        return [buffer for layer in self.layers for buffer in layer.buffers]

    def advance(self, tokens: int) -> None:
        for layer in self.layers:
            layer.length = self.past + tokens
