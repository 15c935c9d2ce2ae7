"""Compiling a functional ATen graph.

Nearly always the whole graph becomes one program. What the IR cannot express stays in a small FX
graph around the programs: arithmetic on sizes, outputs that are views of something else, and nodes
that depend on data for their shape, or lie on another device.
"""

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from .._fx import nodes
from .._fx.distributed import is_collective
from .._fx.for_running import Known, ProgramWriter
from .._fx.text import Inexpressible, expression
from .._report import Report, record
from .._torch import OpOverload
from .engine import Engine, Program
from .foreign import run_foreign

if TYPE_CHECKING:
    from .._native import LentTensor

# Takes the inputs that have changed, each with its index, and whether to check the weights.
Rerun = Callable[[Iterable[tuple[int, torch.Tensor]], bool], list[torch.Tensor]]


@dataclass(frozen=True)
class ProgramText:
    """A segment, with all that calling it needs but the nodes that PyTorch runs for it."""

    text: str
    weight_count: int
    has_collectives: bool
    size_inputs: list[int]
    axis_orders: list[list[int]]  # of the outputs


class ProgramCall:
    """Takes a segment's inputs, and returns its outputs. `calls` are its statements' nodes."""

    def __init__(self, source: ProgramText, engine: Engine, calls: Sequence[Node] = ()) -> None:
        self._program = Program(
            engine, source.text, source.weight_count, has_collectives=source.has_collectives
        )
        self._size_inputs, self._axis_orders = source.size_inputs, source.axis_orders
        self.needs_nodes = self._program.calls_back
        # Nodes keep their whole traced graph alive, which is tens of megabytes for a model.
        self._calls = calls if self.needs_nodes else ()

    def _call_back(
        self,
        number: int | tuple[str, str],
        operands: Sequence["LentTensor"],
        integers: Sequence[int],
        results: Sequence["LentTensor"],
    ) -> None:
        call = self._calls[number] if isinstance(number, int) else number
        run_foreign(call, operands, integers, results)

    def run(self, *arguments: Any) -> list[torch.Tensor]:
        inputs = list(arguments)
        for index in self._size_inputs:
            inputs[index] = torch.tensor(inputs[index], dtype=torch.int64, device="cpu")
        return self._program.run(inputs, self._axis_orders, self._call_back)

    def bind(self, inputs: Sequence[torch.Tensor]) -> Rerun:
        """The caller keeps those inputs alive that it will not change."""
        binding = self._program.bind(inputs, self._axis_orders)
        return functools.partial(self._program.rerun, binding, callback=self._call_back)

    def as_function(self) -> Callable[..., list[torch.Tensor]]:
        """FX calls only what has a name of its own."""

        def run_program(*arguments: Any) -> list[torch.Tensor]:
            return self.run(*arguments)

        return run_program


class Segment:
    """A run of nodes that becomes one program."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.statements: dict[Node, str] = {}  # the item of a tuple has none
        self.inputs: list[Node] = []
        self.outputs: list[Node] = []
        self.text = ""
        self._weight_count = 0

    def write(self, writer: ProgramWriter) -> None:
        """Finds the inputs, and writes the text. The outputs must be known."""
        known, inside = writer.known, set(self.nodes)
        operands = dict.fromkeys(each for node in self.statements for each in node.all_input_nodes)
        needed = {node: None for node in operands if node not in inside and nodes.tensors_of(node)}
        values = map(nodes.values_of, [*self.statements, *operands])
        wanted = nodes.symbols_of(itertools.chain.from_iterable(values))
        shown = {expression(size) for node in needed for size in nodes.value(node).shape}
        for symbol in reversed(writer.symbols):  # a source's other sizes are known before it
            if symbol in wanted and symbol not in shown and symbol not in known.constants:
                source = writer.sources[symbol]
                needed[source] = None
                shape = getattr(nodes.value(source), "shape", ())
                wanted |= nodes.symbols_of(shape)
                shown.update(map(expression, shape))
        used = [each for each in writer.symbols if each in wanted and each not in known.constants]
        declared = sorted(needed, key=lambda node: node not in known.weights)
        self.inputs = [node for node in declared if node not in known.constants]
        self._weight_count = sum(node in known.weights for node in self.inputs)
        self.text = writer.graph(used, declared, self.statements.values(), self.outputs)

    def program_text(self) -> ProgramText:
        values = [nodes.value(node) for node in self.outputs]
        return ProgramText(
            self.text,
            self._weight_count,
            any(map(is_collective, self.statements)),
            [index for index, node in enumerate(self.inputs) if not nodes.tensors_of(node)],
            [nodes.dense_order(value) or list(range(value.dim())) for value in values],
        )

    def compile(self, engine: Engine) -> ProgramCall:
        return ProgramCall(self.program_text(), engine, list(self.statements))


def _depends_on_layout(node: Node) -> bool:
    """Such a node would notice that our values lie elsewhere, and are never written to."""
    if not isinstance(node.target, OpOverload):
        return False
    name = node.target.name()
    if "sym_stride" in name or "sym_storage_offset" in name:
        return bool(node.users)
    return nodes.mutates(node) or "as_strided" in name or "_reshape_alias" in name


def _is_arithmetic(node: Node) -> bool:
    """Of sizes, with no need to stand anywhere in particular."""
    value = nodes.value(node)
    return (
        isinstance(value, int | float | torch.SymInt | torch.SymFloat | torch.SymBool)
        and not node.meta.get("unbacked_bindings")
        and (
            not any(map(nodes.tensors_of, node.all_input_nodes))
            or "sym_" in getattr(node.target, "__name__", "")
        )
    )


def _checks_sizes(node: Node) -> bool:
    """Whether it asserts something of the inputs' sizes alone, which need not split a program."""

    def is_given(size: Node) -> bool:
        known = size.op == "placeholder" or _is_arithmetic(size)
        return known and all(map(is_given, size.all_input_nodes))

    is_assertion = node.target is torch.ops.aten._assert_scalar.default
    return is_assertion and all(map(is_given, node.all_input_nodes))


class Partition:
    """A graph, as a sequence of segments and of nodes that PyTorch keeps."""

    def __init__(self, graph: Graph, known: Known) -> None:
        self._writer = ProgramWriter(known)
        self.steps: list[Segment | Node] = []
        self.checks: list[Node] = []
        self.homes: dict[Node, Segment] = {}
        self.peeled: set[Node] = set()
        self._output = graph.output_node()
        hostile = any(map(_depends_on_layout, graph.nodes))
        for node in graph.nodes:
            if node.op in ("placeholder", "get_attr"):
                self._writer.learn(node)
            elif _checks_sizes(node):
                self.checks.append(node)
            elif node.op == "call_function" and not _is_arithmetic(node):
                self._place(node, hostile)
        self._finish()

    @property
    def segments(self) -> list[Segment]:
        return [step for step in self.steps if isinstance(step, Segment)]

    def _place(self, node: Node, hostile: bool) -> None:
        home = self.homes.get(nodes.parent(node)) if nodes.is_item(node) else self._open_segment()
        # Between programs, a stored input could still be read through a view of it.
        unsafe_store = nodes.is_store(node) and self.steps[1:]
        try:
            if hostile or unsafe_store or home is None:
                raise Inexpressible(node)
            if not nodes.is_item(node):
                home.statements[node] = self._writer.statement(node)
        except Inexpressible:
            self.steps.append(node)
            self._writer.learn(node)
            return
        self.homes[node] = home
        home.nodes.append(node)
        if len(home.nodes) == 1:
            self.steps.append(home)

    def _open_segment(self) -> Segment:
        last = self.steps[-1] if self.steps else None
        return last if isinstance(last, Segment) else Segment()

    def _tensors_behind(self, node: Node) -> list[Node]:
        if node in self.homes or not _is_arithmetic(node) or self.stand_in(node) is not None:
            return [node]
        return [each for source in node.all_input_nodes for each in self._tensors_behind(source)]

    def stand_in(self, node: Node) -> Any:
        """For a size, its value or a node that has it, if that spares computing it."""
        size = (
            expression(nodes.value(node)) if isinstance(nodes.value(node), torch.SymInt) else None
        )
        if size is None or node.op == "placeholder":
            return None
        source = self._writer.sources.get(size)
        if source is not None and source is not node and not nodes.tensors_of(source):
            return source
        return int(size) if size.is_Integer else None

    def _finish(self) -> None:
        """Gives each segment the outputs that the rest needs of it, and writes its text."""
        users = [step for step in self.steps if isinstance(step, Node)] + [self._output]
        demands = [each for user in users for each in user.all_input_nodes]
        for segment in reversed(self.segments):
            wanted = [each for demand in demands for each in self._tensors_behind(demand)]
            own = [node for node in dict.fromkeys(wanted) if self.homes.get(node) is segment]
            own = [node for node in own if nodes.value(node) is not None]
            bases = Counter(map(nodes.base_of, own))
            for node in own:
                base = nodes.base_of(node)
                alone = self.homes.get(base) is segment and bases[base] == 1
                if not (alone and nodes.dense_order(nodes.value(node)) is not None):
                    demands += self._peel(node, segment)
                    node = base
                if self.homes.get(node) is segment and node not in segment.outputs:
                    segment.outputs.append(node)
            segment.write(self._writer)
            demands += segment.inputs

    def _peel(self, node: Node, segment: Segment) -> list[Node]:
        """Has PyTorch take a view again of its base, so that both share memory as they would in
        eager mode. Returns what that needs."""
        needs = []
        while self.homes.get(node) is segment and node is not nodes.base_of(node):
            self.peeled.add(node)
            needs += node.all_input_nodes[1:] if not nodes.is_store(node) else []
            node = nodes.parent(node)
        return [*needs, node]


class CompiledGraph:
    """Takes the graph's inputs, and returns its outputs."""

    def __init__(self, module: GraphModule, known: Known | Partition, engine: Engine) -> None:
        partition = known if isinstance(known, Partition) else Partition(module.graph, known)
        self.needs_nodes = False
        outer = Graph()
        copies: dict[Node, Any] = {}

        def copy(node: Node) -> Any:
            if node not in copies:
                stand_in = partition.stand_in(node)
                if stand_in is not None:
                    copies[node] = copy(stand_in) if isinstance(stand_in, Node) else stand_in
                elif node in partition.homes and node not in partition.peeled:
                    copies[node] = None  # a result that the operator does not have
                elif node in partition.peeled and nodes.is_store(node):
                    copies[node] = copy(nodes.parent(node))
                else:
                    copies[node] = outer.node_copy(node, copy)
            return copies[node]

        for node in [*module.graph.find_nodes(op="placeholder"), *partition.checks]:
            copy(node)
        for step in partition.steps:
            if isinstance(step, Node):
                copy(step)
                continue
            call = step.compile(engine)
            self.needs_nodes |= call.needs_nodes
            results = outer.call_function(call.as_function(), tuple(map(copy, step.inputs)))
            for index, node in enumerate(step.outputs):
                copies[node] = outer.call_function(operator.getitem, (results, index))
        outer.output(map_arg(module.graph.output_node().args[0], copy))

        kept = [
            step for step in partition.steps if isinstance(step, Node) and not nodes.is_item(step)
        ]
        self._kept = Report(fallbacks=Counter(map(nodes.operator_name, kept)))
        for node in outer.nodes:
            node.meta = {}
        self._forward = GraphModule(module, outer).forward

    def __call__(self, inputs: Sequence[Any]) -> Any:
        record(self, lambda: self._kept)
        return self._forward(*inputs)
