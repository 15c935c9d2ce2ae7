"""A model's step as a file of IR text, traced once from its config.json and then cached."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from .._files.hub import CONFIG, Checkpoint, read_json
from .._garbage import without_collection
from .._options import torch_dtype_name
from .._storage import cache_folder, cache_key, replacing
from .._versions import require_for_models


def _store(text: str, path: Path) -> None:
    """A cache that cannot be written only costs time."""
    with suppress(OSError), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def temporary_file(name: str, text: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_text(text, encoding="utf-8")
        yield path


@without_collection()
def _trace(checkpoint: Checkpoint, dtype: str) -> str:
    require_for_models()
    from .._export.step import model_text  # only now, since it imports PyTorch

    return model_text(checkpoint, dtype)


@contextmanager
def graph_of_config(config: str, dtype: str = "auto", origin: str = "") -> Iterator[Path]:
    """`origin` is where the text came from, for messages."""
    dtype = torch_dtype_name(dtype)
    cached = cache_folder("graphs") / f"{cache_key(config, dtype)}.tw"
    if os.path.isfile(cached):
        yield cached
        return
    with temporary_file(CONFIG, config) as copy:
        try:
            text = _trace(Checkpoint(str(copy.parent)), dtype)
        except ValueError as error:
            raise ValueError(str(error).replace(str(copy), os.path.join(origin, CONFIG))) from error
    _store(text, cached)
    with temporary_file("model.tw", text) as graph:
        yield graph


def graph_of_model(checkpoint: Checkpoint, dtype: str = "auto") -> AbstractContextManager[Path]:
    """A graph from the checkpoint's own code is not cached: the config does not cover that. Nor is
    that of a GGUF file, whose tensors' types count too."""
    if checkpoint.gguf_file:
        return temporary_file("model.tw", _trace(checkpoint, torch_dtype_name(dtype)))
    fields = read_json(checkpoint.require(CONFIG))
    if checkpoint.trust_remote_code and "auto_map" in fields:
        return temporary_file("model.tw", _trace(checkpoint, torch_dtype_name(dtype)))
    # In one spelling, so that only its meaning counts.
    return graph_of_config(json.dumps(fields, sort_keys=True), dtype, str(checkpoint))
