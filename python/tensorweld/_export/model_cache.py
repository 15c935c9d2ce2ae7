"""The cache that lets `generate` start a checkpoint without PyTorch.

An entry is two files. The .pt2 is a mapped model. The .json has that file's checksum, or else why
there can be none, and the state of the checkpoint's files. Only making an entry needs PyTorch.
"""

import gc
import json
import os
import shutil
import sys
import tempfile
import warnings
import zlib
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from .._files.exported import ExportedModel
from .._files.hub import CONFIG, Checkpoint, one_line
from .._files.mapped import NeedsPyTorch, load_mapped
from .._storage import cache_folder, cache_key, replacing
from .._versions import quieten_transformers

_VERSION = 1

# Others in a folder, such as a log or an exported file, do not change the model.
_SOURCES = (".json", ".jinja", ".safetensors", ".bin", ".model", "vocab.txt", "merges.txt")


def _state_of(folder: Path) -> dict[str, list[int]]:
    """Tools can set a file's time of modification back, but not its time of change."""
    paths = [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]
    found = {
        str(path): path.stat() for path in paths if path.name.endswith(_SOURCES) and path.is_file()
    }
    return {path: [s.st_size, s.st_ino, s.st_mtime_ns, s.st_ctime_ns] for path, s in found.items()}


def _checksum(path: Path) -> int:
    return zlib.crc32(path.read_bytes())


def _entry_path(checkpoint: Checkpoint, dtype: str) -> Path:
    c = checkpoint
    name = os.path.realpath(c.name) if os.path.isdir(c.name) else c.name
    try:
        facts = name, c.revision, c.subfolder, str(c.cache_dir), c.trust_remote_code, dtype
        return cache_folder("models") / cache_key(_VERSION, facts, version("tokenizers"))
    except PackageNotFoundError as error:
        raise NeedsPyTorch(f"the version of {error.name} is not known") from None


def _read_record(entry: Path) -> dict[str, Any] | None:
    """None if the entry is absent or damaged, or the checkpoint's files have changed."""
    try:
        record: dict[str, Any] = json.loads(entry.with_suffix(".json").read_bytes())
        is_whole = record["refusal"] or record["checksum"] == _checksum(entry.with_suffix(".pt2"))
        return record if is_whole and record["files"] == _state_of(Path(record["folder"])) else None
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _store(entry: Path, record: Mapping[str, Any], graph: Path) -> None:
    try:
        if not record["refusal"]:
            with replacing(entry.with_suffix(".pt2")) as partial:
                shutil.copyfile(graph, partial)
        with replacing(entry.with_suffix(".json")) as partial:
            partial.write_text(json.dumps(record))
    except OSError as error:
        warnings.warn(f"the trace is not kept for later starts: {error}", stacklevel=2)


def _make(
    checkpoint: Checkpoint, dtype: str, folder: Path, entry: Path, options: Mapping[str, Any]
) -> ExportedModel:
    print("tracing the model, for this start and later ones ...", file=sys.stderr, flush=True)
    quieten_transformers()
    from .mapped_graph import write_graph

    before, refusal = _state_of(folder), None
    with tempfile.TemporaryDirectory() as scratch:
        graph = Path(scratch, "model.pt2")
        try:
            write_graph(checkpoint, dtype, graph)
        except NeedsPyTorch as reason:
            refusal = one_line(reason)
        gc.collect()  # PyTorch's copy of the weights
        files = _state_of(folder)  # with those that loading has downloaded
        if files | before != files:
            raise OSError(f"{checkpoint} changed while it was being read")
        record = dict(version=_VERSION, folder=str(folder), files=files, refusal=refusal)
        _store(entry, record | {"checksum": None if refusal else _checksum(graph)}, graph)
        if refusal:
            raise NeedsPyTorch(refusal)
        return load_mapped(graph, options)


def _folder_of(checkpoint: Checkpoint) -> Path:
    """For a name on the hub, the snapshot that its revision stands for now."""
    return Path(checkpoint.require(CONFIG)).parent.resolve()


def cached_model(checkpoint: Checkpoint, dtype: str, options: Mapping[str, Any]) -> ExportedModel:
    """Warmed up. Raises NeedsPyTorch for a checkpoint that cannot be served so."""
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(_folder_of, checkpoint)  # the hub answers while the weights are packed
        entry = _entry_path(checkpoint, dtype)
        record, model = _read_record(entry), None
        if record and not record["refusal"]:
            model = load_mapped(entry.with_suffix(".pt2"), options)
            model._warm_up()
        folder = asking.result()
    if record and record["folder"] == str(folder):
        if model is None:
            raise NeedsPyTorch(record["refusal"])
        return model
    del model
    model = _make(checkpoint, dtype, folder, entry, options)
    model._warm_up()
    return model
