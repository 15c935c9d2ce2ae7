"""Spelling PyTorch's dtypes, sizes and constants as IR text."""

import json
from collections.abc import Iterable, Sequence
from functools import reduce
from typing import Any

import torch

from .. import _native
from .._torch import size_expression

_TORCH_NAMES = {
    "bool": "bool", "u8": "uint8", "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64",
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
    "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2", "c64": "complex64", "c128": "complex128",
}  # fmt: skip
_NAMES = _native.build_facts()[2]

# By the numbers that the C API gives them, and back.
DTYPES: list[torch.dtype] = [getattr(torch, _TORCH_NAMES[name]) for name in _NAMES]
DTYPES_BY_NAME = dict(zip(_NAMES, DTYPES, strict=True))
DTYPE_CODES = {dtype: code for code, dtype in enumerate(DTYPES)}

MAX_RANK = 8
HEADER = "tensorweld ir 1"

_SIZE_FORMS = {
    "Add": "({} + {})", "Mul": "({} * {})", "Min": "min({}, {})", "Max": "max({}, {})",
    "FloorDiv": "({} // {})", "CleanDiv": "({} // {})", "Mod": "({} % {})",
    "PythonMod": "({} % {})",
}  # fmt: skip


class Inexpressible(Exception):
    """The IR has no way to say this."""


def expression(size: int | torch.SymInt) -> Any:
    """A size as an int, or as a SymPy expression."""
    return size_expression(size) if isinstance(size, torch.SymInt) else size


def size_text(size: Any, symbols: dict[Any, str]) -> str:
    """`size` is from `expression`, and may mention only the SymPy symbols that `symbols` names."""
    if isinstance(size, int) or size.is_Integer:
        if not -(2**63) <= size < 2**63:
            raise Inexpressible(size)
        return str(size)
    if size in symbols:
        return symbols[size]
    form = _SIZE_FORMS.get(type(size).__name__)
    if form is not None:
        return reduce(form.format, [size_text(part, symbols) for part in size.args])
    if size.is_Pow and size.exp.is_Integer and size.exp > 0:
        return "(" + " * ".join([size_text(size.base, symbols)] * int(size.exp)) + ")"
    raise Inexpressible(size)


def type_text(dtype: torch.dtype, sizes: Sequence[str]) -> str:
    return f"{constant_text(dtype)}[{', '.join(sizes)}]"


def fixed_type_text(dtype: torch.dtype, shape: Sequence[int]) -> str:
    return type_text(dtype, list(map(str, shape)))


def graph_text(lines: Iterable[str]) -> str:
    return "\n  ".join([f"{HEADER}\ngraph {{", *lines]) + "\n}\n"


def constant_text(value: object) -> str:
    """What the IR cannot compute with, such as a device, is named in a string."""
    if value is None or isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int):
        return size_text(value, {})
    if isinstance(value, float):
        return repr(float(value))
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(constant_text, value))}]"
    if isinstance(value, torch.dtype) and value in DTYPE_CODES:
        return _NAMES[DTYPE_CODES[value]]
    text = type(value).__name__ if isinstance(value, torch.nn.Module) else str(value)
    return json.dumps(text.encode(errors="replace").decode().replace("\0", ""), ensure_ascii=False)
