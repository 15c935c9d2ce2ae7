"""From a tensor's name in a checkpoint to its place in the model, by Transformers' own tables.

The tables rename some tensors, and convert others: they stack experts, split a fused projection,
or transpose. They know nothing of the tensors of a quantised layer, which follow its weight.
"""

import copy
import re
from typing import Any

from torch import Tensor
from transformers import core_model_loading as tables
from transformers.conversion_mapping import get_model_conversion_mapping

from .._files.hub import one_line
from .quant_experts import parts_of, projections_of
from .tensors import Tensors, are_same


class SavedNames:
    def __init__(self, model: Any) -> None:
        self._model = model
        self.placeholders: dict[str, Tensor] = model.state_dict()
        rows = get_model_conversion_mapping(model)
        self._renamings = [row for row in rows if isinstance(row, tables.WeightRenaming)]
        self._converters = [row for row in rows if isinstance(row, tables.WeightConverter)]
        self._converter_of = {key: row for row in self._converters for key in row.source_patterns}

    def place(self, saved: str) -> tuple[str, str | None]:
        """The model's name for a tensor, and the pattern of the conversion that it needs."""
        context = self._model.base_model_prefix, self.placeholders
        name, pattern = tables.rename_source_key(saved, self._renamings, self._converters, *context)
        is_stray = name not in self.placeholders and saved in self.placeholders
        return (saved, None) if is_stray else (name, pattern)

    def _expert_layer(self, layer: str, stack: str, pattern: str) -> str | None:
        """The name `experts.N.gate_proj` or its like, if all that the table does is to stack."""
        converter = self._converter_of[pattern]
        owner, _, projection = stack.rpartition(".")
        steps = converter.operations
        if (
            stack not in self.placeholders
            or projection not in projections_of(self._model.get_submodule(owner))
            or len(converter.source_patterns) != len(parts_of(projection))
            or not isinstance(steps[0], tables.MergeModulelist)
            or not all(isinstance(step, tables.Concatenate) for step in steps[1:])
        ):
            return None
        index = re.findall(r"\.(\d+)\.", layer)[-1]
        return f"{owner}.{index}.{parts_of(projection)[converter.source_patterns.index(pattern)]}"

    def _new_name(self, saved: str, tensors: Tensors) -> tuple[str, str | None]:
        """As `place`, but experts stay apart, and quantised layers are only renamed."""
        layer, _, part = saved.rpartition(".")
        is_quantised = tensors.is_quantised(layer)
        name, pattern = self.place(f"{layer}.weight" if is_quantised else saved)
        if pattern and (expert := self._expert_layer(layer, name, pattern)):
            return f"{expert}.{part}", None
        if not is_quantised:
            return name, pattern
        if pattern and name in self.placeholders:
            raise tensors.error(saved, f"is quantised, so it cannot be rearranged into {name}")
        return (saved if pattern else name.removesuffix("weight") + part), None

    def translate(self, tensors: Tensors) -> None:
        """Gives the tensors the model's names and layouts."""
        found: dict[str, Tensor] = {}
        origins: dict[str, str] = {}
        conversions: dict[str, Any] = {}
        for saved in sorted(tensors.left, key=tables.dot_natural_key):
            name, pattern = self._new_name(saved, tensors)
            tensor = tensors.left[saved]
            if pattern and name in self.placeholders:
                if name not in conversions:
                    conversions[name] = copy.deepcopy(self._converter_of[pattern])
                conversions[name].add_tensor(name, saved, pattern, tensor)
                continue
            name = saved if pattern else name
            if name in found and not are_same(found[name], tensor):
                raise tensors.error(saved, f"is also there as {origins[name]}, with other values")
            found[name], origins[name] = tensor, saved
        for name, conversion in conversions.items():
            try:
                made = conversion.convert(name, model=self._model, config=self._model.config)
            except (RuntimeError, ValueError, IndexError) as error:
                raise tensors.error(name, f"cannot be assembled: {one_line(error)}") from None
            found |= {key: x[0] if isinstance(x, list) else x for key, x in made.items()}
            tensors.rearranged |= made.keys()
        tensors.left = found
        tensors.saved_as = origins | {
            name.rpartition(".")[0]: saved.rpartition(".")[0] for name, saved in origins.items()
        }

    def as_saved(self) -> dict[str, Tensor]:
        """The placeholders under the names and in the layouts that `save_pretrained` writes."""
        return dict(tables.revert_weight_conversion(self._model, self.placeholders))
