"""Where a checkpoint is: a folder, or a name on the Hugging Face hub. It needs no PyTorch."""

import argparse
import os
from dataclasses import asdict, dataclass, field, fields
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    """A name or a folder, with the hub's usual keywords."""

    name: str
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None
    local_files_only: bool = False
    subfolder: str = ""
    trust_remote_code: bool = False  # never None, at which Transformers asks on standard input

    def keywords(self) -> dict[str, Any]:
        """For Transformers' `from_pretrained`."""
        return {key: value for key, value in asdict(self).items() if key != "name"}

    def find(self, file: str) -> str | None:
        """The path of one of its files, which is downloaded if need be; None if it has none."""
        if os.path.isdir(self.name):
            path = os.path.join(self.name, self.subfolder, file)
            return path if os.path.isfile(path) else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        keywords = self.keywords()
        del keywords["trust_remote_code"]
        try:
            return str(hf_hub_download(self.name, file, **keywords))
        except EntryNotFoundError:
            return None


HUB_KEYWORDS = [each.name for each in fields(Checkpoint)[1:]]


def add_hub_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("finding a checkpoint").add_argument
    add("--revision", metavar="R", help="a branch, a tag or a commit on the hub")
    add("--token", metavar="T", help="for a private model; HF_TOKEN keeps it off the command line")
    add("--cache-dir", metavar="FOLDER", help="where the hub's downloads are kept")
    add("--local-files-only", action="store_true", help="download nothing")
    add("--subfolder", default="", metavar="PATH", help="where the files are, within the model")
    add("--trust-remote-code", action="store_true", help="run the checkpoint's own Python code")


def checkpoint_of(name: str, flags: argparse.Namespace) -> Checkpoint:
    return Checkpoint(name, **{key: getattr(flags, key) for key in HUB_KEYWORDS})
