"""A pattern and its replacement, traced for whatever types and numbers C finds them with."""

import inspect
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

from .._fx.calls import decode
from .._fx.for_rewriting import RESERVED, GraphText
from .._fx.sizes import symbols_in, work_out
from .._fx.text import DTYPES_BY_NAME, constant_text
from .._torch import (
    ConstantSource,
    FakeTensorMode,
    dispatch_functionalize,
    inductors_decompositions,
    is_inside_inductor,
    outside_tracing,
    pytree,
    without_fake_errors,
    without_modes,
)

# The graph that C is at work on, for the functions that it calls back.
current_graph: ContextVar[GraphText | None] = ContextVar("current_graph", default=None)

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


@dataclass
class Match(Mapping[str, Any]):
    """What `extra_check` gets. It maps each of the pattern's parameters to its FX node or its
    number. `nodes` has the last FX node of each matched operator, the root first."""

    kwargs: dict[str, Any]
    nodes: list[Node]

    def __getitem__(self, name: str) -> Any:
        return self.kwargs[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.kwargs)

    def __len__(self) -> int:
        return len(self.kwargs)

    def output_node(self) -> Node:
        return self.nodes[0]


def _is_number(value: object) -> bool:
    return type(value) in (int, float)


def _as_example(value: float, example: float) -> float:
    """Beside a float tensor, the IR holds 2 as 2.0."""
    return int(value) if type(example) is int and float(value).is_integer() else value


def _bind_examples(
    pattern: Callable[..., Any], inputs: Sequence[Any], scalars: Mapping[str, Any]
) -> dict[str, Any]:
    signature = inspect.signature(pattern)
    names = list(signature.parameters)
    if any(each.kind is each.VAR_POSITIONAL for each in signature.parameters.values()):
        raise TypeError("a pattern names each of its parameters, and takes no *args")
    for name, value in scalars.items():
        if name not in names or not _is_number(value):
            raise TypeError(f"scalar_workaround: '{name}' must be a parameter with a number")
    others = names if len(inputs) == len(names) else [n for n in names if n not in scalars]
    given = dict(zip(others, inputs, strict=False)) | dict(scalars)
    if len(inputs) > len(others):
        raise TypeError(f"there are {len(inputs)} example inputs for the parameters {others}")
    signature.bind(**given)
    return {name: given[name] for name in names if name in given}


def _first_line(error: Exception) -> str:
    return f"{type(error).__name__}: {(str(error).splitlines() or [''])[0]}"


class Replacement:
    """C calls `trace` and `accepts`. Each gives a string for a miss."""

    def __init__(
        self,
        pattern: Callable[..., Any],
        replacement: Callable[..., Any],
        example_inputs: Sequence[Any],
        scalars: Mapping[str, Any],
        extra_check: Callable[..., Any] | None,
        decompositions: Any = None,
    ) -> None:
        self._pattern, self._replacement, self._extra_check = pattern, replacement, extra_check
        self._decompositions = decompositions
        self._examples = _bind_examples(pattern, example_inputs, scalars)
        self._aliases = {  # the names in the IR
            name: name
            if re.fullmatch(r"\w+", name, re.ASCII) and name not in RESERVED
            else f"p{i}_"
            for i, name in enumerate(self._examples)
        }
        self._tensors = [n for n, value in self._examples.items() if torch.is_tensor(value)]
        self._graphs: dict[str, Graph] = {}  # of the patterns, by their arguments
        self._traces: dict[Any, tuple[str, str] | str | None] = {}

        # A float stands out from the pattern's own numbers, and no dtype rounds it.
        self._numbers = {
            name: value if type(value) is int else (141 + 2 * i) / 1024
            for i, (name, value) in enumerate(self._examples.items())
            if _is_number(value)
        }
        self.scalars = [(self._aliases[name], value) for name, value in self._numbers.items()]
        self.patterns = [self._on_examples(pattern, None)]
        self.example = self._on_examples(replacement, None)
        for dtype in (torch.bfloat16, torch.float32):  # their casts differ
            try:
                text = self._on_examples(pattern, dtype)
            except Exception:  # the pattern is not for this dtype
                continue
            self.patterns += [text] if text not in self.patterns else []

    # Tracing

    def _write(self, function: Callable[..., Any], given: dict[str, Any]) -> GraphText:
        parameters = inspect.signature(self._pattern).parameters

        def call(*tensors: torch.Tensor) -> list[torch.Tensor]:
            bound = inspect.signature(self._pattern).bind_partial()
            values = given | dict(zip(self._tensors, tensors, strict=True))
            bound.arguments.update((name, values[name]) for name in parameters if name in values)
            returned = function(*bound.args, **bound.kwargs)
            return [each for each in pytree.tree_leaves(returned) if isinstance(each, torch.Tensor)]

        lowered = function is self._replacement and is_inside_inductor()
        table = inductors_decompositions() if lowered else self._decompositions
        with outside_tracing(), without_modes(), torch.no_grad():
            trace = make_fx(dispatch_functionalize(call), table, "symbolic")
            graph = trace(*(given[name] for name in self._tensors)).graph
        graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
        if graph.find_nodes(op="get_attr"):
            raise ValueError("it holds a constant tensor: make that a parameter, or use torch.full")
        inputs = graph.find_nodes(op="placeholder")
        names = {
            node: self._aliases[name] for node, name in zip(inputs, self._tensors, strict=True)
        }
        return GraphText(graph, names)

    def _on_examples(self, function: Callable[..., Any], dtype: torch.dtype | None) -> str:
        first = next((self._examples[name].dtype for name in self._tensors), None)
        given: dict[str, Any] = self._examples | self._numbers
        with without_modes(), FakeTensorMode(shape_env=ShapeEnv()):
            for name in self._tensors:
                own = given[name].dtype
                chosen = dtype if dtype and own == first and own in _FLOATS else own
                given[name] = torch.empty(
                    given[name].shape, dtype=chosen, device=given[name].device
                )
        return self._write(function, given).text

    def _instance(self, arguments: str, device: torch.device) -> dict[str, Any] | None:
        """The parameters' values, with fake tensors. None if one is bound to the wrong kind."""
        bound = json.loads(arguments)
        types = {name: bound[self._aliases[name]] for name in self._tensors}
        given = dict(self._examples)
        for name in self._numbers:
            value = decode(bound[self._aliases[name]], lambda _: None)
            if not _is_number(value):
                return None
            given[name] = _as_example(value, given[name])
        if not all(isinstance(each, dict) and "shape" in each for each in types.values()):
            return None

        shapes = ShapeEnv()
        texts = [s["size"] for each in types.values() for s in each["shape"] if type(s) is dict]
        symbols: dict[str, Any] = {}
        for text in sorted(texts, key=lambda text: not text.isidentifier()):
            if (text not in symbols and not symbols_in(text) <= symbols.keys()) or "block" in text:
                hint, source = 24 * (len(symbols) + 5), ConstantSource(f"size{len(symbols)}")
                symbol = shapes.create_symbol(hint, source, DimDynamic.DYNAMIC)
                symbols.setdefault(text, shapes.create_symintnode(symbol, hint=hint))

        def size_of(size: Any) -> Any:
            if type(size) is int:
                return size
            text = size["size"]
            return symbols[text] if text in symbols else work_out(text, symbols.__getitem__)

        with without_modes(), FakeTensorMode(shape_env=shapes):
            for name, each in types.items():
                shape, dtype = list(map(size_of, each["shape"])), DTYPES_BY_NAME[each["dtype"]]
                given[name] = torch.empty(shape, dtype=dtype, device=device)
        return given

    def _trace(self, arguments: str, device: torch.device) -> tuple[str, str] | str | None:
        given = self._instance(arguments, device)
        if given is None:
            return None
        try:
            pattern = self._write(self._pattern, given)
        except Exception:  # then the graph does not hold the pattern
            return None
        self._graphs[arguments] = pattern.graph
        try:
            return pattern.text, self._write(self._replacement, given).text
        except Exception as error:
            types = ", ".join(
                f"{name} {constant_text(given[name].dtype)}{list(given[name].shape)}"
                for name in self._tensors
            )
            return f"for {types}, the replacement raises {_first_line(error)}"

    def trace(self, arguments: str) -> tuple[str, str] | str | None:
        written = current_graph.get()
        device = written.device if written else torch.device("cpu")
        key = arguments, device, is_inside_inductor()
        if key not in self._traces:
            with without_fake_errors():
                self._traces[key] = self._trace(arguments, device)
        return self._traces[key]

    # The user's own condition

    def _match(self, arguments: str, described: dict[str, Any]) -> Match:
        """The traced pattern stands in for a tensor that has no node, as under `check`."""
        written, traced = current_graph.get(), self._graphs[arguments]
        bound = json.loads(arguments)
        given = dict(self._examples)
        for name in self._numbers:
            value = decode(bound[self._aliases[name]], lambda _: None)
            given[name] = _as_example(value, given[name])
        given.update(zip(self._tensors, traced.find_nodes(op="placeholder"), strict=True))
        if written is None:
            for name, strides in zip(self._tensors, described.get("strides", ()), strict=False):
                value, given[name] = given[name].meta["val"], Graph().placeholder(name)
                given[name].meta["val"] = value.new_empty_strided(value.shape, strides)
            return Match(given, [n for n in reversed(traced.nodes) if n.op == "call_function"])
        for name in self._tensors:
            label = described["inputs"][self._aliases[name]]["tensor"]
            given[name] = next(iter(written.nodes_of(label) if label else ()), given[name])
        return Match(given, [written.nodes[position] for position in described["nodes"]])

    def accepts(self, arguments: str, described: str) -> bool | str:
        if self._extra_check is None:
            return True
        match = self._match(arguments, json.loads(described))
        wanted = inspect.signature(self._extra_check).parameters
        named = [name for name, each in wanted.items() if each.kind is not each.VAR_KEYWORD]
        if len(named) < len(wanted) and match.keys() >= set(named):
            accepted = self._extra_check(**match)
        elif match.keys() >= set(named):
            accepted = self._extra_check(**{name: match[name] for name in named})
        else:
            accepted = self._extra_check(match)
        return bool(accepted) or "its extra_check returned False"
