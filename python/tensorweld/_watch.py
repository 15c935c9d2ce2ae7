"""What code can read of Python's objects: as text for a key, and as a watch for any change."""

import enum
import functools
import itertools
import logging
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from . import _native

SCALARS = (
    type(None), int, float, complex, str, bytes, enum.Enum, range, slice, torch.dtype, torch.device,
)  # fmt: skip
_OPAQUE = (type, types.ModuleType, torch.Tensor, logging.Logger)
_MUTABLE = (dict, list, set, deque)
_MOST_ITEMS = 4096  # a longer container is data, such as a vocabulary, and no setting


def _contents(container: Any) -> tuple[Any, ...]:
    is_dict = isinstance(container, dict)
    return tuple(itertools.chain.from_iterable(dict.items(container)) if is_dict else container)


class Watch:
    """Knows whether containers and variables still hold the very objects that they held."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._contents: list[tuple[Any, ...]] = []
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []

    def add(self, container: Iterable[Any]) -> None:
        self._containers.append(container)
        self._contents.append(_contents(container))

    def read(self, reader: Callable[[], object]) -> object:
        """The value of a variable, which is watched from now on."""
        self._readers.append(reader)
        self._values.append(reader())
        return self._values[-1]

    def holds(self) -> bool:
        values = [reader() for reader in self._readers]
        return _native.still_hold(self._containers, self._contents) and _native.still_hold(
            [values], [tuple(self._values)]
        )

    def renew(self) -> None:
        self._contents = list(map(_contents, self._containers))
        self._values = [reader() for reader in self._readers]

    def restore(self) -> None:
        """Gives the containers their contents back."""
        for container, held in zip(self._containers, self._contents, strict=True):
            if isinstance(container, _MUTABLE) and not _native.still_hold([container], [held]):
                container.clear()
                if isinstance(container, dict):
                    container.update(zip(held[::2], held[1::2], strict=True))
                else:
                    (container.update if isinstance(container, set) else container.extend)(held)


def _cell_value(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # its variable is not assigned yet
        return None


def qualified_name(named: Any) -> str:
    return f"{getattr(named, '__module__', '')}.{getattr(named, '__qualname__', '')}"


class Description:
    """Of some objects, and of all that they lead to within `depth` steps."""

    def __init__(self, depth: int) -> None:
        self.watch = Watch()
        self.lines: list[tuple[str, str]] = []  # each after the name that code reads it by, or ""
        self.pinned: list[object] = []  # those that no text tells apart, such as functions
        self._depth = depth
        self._paths: dict[int, tuple[str, object]] = {}

    def name(self, value: object, path: str) -> None:
        """The value goes by this path, and is not looked into."""
        self._paths.setdefault(id(value), (path, value))

    def add(self, name: str, path: str, value: object, depth: int = 0) -> None:
        self.lines.append((name, f"{path}={self._text(value, path, depth)}"))

    def add_attributes(
        self, owner: object, path: str, skipped: Collection[str] = (), depth: int = 0
    ) -> None:
        self.watch.add(vars(owner))
        for name, value in list(vars(owner).items()):
            if name not in skipped:
                self.add(name, f"{path}.{name}", value, depth)

    def _text(self, value: Any, path: str, depth: int) -> str:
        if isinstance(value, SCALARS):
            return repr(value)
        if id(value) in self._paths:
            return self._paths[id(value)][0]
        if depth >= self._depth or isinstance(value, _OPAQUE):
            return self._pin(value)
        if isinstance(value, types.MethodType):
            return self._text((value.__func__, value.__self__), path, depth)
        if isinstance(value, (*_MUTABLE, tuple, frozenset)):
            return self._items(value, path, depth) if len(value) < _MOST_ITEMS else self._pin(value)
        self.name(value, path)
        if isinstance(value, types.FunctionType):
            readers = [functools.partial(_cell_value, cell) for cell in value.__closure__ or ()]
            parts = (value.__defaults__, value.__kwdefaults__, *map(self.watch.read, readers))
            return self._pin(value) + self._text(parts, path, depth)
        if isinstance(value, functools.partial):
            return self._text((value.func, value.args, value.keywords), path, depth)
        if isinstance(getattr(value, "__dict__", None), dict) and vars(value):
            self.add_attributes(value, path, depth=depth + 1)
            return self._pin(type(value))
        return self._pin(value)

    def _items(self, container: Any, path: str, depth: int) -> str:
        if isinstance(container, _MUTABLE):
            self.name(container, path)
            self.watch.add(container)
        items = enumerate(_contents(container))
        texts = [self._text(item, f"{path}[{index}]", depth + 1) for index, item in items]
        is_set = isinstance(container, set | frozenset)
        return f"{type(container).__name__}({', '.join(sorted(texts) if is_set else texts)})"

    def _pin(self, value: object) -> str:
        self.pinned.append(value)
        is_named = isinstance(value, type | types.FunctionType | types.BuiltinFunctionType)
        return qualified_name(value if is_named else type(value))
