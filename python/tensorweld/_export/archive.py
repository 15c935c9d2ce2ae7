"""A traced step as a torch.export archive."""

import functools
import io
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, BinaryIO, cast

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    TensorArgument,
)
from torch.fx import Node

from .._files.rounding import LIFTED_CONSTANT
from .._fx import nodes
from .._storage import replacing
from .._torch import FakeTensorMode, TrainingIRVerifier, ValueRanges, int_oo, pytree
from .step import Exported


def _described(tensor: torch.Tensor, fakes: FakeTensorMode) -> torch.Tensor:
    """PyTorch saves a fake tensor as a description, with an empty member."""
    with fakes:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake


def _lift_constants(step: Exported, before: Node) -> dict[str, tuple[Node, torch.Tensor]]:
    """An exported program takes the tensors that the model's code makes as inputs."""
    graph, lifted = step.trace.module.graph, {}
    for number, node in enumerate(graph.find_nodes(op="get_attr")):
        with graph.inserting_before(before):
            placeholder = graph.placeholder(f"c_constant_{number}")
        placeholder.meta["val"] = node.meta["val"]
        lifted[f"{LIFTED_CONSTANT}{number}"] = placeholder, getattr(step.trace.module, node.target)
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
    return lifted


@functools.cache
def _as_imported(path: str) -> str:
    """From its package on, so that a file says nothing of the machine that made it."""
    roots = [root for root in sys.path if os.path.isabs(root) and Path(path).is_relative_to(root)]
    return os.path.relpath(path, max(roots, key=len)) if roots else os.path.basename(path)


def _keep_only_sources(step: Exported) -> None:
    """Whole stack traces would be most of the file's JSON."""
    for node in step.trace.module.graph.nodes:
        path, _, line = (nodes.source_of(node) or "").rpartition(":")
        node.meta = {"val": nodes.value(node)} if "val" in node.meta else {}
        if path:
            node.meta["stack_trace"] = f'File "{_as_imported(path)}", line {line}'


def exported_program(model: Any, step: Exported, left_out: Collection[str] = ()) -> ExportedProgram:
    """The step's graph is one already, but for its signature, so nothing is traced again. The
    weights that are `left_out` are only described."""
    facts, graph = step.trace.facts, step.trace.module.graph
    for symbol, (name, _) in step.labels.items():
        if not symbol.is_Symbol or any(g.is_Equality and g.has(symbol) for g in facts.guards):
            raise ValueError(f"the model's code fixes the size '{name}', so it cannot be exported")

    given = step.placeholders[len(step.held) :]
    fakes, by_id = FakeTensorMode(), dict[int, torch.Tensor]()

    def stored(name: str, tensor: torch.Tensor) -> torch.Tensor:
        is_described = tensor.is_meta or name in left_out
        return by_id.setdefault(id(tensor), _described(tensor, fakes) if is_described else tensor)

    state, specs = {}, []
    # A signature lists the parameters first, and then the buffers and the constants.
    held = zip(step.placeholders, step.names, step.held, strict=False)
    for node, name, tensor in sorted(held, key=lambda each: each[0] not in step.trace.weights):
        given[0].prepend(node)
        state[name] = stored(name, tensor)
        kind = InputKind.PARAMETER if node in step.trace.weights else InputKind.BUFFER
        persistent = True if kind == InputKind.BUFFER else None
        specs.append(InputSpec(kind, TensorArgument(node.name), name, persistent))
    lifted = _lift_constants(step, given[0])
    for name, (node, _) in lifted.items():
        specs.append(InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name))
    specs += [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in given]

    _keep_only_sources(step)
    (result,) = graph.output_node().all_input_nodes
    graph.output_node().args = ((result,),)
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(result.name), None)]
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure((tuple(given), {})),
        out_spec=pytree.tree_structure({step.output: result}),
        forward_arg_names=[node.name for node in given],
    )
    example = tuple(step.first_inputs(torch.zeros(1, 1, dtype=torch.int64)))
    return ExportedProgram(
        root={},
        graph=graph,
        graph_signature=ExportGraphSignature(specs, outputs),
        state_dict=state,
        range_constraints={symbol: ValueRanges(1, int_oo) for symbol in step.labels},
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=None if left_out else (example, {}),  # a pickle, which only PyTorch reads
        constants={name: stored(name, tensor) for name, (_, tensor) in lifted.items()},
        verifiers=[TrainingIRVerifier],  # as torch.export has it: it allows the writes to the cache
    )


class _GuardedFile(io.RawIOBase):
    """Keeps a failure for later: PyTorch's writer aborts the process if a write raises."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._failure: BaseException | None = None

    def writable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return 0  # the writer only appends, and at last rewinds

    def write(self, data: Any) -> int:
        try:
            if not self._failure:
                self._file.write(data)
        except BaseException as failure:
            self._failure = failure
        return len(data)

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure


def save(program: ExportedProgram, extra_files: Mapping[str, str], path: str) -> None:
    """The file is replaced whole, or not at all. Whoever has the old one mapped keeps it."""
    target = Path(path).resolve()
    try:
        with replacing(target) as partial, open(partial, "xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            guarded = _GuardedFile(file)
            torch.export.save(program, cast(BinaryIO, guarded), extra_files=dict(extra_files))
            guarded.raise_failure()
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
