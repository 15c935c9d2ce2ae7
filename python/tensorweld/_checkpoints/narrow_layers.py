"""Layers whose weights are narrower than their activations, beside `QuantLinear`."""

import functools
from typing import Any, cast

import gguf
import torch
from torch import Tensor, nn
from torch.nn import functional

from .quant_linear import QuantLinear

_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_LEVELS = {"iq4_nl": gguf.quants.IQ4_NL.kvalues, "fp4": (*_E2M1, *(-each for each in _E2M1))}


class HalfLinear(nn.Linear):
    """Multiplies in its weight's 16 bits, within a model of fp32."""

    def forward(self, input: Tensor) -> Tensor:
        product = functional.linear(input.to(self.weight.dtype), self.weight).to(input.dtype)
        return product if self.bias is None else product + self.bias


class _NarrowEmbedding(nn.Embedding):
    """Gathers rows of `table`, which may also be the head, and expands only those."""

    table: Any
    places: Tensor
    shifts: Tensor
    levels: Tensor

    def take_table(self, table: Any) -> None:
        self.table, device = table, table.weight.device
        # Transformers asks the weight for the dtype of the activations.
        self.weight = nn.Parameter(torch.zeros(1, dtype=self.weight.dtype, device=device), False)
        if not isinstance(table, QuantLinear) or table.encoding == "int8":
            return
        bits = self._bits = table.weight.shape[1] * 8 // self.embedding_dim
        starts = torch.arange(self.embedding_dim) * bits
        if table.encoding == "int4":
            starts ^= 4
        levels = _LEVELS.get(table.encoding, range(-(2 ** (bits - 1)), 2 ** (bits - 1)))
        constants = {
            "places": torch.stack([starts // 8, (starts + bits - 1) // 8]),
            "shifts": 0.5 ** (starts % 8),
            "levels": torch.tensor(levels, dtype=torch.float32),
        }
        for name, constant in constants.items():
            self.register_buffer(name, constant.to(device), persistent=False)

    def __reduce__(self) -> Any:
        """Pickle cannot find a class that was made at run time."""
        own = nn.Embedding if type(self) is _NarrowEmbedding else type(self).__bases__[0]
        return _blank, (own,), self.__getstate__()

    def _levels_of(self, rows: Tensor) -> Tensor:
        """A code lies within two bytes. The engine has no shifts, so a product stands for one."""
        if self.table.encoding == "int8":
            return rows.float()
        pairs = rows.index_select(1, self.places[0]).float()
        if 8 % self._bits:
            pairs = pairs + rows.index_select(1, self.places[1]).float() * 256
        return self.levels[(pairs * self.shifts).long() & (2**self._bits - 1)]

    def forward(self, input: Tensor) -> Tensor:
        table, ids = self.table, input.reshape(-1)
        is_quantised = isinstance(table, QuantLinear)
        rows = functional.embedding(ids, table.codes if is_quantised else table.weight)
        if is_quantised:
            groups = self._levels_of(rows).unflatten(1, (table.weight_scale.shape[1], -1))
            if table.weight_offset is not None:
                groups = groups - functional.embedding(ids, table.weight_offset).float()[..., None]
            rows = groups * functional.embedding(ids, table.weight_scale).float()[..., None]
            if table.quantiser and table.quantiser.rotation:
                rows = torch.ops.tensorweld.hadamard(rows.flatten(1), table.quantiser.rotation)
        return rows.to(self.weight.dtype).reshape(*input.shape, self.embedding_dim)


@functools.cache
def _narrow_class(cls: Any) -> Any:
    """A subclass keeps its own `forward`, such as a scaling, and its `super()` finds ours."""
    bases = (cls, _NarrowEmbedding)
    return _NarrowEmbedding if cls is nn.Embedding else type(f"Narrow{cls.__name__}", bases, {})


def _blank(cls: Any) -> Any:
    return object.__new__(_narrow_class(cls))


def narrow_embedding(embedding: nn.Embedding, table: nn.Module) -> None:
    """Has the embedding take its rows from a `QuantLinear` or a `HalfLinear`."""
    embedding.__class__ = _narrow_class(cast(Any, type(embedding)))
    assert isinstance(embedding, _NarrowEmbedding)
    embedding.take_table(table)
