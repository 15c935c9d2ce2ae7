"""IR text for rewriting.

Unlike a graph that is to run, this one may be on any device, write in place and hold anything: what
the IR cannot express becomes a call that no pass looks into.
"""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch import OpOverload, schema
from . import effects, nodes
from .calls import UNSEEN, WRAPPERS, custom_call, is_custom, parameters_of
from .fake import infer_value
from .groups import Groups
from .nodes import SIZE_TYPES
from .text import DTYPES_BY_NAME, Inexpressible, constant_text, expression, graph_text, size_text
from .writer import Writer

RESERVED = frozenset({*DTYPES_BY_NAME, "none", "true", "false", "inf", "nan", "_"})

_ANYTHING = "f64[]"  # the type of a value that the IR has none for
_COPIES = ("_to_copy", "to", "copy", "type_as", "device_put")


def only_observes(target: Any) -> bool:
    """It reads no data, so it should not keep a tensor from being fused away."""
    name = getattr(target, "__name__", "")
    return name.startswith(("_assert_tensor_metadata.", "sym_size.", "sym_numel."))


@dataclass(frozen=True, slots=True)
class _Operator:
    """What is slow to ask of each node's target."""

    name: str
    is_usual: bool  # functional, deterministic, and with its arguments as they come
    has_effect: bool
    may_write: bool
    synchronises: bool
    only_observes: bool


def _study(target: Any) -> _Operator:
    traits = effects.may_write(target), effects.synchronises(target), only_observes(target)
    if not isinstance(target, OpOverload):
        name = re.sub(r"\W", "_", str(getattr(target, "__name__", target)), flags=re.ASCII)
        return _Operator(f"call.{name}", False, name not in WRAPPERS, *traits)
    effect = schema(target).is_mutable or torch.Tag.nondeterministic_seeded in target.tags
    special = effect or is_custom(target) or target.namespace == "_c10d_functional"
    special = special or target.name().split("::")[1].split(".")[0] in _COPIES
    return _Operator(str(target), not special, effect or effects.synchronises(target), *traits)


class GraphText(Writer):
    """`nodes` has the FX node of each of the text's, by position."""

    def __init__(
        self,
        graph: Graph,
        input_names: Mapping[Node, str] | None = None,
        groups: Groups | None = None,
    ) -> None:
        super().__init__()
        self.graph = graph
        self.groups = groups
        self.nodes: list[Node] = []
        self.pinned: set[Node] = set()  # they stay, even unused
        self._all = list(graph.nodes)
        self._by_name = {node.name: node for node in self._all}
        self._input_names = input_names or {}
        self._lines: list[str] = []
        self._odd: set[Node] = set()  # the IR has no type for their values
        self._unbacked: set[Node] = set()
        self._events = 0

        targets = {id(n.target): n.target for n in self._all if n.op.startswith("call")}
        self._operators = {key: _study(target) for key, target in targets.items()}
        writes = any(each.may_write for each in self._operators.values())
        self.exposed = effects.exposed_memories(self._all) if writes else {}
        self._living: dict[int, list[Node]] = {}  # by memory, those that may be read again
        values = (n.meta.get("val") for n in self._all if n.op in ("placeholder", "get_attr"))
        devices = [value.device for value in values if isinstance(value, torch.Tensor)]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self.text = self._write()

    def find(self, name: str) -> tuple[Node, int | None]:
        """The node that a value's name stands for, and which of its results."""
        own, *rest = name.split(".")
        index = next(filter(str.isdigit, rest), None) if rest else None
        return self._by_name[own], None if index is None else int(index)

    def nodes_of(self, name: str) -> list[Node]:
        """Those that give a value. One of several results may have any number of items."""
        node, index = self.find(name)
        if index is None:
            return [node]
        items = [user for user in node.users if user.target is operator.getitem]
        return [item for item in items if item.args[1] in (index, index - len(node.meta["val"]))]

    def by_signature(self, positions: Iterable[int]) -> list[list[Node]]:
        """The nodes at those positions, grouped by their operator and by all their types."""
        groups: dict[Any, list[Node]] = {}
        for node in map(self.nodes.__getitem__, positions):
            names = ", ".join([self.names[n].strip("[]") for n in (node, *node.all_input_nodes)])
            types = map(self._declared.get, names.split(", "))
            groups.setdefault((id(node.target), *types), []).append(node)
        return list(groups.values())

    # What the IR cannot express

    def _name(self, node: Node) -> str:
        return f"{node.name}.n" if node.name in RESERVED else node.name

    def _symbol(self, size: Any) -> str:
        name = str(size) if size.is_Symbol else f"size{len(self.symbols)}"
        while name in self._by_name or name in self._input_names.values():
            name += "_"
        self._lines.append(f"symbol {name}")
        self.symbols[size] = name
        return name

    def _size(self, size: int | torch.SymInt) -> str:
        formula = expression(size)
        for symbol in sorted(getattr(formula, "free_symbols", ()), key=str):
            if symbol not in self.symbols:
                self._symbol(symbol)
        try:
            return size_text(formula, self.symbols)
        except Inexpressible:
            return self._symbol(formula)

    def _odd_type(self, node: Node) -> str:
        self._odd.add(node)
        return _ANYTHING

    def _odd_argument(self, argument: Any) -> str:
        if isinstance(argument, slice):
            return self._argument([argument.start, argument.stop, argument.step])
        if isinstance(argument, dict):
            return self._argument(list(argument.values()))
        return constant_text(str(argument))

    # Nodes

    def _stream(self, meta: dict[str, Any]) -> str:
        if "custom" not in meta and "stream_label" not in meta and not self._events:
            return ""
        stream = effects.stream_of(meta)
        if self._events:
            stream = f"{'default' if stream is None else stream}, after event {self._events}"
        return "" if stream is None else f" on {constant_text(str(stream))}"

    def _add(self, node: Node, line: str) -> None:
        self._lines.append(line)
        self.nodes.append(node)

    def _write(self) -> str:
        names, operators, odd, exposed = self.names, self._operators, self._odd, self.exposed
        for node in self._all:
            if node.op != "call_function" or node.target is operator.getitem:
                self._other(node)
                continue
            known, meta = operators[id(node.target)], node.meta
            is_usual = known.is_usual and not (node.kwargs or odd or self._unbacked)
            declared = is_usual and node not in exposed and self._type(meta.get("val"))
            if not declared:
                self._unusual(node, known)
                continue
            name = names[node] = self._name(node)
            self._declared[name] = declared
            head = f"{name}: {declared} = {known.name}"
            self._lines.append(self._statement(node, head, node.args, (), self._stream(meta)))
            self.nodes.append(node)
        return graph_text(self._lines)

    def _other(self, node: Node) -> None:
        value = node.meta.get("val")
        if node.op == "output":
            results = [each for each in effects.leaves(node.args) if not self._is_size(each)]
            self._add(node, "return " + ", ".join(self.names[n].strip("[]") for n in results))
        elif node.op not in ("placeholder", "get_attr"):
            parent = node.args[0] if node.target is operator.getitem else None
            if isinstance(parent, Node) and self.names[parent].startswith("["):
                self._item(node, parent)
            else:
                self._unusual(node, self._operators[id(node.target)])
        elif type(value) in SIZE_TYPES:
            self.names[node] = self._size(value)  # type: ignore[arg-type]
        else:
            name = self.names[node] = self._input_names.get(node) or self._name(node)
            self._add(node, f"input {self._declare(node, name, value)}")
            self._note_living(node)

    def _is_size(self, node: Node) -> bool:
        return type(node.meta.get("val")) in SIZE_TYPES or self.names[node] in ("none", "[]")

    def _item(self, node: Node, parent: Node) -> None:
        values = parent.meta["val"]
        index = node.args[1] % len(values)  # type: ignore[operator]
        node.meta.setdefault("val", values[index])
        if type(values[index]) in SIZE_TYPES:
            self.names[node] = self._size(values[index])
        else:
            self.names[node] = "none" if values[index] is None else f"{self._name(parent)}.{index}"
        if parent in self._odd:
            self._odd.add(node)
        self._note_living(node)

    def _results(self, node: Node, value: Any) -> list[str]:
        if type(value) in SIZE_TYPES:
            self.names[node] = self._size(value)
            return []
        if value is None and "val" in node.meta:
            self.names[node] = "none"
            return []
        return super()._results(node, value)

    def _hides(self, node: Node, inputs: list[Node], written: list[Node]) -> bool:
        """Whether the importer must not see the node, since it would drop what matters here."""
        if node in self._odd or not self._odd.isdisjoint(inputs):
            return True
        if written or (node in self.exposed and effects.aliases_of(node)):
            return True
        devices = {
            each.device for n in (node, *inputs) for each in nodes.tensors_of(n) if each.dim()
        }
        if "device" in node.kwargs:
            devices |= {self.device, *(each.device for each in nodes.tensors_of(node))}
        return len(devices) > 1

    def _unusual(self, node: Node, known: _Operator) -> None:
        inputs = node.all_input_nodes
        if "val" not in node.meta:
            infer_value(node)
        value = node.meta.get("val")
        results = self._results(node, value)
        is_unbacked = bool(node.meta.get("unbacked_bindings"))
        is_unbacked = is_unbacked or not self._unbacked.isdisjoint(inputs)
        if type(value) in SIZE_TYPES and is_unbacked:
            self._unbacked.add(node)
        if known.only_observes or (not results and all(map(self._is_size, inputs)) and inputs):
            return

        stream = self._stream(node.meta)
        if effects.adds_to_temporary(node) and node not in self._odd and not node.kwargs:
            head = f"{results[0]} = aten.add.Scalar"
            self._add(node, self._statement(node, head, node.args, (), stream))
            self._overwrite(node, self._living.get(id(self.exposed[node]), []))
            self._note_living(node)
            return

        name, given, written = known.name, None, effects.writes_of(node) if known.may_write else []
        if custom := custom_call(node):
            name, given = name if custom[0] is node.target else str(custom[0]), custom[1]
            if self.groups and "group_name" in parameters_of(custom[0]):
                given = [*given, *self.groups.describe(given)]
        elif isinstance(node.target, OpOverload) and self._hides(node, inputs, written):
            name = UNSEEN + name
        if known.has_effect or not results:
            self.pinned.add(node)
        order = node in self.pinned or is_unbacked
        self._add(node, self._call(node, results, name, given, is_ordered=order, stream=stream))
        self._note_living(node)
        self._events += known.synchronises
        for memory in {id(self.exposed[each]): None for each in written}:
            self._overwrite(node, self._living.get(memory, []))

    # Writes in place

    def _note_living(self, node: Node) -> None:
        if node in self.exposed and isinstance(node.meta.get("val"), torch.Tensor):
            self._living.setdefault(id(self.exposed[node]), []).append(node)

    def _overwrite(self, writer: Node, living: list[Node]) -> None:
        """Values never change in the IR, so each tensor in that memory gets a new one."""
        by = constant_text(self._operators[id(writer.target)].name)
        for node in living:
            old = self.names[node]
            new = self.names[node] = f"{old.split('.w')[0]}.w{len(self.nodes)}"
            declared = self._declare(node, new, node.meta["val"])
            self._add(writer, f"{declared} = ordered host.written({old}, {by})")
        living[:] = [node for node in living if any(user > writer for user in node.users)]
