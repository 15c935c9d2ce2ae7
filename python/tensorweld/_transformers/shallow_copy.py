"""A compiled model is a shallow copy of the original: they share modules and weights."""

import copy
import operator
from typing import Any

from torch.nn import Module

from .capture import CAPTURE_FLAG

OWN_ATTRIBUTES = frozenset({"forward", "generate", "refresh", "train"})

_ABSENT = object()


class ShallowCopy:
    """An attribute that is set on the original reaches the copy. One that is set on the copy stays
    there, and each has its own `generation_config` once one is assigned."""

    def __init__(self, original: Module, earlier: Module | None = None) -> None:
        """`earlier` is another copy of it, whose own attributes this one starts with."""
        self.original = original
        self.model = copy.copy(original if earlier is None else earlier)
        self._known = dict(vars(original))

    def follow(self) -> None:
        state, known = vars(self.original), self._known
        if [*state] == [*known] and all(map(operator.is_, state.values(), known.values())):
            return
        for name in (state.keys() | known.keys()) - OWN_ATTRIBUTES - {"generation_config"}:
            if name not in state:
                vars(self.model).pop(name, None)
            elif state[name] is not known.get(name, _ABSENT):
                vars(self.model)[name] = state[name]
        self._known = dict(state)

    def share_hooks(self) -> None:
        """Those that a call of the copy has installed are in the original's modules too."""
        if vars(self.model).get(CAPTURE_FLAG):
            vars(self.original)[CAPTURE_FLAG] = True

    def train(self, mode: bool = True) -> Any:
        self.model.training = self.original.train(mode).training
        return self.model
