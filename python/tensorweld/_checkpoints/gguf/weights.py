"""Giving a model that has no storage the tensors of a GGUF file, as narrow as they are there.

Each of the model's tensors is taken from the file, and each of the file's must be taken.
"""

from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor, nn
from transformers.modeling_gguf_pytorch_utils import TENSOR_PROCESSORS, TensorProcessor
from transformers.pytorch_utils import Conv1D

from ..compressed import assign, compute_buffers
from ..narrow_layers import HalfLinear, narrow_embedding
from ..quant_experts import QuantExperts, parts_of, projections_of
from ..quant_linear import InputQuantiser, QuantLinear
from . import blocks
from .architectures import architecture_of
from .blocks import FLOAT_KINDS, FORMATS, Quantised
from .container import File, Stored
from .settings import LONG_ROPE, ROPE_DIVISORS

_ACTIVATIONS = InputQuantiser("int8", group_size=32)  # as in llama.cpp


def _half_dtype(file: File, kind: str) -> torch.dtype:
    is_f16 = kind == "F16" and not architecture_of(file)[1].overflows_f16
    return torch.float16 if is_f16 else torch.bfloat16


def auto_dtype(file: File) -> torch.dtype:
    """That of a file of floats. Between quantised layers, llama.cpp keeps fp32."""
    kinds = {each.kind for each in file.tensors.values()} - {"F32"}
    return _half_dtype(file, *kinds) if kinds in ({"F16"}, {"BF16"}) else torch.float32


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


class _Source:
    """The file's tensors that have not been taken yet, by the model's names for them."""

    def __init__(self, file: File, model: Any, with_data: bool) -> None:
        name, _ = architecture_of(file)
        number = next(key for key, each in gguf.MODEL_ARCH_NAMES.items() if each == name)
        self._names = gguf.get_tensor_name_map(number, model.config.num_hidden_layers)
        self._processor = TENSOR_PROCESSORS.get(name, TensorProcessor)(model.config.to_dict())
        self._with_data = with_data
        self.left = dict(file.tensors)
        self.expanded: set[str] = set()

    def stored_name(self, name: str) -> str:
        """llama.cpp's names end in .weight or .bias, where a model's need not."""
        stem, _, ending = name.rpartition(".")
        if ending not in ("weight", "bias"):
            stem, ending = (
                name.removesuffix("_bias"),
                "bias" if name.endswith("_bias") else "weight",
            )
        if found := self._names.get_name(stem):
            return f"{found}.{ending}"
        others: dict[str, str] = {}
        self._processor.perform_fallback_tensor_mapping(others, "", "", name)
        return next(iter(others)) if len(others) == 1 else name

    def has(self, name: str) -> bool:
        return self.stored_name(name) in self.left

    def take(self, name: str, shape: Sequence[int]) -> Stored:
        if (stored := self.left.pop(key := self.stored_name(name), None)) is None:
            raise ValueError(f"the tensor {key} is missing")
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(
                f"the tensor {key} has the shape {list(stored.shape)}, not {list(shape)} as "
                "configured"
            )
        return Stored(key, stored.kind, tuple(shape), stored.blocks)

    def _process(self, name: str, values: Any) -> Any:
        return self._processor.process(values, name, parsed_parameters={"tensors": {}}).weights

    def floats(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        if stored.kind not in FLOAT_KINDS:
            self.expanded.add(stored.kind)
        if not self._with_data:
            return torch.empty(stored.shape, dtype=dtype, device="meta")
        return blocks.floats(stored, dtype)

    def processed(self, stored: Stored, dtype: torch.dtype) -> Tensor:
        """With what the converter did to the values undone, as Transformers undoes it."""
        values = self.floats(stored, torch.float32)
        if not values.is_meta:
            values = torch.from_numpy(self._process(stored.name, values.numpy())).view_as(values)
        return values.to(dtype)

    def quantised(self, stored: Stored) -> Quantised:
        return (blocks.quantised if self._with_data else blocks.described)(stored)

    def row_order(self, stored: Stored, is_transposed: bool) -> Tensor | None:
        """Where Transformers moves a matrix's rows, if it does. It is shown their numbers, and
        then the columns' numbers, which it must leave alone."""
        rows, columns = (np.arange(size, dtype=np.int32) for size in stored.shape)
        results = []
        for numbers in (rows[:, None], columns):
            probe = np.broadcast_to(numbers, stored.shape)
            result = self._process(stored.name, probe)
            if result is probe or len(rows) == 1:
                return None
            results.append(result.T if is_transposed else result)
        order = results[0][:, 0]
        if results[1].shape != stored.shape or (results[1][[0, -1]] != columns).any():
            raise ValueError(f"Transformers changes more of {stored.name} than its order of rows")
        return None if (order == rows).all() else torch.from_numpy(order.astype(np.int64))


class _Filler:
    def __init__(self, file: File, model: Any, keeps_halves: bool, with_data: bool) -> None:
        self._file, self._model, self._dtype = file, model, model.dtype
        self._keeps_halves = keeps_halves
        self.source = _Source(file, model, with_data)

    def _matrix_dtype(self, stored: Stored) -> torch.dtype:
        is_half = self._keeps_halves and stored.kind != "F32"
        return _half_dtype(self._file, stored.kind) if is_half else self._dtype

    def _bias(self, name: str, module: Any, rows: int) -> Tensor | None:
        """The tensors say whether a layer has a bias, and the metadata does not."""
        if getattr(module, "bias", None) is None and not self.source.has(f"{name}.bias"):
            return None
        return self.source.processed(self.source.take(f"{name}.bias", [rows]), self._dtype)

    def _linear(self, name: str, module: Any) -> nn.Module:
        """From a linear layer or an embedding. A file has both as [N, K]."""
        is_transposed = isinstance(module, Conv1D)
        shape = module.weight.shape[:: -1 if is_transposed else 1]
        stored = self.source.take(f"{name}.weight", shape)
        order = self.source.row_order(stored, is_transposed)
        bias = None if isinstance(module, nn.Embedding) else self._bias(name, module, shape[0])

        def in_order(part: Tensor) -> Tensor:
            return part if order is None else part[order]

        if stored.kind in FORMATS:
            return _quant_linear(self.source.quantised(stored).map(in_order), bias)
        weight = in_order(self.source.floats(stored, self._matrix_dtype(stored)))
        cls = nn.Linear if weight.dtype == self._dtype else HalfLinear
        layer = cls(shape[1], shape[0], device="meta")
        layer.weight = _frozen(weight)
        layer.bias = None if bias is None else _frozen(bias)  # type: ignore[assignment]
        return layer

    def _embedding(self, name: str, module: nn.Embedding) -> None:
        table = self._linear(name, module)
        if self._model.get_output_embeddings().weight is module.weight:
            self._model.set_output_embeddings(table)
        if type(table) is nn.Linear:
            module.weight = table.weight
        else:
            narrow_embedding(module, table)

    def _expert_parts(self, name: str, projection: str, shape: list[int], end: str) -> list[Stored]:
        """A file has the gate and the up projection apart, or one after the other."""
        parts = (
            [projection] if self.source.has(f"{name}.{projection}.{end}") else parts_of(projection)
        )
        shape = [shape[0], shape[1] // len(parts), *shape[2:]]
        return [self.source.take(f"{name}.{part}.{end}", shape) for part in parts]

    def _experts(self, name: str, experts: Any) -> None:
        holder = QuantExperts(experts)
        for projection in projections_of(experts):
            pairs = not experts.is_concatenated and len(parts_of(projection)) == 2

            def joined(*parts: Tensor, pairs: bool = pairs) -> Tensor:
                whole = torch.cat(parts, 1) if parts[1:] else parts[0]
                return torch.stack(whole.chunk(2, 1), 2).flatten(1, 2) if pairs else whole

            def as_floats(parts: list[Stored]) -> Tensor:
                return joined(*(self.source.floats(each, self._dtype) for each in parts))

            weight = getattr(experts, projection)
            shape = list((weight.mT if experts.is_transposed else weight).shape)
            if experts.has_bias:
                biases = as_floats(self._expert_parts(name, projection, shape[:2], "bias"))
                setattr(experts, f"{projection}_bias", _frozen(biases))
            parts = self._expert_parts(name, projection, shape, "weight")
            if parts[0].kind in FORMATS and parts[0].kind == parts[-1].kind:
                first, *rest = map(self.source.quantised, parts)
                holder.set_projection(projection, _quant_linear(first.map(joined, *rest), None))
                self._model.set_submodule(name, holder)
            else:
                weight = as_floats(parts)
                weight = weight.mT.contiguous() if experts.is_transposed else weight
                setattr(experts, projection, _frozen(weight))

    def fill(self) -> None:
        model, head = self._model, self._model.get_output_embeddings()
        is_tied = head.weight is model.get_input_embeddings().weight
        for name, module in list(model.named_modules()):
            if projections_of(module):
                self._experts(name, module)
            elif isinstance(module, nn.Embedding):
                self._embedding(name, module)
            elif type(module) in (nn.Linear, Conv1D):
                if not (is_tied and module is head):
                    model.set_submodule(name, self._linear(name, module))
            else:
                own = [(key, x) for key, x in module.state_dict().items() if "." not in key]
                for key, placeholder in own:
                    stored = self.source.take(f"{name}.{key}", placeholder.shape)
                    values = self.source.processed(stored, placeholder.dtype)
                    setattr(module, key, _frozen(values) if key in module._parameters else values)


def _quant_linear(weight: Quantised, bias: Tensor | None) -> QuantLinear:
    parts = weight.codes, weight.scale, weight.offset
    return QuantLinear(weight.encoding, *parts, bias, _ACTIVATIONS)


def _finish_rope(model: Any, left: dict[str, Stored]) -> None:
    """Llama 3's scaling is stored as a divisor for each frequency, which no config can hold."""
    rope = getattr(model.config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        for name in LONG_ROPE.values():
            del left[name]
    if rope.get("rope_type") != "default" or ROPE_DIVISORS not in left:
        return
    divisors = blocks.floats(left.pop(ROPE_DIVISORS), torch.float32)
    for name, frequencies in list(model.named_buffers(remove_duplicate=False)):
        if name.endswith("inv_freq"):
            if divisors.shape != frequencies.shape or not (divisors > 0).all():
                count = len(frequencies)
                raise ValueError(f"the tensor {ROPE_DIVISORS} is not {count} positive numbers")
            assign(model, name, frequencies / divisors.to(frequencies.device))


def _check_rope_width(model: Any) -> None:
    """Some models take no notice of `partial_rotary_factor`."""
    config = model.config
    rope = getattr(config, "rope_parameters", None) or {}
    share = rope.get("full_attention", rope).get("partial_rotary_factor", 1)
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    for name, frequencies in model.named_buffers():
        if name.endswith("inv_freq") and 2 * len(frequencies) != int(size * share):
            raise ValueError(
                f"rope.dimension_count is {int(size * share)}, and Transformers' "
                f"{config.model_type} turns {2 * len(frequencies)} values of each head"
            )


def fill(model: Any, file: File, *, keeps_halves: bool, with_data: bool) -> list[str]:
    """Returns the types that had to be expanded. With `keeps_halves`, a matrix has 16 bits even in
    a model of fp32. Without data, the model stays on the meta device."""
    _check_rope_width(model)
    if with_data:
        compute_buffers(model)
    filler = _Filler(file, model, keeps_halves, with_data)
    filler.fill()
    _finish_rope(model, filler.source.left)
    for name in filler.source.left:
        raise ValueError(f"the tensor {name} is unexpected: the model would ignore it")
    return sorted(filler.source.expanded)
