"""A cache of a class of the model's own, which only holds tensors of fixed sizes."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._torch import pytree
from .fast_path import LeavesFastPath
from .states import StateType


def _parts(cache: object) -> tuple[list[Any], Any]:
    leaves, tree = pytree.tree_flatten(dict(sorted(vars(cache).items())))
    return leaves, tree


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and bool(a == b))


class Holder:
    """The form of such a cache. Each of its tensors is a state of the step. One without an axis
    for the batch, such as a counter, is repeated for each sequence."""

    def __init__(self, cache: object, other: object) -> None:
        """Both are of a first call, for batches of different sizes."""
        self._type, (leaves, self._tree) = type(cache), _parts(cache)
        self._others = {i: each for i, each in enumerate(leaves) if not torch.is_tensor(each)}
        pairs = zip(self.tensors(cache), self.tensors(other), strict=True)
        self._is_batched = [a.shape != b.shape for a, b in pairs]
        self.states: list[StateType] = []
        for tensor, is_batched in zip(self.tensors(cache), self._is_batched, strict=True):
            shape, place = tuple(tensor.shape[is_batched:]), (len(self.states), "", 0)
            self.states.append(StateType(place, tensor.dtype, (1, math.prod(shape)), shape, False))

    def tensors(self, cache: object) -> list[Tensor]:
        leaves, tree = _parts(cache) if type(cache) is self._type else ([], None)
        if tree != self._tree or not all(
            _is_same(each, self._others[i]) if i in self._others else torch.is_tensor(each)
            for i, each in enumerate(leaves)
        ):
            raise LeavesFastPath(f"its {self._type.__name__} holds more than tensors that change")
        return list(filter(torch.is_tensor, leaves))

    def fill(self, states: Sequence[Tensor], cache: object | None = None) -> Any:
        """Gives the cache, or a new one, views of the states."""
        cache = object.__new__(self._type) if cache is None else cache
        kinds = zip(self.states, states, self._is_batched, strict=True)
        views = (own.as_kept(s) if batched else own.as_kept(s)[0] for own, s, batched in kinds)
        places = range(self._tree.num_leaves)
        leaves = [self._others[i] if i in self._others else next(views) for i in places]
        vars(cache).update(pytree.tree_unflatten(leaves, self._tree))
        return cache

    def states_of(self, cache: object, batch: Any) -> list[Tensor]:
        states, tensors = [], self.tensors(cache)
        for own, tensor, is_batched in zip(self.states, tensors, self._is_batched, strict=True):
            shape = (*[batch] * is_batched, *own.kept_shape)
            if tensor.shape != shape:
                raise ValueError(
                    f"a state of the cache has the shape {list(tensor.shape)}, not {list(shape)}"
                )
            if tensor.dtype != own.dtype or not tensor.is_cpu:
                raise LeavesFastPath("its cache has another dtype or device than the model")
            states.append(tensor.expand(batch, *own.kept_shape).contiguous().view(-1, *own.shape))
        return states

    def zeros(self, batch: int) -> list[Tensor]:
        return [torch.zeros(batch, *s.shape, dtype=s.dtype, device="cpu") for s in self.states]


class HeldStates:
    """In the place of a StepCache. It counts no tokens."""

    layers, past, first_visible = (), 0, 0

    def __init__(self, holder: Holder, cache: object | None, batch: int) -> None:
        self._states = holder.zeros(batch) if cache is None else holder.states_of(cache, batch)
        self.cache = holder.fill(self._states, cache)

    def reserve(self, batch: int, tokens: int, engine: object) -> int:
        return tokens + 1

    def buffers(self, batch: int) -> list[Tensor]:
        return self._states

    def advance(self, tokens: int) -> None:
        """The cache has views of what the step has written."""
