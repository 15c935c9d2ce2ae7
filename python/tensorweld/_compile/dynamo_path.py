"""The general path: whatever is no plain step of a decoder goes through `torch.compile`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.modules import module as modules

from .._runtime.backend import compile_with
from .._runtime.engine import Engine
from .._torch import dynamo_config

# In older versions, all that compile one function share its limit of compiles.
_ISOLATED = dict.fromkeys(
    inspect.signature(torch.compile).parameters.keys() & {"isolate_recompiles"}, True
)


@contextmanager
def _without_backward_hooks(hooked: Sequence[torch.nn.Module]) -> Iterator[None]:
    """Each would break the graph, and there is no backward pass for it to see."""
    hidden = [(module, module._backward_hooks) for module in hooked if module._backward_hooks]
    for module, hooks in hidden:
        module._backward_hooks = type(hooks)()
    try:
        yield
    finally:
        for module, hooks in hidden:
            module._backward_hooks = hooks


class DynamoPath:
    def __init__(
        self,
        function: Callable[..., Any],
        target: object,
        engine: Engine,
        *,
        dynamic: bool | None,
        is_quantised: bool,
    ) -> None:
        self._function, self._engine, self._dynamic = function, engine, dynamic
        inside = target.modules() if isinstance(target, torch.nn.Module) else []
        self._hooked = [module for module in inside if module._backward_hooks]
        self._settings = {
            "specialize_float": bool(dynamic),  # a model's floats seldom change
            "skip_nnmodule_hook_guards": False,
            # Past its limits Dynamo runs a function eagerly, which would drop the quantisation.
            "recompile_limit": 64,
            "accumulated_recompile_limit": 2**30,
            "fail_on_recompile_limit_hit": is_quantised,
        }
        self._compiled: dict[object, Callable[..., Any]] = {}

    def __call__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # Dynamo does not guard against a first global hook.
        hooks = (*modules._global_forward_pre_hooks, *modules._global_forward_hooks)
        if hooks not in self._compiled:
            self._compiled[hooks] = torch.compile(  # type: ignore[call-overload]
                self._function,
                backend=functools.partial(compile_with, self._engine),
                dynamic=self._dynamic,
                **_ISOLATED,
            )
        with dynamo_config.patch(self._settings), _without_backward_hooks(self._hooked):
            return self._compiled[hooks](*args, **kwargs)
