"""What a model calls its KV cache, which depends on the release of Transformers."""

import inspect
from typing import Any

CACHE_KEYWORDS = ("cache", "past_key_values")  # the newest first


def cache_keyword(model: Any) -> str | None:
    parameters = inspect.signature(type(model).forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), None)
