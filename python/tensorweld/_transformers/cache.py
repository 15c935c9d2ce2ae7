"""Adapts Transformers' DynamicCache to a step that writes its KV cache and its states in place.

PyTorch owns the buffers, so they live as long as any view of them. The C library says how large
they are, moves tokens into them, and fills the mask over them.
"""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import cache_utils
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from .. import _native
from .._runtime.engine import Engine
from .._runtime.weights import describe
from .fast_path import LeavesFastPath, NeedsEagerMode
from .holder import Holder
from .states import CONV, StateType

# Later releases of Transformers index in another way, which leaves the fast path.
_IndexedLayer = getattr(cache_utils, "DynamicIndexedLayer", type("Absent", (DynamicLayer,), {}))
_serials = itertools.count(1)


class TokenType(NamedTuple):
    """Of one token's keys or values."""

    dtype: torch.dtype
    shape: tuple[int, ...]  # [1, heads, 1, size]

    @classmethod
    def of(cls, cached: torch.Tensor) -> "TokenType":
        return cls(cached.dtype, (1, cached.shape[1], 1, cached.shape[-1]))


class CacheLayout(NamedTuple):
    layers: Sequence[tuple[TokenType, ...] | None]  # of each one's keys, values and any index keys
    states: Sequence[StateType]
    holder: Holder | None = None  # of the states, if the cache is not Transformers' usual one

    def buffer_types(self, batch: Any, capacity: Any) -> list[tuple[torch.dtype, Any]]:
        """Of what a step writes: the keys and values, and then the states."""
        tokens = [each for pair in self.layers if pair for each in pair]
        types = [(each.dtype, (batch, each.shape[1], capacity, each.shape[3])) for each in tokens]
        return [*types, *((each.dtype, (batch, *each.shape)) for each in self.states)]

    def cut_to(self, length: int, buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        """Views of the buffers that have no room beyond `length` tokens."""
        count = len(buffers) - len(self.states)
        return [*(each[:, :, :length] for each in buffers[:count]), *buffers[count:]]


def exact_past(past: torch.Tensor, tokens: Any, capacity: Any) -> torch.Tensor:
    """`past`, if the tokens then fill the capacity. Else a place at which writing them fails."""
    return past.masked_fill(past != capacity - tokens, capacity)


def window_of(layer: Any) -> int | None:
    return (
        layer.window if isinstance(layer, PreallocatedLayer) else vars(layer).get("sliding_window")
    )


def is_begun(layer: Any) -> bool:
    """Whether a step has left tokens or a state in it."""
    held = vars(layer)
    return bool(held.get("buffers")) or any(held.get("has_previous_state", {}).values())


class PreallocatedLayer(DynamicLayer):
    """To Transformers a DynamicLayer, whose keys and values are the front of larger buffers.

    Whoever reads them may keep them or write to them, so the layer then gives up its buffers. It
    also stands in for a sliding layer, whose window the attention mask then applies.
    """

    token: tuple[TokenType, ...] = ()
    window: int | None = None
    oldest = 0  # the first token that the sliding layer still held
    serial = 0  # of its buffers, which no others have had; 0 without any

    def __init__(self) -> None:
        self.buffers: list[torch.Tensor] = []  # while there are any, they hold the truth
        self.length = 0
        self._views: list[Any] = [None, None, None]
        super().__init__()

    def _release(self) -> list[Any]:
        """Gives up the buffers, and returns what they held."""
        if self.buffers:
            self._views, self.buffers = [each[:, :, : self.length] for each in self.buffers], []
            self.serial = 0
        return self._views

    def _set(self, which: int, tensor: Any) -> None:
        self._release()[which] = tensor

    keys = property(lambda self: self._release()[0], lambda self, tensor: self._set(0, tensor))
    values = property(lambda self: self._release()[1], lambda self, tensor: self._set(1, tensor))

    def __getstate__(self) -> dict[str, Any]:
        views = list(self._release())
        return vars(self) | {"_views": views, "buffers": []}

    def get_seq_length(self) -> int:
        return self.length if self.buffers else int(super().get_seq_length())


class PreallocatedHybridLayer(PreallocatedLayer, cache_utils.LinearAttentionAndFullAttentionLayer):  # type: ignore[misc, override]
    """One that also has recurrent states, which stay Transformers' own tensors."""

    lazy_initialization = cache_utils.LinearAttentionAndFullAttentionLayer.lazy_initialization


class PreallocatedIndexedLayer(PreallocatedLayer, _IndexedLayer):  # type: ignore[misc, valid-type]
    """That of sparse attention, whose indexer has keys of its own, without heads."""

    @property
    def indexer_keys(self) -> Any:
        keys = self._release()[2]
        return keys if keys is None else keys[:, 0]

    @indexer_keys.setter
    def indexer_keys(self, keys: Any) -> None:
        self._set(2, keys if keys is None else keys[:, None])


_PLAIN_LAYERS = (PreallocatedLayer, DynamicLayer, DynamicSlidingWindowLayer)
_INDEXED_LAYERS = (PreallocatedIndexedLayer, _IndexedLayer)
_HYBRID_LAYERS = (
    PreallocatedHybridLayer,
    cache_utils.LinearAttentionAndFullAttentionLayer,
    cache_utils.LinearAttentionAndSlidingWindowAttentionLayer,
)


def held_by(layer: Any) -> tuple[torch.Tensor, ...]:
    """Its keys, its values, and any index keys, which get an axis for heads."""
    index_keys = getattr(layer, "indexer_keys", None)
    return (layer.keys, layer.values, *(() if index_keys is None else [index_keys[:, None]]))


def _states_of(layer: Any, own: StateType, batch: int) -> Sequence[torch.Tensor]:
    """One, or each part of a stacked one. The layer is left with a view of what a step updates."""
    number, kind, index = own.place
    kept: Any = getattr(layer, kind)[index] if layer.has_previous_state[index] else None
    shape = (batch, *[own.parts] * bool(own.parts), *own.kept_shape)
    if kept is not None and kept.shape != shape:
        shapes = f"{list(kept.shape)}, not {list(shape)}"
        raise ValueError(f"the state in layer {number} of the cache has the shape {shapes}")
    if type(kept) is torch.Tensor and kept.is_cpu and kept.dtype == own.dtype:
        parts = kept.unbind(1) if own.parts else [kept]
        if all((each.mT if own.is_transposed else each).is_contiguous() for each in parts):
            return list(map(own.from_kept, parts))
    states = torch.zeros((own.parts or 1) * batch, *own.shape, dtype=own.dtype, device="cpu")
    view = own.as_kept(states)
    view = view.unflatten(0, (own.parts, batch)).transpose(0, 1) if own.parts else view
    getattr(layer, kind)[index] = view
    getattr(layer, f"is_{kind}_initialized")[index] = True
    if kind == CONV:
        layer.conv_kernel_size[index] = own.kept_shape[-1]
        layer.dtype, layer.device = own.dtype, states.device
    if kept is not None:
        view.copy_(kept)
    return states.view(-1, batch, *own.shape).unbind()


def _check_contents(layer: Any, token: Sequence[TokenType], batch: int, index: int) -> None:
    length, window = layer.get_seq_length(), window_of(layer)
    if not length:
        return
    fewest = min(length, window - 1) if window else length
    if length - fewest < getattr(layer, "oldest", 0):
        raise ValueError(
            f"layer {index} of the cache was cropped to tokens that had left its window"
        )
    if len(token) != len(held_by(layer)):
        raise NeedsEagerMode(f"layer {index} of the cache has other tensors than the model keeps")
    for wanted, held in zip(token, held_by(layer), strict=True):
        if held.shape[0] != batch:
            raise ValueError(f"the cache holds {held.shape[0]} sequences, but {batch} are given")
        if held.dim() != 4 or not held.is_cpu or TokenType.of(held) != wanted:
            raise NeedsEagerMode(f"layer {index} of the cache has another dtype or other heads")
        if not fewest <= held.shape[2] <= length:
            raise NeedsEagerMode(f"tokens were taken out of layer {index} of the cache")


def _move(held: torch.Tensor, buffer: torch.Tensor, length: int, engine: Engine) -> None:
    """The library reads only plain memory, in which each head's tokens are contiguous."""
    if type(held) is not torch.Tensor or held.stride()[2:] != buffer.stride()[2:]:
        held = buffer.new_empty(held.shape).copy_(held)
    _native.move_cache(describe(buffer), describe(held), length, engine.threads, engine.openmp())


def _preallocate(
    layer: Any, token: tuple[TokenType, ...], batch: int, capacity: int, engine: Engine
) -> None:
    """The layer stays the same object, since others may hold it."""
    length = layer.get_seq_length()
    new = PreallocatedIndexedLayer() if len(token) > 2 else PreallocatedLayer()
    buffers = [
        torch.zeros(batch, heads, capacity, size, dtype=dtype, device="cpu")
        for dtype, (_, heads, _, size) in token
    ]
    if length:  # a sliding layer holds only the last of its tokens
        new.oldest = max(length - layer.keys.shape[2], getattr(layer, "oldest", 0))
        for held, buffer in zip(held_by(layer), buffers, strict=True):
            _move(held, buffer, length, engine)
    new.lazy_initialization(*buffers[:2])
    if isinstance(new, PreallocatedIndexedLayer):
        new.is_indexer_initialized = True
    new.buffers, new.length, new.token, new.window = buffers, length, token, window_of(layer)
    new.serial = next(_serials)
    if type(layer) in _HYBRID_LAYERS:
        states = {key: vars(layer)[key] for key in vars(cache_utils.LinearAttentionLayer())}
        layer.__class__, layer.__dict__ = PreallocatedHybridLayer, states | vars(new)
    else:
        layer.__class__, layer.__dict__ = type(new), vars(new)


def step_mask(
    batch: int, capacity: int, visible: range, is_token: torch.Tensor | None = None
) -> torch.Tensor:
    """`is_token` is contiguous, ends where `visible` does, and is false for padding."""
    mask = torch.empty(batch, capacity, dtype=torch.bool, device="cpu")
    padding = b"" if is_token is None else describe(is_token)
    _native.fill_mask(describe(mask), visible.start, visible.stop, padding)
    return mask


class StepCache:
    """The layers of a cache that one step writes. The model's masks apply `windows`, and masks that
    the call gives, for which that is None, apply all."""

    def __init__(
        self, cache: Any, layout: CacheLayout, windows: Sequence[int | None] | None
    ) -> None:
        if type(cache) is not DynamicCache or cache.offloading:
            raise LeavesFastPath(f"its cache is a {type(cache).__name__}, no plain DynamicCache")
        cache.layers += [DynamicLayer() for _ in layout.layers[len(cache.layers) :]]
        self._tokens = {index: token for index, token in enumerate(layout.layers) if token}
        self.layers: list[Any] = [cache.layers[index] for index in self._tokens]
        for kind in set(map(type, self.layers)):
            if kind not in (*_PLAIN_LAYERS, *_INDEXED_LAYERS, *_HYBRID_LAYERS):
                raise LeavesFastPath(f"its cache has a {kind.__name__}")
        holders = dict(enumerate(cache.layers))
        self._states: list[Any] = [(holders.get(each.place[0]), each) for each in layout.states]
        for layer, _ in self._states:
            if type(layer) not in (cache_utils.LinearAttentionLayer, *_HYBRID_LAYERS):
                raise LeavesFastPath("its cache has no place for its recurrent states")
            if layer.record_past:
                raise LeavesFastPath("its cache records its past states")
        lengths = {layer.get_seq_length() for layer in self.layers} or {0}
        if len(lengths) > 1:
            raise NeedsEagerMode("the layers of its cache hold different numbers of tokens")
        self.past: int = lengths.pop()

        # A window that only the cache knows hides the oldest tokens too.
        windows = list(map(window_of, cache.layers)) if windows is None else windows
        own = zip(map(window_of, self.layers), (windows[i] for i in self._tokens), strict=True)
        unapplied = {w if w != applied else None for w, applied in own}
        self.applies_window = any(unapplied)
        hidden = {max(self.past - w + 1, 0) if w else 0 for w in unapplied}
        if len(hidden) > 1:
            raise LeavesFastPath("its cache has other sliding windows than the model")
        self.first_visible: int = hidden.pop() if hidden else 0

    def held(self) -> dict[int, int]:
        """How many of the past tokens each layer would give to eager code."""
        pairs = zip(self._tokens, self.layers, strict=True)
        return {index: layer.get_mask_sizes(1)[0] - 1 for index, layer in pairs}

    def reserve(self, batch: int, tokens: int, engine: Engine) -> int:
        """Gives the layers equal buffers with room for the tokens, and returns their capacity."""
        pairs = list(zip(self.layers, self._tokens.values(), strict=True))
        present = 0
        if pairs and all(vars(x).get("buffers") and x.token == t for x, t in pairs):
            (held, capacity), *others = {each.buffers[0].shape[:3:2] for each in self.layers}
            present = capacity if held == batch and not others else 0
        capacity = _native.cache_capacity(self.past + tokens, present)
        if capacity != present:
            for index, (layer, token) in zip(self._tokens, pairs, strict=True):
                _check_contents(layer, token, batch, index)
            for layer, token in pairs:
                _preallocate(layer, token, batch, capacity, engine)
        return capacity

    def buffers(self, batch: int) -> list[torch.Tensor]:
        firsts = [(layer, own) for layer, own in self._states if not own.part]
        states = [each for layer, own in firsts for each in _states_of(layer, own, batch)]
        return [buffer for layer in self.layers for buffer in layer.buffers] + states

    def advance(self, tokens: int) -> None:
        for layer in self.layers:
            layer.length = self.past + tokens
        for layer, own in self._states:
            layer.has_previous_state[own.place[2]] = True
            # Later releases of Transformers count a layer's tokens at its first convolution.
            if own.place[1:] == (CONV, 0) and hasattr(layer, "cumulative_length_linear"):
                layer.cumulative_length_linear.add_(tokens)
