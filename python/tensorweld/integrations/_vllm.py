"""vLLM's interface for passes, which has moved between its releases."""

import importlib
from types import ModuleType
from typing import Any


def inductor_pass() -> ModuleType:
    try:
        return importlib.import_module("vllm.compilation.passes.inductor_pass")
    except ModuleNotFoundError:
        return importlib.import_module("vllm.compilation.inductor_pass")


def compile_range() -> Any:
    """The token counts that vLLM is compiling for. None outside its compilation."""
    try:
        return inductor_pass().get_pass_context().compile_range
    except AssertionError:
        return None
