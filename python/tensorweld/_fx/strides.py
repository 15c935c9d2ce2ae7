"""Whether a value is contiguous in fact. A pass that drops a copy leaves the old strides in the
metadata of all that follows, and a vendor's kernel would then read the wrong elements."""

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._torch import FakeTensorMode, OpOverload
from . import fake, nodes

aten = torch.ops.aten

_KEEP_LAYOUT = (aten._to_copy.default, aten.clone.default)
_KEEP_CONTIGUOUS = (aten.view.default, aten.reshape.default, aten.unsqueeze.default)
_MOST_STEPS = 200


class Strides:
    """Works them out again, back to an input or to an operator that chooses its own."""

    def __init__(self, mode: FakeTensorMode) -> None:
        self._mode = mode
        self._values: dict[Node, Any] = {}

    def is_contiguous(self, node: Node) -> bool:
        try:
            return nodes.is_contiguous(self._value(node, 0))
        except Exception:  # they cannot be worked out, and a copy is always safe
            return False

    def _value(self, node: Node, steps: int) -> Any:
        if node not in self._values:
            self._values[node] = self._work_out(node, steps)
        return self._values[node]

    def _work_out(self, node: Node, steps: int) -> Any:
        target: Any = node.target
        keeps = isinstance(target, OpOverload) and (
            torch.Tag.pointwise in target.tags or target in (*_KEEP_LAYOUT, *_KEEP_CONTIGUOUS)
        )
        if not (keeps or nodes.is_view(node)):
            return nodes.value(node)
        if steps == _MOST_STEPS:
            raise RecursionError
        operands = {each: self._value(each, steps + 1) for each in node.all_input_nodes}
        tensors = [each for each in operands.values() if isinstance(each, torch.Tensor)]
        if keeps and all(map(nodes.is_contiguous, tensors)):  # faking is slow
            return nodes.value(node)
        if nodes.is_item(node):
            return operands[nodes.parent(node)][node.args[1]]
        args, kwargs = map_arg((node.args, node.kwargs), operands.__getitem__)
        return fake.evaluate(self._mode, target, args, kwargs)
