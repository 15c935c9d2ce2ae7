"""The rows that one expert gets, in a trace that cannot know how many they are.

The rows of all experts lie sorted in one tensor, and what a loop does to one expert's is done to
them all. Each later expert that does the same then finds its result there already. Where each takes
its own matrix of one stacked weight, the product is a grouped one, which reads only those chosen.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import transformers.integrations.moe  # noqa: F401  (it registers the grouped product)
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true
from torch.overrides import handle_torch_function

from .._torch import owner_of, pytree, sizes_key, version_counter
from .fast_path import Untraceable
from .origins import Call

_PRODUCTS = ("linear", "matmul", "mm", "__matmul__")
# Each leaves the rows as they are, if it leaves their number.
_KEEPING = ("view", "reshape", "unsqueeze", "chunk", "split", "contiguous", "to", "float")


class Groups:
    """Expert e has the rows from `bounds[e]` to `bounds[e + 1]`."""

    def __init__(self, bounds: Tensor, rows: Any, *, has_all_rows: bool) -> None:
        self.bounds, self.rows, self.count = bounds, rows, len(bounds) - 1
        self.ends = bounds[1:].to(torch.int32)
        self.has_all_rows = has_all_rows
        self.results: dict[object, tuple[Any, object]] = {}  # each with what its key's ids are of

    @classmethod
    def of_counts(cls, counts: Tensor, rows: Any) -> "Groups":
        ends = counts.cumsum(0)
        return cls(torch.cat([ends.new_zeros(1), ends]), rows, has_all_rows=True)

    def select(self, experts: range, chosen: Tensor, otherwise: Any) -> Tensor:
        if self.has_all_rows and len(experts) == self.count:
            return chosen
        row = torch.arange(self.rows, device=chosen.device).view(-1, *[1] * (chosen.dim() - 1))
        is_theirs = (row >= self.bounds[experts.start]) & (row < self.bounds[experts.stop])
        return torch.where(is_theirs, chosen, otherwise)


class _SomeRows:
    """Their number, of which a loop over the experts that were chosen knows that it is not 0."""

    def __init__(self, is_positive: bool) -> None:
        self._is_positive = is_positive

    def __gt__(self, other: object) -> bool:
        if not (self._is_positive and type(other) is int and other == 0):
            raise Untraceable("it branches on how many tokens an expert gets")
        return True

    def __eq__(self, other: object) -> bool:
        return not self > other

    def __bool__(self) -> bool:
        return self > 0


class Rows:
    """To the model a tensor. Only the rows of `whole` that are the expert's mean anything."""

    def __init__(self, groups: Groups, expert: int, whole: Tensor, is_hit: bool = False) -> None:
        self.groups, self.expert, self.whole, self.is_hit = groups, expert, whole, is_hit
        self.dtype, self.device = whole.dtype, whole.device
        self.shape = (_SomeRows(is_hit), *whole.shape[1:])

    def numel(self) -> _SomeRows:
        return _SomeRows(self.is_hit and 0 not in self.shape[1:])

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """As a tensor's method does, it goes through the modes that are active."""
        method = getattr(Tensor, name)
        return lambda *args, **kwargs: handle_torch_function(method, [self], self, *args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return apply(func, args, kwargs or {})


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, *args: Rows.__getattr__(self, name)(*args)


# Python looks these up on the class. Those that no rule covers then give a clear error.
for _name in "add sub mul truediv matmul radd rmul iadd isub imul neg getitem bool eq".split():  # noqa: SIM905
    setattr(Rows, f"__{_name}__", _forwarded(f"__{_name}__"))


def rows_in(value: Any) -> list[Rows]:
    if isinstance(value, tuple | list):
        return [rows for each in value for rows in rows_in(each)]
    return [value] if isinstance(value, Rows) else []


def _place(tensor: Tensor, shift: int = 0) -> object:
    """The same for all views of the same elements, however often a loop makes them."""
    layout = sizes_key([*tensor.shape, *tensor.stride(), tensor.storage_offset() - shift])
    version = 0 if tensor.is_inference() else version_counter(tensor)
    return id(owner_of(tensor)), tensor.dtype, version, layout


def _key(value: Any) -> object:
    if isinstance(value, Rows):
        return "rows", id(value.whole)
    if isinstance(value, tuple | list):
        return tuple(map(_key, value))
    return _place(value) if isinstance(value, Tensor) else repr(value)


def _is_stacked(matrix: Tensor, rows: Rows) -> bool:
    """Whether it is the expert's own among several that lie one after another."""
    base, size = owner_of(matrix), matrix.numel()
    return (
        (matrix.dim(), rows.whole.dim(), base.storage_offset()) == (2, 2, 0)
        and base.is_contiguous()
        and matrix.stride() in ((matrix.shape[1], 1), (1, matrix.shape[0]))
        and matrix.storage_offset() == rows.expert * size
        and base.numel() in range(2 * size, rows.groups.count * size + 1, size)
    )


def _grouped(rows: Rows, matrix: Tensor, is_linear: bool) -> Tensor:
    base = owner_of(matrix)
    is_turned = matrix.stride() != (matrix.shape[1], 1)
    shape = matrix.shape[::-1] if is_turned else matrix.shape
    stack = base if base.shape[1:] == shape else base.view(-1, *shape)
    stack = stack if is_turned == is_linear else stack.transpose(1, 2)
    ends = rows.groups.ends[: len(stack)]
    product: Tensor = torch.ops.transformers.grouped_mm_fallback(rows.whole, stack, ends)
    return product


@functools.cache
def _is_pointwise(name: str) -> bool:
    plain = {"truediv": "div", "radd": "add", "rmul": "mul"}.get(name.strip("_"), name.strip("_"))
    packet = getattr(torch.ops.aten, plain, None)
    forms = [getattr(packet, form) for form in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in form.tags for form in forms)


def _works_by_row(name: str, args: Any, others: list[Any], rank: int) -> bool:
    """`rank` is the result's."""
    tensors = [each for each in others if isinstance(each, Tensor)]
    if name == "__getitem__":
        first, *rest = args[1] if isinstance(args[1], tuple) else [args[1]]
        if isinstance(args[0], Rows):
            is_whole = first is Ellipsis or (isinstance(first, slice) and first == slice(None))
            return is_whole and not tensors and not rows_in(rest)
        indices = rows_in([first, *rest])
        is_plain = all(each.whole.dim() == 1 and each.dtype != torch.bool for each in indices)
        return is_plain and all(each is None for each in [first, *rest][len(indices) :])
    if name in _PRODUCTS or name in _KEEPING:
        is_first = len(rows_in(others)) == 1 and isinstance(args[0], Rows)
        return is_first and (
            name in _KEEPING or (args[0].whole.dim() > 1 and tensors[0].dim() == 2)
        )
    is_aligned = all(each.whole.dim() == rank for each in rows_in(others))
    return _is_pointwise(name) and is_aligned and all(each.dim() < rank for each in tensors)


def _compute(func: Any, args: Any, kwargs: dict[str, Any], groups: Groups) -> Any:
    def whole(value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(whole, value))
        return value.whole if isinstance(value, Rows) else value

    result = func(*whole(args), **{name: whole(each) for name, each in kwargs.items()})
    others = pytree.tree_leaves((args, kwargs))
    for each in result if isinstance(result, tuple) else [result]:
        has_rows = isinstance(each, Tensor) and each.dim()
        if not (
            has_rows
            and statically_known_true(each.shape[0] == groups.rows)
            and _works_by_row(func.__name__, args, others, each.dim())
        ):
            raise Untraceable(f"it calls {func.__name__} on the tokens of one expert")
    return result


def apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls a function of PyTorch's that has Rows among its arguments."""
    first, *others = rows_in([args, list(kwargs.values())])
    groups, name = first.groups, func.__name__
    if any(each.groups is not groups or each.expert != first.expert for each in others):
        raise Untraceable("it mixes the tokens of different experts")
    if Call(name, args, kwargs).writes:
        raise Untraceable("it writes to the tokens of one expert in place")
    is_product = name in _PRODUCTS and args[0] is first and not others and not kwargs
    is_grouped = is_product and all(b is None for b in args[2:]) and _is_stacked(args[1], first)
    if is_grouped:
        key = name, _key(first), _place(args[1], first.expert * args[1].numel())
    else:
        key = name, _key(args), _key(list(kwargs.items()))
    if key not in groups.results:
        groups.results[key] = (
            _grouped(first, args[1], name == "linear")
            if is_grouped
            else _compute(func, args, kwargs, groups)
        ), (args, kwargs)  # fmt: skip
    result = groups.results[key][0]
    own = functools.partial(Rows, groups, first.expert, is_hit=first.is_hit)
    return tuple(map(own, result)) if isinstance(result, tuple) else own(result)
