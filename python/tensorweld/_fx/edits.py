"""Carrying out on an FX graph the edits that C has worked out for its text."""

import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .._torch import (
    OpOverload,
    UnsupportedOperatorException,
    is_erased,
    schema,
    sizes_key,
    tensor_metadata,
    without_modes,
)
from . import calls, effects, fake, nodes
from .for_rewriting import GraphText, only_observes
from .host import HostOperators, Unfit, is_vendors
from .sizes import work_out
from .spellings import aten, spell
from .strides import Strides
from .text import DTYPE_CODES, DTYPES_BY_NAME, expression

# What a new node takes over from the one that it is made for. The rest describes that one's value.
_INHERITED = (
    "stack_trace", "nn_module_stack", "source_fn_stack", "torch_fn", "custom", "stream_label",
    "seq_nr", "from_node", "partitioner_tag",
)  # fmt: skip


def _layout(tensor: torch.Tensor) -> list[Any]:
    """The strides that matter."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [expression(stride) for size, stride in pairs if expression(size) != 1]


def _base(node: Node) -> Node:
    while node.target is not operator.getitem and (shared := effects.aliases_of(node)):
        node = shared[0]
    return node


def _escapes(node: Node) -> bool:
    return any(
        user.op == "output" or (node in effects.aliases_of(user) and _escapes(user))
        for user in node.users
    )


def _is_returned_view_of_input(node: Node) -> bool:
    base = node
    while shared := effects.aliases_of(base):
        base = shared[0]
    return base.op != "call_function" and _escapes(node)


class Editor:
    def __init__(self, written: GraphText, host: HostOperators) -> None:
        self._host = host
        self._written = written
        self._graph = written.graph
        self._mode = fake.mode_of(map(nodes.value, written.nodes))
        self._strides = Strides(self._mode)
        self._made: dict[Node, None] = {}  # in their order
        self._results: list[list[Node]] = []  # by step
        self._used: set[int] = set()  # of the current step's results
        self._metadata: dict[Any, Any] = {}  # slow to work out for symbolic sizes
        self._descriptions: dict[int, tuple[Any, torch.Tensor]] = {}
        self._symbols: dict[str, Node] = {}
        self._values: dict[Any, Any] = {}  # of earlier calls, by their operands' types
        self._replaced: dict[int, Any] = {}  # the values that the current step's results replace
        self._anchor = self._model = written.nodes[-1]  # new nodes stand before one, for the other

    @without_modes()
    def carry_out(self, edits: dict[str, Any]) -> None:
        """After a failure, the graph means what it did."""
        replacements = [
            (self._written.nodes_of(old["tensor"]), new) for old, new in edits["replacements"]
        ]
        replaced: dict[int, dict[int, Any]] = {}
        for olds, new in replacements:
            if olds and "step" in new and not effects.aliases_of(olds[0]):
                replaced.setdefault(new["step"], {})[new["result"]] = olds[0].meta["val"]
        used: dict[int, set[int]] = {}
        pending = [new for _, new in replacements]
        pending += [each for step in edits["steps"] for _, each in step.get("arguments", ())]
        for part in pending:
            if type(part) is list:
                pending += part
            elif type(part) is dict and "step" in part:
                used.setdefault(part["step"], set()).add(part["result"])
        try:
            for index, step in enumerate(edits["steps"]):
                self._replaced, self._used = replaced.get(index, {}), used.get(index, set())
                self._take(step)
            self._replaced = {}
            pairs = [(old, self._resolve(new)) for olds, new in replacements for old in olds]
            pairs = [pair for pair in pairs if not _is_returned_view_of_input(pair[0])]
            copied = self._needing_copies(pairs)
            pairs = [(old, self._fit(old, new, old in copied)) for old, new in pairs]
        except BaseException:
            for node in reversed(self._made):
                self._graph.erase_node(node)
            raise
        for old, new in pairs:
            for user in [user for user in old.users if user > new]:
                user.replace_input_with(old, new)
        self._sweep([*self._made, *(old for old, _ in pairs)])

    # New nodes

    def _describe(self, argument: Any) -> Any:
        """It can be a key, which a symbolic size cannot."""
        value = argument.meta["val"] if type(argument) is Node else argument
        if known := self._descriptions.get(id(value)):
            return known[0]
        if isinstance(value, (list, tuple)):
            return tuple(map(self._describe, value))
        if isinstance(value, dict):
            return (*value, *map(self._describe, value.values()))
        if isinstance(value, torch.Tensor):
            key = value.dtype, value.device, sizes_key((*value.shape, *value.stride()))
            return self._descriptions.setdefault(id(value), (key, value))[0]
        return expression(value) if isinstance(value, torch.SymInt) else repr(value)

    def _bring(self, node: Node) -> Node:
        """C moves the nodes that it knows. Sizes, and the items of tuples, follow here."""
        if node > self._anchor:
            for operand in node.all_input_nodes:
                self._bring(operand)
            self._anchor.prepend(node)
        return node

    def _add(self, target: Callable[..., Any], args: Any, kwargs: Any, value: Any) -> Node:
        with self._graph.inserting_before(self._anchor):  # FX is slow to make up a name
            node = self._graph.create_node("call_function", target, args, kwargs, target.__name__)
        self._made[node] = None
        known = self._model.meta
        node.meta.update({key: known[key] for key in _INHERITED if key in known}, val=value)
        if "tensor_meta" in known and isinstance(value, torch.Tensor):
            key = self._describe(value), value.requires_grad
            if key not in self._metadata:
                self._metadata[key] = tensor_metadata(value)
            node.meta["tensor_meta"] = self._metadata[key]
        return node

    def _emit(self, target: Callable[..., Any], *args: Any, **kwargs: Any) -> Node:
        return self._add(target, args, kwargs, fake.evaluate(self._mode, target, args, kwargs))

    def _renew(self, template: Any, result: int) -> Any:
        """The old value serves where it can, since the values of its views lie in its memory."""
        if result not in self._used:
            return template
        old = self._replaced.get(result)
        is_alike = old is not None and self._describe(old) == self._describe(template)
        return old if is_alike else fake.fresh(template)

    def _call(self, target: Callable[..., Any], args: Any, kwargs: Any) -> list[Node]:
        """Every layer makes the same call, and running it on fake tensors is slow."""
        key = id(target), self._describe((args, kwargs))
        if key not in self._values:
            self._values[key] = fake.evaluate(self._mode, target, args, kwargs)
        template = self._values[key]
        if isinstance(template, torch.Tensor):
            return [self._add(target, args, kwargs, self._renew(template, 0))]
        values = list(template or ())
        kept = [index for index, value in enumerate(values) if isinstance(value, torch.Tensor)]
        for result, index in enumerate(kept):
            values[index] = self._renew(values[index], result)
        node = self._add(target, args, kwargs, tuple(values))
        return [
            self._add(operator.getitem, (node, i), {}, values[i]) if result in self._used else node
            for result, i in enumerate(kept)  # the call holds the place of an unused result
        ]

    def _call_operator(self, target: OpOverload, given: dict[str, Any]) -> list[Node]:
        written = calls.written_parameters(target)
        if written:
            return self._call_wrapped(target, given, written)
        args, kwargs = calls.split(target, given)
        returns = schema(target).returns if target.is_view else []
        if len(returns) == 1 and "List" not in str(returns[0].type):
            return [self._emit(target, *args, **kwargs)]
        return self._call(target, args, kwargs)

    def _call_wrapped(
        self, target: OpOverload, given: dict[str, Any], written: list[str]
    ) -> list[Node]:
        """In the wrapper that the graph has already, if it has the older one."""
        older, newer = (getattr(torch.ops.higher_order, name) for name in calls.WRAPPERS)
        if self._graph.find_nodes(op="call_function", target=older, sort=False):
            return self._call(older, (target,), given)
        bases: list[Node] = []
        for name in written:
            base = given.pop(name, None)
            given[f"_{name}_base_index"] = None if base is None else len(bases)
            bases += [] if base is None else [base]
        return self._call(newer, (target,), given | {"_all_bases": bases})

    def _take(self, step: dict[str, Any]) -> None:
        places = self._written.nodes
        self._anchor = places[step["before"]]
        if "move" in step:
            self._results.append([self._bring(places[step["move"]])])
            return
        self._model = places[step["for"]]
        name = step["operator"]
        arguments = [(key, calls.decode(each, self._operand)) for key, each in step["arguments"]]
        spelled = spell(name, self._emit, self._written.device, [each for _, each in arguments])
        if spelled is not None:
            self._results.append(spelled if isinstance(spelled, list) else [spelled])
            return
        try:
            self._results.append(self._call_fused(step, arguments))
        except Exception as error:
            if not is_vendors(name):
                raise
            reason = (str(error).splitlines() or [type(error).__name__])[0]
            if isinstance(error, UnsupportedOperatorException):
                reason = "it has no fake implementation"
            elif (found := self._host.find(name)) and (written := calls.written_parameters(found)):
                reason += f", and it writes to {', '.join(written)}"
            raise Unfit(name, f"{name} does not fit: {reason}") from error

    def _contiguous(self, operand: Node) -> Node:
        value = nodes.value(operand)
        if not isinstance(value, torch.Tensor) or self._strides.is_contiguous(operand):
            return operand
        return self._emit(aten.clone.default, operand, memory_format=torch.contiguous_format)

    def _call_fused(self, step: dict[str, Any], arguments: list[Any]) -> list[Node]:
        name, declared = step["operator"], step["results"]
        target = self._host.require(name if "." in name else f"tensorweld.{name}")
        if "." not in name and len(declared) > len(schema(target).returns):
            if len(declared) - 1 in self._used:  # a quantising norm gives the norm only on request
                target = target.overloadpacket.with_norm
                arguments.append(("return_norm", True))
            else:
                declared = declared[:-1]
        given = calls.bind(target, arguments)
        if name == "all_gather":  # its blocks may be uneven
            given["size"] = calls.decode(declared[0]["shape"][given["dim"]], self._operand)
        if self._written.groups:
            self._written.groups.restore(target, given, self._written.device)
        if is_vendors(name) and not step.get("strided"):
            given = dict(map_arg(given, self._contiguous))
        results = self._call_operator(target, given)
        _check_results(name, results, declared, self._used)
        return results

    # References

    def _resolve(self, reference: dict[str, Any]) -> Node:
        if "step" in reference:
            return self._results[int(reference["step"])][int(reference["result"])]
        for found in self._written.nodes_of(reference["tensor"]):
            return found
        node, index = self._written.find(reference["tensor"])
        anchor, self._anchor = self._anchor, node.next
        item = self._add(operator.getitem, (node, index), {}, node.meta["val"][index])
        self._anchor = anchor
        return item

    def _operand(self, reference: dict[str, Any]) -> Any:
        if "size" in reference:
            return work_out(reference["size"], self._symbol, self._emit)
        return self._bring(self._resolve(reference))

    def _symbol(self, name: str) -> Node:
        """From the first node that shows it."""
        if name in self._symbols:
            return self._symbols[name]
        symbol = next(key for key, own in self._written.symbols.items() if own == name)
        for node in self._graph.nodes:
            value = node.meta.get("val")
            if isinstance(value, torch.SymInt) and expression(value) == symbol:
                if node.op == "placeholder":
                    self._symbols[name] = node
                return self._bring(node)
            for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) else ()):
                if expression(size) == symbol:
                    return self._add(aten.sym_size.int, (self._bring(node), axis), {}, size)
        raise NotImplementedError(
            f"a fusion needs the size {symbol}, which no node of the graph has"
        )

    # Old nodes

    def _needing_copies(self, pairs: list[tuple[Node, Node]]) -> set[Node]:
        """What is returned or written to must not come to share memory that was its own."""
        exposed = self._written.exposed
        claims = Counter(_base(new) for _, new in pairs)
        returned: set[Node] = set()
        copied = set()
        for old, new in pairs:
            base = _base(new)
            is_fresh = base in self._made
            if base in exposed or (old in exposed and (claims[base] > 1 or not is_fresh)):
                copied.add(old)
            elif _escapes(old):
                copied.update([old] if base in returned or not is_fresh else [])
                returned.add(base)
        return copied

    def _fit(self, old: Node, new: Node, needs_copy: bool) -> Node:
        """Its users rely on the old node's strides."""
        was, now = old.meta["val"], new.meta["val"]
        if not needs_copy and (was is now or _layout(was) == _layout(now)):
            return new
        order = nodes.dense_order(was) or sorted(
            range(was.dim()), key=lambda axis: -nodes.example(was.stride(axis))
        )
        if not needs_copy and order == nodes.dense_order(now):
            return new
        self._anchor, self._model = max(old, new.next), old
        in_order = order == sorted(order)
        new = new if in_order else self._emit(aten.permute.default, new, order)
        new = self._emit(aten.clone.default, new, memory_format=torch.contiguous_format)
        inverse = [order.index(axis) for axis in range(len(order))]
        return new if in_order else self._emit(aten.permute.default, new, inverse)

    def _release(self, node: Node) -> bool:
        """Whether nothing needs the node, once it is rid of users that need only its type."""
        for user in node.users:
            if user.users if nodes.is_item(user) else not only_observes(user.target):
                return False
        for user in list(node.users):
            if user.users:
                self._anchor = self._model = user
                size = work_out(self._written.names.get(user, "0"), self._symbol, self._emit)
                if not isinstance(size, Node) or node in size.all_input_nodes:
                    return False
                user.replace_all_uses_with(size)
            self._graph.erase_node(user)
        return True

    def _sweep(self, pending: list[Node]) -> None:
        """Erases what has lost its users. A node that never had any is the user's own business."""
        pinned = self._written.pinned
        while pending:
            node = pending.pop()
            if is_erased(node) or node.op != "call_function" or node in pinned:
                continue
            if not node.users or self._release(node):
                pending += node.all_input_nodes
                self._graph.erase_node(node)


def _has_type(value: torch.Tensor, declared: dict[str, Any]) -> bool:
    if value.dtype not in DTYPE_CODES:  # the IR has no type for it
        return (declared["dtype"], declared["shape"]) == ("f64", [])
    sizes = zip(value.shape, declared["shape"], strict=False)
    return (
        value.dtype == DTYPES_BY_NAME[declared["dtype"]]
        and value.dim() == len(declared["shape"])
        and all(type(size) is not int or expression(own) == size for own, size in sizes)
    )


def _check_results(name: str, results: list[Node], declared: list[Any], used: set[int]) -> None:
    """C takes a rule's word for what a foreign operator returns."""
    made = (nodes.parent(node) if nodes.is_item(node) else node for node in results[:1])
    values = [value for node in made for value in nodes.tensors_of(node)]
    if len(values) == len(declared) and all(_has_type(values[i], declared[i]) for i in used):
        return
    given = ", ".join(f"{value.dtype} {list(value.shape)}" for value in values)
    needed = ", ".join(f"{DTYPES_BY_NAME[each['dtype']]} {each['shape']}" for each in declared)
    raise ValueError(
        f"{name} returns {given or 'nothing'}, but the rule that calls it needs {needed}"
    )
