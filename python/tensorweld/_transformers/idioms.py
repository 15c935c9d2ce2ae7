"""Tracing the idioms in which a model reads its data, and which a graph can still hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.overrides import TorchFunctionMode

from .expert_loops import ExpertLoops
from .expert_rows import apply, rows_in
from .known_values import read_known
from .origins import Call, Origins


class _Idioms(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.origins = Origins()
        self.loops = ExpertLoops(self.origins)

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        call = Call(getattr(func, "__name__", ""), args, kwargs)
        if (result := self.loops.run(call)) is not NotImplemented:
            return result
        if rows_in([args, list(kwargs.values())]):
            return apply(func, args, kwargs)
        if (result := read_known(self.origins, call)) is NotImplemented:
            result = func(*args, **kwargs)
        self.loops.check(call, result)
        self.origins.remember(call, result)
        return result


@contextmanager
def following_idioms() -> Iterator[Origins]:
    with _Idioms() as mode:
        yield mode.origins
    mode.loops.finish()
