"""Where a checkpoint is: a folder, a GGUF file, or a name on the hub. It needs no PyTorch."""

import functools
import json
import os
import re
from dataclasses import asdict, dataclass, field, fields
from typing import Any

CONFIG = "config.json"
GGUF_MAGIC = b"GGUF"

_WEIGHT_FILES = (
    "model.safetensors", "model.safetensors.index.json",
    "pytorch_model.bin", "pytorch_model.bin.index.json",
)  # fmt: skip
_LFS_POINTER = b"version https://git-lfs"
_GGUF_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf", re.DOTALL)


class _MissingFileError(FileNotFoundError):
    """The checkpoint may well be there, but one of its files is not."""


def is_gguf(path: str) -> bool:
    """By its name, or by its first bytes: some tools name their files by a digest."""
    if path.lower().endswith(".gguf"):
        return not os.path.isdir(path)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with open(path, "rb") as file:
        return file.read(len(GGUF_MAGIC)) == GGUF_MAGIC


@dataclass(frozen=True)
class Checkpoint:
    """A name or a folder, with the hub's usual keywords. The path of a GGUF file becomes its folder
    and `gguf_file`."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    subfolder: str = ""
    trust_remote_code: bool = False  # never None, at which Transformers asks on standard input
    gguf_file: str | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.trust_remote_code, bool | None):
            raise TypeError(f"trust_remote_code is True or False, not {self.trust_remote_code!r}")
        object.__setattr__(self, "trust_remote_code", bool(self.trust_remote_code))
        object.__setattr__(self, "subfolder", os.fspath(self.subfolder or ""))
        name, file = self.name, self.gguf_file and os.fspath(self.gguf_file)
        if file and os.path.isfile(name):
            raise NotADirectoryError(
                f"{name} is a file, and gguf_file is for a folder or a hub name"
            )
        if not file and is_gguf(name):
            if not os.path.exists(name):
                raise FileNotFoundError(
                    f"{name} is missing; on the hub, give the model's name and gguf_file or "
                    "--gguf-file"
                )
            name, file = os.path.split(name)
        object.__setattr__(self, "name", name or (os.curdir if file else name))
        object.__setattr__(self, "gguf_file", file or None)

    def __str__(self) -> str:
        return self._path(self.gguf_file)

    @functools.cached_property
    def parsed(self) -> dict[str, Any]:
        """What loaders have made of its files, by their names. Each load has its own Checkpoint, so
        a file that changes between two is read again."""
        return {}

    def _path(self, file: str | None) -> str:
        return os.path.join(self.name, *filter(None, (self.subfolder, file)))

    def keywords(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        unwanted = ("name",) if self.gguf_file else ("name", "gguf_file")
        return {key: value for key, value in asdict(self).items() if key not in unwanted}

    def find(self, file: str) -> str | None:
        """The path of one of its files, which is downloaded if need be; None if it has none."""
        try:
            return self.require(file)
        except _MissingFileError:
            return None

    def require(self, file: str) -> str:
        if not os.path.isdir(self.name):
            return self._download(file)
        path = self._path(file)
        if os.path.isfile(path):
            return path
        if os.path.islink(path):  # as in a copy of a snapshot from the hub's cache
            raise OSError(f"{path} is a link to {os.readlink(path)}, which is not there")
        raise _MissingFileError(f"{path} is missing{self._gguf_advice(file)}")

    def _gguf_advice(self, file: str) -> str:
        names = os.listdir(self.name) if os.path.isdir(self.name) else [self.name]
        if file == CONFIG and any(name.lower().endswith("gguf") for name in names):
            return "; choose a GGUF file with gguf_file or --gguf-file"
        return ""

    def _download(self, file: str) -> str:
        from huggingface_hub import errors, hf_hub_download

        if os.path.exists(self.name):
            raise NotADirectoryError(f"{self.name} is a file: give the folder that has {CONFIG}")
        keywords = self.keywords()
        del keywords["trust_remote_code"]
        keywords.pop("gguf_file", None)
        try:
            return str(hf_hub_download(self.name, file, **keywords))
        except errors.HFValidationError:
            raise FileNotFoundError(f"{self.name} is neither a folder nor a hub name") from None
        except errors.LocalEntryNotFoundError as error:
            cause = one_line(error.__cause__ or "downloads are switched off")
            raise _MissingFileError(
                f"{self}: {file} is not in a folder or the hub's cache, and was not downloaded: "
                f"{cause}"
            ) from None
        except errors.EntryNotFoundError:
            raise _MissingFileError(
                f"{self._path(None)}: {file} is missing{self._gguf_advice(file)}"
            ) from None
        except errors.GatedRepoError:
            raise PermissionError(
                f"{self.name} is gated: ask for access on the hub, and give a token"
            ) from None
        except errors.RepositoryNotFoundError:
            raise FileNotFoundError(
                f"{self.name} is neither a folder nor a model on the hub; a private one needs a "
                "token"
            ) from None
        except errors.RevisionNotFoundError:
            raise FileNotFoundError(f"{self.name} has no revision {self.revision!r}") from None
        except errors.HfHubHTTPError as error:
            raise OSError(f"{self}: cannot download {file}: {one_line(error)}") from None

    def gguf_parts(self) -> list[str]:
        """The path of the GGUF file, or those of all its parts if it is named as one of several."""
        assert self.gguf_file
        split = _GGUF_PART.fullmatch(self.gguf_file)
        if not split or not int(split[2]):
            return [self.require(self.gguf_file)]
        numbers = range(1, int(split[2]) + 1)
        return [self.require(f"{split[1]}-{number:05}-of-{split[2]}.gguf") for number in numbers]

    def weight_files(self, named: str | None = None) -> list[str]:
        """The paths that Transformers would read: a single file, or the shards of an index.
        `named` is a config's `transformers_weights`."""
        for file in [named] if named else _WEIGHT_FILES:
            if path := self.require(file) if named else self.find(file):
                return self._shards(path) if file.endswith(".json") else [path]
        raise FileNotFoundError(f"{self}: found neither {_WEIGHT_FILES[0]} nor {_WEIGHT_FILES[1]}")

    def _shards(self, index: str) -> list[str]:
        refuse_pointer(index)
        try:
            names = sorted(set(read_json(index)["weight_map"].values()))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise OSError(f"{index} is not an index of shards: {error!r}") from None
        paths = []
        for name in names:
            if not isinstance(name, str) or os.path.basename(name) != name:
                raise OSError(f"{index}: the shard {name!r} is not a file beside the index")
            path = self.find(name)
            if path is None:
                raise FileNotFoundError(f"{self}: the shard {name} is missing")
            paths.append(path)
        return paths


def one_line(error: object) -> str:
    return " ".join(str(error).split())


def refuse_pointer(path: str) -> None:
    """A clone without Git LFS has a few lines of text in place of each large file."""
    with open(path, "rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise OSError(f"{path} is a Git LFS pointer, not the file itself: run 'git lfs pull'")


def read_any_json(path: str) -> Any:
    refuse_pointer(path)
    try:
        with open(path, "rb") as file:
            return json.load(file)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON: {error}") from None


def read_json(path: str) -> dict[str, Any]:
    value = read_any_json(path)
    if not isinstance(value, dict):
        raise ValueError(f"{path} is not a JSON object")
    return value


HUB_KEYWORDS = [each.name for each in fields(Checkpoint)[1:]]
