"""Files that tensorweld caches between starts. Any of them may be deleted at any time."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path


def cache_folder(kind: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return Path(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "tensorweld", kind)


def cache_key(*facts: object) -> str:
    """Covers the facts, which are JSON, and the code that makes a trace."""
    from importlib.metadata import version

    makers = [version(package) for package in ("tensorweld", "torch", "transformers")]
    digest = hashlib.sha256(json.dumps([facts, makers]).encode())
    for source in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:32]


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then takes the place of `path`: whole, or not at all."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        yield (partial := Path(folder, path.name))
        with open(partial, "rb") as file:
            os.fsync(file.fileno())
        os.replace(partial, path)


def keep_newest(folder: Path, count: int) -> None:
    """Deletes the folder's other files. Another process may be doing the same."""
    with suppress(FileNotFoundError):
        files = sorted(filter(Path.is_file, folder.iterdir()), key=os.path.getmtime)
        for path in files[:-count]:
            path.unlink()
