"""A traced step as a torch.export archive, with what tensorweld adds to one."""

import io
import json
import os
from collections.abc import Mapping
from typing import Any, BinaryIO, cast

import sympy  # type: ignore[import-untyped]
import torch
from torch._export.verifier import TrainingIRVerifier
from torch._subclasses import FakeTensorMode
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
from torch.utils import _pytree as pytree
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from . import _fx
from ._model_text import Step
from ._trace import SIZE_NAMES

METADATA, METADATA_VERSION = "tensorweld.json", 1


def _stored(tensor: torch.Tensor, fakes: FakeTensorMode) -> torch.Tensor:
    """PyTorch saves a fake tensor as a description, with an empty member."""
    if not tensor.is_meta:
        return tensor
    with fakes:
        fake = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        return torch.nn.Parameter(fake, requires_grad=False) if is_parameter else fake


def _lift_constants(step: Step, before: Node) -> dict[str, tuple[Node, torch.Tensor]]:
    """An exported program takes the tensors that the model's code makes as inputs."""
    graph, lifted = step.trace.module.graph, {}
    for number, node in enumerate(graph.find_nodes(op="get_attr")):
        with graph.inserting_before(before):
            placeholder = graph.placeholder(f"c_constant_{number}")
        placeholder.meta["val"] = node.meta["val"]
        lifted[f"constant_{number}"] = placeholder, getattr(step.trace.module, node.target)
        node.replace_all_uses_with(placeholder)
        graph.erase_node(node)
    return lifted


def _keep_only_sources(step: Step) -> None:
    """Whole stack traces would be most of the file's JSON."""
    for node in step.trace.module.graph.nodes:
        path, _, line = (_fx.source_of(node) or "").rpartition(":")
        node.meta = {"val": _fx.value(node)} if "val" in node.meta else {}
        if path:
            node.meta["stack_trace"] = f'File "{path}", line {line}'


def exported_program(model: Any, step: Step) -> ExportedProgram:
    """The step's graph is one already, but for its signature, so nothing is traced again."""
    facts, graph = step.trace.facts, step.trace.module.graph
    for name, symbol in zip(SIZE_NAMES, facts.symbols, strict=True):
        if not symbol.is_Symbol or any(g.is_Equality and g.has(symbol) for g in facts.guards):
            raise ValueError(f"the model's code fixes the size '{name}', so it cannot be exported")
    if facts.output_fields != ["logits"]:
        raise ValueError(f"the model returns more than logits: {', '.join(facts.output_fields)}")

    names = [
        f"{path}.{name}".lstrip(".")
        for path, each in model.named_modules()
        for name, tensor in [*each._parameters.items(), *each._buffers.items()]
        if tensor is not None
    ]
    given = step.placeholders[len(names) :]
    fakes, twins = FakeTensorMode(), dict[int, torch.Tensor]()
    state, specs = {}, []
    # A signature lists the parameters first, and then the buffers and the constants.
    held = zip(step.placeholders, names, step.held, strict=False)
    for node, name, tensor in sorted(held, key=lambda each: each[0] not in step.trace.weights):
        given[0].prepend(node)
        state[name] = twins.setdefault(id(tensor), _stored(tensor, fakes))
        kind = InputKind.PARAMETER if node in step.trace.weights else InputKind.BUFFER
        persistent = True if kind == InputKind.BUFFER else None
        specs.append(InputSpec(kind, TensorArgument(node.name), name, persistent))
    lifted = _lift_constants(step, given[0])
    for name, (node, _) in lifted.items():
        specs.append(InputSpec(InputKind.CONSTANT_TENSOR, TensorArgument(node.name), name))
    specs += [InputSpec(InputKind.USER_INPUT, TensorArgument(node.name), None) for node in given]

    _keep_only_sources(step)
    (logits,) = graph.output_node().all_input_nodes
    graph.output_node().args = ((logits,),)
    outputs = [OutputSpec(OutputKind.USER_OUTPUT, TensorArgument(logits.name), None)]
    call = ModuleCallSignature(
        inputs=[],
        outputs=[],
        in_spec=pytree.tree_structure((tuple(given), {})),
        out_spec=pytree.tree_structure({"logits": logits}),
        forward_arg_names=[node.name for node in given],
    )
    return ExportedProgram(
        root={},
        graph=graph,
        graph_signature=ExportGraphSignature(specs, outputs),
        state_dict=state,
        range_constraints={symbol: ValueRanges(1, int_oo) for symbol in facts.symbols},
        module_call_graph=[ModuleCallEntry("", call)],
        example_inputs=(tuple(step.first_inputs(torch.zeros(1, 1, dtype=torch.int64))), {}),
        constants={name: _stored(tensor, fakes) for name, (_, tensor) in lifted.items()},
        verifiers=[TrainingIRVerifier],  # as torch.export has it: it allows the writes to the cache
    )


def metadata(model: Any, step: Step) -> str:
    stops = model.generation_config.eos_token_id
    fields = {
        "version": METADATA_VERSION,
        "kind": "decoder",
        "symbols": {str(s): {"name": name, "example": n} for s, (name, n) in step.labels.items()},
        "conditions": [sympy.srepr(guard) for guard in step.trace.facts.guards],
        "stop_tokens": [stops] if isinstance(stops, int) else stops or [],
        "max_length": getattr(model.config.get_text_config(), "max_position_embeddings", 0),
    }
    return json.dumps(fields, indent=2)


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
    target = os.path.realpath(path)
    partial = os.path.join(os.path.dirname(target), f".tensorweld-{os.getpid()}.partial")
    try:
        with open(partial, "xb") as file:
            guarded = _GuardedFile(file)
            torch.export.save(program, cast(BinaryIO, guarded), extra_files=dict(extra_files))
            guarded.raise_failure()
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, target)
    except OSError as error:
        raise OSError(f"cannot write {path}: {error.strerror}") from None
    finally:
        if os.path.exists(partial):
            os.unlink(partial)
