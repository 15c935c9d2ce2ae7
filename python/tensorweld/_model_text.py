"""A model's step as IR text, from its configuration alone: no weights are read or made."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ._graph import Partition
from ._trace import SIZE_NAMES, TRACED_SIZES, StepForm, find_cache_layout, trace_step
from ._translate import Known

_EXAMPLE_SIZES = (1, 128, 1024)


def model_text(name_or_folder: str) -> str:
    config = AutoConfig.from_pretrained(name_or_folder)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=config.dtype or torch.bfloat16)
    form = StepForm("input_ids", torch.int64, (), positions=True, last_logits_only=True)
    with torch.no_grad():
        layout = find_cache_layout(model.eval(), form)
    trace = trace_step(model, form, layout, TRACED_SIZES, with_sources=True)

    labels = dict(
        zip(trace.facts.symbols, zip(SIZE_NAMES, _EXAMPLE_SIZES, strict=True), strict=True)
    )
    partition = Partition(trace.module.graph, Known(trace.weights, labels=labels))
    partition.finish()
    if len(partition.steps) != 1 or not partition.segments:
        raise ValueError(f"{name_or_folder} has operators that IR text cannot express")
    return partition.segments[0].text
