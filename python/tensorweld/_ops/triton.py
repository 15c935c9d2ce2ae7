"""The row-wise operators on a GPU, as kernels that C writes from their definitions.

They are opt-in, by TENSORWELD_TRITON=1.
"""

import functools
import hashlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from .. import _native
from .._fx.operators import OPERATORS, Operator
from .._fx.text import constant_text
from .._storage import cache_folder, replacing

_REAL = (Tensor, Parameter)
WITHOUT_TRITON = ("cpu", "meta")


def is_chosen() -> bool:
    value = os.environ.get("TENSORWELD_TRITON", "0")
    if value not in ("", "0", "1"):
        raise _native.OptionError(f"TENSORWELD_TRITON takes 0 or 1, not {value!r}")
    return value == "1"


def import_source(source: str) -> Any:
    """Triton reads a kernel's source from its file."""
    name = f"tensorweld_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    if name not in sys.modules:
        path = cache_folder("triton") / f"{name}.py"
        with replacing(path) as partial:
            partial.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        sys.modules[name] = module
    return sys.modules[name]


@functools.cache
def _kernel(name: str, wanted: int, settings: tuple[tuple[str, Any], ...]) -> Callable[..., Any]:
    """A setting that is `...` is one of the kernel's own parameters."""
    given = (f"{key}={key if value is ... else constant_text(value)}" for key, value in settings)
    results = (
        f"result.{each}" if i < wanted else "_" for i, each in enumerate(OPERATORS[name].results)
    )
    source = _native.emit(f"{', '.join(results)} = {name}({', '.join(given)})", "")
    kernel: Callable[..., Any] = getattr(import_source(source), name)
    return kernel


def run_in_triton(operator: Operator, arguments: Mapping[str, Any], wanted: int) -> Any:
    """Gives the first `wanted` of its results. The error says why no kernel takes the call."""
    settings, operands = [], {}
    for key, value in arguments.items():
        parameter = operator.parameters[key]
        if isinstance(value, Tensor) or (parameter.type == "float" and not parameter.fallback):
            operands[key], value = value, ...
        elif key == "dims":
            rank = next(iter(operands.values())).dim()
            value = tuple(axis - rank if axis >= 0 else axis for axis in value)
        settings.append((key, value))
    return _kernel(operator.name, wanted, tuple(settings))(**operands)


def try_triton(operator: Operator, arguments: Mapping[str, Any], wanted: int) -> Any:
    """None for a call that is left to the definition."""
    first = next(iter(arguments.values()))
    is_rowwise = not (operator.weight or operator.is_collective or operator.name == "attention")
    if (
        is_rowwise
        and type(first) in _REAL
        and first.device.type not in WITHOUT_TRITON
        and is_chosen()
    ):
        try:
            return run_in_triton(operator, arguments, wanted)
        except (ValueError, NotImplementedError) as error:
            warnings.warn(f"{operator.name} runs as plain PyTorch: {error}", stacklevel=1)
    return None
