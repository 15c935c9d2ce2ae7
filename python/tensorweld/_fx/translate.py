"""FX nodes to IR text. Each is written as a foreign call, for C to import or hand back."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node

from .._torch import OperatorBase
from . import nodes
from .calls import custom_call
from .distributed import group_arguments
from .text import HEADER, Inexpressible, constant_text, expression, size_text, type_text

_LABEL = "tensorweld_label"


@dataclass(frozen=True)
class Known:
    """What the caller knows of a graph's inputs, beyond their types."""

    weights: Mapping[Node, str]  # with their dotted names
    constants: Mapping[Any, str] = field(default_factory=dict)  # f64 scalars and symbols, as text
    labels: Mapping[Any, tuple[str, int]] = field(default_factory=dict)  # symbols' names, examples


class Symbols:
    """The sizes that are known so far, each with the node that shows its value."""

    def __init__(self, known: Known) -> None:
        self._labels = {key: (text, 0) for key, text in known.constants.items()} | dict(
            known.labels
        )
        self.names: dict[Any, str] = {}
        self.sources: dict[Any, Node] = {}
        self.examples: dict[Any, int] = {}

    def learn(self, node: Node) -> None:
        value = nodes.value(node)
        for size in value.shape if nodes.is_plain(value) else [value]:
            symbol = expression(size) if isinstance(size, torch.SymInt) else None
            if symbol is not None and symbol.is_Symbol and symbol not in self.names:
                label = self._labels.get(symbol, (str(symbol), nodes.example(size)))
                self.names[symbol], self.examples[symbol] = label
                self.sources[symbol] = node


class Statement:
    """One node as text, and what it needs. Raises Inexpressible if PyTorch must keep the node."""

    def __init__(self, node: Node, symbols: Symbols) -> None:
        self.node = node
        self.operands: list[Node] = []
        self.symbols: set[Any] = set()
        self._known = symbols.names
        self.text = "" if nodes.is_item(node) else self._call()

    def _size(self, size: int | torch.SymInt) -> str:
        self.symbols.update(getattr(expression(size), "free_symbols", ()))
        return size_text(expression(size), self._known)

    def _type(self, tensor: Any) -> str:
        if not nodes.is_plain(tensor):
            raise Inexpressible(tensor)
        return type_text(tensor.dtype, [self._size(size) for size in tensor.shape])

    def _argument(self, argument: Any) -> str:
        if isinstance(argument, list | tuple):
            return "[" + ", ".join(map(self._argument, argument)) + "]"
        if isinstance(argument, dict | slice | torch.Tensor):
            raise Inexpressible(argument)
        if not isinstance(argument, Node):
            return constant_text(argument)
        value = nodes.value(argument)
        if type(value) in (int, torch.SymInt):
            return self._size(value)
        self._type(value)
        self.operands.append(argument)
        return value_name(argument)

    def _results(self) -> list[str]:
        value = nodes.value(self.node)
        if not isinstance(value, tuple | list):
            return [f"{value_name(self.node)}: {self._type(value)}"]
        return [
            f"{value_name(self.node)}.{index}: {self._type(each)}"
            for index, each in enumerate(value)
            if each is not None
        ]

    def _call(self) -> str:
        node = self.node
        results = self._results()
        if not results or not isinstance(node.target, OperatorBase):
            raise Inexpressible(node)
        custom = custom_call(node)
        keywords = {**node.kwargs, **group_arguments(node)}
        given = custom[1] if custom else [*((None, a) for a in node.args), *keywords.items()]
        arguments = [f"{key}={self._argument(a)}" if key else self._argument(a) for key, a in given]
        ordered = "ordered " if nodes.has_effect(node) else ""
        source = nodes.source_of(node)
        call = f"{nodes.operator_name(node)}({', '.join(arguments)})"
        place = f" @ {constant_text(source)}" if source else ""
        return f"{', '.join(results)} = {ordered}{call}{place}"


def value_name(node: Node) -> str:
    """The underscore keeps a node called `f32` or `s0` from being read as a dtype or a symbol."""
    if nodes.is_item(node):
        return f"{value_name(nodes.parent(node))}.{node.args[1]}"
    return node.meta.get(_LABEL) or f"{node.name}_"


def label_weights(weights: Mapping[Node, str]) -> None:
    """Parameters go by their own names, which `quantize_skip` matches and messages show."""
    taken: set[str] = set()
    for node, name in weights.items():
        label = re.sub(r"[^A-Za-z0-9_.]", "_", name)
        label = label if re.match(r"[A-Za-z_]\w*\.", label) else f"_.{label}"
        node.meta[_LABEL] = f"{label}.{node.name}" if label in taken else label
        taken.add(label)


def _input_line(node: Node, symbols: Symbols, known: Known) -> str:
    name, value = value_name(node), nodes.value(node)
    if node in known.constants:
        return f"{name} = full([], {known.constants[node]}, f64)"
    if not isinstance(value, torch.Tensor):
        return f"input {name}: i64[] = {size_text(expression(value), symbols.names)}"
    declared = type_text(
        value.dtype, [size_text(expression(n), symbols.names) for n in value.shape]
    )
    return f"{'param' if node in known.weights else 'input'} {name}: {declared}"


def graph_text(
    symbols: Symbols,
    used: Sequence[Any],
    known: Known,
    inputs: Sequence[Node],
    statements: Sequence[Statement],
    outputs: Sequence[Node],
) -> str:
    lines = [f"symbol {symbols.names[symbol]} = {symbols.examples[symbol]}" for symbol in used]
    lines += [_input_line(node, symbols, known) for node in inputs]
    lines += [statement.text for statement in statements if statement.text]
    lines.append("return " + ", ".join(map(value_name, outputs)))
    return "\n  ".join([f"{HEADER}\ngraph {{", *lines]) + "\n}\n"
