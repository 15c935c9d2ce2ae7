"""Where a loaded model's weights lie in its checkpoint's safetensors files.

Loading renames tensors, stacks experts and casts. Nothing here knows those rules: a weight is found
by its values, as stored tensors one after another, so a place that is found is certain.
"""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from safetensors.torch import load_file
from torch import Tensor

from .._checkpoints.tensors import FLOATS, are_same
from .._files.mapped import Piece
from .._fx.text import DTYPES_BY_NAME

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES_BY_NAME.items()}
_HEAD = 16  # the first values, by which stored tensors are looked up


@dataclass(frozen=True)
class _Stored:
    name: str
    values: Tensor  # flat, and mapped
    piece: Piece


def _stored_tensors(path: str) -> Iterator[_Stored]:
    with open(path, "rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        base = file.tell()
    for name, tensor in load_file(path).items():
        start, end = header[name]["data_offsets"]
        if tensor.dtype in _DTYPE_NAMES and end > start:
            piece = Piece(path, base + start, base + end, _DTYPE_NAMES[tensor.dtype])
            yield _Stored(name, tensor.reshape(-1), piece)


def _head(values: Tensor) -> bytes:
    return bytes(values[:_HEAD].view(torch.uint8).tolist())


class _Finder:
    """Of weights of one dtype."""

    def __init__(self, stored: Sequence[_Stored], dtype: torch.dtype) -> None:
        self._by_head: dict[bytes, list[_Stored]] = defaultdict(list)
        for each in stored:
            if each.values.dtype == dtype or {each.values.dtype, dtype} <= set(FLOATS):
                self._by_head[_head(each.values[:_HEAD].to(dtype))].append(each)

    def _start_of(self, name: str, values: Tensor) -> _Stored | None:
        candidates = self._by_head.get(_head(values), [])
        for each in sorted(candidates, key=lambda c: (c.name != name, -len(c.values))):
            if are_same(each.values.to(values.dtype), values[: len(each.values)]):
                return each
        return None

    def find(self, name: str, weight: Tensor) -> list[Piece] | None:
        pieces, rest = [], weight.detach().view(-1)
        while len(rest):
            if (found := self._start_of(name, rest)) is None:
                return None
            pieces.append(found.piece)
            rest = rest[len(found.values) :]
        return pieces


def find_weights(weights: Mapping[str, Tensor], paths: Sequence[str]) -> dict[str, list[Piece]]:
    """Leaves out the weights that loading has rearranged or computed."""
    stored = [each for path in paths for each in _stored_tensors(path)]
    finders = {dtype: _Finder(stored, dtype) for dtype in {w.dtype for w in weights.values()}}
    found: dict[int, list[Piece] | None] = {}
    for name, weight in weights.items():
        if id(weight) not in found and weight.is_contiguous():
            found[id(weight)] = finders[weight.dtype].find(name, weight)
    return {name: pieces for name, weight in weights.items() if (pieces := found.get(id(weight)))}
