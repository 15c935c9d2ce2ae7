"""The recurrent states of a step that is being traced.

To the model there never is a previous state, so it takes its branch for prompts at any number of
tokens. The operators that stand in for its recurrences (see recurrences.py) carry the states.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .fast_path import Untraceable

CONV, RECURRENT = "conv_states", "recurrent_states"  # as the layers of Transformers' caches say

Place = tuple[int, str, int]  # the layer, the kind, and which of that kind


class StateType(NamedTuple):
    """Of one sequence's state, as its operator has it."""

    place: Place
    dtype: torch.dtype
    shape: tuple[int, ...]
    kept_shape: tuple[int, ...]  # as Transformers has it
    is_transposed: bool  # there, in its last two axes

    def as_kept(self, state: Tensor) -> Tensor:
        return (state.mT if self.is_transposed else state).view(-1, *self.kept_shape)

    def from_kept(self, kept: Tensor) -> Tensor:
        return (kept.mT if self.is_transposed else kept).view(-1, *self.shape)


class WithStates:
    """For a cache of Transformers. A dry run gives it no states, and so learns their types."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.states: dict[Place, Tensor] = {}
        self.state_types: list[StateType] = []
        self.mask: Tensor | None = None  # the step's, over the capacity
        self.is_token: Tensor | None = None  # its part for the new tokens
        self._layer = 0  # that the model last spoke of
        self._waiting: tuple[Tensor, Place] | None = None  # for a convolution, or to be stored

    def take_states(self, types: Sequence[StateType], states: Sequence[Tensor]) -> None:
        self.states = {each.place: state for each, state in zip(types, states, strict=True)}

    def has_previous_state(self, layer_idx: int | None = None, state_idx: Any = None) -> bool:
        self._layer = self._layer if layer_idx is None else layer_idx
        return False

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> None:
        self._layer = layer_idx

    get_conv_state = get_recurrent_state

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def update_conv_state(self, x: Tensor, layer_idx: int, state_idx: int = 0, **_: Any) -> Tensor:
        self.require_settled()
        self._layer, self._waiting = layer_idx, (x, (layer_idx, CONV, state_idx))
        return x

    def update_recurrent_state(self, state: Tensor, layer_idx: int, state_idx: int = 0) -> Tensor:
        if self._claim(state) != (layer_idx, RECURRENT, state_idx):
            raise Untraceable("it stores a recurrent state that no known recurrence gave it")
        return state

    def _claim(self, tensor: Tensor) -> Place | None:
        waiting, self._waiting = self._waiting, None
        return waiting[1] if waiting and waiting[0] is tensor else None

    def require_settled(self) -> None:
        if self._waiting:
            raise Untraceable("it keeps a state that is not that of one known recurrence")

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
        place = self._claim(x) if convolves else (self._layer, RECURRENT, 0)
        self.require_settled()
        if place is None or any(each.place == place for each in self.state_types):
            raise Untraceable("it runs a recurrence that has no state of its own in the cache")
        own = StateType(place, dtype, shape, kept_shape, is_transposed)
        self.state_types.append(own)
        if place not in self.states:
            self.states[place] = x.new_zeros(x.shape[0], *shape, dtype=dtype)
        out, self.states[place] = operator(self.states[place])
        kept = own.as_kept(self.states[place])
        self._waiting = None if convolves else (kept, place)
        return out, kept
