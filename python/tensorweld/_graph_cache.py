"""A model's step as a file of IR text, traced once from its config.json and then kept."""

import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ._flags import torch_dtype_name
from ._hub import Checkpoint
from ._storage import cache_folder, cache_key, replacing

CONFIG = "config.json"


def _read_config(name_or_folder: str) -> str:
    """In one spelling, so that only its meaning counts."""
    if os.path.isdir(name_or_folder):
        path = Path(name_or_folder) / CONFIG
    else:
        from huggingface_hub import hf_hub_download

        path = Path(hf_hub_download(name_or_folder, CONFIG))
    try:
        return json.dumps(json.loads(path.read_bytes()), sort_keys=True)
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def _store(text: str, path: Path) -> None:
    """A cache that cannot be written only costs time."""
    with suppress(OSError), replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")


@contextmanager
def graph_of_config(config: str, dtype: str = "auto") -> Iterator[Path]:
    dtype = torch_dtype_name(dtype)
    cached = cache_folder("graphs") / f"{cache_key(config, dtype)}.tw"
    if os.path.isfile(cached):
        yield cached
        return

    from ._model_text import model_text  # only now, since it imports PyTorch

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / CONFIG).write_text(config, encoding="utf-8")
        text = model_text(Checkpoint(folder), dtype)
        _store(text, cached)
        (graph := Path(folder) / "model.tw").write_text(text, encoding="utf-8")
        yield graph


@contextmanager
def graph_of_model(name_or_folder: str, dtype: str = "auto") -> Iterator[Path]:
    with graph_of_config(_read_config(name_or_folder), dtype) as graph:
        yield graph
