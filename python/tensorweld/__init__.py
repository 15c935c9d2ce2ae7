"""tensorweld: a graph fusion compiler for LLM inference.

Importing the package does not import PyTorch, which takes seconds that the command line should not
pay. `torch.ops.tensorweld` is registered as soon as both have been imported, in either order.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _native
from ._after_import import after_import
from ._files.encoder import ExportedEncoder
from ._files.exported import ExportedModel
from ._files.generator import GeneratorStats
from ._files.loading import load
from ._files.request import Request
from ._native import OptionError
from ._report import Miss, Report

if TYPE_CHECKING:
    from ._compile.api import (
        Stats,
        compile,
        explain,
        from_pretrained,
        load_tokenizer,
        refresh,
        release_weights,
        stats,
    )
    from ._estimate.deployment import Serving
    from ._estimate.estimator import Estimate, Estimator, estimate
    from ._estimate.suggestions import Suggestion, suggest
    from ._rewrite.check import Check, Finding, check
    from ._rewrite.definitions import definition, emit
    from ._rewrite.manager import PassManager
    from ._rewrite.replacement import Match

__all__ = [
    "Check",
    "Estimate",
    "Estimator",
    "ExportedEncoder",
    "ExportedModel",
    "Finding",
    "GeneratorStats",
    "Match",
    "Miss",
    "OptionError",
    "PassManager",
    "Report",
    "Request",
    "Serving",
    "Stats",
    "Suggestion",
    "check",
    "compile",
    "definition",
    "emit",
    "estimate",
    "explain",
    "from_pretrained",
    "kernel_sets",
    "load",
    "load_tokenizer",
    "refresh",
    "release_weights",
    "stats",
    "suggest",
]
_HOMES = dict(
    Check="._rewrite.check",
    Finding="._rewrite.check",
    check="._rewrite.check",
    Estimate="._estimate.estimator",
    Estimator="._estimate.estimator",
    estimate="._estimate.estimator",
    Serving="._estimate.deployment",
    Suggestion="._estimate.suggestions",
    suggest="._estimate.suggestions",
    definition="._rewrite.definitions",
    emit="._rewrite.definitions",
    Match="._rewrite.replacement",
    PassManager="._rewrite.manager",
)
__version__ = _native.build_facts()[0]


def kernel_sets() -> list[str]:
    """The values that `TENSORWELD_ISA` may have on this processor, from the fastest down."""
    return _native.build_facts()[1]


def __getattr__(name: str) -> Any:
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "._compile.api"), __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


# That module imports the operators, and adds their lowerings.
after_import("torch", lambda: importlib.import_module("._ops.inductor", __name__))
