"""A model's step as `export` writes it, and as IR text from its configuration alone."""

from typing import Any

import torch
from torch.fx import Node

from ._graph import Partition
from ._hub import Checkpoint
from ._loading import weightless_model
from ._trace import SIZE_NAMES, TRACED_SIZES, StepForm, find_cache_layout, named_tensors, trace_step
from ._translate import Known

EXAMPLE_SIZES = (1, 128, 1024)


class Step:
    """The trace of a step on token ids, with the inputs' names that src/api/decoder.c knows."""

    def __init__(self, model: Any, *, all_logits: bool = False, with_sources: bool = True) -> None:
        form = StepForm("input_ids", torch.int64, (), True, last_logits_only=not all_logits)
        with torch.no_grad():
            self._layout = find_cache_layout(model, form)
        self.trace = trace_step(model, form, self._layout, TRACED_SIZES, with_sources)
        self.held = [table[name] for table, name in named_tensors(model)]
        self.placeholders: list[Node] = self.trace.module.graph.find_nodes(op="placeholder")
        names = ["input_ids", "attention_mask", "past_length", "position_ids"]
        layers = range(sum(token is not None for token in self._layout))
        names += [f"{kind}_{layer}" for layer in layers for kind in ("keys", "values")]
        for node, name in zip(self.placeholders[len(self.held) :], names, strict=True):
            node.name = node.target = node.meta["tensorweld_label"] = name
        labels = zip(SIZE_NAMES, EXAMPLE_SIZES, strict=True)
        self.labels = dict(zip(self.trace.facts.symbols, labels, strict=True))

    def first_inputs(self, ids: torch.Tensor) -> list[torch.Tensor]:
        """All but the model's own tensors, for a prompt on an empty cache."""
        batch, tokens = ids.shape
        mask = (torch.arange(tokens + 1) < tokens).repeat(batch, 1)
        inputs = [ids, mask, torch.tensor(0), torch.arange(tokens).repeat(batch, 1)]
        samples = [tensor for pair in self._layout if pair for tensor in pair]
        shapes = [((batch, t.shape[1], tokens + 1, t.shape[3]), t.dtype) for t in samples]
        return inputs + [torch.zeros(shape, dtype=dtype) for shape, dtype in shapes]


def model_text(checkpoint: Checkpoint, dtype: str = "auto") -> str:
    """No weights are read or made."""
    step = Step(weightless_model(checkpoint, getattr(torch, dtype, dtype)))
    partition = Partition(step.trace.module.graph, Known(step.trace.weights, labels=step.labels))
    partition.finish()
    if len(partition.steps) != 1 or not partition.segments:
        raise ValueError("the model has operators that IR text cannot express")
    return partition.segments[0].text
