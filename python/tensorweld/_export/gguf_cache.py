"""The cache that lets `generate` start a GGUF file without PyTorch.

Loading repacks the blocks, so the file cannot be mapped, and an entry is a whole exported model.
An entry that ends in .txt says why there can be none.
"""

import contextlib
import gc
import os
import sys
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

from .._files.exported import ExportedModel
from .._files.hub import Checkpoint, one_line
from .._files.loading import load
from .._files.mapped import NeedsPyTorch
from .._native import OptionError
from .._storage import cache_folder, cache_key, keep_newest, replacing
from .._versions import quieten_transformers

_KEPT = 4  # each is as large as its model


def _entry_path(checkpoint: Checkpoint, dtype: str) -> Path:
    found = map(os.stat, checkpoint.gguf_parts())
    files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in found]
    key = cache_key(files, dtype, version("tokenizers"), version("gguf"))
    return cache_folder("gguf") / f"{key}.pt2"


def _make(checkpoint: Checkpoint, dtype: str, entry: Path) -> None:
    print(
        f"tracing the model, and keeping a copy in {entry.parent} ...", file=sys.stderr, flush=True
    )
    quieten_transformers()
    from .mapped_graph import write_graph

    try:
        with replacing(entry) as partial:
            write_graph(checkpoint, dtype, partial)
            if _entry_path(checkpoint, dtype) != entry:
                raise OSError(f"{checkpoint} changed while it was being read")
    except NeedsPyTorch as reason:
        with contextlib.suppress(OSError), replacing(entry.with_suffix(".txt")) as partial:
            partial.write_text(one_line(reason), "utf-8")
        raise
    except OSError as error:
        if str(entry.parent) in str(error) or not os.access(entry.parent, os.W_OK):
            raise NeedsPyTorch(f"the cache cannot be written: {error}") from None
        raise
    finally:
        gc.collect()  # PyTorch's copy of the weights
    keep_newest(entry.parent, _KEPT)


def cached_gguf(checkpoint: Checkpoint, dtype: str, options: Mapping[str, Any]) -> ExportedModel:
    """Warmed up. Raises NeedsPyTorch for a file that cannot be served so."""
    entry = _entry_path(checkpoint, dtype)
    with contextlib.suppress(OSError):
        raise NeedsPyTorch(entry.with_suffix(".txt").read_text("utf-8", "replace"))
    try:
        model: ExportedModel = load(entry, **options)
    except OptionError:
        raise
    except (OSError, ValueError):  # absent or damaged
        _make(checkpoint, dtype, entry)
        model = load(entry, **options)
    with contextlib.suppress(OSError):
        os.utime(entry)  # so that it counts as new
    model._warm_up()
    return model
