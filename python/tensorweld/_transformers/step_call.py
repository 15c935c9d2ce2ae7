"""The arguments of a call to a decoder, as far as the fast path knows them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .cache import is_begun
from .cross import STATES, read_cross
from .fast_path import (
    CACHE_KEYWORDS,
    LeavesFastPath,
    cache_keyword,
    has_own_cache_class,
    parameters_of,
    positional_names,
)
from .given_masks import GivenMasks
from .holder_trace import HolderForm
from .trace import FEATURE_MASK, FEATURES, StepForm

_SOURCE_RANKS = {"input_ids": 2, "inputs_embeds": 3}


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise LeavesFastPath(reason)


def token_mask(attention_mask: Tensor, shape: tuple[int, int]) -> Tensor:
    """Contiguous, and false for padding."""
    _require(attention_mask.shape == shape, "its attention_mask has another size")
    visible = attention_mask.bool()
    _require(torch.equal(visible, attention_mask), "its attention_mask is not all zeros and ones")
    return visible.contiguous()


@dataclass(frozen=True)
class StepCall:
    form: StepForm
    source: Tensor
    mask: Tensor | None
    positions: Tensor | None
    features: list[Tensor]  # the mask of the tokens that image features are added to, then those
    cache: Any
    logits_to_keep: int
    returns_cache: bool
    returns_dict: bool
    others: dict[str, Any]  # which the model may or may not look at
    encoded: list[Tensor]  # the inputs that come from an encoder
    masks: GivenMasks | None  # in the place of `mask`

    @property
    def own_cache(self) -> Any:
        return (
            self.cache.self_attention_cache
            if self.encoded and self.cache is not None
            else self.cache
        )

    def sizes(self, capacity: int) -> tuple[int, ...]:
        rows = [*map(len, self.features[1:2]), *(each.shape[1] for each in self.encoded[:1])]
        return (*self.source.shape[:2], capacity, *rows)

    def continues_cache(self) -> bool:
        """By one token, as a decode step does."""
        is_held = isinstance(self.form, HolderForm) and self.cache is not None
        layers = getattr(self.own_cache, "layers", ())
        return self.source.shape[1] == 1 and (is_held or any(map(is_begun, layers)))

    def is_token(self, past: int | None) -> Tensor | None:
        """False for the padding among the tokens in the cache and the new ones. `past` is None for
        a cache that counts no tokens."""
        if self.mask is None:
            return None
        batch, tokens = self.source.shape[:2]
        mask = self.mask[:, -tokens:] if past is None else self.mask
        return token_mask(mask, (batch, (past or 0) + tokens))

    def inputs(self, mask: Tensor, past: int) -> list[Tensor]:
        """Those of the step's graph, less the cache's buffers. `mask` is over the capacity."""
        inputs = self.form.first_inputs(self.source, mask, past, self.positions)
        given = self.masks.over(past, mask.shape[1]) if self.masks else []
        return [*inputs, *self.features, *self.encoded, *given]

    def chunk(self, start: int, end: int) -> "StepCall":
        """The call for some of the tokens. The mask stays whole."""
        positions = None if self.positions is None else self.positions[..., start:end]
        features = self.features
        if features:
            where = features[0][:, start:end]
            rows = features[0].flatten().cumsum(0).view_as(features[0])[:, start:end][where] - 1
            features = [where, *(each[rows] for each in features[1:])]
        source = self.source[:, start:end]
        return replace(self, source=source, positions=positions, features=features)


def _take_tensor(given: dict[str, Any], name: str) -> Any:
    value = given.pop(name, None)
    if value is not None and not (isinstance(value, Tensor) and value.is_cpu):
        raise LeavesFastPath(f"its {name} is no tensor on the CPU")
    return value


def _take_features(given: dict[str, Any], source: Tensor) -> list[Tensor]:
    if FEATURES not in given:
        return []
    mask, layers = _take_tensor(given, FEATURE_MASK), list(given.pop(FEATURES))
    _require(
        source.dim() == 3
        and layers
        and mask is not None
        and (mask.dtype, mask.shape) == (torch.bool, source.shape[:2])
        and all(isinstance(each, Tensor) and each.is_cpu for each in layers)
        and {(each.dtype, each.shape) for each in layers}
        == {(layers[0].dtype, (int(mask.sum()), source.shape[2]))},
        "its image features do not fit its embeddings",
    )
    return [mask, *layers]


class CallReader:
    """Sorts the arguments of one model's forward."""

    def __init__(self, model: Any) -> None:
        # Transformers still takes the name that the keyword had before.
        self._model, keyword = model, str(cache_keyword(model))
        self._cache_keywords = CACHE_KEYWORDS[:2] if keyword == CACHE_KEYWORDS[0] else (keyword,)
        self._positional = positional_names(model)
        self._form = HolderForm if has_own_cache_class(model) else StepForm
        self._keeps_logits = "logits_to_keep" in parameters_of(model)

    def _take_setting(self, given: dict[str, Any], name: str) -> bool:
        return bool(given.pop(name) if name in given else getattr(self._model.config, name, True))

    def name(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        _require(len(named) == len(args) + len(kwargs), "its arguments do not fit its signature")
        return named

    def read(self, named: dict[str, Any]) -> StepCall:
        given = {name: value for name, value in named.items() if value is not None}
        names = list(given.keys() & _SOURCE_RANKS)
        _require(len(names) == 1, "it has both or neither of input_ids and inputs_embeds")
        source = _take_tensor(given, names[0])
        is_batch = source.dim() == _SOURCE_RANKS[names[0]] and source.numel()
        _require(is_batch, "its tokens are not a batch of sequences")
        batch, tokens = source.shape[:2]

        masks, ready = None, given.get("attention_mask")
        is_ready = isinstance(ready, dict) or getattr(ready, "ndim", 0) == 4
        if is_ready and self._form is StepForm and STATES not in given:
            masks = GivenMasks(given.pop("attention_mask"), self._model, source, given)
        mask, positions = _take_tensor(given, "attention_mask"), _take_tensor(given, "position_ids")
        _require(mask is None or mask.dim() == 2, "its attention_mask is not [batch, tokens]")
        cache = next((given.pop(name) for name in self._cache_keywords if name in given), None)
        returns_cache = self._take_setting(given, "use_cache") or cache is not None
        keep = given.pop("logits_to_keep", 0) if self._keeps_logits else 0
        _require(isinstance(keep, int) and keep >= 0, "its logits_to_keep is no count")
        features = _take_features(given, source)
        optional: dict[str, Any] = {"masks": masks.kinds} if masks else {}
        if features:
            optional |= {"feature_count": len(features) - 1, "feature_dtype": features[1].dtype}
        encoded: list[Tensor] = []
        if STATES in given and not features:
            optional["cross"], encoded = read_cross(given, cache, batch)
        if positions is not None:
            fits = positions.shape[-2:] in ((batch, tokens), (1, tokens))
            _require(fits, "its position_ids do not fit its tokens")
            is_bare = mask is None and not masks and not returns_cache
            may_be_packed = is_bare and (positions.diff() != 1).any()
            _require(not may_be_packed, "its position_ids may mark sequences packed into one row")
            optional |= {"position_axes": positions.shape[:-2], "position_dtype": positions.dtype}
        trailing = tuple(source.shape[2:])
        form = self._form(
            names[0], source.dtype, trailing, positions is not None, keep == 1, **optional
        )
        returns_dict = self._take_setting(given, "return_dict")
        return StepCall(
            form,
            source,
            mask,
            positions,
            features,
            cache,
            keep,
            returns_cache,
            returns_dict,
            given,
            encoded,
            masks,
        )
