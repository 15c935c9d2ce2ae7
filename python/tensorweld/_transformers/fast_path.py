"""What the fast path needs of a decoder, and why a call does not run as its one traced graph."""

import inspect
import warnings
from typing import Any

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")  # the newest first, and then Mamba's


def cache_keyword(model: Any) -> str | None:
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)


class Untraceable(RuntimeError):
    """The step cannot be one graph."""


class LeavesFastPath(Exception):
    """The call is for `torch.compile`. The message says why."""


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
            warnings.warn(f"tensorweld {consequence}: {reason}", stacklevel=4)
