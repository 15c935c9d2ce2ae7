"""The recurrent states of a step that is being traced.

To the model there never is a previous state, so it takes its branch for prompts at any number of
tokens. The operators that stand in for its recurrences (see recurrences.py) carry the states.

A layer may also compute a state without any such function. It is then told that it always has a
previous one, which starts as zeros; trace.py first shows that this is the same as having none.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .fast_path import Untraceable
from .origins import Origins

CONV, RECURRENT = "conv_states", "recurrent_states"  # as the layers of Transformers' caches say

Place = tuple[int, str, int]  # the layer, the kind, and which of that kind


class StateType(NamedTuple):
    """Of one sequence's state, as its operator has it."""

    place: Place
    dtype: torch.dtype
    shape: tuple[int, ...]
    kept_shape: tuple[int, ...]  # as Transformers has it
    is_transposed: bool  # there, in its last two axes
    is_own: bool = False  # the model's own code computes it, and no operator
    part: int = 0
    parts: int = 0  # of so many that Transformers stacks along the axis after the batch, if it does

    def as_kept(self, state: Tensor) -> Tensor:
        return (state.mT if self.is_transposed else state).view(-1, *self.kept_shape)

    def from_kept(self, kept: Tensor) -> Tensor:
        return (kept.mT if self.is_transposed else kept).view(-1, *self.shape)


class WithStates:
    """For a cache of Transformers. A dry run gives it no states, and so learns their types."""

    layers: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.states: dict[tuple[Place, int], Tensor] = {}  # by the place and the part
        self.state_types: list[StateType] = []
        self.stored: list[Tensor] = []  # what the model's own code has given it to keep
        self.mask: Tensor | None = None  # the step's, over the capacity
        self.is_token: Tensor | None = None  # its part for the new tokens
        self.origins = Origins()
        self._own: dict[Place, StateType] = {}
        self._layer = 0  # that the model last spoke of
        self._unconvolved: tuple[Tensor, Place, int] | None = None  # with its kernel's size
        self._unstored: list[Tensor] = []  # the new states of the latest recurrences

    def take_states(self, types: Sequence[StateType], states: Sequence[Tensor]) -> None:
        self.states = {(t.place, t.part): state for t, state in zip(types, states, strict=True)}
        self._own = {each.place: each for each in types if each.is_own}
        for place in self._own:
            self._show(place)

    def _kept(self, place: Place) -> Tensor | None:
        return self._own[place].as_kept(self.states[place, 0]) if place in self._own else None

    def _show(self, place: Place) -> None:
        layer, kind, index = place
        self.layers += [DynamicLayer() for _ in range(len(self.layers), layer + 1)]
        vars(self.layers[layer]).setdefault(kind, {})[index] = self._kept(place)
        self.layers[layer].record_past = False

    def has_previous_state(self, layer_idx: int | None = None, state_idx: Any = None) -> bool:
        self._layer = self._layer if layer_idx is None else layer_idx
        return any(layer == self._layer for layer, _, _ in self._own)

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self._layer = layer_idx
        return self._kept((layer_idx, RECURRENT, state_idx))

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> Tensor | None:
        self._layer = layer_idx
        return self._kept((layer_idx, CONV, state_idx))

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def update_conv_state(
        self, x: Tensor, layer_idx: int, state_idx: int = 0, conv_kernel_size: Any = None, **_: Any
    ) -> Tensor:
        self.require_settled()
        place, taps = (layer_idx, CONV, state_idx), conv_kernel_size or x.shape[-1]
        self._layer, kept = layer_idx, self._kept(place)
        if kept is None:
            self._unconvolved = x, place, taps
            return x
        joined = torch.cat([kept, x], -1)
        self._keep_own(place, x, joined[..., -taps:])
        return joined

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        place, parts, self._unstored = (layer_idx, RECURRENT, state_idx), self._unstored, []
        self.require_settled()
        if not parts:
            self._keep_own(place, state, state)
            return state
        stack = self.origins.of(state)
        is_stacked = stack.name == "stack" and stack.argument(1, "dim") == 1
        given = stack.args[0] if is_stacked else [state]
        if list(map(id, given)) != list(map(id, parts)) or place != self.state_types[-1].place:
            raise Untraceable("it stores a recurrent state that no known recurrence gave it")
        if is_stacked:
            types = self.state_types[-len(parts) :]
            self.state_types[-len(parts) :] = [each._replace(parts=len(parts)) for each in types]
        return state

    def _keep_own(self, place: Place, given: Tensor, state: Tensor) -> None:
        shape = tuple(state.shape[1:])
        if not all(isinstance(size, int) for size in shape):
            raise Untraceable("it keeps a state whose size depends on its tokens")
        own = StateType(place, state.dtype, (1, math.prod(shape)), shape, False, is_own=True)
        self._add(own)
        self.stored.append(given)
        if place in self._own:
            self.states[place, 0] = state.reshape(-1, *own.shape)
            self._show(place)

    def _add(self, own: StateType) -> None:
        if any((each.place, each.part) == (own.place, own.part) for each in self.state_types):
            raise Untraceable("it runs a recurrence that has no state of its own in the cache")
        self.state_types.append(own)

    def require_settled(self) -> None:
        """What no known convolution has taken, the model's own code convolves."""
        if self._unstored:
            raise Untraceable("it does not store the state of one of its recurrences")
        if self._unconvolved:
            (x, place, taps), self._unconvolved = self._unconvolved, None
            self._keep_own(place, x, x.new_empty(*x.shape[:-1], taps))

    def carry(
        self,
        operator: Callable[[Tensor], tuple[Tensor, Tensor]],
        x: Tensor,
        dtype: torch.dtype,
        shape: tuple[int, ...],
        kept_shape: tuple[int, ...],
        *,
        is_transposed: bool,
        convolves: bool = False,
    ) -> tuple[Tensor, Tensor]:
        """Returns the operator's result on its state, and the new state as Transformers has it."""
        place, part = (self._layer, RECURRENT, 0), len(self._unstored)
        if convolves:
            if not self._unconvolved or self._unconvolved[0] is not x:
                raise Untraceable("it runs a convolution that has no state of its own in the cache")
            place, self._unconvolved = self._unconvolved[1], None
        if self.has_previous_state():
            raise Untraceable("one of its layers has a known recurrence, and another state too")
        own = StateType(place, dtype, shape, kept_shape, is_transposed, part=part)
        self._add(own)
        if (place, part) not in self.states:
            self.states[place, part] = x.new_zeros(x.shape[0], *shape, dtype=dtype)
        out, self.states[place, part] = operator(self.states[place, part])
        kept = own.as_kept(self.states[place, part])
        self._unstored += [] if convolves else [kept]
        return out, kept
