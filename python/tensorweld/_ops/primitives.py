"""The IR's primitives and the functions of its expressions, in PyTorch.

Each takes all of its arguments by position. One that returns NotImplemented leaves the call to the
operator's definition.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .collective import all_gather, all_reduce, reduce_scatter

Function = Callable[..., Any]

_UNARY = (
    "neg abs floor round sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan tanh erf erfinv "
    "sigmoid bitwise_not"
)
_BINARY = "add sub mul div minimum maximum bitwise_and bitwise_or bitwise_xor eq ne lt le"


def _is_short(number: Any) -> bool:
    """Whether each float dtype holds it."""
    return isinstance(number, int | float) and abs(number) < 16 and number * 16 % 1 == 0


def _with_numbers(function: Function) -> Function:
    """A number is not rounded to a narrow dtype, and a division by one is no product."""

    def call(*operands: Any) -> Any:
        numbers = [each for each in operands if not isinstance(each, Tensor)]
        if not numbers or function is torch.mul:  # which keeps its number in fp32
            return function(*operands)
        model = next(each for each in operands if isinstance(each, Tensor))
        widens = model.is_floating_point() and not all(map(_is_short, numbers))
        wide = torch.promote_types(model.dtype, torch.float32) if widens else model.dtype
        result = function(*(
            each.to(wide) if isinstance(each, Tensor) else model.new_full((), each, dtype=wide)
            for each in operands
        ))  # fmt: skip
        return result.to(model.dtype) if result.dtype == wide else result

    return call


def _slice(x: Tensor, axis: int, start: int, length: int, step: int) -> Tensor:
    span = x.narrow(axis, start, length if step == 1 else torch.sym_max(0, (length - 1) * step + 1))
    return span[(slice(None),) * (axis % x.dim()) + (slice(None, None, step),)]


def _convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype.is_floating_point and dtype.itemsize == 1:
        x = x.float().clamp(torch.finfo(dtype).min, torch.finfo(dtype).max)
    return x.to(dtype)


def _gather(
    x: Tensor, axis: int, indices: Sequence[Tensor], _wrap: bool, _distinct: bool
) -> Tensor:
    return x[(slice(None),) * (axis % x.dim()) + tuple(indices)]


def _attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool, scale: float | None,
    softcap: float | None, safe: bool, coarse: bool,
) -> Any:  # fmt: skip
    if softcap is not None or not safe:
        return NotImplemented
    if causal and mask is not None:  # PyTorch takes only one of the two
        past = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool, device=q.device).tril()
        mask = torch.where(past, mask, -torch.inf if mask.is_floating_point() else False)
    return functional.scaled_dot_product_attention(
        q, k, v, mask, is_causal=causal and mask is None, scale=scale, enable_gqa=True
    )


def _along(function: Function) -> Function:
    return lambda x, axis: function(x, axis, keepdim=True)


# These make a tensor from nothing, so they are told the device first.
MAKERS: dict[str, Function] = {
    "full": lambda device, shape, value, dtype: torch.full(
        shape, value, dtype=dtype, device=device
    ),
    "arange": lambda device, start, length, step: (
        torch.arange(length, device=device) * step + start
    ),
}

PRIMITIVES: dict[str, Function] = {
    **{name: getattr(torch, name) for name in _UNARY.split()},
    **{name: _with_numbers(getattr(torch, name)) for name in _BINARY.split()},
    "pow": torch.pow,
    "fma": _with_numbers(lambda a, b, c: torch.addcmul(c.double(), a, b).to(a.dtype)),
    "reshape": torch.reshape,
    "permute": torch.permute,
    "expand": Tensor.expand,
    "slice": _slice,
    "cast": lambda x, dtype: x.to(dtype),
    "convert": _convert,
    "bitcast": lambda x, dtype: x.view(dtype),
    "cat": torch.cat,
    "where": torch.where,
    "gather": _gather,
    "sum": _along(torch.sum),
    "amax": _along(torch.amax),
    "cumsum": torch.cumsum,
    "quotient": torch.floor_divide,
    "matmul": torch.matmul,
    "all_reduce": all_reduce,
    "reduce_scatter": reduce_scatter,
    "all_gather": all_gather,
}

# These have definitions, but PyTorch has faster kernels for them.
KERNELS: dict[str, Function] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "mean": _along(torch.mean),
    "softmax": torch.softmax,
    "linear": functional.linear,
    "attention": _attention,
}


def _items(x: Any) -> list[Any]:
    return list(x.shape if isinstance(x, Tensor) else x)


def _equal(a: Any, b: Any) -> Any:
    return a is b if isinstance(a, Tensor) or isinstance(b, Tensor) else a == b


FUNCTIONS: dict[str, Function] = {
    "dtype": lambda x: x.dtype,
    "rank": Tensor.dim,
    "shape": _items,
    "leading": lambda x: _items(x)[:-1],
    "last": lambda x: [1, *_items(x)][-1],
    "dim": lambda x, axis: x.shape[axis],
    "elements": Tensor.numel,
    "same_type": lambda x, y: x.dtype == y.dtype and x.shape == y.shape,
    "is_float": lambda x: isinstance(x, Tensor) and x.is_floating_point() and x.element_size() > 1,
    "is_tensor": torch.is_tensor,
    "is_number": lambda x: isinstance(x, int | float),
    "padded_shape": lambda x, rank: [1] * (rank - x.dim()) + _items(x),
    "length": len,
    "ratio": lambda a, b: (1 if a is None else a) / (1 if b is None else b),
    "root": math.sqrt,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "not": operator.not_,
    "==": _equal,
    "!=": lambda a, b: not _equal(a, b),
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "//": operator.floordiv,
    "%": operator.mod,
}
