"""What the fast path needs of a decoder, and why a call does not run as its one traced graph."""

import dataclasses
import functools
import inspect
import typing
import warnings
from collections.abc import Mapping
from typing import Any

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the newest first, and then Mamba's


@functools.lru_cache(maxsize=256)
def _parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def parameters_of(model: Any) -> Mapping[str, inspect.Parameter]:
    return _parameters(type(model).forward)


def positional_names(model: Any) -> list[str]:
    return [p.name for p in parameters_of(model).values() if p.kind is p.POSITIONAL_OR_KEYWORD][1:]


@functools.lru_cache(maxsize=256)
def _drops_its_cache(function: Any) -> bool:
    """Whether it cannot be asked for one, and is declared to return none."""
    declared = inspect.signature(function).return_annotation
    outputs = list(filter(dataclasses.is_dataclass, typing.get_args(declared)))
    fields = {field.name for each in outputs for field in dataclasses.fields(each)}
    is_asked = "use_cache" in _parameters(function)
    return bool(outputs) and not is_asked and fields.isdisjoint(CACHE_KEYWORDS)


def cache_keyword(model: Any) -> str | None:
    """None for a model that keeps no cache from one call to the next."""
    if _drops_its_cache(type(model).forward):
        return None
    return next((name for name in CACHE_KEYWORDS if name in parameters_of(model)), None)


def has_own_cache_class(model: Any) -> bool:
    """Whether its cache is declared as one that is none of Transformers' usual caches."""
    parameter = parameters_of(model).get(str(cache_keyword(model)))
    kinds = set(typing.get_args(parameter.annotation)) - {type(None)} if parameter else set()
    return bool(kinds) and all(
        each.__module__.startswith("transformers.models.") and not hasattr(each, "update")
        for each in kinds
    )


class Untraceable(RuntimeError):
    """The step cannot be one graph."""


class LeavesFastPath(Exception):
    """The call is for `torch.compile`. The message says why."""


class CannotBeTraced(LeavesFastPath):
    """The cause is in the model, and not in the call."""


class HasManySizes(LeavesFastPath):
    """Each size of an image or a spectrogram takes a trace, and only the first few get one."""


class NeedsEagerMode(LeavesFastPath):
    """Transformers would fail at the call under any compiler, where it builds its masks in full."""


class PoolsLongPrompt(LeavesFastPath):
    """The model inside can read the prompt in chunks, though this one cannot."""


class Departures:
    """The reasons for which one compiled model's calls have left the fast path."""

    def __init__(self) -> None:
        self.reasons: list[str] = []

    def note(self, reason: str, consequence: str) -> None:
        if reason not in self.reasons:
            self.reasons.append(reason)
            warnings.warn(f"tensorweld {consequence}: {reason}", stacklevel=5)
