"""The fast path of a Transformers encoder: one traced graph for all batches and lengths."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .._runtime.engine import Engine, continuing_cache
from .encoder_trace import EncoderForm, unflattened
from .fast_path import HasManySizes, LeavesFastPath, positional_names
from .studied import Studied
from .traces import FormTraces

_MASK = "attention_mask"
_PER_TOKEN = ("input_ids", _MASK, "token_type_ids", "position_ids", "langs")
_RANKS = dict.fromkeys(_PER_TOKEN, 2) | {"inputs_embeds": 3}
_OF_ONE_SIZE = ("input_features", "pixel_values")  # as a rule
_MOST_SIZES = 2

Run = Callable[[list[Tensor]], dict[str, Tensor]]


def _lengths(mask: Tensor) -> list[int] | None:
    """None unless each row is tokens and then padding, and there is some."""
    lengths = (mask != 0).sum(1)
    is_plain = torch.equal(mask, (torch.arange(mask.shape[1]) < lengths[:, None]).to(mask.dtype))
    return lengths.tolist() if is_plain and 0 < lengths.min() < mask.shape[1] else None


def _can_unpad(traces: FormTraces, form: EncoderForm) -> bool:
    """Whether each output has a row for each sequence, and tokens only along its second axis."""
    batch, tokens = form.first_sizes
    shapes = traces.outputs.shapes.values()
    has_rows = all(shape[:1] == (batch,) and tokens not in shape[2:] for shape in shapes)
    ranks_tokens = (batch, tokens) in shapes  # a zero at the padding could be the best score
    return has_rows and not ranks_tokens and not form.logits_to_keep  # of the last columns


def _run_unpadded(
    run: Run, traces: FormTraces, inputs: list[Tensor], lengths: list[int]
) -> dict[str, Tensor]:
    """The sequences of each length run together. Results at the padding are zeros."""
    whole: dict[str, Tensor] = {}
    for number, length in enumerate(dict.fromkeys(lengths)):
        rows = torch.tensor([row for row, own in enumerate(lengths) if own == length])
        with continuing_cache(number > 0):  # the weights have just been checked
            parts = run([each[rows, :length] for each in inputs])
        for name, part in parts.items():
            leading = inputs[0].shape[: 1 + traces.is_per_token(name)]
            if name not in whole:
                whole[name] = part.new_zeros(*leading, *part.shape[len(leading) :])
            (whole[name][:, :length] if len(leading) > 1 else whole[name])[rows] = part
    return whole


class Encoder(Studied):
    def __init__(self, model: Any, engine: Engine, with_sources: bool, skips_padding: bool) -> None:
        super().__init__(model, engine, with_sources)
        self._positional = positional_names(model)
        self._skips_padding = skips_padding
        self._fixed: set[EncoderForm] = set()

    def _form_of(self, tensors: dict[str, Tensor]) -> EncoderForm:
        has_tokens = bool(tensors.keys() & {"input_ids", "inputs_embeds"})
        axes = 1 + has_tokens
        if has_tokens:
            is_known = all(each.dim() == _RANKS.get(name) for name, each in tensors.items())
        else:
            is_known = len(tensors.keys() & _OF_ONE_SIZE) == 1 and tensors.keys() <= {
                *_OF_ONE_SIZE,
                _MASK,
            }
        is_plain = all(
            type(each) is Tensor and each.is_cpu and each.numel() for each in tensors.values()
        )
        if not (
            is_known and is_plain and len({each.shape[:axes] for each in tensors.values()}) == 1
        ):
            raise LeavesFastPath("its arguments are not a plain batch")
        inputs = ((name, each.dtype, tuple(each.shape[axes:])) for name, each in tensors.items())
        form = EncoderForm(tuple(inputs), has_tokens)
        if not has_tokens and form not in self._fixed:
            if len(self._fixed) == _MOST_SIZES:
                raise HasManySizes(f"its inputs have come in more than {_MOST_SIZES} sizes")
            self._fixed.add(form)
        return form

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        named = dict(zip(self._positional, args, strict=False)) | kwargs
        if len(named) != len(args) + len(kwargs):
            raise LeavesFastPath("its arguments do not fit its signature")
        given = {name: value for name, value in sorted(named.items()) if value is not None}
        returns_dict = given.pop("return_dict", self._model.config.return_dict)
        tensors = {name: given.pop(name) for name in list(given) if torch.is_tensor(given[name])}
        form, inputs = self._form_of(tensors), list(tensors.values())
        if "logits_to_keep" in self._positional and given.get("logits_to_keep") == 1:
            form = replace(form, logits_to_keep=given.pop("logits_to_keep"))
        if given.get("output_hidden_states") is True:
            form = replace(form, output_hidden_states=given.pop("output_hidden_states"))
        with self._lock:
            state = self._current_state(True)

        def run(inputs: list[Tensor]) -> dict[str, Tensor]:
            sizes = inputs[0].shape[: len(form.first_sizes)]
            with self._lock:
                graph = traces.graph_for(state, sizes)
            results = graph.run([*state.tensors, *inputs])
            return dict(zip(traces.outputs.shapes, results, strict=True))

        with self._attempt(state, form, inputs):
            with self._lock:
                traces = self._traces_for(state, form, True)
                traces.require_harmless(state, given)
            unpads = self._skips_padding and form.has_tokens and _MASK in tensors
            lengths = _lengths(tensors[_MASK]) if unpads and _can_unpad(traces, form) else None
            with continuing_cache(False):
                fields = _run_unpadded(run, traces, inputs, lengths) if lengths else run(inputs)
        output = traces.outputs.type(**unflattened(fields))
        return output if returns_dict else output.to_tuple()
