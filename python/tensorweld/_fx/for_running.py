"""IR text for running. What the IR cannot express raises Inexpressible, and is left to PyTorch."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.fx import Node

from .._torch import OperatorBase
from . import nodes
from .calls import custom_call
from .text import Inexpressible, expression, graph_text, size_text
from .writer import Writer

_LABEL = "tensorweld_label"


@dataclass(frozen=True)
class Known:
    """What the caller knows of a graph's inputs, beyond their types."""

    weights: Mapping[Node, str]  # with their dotted names
    constants: Mapping[Any, str] = field(default_factory=dict)  # f64 scalars and symbols, as text
    labels: Mapping[Any, tuple[str, int]] = field(default_factory=dict)  # symbols' names, examples


def value_name(node: Node) -> str:
    """The underscore keeps a node called `f32` or `s0` from being read as a dtype or a symbol."""
    if nodes.is_item(node):
        return f"{value_name(nodes.parent(node))}.{node.args[1]}"
    return node.meta.get(_LABEL) or f"{node.name}_"


def _label_weights(weights: Mapping[Node, str]) -> None:
    """Parameters go by their own names, which `quantize_skip` matches and messages show."""
    taken: set[str] = set()
    for node, name in weights.items():
        label = re.sub(r"[^A-Za-z0-9_.]", "_", name)
        label = label if re.match(r"[A-Za-z_]\w*\.", label) else f"_.{label}"
        node.meta[_LABEL] = f"{label}.{node.name}" if label in taken else label
        taken.add(label)


class ProgramWriter(Writer):
    """It has only the symbols that it has learnt, each from a node that shows its value."""

    def __init__(self, known: Known) -> None:
        super().__init__()
        self.known = known
        self.sources: dict[Any, Node] = {}
        self._labels = {key: (text, 0) for key, text in known.constants.items()} | {**known.labels}
        _label_weights(known.weights)

    def _name(self, node: Node) -> str:
        return value_name(node)

    def _size(self, size: int | torch.SymInt) -> str:
        return size_text(expression(size), self.symbols)

    def _odd_type(self, node: Node) -> NoReturn:
        raise Inexpressible(node)

    def _odd_argument(self, argument: Any) -> NoReturn:
        raise Inexpressible(argument)

    def learn(self, node: Node) -> None:
        value = nodes.value(node)
        for size in value.shape if nodes.is_plain(value) else [value]:
            symbol = expression(size) if isinstance(size, torch.SymInt) else None
            if symbol is not None and symbol.is_Symbol and symbol not in self.symbols:
                label = self._labels.setdefault(symbol, (str(symbol), nodes.example(size)))
                self.symbols[symbol], self.sources[symbol] = label[0], node

    def _operand(self, node: Node) -> str:
        value = nodes.value(node)
        if type(value) in nodes.SIZE_TYPES:
            return self._size(value)
        if not (nodes.is_plain(value) and self._type(value)):
            raise Inexpressible(node)
        return value_name(node)

    def statement(self, node: Node) -> str:
        values = [each for each in nodes.values_of(node) if each is not None]
        if not (
            values and all(map(nodes.is_plain, values)) and isinstance(node.target, OperatorBase)
        ):
            raise Inexpressible(node)
        self.names.update((each, self._operand(each)) for each in node.all_input_nodes)
        results, custom = self._results(node, nodes.value(node)), custom_call(node)
        name, arguments = nodes.operator_name(node), custom[1] if custom else None
        return self._call(node, results, name, arguments, is_ordered=nodes.has_effect(node))

    def _input(self, node: Node) -> str:
        name, value = value_name(node), nodes.value(node)
        if node in self.known.constants:
            return f"{name} = full([], {self.known.constants[node]}, f64)"
        if not isinstance(value, torch.Tensor):
            return f"input {name}: i64[] = {self._size(value)}"
        kind = "param" if node in self.known.weights else "input"
        return f"{kind} {self._declare(node, name, value)}"

    def graph(
        self,
        symbols: Iterable[Any],
        inputs: Iterable[Node],
        statements: Iterable[str],
        outputs: Iterable[Node],
    ) -> str:
        lines = ["symbol {} = {}".format(*self._labels[symbol]) for symbol in symbols]
        lines += [*map(self._input, inputs), *statements]
        return graph_text([*lines, "return " + ", ".join(map(value_name, outputs))])
