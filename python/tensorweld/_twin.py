"""A compiled model is a shallow copy of the original, its twin: they share modules and weights."""

import copy
import itertools
from typing import Any

from torch.nn import Module

from . import _native

OWN_ATTRIBUTES = frozenset({"forward", "generate", "refresh", "train"})

_ABSENT = object()


class Twin:
    """An attribute that is set on the original reaches the copy. One that is set on the copy stays
    there, and each has its own `generation_config` once one is assigned."""

    def __init__(self, original: Module, earlier: Module | None = None) -> None:
        """`earlier` is another twin of it, whose own attributes this one starts with."""
        self.original = original
        self.model = copy.copy(original if earlier is None else earlier)
        self._note()

    def _note(self) -> None:
        self._known = dict(vars(self.original))
        self._contents = [tuple(itertools.chain.from_iterable(self._known.items()))]

    def follow(self) -> None:
        state = vars(self.original)
        if _native.still_hold([state], self._contents):
            return
        for name in (state.keys() | self._known.keys()) - OWN_ATTRIBUTES - {"generation_config"}:
            if name not in state:
                vars(self.model).pop(name, None)
            elif state[name] is not self._known.get(name, _ABSENT):
                vars(self.model)[name] = state[name]
        self._note()

    def train(self, mode: bool = True) -> Any:
        self.model.training = self.original.train(mode).training
        return self.model
