"""FX nodes as IR text. Each becomes a foreign call, which C imports or hands back.

`Writer` spells a node. Its subclasses, in for_running.py and for_rewriting.py, say what values are
called, and what becomes of a size, a type or an argument that the IR cannot express. Writing is
much of a rewrite's time, so what repeats is cached.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Node

from .._torch import sizes_key
from . import nodes
from .calls import Arguments
from .distributed import group_arguments
from .text import DTYPE_CODES, MAX_RANK, constant_text, type_text

_INT64 = range(-(2**63), 2**63)
_word = functools.lru_cache(256)(constant_text)


class Writer(ABC):
    def __init__(self) -> None:
        self.names: dict[Node, str] = {}  # of a tensor, or the text of a size
        self.symbols: dict[Any, str] = {}  # by SymPy expression
        self._types: dict[Any, str] = {}
        self._declared: dict[str, str] = {}  # the type of each name
        self._sources: dict[str | None, str] = {None: ""}  # by stack trace

    @abstractmethod
    def _name(self, node: Node) -> str: ...

    @abstractmethod
    def _size(self, size: int | torch.SymInt) -> str: ...

    @abstractmethod
    def _odd_type(self, node: Node) -> str:
        """For a result that is no strided tensor of one of the IR's dtypes."""

    @abstractmethod
    def _odd_argument(self, argument: Any) -> str:
        """For a slice, a dictionary, a tensor that has no node, or too large an integer."""

    def _type(self, value: Any) -> str | None:
        if type(value) not in nodes.PLAIN_TYPES:
            return None
        key = value.dtype, sizes_key(value.shape), value.layout
        text = self._types.get(key)
        if text is None and value.layout == torch.strided and value.dtype in DTYPE_CODES:
            sizes = [self._size(size) for size in value.shape]
            if len(sizes) <= MAX_RANK:
                text = self._types[key] = type_text(value.dtype, sizes)
        return text

    def _declare(self, node: Node, name: str, value: Any) -> str:
        text = self._declared[name] = self._type(value) or self._odd_type(node)
        return f"{name}: {text}"

    def _results(self, node: Node, value: Any) -> list[str]:
        """Names the node, and declares its tensors."""
        name = self._name(node)
        if not isinstance(value, (tuple, list)):
            self.names[node] = name
            return [self._declare(node, name, value)]
        tensors = {
            f"{name}.{index}": each
            for index, each in enumerate(value)
            if each is not None and type(each) not in nodes.SIZE_TYPES
        }
        self.names[node] = f"[{', '.join(tensors)}]"
        return [self._declare(node, *each) for each in tensors.items()]

    def _argument(self, argument: Any) -> str:
        kind = type(argument)
        if kind is Node:
            return self.names[argument]
        if kind is float or (kind is int and argument in _INT64):
            return repr(argument)
        if argument is None or kind is bool or kind is str:
            return _word(argument)
        if isinstance(argument, (list, tuple)):
            return f"[{', '.join(map(self._argument, argument))}]"
        if kind is torch.SymInt:
            return self._size(argument)
        if kind is int or isinstance(argument, slice | dict | torch.Tensor):
            return self._odd_argument(argument)
        return constant_text(argument)

    def _statement(
        self, node: Node, head: str, args: Iterable[Any], keywords: Arguments, stream: str = ""
    ) -> str:
        """`head` is all that stands before the arguments."""
        names, trace = self.names, node.meta.get("stack_trace")
        texts = [names[each] if type(each) is Node else self._argument(each) for each in args]
        if keywords:
            texts += [f"{key}={self._argument(each)}" for key, each in keywords]
        if trace not in self._sources:
            source = nodes.source_of(node)
            self._sources[trace] = f" @ {constant_text(source)}" if source else ""
        return f"{head}({', '.join(texts)}){stream}{self._sources[trace]}"

    def _call(
        self,
        node: Node,
        results: list[str],
        operator: str,
        custom: Arguments | None,
        *,
        is_ordered: bool,
        stream: str = "",
    ) -> str:
        """`custom` has the arguments of a custom operator, in their one spelling."""
        head = f"{', '.join(results)} = " if results else ""
        head += f"ordered {operator}" if is_ordered else operator
        if custom is not None:
            return self._statement(node, head, (), custom, stream)
        keywords = {**node.kwargs, **group_arguments(node)}
        return self._statement(node, head, node.args, list(keywords.items()), stream)
