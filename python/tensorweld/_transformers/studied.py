"""A model on a fast path: its state as it was last seen, and the traces of its forms of call."""

import itertools
import threading
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._runtime.backend import NEEDS_GRADIENTS
from .._runtime.engine import Engine
from .fast_path import CannotBeTraced, LeavesFastPath, Untraceable
from .model_state import ModelState
from .traces import FormTraces, Tracer
from .tracing import Form

_MOST_KEPT = 32  # pairs of a model's state and a form of call
_MOST_REFUSALS = 3  # a model that changes its own state would else be tried at every call


class Studied:
    def __init__(self, model: Any, engine: Engine, with_sources: bool) -> None:
        self._model = model
        self._tracer = Tracer(model, engine, with_sources)
        self._engine = engine
        self._lock = threading.RLock()
        self._state = ModelState(model)
        self._traces: OrderedDict[tuple[str, Form], FormTraces] = OrderedDict()
        # By the model's structure and the form, the reason for each state that was refused.
        self._refusals: defaultdict[tuple[str, Form], dict[str, str]] = defaultdict(dict)

    def _current_state(self, thorough: bool) -> ModelState:
        if not self._state.holds(thorough):
            self._state = ModelState(self._model)
        if self._state.obstacle:
            raise LeavesFastPath(self._state.obstacle)
        return self._state

    def _traces_for(self, state: ModelState, form: Form, thorough: bool) -> FormTraces:
        key = state.key, form
        old = self._traces.get(key)
        if old is None or not old.holds(thorough):
            self._traces[key] = FormTraces(self._tracer, state, form)
        self._traces.move_to_end(key)
        if len(self._traces) > _MOST_KEPT:
            self._traces.popitem(last=False)
            warnings.warn(
                f"the attributes of {type(self._model).__name__} keep changing, and tensorweld "
                "studies it again at each change: keep such a value in a buffer",
                stacklevel=1,
            )
        return self._traces[key]

    @contextmanager
    def _attempt(self, state: ModelState, form: Form, inputs: Iterable[Any]) -> Iterator[None]:
        """What could not be traced is not tried again."""
        refused = self._refusals[state.structure, form]
        if state.key in refused or len(refused) == _MOST_REFUSALS:
            raise CannotBeTraced(refused.get(state.key) or [*refused.values()][-1])
        tensors = itertools.chain(inputs, state.tensors)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            raise RuntimeError(NEEDS_GRADIENTS)
        try:
            yield
        except Untraceable as error:
            refused[state.key] = f"it cannot be traced as one graph: {error}"
            raise CannotBeTraced(refused[state.key]) from None
