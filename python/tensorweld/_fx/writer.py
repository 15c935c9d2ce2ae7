"""An FX graph as IR text, for rewriting only.

Unlike a graph that is to run, this one may be on any device, write in place and hold anything: what
the IR cannot say becomes a call that no pass looks into. The loop over nodes is most of a round
trip's time, so it caches what repeats.
"""

import operator
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from .._torch import FakeTensor, OpOverload, schema, sizes_key
from . import effects
from . import nodes as _nodes
from .calls import UNSEEN, WRAPPERS, custom_call, is_custom, parameters_of
from .distributed import group_arguments
from .fake import infer_value
from .groups import Groups
from .text import (
    DTYPE_CODES,
    DTYPES_BY_NAME,
    HEADER,
    MAX_RANK,
    Inexpressible,
    constant_text,
    expression,
    size_text,
    type_text,
)

RESERVED = frozenset({*DTYPES_BY_NAME, "none", "true", "false", "inf", "nan", "_"})

_ANYTHING = "f64[]"  # the type of a value that the IR has none for
_PLAIN = (FakeTensor, torch.Tensor, torch.nn.Parameter)
_COPIES = ("_to_copy", "to", "copy", "type_as", "device_put")


def only_observes(node: Node) -> bool:
    """It reads no data, so it should not keep a tensor from being fused away."""
    name = getattr(node.target, "__name__", "")
    return name.startswith(("_assert_tensor_metadata.", "sym_size.", "sym_numel."))


@dataclass(frozen=True, slots=True)
class _Operator:
    name: str
    is_usual: bool  # functional, deterministic, and with its arguments as they come
    has_effect: bool


def _study(target: Any) -> _Operator:
    if not isinstance(target, OpOverload):
        name = re.sub(r"\W", "_", str(getattr(target, "__name__", target)), flags=re.ASCII)
        return _Operator(f"call.{name}", False, name not in WRAPPERS)
    effect = schema(target).is_mutable or torch.Tag.nondeterministic_seeded in target.tags
    special = effect or is_custom(target) or target.namespace == "_c10d_functional"
    special = special or target.name().split("::")[1].split(".")[0] in _COPIES
    return _Operator(str(target), not special, effect or effects.synchronises(target))


class GraphText:
    """`nodes` has the FX node of each of the text's, by position."""

    def __init__(
        self,
        graph: Graph,
        input_names: Mapping[Node, str] | None = None,
        groups: Groups | None = None,
    ) -> None:
        self.graph = graph
        self.groups = groups
        self.nodes: list[Node] = []
        self.symbols: dict[Any, str] = {}  # by SymPy expression
        self.names: dict[Node, str] = {}  # of a tensor, or the text of a size
        self.pinned: set[Node] = set()  # they stay, even unused
        self._all = list(graph.nodes)
        self._by_name = {node.name: node for node in self._all}
        self._input_names = input_names or {}
        self._lines: list[str] = []
        self._types: dict[Any, str | None] = {}
        self._sources: dict[Any, str] = {None: ""}
        self._odd: set[Node] = set()  # the IR has no type for their values
        self._unbacked: set[Node] = set()
        self._events = 0

        targets = {id(n.target): n.target for n in self._all if n.op.startswith("call")}
        self._operators = {key: _study(target) for key, target in targets.items()}
        writes = any(map(effects.may_write, targets.values()))
        self.exposed = effects.exposed_memories(self._all) if writes else {}
        self._living: dict[int, list[Node]] = {}  # by memory, those that may be read again
        values = (n.meta.get("val") for n in self._all if n.op in ("placeholder", "get_attr"))
        devices = [value.device for value in values if isinstance(value, torch.Tensor)]
        self.device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
        self.text = self._write()

    def find(self, name: str) -> tuple[Node, int | None]:
        """The node that a value's name stands for, and which of its results."""
        own, *rest = name.split(".")
        return self._by_name[own], next((int(part) for part in rest if part.isdigit()), None)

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
            tensors = [t for each in (node, *node.all_input_nodes) for t in _nodes.tensors_of(each)]
            groups.setdefault((id(node.target), *map(self._type, tensors)), []).append(node)
        return list(groups.values())

    # Types and arguments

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

    def _type(self, value: Any) -> str | None:
        if type(value) not in _PLAIN:
            return None
        key = value.dtype, sizes_key(value.shape), value.layout
        text = self._types.get(key)
        if text is None and value.layout == torch.strided and value.dtype in DTYPE_CODES:
            sizes = [self._size(size) for size in value.shape]
            if len(sizes) <= MAX_RANK:
                text = self._types[key] = type_text(value.dtype, sizes)
        return text

    def _argument(self, argument: Any) -> str:
        kind = type(argument)
        if kind is Node:
            return self.names[argument]
        if kind is float or (kind is int and -(2**63) <= argument < 2**63):
            return repr(argument)
        if isinstance(argument, slice):
            return self._argument([argument.start, argument.stop, argument.step])
        if isinstance(argument, dict):
            return self._argument(list(argument.values()))
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._argument, argument))}]"
        if isinstance(argument, torch.SymInt):
            return self._size(argument)
        return constant_text(str(argument) if kind is int else argument)

    def _name(self, node: Node) -> str:
        name = self.names[node] = f"{node.name}.n" if node.name in RESERVED else node.name
        return name

    def _declare(self, node: Node, name: str, value: Any) -> str:
        declared = self._type(value)
        if declared is None:
            self._odd.add(node)
        return f"{name}: {declared or _ANYTHING}"

    def _labels(self, node: Node) -> str:
        meta = node.meta
        trace = meta.get("stack_trace")
        labels = self._sources.get(trace)
        if labels is None:
            source = _nodes.source_of(node)
            labels = self._sources[trace] = f" @ {constant_text(source)}" if source else ""
        if "custom" not in meta and "stream_label" not in meta and not self._events:
            return labels
        stream = effects.stream_of(meta)
        if self._events:
            stream = f"{'default' if stream is None else stream}, after event {self._events}"
        return labels if stream is None else f" on {constant_text(str(stream))}{labels}"

    def _add(self, node: Node, line: str) -> None:
        self._lines.append(line)
        self.nodes.append(node)

    # Nodes

    def _write(self) -> str:
        names, operators, odd, exposed = self.names, self._operators, self._odd, self.exposed
        for node in self._all:
            if node.op != "call_function" or node.target is operator.getitem:
                self._other(node)
                continue
            known = operators[id(node.target)]
            is_usual = known.is_usual and not (node.kwargs or odd or self._unbacked)
            declared = is_usual and node not in exposed and self._type(node.meta.get("val"))
            if not declared:
                self._call(node, known)
                continue
            arguments = [names[a] if type(a) is Node else self._argument(a) for a in node.args]
            call = f"{known.name}({', '.join(arguments)})"
            self._add(node, f"{self._name(node)}: {declared} = {call}{self._labels(node)}")
        return "\n".join([HEADER, "graph {", *self._lines, "}"])

    def _other(self, node: Node) -> None:
        value = node.meta.get("val")
        if node.op == "output":
            results = [each for each in _leaves(node.args) if not self._is_size(each)]
            self._add(node, "return " + ", ".join(self.names[n].strip("[]") for n in results))
        elif node.op not in ("placeholder", "get_attr"):
            parent = node.args[0] if node.target is operator.getitem else None
            if isinstance(parent, Node) and self.names[parent].startswith("["):
                self._item(node, parent)
            else:
                self._call(node, self._operators[id(node.target)])
        elif type(value) in (int, torch.SymInt):
            self.names[node] = self._size(value)  # type: ignore[arg-type]
        else:
            name = self.names[node] = self._input_names.get(node) or self._name(node)
            self._add(node, f"input {self._declare(node, name, value)}")
            self._note_living(node)

    def _is_size(self, node: Node) -> bool:
        return type(node.meta.get("val")) in (int, torch.SymInt) or self.names[node] in (
            "none",
            "[]",
        )

    def _item(self, node: Node, parent: Node) -> None:
        values = parent.meta["val"]
        index = node.args[1] % len(values)  # type: ignore[operator]
        node.meta.setdefault("val", values[index])
        if type(values[index]) in (int, torch.SymInt):
            self.names[node] = self._size(values[index])
        else:
            self.names[node] = "none" if values[index] is None else f"{parent.name}.{index}"
        if parent in self._odd:
            self._odd.add(node)
        self._note_living(node)

    def _results(self, node: Node, value: Any) -> list[str]:
        if type(value) in (int, torch.SymInt):
            self.names[node] = self._size(value)
            return []
        if value is None and "val" in node.meta:
            self.names[node] = "none"
            return []
        if not isinstance(value, tuple | list):
            return [self._declare(node, self._name(node), value)]
        kept = {
            f"{node.name}.{index}": each
            for index, each in enumerate(value)
            if each is not None and type(each) not in (int, torch.SymInt)
        }
        self.names[node] = f"[{', '.join(kept)}]"
        return [self._declare(node, name, each) for name, each in kept.items()]

    def _hides(self, node: Node, inputs: list[Node]) -> bool:
        """Whether the importer must not see the node, since it would drop what matters here."""
        if node in self._odd or not self._odd.isdisjoint(inputs):
            return True
        if effects.writes_of(node) or (node in self.exposed and effects.aliases_of(node)):
            return True
        devices = {
            each.device for n in (node, *inputs) for each in _nodes.tensors_of(n) if each.dim()
        }
        if "device" in node.kwargs:
            devices |= {self.device, *(each.device for each in _nodes.tensors_of(node))}
        return len(devices) > 1

    def _call(self, node: Node, known: _Operator) -> None:
        inputs = node.all_input_nodes
        if "val" not in node.meta:
            infer_value(node)
        value = node.meta.get("val")
        results = self._results(node, value)
        is_unbacked = bool(node.meta.get("unbacked_bindings"))
        is_unbacked = is_unbacked or not self._unbacked.isdisjoint(inputs)
        if type(value) in (int, torch.SymInt) and is_unbacked:
            self._unbacked.add(node)
        if only_observes(node) or (not results and all(map(self._is_size, inputs)) and inputs):
            return

        if effects.adds_to_temporary(node) and node not in self._odd and not node.kwargs:
            call = f"aten.add.Scalar({', '.join(map(self._argument, node.args))})"
            self._add(node, f"{results[0]} = {call}{self._labels(node)}")
            self._overwrite(node, self._living.get(id(self.exposed[node]), []))
            self._note_living(node)
            return

        custom = custom_call(node)
        name = str(custom[0]) if custom else known.name
        if not custom and self._hides(node, inputs):
            name = UNSEEN + name if isinstance(node.target, OpOverload) else name
        keywords = {**node.kwargs, **group_arguments(node)}
        given = custom[1] if custom else [*((None, a) for a in node.args), *keywords.items()]
        if self.groups and custom and "group_name" in parameters_of(custom[0]):
            given = [*given, *self.groups.describe(given)]
        arguments = [f"{key}={self._argument(a)}" if key else self._argument(a) for key, a in given]
        if known.has_effect or not results:
            self.pinned.add(node)
        order = "ordered " if node in self.pinned or is_unbacked else ""
        call = f"{order}{name}({', '.join(arguments)}){self._labels(node)}"
        self._add(node, f"{', '.join(results)} = {call}" if results else call)
        self._note_living(node)
        self._events += effects.synchronises(node.target)
        for memory in dict.fromkeys(id(self.exposed[each]) for each in effects.writes_of(node)):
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


def _leaves(arguments: Any) -> list[Node]:
    nodes: list[Node] = []
    torch.fx.node.map_arg(arguments, nodes.append)
    return nodes
