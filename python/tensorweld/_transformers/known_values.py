"""Reads of data whose outcome follows from how the data was made, and so is the same for all."""

from typing import Any

import torch
from torch import Tensor

from .._torch import assume
from .origins import Call, Origins

_WHOLE = (torch.int32, torch.int64)
_EXACT = 2**24  # the integers up to here are the same in each dtype of `_WHOLE`, and in fp32


def _uniform(origins: Origins, value: Any) -> int | None:
    """The small integer that each element is."""
    if not isinstance(value, Tensor):
        return int(value) if isinstance(value, int) and abs(value) < _EXACT else None
    call, number = origins.of(value), None
    if value.dtype not in (*_WHOLE, torch.float32, torch.bool):
        return None
    if call.name in ("zeros", "ones"):
        number = int(call.name == "ones")
    elif call.name in ("full", "to"):
        given = call.args[0] if call.name == "to" else call.argument(1, "fill_value")
        number = _uniform(origins, given)
    elif call.name in ("mul", "eq") and len(call.args) == 2:
        a, b = (_uniform(origins, each) for each in call.args)
        if a is not None and b is not None:
            number = _uniform(origins, a * b if call.name == "mul" else a == b)
    return int(bool(number)) if number is not None and value.dtype == torch.bool else number


def _greatest(origins: Origins, value: Tensor) -> Any:
    """A size that no element exceeds, or None."""
    call = origins.of(value)
    if value.dtype not in _WHOLE:
        return None
    if call.name == "to" or (call.name == "max" and len(call.args) == 1 and not call.kwargs):
        return _greatest(origins, call.args[0])
    if call.name == "sum" and call.args[0].dtype == torch.bool:
        axis = call.argument(1, "dim")
        return call.args[0].shape[axis] if isinstance(axis, int) else None
    return None


def _one_hot(indices: Tensor, classes: int) -> Tensor:
    """PyTorch's own asserts on the indices' range, which a lookup checks just as well."""
    numbers = torch.arange(classes, device=indices.device)
    checked = numbers.index_select(0, indices.reshape(-1)).view(*indices.shape, 1)
    return (checked == numbers).long()


def read_known(origins: Origins, call: Call) -> Any:
    """The call's result, or NotImplemented. A mask that is true for all rows or for none selects
    without a look at it, and a count of flags is at most their number."""
    if call.name == "item" and (bound := _greatest(origins, call.args[0])) is not None:
        count = call.args[0].item()
        assume(count <= bound)
        return count
    if call.name == "one_hot" and (classes := call.argument(1, "num_classes", -1)) > 0:
        return _one_hot(call.args[0], classes)
    if call.name not in ("__getitem__", "__setitem__"):
        return NotImplemented
    rows, mask, *written = call.args
    is_mask = isinstance(mask, Tensor) and (mask.dtype, mask.dim()) == (torch.bool, 1)
    selects = _uniform(origins, mask) if is_mask else None
    if selects is None or mask.shape != rows.shape[:1]:
        return NotImplemented
    if not written:
        return rows.clone() if selects else rows[:0].clone()
    if selects:
        rows[:] = written[0]
    return None
