"""A mapped model: an exported file with a graph and a tokenizer, but in each weight's stead, its
place in the files of a checkpoint."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import _native
from .exported import ExportedModel

PLACES = "weight_places.json"


class NeedsPyTorch(Exception):
    """The checkpoint cannot be served so, for this reason."""


class Piece(NamedTuple):
    """The bytes of a stored tensor."""

    path: str
    start: int
    end: int
    dtype: str


def _map(path: str) -> "_native.MappingHandle":
    with open(path, "rb") as file:
        return _native.map_file(file.fileno(), os.fstat(file.fileno()).st_size)


def _add_weights(model: "_native.ModelHandle") -> None:
    places = json.loads(_native.extra_file(model, PLACES) or "{}")
    mappings = {path: _map(path) for path in {p[0] for pieces in places.values() for p in pieces}}
    for name, pieces in places.items():
        mapped = [(mappings[path], start, end, dtype) for path, start, end, dtype in pieces]
        _native.set_mapped_weight(model, name, mapped)


def load_mapped(path: Path, options: Mapping[str, Any]) -> ExportedModel:
    return ExportedModel(path, options, _add_weights)
