"""A decoder's traced step on disk, so that a later start need not trace it again.

The file is gzipped JSON: the IR text, its guards, and where each of its inputs comes from.
"""

import dataclasses
import gzip
import json
import operator
import warnings
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch.fx import GraphModule, Node

from .._fx.size_guards import Guard
from .._fx.text import DTYPE_CODES, DTYPES
from .._runtime.engine import Engine
from .._runtime.graph import Partition, ProgramCall, ProgramText
from .._storage import cache_folder, keep_newest, replacing

_FORMAT = "tensorweld step 1"
_MOST_FILES = 512

Run = Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]
BoundRun = Callable[[Sequence[torch.Tensor], bool], Sequence[torch.Tensor]]


def _path(key: str) -> Path:
    return cache_folder("steps") / f"{key}.json.gz"


def _origin(node: Node, module: GraphModule, placeholders: dict[Node, int]) -> Any:
    """Of a program's input: one of the graph's, or a literal of the model's code; or None."""
    if node in placeholders:
        return placeholders[node]
    if node.op == "get_attr" and all("lift_fresh" in str(user.target) for user in node.users):
        literal = operator.attrgetter(str(node.target))(module)
        if not literal.is_complex():
            return [DTYPE_CODES[literal.dtype], literal.shape, literal.flatten().tolist()]
    return None


def _literal(code: int, shape: list[int], values: list[float]) -> torch.Tensor:
    return torch.tensor(values, dtype=DTYPES[code], device="cpu").view(shape)


@dataclasses.dataclass
class StoredStep:
    program: ProgramText
    inputs: list[Any]
    outputs: list[int]  # for each of the graph's, the program's
    guards: list[Guard]

    @classmethod
    def of(
        cls, module: GraphModule, partition: Partition, guards: list[Guard]
    ) -> "StoredStep | None":
        """None unless the graph is one program, with nothing for PyTorch to do round it."""
        if len(partition.steps) != 1 or not partition.segments or partition.checks:
            return None
        segment = partition.segments[0]
        placeholders = {node: i for i, node in enumerate(module.graph.find_nodes(op="placeholder"))}
        inputs = [_origin(node, module, placeholders) for node in segment.inputs]
        results = cast(list[Node], module.graph.output_node().args[0])
        if None in inputs or not set(results) <= set(segment.outputs) - partition.peeled:
            return None
        outputs = [segment.outputs.index(node) for node in results]
        return cls(segment.program_text(), inputs, outputs, guards)

    @classmethod
    def load(cls, key: str) -> "StoredStep | None":
        """None if the file is missing or damaged."""
        try:
            fields = json.loads(gzip.decompress(_path(key).read_bytes()))
            if fields.pop("format") != _FORMAT:
                return None
            return cls(**fields | {"program": ProgramText(**fields["program"])})
        except (OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):
            return None

    def save(self, key: str) -> None:
        text = json.dumps({"format": _FORMAT} | dataclasses.asdict(self))
        try:
            with replacing(_path(key)) as partial:
                partial.write_bytes(gzip.compress(text.encode(), compresslevel=1))
            keep_newest(_path(key).parent, _MOST_FILES)
        except OSError as error:
            warnings.warn(
                f"tensorweld cannot keep its trace, so each start will trace again: {error}",
                stacklevel=2,
            )


class StoredGraph:
    """Takes the graph's inputs and returns its outputs, as a CompiledGraph does."""

    def __init__(self, step: StoredStep, engine: Engine, calls: Sequence[Node] = ()) -> None:
        self._call, self._outputs = ProgramCall(step.program, engine, calls), step.outputs
        self._literals = [_literal(*each) for each in step.inputs if isinstance(each, list)]
        places = iter(range(-len(self._literals), 0))
        self._inputs = [next(places) if isinstance(each, list) else each for each in step.inputs]
        self.needs_nodes = self._call.needs_nodes

    def _program_inputs(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return list(map([*inputs, *self._literals].__getitem__, self._inputs))

    def __call__(self, inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        results = self._call.run(*self._program_inputs(inputs))
        return [results[index] for index in self._outputs]

    def bind(self, inputs: Sequence[torch.Tensor], varying: range) -> BoundRun:
        """The graph as a function of some of its inputs, and of whether to check the weights. The
        caller keeps the other inputs alive."""
        rerun = self._call.bind(self._program_inputs(inputs))
        places = [
            (i, each - varying.start) for i, each in enumerate(self._inputs) if each in varying
        ]

        def run(given: Sequence[torch.Tensor], guarded: bool) -> list[torch.Tensor]:
            results = rerun([(index, given[place]) for index, place in places], guarded)
            return [results[index] for index in self._outputs]

        return run
