"""Whether two dry runs compute the same, though they spell their zeros differently."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._torch import owner_of
from .origins import Call

_MAKING_ZEROS = ("zeros", "new_zeros", "zeros_like")
_KEEPING_ZEROS = ("unsqueeze", "view", "reshape", "transpose", "contiguous", "to", "__getitem__")


class ValueNumbers(TorchFunctionMode):
    """Two tensors get one number if the same calls made them of the same inputs, after the same
    writes. The runs to be compared are observed one after the other."""

    def __init__(self) -> None:
        super().__init__()
        self._numbers: dict[object, int] = {}
        self._tensors: dict[int, tuple[int, Tensor]] = {}
        self._zeros: set[int] = set()  # of numbers
        self._writes = 0  # the number of their history

    def _number(self, key: object) -> int:
        return self._numbers.setdefault(key, len(self._numbers) + 1)

    def _of_zeros(self, shape: Sequence[int], dtype: object) -> int:
        number = self._number(("zeros", tuple(shape), dtype))
        self._zeros.add(number)
        return number

    def _take_as_zeros(self, tensor: Tensor) -> None:
        self._tensors[id(tensor)] = self._of_zeros(tensor.shape, tensor.dtype), tensor

    def of(self, value: Any) -> object:
        if isinstance(value, tuple | list):
            return tuple(map(self.of, value))
        if not isinstance(value, Tensor):
            return repr(value)
        unknown = self._number(("tensor", id(value))), value
        return self._tensors.setdefault(id(value), unknown)[0]

    def results(self, tensors: Sequence[Tensor]) -> object:
        return self.of(tensors), self._writes

    @contextmanager
    def observing(self, inputs: Sequence[Tensor]) -> Iterator[None]:
        self._writes = 0
        for place, tensor in enumerate(inputs):
            self._tensors[id(tensor)] = self._number(("input", place)), tensor
        with self:
            yield

    def _forget_zeros(self, owner: Tensor) -> None:
        for number, tensor in self._tensors.values():
            if number in self._zeros and owner_of(tensor) is owner:
                self._tensors[id(tensor)] = self._number((number, self._writes)), tensor

    def _gives_zeros(self, call: Call) -> bool:
        if call.name == "tensor":
            return isinstance(call.args[0], list) and all(each == 0 for each in call.args[0])
        has_no_bias = call.name == "linear" and call.argument(2, "bias") is None
        keeps = has_no_bias or call.name in _KEEPING_ZEROS
        return call.name in _MAKING_ZEROS or (keeps and self.of(call.args[0]) in self._zeros)

    def _key(self, call: Call, result: Tensor) -> object:
        if call.name == "cat":
            return "cat", self.of(call.args[0]), call.argument(1, "dim", 0) % result.dim()
        if call.name == "pad" and call.argument(2, "mode", "constant") == "constant":
            x, (front, *others) = call.args[0], call.argument(1, "pad")
            if front > 0 and not any(others) and not call.argument(3, "value"):
                zeros = self._of_zeros((*x.shape[:-1], front), x.dtype)
                return "cat", (zeros, self.of(x)), result.dim() - 1
        return call.name, self.of(call.args), self.of(list(call.kwargs.items()))

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # A property goes by its own name.
        name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
        call = Call(name, args, kwargs or {})
        if call.writes:
            self._writes = self._number((self._writes, name, self.of(args)))
            if self.of(args[0]) in self._zeros:
                self._forget_zeros(owner_of(args[0]))
        for place, each in enumerate(result if isinstance(result, tuple | list) else [result]):
            if isinstance(each, Tensor) and self._gives_zeros(call):
                self._take_as_zeros(each)
            elif isinstance(each, Tensor):
                key = self._key(call, each), place, self._writes
                self._tensors[id(each)] = self._number(key), each
        return result
