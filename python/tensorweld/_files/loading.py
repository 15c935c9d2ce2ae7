"""`tensorweld.load`."""

import os
from typing import Any

from .. import _native
from .archive import Archive
from .encoder import ExportedEncoder
from .encoder_decoder import ExportedEncoderDecoder
from .exported import NOT_THE_COMPILERS, SERVES, ExportedModel


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """Opens a file from `tensorweld export`, as an ExportedModel or an ExportedEncoder. Nothing is
    traced, and PyTorch is not imported."""
    archive = Archive(path)
    if "source" in archive.metadata:
        return ExportedEncoderDecoder(archive, options)
    if archive.metadata.get("kind") != "encoder":
        return ExportedModel(archive, options)
    options.pop(SERVES, None)
    if unused := NOT_THE_COMPILERS.intersection(options):
        raise _native.OptionError(f"{min(unused)} is for a decoder, and this is an encoder")
    return ExportedEncoder(archive, options)
