"""What code can read of Python's objects: as text for a key, and as a watch for any change."""

import dataclasses
import enum
import functools
import hashlib
import itertools
import logging
import numbers
import operator
import sys
import types
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from .. import _native

SCALARS = (
    type(None), numbers.Number, np.generic, str, bytes, enum.Enum, range, slice, torch.dtype,
    torch.device,
)  # fmt: skip
_OPAQUE = (types.ModuleType, torch.Tensor, logging.Logger)
_MUTABLE = (dict, list, set, deque)
_MOST_ITEMS = 4096  # a longer container is data, such as a vocabulary, and no setting


def _contents(container: Any) -> tuple[Any, ...]:
    is_dict = isinstance(container, dict)
    return tuple(itertools.chain.from_iterable(dict.items(container)) if is_dict else container)


def _addresses(contents: Iterable[object]) -> bytes:
    return array("L", [*map(id, contents), 0]).tobytes()


class Watch:
    """Knows whether containers and variables still hold the very objects that they held."""

    def __init__(self) -> None:
        self._containers: list[Any] = []
        self._contents: list[tuple[Any, ...]] = []  # so that no other object takes their addresses
        self._addresses: bytes | None = None
        self._readers: list[Callable[[], object]] = []
        self._values: list[object] = []
        self._arrays: list[tuple[Any, bytes]] = []

    def add(self, container: Iterable[Any]) -> None:
        self._containers.append(container)
        self._contents.append(_contents(container))
        self._addresses = None

    def read(self, reader: Callable[[], object]) -> object:
        """The value of a variable, which is watched from now on."""
        self._readers.append(reader)
        self._values.append(reader())
        return self._values[-1]

    def add_array(self, values: Any) -> None:
        self._arrays.append((values, values.tobytes()))

    def holds(self) -> bool:
        if self._addresses is None:
            self._addresses = b"".join(map(_addresses, self._contents))
        return (
            _native.still_hold(self._containers, self._addresses)
            and all(map(operator.is_, [reader() for reader in self._readers], self._values))
            and all(values.tobytes() == held for values, held in self._arrays)
        )

    def renew(self) -> None:
        self._contents, self._addresses = list(map(_contents, self._containers)), None
        self._values = [reader() for reader in self._readers]

    def restore(self) -> None:
        """Gives the containers their contents back."""
        for container, held in zip(self._containers, self._contents, strict=True):
            is_changed = not _native.still_hold([container], _addresses(held))
            if is_changed and isinstance(container, _MUTABLE):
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


def array_text(values: Any) -> str:
    return f"{values.dtype}{values.shape}{hashlib.sha256(values.tobytes()).hexdigest()}"


def _package_of(cls: type) -> str:
    return str(cls.__module__).partition(".")[0]


class Description:
    """Of some objects, and of all that they lead to within `depth` steps. A library's context
    variables and classes are left out: they hold its bookkeeping, and no settings."""

    def __init__(self, depth: int, *, is_library: bool = False) -> None:
        self._is_library = is_library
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
        if _package_of(type(value)) == "tensorweld" and not dataclasses.is_dataclass(value):
            return "tensorweld"  # such as a compiled forward, whose counters are no settings
        if depth >= self._depth or isinstance(value, _OPAQUE):
            return self._pin(value)
        if isinstance(value, types.MethodType):
            return self._text((value.__func__, value.__self__), path, depth)
        if isinstance(value, (*_MUTABLE, tuple, frozenset)):
            return self._items(value, path, depth) if len(value) < _MOST_ITEMS else self._pin(value)
        self.name(value, path)
        return self._object(value, path, depth)

    def _object(self, value: Any, path: str, depth: int) -> str:
        read = self.watch.read
        if isinstance(value, np.ndarray):
            if value.size < _MOST_ITEMS:
                self.watch.add_array(value)
            return array_text(value)
        if isinstance(value, types.FunctionType):
            self.pinned.append(read(functools.partial(getattr, value, "__code__")))
            cells = [read(functools.partial(_cell_value, c)) for c in value.__closure__ or ()]
            parts = (value.__defaults__, value.__kwdefaults__, *cells)
            return self._pin(value) + self._text(parts, path, depth)
        if isinstance(value, functools.partial):
            return self._text((value.func, value.args, value.keywords), path, depth)
        if isinstance(value, ContextVar) and not self._is_library:
            return self._text(read(functools.partial(value.get, None)), path, depth)
        if isinstance(value, type):
            if not self._is_library:
                self._add_class_attributes(value, value, path, depth + 1)
            return self._pin(value)
        self._add_class_attributes(value, type(value), path, depth + 1)
        if isinstance(getattr(value, "__dict__", None), dict):
            self.add_attributes(value, path, depth=depth + 1)
            return self._pin(type(value))
        return self._pin(value)

    def _add_class_attributes(self, owner: object, cls: type, path: str, depth: int) -> None:
        """The defaults that a class holds, and an instance's slots."""
        for base in cls.__mro__:
            if _package_of(base) == "torch" or _package_of(base) in sys.stdlib_module_names:
                continue
            for name, held in list(vars(base).items()):
                if isinstance(held, types.MemberDescriptorType) and owner is not cls:
                    reader = functools.partial(getattr, owner, name, None)
                elif isinstance(held, (*SCALARS, *_MUTABLE, tuple)) and not name.startswith("__"):
                    reader = functools.partial(vars(base).get, name)
                else:
                    continue
                self.add(name, f"{path}:{name}", self.watch.read(reader), depth)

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
