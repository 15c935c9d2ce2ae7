"""Fake tensors that work out each symbolic layout only once.

Most of a trace's time goes into sympy, for layouts that every layer has alike. PyTorch's own cache
builds a result anew from its sizes, which costs nearly as much; this copies a finished one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._torch import FakeTensor, FakeTensorMode, fast_detach, schema, size_expression

_PLAIN = (
    bool,
    int,
    float,
    str,
    type(None),
    torch.dtype,
    torch.device,
    torch.layout,
    torch.memory_format,
)
_UNREPEATABLE = {
    torch.Tag.dynamic_output_shape,
    torch.Tag.data_dependent_output,
    torch.Tag.inplace_view,
}


class _Unknown(Exception):
    """More than its layout may matter of a value."""


def _is_only_layout(value: object) -> bool:
    return (
        isinstance(value, FakeTensor)
        and value.constant is None
        and value.layout is torch.strided
        and not (value.requires_grad or value.is_conj() or value.is_neg())
    )


def _key(value: Any) -> object:
    if isinstance(value, _PLAIN):
        return type(value), value
    if isinstance(value, torch.SymInt):
        return size_expression(value, raw=True)
    if isinstance(value, (list, tuple)):
        return tuple(map(_key, value))
    if not _is_only_layout(value):
        raise _Unknown
    return (
        value.dtype,
        value.fake_device,
        _key((value.shape, value.stride(), value.storage_offset())),
    )


class LayoutCachingMode(FakeTensorMode):
    """Results do not share storage as views would, so only schemas tell what aliases what."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.cache_enabled = False
        self._results: dict[object, FakeTensor] = {}

    def dispatch(
        self,
        func: Any,
        types: Any,
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        key = self._key_of(func, args, kwargs)
        if key in self._results:
            return fast_detach(self, self._results[key])
        result: Any = super().dispatch(func, types, args, kwargs)
        if key and _is_only_layout(result) and not any(result is each for each in args):
            self._results[key] = fast_detach(self, result)
        return result

    def _key_of(self, func: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """None if the call is not to be cached."""
        if func.namespace != "aten" or schema(func).is_mutable:
            return None
        if _UNREPEATABLE.intersection(func.tags):
            return None
        try:
            return func, torch.get_default_dtype(), _key((args, list(kwargs.items())))
        except _Unknown:
            return None
