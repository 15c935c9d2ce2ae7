"""The option `quantize_skip` as whole names. It needs no PyTorch."""

import fnmatch
from collections.abc import Sequence

from . import _native
from ._options import Options, option_pairs


def skipped_names(options: Options, parameters: Sequence[Sequence[str]]) -> list[str]:
    """`parameters` has each one's names: a graph may know a tied weight by any of them."""
    skipped = []
    for _, patterns in option_pairs({"quantize_skip": options.get("quantize_skip")}):
        for pattern in filter(None, patterns.decode().split(",")):
            found = [
                names
                for names in parameters
                if any(fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*") for name in names)
            ]
            if not found:  # a typo would quantise what it was meant to spare
                raise _native.OptionError(f"quantize_skip: no parameter's name has '{pattern}'")
            skipped += [name for names in found for name in names]
    return skipped
