"""A model's step as a file of IR text, traced once from its config.json and then kept."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

from . import _native
from ._flags import torch_dtype_name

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


def _cached_path(config: str, dtype: str) -> Path:
    """Named after all that the trace depends on, the code that makes it included."""
    makers = [_native.build_facts()[0], version("torch"), version("transformers")]
    digest = hashlib.sha256(json.dumps([config, dtype, makers]).encode())
    for source in sorted(Path(__file__).parent.glob("*.py")):
        digest.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME", "")
    folder = Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"))
    return folder / "tensorweld" / "graphs" / f"{digest.hexdigest()[:32]}.tw"


def _store(text: str, path: Path) -> None:
    """Whole or not at all. A cache that cannot be written only costs time."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            with open(Path(folder) / path.name, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            os.replace(file.name, path)


@contextmanager
def graph_of_config(config: str, dtype: str = "auto") -> Iterator[Path]:
    dtype = torch_dtype_name(dtype)
    cached = _cached_path(config, dtype)
    if os.path.isfile(cached):
        yield cached
        return

    from ._model_text import model_text  # only now, since it imports PyTorch

    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / CONFIG).write_text(config, encoding="utf-8")
        text = model_text(folder, dtype)
        _store(text, cached)
        (graph := Path(folder) / "model.tw").write_text(text, encoding="utf-8")
        yield graph


@contextmanager
def graph_of_model(name_or_folder: str, dtype: str = "auto") -> Iterator[Path]:
    with graph_of_config(_read_config(name_or_folder), dtype) as graph:
        yield graph
