"""Where the tensors of a trace come from, so that an idiom that reads data can be recognised."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._torch import owner_of, version_counter

# The calls that some idiom is made of. PyTorch has several names for some.
_NAMES = {
    "__getitem__": "getitem", "__eq__": "eq", "__rmul__": "mul", "greater": "gt", "long": "to",
} | {
    name: name
    for name in (
        "eq", "full", "gt", "item", "max", "mul", "one_hot", "ones", "permute", "squeeze", "stack",
        "sum", "to", "zeros",
    )
}  # fmt: skip
_WRITING = (
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__iand__",
    "__ior__",
)


class Call(NamedTuple):
    name: str
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def writes(self) -> bool:
        is_method = self.name.endswith("_") and not self.name.endswith("__")
        is_asked = self.kwargs.get("inplace") or self.kwargs.get("out") is not None
        return bool(is_method or is_asked or self.name in _WRITING)


_UNKNOWN = Call("", (), {})


def _versions(result: object, args: Sequence[Any]) -> list[int]:
    tensors = (each for each in (result, *args) if isinstance(each, Tensor))
    return [version_counter(each) for each in tensors if not each.is_inference()]


class Origins:
    def __init__(self) -> None:
        self._calls: dict[int, tuple[object, Call, list[int]]] = {}

    def remember(self, call: Call, result: object) -> None:
        is_new = not (call.args and result is call.args[0])
        if call.name in _NAMES and is_new and isinstance(result, Tensor | torch.SymInt):
            named = call._replace(name=_NAMES[call.name])
            self._calls[id(result)] = result, named, _versions(result, call.args)

    def of(self, value: object) -> Call:
        """Its name is empty if the value, or what it was made of, has been written to since."""
        _, call, versions = self._calls.get(id(value), (None, _UNKNOWN, []))
        return call if versions == _versions(value, call.args) else _UNKNOWN

    def element(self, number: object) -> tuple[Tensor, int] | None:
        """The vector of integers that a number was read from, and its index there."""
        call = self.of(number)
        scalar = call.args[0] if call.name == "item" else number
        if not isinstance(scalar, Tensor) or scalar.dim() or scalar.is_floating_point():
            return None
        vector, index = owner_of(scalar), scalar.storage_offset()
        if vector.stride() != (1,) or not isinstance(index, int):
            return None
        return vector, index - int(vector.storage_offset())
