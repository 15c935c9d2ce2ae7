"""The hooks that Transformers leaves in a model once a call asks for hidden states or attentions.

A model may ask so itself, as LLaVA does of its tower.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch.nn import Module

# On the model that has installed them. Without it, a second set would record each output twice.
CAPTURE_FLAG = "_output_capturing_hooks_installed"


def captures_outputs(hook: object) -> bool:
    """Such a hook does nothing unless a call asks for hidden states or attentions."""
    return getattr(hook, "__module__", "") == "transformers.utils.output_capturing"


def _hook_from(install: Callable[..., None], settings: dict[str, Any]) -> Any:
    holder = Module()
    install(holder, **settings)
    return next(iter(holder._forward_hooks.values()))


class _PicklableHook:
    """The hook is a closure, and so it is stored as the call that installed it."""

    def __init__(self, hook: Any) -> None:
        self._hook = hook
        functools.update_wrapper(self, hook, updated=())

    def __call__(self, *args: Any) -> Any:
        return self._hook(*args)

    def __reduce__(self) -> tuple[Any, ...]:
        install = self._hook.__globals__[self._hook.__qualname__.partition(".")[0]]
        return _hook_from, (install, dict(inspect.getclosurevars(self._hook).nonlocals))


def make_hooks_picklable(model: Module) -> None:
    """They are wrapped and not removed, since another thread's call may be recording."""
    for module in model.modules():
        for key, hook in list(module._forward_hooks.items()):
            if inspect.isfunction(hook) and captures_outputs(hook):
                module._forward_hooks[key] = _PicklableHook(hook)
