"""`tensorweld.definition` and `tensorweld.emit`."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from .. import _native
from .._ops.definitions import Definitions
from .._options import option_pairs

if TYPE_CHECKING:
    from .._native import EngineHandle


def _engine(rules: str | os.PathLike[str] | None) -> "EngineHandle":
    return _native.create_engine(option_pairs({"rules": rules, "threads": 1}))


def definition(operator: str, *, rules: str | os.PathLike[str] | None = None) -> Callable[..., Any]:
    """What an operator computes, as a function in plain PyTorch. It is a built-in one, or one that
    the file `rules` defines."""
    definitions = Definitions(_native.definitions(_engine(rules)))
    return definitions.function(definitions.signature(operator))


def emit(call: str, *, rules: str | os.PathLike[str] | None = None, name: str | None = None) -> str:
    """The text of a Python file with a Triton kernel, as `tensorweld emit` writes it."""
    return _native.emit(call, name, _engine(rules))
